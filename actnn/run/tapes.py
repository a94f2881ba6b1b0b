"""The tapes that a compressor has recorded with their plans, and a cursor that moves along them.

Tapes that begin alike share their beginning, so together they are a tree. A new one starts with
each block of the model: blocks that are alike then share one, and skipping a block costs nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from actnn.plan.actions import Action
from actnn.plan.hardware import Hardware, hardware_for
from actnn.plan.planner import Planner
from actnn.rules.rule import Rule
from actnn.tape import Call, Operator, Tape, Value

LONGEST_TAPE = 512  # a longer block, or a loop, goes on with another
MOST_CALLS = 8192  # on all tapes together; then they are recorded afresh
MOST_RULES = 2048

Branches = dict[Hashable, "Recorded"]


class Recorded(NamedTuple):
    """A call on a tape, its action, and the calls that have come next, by their guards."""

    call: Call
    action: Action
    next: Branches


class Tapes:
    def __init__(self, plan_for: str | None = None, projects: bool = False) -> None:
        self.plan_for, self.projects = plan_for, projects
        self.rules: dict[Hashable, Rule] = {}  # by signature
        self.first: Branches = {}
        self.calls = 0
        self._operators: dict[Operator, int] = {}
        self._numbers = itertools.count()

    def hardware(self, device: torch.device) -> Hardware:
        return hardware_for(device, self.plan_for)

    def add_rule(self, signature: Hashable, rule: Rule) -> None:
        """Numbers its operator, which makes guards quick. A traced call has no signature."""
        if len(self._operators) >= MOST_CALLS:
            self._operators = {}
        if rule.operator is not None:
            rule.number = self._operators.setdefault(rule.operator, next(self._numbers))
        if len(self.rules) >= MOST_RULES:
            self.rules = {}
        if signature is not None:
            self.rules[signature] = rule

    def count_call(self) -> None:
        self.calls += 1
        if self.calls > MOST_CALLS:
            self.first, self.calls = {}, 0


class Cursor:
    """A place on a tape, and the activations behind the values that the tape has met so far."""

    def __init__(self) -> None:
        self.tapes: Tapes | None = None
        self.activations: list[Any] = []  # None for a result that is never stored
        self.offset = 0  # an activation's own number, less its number on this tape
        self.tape: Tape = []
        self._next: Branches = {}
        self._planner: Planner | None = None  # while recording

    def start(self, tapes: Tapes | None = None) -> None:
        """Ends this tape. Without `tapes`, the next operator starts a new one."""
        self.offset += len(self.activations)
        self.tapes, self.activations, self.tape, self._planner = tapes, [], [], None
        self._next = tapes.first if tapes else {}

    def advance(self, rule: Rule, guard: tuple[Any, ...]) -> Action:
        """`guard` is the operator's number, then the fields of a `Value` for each operand."""
        recorded = self._next.get(guard)
        if recorded is None:
            recorded = self._record(rule, guard)
        else:
            self._planner = None
        call, action, self._next = recorded
        self.tape.append(call)
        if rule.derivation is not None:
            self.activations.append(None)  # the result's place
        if len(self.tape) >= LONGEST_TAPE:
            self.tapes = None
        return action

    def _record(self, rule: Rule, guard: tuple[Any, ...]) -> Recorded:
        tapes, operator = self.tapes, rule.operator
        assert tapes is not None
        assert operator is not None
        if self._planner is None:
            self._planner = Planner(tapes.projects)
            for earlier in self.tape:
                self._planner.add(earlier, tapes.hardware(earlier.operator.device))
        call = Call(operator, tuple(map(Value._make, guard[1:])), len(self.activations))
        action = self._planner.add(call, tapes.hardware(operator.device))
        recorded = self._next[guard] = Recorded(call, action, {})
        tapes.count_call()
        return recorded
