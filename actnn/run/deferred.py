"""Tensors that stay exact until a later operator shows that noise in them is safe.

The backward of log(p + eps) divides by p, and the softmax's multiplies by p again; that of
sqrt(d^2 + eps) divides by |d|, and the square's multiplies by d. With a lossy p or d nothing
cancels. A product with values, or a mean over a row, does not divide.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from actnn._torch.compiler import hint
from actnn._torch.dispatch import is_ordinary
from actnn.codec.geometry import geometry_of
from actnn.rules.rule import Rule
from actnn.rules.styles import Style
from actnn.run.activations import Activation, ByStorage, Memories, Unchanged
from actnn.run.step import Step
from actnn.run.usage import Row
from actnn.saved.reading import History, Kept
from actnn.saved.sources import Original

_MOST_BEHIND_A_VALUE = 8


class Deferred:
    """A tensor that a node keeps exact for now."""

    original: Unchanged  # as the program has it
    square: Callable[[], Activation | None] | None = None  # if it is a square's input
    is_unsafe = False  # an operator that may divide by it has come already

    def __init__(self, kept: Kept, style: Style, step: Step, row: Row) -> None:
        self._kept, self.style, self.step, self.row = ref(kept), style, step, row

    def exact(self) -> Tensor | None:
        """The tensor, while its node keeps it exact."""
        kept = self._kept()
        if kept is None or kept.original is None or not kept.original.is_intact():
            return None
        tensor: Tensor = kept.original.tensor
        return tensor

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


class Deferrals:
    def __init__(self, memories: Memories) -> None:
        self._memories = memories
        self._all: list[Deferred] = []
        self.behind = ByStorage()  # the deferred tensors that a storage's values have come through

    def add(self, x: Tensor, style: Style, step: Step, row: Row, history: History | None) -> Kept:
        kept = Kept(None, None, history)
        kept.original = Original.of(x.detach())
        row.kept = "shared"
        self._all.append(Deferred(kept, style, step, row))
        return kept

    def follow(self, out: Tensor, squared: Tensor | None, result: Activation | None) -> None:
        """After the operator of the latest: a softmax, or with `squared` a square."""
        latest = self._all[-1]
        latest.original = Unchanged(out if squared is None else squared)
        if squared is not None:
            latest.square = ref(result) if result else lambda: None
        self.behind.put(out.untyped_storage(), (latest,))

    def _behind(self, tensors: Sequence[Tensor]) -> list[Deferred]:
        found: list[Deferred] = []
        for x in tensors:
            if x.layout is torch.strided:
                found += self.behind.get(ref(x.untyped_storage()), ())
        return found

    def pass_on(self, tensors: Sequence[Tensor], out: Any) -> None:
        """Whatever divides by an elementwise or unknown result may in effect divide by these."""
        if (behind := self._behind(tensors)) and isinstance(out, Tensor) and is_ordinary(out):
            storage, waiting = out.untyped_storage(), filter(Deferred.may_change, behind)
            self.behind.put(
                storage, latest := tuple(dict.fromkeys(waiting))[-_MOST_BEHIND_A_VALUE:]
            )
            originals = (each.original() for each in latest)
            self._memories.of(out).keeps_alive += tuple(
                x
                for x in originals
                if x is not None
                and hint(x.numel()) == hint(out.numel())
                and x.untyped_storage() is not storage
            )

    def released_by(self, rule: Rule, tensors: Sequence[Tensor]) -> list[Deferred]:
        """Those in which noise is safe, since this operator's backward does not divide by them."""
        if rule.reduced is None:
            return self._behind([tensors[at] for at in rule.released])
        x, behind = tensors[0], self._behind(tensors[:1])
        square = behind[0].square() if behind and behind[0].square else None
        is_square = square is not None and square in self._memories.of(x).activations
        return behind[:1] if is_square and geometry_of(x).is_like(square.placement) else []  # type: ignore[union-attr]

    def restore_behind(self, x: Tensor) -> None:
        """A node keeps `x` exact: it may be the logarithm or the root that was feared."""
        for each in self._behind([x]):
            each.is_unsafe = True
            each.restore()

    def still_exact(self) -> Iterator[tuple[Step, Row, Tensor]]:
        """At the end of a scope."""
        for each in self._all:
            if each.square is None:  # a result: what is done to it outside cannot be seen
                each.restore()
            if (x := each.exact()) is not None:
                row = each.row
                row.kept, row.bits = "exact", 8 * x.element_size()
                row.reason = "a later operator may divide by it"
                yield each.step, row, x

    def forget(self) -> None:
        self._all.clear()
        self.behind.clear()
