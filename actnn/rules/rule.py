"""`Rule`: what backward reads of one operator call, how it may be lossy, how its result is derived.

A rule is worked out once for each signature, from descriptions of the tensors and never from the
tensors. So it cannot depend on anything that the signature leaves out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from actnn._torch.compiler import hint
from actnn.codec.format import Format
from actnn.codec.geometry import Geometry, shared_geometry
from actnn.codec.layout import DTYPES, GroupSize
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.terms import Formula
from actnn.rules import styles
from actnn.rules.styles import Packing, Style
from actnn.saved.derived import Recipe
from actnn.saved.entry import Size
from actnn.saved.reading import Reading
from actnn.tape import (
    LEAST_ELEMENTS,
    RESULT,
    Derivation,
    Form,
    Kind,
    Need,
    Operator,
    Read,
    Role,
    Term,
)

_GROUP_BYTES = 8  # its least value and its step, beside up to a byte for each element

Gradients = Sequence[Tensor | None]
Backward = Callable[[Tensor, Reading], Gradients]
# forward(run, tensors) returns the result and what else backward needs, or None to keep PyTorch's
# node. `run()` is PyTorch's own call; if it works in place, it builds no graph.
Forward = Callable[[Callable[[], Any], Sequence[Tensor]], tuple[Any, Sequence[Any] | None]]
# Small new tensors that a recipe takes after its operands, from the tensors and the extras.
Constants = Callable[[Sequence[Tensor], Sequence[Any]], Sequence[Tensor]]


class Operand:
    """A tensor argument, as far as the signature tells."""

    def __init__(self, position: int, x: Tensor) -> None:
        self.position, self.shape, self.dtype, self.device = position, x.shape, x.dtype, x.device
        self.requires_grad, self.is_parameter = x.requires_grad, type(x) is nn.Parameter
        self.is_sparse = x.layout is not torch.strided
        self.geometry = shared_geometry(x.shape, (0,) * x.dim() if self.is_sparse else x.stride())
        self.ndim, self.numel = len(self.shape), self.geometry.numel
        self.is_packable = bool(self.dtype in DTYPES and self.numel >= LEAST_ELEMENTS)
        self.is_followed = False  # the runner looks its value up
        self.needs_role = False  # and must tell whether it is a weight
        self.must_isolate: Hashable = None

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(slots=True)
class Prepared:
    """How a reader packs values of one layout and type."""

    layout: Geometry
    dtype: torch.dtype
    packing: Packing
    is_as_it_lies: bool  # in the value's own memory order
    size: Size
    formats: dict[int, Format]  # by width


class Reader:
    """What goes with a `Read` and is not on the tape."""

    def __init__(
        self, style: Style, affine: Sequence[Operand | None] = (), masked: Style | None = None
    ) -> None:
        self.style, self.affine, self.masked_style = style, affine, masked
        self.needs_history = False
        self.prepared: Prepared | None = None  # for the latest value


class Pieces(NamedTuple):
    """Among the extras: a tensor that is made and packed a piece at a time."""

    tensors: Iterator[Tensor]
    elements: int
    dtype: torch.dtype  # that is enough if it stays exact
    style: Style


class Computed(NamedTuple):
    """Among the extras: a tensor that is packed as it is worked out, and never exists."""

    inputs: Inputs
    formula: Formula
    layout: Geometry
    dtype: torch.dtype  # that is enough if it stays exact
    style: Style


class Plain(NamedTuple):
    """What PyTorch's own node keeps of a call, beside parameters."""

    operands: tuple[int, ...] = ()
    has_result: bool = False
    other_bytes: int = 0  # with those of small operands

    @classmethod
    def of(cls, operands: Sequence[Operand], has_result: bool, other_bytes: int) -> Plain:
        small = sum(x.nbytes for x in operands if not (x.is_packable or x.is_parameter))
        return cls(tuple(x.position for x in operands), has_result, other_bytes + small)


def is_number(x: object) -> TypeGuard[float]:
    return isinstance(x, (int, float))


def broadcast_elements(*operands: Operand) -> int:
    shapes = [x.shape[::-1] for x in operands]
    rank = max(map(len, shapes))
    return math.prod(max(hint(s[d]) for s in shapes if d < len(s)) for d in range(rank))


def is_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    return name.endswith("_")


@functools.cache
def _named(name: str) -> tuple[str, bool]:
    """An operator's plain name, and whether this spelling works in place."""
    return name.removeprefix("__i").strip("_"), is_in_place(name)


@dataclass(slots=True)
class Setting:
    """The circumstances of a call."""

    has_autocast: bool
    has_hooks: bool  # the user's saved-tensor hooks
    is_traced: bool  # by a compiler
    slice_bytes: int
    group_size: GroupSize | None  # the user's
    is_accelerated: bool = False  # the hardware that is planned for pays for each launch
    is_careful: bool = False  # the hazard of the usual rule has come about


