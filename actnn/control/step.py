"""The width and the seed for each tensor that a step packs."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch

from actnn.codec.noise import scramble
from actnn.control.ledger import Ledger


class Step:
    def __init__(self, bits: int, ledger: Ledger, take_number: Callable[[], int]) -> None:
        self.bits = bits
        self.ledger = ledger
        self._take_number = take_number
        self._stream: tuple[int, int, int] | None = None
        self._tensors = itertools.count()

    def next_seed(self) -> int:
        if self._stream is None:  # late, so that a pass which packs nothing changes no later noise
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            rank = torch.distributed.get_rank() if distributed else 0
            self._stream = torch.initial_seed(), rank, self._take_number()
        return scramble(*self._stream, next(self._tensors))
