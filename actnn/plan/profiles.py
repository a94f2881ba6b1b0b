"""What a watched step has shown of a model's memory, as plain data, and the plan that follows.

Note [Residuals]
A block's own bytes are read off its graph. All else is measured: the head, the code between blocks,
gathered weights, a graph that waits for backward. At each place a profile keeps the residual, which
is the measured peak less what the graphs explain, and which is the same under any plan.

A block's input or output may also be held by others, as with skip connections or returned hidden
states. Packing it then frees nothing, so a watched step charges it to every strategy of that block.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from actnn.plan import budget
from actnn.plan.budget import Option
from actnn.plan.entry import Size

Widths = Callable[[str], int]
AIM = 0.98  # of a budget; kernels allocate a little that no operator's result shows
_MUCH_SMALLER = 1.25  # a batch so much smaller than a profile's deserves one of its own
_NEARLY_AS_LARGE = 1.1  # a batch that is smaller still cannot confirm a plan, and has room to spare
ROOMY, _TIGHT = 0.75, 0.9  # of a budget, for the blocks alone, while all else is unknown
TYPICAL_BITS = 4
_HOST_PRICES = 0.0, *(10.0**x for x in range(-12, -5))  # in seconds for each byte on the host


class Resort(enum.IntEnum):
    """A plan turns to the later of these only if nothing else fits."""

    USUAL = 0
    OFFLOADING = 1
    SLICING_FORWARD = 2  # which may change the last bits of the outputs


class Strategy(NamedTuple):
    """One way to run a block. Its bytes are those with codes of `TYPICAL_BITS` bits."""

    name: str
    choice: int  # in the block's menu
    held: int
    forward_peak: int
    backward_peak: int
    forward_seconds: float
    backward_seconds: float
    sites: dict[str, Size]  # that stay on the device, by their keys within the block
    sent_sites: dict[str, Size]
    sent: int = 0
    slices_forward: bool = False
    trial_bytes: int = 0  # that a measured step takes beyond what it holds
    bus_rate: float = 1.0
    borrowed: int = 0  # the part of `held` that is the block's inputs and outputs themselves

    @property
    def is_lossy(self) -> bool:
        return bool(self.sites or self.sent_sites)

    def is_allowed(self, resort: Resort, offload: bool | None) -> bool:
        may_offload = resort >= Resort.OFFLOADING if offload is None else offload
        return (may_offload or not self.sent) and (
            resort is Resort.SLICING_FORWARD or not self.slices_forward
        )


class Cost(NamedTuple):
    held: int
    forward_peak: int
    backward_peak: int
    seconds: float
    sent: int
    trial: int = 0  # the part of `backward_peak` that only a step which measures noise takes

    @property
    def ordinary_backward_peak(self) -> int:
        return self.backward_peak - self.trial


def key_of(block: str, site: str) -> str:
    """Return the controller's name for a site of a block."""
    return f"{block}.{site}" if block and not site.startswith(":") else block + site


def cost_of(strategy: Strategy, block: str, widths: Widths, is_measured: bool) -> Cost:
    """Return what a strategy takes with the controller's widths."""
    here, away = (
        round(
            sum(
                size.bytes_at(widths(key_of(block, x))) - size.bytes_at(TYPICAL_BITS)
                for x, size in sites.items()
            )
        )
        for sites in (strategy.sites, strategy.sent_sites)
    )
    held, sent, more = strategy.held + here, strategy.sent + away, here + max(away, 0)
    # A trial frees nothing as it goes, and keeps errors as tensors.
    trial = held + strategy.trial_bytes if is_measured and strategy.is_lossy else 0
    # The bus hides behind the block's own work, but takes a little of the memory's bandwidth.
    copying = sent / strategy.bus_rate
    seconds = (
        max(copying, strategy.forward_seconds)
        + max(copying, strategy.backward_seconds)
        + copying / 25
    )
    peaks = strategy.forward_peak + more, strategy.backward_peak + more + trial
    return Cost(held, *peaks, seconds, sent, trial)


