"""Models how many machine instructions a program's CUDA kernel runs, without compiling it.

The figures are fitted to NVRTC's code for sm_90, as experiments/cuda_instructions.py counts it: at
the dearest width, which takes up to 0.7 more for each payload than 4 bits do.
"""

from __future__ import annotations

import functools
import math

from actnn.codec.cuda.source import axis_kind, can_be_wide, early_and_usual
from actnn.codec.layout import GROUP
from actnn.codec.programs.program import ALL, EACH, Line, Program
from actnn.codec.programs.terms import FUNCTIONS, Instruction
from actnn.codec.programs.tiling import ELEMENTS_A_THREAD

# For each value that they compute. All other functions take one instruction.
_FUNCTIONS = {
    "copy": 0,
    "divide": 10,
    "standardize": 2,
    "clamp": 2,
    "finite_or_one": 2,
    "sqrt": 10,
    "exp": 2,
    "sigmoid": 4,
    "tanh": 13,
    "normal_cdf": 10,
    "to_float16": 2,
}
# How many values a thread has of a line, by the kind of its runs.
_VALUES = {"kGroupRuns": 1, "kHalfRuns": 2, "kOctetRuns": 4, "kQuadRuns": 8, "kSplitRuns": 8}
# The rest are for each element. An axis finds the channels of a thread's elements.
_AXES = {
    "kGroupRuns": 0.45,
    "kHalfRuns": 0.6,
    "kOctetRuns": 0.9,
    "kQuadRuns": 1.3,
    "kSplitRuns": 2.6,
}
_OTHER_AXIS = 0.3
_LOADS, _STORES = {2: 1.3, 4: 0.45}, {2: 1.2, 4: 0.4}  # by the size of an element
_UNALIGNED = 7.5  # more for a load or a store, if each element has an address of its own
_STEPS = {"masked": 1.6, "position": 1.6, "row_sum": 2.2}
_KERNEL = 0.15
_RAGGED = 2.0  # more for a pack, if its last group is not full


@functools.lru_cache(maxsize=4096)
def instructions_per_element(program: Program) -> float:
    """Return the modelled count, set-up included, for tensors that are aligned to 16 bytes.

    An H100 issues about 7.5 instructions in the time in which it moves one byte.
    """
    is_wide = can_be_wide(program)
    lines = [program.lines[at] for at in sorted(early_and_usual(program)[1])]
    axes = {
        (step.inner, step.channels): _AXES.get(axis_kind(step, is_wide), _OTHER_AXIS)
        for step, *_ in lines
        if step.channels or step.op == "row_sum"
    }
    steps = (_cost(x, [program.lines[at] for at in x.operands], is_wide) for x in lines)
    is_ragged = is_wide and program.packs and program.stop % GROUP > 0
    return _KERNEL + _RAGGED * is_ragged + sum(axes.values()) + sum(steps)


def _cost(line: Line, operands: list[Line], is_wide: bool) -> float:
    step, _, run = line
    if run == ALL:
        return 0.0
    values = (
        ELEMENTS_A_THREAD
        if run == EACH
        else _VALUES[axis_kind(Instruction("", inner=run), is_wide)]
    )
    share, after = values / ELEMENTS_A_THREAD, operands[0].step.op if operands else ""
    if step.op in FUNCTIONS:
        is_fused = step.op in ("add", "subtract", "standardize") and after == "multiply"
        # Each element picks its own run's value, where runs may end anywhere.
        picks = sum(run == EACH < each.run and each.run % 4 > 0 for each in operands)
        return share * (_FUNCTIONS.get(step.op, 1) - is_fused) + 0.65 * picks
    if coding := step.coding:
        if step.op == "codes":
            return 5.4 + 1.3 * coding.dither + 2.9 * coding.rotate
        return 9.9 + coding.rotate * (0.55 if after == "standardize" else 2.1)
    if step.op in _STEPS:
        return _STEPS[step.op] + 3.0 * (step.op == "row_sum" and values > 2)
    assert step.place is not None
    if step.op == "table" or run != EACH:
        return 3.2 * share
    size = step.place.dtype.itemsize
    is_aligned = axis_kind(step, is_wide) != "kAnyhow" if step.op == "vector" else is_wide
    if step.op != "store":
        return _LOADS[size] + _UNALIGNED * (not is_aligned)
    is_clamped = step.number < math.inf and size == 4  # the other types clamp as they convert
    return _STORES[size] + 2 * is_clamped + _UNALIGNED * (not is_aligned)
