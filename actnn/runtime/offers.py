"""Lets a block derive its input from what the block before it has saved, in place of packing it.

A residual block's result is often `relu(norm(c) + x)`, all of whose parts it saves anyway.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.terms import Formula
from actnn.plan.entry import Entry
from actnn.plan.fusion import Kernel
from actnn.runtime.launch import Launch
from actnn.runtime.step import Step

DEEPEST = 3  # offers, one upon the other; each adds its noise and its arithmetic


class Offer:
    """Stands for the format of a value that has no codes of its own.

    Args:
        elements: tells the value's memory and its version.
        launch: the kernel that derives it.
        tensors: one for each of the kernel's leaves.
        formats: one for each site of the block that makes the offer.
        entries: likewise.
    """

    bits = 0

    def __init__(
        self,
        elements: Hashable,
        launch: Launch,
        tensors: Sequence[Tensor],
        formats: Sequence[Any],
        entries: Sequence[Entry],
    ) -> None:
        self.elements, self._launch, self._tensors, self._formats, self._entries = (
            elements,
            launch,
            tensors,
            formats,
            entries,
        )
        read = [(formats[site], entries[site]) for site in launch.sites if site >= 0]
        self.depth: int = 1 + max((x.depth for x, _ in read if isinstance(x, Offer)), default=0)
        self.entries: list[Entry] = [
            each for x, entry in read for each in (x.entries if isinstance(x, Offer) else [entry])
        ]

    def formula(
        self, inputs: Inputs, buffer: Tensor, stage: int, first: int = 0, count: int = 0
    ) -> Formula:
        slots = [*map(inputs.slot, self._tensors)]
        return Kernel.value, self._launch.kernel, *self._launch.leaves(inputs, slots, self._formats)

    def disturbed(self, step: Step) -> Offer:
        """Return the same with more noise in the tensor that is on trial."""
        tensors, formats = [*self._tensors], [*self._formats]
        for at, site in enumerate(self._launch.sites):
            if site >= 0 and isinstance(formats[site], Offer):
                formats[site] = formats[site].disturbed(step)
            elif site >= 0:
                formats[site], tensors[at] = step.disturb(
                    formats[site], tensors[at], self._entries[site]
                )
        return Offer(self.elements, self._launch, tensors, formats, self._entries)
