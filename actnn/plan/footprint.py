"""Reads the bytes, the peaks and the time of a schedule off its lines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from actnn.graph import Node, Sizes, evaluate, nodes_in
from actnn.plan.cost import seconds_of
from actnn.plan.cut import Storage, pooling_of
from actnn.plan.functions import Function, RuntimeCall, is_step, last_uses, owner_of
from actnn.plan.hardware import Hardware
from actnn.plan.offloading import window_for
from actnn.plan.schedule import Saved, Schedule
from actnn.plan.slices import ROWS, Region


class Footprint(NamedTuple):
    """What one call of a block takes. The peaks count from the level at which the call began."""

    held: int  # from the end of its forward pass to the start of its backward pass
    forward_peak: int
    backward_peak: int
    forward_seconds: float
    backward_seconds: float
    sent: int  # to the host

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


def sizes_of_saved(schedule: Schedule, sizes: Sizes, packed: Sequence[int]) -> list[int]:
    """Return the bytes of each saved tensor, or 0 if others keep it alive anyway."""
    return [0 if x.is_held_anyway else saved_bytes(x, sizes, packed) for x in schedule.saved]


class _Run(NamedTuple):
    peak: int
    seconds: float


class _Simulator:
    def __init__(
        self, schedule: Schedule, hardware: Hardware, instructions: Mapping[RuntimeCall, float]
    ) -> None:
        self._schedule, self._hardware, self._instructions = schedule, hardware, instructions

    def _region(self, region: Region, sizes: Sizes) -> _Run:
        rows = -(-evaluate(region.rows, sizes) // region.slices)
        each = self.run(region.function, {}, {**sizes, ROWS: rows})
        sums = sum(4 * evaluate(x.numel, sizes) for x, leading in region.results if not leading)
        return _Run(
            each.peak + sums, region.slices * (each.seconds + 3 * sums / self._hardware.bandwidth)
        )

    def run(self, function: Function, known: Mapping[Node, int], sizes: Sizes) -> _Run:
        """`known` has the bytes of the saved tensors. Those among the parameters are freed."""
        lines, last, hardware = function.lines, last_uses(function), self._hardware
        nbytes = {x: known.get(x) or (x.spec.nbytes(sizes) if x.spec else 0) for x in lines}
        written, allocated = dict(nbytes), dict(nbytes)
        for item in (x for x in lines if x.is_item):
            written[item.args[0]] += nbytes[item]
            allocated[item.args[0]] += nbytes[item] * (owner_of(item) is item)
        freed = [0] * (len(lines) + 1)
        live = peak = sum(known.get(x, 0) for x in function.parameters)
        for x in function.parameters:
            freed[last.get(x, 0)] += known.get(x, 0)
        seconds, launches = 0.0, 0
        for at, line in enumerate(lines):
            if owner_of(line) is line:
                live += 0 if line.is_item else allocated[line]
                freed[last[line]] += nbytes[line]
            inner = (
                self._region(self._schedule.regions[line.op.index], sizes)
                if is_step(line, "in_slices")
                else _Run(0, 0)
            )
            peak, live = max(peak, live + inner.peak), live - freed[at]
            if not isinstance(line.op, RuntimeCall) or (
                written[line] and not is_step(line, "fetch")
            ):
                codes = sum(known.get(x, 0) for x in line.inputs if not x.spec)
                arithmetic = hardware.seconds_for(self._instructions.get(line.op, 0))
                seconds += (
                    max(seconds_of(line, written[line] + codes, sizes, hardware), arithmetic)
                    + inner.seconds
                )
                launches += not (line.is_view or line.is_item)
        return _Run(peak, max(seconds, launches * hardware.host_seconds))


def footprint_of(
    schedule: Schedule,
    sizes: Sizes,
    packed: Sequence[int],
    hardware: Hardware,
    instructions: Mapping[RuntimeCall, float] | None = None,
) -> Footprint:
    """Return what a schedule takes at these sizes, given the bytes of each packed tensor.

    `instructions` has those that each of actnn's own launches runs in all.
    """
    each, simulator = (
        sizes_of_saved(schedule, sizes, packed),
        _Simulator(schedule, hardware, instructions or {}),
    )
    stores = nodes_in(schedule.forward.results[len(schedule.graph.outputs) :])
    made = zip((x.args[0] if is_step(x, "send") else x for x in stores), each, strict=False)
    forward = simulator.run(schedule.forward, {x: count for x, count in made if x.op}, sizes)
    fetches = {x.op.index: x for x in schedule.backward.lines if is_step(x, "fetch")}
    given = {
        fetches.get(at, schedule.backward.parameters[at]): count for at, count in enumerate(each)
    }
    backward = simulator.run(schedule.backward, given, sizes)
    sent = [each[at] for at in schedule.sent]
    peaks = (x.peak + window_for(sent) for x in (forward, backward))
    return Footprint(sum(each) - sum(sent), *peaks, forward.seconds, backward.seconds, sum(sent))  # type: ignore[call-arg]
