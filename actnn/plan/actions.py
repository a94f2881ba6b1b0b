"""What a plan tells the runner to do at one operator. Numbers are those of the tape's values."""

from __future__ import annotations

from typing import NamedTuple

from actnn.tape import Stored


class Pack(NamedTuple):
    """Quantize the value that is being read."""

    number: int | None  # None makes the operand, a part of a value, a value of its own
    stored: Stored


class PackOperand(NamedTuple):
    """Quantize what the value that is being read was made of."""

    number: int
    stored: Stored


class Join(NamedTuple):
    """Store a concatenation as its parts."""

    number: int
    stored: Stored
    parts: tuple[Pack | None, ...]  # None where a part is stored already


class Derive(NamedTuple):
    """Make a value a function of stored ones."""

    number: int
    stored: Stored


class Share(NamedTuple):
    """Make a value the same as an earlier result of the very same computation."""

    number: int
    twin: int


Instruction = Pack | PackOperand | Join | Derive | Share

LOSSY, PROJECTED, DEFERRED, EXACT, HELD_ANYWAY = "lossy", "projected", "deferred", "exact", "held"


class Keep(NamedTuple):
    """How one tensor that backward reads is kept."""

    how: str
    reason: str = ""  # why it is exact
    first: tuple[Instruction, ...] = ()  # what stores it


class Result(NamedTuple):
    """What is noted of an operator's result, so that it can be derived now or later."""

    copies: tuple[bool, ...]  # which terms are copied
    now: Derive | Share | None
    unpacks_affine: bool = False  # this norm has packed its input, with its weight and bias


class Action(NamedTuple):
    left_because: str  # why PyTorch's own node stays; empty if our Function takes its place
    keeps: tuple[Keep, ...] = ()  # one for each read
    result: Result | None = None


Plan = list[Action]