@dataclass
class Slot:
    """One call of a block within a step. `before` and the `in_` fields are its residuals."""

    block: str
    turn: int  # how often the step has called this block before
    signature: int  # of its graph and its menu
    input_bytes: int
    strategies: list[Strategy]
    before: int = 0  # in the code that leads up to the block, in either direction
    in_forward: int = 0
    in_backward: int = -1  # in an ordinary step; negative until one has been watched
    in_trials: int = -1  # the same in a step that measures noise, which may hide it or add to it
    choice: int = 0  # of the latest watched step

    def peak_of(self, cost: Cost) -> int:
        ordinary = max(self.in_backward, 0)
        return max(
            self.before,
            self.in_forward + cost.forward_peak,
            ordinary + cost.ordinary_backward_peak,
            (ordinary if self.in_trials < 0 else self.in_trials) + cost.backward_peak,
        )

    def merged_with(self, old: Slot) -> Slot:
        """Return the larger of two. A step shows only one of the residuals of backward."""
        if self.input_bytes != old.input_bytes:
            return replace(max(self, old, key=lambda x: x.input_bytes), choice=self.choice)
        return replace(
            self,
            in_backward=old.in_backward if self.in_backward < 0 else self.in_backward,
            in_trials=old.in_trials if self.in_trials < 0 else self.in_trials,
        )

    def charge(self, borrowed: int, outliving: int) -> None:
        """Note that of the bytes that the measured strategy has borrowed, others keep some too."""
        extras = (min(outliving, max(0, borrowed - x.borrowed)) for x in self.strategies)
        self.strategies = [
            x._replace(held=x.held + extra, backward_peak=x.backward_peak + extra)
            for x, extra in zip(self.strategies, extras, strict=True)
        ]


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
    has_retained: bool = False  # a backward pass that keeps its graph has been watched

    @property
    def size(self) -> int:
        """A number that grows whenever a watched step shows more than the earlier ones."""
        return sum(1 + x.input_bytes for x in self.slots) + self.has_retained

    def serves(self, kind: str, extent: Sequence[int]) -> bool:
        is_alike = kind == self.kind and len(extent) == len(self.extent)
        return is_alike and self._is_within(_MUCH_SMALLER, extent)

    def is_filled_by(self, extent: Sequence[int]) -> bool:
        return self._is_within(_NEARLY_AS_LARGE, extent)

    def _is_within(self, factor: float, extent: Sequence[int]) -> bool:
        return all(a <= b <= factor * a or a == b for a, b in zip(extent, self.extent, strict=True))

    def merge(self, slots: list[Slot]) -> None:
        """Take in a watched step's slots, and keep those that it has skipped or had smaller."""
        merged, place = [*slots], 0
        for old in self.slots:
            at = next(
                (at for at, x in enumerate(merged) if (x.block, x.turn) == (old.block, old.turn)),
                None,
            )
            if at is None:
                merged.insert(at := place, old)
            elif merged[at].signature == old.signature:
                merged[at] = merged[at].merged_with(old)
            place = at + 1
        self.slots = merged

    def costs(self, widths: Widths, is_measured: bool) -> list[list[Cost]]:
        return [
            [cost_of(strategy, x.block, widths, is_measured) for strategy in x.strategies]
            for x in self.slots
        ]

    def stages(
        self,
        costs: list[list[Cost]],
        allows: Callable[[Strategy], bool],
        head: int,
        host_price: float = 0.0,
    ) -> list[list[Option]]:
        """Return each slot's options, in the order of its strategies, and last the model's end."""
        stages = []
        for slot, options in zip(self.slots, costs, strict=True):
            stages.append([
                Option(
                    cost.held,
                    slot.peak_of(cost) if allows(strategy) else _NEVER,
                    cost.seconds + host_price * cost.sent,
                )
                for strategy, cost in zip(slot.strategies, options, strict=True)
            ])  # fmt: skip
        return [*stages, [Option(0, self.after + head, 0.0)]]


_NEVER = 2**60


class Plan(NamedTuple):
    strategies: dict[tuple[str, int], tuple[Slot, Strategy, Cost]]  # by block and turn
    head_room: int  # the working memory of lazy logits
    least_peak: int  # of any plan, if this one does not fit; otherwise 0
    is_new: bool  # it differs from the one that was last watched


