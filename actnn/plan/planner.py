"""Decides, from a tape, what is kept of each value: packed, shared, derived or exact.

An action depends only on the tape up to its own operator. So a path that later takes another turn
leaves no wrong decision behind, and the first step keeps exactly what later ones do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from actnn.plan.actions import (
    DEFERRED,
    EXACT,
    HELD_ANYWAY,
    LOSSY,
    PROJECTED,
    Action,
    Derive,
    Instruction,
    Join,
    Keep,
    Pack,
    PackOperand,
    Plan,
    Result,
    Share,
)
from actnn.plan.hardware import Hardware
from actnn.tape import (
    RESULT,
    Call,
    Derivation,
    Fills,
    Form,
    Need,
    Read,
    Role,
    Stored,
    Tape,
    Value,
)

# A value that would take more passes to rebuild is packed, and starts a new chain. Noise adds up
# along a chain as time does, so faster hardware gets no longer ones.
MOST_PASSES = 24.0
_MOST_WAITING = 8
_SMALL, _SMALL_BESIDE_SCORES = 1 / 8, 1 / 2  # one copy of an attention mask serves all layers
_PACKED = Stored(1.0)
_WEIGHTS = Role.COMPUTED_WEIGHT, Role.PARAMETER
NOT_COVERED = "not covered by the rule"


class _Waiting(NamedTuple):
    """A result whose operand is not stored yet."""

    operand: int
    derivation: Derivation | None  # None if it is the same as the operand
    depth: int


def plan(tape: Tape, hardware: Hardware, projects: bool = False) -> Plan:
    """An action for each call. With `projects`, inputs of linear layers are projected."""
    planner = Planner(projects)
    return [planner.add(call, hardware) for call in tape]


class Planner:
    """`plan`, a call at a time, for a tape that is still being recorded."""

    def __init__(self, projects: bool) -> None:
        self._projects = projects
        self._stored: dict[int, Stored | None] = {}
        self._waiting: dict[int, _Waiting] = {}
        self._followers: defaultdict[int, list[int]] = defaultdict(list)
        self._parts: dict[int, Sequence[Value]] = {}
        self._centrings: dict[Hashable, int] = {}

    def add(self, call: Call, hardware: Hardware) -> Action:
        operator, values, _ = call
        self._stored.update((value.number, value.stored) for value in values)
        reasons = [self._why_exact(read, values) for read in operator.reads]
        if left_because := self._why_left(call, reasons):
            is_derived = operator.derivation and not operator.derivation.needs_function
            return Action(left_because, (), self._result(call, hardware) if is_derived else None)
        keeps = [
            self._keep(read, reason, values)
            for read, reason in zip(operator.reads, reasons, strict=True)
        ]
        packs = [step for keep in keeps[:1] for step in keep.first if type(step) is Pack]
        result = self._result(call, hardware, is_packed_here=bool(packs))
        if result and result.now and operator.reads and operator.reads[0].operand == RESULT:
            keeps[0] = Keep(LOSSY)  # a derived softmax's error is relative, which is always safe
        return Action("", tuple(keeps), result)

    # ---- What backward reads

    def _why_exact(self, read: Read, values: Sequence[Value]) -> str:
        value = values[0 if read.operand == RESULT else read.operand]
        if value.role in (Role.LEAF, Role.PARAMETER):
            return HELD_ANYWAY
        if read.exact_because:
            return read.exact_because
        if value.role == Role.COMPUTED_WEIGHT:
            return "a computed weight"
        if read.operand == RESULT:
            return ""
        if value.is_kept:
            return "another operator keeps it"
        is_doubtful = read.is_elementwise and value.fills and value.stored is None
        if value.fills == Fills.YES or is_doubtful:
            return "holds a mask's large values"
        return read.exact_unless_stored if value.stored is None else ""

    @staticmethod
    def _why_left(call: Call, reasons: Sequence[str]) -> str:
        operator, values, _ = call
        if not operator.has_function:
            return NOT_COVERED
        learning = (v for v, needs in zip(values, operator.gradients, strict=True) if needs)
        if values[operator.subject].role in _WEIGHTS and all(
            value.role in (*_WEIGHTS, Role.OTHER) for value in learning
        ):
            return "computes a weight"  # under our node, its result would pass for an activation
        if operator.needs_one_of and all(reasons[index] for index in operator.needs_one_of):
            return NOT_COVERED
        return ""

    def _keep(self, read: Read, reason: str, values: Sequence[Value]) -> Keep:
        if reason:
            return Keep(HELD_ANYWAY) if reason == HELD_ANYWAY else Keep(EXACT, reason)
        if read.is_deferred:
            return Keep(DEFERRED)
        value = values[read.operand]
        is_beside_weight = any(each.role in _WEIGHTS for each in values)
        if self._projects and read.may_project and is_beside_weight and value.stored is None:
            return Keep(PROJECTED)
        return Keep(LOSSY, "", tuple(self._store(read, value)))

    def _is_readable(self, number: int) -> bool:
        stored = self._stored.get(number)
        return stored is not None and not stored.is_speculative

    def _store(self, read: Read, value: Value) -> list[Instruction]:
        """Stores the value, if it is not stored yet: as itself, or by what it is made of."""
        number, may_share = value.number, value.is_isolated or not read.isolates
        if self._is_readable(number) and may_share:
            return []
        if read.isolates and not value.is_whole:
            return [Pack(None, _PACKED)]
        steps: list[Instruction] = []
        waiting = self._waiting.get(number)
        if waiting and value.has_operand and not read.isolates:
            if self._stored.get(waiting.operand) is None:
                steps = [PackOperand(waiting.operand, _PACKED)]
                steps += self._note_stored(waiting.operand, _PACKED)
        elif number in self._parts and read.takes_parts and may_share:
            steps = self._join(number)
        if steps and self._is_readable(number):
            return steps
        return [*steps, Pack(number, _PACKED), *self._note_stored(number, _PACKED)]

    def _join(self, number: int) -> list[Instruction]:
        parts = self._parts.pop(number)
        known = [self._stored[p.number] if self._is_readable(p.number) else None for p in parts]
        stored = Stored(1 + sum((each or _PACKED).passes for each in known) / len(parts))
        if stored.passes > MOST_PASSES:
            return []
        packs: list[Pack | None] = []
        packed: list[int] = []
        for part, each in zip(parts, known, strict=True):
            is_there = each is not None or part.number in packed
            packs.append(
                None if is_there else Pack(part.number if part.is_whole else None, _PACKED)
            )
            if part.is_whole and not is_there:
                packed.append(part.number)
                self._waiting.pop(part.number, None)  # perhaps for another part
        later = [step for each in packed for step in self._note_stored(each, _PACKED)]
        return [Join(number, stored, tuple(packs)), *later, *self._note_stored(number, stored)]

    def _note_stored(self, number: int, stored: Stored) -> list[Instruction]:
        """Derives all that has waited for the value."""
        self._stored[number] = stored
        self._waiting.pop(number, None)
        steps: list[Instruction] = []
        for follower in self._followers.pop(number, ()):
            if (waiting := self._waiting.get(follower)) is None:
                continue
            if waiting.derivation is None:
                steps += [Share(follower, number), *self._note_stored(follower, stored)]
            elif derived := _derived(waiting.derivation, [stored]):
                steps += [Derive(follower, derived), *self._note_stored(follower, derived)]
        return steps

    # ---- The result

    def _result(
        self, call: Call, hardware: Hardware, is_packed_here: bool = False
    ) -> Result | None:
        operator, values, number = call
        if (derivation := operator.derivation) is None:
            return None
        operands = [values[term.operand] for term in derivation.terms]
        if derivation.form == Form.CONCATENATION:
            if any(value.role != Role.ACTIVATION for value in operands):
                return None
            self._parts[number] = operands
            return Result((False,) * len(operands), None)
        known = [None if value.is_kept else self._stored[value.number] for value in operands]
        is_known_again = all(value.is_whole and value.number >= 0 for value in operands)
        if derivation.form == Form.CENTRING and known[1] is None and is_known_again:
            twin = self._centrings.setdefault((operands[0].number, operands[1].number), number)
            if twin != number:
                return self._repeat(number, twin)
            if known[0] is None:
                return Result((), None)  # only followed, in case it is computed again
        copies = tuple(
            term.need == Need.COPY or (index > 0 and each is None)
            for index, (term, each) in enumerate(zip(derivation.terms, known, strict=True))
        )
        if unpacks_affine := derivation.form == Form.NORM and is_packed_here:
            stored: Stored | None = _PACKED
        elif known[0] is None:
            return self._wait(number, operands[0], derivation, copies) if derivation.waits else None
        else:
            passes = derivation.passes + hardware.passes_of_product(derivation.flops)
            stored = _derived(derivation._replace(passes=passes), known)
        self._stored[number] = stored
        return stored and Result(copies, Derive(number, stored), unpacks_affine)

    def _repeat(self, number: int, twin: int) -> Result:
        if (stored := self._stored.get(twin)) is not None:
            self._stored[number] = stored
            return Result((), Share(number, twin))
        self._waiting[number] = _Waiting(twin, None, 0)
        self._followers[twin].append(number)
        return Result((), None)

    def _wait(
        self, number: int, operand: Value, derivation: Derivation, copies: tuple[bool, ...]
    ) -> Result | None:
        earlier = self._waiting.get(operand.number)
        depth = earlier.depth + 1 if earlier else 0
        if depth >= _MOST_WAITING or operand.number < 0 or operand.is_kept:
            return None
        self._waiting[number] = _Waiting(operand.number, derivation, depth)
        self._followers[operand.number].append(number)
        return Result(copies, None)


def _derived(derivation: Derivation, operands: Sequence[Stored | None]) -> Stored | None:
    """None if an operand is not to be had, or the chain would grow too long."""
    passes, is_speculative, room = 0.0, derivation.form == Form.SCORES, _SMALL
    for term, stored in zip(derivation.terms, operands, strict=False):
        if term.need == Need.COPY:
            continue
        if stored is None:
            if term.need == Need.STORED or term.share > room:
                return None
        elif term.need == Need.SMALL:
            return None
        else:
            passes += stored.passes * term.share
            if stored.is_speculative:
                is_speculative, room = True, _SMALL_BESIDE_SCORES
    if derivation.form == Form.SUM and None not in operands:
        passes += 2  # the noise adds up, and a second value is decoded
    elif derivation.form != Form.MASK:
        passes += derivation.passes
    if passes > MOST_PASSES:
        return None
    return Stored(passes, is_speculative and derivation.form != Form.SOFTMAX)
