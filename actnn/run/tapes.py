"""The tapes that a compressor has recorded with their plans, and a cursor that moves along them.

Tapes that begin alike share their beginning, so together they are a tree. A new one starts with
each block of the model: blocks that are alike then share one, and skipping a block costs nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import torch

from actnn.codec.layout import GroupSize
from actnn.plan.actions import DEFERRED, EXACT, HELD_ANYWAY, LOSSY, Action
from actnn.plan.hardware import Hardware, hardware_for
from actnn.plan.planner import Planner
from actnn.rules.rule import Rule
from actnn.run.signatures import getter
from actnn.tape import RESULT, Call, Operator, Role, Value

LONGEST_TAPE = 512  # a longer block, or a loop, goes on with another
MOST_CALLS = 8192  # on all tapes together; then they are recorded afresh
MOST_RULES = 2048


class Recorded:
    """A call on a tape, with its action laid out for running."""

    def __init__(self, call: Call, action: Action, depth: int) -> None:
        self.call, self.action = call, action
        self.next: dict[Hashable, Recorded] = {}  # the calls that have followed, by their guards
        self.is_last = depth + 1 >= LONGEST_TAPE
        self.left_because, keeps, self.result = action
        places = [read.operand for read in call.operator.reads]
        reads = list(zip(itertools.count(), places, keeps))
        self.exact = [each for each in reads if each[2].how == EXACT]
        self.stored = [
            (index, at, keep)
            for index, at, keep in reads
            if keep.how not in (EXACT, HELD_ANYWAY) and at != RESULT
        ]
        self.is_lossy = any(keep.how is LOSSY for keep in keeps)
        self.reads_result = bool(keeps) and places[0] == RESULT
        self.defers = bool(keeps) and keeps[0].how == DEFERRED
        # From the tensors and a last None, what autograd is to save for each read.
        self.saved = getter([at if k.how in (EXACT, HELD_ANYWAY) else -1 for _, at, k in reads])


class Tapes:
    def __init__(
        self,
        plan_for: str | None = None,
        projects: bool = False,
        group_size: GroupSize | None = None,
    ) -> None:
        self.plan_for, self.projects, self.group_size = plan_for, projects, group_size
        self.rules: dict[Hashable, Rule] = {}  # by signature
        self.first: dict[Hashable, Recorded] = {}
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
            rule.inputs_of = getter([-1 if at is None else at for at in rule.inputs])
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
        self.path: list[Recorded] = []
        self.next: dict[Hashable, Recorded] = {}
        self._planner: tuple[Planner, int] | None = None  # and how many calls it has seen

    def start(self, tapes: Tapes | None = None) -> None:
        """Ends this tape. Without `tapes`, the next operator starts a new one."""
        self.offset += len(self.activations)
        self.tapes, self.activations, self.path, self._planner = tapes, [], [], None
        self.next = tapes.first if tapes else {}

    def record(self, rule: Rule, guard: tuple[Any, ...]) -> Recorded:
        """`guard` is the operator's number, then a `Value`'s fields for each followed operand."""
        tapes, operator = self.tapes, rule.operator
        assert tapes is not None
        assert operator is not None
        planner, seen = self._planner or (Planner(tapes.projects), 0)
        for earlier in self.path[seen:]:
            planner.add(earlier.call, tapes.hardware(earlier.call.operator.device))
        followed = iter(guard[1:])
        values = tuple(
            Value(*next(followed)) if role == Role.ACTIVATION else Value(-1, role)
            for role in operator.roles
        )
        call = Call(operator, values, len(self.activations))
        action = planner.add(call, tapes.hardware(operator.device))
        self._planner = planner, len(self.path) + 1
        recorded = self.next[guard] = Recorded(call, action, len(self.path))
        tapes.count_call()
        return recorded
