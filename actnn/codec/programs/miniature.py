"""Checks a back end on a program, by a small likeness of it that the same kernel can run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from actnn.codec import code_reference
from actnn.codec.layout import GROUP, ceil_div
from actnn.codec.programs import reference, tiling
from actnn.codec.programs.program import EACH, Line, Outline, Program
from actnn.codec.programs.terms import RESULTS, Instruction

# Back ends sum in orders of their own, and have their own approximations.
_INEXACT = {"row_sum", "sqrt", "exp", "sigmoid", "tanh", "normal_cdf"}
_INEXACT |= {"reciprocal", "inverse_sqrt"}
_FUSABLE = {"multiply", "multiply_add", "standardize", "codes", "pack"}
_ROUNDINGS = {"to_bfloat16": torch.bfloat16, "to_float16": torch.float16}
_SEED, _CHANNELS = 0x1234567890ABCDEF, 5
_NON_FINITE = {300: math.nan, 1100: math.inf, 1900: -math.inf}  # from the first element on


def _small(size: int) -> int:
    """Return a small size of the same kind. A row of five groups spans two warps."""
    kinds = {GROUP: 5 * GROUP, tiling.HALF_GROUP: 5 * tiling.HALF_GROUP, 8: 24, 4: 12, 1: 11}
    return size if size < 8 else next(x for unit, x in kinds.items() if size % unit == 0)


def miniature_of(program: Program) -> Program:
    """Return a likeness with a few tiles, as ragged an end, and each step's memory apart."""
    width, first = _small(program.width), 0 if program.outline.must_start_at_0 else GROUP
    unit = math.lcm(width, next(size for size in (GROUP, 8, 1) if program.stop % size == 0))
    stop = ceil_div(first + 2 * tiling.gpu_tile(width) + 531, unit) * unit
    lines, ends = [], [0] * len(program.sizes)
    for step, operands, run in program.lines:
        inner, channels = _small(step.inner), _small(step.channels)
        if step.inner > 1 and channels:
            is_by_row = step.inner * step.channels >= program.stop
            channels = ceil_div(stop, inner) if is_by_row else _CHANNELS
        place, coding = step.place, step.coding and step.coding._replace(elements=stop)
        if place:
            place = place._replace(at=ends[place.slot])
            ends[place.slot] += ceil_div(4 * stop + 64, 16) * 16
        lines.append(
            Line(
                Instruction(step.op, place, channels, inner, step.number, coding),
                operands,
                _small(run) if run > EACH else run,
            )
        )
    small = Program(Outline(lines), {}, len(ends), first, stop)
    small.sizes = [max(*sizes, 16) for sizes in zip(small.sizes, ends, strict=True)]
    return small


def _samples(program: Program) -> list[Tensor]:
    """Return random tensors. NumPy draws them, because torch refuses to under vmap."""
    generator, count = np.random.default_rng(0), program.stop
    tensors = [torch.zeros(size, dtype=torch.uint8, device="cpu") for size in program.sizes]

    def values(size: int) -> Tensor:
        x = torch.from_numpy(generator.random(size, np.float32) * 4 - 2)
        x[[program.first + at for at in _NON_FINITE]] = x.new_tensor([*_NON_FINITE.values()])
        return x

    halved = {line.operands[0] for line in program.lines if line.step.op == "low_half"}
    for at, (step, *_) in enumerate(program.lines):
        starts = None
        if (coding := step.coding) and coding.starts is not None:
            swing = min(coding.bits - 1, 8 - coding.bits)
            groups = torch.arange(ceil_div(count, GROUP) + 1, device="cpu")
            starts = tensors[coding.starts] = groups * coding.bits - groups % 2 * swing
        if step.place is None or step.op in RESULTS:
            continue
        memory = reference.region(program, step, tensors)
        if coding:
            code_reference.begin(memory, coding, _SEED + 1, None)
            code_reference.pack(values(count), memory, coding, starts, 0, count)
        elif step.op == "dense":
            memory.copy_(values(count)[program.first :])
        else:  # whole numbers, so that some equal a position
            bounds = (0, 256) if step.op == "masked" else (1, 4)
            memory.copy_(torch.from_numpy(generator.integers(*bounds, len(memory))))
            if at in halved and memory.dtype == torch.float32:
                memory.view(torch.bfloat16)[::2] = memory.flip(0)
    return tensors


def _outcome(program: Program, step: Instruction, tensors: Sequence[Tensor]) -> Tensor:
    memory = reference.region(program, step, tensors)
    if coding := step.coding:
        starts = None if coding.starts is None else tensors[coding.starts]
        return code_reference.unpack(memory, coding._replace(dither=True), starts, 0, program.stop)
    return memory


def are_equal(found: Tensor, expected: Tensor) -> bool:
    return bool(((found == expected) | (found.isnan() & expected.isnan())).all())


def _are_close(found: Tensor, expected: Tensor, tolerance: float, is_packed: bool) -> bool:
    if not tolerance:
        return are_equal(found, expected)
    finite, tolerance = expected.isfinite(), max(2 * torch.finfo(found.dtype).eps, tolerance)
    if not torch.equal(found.isfinite(), finite):
        return False
    found, expected = found[finite].double(), expected[finite].double()
    sizes = expected.abs()
    usual = sizes[sizes > 0].median().nan_to_num()  # against which a cancelled result is judged
    is_close = (found - expected).abs() <= tolerance * (sizes + usual)
    # A last bit can tip a code or a group's range, and the rotation spreads that around.
    return bool(is_close.sum() >= len(is_close) * (0.9 if is_packed else 1))


def _tolerance(program: Program) -> float:
    """Return 0 if all back ends must give the same bits. A last bit can tip a rounding."""
    ops = {line.step.op for line in program.lines}
    if not (ops & _INEXACT or (program.may_fuse and ops & _FUSABLE)):
        return 0.0
    return max([1e-4, *(2 * torch.finfo(x).eps for op, x in _ROUNDINGS.items() if op in ops)])


def agrees(
    run: Callable[[Sequence[Tensor], int], None], small: Program, device: torch.device
) -> bool:
    """Return whether `run`, given tensors and a seed, gives the reference's results."""
    expected = _samples(small)
    on_device = [x.to(device, copy=True) for x in expected]
    run(on_device, _SEED)
    reference.run(small, expected, _SEED, None)
    found, tolerance = [x.cpu() for x in on_device], _tolerance(small)
    for step in (line.step for line in small.lines if line.step.op in RESULTS):
        outcomes = (_outcome(small, step, tensors) for tensors in (found, expected))
        if not _are_close(next(outcomes), next(outcomes), tolerance, step.op == "pack"):
            return False
        for tensors in (found, expected):
            reference.region(small, step, tensors).zero_()
    return all(map(torch.equal, found, expected))  # nothing else was written
