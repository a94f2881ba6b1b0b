"""A kernel at given sizes: finds the program for its operands' formats, and runs it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from actnn._torch.dispatch import dispatch_modes
from actnn.codec.backends import backend_for
from actnn.codec.format import Format
from actnn.codec.format_terms import EXACT, VALUE
from actnn.codec.layout import DTYPES, are_alike, copied
from actnn.codec.programs import terms
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.program import Program, program_for
from actnn.codec.programs.terms import Formula, Varying
from actnn.graph import Sizes, evaluate
from actnn.plan.cut import Storage
from actnn.plan.fusion import EACH, Kernel, Leaf
from actnn.plan.schedule import Schedule


class Readable(Protocol):
    """How a program reads a packed value: a `Format`, or an `Offer`."""

    bits: int

    def formula(
        self, inputs: Inputs, buffer: Tensor, stage: int, first: int = 0, count: int = 0
    ) -> Formula: ...


class Launch:
    def __init__(self, kernel: Kernel, schedule: Schedule, sizes: Sizes) -> None:
        self.kernel, self._count = kernel, evaluate(kernel.count, sizes)
        self._outputs = [x.at(sizes) for x in kernel.layouts]
        self.sites = [  # of each leaf; a packed value that repeats is decoded before the launch
            schedule.site_numbers[x.node] if x.storage is Storage.PACK else -1
            for x in kernel.leaves
        ]
        self._packed = [site for site in self.sites if site >= 0]
        self._repeats = [[evaluate(size, sizes) for size in x.repeat] for x in kernel.leaves]
        self._layouts = [
            (at, x.node.tensor.at(sizes))
            for at, x in enumerate(kernel.leaves)
            if x.storage is Storage.KEEP
        ]
        self._programs: dict[tuple[Any, ...], Program] = {}

    def run(
        self, tensors: list[Tensor], into: Sequence[Tensor | None], formats: Sequence[Readable]
    ) -> list[Tensor]:
        """Return the outputs, given a tensor for each leaf and any that an output may overwrite."""
        # A kernel's true result may have another layout or type than tracing has predicted.
        key: list[Any] = [formats[site] for site in self._packed]
        for at, spec in self._layouts:
            x = tensors[at]
            if x.dtype not in DTYPES or not are_alike(spec.shape, spec.strides, x.stride()):
                x = tensors[at] = copied(x, spec.shape, spec.strides, spec.dtype)
            key += x.dtype, x.nbytes, x.device
        outputs = [
            torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device)
            if spare is None or spare.dtype is not x.dtype
            else spare.as_strided(x.shape, x.strides)
            for x, spare in zip_longest(self._outputs, into)
        ]
        program = self._programs.get(known := tuple(key))
        if (
            program is not None and not dispatch_modes()
        ):  # such tensors have passed the checks below
            backend_for(self._outputs[0].device).run(program, tensors + outputs, 0, None)
            return outputs
        inputs = Inputs(tensors)
        program = self._program(
            self._leaves(inputs, range(len(tensors)), formats), len(inputs), formats
        )
        inputs.launch(program, outputs)
        if (
            len(inputs) == len(tensors) == len({*map(id, tensors)})
        ):  # or it reads more than its leaves
            self._programs[known] = program
        return outputs

    def value(
        self, inputs: Inputs, tensors: Sequence[Tensor], formats: Sequence[Readable]
    ) -> Formula:
        """Return the kernel's one result as a formula, for another program to read."""
        leaves = self._leaves(inputs, [*map(inputs.slot, tensors)], formats)
        return Kernel.value, self.kernel, *leaves

    def _leaves(
        self, inputs: Inputs, slots: Sequence[int], formats: Sequence[Readable]
    ) -> list[Formula]:
        """Return a formula for each leaf, whose tensor is in its slot of `inputs`."""
        return [
            formats[site].formula(inputs, inputs[slot], VALUE, 0, self._count)
            if site >= 0
            else _plain_leaf(leaf, slot, inputs[slot].dtype, repeat)
            for leaf, slot, site, repeat in zip(
                self.kernel.leaves, slots, self.sites, self._repeats, strict=True
            )
        ]

    def foreseen(self, formats: Sequence[Format]) -> Program:
        """Return the program that will run if the formats are simple and tracing was right."""
        leaves = [
            formats[site].formula_in(slot)
            if site >= 0
            else _plain_leaf(leaf, slot, leaf.node.tensor.dtype, repeat)
            for slot, (leaf, site, repeat) in enumerate(
                zip(self.kernel.leaves, self.sites, self._repeats, strict=True)
            )
        ]
        return self._program(leaves, len(leaves), formats)

    def _program(
        self, leaves: Sequence[Formula], inputs: int, formats: Sequence[Readable]
    ) -> Program:
        is_noisy = bool(self._packed) and all(formats[site].bits != EXACT for site in self._packed)
        formula = (
            Kernel.results,
            self.kernel,
            is_noisy and not self.kernel.outputs[0].is_gradient,
            *leaves,
        )
        return program_for(formula, inputs + len(self._outputs), len(self._outputs), 0, self._count)


def _plain_leaf(leaf: Leaf, slot: int, dtype: torch.dtype, repeat: Sequence[int]) -> Formula:
    if leaf.storage is Storage.BITS:
        return terms.masked, 1, slot
    return (
        (terms.dense, slot, 0, dtype)
        if leaf.repeat == EACH
        else (terms.vector, slot, 0, dtype, Varying(repeat[0]), repeat[1])
    )
