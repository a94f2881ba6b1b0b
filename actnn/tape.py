"""The tape: the operators and values of one path through a block of the model.

It holds no tensor and no size, only what the planner needs to know of sizes, such as that one
operand is much smaller than the result. So a batch of another length has the same tape.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch

# Below this many elements, packing saves too little to pay for its time.
LEAST_ELEMENTS = 1024
RESULT = -1  # in place of an operand's position


class Kind(enum.IntEnum):
    """How a tensor's harm grows at the lowest widths, where trials do not show it."""

    PLAIN = 0
    UNEVEN = 1  # each group has a width of its own, but one bit leaves nothing to share out
    PRODUCT = 2  # it is multiplied by itself, as in a norm over rows, or by another lossy tensor
    CURVED = 3  # a smooth activation reads it, and the errors of its layers compound
    EXPONENTIAL = 4  # attention's scores are made of it
    RECTIFIED = 5  # ReLUs are recomputed from it; the share that flips follows the noise's root


class Role(enum.IntEnum):
    """What a tensor is to the model. Only an activation may be lossy."""

    ACTIVATION = 0
    OTHER = 1  # too small or too unusual to follow
    LEAF = 2  # autograd holds it in any case
    COMPUTED_WEIGHT = 3
    PARAMETER = 4


class Fills(enum.IntEnum):
    """Whether a value holds a mask's fills, such as -1e9, which would swamp their neighbours."""

    NO = 0
    PERHAPS = 1
    YES = 2


class Stored(NamedTuple):
    """What it takes to get a value back in backward."""

    passes: float  # over memory of its size
    is_speculative: bool = False  # attention's scores: worth rebuilding only under a softmax


class Value(NamedTuple):
    """An activation, as one operator finds it."""

    number: int  # values count up as the tape meets or makes them; -1 if it is not followed
    role: Role = Role.OTHER
    stored: Stored | None = None
    is_whole: bool = True  # the operand is the value itself, not another view of it
    is_kept: bool = False  # some node of PyTorch's holds it exact
    fills: Fills = Fills.NO
    is_isolated: bool = False  # it is stored with the slices apart that this operator divides
    has_operand: bool = False  # what it was made of is still there to be packed


class Read(NamedTuple):
    """A tensor that an operator's backward reads, and on what terms it may be lossy."""

    operand: int
    exact_because: str = ""
    exact_unless_stored: str = ""
    is_elementwise: bool = False  # then one extreme value must not spoil its neighbours
    isolates: bool = False  # a norm reads it, so a quiet slice must not get a loud one's noise
    takes_parts: bool = True  # a concatenation may be stored part by part
    is_deferred: bool = False  # exact, until a later operator shows that noise is safe
    may_project: bool = False


class Form(enum.IntEnum):
    """The kinds of derivation that the planner tells apart."""

    PLAIN = 0
    SUM = 1
    MASK = 2
    NORM = 3
    SCORES = 4
    SOFTMAX = 5
    CENTRING = 6  # x - mean, which hand-written norms compute twice
    CONCATENATION = 7


class Need(enum.IntEnum):
    """What a derivation needs of an operand."""

    STORED_OR_SMALL = 0  # a small one is copied
    STORED = 1
    SMALL = 2  # it must be exact, as a divisor must
    COPY = 3  # whatever its size


class Term(NamedTuple):
    """An operand of a derivation."""

    operand: int
    share: float  # its bytes over the result's, rounded up to 1, 1/2, 1/4 or 1/8
    need: Need


class Derivation(NamedTuple):
    """How an operator's result follows from its operands."""

    terms: tuple[Term, ...]
    passes: float
    form: Form = Form.PLAIN
    waits: bool = False  # a later operator may be the first to store the operand
    packs_operand: bool = False  # better than the result, because others can share it
    needs_function: bool = True  # it uses what only our own forward makes, or is safe only then
    flops: int = 0  # of a product, for each byte of the result; a power of two


class Operator(NamedTuple):
    """What a rule says of a call, less the sizes."""

    name: str
    device: torch.device
    roles: tuple[Role, ...]  # as far as types and sizes tell; activations are looked up
    gradients: tuple[bool, ...]  # which operands need one
    reads: tuple[Read, ...] = ()
    has_function: bool = False
    needs_one_of: tuple[int, ...] = ()  # of the reads to be lossy, or the Function saves nothing
    subject: int = 0  # the operand that it works on
    derivation: Derivation | None = None


class Call(NamedTuple):
    """One entry of a tape."""

    operator: Operator
    values: tuple[Value, ...]  # one for each operand
    result: int  # the number that the result gets, if the operator has a derivation


Tape = list[Call]
