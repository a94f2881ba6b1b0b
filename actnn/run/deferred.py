"""Tensors that stay exact until a later operator shows that noise in them is safe.

The backward of log(p + eps) divides by p, and the softmax's multiplies by p again; that of
sqrt(d^2 + eps) divides by |d|, and the square's multiplies by d. With a lossy p or d nothing
cancels. A product with values, or a mean over a row, does not divide.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from actnn._torch.autograd import version_of
from actnn.rules.styles import Style
from actnn.run.step import Step
from actnn.run.usage import Row
from actnn.saved.reading import Kept
from actnn.saved.sources import Original

REASON = "a later operator may divide by it"


class Unchanged:
    """Gives a tensor back for as long as it lives and is not written to."""

    def __init__(self, x: Tensor) -> None:
        self._tensor, self._version = weakref.ref(x), version_of(x)

    def __call__(self) -> Tensor | None:
        x = self._tensor()
        return x if x is not None and version_of(x) == self._version else None


class Deferred:
    """A tensor that a node keeps exact for now."""

    original: Unchanged  # as the program has it
    square: Any = None  # weakly, the activation that is its square: a mean over that releases it

    def __init__(self, kept: Kept, style: Style, row: Row, step: Step) -> None:
        self._kept, self.style, self.row, self.step = weakref.ref(kept), style, row, step
        self._bits = row.bits

    def exact(self) -> Tensor | None:
        """The tensor, while its node keeps it exact."""
        kept = self._kept()
        if kept is None or kept.original is None or not kept.original.is_intact():
            return None
        return kept.original.tensor

    def may_change(self) -> bool:
        """Whether it can still be released or restored."""
        return self.original() is not None or self.exact() is not None

    def release(self, lossy: Kept) -> None:
        if (kept := self._kept()) is not None:
            kept.source, kept.geometry, kept.original = lossy.source, lossy.geometry, None

    def restore(self) -> None:
        """Undoes `release`, if the program still has the tensor."""
        kept, original = self._kept(), self.original()
        if kept is not None and original is not None and kept.source is not None:
            kept.source.make_spare()
            kept.source, kept.original = None, Original.of(original.detach())
            self.row.kept, self.row.bits, self.row.reason = "exact", self._bits, REASON
