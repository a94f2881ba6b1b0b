"""The cuts that are worth considering for a block, from keeping everything to keeping least."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from actnn.graph import Graph, Sizes, evaluate
from actnn.plan.cut import Policy, Recompute, choose_cut
from actnn.plan.footprint import Footprint, footprint_of
from actnn.plan.hardware import Hardware
from actnn.plan.schedule import Schedule
from actnn.rules.backward import Backward
from actnn.rules.table import ATTENTION, rule_for
from actnn.rules.values import is_random

# In bytes for each byte of traffic. At the first, deriving a value through six operators still
# beats packing it. At the second, time only breaks ties.
_USUAL_PRICE, _LEAST_PRICE = 1 / 200, 1e-6
_BISECTIONS = 2


class Choice(NamedTuple):
    """One cut of a block."""

    name: str
    schedule: Schedule
    # Sensitivities depend on what is derived from a value, so each lossy cut measures its own.
    key_suffix: str = ""


class Menu:
    """The cuts of one graph, made when they are first asked for.

    Args:
        graph: the traced block.
        sizes: typical values of its symbols.
        hardware: whose times decide.
        is_lossy: whether values may be packed.
        excluded: the modules inside the block that keep what PyTorch keeps.
        replays_draws: whether backward can rewind a random stream.
        stores_last: whether the forward operators must run as one piece, for a compiler.
    """

    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        hardware: Hardware,
        is_lossy: bool,
        excluded: Collection[str],
        replays_draws: bool,
        stores_last: bool = False,
    ) -> None:
        self.graph, self._sizes, self.hardware = graph, sizes, hardware
        self._is_lossy, self._excluded, self._replays_draws = is_lossy, excluded, replays_draws
        attention = [x for x in graph.forward if rule_for(x.name) is ATTENTION]
        self._stores_last = stores_last
        self._has_attention = bool(attention)
        self._can_rerun = replays_draws or not any(map(is_random, attention))

    def _backward(self, is_lossy: bool, reruns_attention: bool = True) -> Backward:
        reruns_attention &= self._can_rerun
        return Backward(self.graph, self._sizes, is_lossy, reruns_attention, self._excluded)

    def _schedule(self, backward: Backward, recompute: Recompute, price: float) -> Schedule:
        policy = Policy(recompute, price * self.hardware.bandwidth, self._replays_draws)
        cut = choose_cut(backward, policy, self.hardware)
        return Schedule(backward, cut, recompute is not Recompute.NOTHING, self._stores_last)

    def _footprint(self, schedule: Schedule) -> Footprint:
        packed = [evaluate(x.layout.numel, self._sizes) // 2 for x in schedule.sites]
        return footprint_of(schedule, self._sizes, packed, self.hardware)

    @cached_property
    def usual(self) -> Choice:
        """The cut that is taken without a budget. It repeats no product with a weight."""
        schedule = self._schedule(self._backward(self._is_lossy), Recompute.CHEAP, _USUAL_PRICE)
        return Choice("packed" if schedule.sites else "derived", schedule)

    @cached_property
    def plain(self) -> Choice:
        """The cut that keeps what PyTorch keeps."""
        backward = Backward(self.graph, self._sizes, False, uses_masks=False)
        return Choice("kept", self._schedule(backward, Recompute.NOTHING, _USUAL_PRICE))

    @cached_property
    def choices(self) -> list[Choice]:
        """All that a budget chooses from."""
        exact = self._backward(is_lossy=False)
        cheap = self._schedule(exact, Recompute.CHEAP, _USUAL_PRICE) if self._is_lossy else self.usual.schedule
        least = self._schedule(exact, Recompute.ANYTHING, _LEAST_PRICE)
        found = [self.plain, Choice("derived", cheap), Choice("recomputed", least)]
        between = self._between(exact, cheap, least, _BISECTIONS)
        found += (Choice("partly recomputed", each) for each in between)
        if self._is_lossy:
            lossy = self.usual.schedule.mirrors
            found.append(self.usual)
            least = self._schedule(lossy, Recompute.ANYTHING, _LEAST_PRICE)
            between = self._between(lossy, self.usual.schedule, least, 1)
            found += (
                Choice("packed and recomputed", each, f"/{at}") for at, each in enumerate([least, *between])
            )
            if self._has_attention:
                once = self._schedule(self._backward(True, False), Recompute.CHEAP, _USUAL_PRICE)
                found.append(Choice("packed, with exact attention", once))
        return found

    def _between(self, backward: Backward, fast: Schedule, small: Schedule, depth: int) -> list[Schedule]:
        """Return the cuts that beat any mixture of these two, by pricing time as they trade it."""
        first, second = self._footprint(fast), self._footprint(small)
        if not depth or first.held <= second.held or second.seconds <= first.seconds:
            return []
        price = (first.held - second.held) / (second.seconds - first.seconds) / self.hardware.bandwidth
        middle = self._schedule(backward, Recompute.ANYTHING, price)
        if not second.held < self._footprint(middle).held < first.held:
            return []
        around = (fast, middle), (middle, small)
        return [middle, *(x for pair in around for x in self._between(backward, *pair, depth - 1))]
