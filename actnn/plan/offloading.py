"""Adds to a schedule the lines that send saved tensors to the host and fetch them back.

A tensor is sent as soon as the forward pass is done with it, and is asked for just before its first
reader. The runtime keeps a window of bytes under way in either direction, across blocks too, so
that the copies run beside the operators.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence

from actnn.graph import Node
from actnn.plan.functions import Function, RuntimeCall, rewritten
from actnn.plan.schedule import Schedule

_LEAST_SHARE = 1 / 256  # of the largest tensor; a smaller one is not worth a copy's launch
_WINDOW = 2.25  # times the largest tensor: one is read while the next two are under way


def chosen_for(nbytes: Sequence[int], allowance: float) -> frozenset[int]:
    """Return the positions of the largest tensors that together have at most so many bytes."""
    chosen = set()
    for at in sorted(range(len(nbytes)), key=lambda at: -nbytes[at]):
        if _LEAST_SHARE * max(nbytes) < nbytes[at] <= allowance:
            chosen.add(at)
            allowance -= nbytes[at]
    return frozenset(chosen)


def window_for(sent: Collection[int]) -> int:
    """Return the bytes that may be under way, given those of each tensor that a block sends."""
    return min(sum(sent), round(_WINDOW * max(sent, default=0)))


def _sending(schedule: Schedule) -> Function:
    function, first = schedule.forward, len(schedule.graph.outputs)
    place = {x: at for at, line in enumerate(function.lines) for x in (line, *line.inputs) if x.op}
    earliest = len(schedule.graph.forward) - 1 if schedule.stores_last else -1
    results, after = [*function.results], dict[int, list[Node]]()
    for at in sorted(schedule.sent):
        value = results[first + at]
        assert isinstance(value, Node)
        results[first + at] = line = Node(RuntimeCall("send", at), (value,))
        after.setdefault(max(place.get(value, -1), earliest), []).append(line)
    lines = [*after.get(-1, ())]
    for at, line in enumerate(function.lines):
        lines += [line, *after.get(at, ())]
    return Function(function.parameters, lines, results)


def _fetching(schedule: Schedule) -> Function:
    function, parameters, lines = schedule.backward, [*schedule.backward.parameters], []
    fetches = {}
    for at in schedule.sent:
        value, parameters[at] = parameters[at], Node()
        fetches[value] = Node(RuntimeCall("fetch", at), (parameters[at],), spec=value.spec)
    for line in function.lines:
        lines += [*(x for x in line.inputs if x in fetches), line]
    return rewritten(
        Function(parameters, [*dict.fromkeys([*lines, *fetches])], function.results), fetches
    )


def offloaded(schedule: Schedule, sent: frozenset[int]) -> Schedule:
    """Return the same cut, in which the saved tensors at these positions wait on the host."""
    schedule = copy.copy(schedule)
    schedule.sent, schedule.offer = sent, None
    copied = {schedule.saved[at].value for at in sent}  # nothing changes them on the host
    schedule.watched = [at for at in schedule.watched if schedule.graph.inputs[at] not in copied]
    schedule.forward, schedule.backward = _sending(schedule), _fetching(schedule)
    return schedule
