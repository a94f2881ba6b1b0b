"""Lets a node derive its input from what earlier nodes have saved, in place of packing it.

A residual block's result is often `relu(norm(c) + x)`, all of whose parts it saves anyway.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from actnn._torch.autograd import top_saved_tensor_hooks
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.terms import Formula
from actnn.plan.entry import Entry
from actnn.runtime.step import Step
from actnn.runtime.storages import elements_key, notes_of

_DEEPEST = 3  # offers, one upon the other; each adds its noise and its arithmetic


class Source(Protocol):
    """How a value follows from some tensors."""

    @property
    def sites(self) -> Sequence[int]:
        """For each tensor from the first on, the number of its format, or -1 if it is plain."""

    def value(self, inputs: Inputs, tensors: Sequence[Any], formats: Sequence[Any]) -> Formula: ...


class Offer:
    """Stands for the format of a value that has no codes of its own.

    Readers find it through the value's memory, for as long as its maker keeps it alive.

    Args:
        value: the dense tensor that can be derived.
        source: how.
        tensors: what that reads.
        formats: a `Format` or an `Offer` for each site of the node that makes the offer.
        entries: likewise.
    """

    bits = 0

    def __init__(
        self,
        value: Tensor,
        source: Source,
        tensors: Sequence[Any],
        formats: Sequence[Any],
        entries: Sequence[Any],
    ) -> None:
        self._source, self._tensors, self._formats, self._entries = (
            source,
            tensors,
            formats,
            entries,
        )
        self._elements, self.strides = elements_key(value), value.stride()
        read = [(formats[site], entries[site]) for site in source.sites if site >= 0]
        self._depth: int = 1 + max((x._depth for x, _ in read if isinstance(x, Offer)), default=0)
        self.entries: list[Entry] = [
            each for x, entry in read for each in (x.entries if isinstance(x, Offer) else [entry])
        ]
        if self._depth <= _DEEPEST:
            notes_of(value).offer = weakref.ref(self)

    @staticmethod
    def may_be_made(step: Step) -> bool:
        """A budget's plan counts each block's bytes alone, and hooks or the host may take them."""
        settings = step.settings
        return not (settings.peak_budget or settings.offload or top_saved_tensor_hooks(False))

    @staticmethod
    def of(dense: Tensor) -> Offer | None:
        """Return the offer for these elements with their present values, if there is one."""
        offer: Offer | None = notes_of(dense).offer()
        return offer if offer and offer._elements == elements_key(dense) else None

    def formula(
        self, inputs: Inputs, buffer: Tensor, stage: int, first: int = 0, count: int = 0
    ) -> Formula:
        return self._source.value(inputs, self._tensors, self._formats)

    def disturbed(self, step: Step) -> Offer:
        """Return the same with more noise in the tensors that are on trial."""
        other, tensors, formats = copy.copy(self), [*self._tensors], [*self._formats]
        for at, site in enumerate(self._source.sites):
            if site >= 0 and isinstance(formats[site], Offer):
                formats[site] = formats[site].disturbed(step)
            elif site >= 0:
                formats[site], tensors[at] = step.disturb(
                    formats[site], tensors[at], self._entries[site]
                )
        other._tensors, other._formats = tensors, formats
        return other
