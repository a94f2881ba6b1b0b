"""Tensors that stay exact until a later operator shows that noise in them is safe.

The backward of log(p + eps) divides by p, and the softmax's multiplies by p again; that of
sqrt(d^2 + eps) divides by |d|, and the square's multiplies by d. With a lossy p or d nothing
cancels. A product with values, or a mean over a row, does not divide.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from actnn.control.ledger import Row
from actnn.control.step import Step
from actnn.store.slots import Slot, Tensors
from actnn.store.sources import Window
from actnn.store.styles import Style
from actnn.torch_internals import version_of

_LOSSY = "actnn_lossy"

Lossy = tuple[Window, Tensors]


class Deferred:
    def __init__(self, holder: Tensor, style: Style, row: Row, step: Step) -> None:
        """`holder` is an alias of the tensor, which a node keeps."""
        self.slot, self.style, self.row, self.step = Slot(holder), style, row, step
        self.original: Callable[[], Tensor | None] = lambda: None
        self.is_output = False  # the tensor is its operator's result, not its input
        self._version, self._exact_row = version_of(holder), (row.kept, row.bits, row.reason)

    def exact(self) -> Tensor | None:
        """The tensor, while its node keeps it exact."""
        holder = self.slot.tensor()
        if holder is None or hasattr(holder, _LOSSY) or version_of(holder) != self._version:
            return None
        return holder

    def may_change(self) -> bool:
        """Whether it can still be released or restored."""
        return self.original() is not None or self.exact() is not None

    def release(self, lossy: Lossy) -> None:
        if (holder := self.exact()) is not None:
            setattr(holder, _LOSSY, lossy)
            self.slot.replace(holder.new_empty(0))

    def restore(self) -> None:
        """Undoes `release`, if the program still has the tensor."""
        holder, original = self.slot.tensor(), self.original()
        if holder is not None and original is not None and hasattr(holder, _LOSSY):
            delattr(holder, _LOSSY)
            self.slot.replace(original.detach())
            self.row.kept, self.row.bits, self.row.reason = self._exact_row
            self.row.key = ""


def released(holder: Tensor) -> Lossy | None:
    return getattr(holder, _LOSSY, None)