def host_bytes(costs: list[list[Cost]], chosen: Sequence[int]) -> int:
    return sum(options[at].sent for options, at in zip(costs, chosen, strict=False))


def plan_for(
    profile: Profile, costs: list[list[Cost]], limit: float, offload: bool | None, host_limit: float
) -> Plan:
    """Return the quickest plan that fits device and host, or else that with the least peak."""
    least_head, usual_head = profile.head
    room, heads = (
        limit - profile.margin - profile.reserve,
        (usual_head, sum(profile.head) // 2, least_head),
    )
    for resort, head in itertools.product(Resort, dict.fromkeys(heads)):
        for price in _HOST_PRICES:
            stages = profile.stages(
                costs, partial(Strategy.is_allowed, resort=resort, offload=offload), head, price
            )
            if not (chosen := budget.quickest_plan(stages, room)):
                break
            if host_bytes(costs, chosen) <= host_limit:
                spare = room - budget.peaks_of(stages, chosen)[-1]
                return _plan(profile, costs, chosen, min(usual_head, head + math.floor(spare)), 0)
    share = host_limit / max(1, len(costs))
    stages = profile.stages(
        costs,
        lambda strategy: strategy.is_allowed(resort, offload) and strategy.sent <= share,
        least_head,
    )
    return _plan(profile, costs, budget.least_plan(stages), least_head, budget.least_peak(stages))


def safest_strategy(
    strategies: Sequence[Strategy],
    costs: Sequence[Cost],
    blocks: tuple[int, int],
    limit: float,
    offload: bool | None,
    host_limit: float,
) -> Strategy:
    """Return the strategy with the least peak, for a step of which nothing is known yet.

    Args:
        strategies: those of one block. All the others are taken to be like it.
        costs: one for each strategy.
        blocks: how many the model has, and how many are still to come.
        limit: the budget.
        offload: the user's choice.
        host_limit: the most bytes that may wait on the host.
    """

    def least(
        resort: Resort, count: int, is_exact: bool = False, has_trials: bool = True
    ) -> tuple[float, Strategy]:
        def own_peak(cost: Cost) -> int:
            backward = cost.backward_peak if has_trials else cost.ordinary_backward_peak
            return max(cost.held, cost.forward_peak, backward)

        peaks = [
            ((count - 1) * cost.held + own_peak(cost), cost.seconds, at)
            for at, (cost, strategy) in enumerate(zip(costs, strategies, strict=True))
            if strategy.is_allowed(resort, offload)
            and blocks[0] * cost.sent <= host_limit
            and not (is_exact and strategy.is_lossy)
        ]
        peak, _, at = min(peaks, default=(math.inf, 0, 0))
        return peak, strategies[at]

    # Lossy values that much is recomputed from are the noisiest, and nothing is measured yet.
    peak, strategy = least(Resort.USUAL, blocks[0], is_exact=True)
    if 4 * peak <= limit:
        return strategy
    for resort in (Resort.USUAL, Resort.OFFLOADING):
        peak, strategy = least(resort, blocks[0])
        if peak <= ROOMY * limit:
            return strategy
    # A block that has no room for its trials puts them off until there is a plan.
    untried_peak, strategy = least(Resort.USUAL, blocks[0], has_trials=False)
    if untried_peak <= ROOMY * limit:
        return strategy
    # The last blocks can then hold more, if that lowers their own peak.
    return least(resort if peak <= _TIGHT * limit else Resort.SLICING_FORWARD, blocks[1])[1]


def _plan(
    profile: Profile,
    costs: list[list[Cost]],
    chosen: Sequence[int],
    head_room: int,
    least_peak: int,
) -> Plan:
    strategies = {
        (x.block, x.turn): (x, x.strategies[at], each[at])
        for x, each, at in zip(profile.slots, costs, chosen, strict=False)
    }
    is_new = any(slot.choice != strategy.choice for slot, strategy, _ in strategies.values())
    return Plan(strategies, head_room, least_peak, is_new)