@dataclass(slots=True, eq=False, repr=False)
class Rule:
    """A function of `rules/` fills it in. One that it leaves empty leaves the call to PyTorch."""

    function: Any
    operands: Sequence[Operand]
    setting: Setting
    name: str = ""
    in_place: bool = False
    reads: list[Read] = field(default_factory=list)
    readers: list[Reader] = field(default_factory=list)
    _needs_one_of: tuple[int, ...] = ()
    _subject: int = 0
    kind: Kind = Kind.PLAIN  # of what backward reads
    backward: Backward | None = None
    forward: Forward | None = None
    inputs: tuple[int | None, ...] = ()  # the operand behind each of backward's results
    own: tuple[str, int] = "nothing", 0  # what the report calls the extras, and their width
    plain: Plain | None = None  # else the runner reads it off PyTorch's node
    recipe: Recipe | None = None
    derivation: Derivation | None = None
    constants: Constants | None = None
    takes_mask: bool = False  # the recipe's last argument is the first extra
    result_layout: Geometry | None = None  # if the recipe sees the result in another shape
    dim: int = 0  # of a concatenation
    has_exact_zeros: bool = False  # the result is 0 wherever the mask is clear
    may_read_result: bool = False  # backward can do with the result alone
    is_elementwise: bool = (
        False  # whatever divides by the result may in effect divide by an operand
    )
    released: tuple[int, ...] = ()
    reduced: tuple[int, ...] | None = None  # the dimensions of a sum or mean; () for all
    may_convert: bool = False  # the result may be of any type, or on another device
    needs_no_graph: bool = False  # PyTorch computes the same bits with gradients off
    # Tells from the tensors that the rule for a careful setting must take over.
    hazard: Callable[[Sequence[Tensor]], bool] | None = None
    pattern: object = None  # its part in a shortcut; see shortcuts.py
    detached: int | None = None  # an exact read whose tensor a shortcut needs to be gone
    is_free: bool = False  # its operands cost little to hold, so its result is computed again
    shares_rebuild: bool = False  # backward loads its first read by `load_shared`
    # Set by `finish`.
    operator: Operator | None = None  # None if there is nothing to plan
    followed: Sequence[tuple[int, Operand, Geometry]] = ()
    terms: Sequence[int] = ()  # the derivation's operands
    needs_stored: int | None = None  # an operand without which there is nothing to do
    runs_plainly: bool = False  # PyTorch's own call is all of the forward
    runs_in_function: bool = False  # and the Function makes it
    # Set by the runner.
    number: int = 0
    inputs_of: Callable[[Sequence[Any]], Sequence[Any]] = tuple
    left_because: str = "not covered by the rule"
    left_keeps: tuple[tuple[str, int], ...] | None = None  # operands, with their nodes' names
    careful: Rule | None = None
    may_add_fills: bool = False
    passes_fills: bool = False

    def __post_init__(self) -> None:
        self.name, self.in_place = _named(getattr(self.function, "__name__", ""))

    def lossy(
        self,
        x: Operand,
        style: Style = styles.by_rank,
        *,
        exact_unless_stored: str = "",
        is_elementwise: bool = False,
        is_deferred: bool = False,
        may_project: bool = False,
        affine: Sequence[Operand | None] = (),
    ) -> int:
        """Backward reads `x` and bears noise in it. Returns the number by which it loads it."""
        if is_elementwise and x.ndim > 1 and x.shape[-1] == 1:
            exact_unless_stored = exact_unless_stored or "a broadcast or constant factor"
        isolates = style.must_isolate is not None
        x.must_isolate = style.must_isolate if isolates else x.must_isolate
        takes_parts = not isolates or style.must_isolate == styles.BY_CHANNEL
        reasons = self._obstacle(x, isolates), exact_unless_stored
        flags = is_elementwise, isolates, takes_parts, is_deferred, may_project
        return self._add(Read(x.position, *reasons, *flags), Reader(style, affine))

    def factor(self, x: Operand, style: Style, may_project: bool = False) -> int:
        """Of a product. One that needs no gradient is a mask, a table or a graph."""
        unless = "" if x.requires_grad else "a constant"
        return self.lossy(x, style, exact_unless_stored=unless, may_project=may_project)

    def exact(self, x: Operand, reason: str = "a computed weight") -> int:
        return self._add(Read(x.position, reason), Reader(styles.by_rank))

    def lossy_result(self, style: Style, masked_style: Style) -> int:
        """Backward reads the result: derived if it can be, else exact until it is released."""
        return self._add(Read(RESULT, is_deferred=True), Reader(style, (), masked_style))

    def release(self, *operands: Operand) -> None:
        """Backward does not divide by these, so noise is safe in what they were made of."""
        self.released += tuple(x.position for x in operands)

    def plain_keeps(self, *operands: Operand, result: bool = False, nbytes: int = 0) -> None:
        """For a forward that never builds PyTorch's node."""
        self.plain = Plain.of(operands, result, nbytes)

    def replace(
        self,
        backward: Backward,
        *inputs: Operand | None,
        forward: Forward | None = None,
        needs_one_of: Sequence[int] = (),
    ) -> None:
        """Our Function takes the place of PyTorch's node. An in-place target is the first input.

        With `needs_one_of`, only if one of those reads is lossy.
        """
        self.backward, self.forward = backward, forward
        self.inputs = tuple(None if x is None else x.position for x in inputs)
        self._needs_one_of, self._subject = tuple(needs_one_of), self.inputs[0] or 0
        if self.in_place and self.plain is None:
            self.plain_keeps(nbytes=self.operands[self._subject].nbytes)

    def derive(
        self,
        recipe: Recipe,
        *operands: Operand | tuple[Operand, Need],
        nbytes: int | None = None,
        waits: bool = False,
        packs_operand: bool = False,
        needs_function: bool = True,
        flops: float = 0,
        is_elementwise: bool = True,
    ) -> None:
        """The result, of `nbytes` or else the first operand's, is `recipe` of the operands.

        The first must be stored. `Derivation` explains the flags.
        """
        needs = [x if isinstance(x, tuple) else (x, Need.STORED_OR_SMALL) for x in operands]
        needs[0] = needs[0][0], Need.STORED
        size = hint(needs[0][0].nbytes if nbytes is None else nbytes)
        terms = tuple(Term(x.position, self._share(x, size), need) for x, need in needs)
        self.recipe, self.is_elementwise = recipe, is_elementwise
        flags = waits, packs_operand, needs_function and self.backward is not None
        rounded = 2 ** math.ceil(math.log2(flops)) if flops >= 1 else 0
        self.derivation = Derivation(terms, recipe.passes, recipe.form, *flags, rounded)

    def finish(self) -> None:
        """Works out what the tape and the runner need."""
        has_function, derivation = self.backward is not None, self.derivation
        if not (has_function or derivation):
            return
        is_joined = derivation is not None and derivation.form == Form.CONCATENATION
        roles = []
        for x in self.operands:
            x.is_followed |= x.is_packable and not (x.is_parameter or x.is_sparse)
            x.needs_role = has_function or is_joined
            unfollowed = Role.PARAMETER if x.is_parameter else Role.OTHER
            roles.append(Role.ACTIVATION if x.is_followed else unfollowed)
        self.followed = [(x.position, x, x.geometry) for x in self.operands if x.is_followed]
        self.runs_plainly = self.forward is None and not self.setting.has_hooks
        # Autocast would cache a weight's copy that has no history.
        is_usual = not (self.in_place or self.setting.has_autocast or self.setting.is_traced)
        self.runs_in_function = self.needs_no_graph and self.runs_plainly and is_usual
        if derivation is not None:
            self.terms = [term.operand for term in derivation.terms]
            may_wait = derivation.waits or is_joined or derivation.form == Form.CENTRING
            self.needs_stored = None if has_function or may_wait else self.terms[0]
        self.operator = Operator(
            self.name,
            self.operands[0].device,
            tuple(roles),
            tuple(x.requires_grad for x in self.operands),
            tuple(self.reads),
            has_function,
            self._needs_one_of,
            self._subject,
            derivation,
        )

    def _add(self, read: Read, reader: Reader) -> int:
        self.reads.append(read)
        self.readers.append(reader)
        if read.operand != RESULT and not self.setting.is_traced:
            reader.needs_history = self.operands[read.operand].requires_grad
        return len(self.reads) - 1

    def _share(self, x: Operand, size: int) -> float:
        once = x.geometry.without_repeats
        if not self._can_view(x.geometry, once):
            return 1.0
        share = hint(once.numel) * x.dtype.itemsize / size
        return next((each for each in (1 / 8, 1 / 4, 1 / 2) if share <= each), 1.0)

    def _can_view(self, own: Geometry, other: Geometry) -> bool:
        """Under a compiler, only the elements of a tensor itself exist."""
        return not self.setting.is_traced or own.runs == other.runs

    def _obstacle(self, x: Operand, isolates: bool) -> str:
        """Why `x` is exact, whatever it holds."""
        if not x.is_packable:
            return "small" if x.dtype in DTYPES else str(x.dtype).removeprefix("torch.")
        geometry, group = x.geometry, self.setting.group_size
        if group == "row" and x.ndim <= 3:
            group = hint(x.shape[geometry.moving_dims[-1]]) if geometry.moving_dims else None
        if isinstance(group, int) and _GROUP_BYTES / group + 1 >= x.dtype.itemsize:
            return "groups this small would save nothing"
        if geometry.is_dense:
            return ""
        if geometry.overlaps and (isolates or geometry.has_gaps):
            return "overlapping windows"
        once = geometry.without_repeats
        is_worth_it = once.numel >= LEAST_ELEMENTS and self._can_view(geometry, once)
        return "" if is_worth_it else "a broadcast"
