"""The kernels of the general format in plain PyTorch, on the terms of reference.py."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from actnn.codec import noise
from actnn.codec.layout import Grids, ceil_div, chunks


class _Elements:
    """A stretch of elements: their grids, and where their codes lie."""

    def __init__(self, grids: Grids, start: int, stop: int) -> None:
        self._grids, self.start, self.stop = grids, start, stop
        index = torch.arange(start, stop, device=grids.table.device)
        base, self.factor = grids.table[:, index // grids.group]
        nothing = torch.zeros_like(base)
        self.offset: Tensor = nothing if grids.zero_point else base
        self.zero: Tensor = base if grids.zero_point else nothing
        row = index // grids.row
        before, bits = row * grids.bits, torch.full_like(row, grids.bits)
        if grids.starts is not None:
            before, bits = (
                grids.starts[row],
                (grids.starts[row + 1] - grids.starts[row]).clamp(1, 16),
            )
        self._top = (1 << bits) - 1
        position = before * (8 * ceil_div(grids.row, 8)) + index % grids.row * bits
        self._byte, self._shift = position >> 3, position & 7

    def noise(self) -> Tensor:
        return noise.fractions(self._grids.seed, self.start, self.stop)

    def saturated(self, codes: Tensor) -> Tensor:
        return torch.minimum(codes.nan_to_num(0.0).clamp_min(0), self._top).long()

    def read(self, codes: Tensor) -> Tensor:
        found = torch.stack([codes[at].long() << 8 * nth for nth, at in self._bytes(codes)])
        result: Tensor = (found.sum(0) >> self._shift) & self._top
        return result

    def add(self, codes: Tensor, values: Tensor, sign: int = 1) -> None:
        for nth, at in self._bytes(codes):
            codes.index_add_(0, at, (sign * (values << self._shift >> 8 * nth)).to(torch.uint8))

    def _bytes(self, codes: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Locate the bytes of each code, which touches three at most."""
        return ((nth, (self._byte + nth).clamp(0, len(codes) - 1)) for nth in range(3))


def _stretches(grids: Grids, start: int, stop: int) -> Iterator[_Elements]:
    return (_Elements(grids, *each) for each in chunks(start, stop, grids.table.device))


def encode(grids: Grids, values: Tensor, first: int, codes: Tensor) -> None:
    """The codes of these elements must be zero."""
    for at in _stretches(grids, first, first + len(values)):
        level = (values[at.start - first : at.stop - first].float() - at.offset) * at.factor
        if grids.rounding == "nearest":
            rounded = level.round()
        else:
            rounded = level.floor() + (level - level.floor() >= 1 - at.noise())
        at.add(codes, at.saturated(rounded + at.zero))


def decode(grids: Grids, codes: Tensor, first: int, out: Tensor) -> None:
    largest = torch.finfo(out.dtype).max
    for at in _stretches(grids, first, first + len(out)):
        level = at.read(codes).float() - at.zero
        if grids.rounding == "dither":
            level += 0.5 - at.noise()
        x = level * at.factor + at.offset
        out[at.start - first : at.stop - first] = x.clamp(-largest, largest)


def rectify(grids: Grids, codes: Tensor) -> None:
    for at in _stretches(grids, 0, grids.elements):
        before = at.read(codes)
        at.add(codes, before, sign=-1)
        at.add(codes, torch.maximum(before, at.saturated(at.zero)))
