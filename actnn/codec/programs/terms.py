"""The terms of which programs are made. Each has a float32 value for every element of a tensor.

Elements are counted in memory order. Tensors are named by slots: inputs count up from 0, and
outputs down from -1. reference.py beside this file defines what each term computes.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

# Both in the order of cpu/interpreter.h.
FUNCTIONS = (
    "copy",
    "add",
    "subtract",
    "multiply",
    "divide",
    "multiply_add",
    "standardize",
    "clamp",
    "choose",
    "equal",
    "finite_or_one",
    "sqrt",
    "exp",
    "sigmoid",
    "tanh",
    "normal_cdf",
    "to_bfloat16",
    "to_float16",
    "reciprocal",
    "inverse_sqrt",
    "low_half",
    "at_least",
)
OPS = (
    "number",
    "dense",
    "vector",
    "position",
    "codes",
    "masked",
    "row_sum",
    "store",
    "table",
    "pack",
    *FUNCTIONS,
)
RESULTS = "store", "table", "pack"


class Coding(NamedTuple):
    """A payload in the fast format."""

    elements: int
    bits: int  # at least the average, if groups have widths of their own
    dither: bool
    rotate: bool
    starts: int | None = None  # the slot of those widths' running sums
    # It belongs to a `Packed`, so every back end must give the same bits for its whole program.
    is_stored: bool = False


class Place(NamedTuple):
    """Where numbers lie: in which tensor, from which of its bytes on, and as what."""

    slot: int
    at: int = 0
    dtype: torch.dtype = torch.float32


class Instruction(NamedTuple):
    """What a term does, less its operands. Element i has the channel `i // inner % channels`."""

    op: str
    place: Place | None = None
    channels: int = 0
    inner: int = 1
    number: float = 0.0
    coding: Coding | None = None


class Term:
    __slots__ = "depth", "operands", "step"

    def __init__(self, step: Instruction, *operands: Term | float) -> None:
        self.step = step
        self.operands = [x if isinstance(x, Term) else number(x) for x in operands]
        self.depth: int = 1 + max((x.depth for x in self.operands), default=0)

    def __add__(self, other: Term | float) -> Term:
        return Term(Instruction("add"), self, other)

    def __sub__(self, other: Term | float) -> Term:
        return Term(Instruction("subtract"), self, other)

    def __rsub__(self, other: float) -> Term:
        return Term(Instruction("subtract"), other, self)

    def __mul__(self, other: Term | float) -> Term:
        return self if other == 1 else Term(Instruction("multiply"), self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return Term(Instruction("divide"), self, other)

    def __rtruediv__(self, other: float) -> Term:
        return Term(Instruction("divide"), other, self)

    def __neg__(self) -> Term:
        return self * -1


# A function that gives terms, and its arguments, which may be formulas themselves. It is quick to
# make and has a hash, so the terms are built only the first time that it is seen.
Formula = tuple[Any, ...]


class Varying(int):
    """Marks a size in a formula that changes with the batch, such as a number of rows.

    Terms may hold it as their channels, place or count, but may not compute with it. Formulas that
    differ only in such sizes are put in order once, which is most of the work of making a program.
    """

    __slots__ = ()


def evaluate(formula: Formula) -> Any:
    function, *arguments = formula
    return function(*(evaluate(x) if type(x) is tuple else x for x in arguments))


# ---- Values


def number(value: float) -> Term:
    return Term(Instruction("number", number=float(value)))


def dense(slot: int, at: int, dtype: torch.dtype) -> Term:
    """`at` is where element 0 lies, or would lie if the tensor began that early."""
    return Term(Instruction("dense", Place(slot, at, dtype)))


def vector(slot: int, at: int, dtype: torch.dtype, channels: int, inner: int) -> Term:
    """Return a value for each channel."""
    return Term(Instruction("vector", Place(slot, at, dtype), channels, inner))


def position(width: int) -> Term:
    """Return each element's position within its row of 8 to 2^24 elements."""
    return Term(Instruction("position", channels=width))


def codes(slot: int, at: int, coding: Coding) -> Term:
    return Term(Instruction("codes", Place(slot, at, torch.uint8), coding=coding))


def masked(x: Term | float, slot: int) -> Term:
    """Return `x`, or 0 where the mask is clear, whatever `x` is there."""
    return Term(Instruction("masked", Place(slot, 0, torch.uint8)), x)


def row_sum(width: int, *factors: Term) -> Term:
    """Sum one term or the product of two over each row, of a width that `tiling.can_sum` allows."""
    return Term(Instruction("row_sum", inner=width), *factors)


# ---- Functions


def multiply_add(a: Term, b: Term | float, c: Term | float) -> Term:
    return Term(Instruction("multiply_add"), a, b, c)


def standardize(x: Term, centre: Term | float, factor: Term | float) -> Term:
    return Term(Instruction("standardize"), x, centre, factor)


def clamp(x: Term, low: float, high: float = math.inf) -> Term:
    """Limit `x` to a range. A NaN stays."""
    return (
        Term(Instruction("at_least"), x, low)
        if high == math.inf
        else Term(Instruction("clamp"), x, low, high)
    )


def choose(flag: Term, a: Term | float, b: Term | float) -> Term:
    return Term(Instruction("choose"), flag, a, b)


def equal(a: Term, b: Term | float) -> Term:
    return Term(Instruction("equal"), a, b)


def finite_or_one(x: Term) -> Term:
    return Term(Instruction("finite_or_one"), x)


def rounded(x: Term, dtype: torch.dtype) -> Term:
    """Round `x` as if it had been stored as that type."""
    return (
        x if dtype is torch.float32 else Term(Instruction(str(dtype).replace("torch.", "to_")), x)
    )


def sqrt(x: Term) -> Term:
    return Term(Instruction("sqrt"), x)


def reciprocal(x: Term) -> Term:
    """Invert a magnitude from 2^-126 to 2^126. That takes a GPU one instruction, `1 / x` nine."""
    return Term(Instruction("reciprocal"), x)


def inverse_sqrt(x: Term) -> Term:
    """Return 1 / sqrt(x) of a number that is not subnormal. It costs a GPU one instruction."""
    return Term(Instruction("inverse_sqrt"), x)


def low_half(x: Term) -> Term:
    """Return the last 16 bits of a float32, read as a bfloat16."""
    return Term(Instruction("low_half"), x)


def exp(x: Term) -> Term:
    return Term(Instruction("exp"), x)


def sigmoid(x: Term) -> Term:
    return Term(Instruction("sigmoid"), x)


def tanh(x: Term) -> Term:
    return Term(Instruction("tanh"), x)


def bell(x: Term) -> Term:
    return exp(x * x * -0.5)


def normal_cdf(x: Term) -> Term:
    return Term(Instruction("normal_cdf"), x, bell(x))


# ---- Results


def store(x: Term, dtype: torch.dtype, slot: int = -1, at: int = 0) -> Term:
    """The program's first element goes to `at`."""
    return Term(Instruction("store", Place(slot, at, dtype), number=math.inf), x)


def store_finite(x: Term, dtype: torch.dtype) -> Term:
    """Store a rebuilt value, which noise must not carry beyond the end of its type."""
    return Term(Instruction("store", Place(-1, 0, dtype), number=torch.finfo(dtype).max), x)


def table(x: Term | float, place: Place, channels: int, inner: int) -> Term:
    """Store, for each channel, the value of the first element that has it."""
    return Term(Instruction("table", place, channels, inner), x)


def pack(x: Term, slot: int, at: int, coding: Coding) -> Term:
    return Term(Instruction("pack", Place(slot, at, torch.uint8), coding=coding), x)
