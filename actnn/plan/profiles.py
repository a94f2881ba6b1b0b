"""What a watched step has shown of a model's memory, as plain data, and the plan that follows.

Note [Residuals]
A block's own bytes are read off its graph. All else is measured: the head, the code between blocks,
gathered weights, a graph that waits for backward. At each place a profile keeps the residual, which
is the measured peak less what the graphs explain, and which is the same under any plan.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from actnn.plan import budget
from actnn.plan.budget import Option
from actnn.plan.entry import Size

Widths = Callable[[str], int]
AIM = 0.98  # of a budget; kernels allocate a little that no operator's result shows
_MUCH_SMALLER = 1.25  # a batch so much smaller than a profile's deserves one of its own


class Way(NamedTuple):
    """One way to run a block. The bytes leave out its codes, whose widths change."""

    name: str
    choice: int  # in the block's menu
    offloads: bool
    held: int
    forward_peak: int
    backward_peak: int
    forward_seconds: float
    backward_seconds: float
    sites: dict[str, Size]  # by their keys within the block
    trial_bytes: int = 0  # that a measured step takes beyond what it holds
    bus_rate: float = 1.0


class Cost(NamedTuple):
    held: int
    forward_peak: int
    backward_peak: int
    seconds: float


def key_of(block: str, site: str) -> str:
    """Return the controller's name for a site of a block."""
    return f"{block}.{site}" if block and not site.startswith(":") else block + site


def cost_of(way: Way, block: str, widths: Widths, is_measured: bool) -> Cost:
    codes = round(sum(size.bytes_at(widths(key_of(block, x))) for x, size in way.sites.items()))
    held, seconds = way.held + codes, way.forward_seconds + way.backward_seconds
    # A trial frees nothing as it goes, and keeps errors as tensors.
    extra = codes + (held + way.trial_bytes if is_measured and way.sites else 0)
    if not way.offloads:
        return Cost(held, way.forward_peak + codes, way.backward_peak + extra, seconds)
    # A neighbour's parcel is under way meanwhile. The bus hides behind the block's own work.
    copying = held / way.bus_rate
    seconds = max(copying, way.forward_seconds) + max(copying, way.backward_seconds) + copying / 100
    return Cost(0, way.forward_peak + codes + held, way.backward_peak + extra + held, seconds)


@dataclass
class Slot:
    """One call of a block within a step. See Note [Residuals] for the last three fields."""

    block: str
    turn: int  # how often the step has called this block before
    signature: int  # of its graph and its menu
    input_bytes: int
    ways: list[Way]
    before: int = 0  # in the code that leads up to the block, in either direction
    in_forward: int = 0
    in_backward: int = 0


@dataclass
class Profile:
    """The steps that take one path through the model, with batches up to one size."""

    kind: str  # names the path
    extent: list[int]  # the sizes and the whole numbers among the model's arguments
    signature: int  # of the first block that is called
    slots: list[Slot] = field(default_factory=list)
    after: int = 0  # the residual behind the last block
    head: tuple[int, int] = (0, 0)  # the least and the usual working memory of lazy logits
    reserve: int = 0  # for blocks that have not run yet
    margin: int = 0  # by which planned steps have passed the budget all the same
    watches: int = 0  # planned steps that have confirmed it

    def serves(self, kind: str, extent: Sequence[int]) -> bool:
        if kind != self.kind or len(extent) != len(self.extent):
            return False
        return all(a <= b <= _MUCH_SMALLER * a or a == b for a, b in zip(extent, self.extent, strict=True))

    def merge(self, slots: list[Slot]) -> None:
        """Take in a watched step's slots, and keep those that it has skipped or had smaller."""
        merged, place = [*slots], 0
        for old in self.slots:
            at = next((at for at, x in enumerate(merged) if (x.block, x.turn) == (old.block, old.turn)), None)
            if at is None:
                merged.insert(at := place, old)
            elif merged[at].signature == old.signature and merged[at].input_bytes < old.input_bytes:
                merged[at] = old
            place = at + 1
        self.slots = merged

    def stages(
        self, widths: Widths, is_measured: bool, allows: Callable[[Way], bool], head: int
    ) -> list[list[Option]]:
        """Return each slot's options, in the order of its ways, and last the end of the model."""
        stages = []
        for slot in self.slots:
            costs = [cost_of(way, slot.block, widths, is_measured) for way in slot.ways]
            peaks = [max(slot.before, slot.in_forward + x.forward_peak, slot.in_backward + x.backward_peak) for x in costs]
            stages.append([
                Option(cost.held, peak if allows(way) else _NEVER, cost.seconds)
                for way, cost, peak in zip(slot.ways, costs, peaks, strict=True)
            ])  # fmt: skip
        return [*stages, [Option(0, self.after + head, 0.0)]]


_NEVER = 2**60


class Plan(NamedTuple):
    ways: dict[tuple[str, int], tuple[Slot, Way]]  # by block and turn
    head_room: int  # the working memory of lazy logits
    least_peak: int  # of any plan, if this one does not fit; otherwise 0


def plan_for(profile: Profile, limit: float, widths: Widths, is_measured: bool, offload: bool | None) -> Plan:
    """Return the quickest plan that fits, or else the one with the least peak."""
    least_head, usual_head = profile.head
    # Unless it is asked for, offloading is the last resort.
    for may_offload in {None: (False, True), True: (True,), False: (False,)}[offload]:
        for head in dict.fromkeys((usual_head, (usual_head + least_head) // 2, least_head)):
            stages = profile.stages(widths, is_measured, lambda way: may_offload or not way.offloads, head)  # noqa: B023
            room = limit - profile.margin
            if chosen := budget.quickest_plan(stages, room - profile.reserve):
                spare = room - profile.reserve - budget.peaks_of(stages, chosen)[-1]
                return _plan(profile, chosen, min(usual_head, head + math.floor(spare)), 0)
    return _plan(profile, budget.least_plan(stages), least_head, budget.least_peak(stages))


def _plan(profile: Profile, chosen: Sequence[int], head_room: int, least_peak: int) -> Plan:
    ways = {(x.block, x.turn): (x, x.ways[at]) for x, at in zip(profile.slots, chosen, strict=False)}
    return Plan(ways, head_room, least_peak)
