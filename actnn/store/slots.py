"""Names for the tensors that only the autograd graph may own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from actnn.control.entry import Entry
from actnn.control.ledger import Charge
from actnn.store import offloading
from actnn.torch_internals import is_traced


def _nothing() -> None:
    return None


class Slot:
    """Names a tensor without keeping it alive."""

    __slots__ = ("charge", "entry", "holders", "home", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Callable[[], Tensor | None] = weakref.ref(tensor)
        self.holders = 0  # how many operators have kept it
        self.home: torch.device | None = None  # of an offloaded tensor
        self.charge: Charge | None = None
        self.entry: Callable[[], Entry | None] = _nothing  # of a payload

    def replace(self, contents: Tensor) -> None:
        """Changes the tensor for all nodes that hold it."""
        if (tensor := self.tensor()) is not None and not is_traced(tensor):
            tensor.data = offloading.to_host(contents) if self.home else contents
            if self.charge is not None:
                self.charge.resize(contents.nbytes)

    def retire(self) -> None:
        if (tensor := self.tensor()) is not None:
            self.replace(tensor.new_empty(0))
        self.tensor = self.entry = _nothing


Tensors = Mapping[Slot, Tensor]


def fetched(tensors: Tensors) -> Tensors:
    """With all that was offloaded back on its device."""
    away = {slot: offloading.to_device(x, slot.home) for slot, x in tensors.items() if slot.home}
    return {**tensors, **away} if away else tensors
