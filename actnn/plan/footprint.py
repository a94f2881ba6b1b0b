"""Reads the bytes, the peaks and the time of a schedule off its lines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from actnn.graph import Node, Sizes, evaluate, nodes_in
from actnn.plan.cost import seconds_of
from actnn.plan.cut import Storage, pooling_of
from actnn.plan.hardware import Hardware
from actnn.plan.schedule import Function, Saved, Schedule, Step, last_uses, owner_of


class Footprint(NamedTuple):
    """What one call of a block takes. The peaks count from the level at which the call began."""

    held: int  # from the end of its forward pass to the start of its backward pass
    forward_peak: int
    backward_peak: int
    forward_seconds: float
    backward_seconds: float
    result_bytes: int = 0  # of the gradients that backward returns

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds


def saved_bytes(saved: Saved, sizes: Sizes, packed: Sequence[int]) -> int:
    """Return the size of a saved tensor, given that of each packed one."""
    spec = saved.value.tensor
    if saved.storage is Storage.PACK:
        return packed[saved.site]
    if saved.storage is Storage.KEEP:
        return spec.nbytes(sizes)
    pooling = pooling_of(saved.value)
    return (evaluate(spec.numel, sizes) * (pooling.bits if pooling else 1) + 7) // 8


class _Run(NamedTuple):
    peak: int
    seconds: float
    result_bytes: int


def _simulate(
    function: Function, known: Mapping[Node, int], sizes: Sizes, hardware: Hardware
) -> _Run:
    """`known` has the bytes of the saved tensors. Those among the parameters are freed."""
    lines, last = function.lines, last_uses(function)
    nbytes = {x: known.get(x) or (x.spec.nbytes(sizes) if x.spec else 0) for x in lines}
    written = dict(nbytes)
    allocated = dict(nbytes)
    for item in (x for x in lines if x.is_item):
        written[item.args[0]] += nbytes[item]
        allocated[item.args[0]] += nbytes[item] * (owner_of(item) is item)
    freed = [0] * (len(lines) + 1)
    live = peak = sum(known.get(x, 0) for x in function.parameters)
    for x in function.parameters:
        freed[last.get(x, 0)] += known.get(x, 0)
    seconds = 0.0
    for at, line in enumerate(lines):
        if owner_of(line) is line:
            live += 0 if line.is_item else allocated[line]
            freed[last[line]] += nbytes[line]
        peak, live = max(peak, live), live - freed[at]
        codes = sum(known.get(x, 0) for x in line.inputs if not x.spec)
        if not isinstance(line.op, Step) or written[line]:
            seconds += seconds_of(line, written[line] + codes, sizes, hardware)
    results = {owner_of(x) for x in nodes_in(function.results)}
    return _Run(peak, seconds, sum(nbytes.get(x, 0) for x in results))


def footprint_of(
    schedule: Schedule, sizes: Sizes, packed: Sequence[int], hardware: Hardware
) -> Footprint:
    """Return what a schedule takes at these sizes, given the bytes of each packed tensor."""
    each = [0 if x.is_held_anyway else saved_bytes(x, sizes, packed) for x in schedule.saved]
    stores = schedule.forward.results[len(schedule.graph.outputs) :]
    made = {x: count for x, count in zip(nodes_in(stores), each, strict=False) if x.op is not None}
    forward = _simulate(schedule.forward, made, sizes, hardware)
    given = dict(zip(schedule.backward.parameters, each, strict=False))
    backward = _simulate(schedule.backward, given, sizes, hardware)
    return Footprint(
        sum(each), forward.peak, backward.peak, forward.seconds, backward.seconds, backward.result_bytes
    )
