"""The cuts that are worth considering for a block, from keeping everything to keeping least."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from actnn.graph import Graph, Sizes, evaluate
from actnn.plan.cut import Policy, Recompute, choose_cut
from actnn.plan.footprint import Footprint, footprint_of, sizes_of_saved
from actnn.plan.hardware import Hardware
from actnn.plan.offloading import chosen_for, offloaded
from actnn.plan.schedule import Schedule, Slicing
from actnn.rules.backward import Backward
from actnn.rules.table import ATTENTION, rule_for
from actnn.rules.values import is_random

# In bytes for each byte of traffic. At the first, deriving a value through six operators still
# beats packing it. At the second, time only breaks ties.
_USUAL_PRICE, _LEAST_PRICE = 1 / 200, 1e-6
_BISECTIONS = 2
# Shorter slices would leave a product waiting for its weight, or the device for the host.
_LEAST_ROWS, _MOST_ROWS, _FEWEST_SLICES, _USUAL_SLICES = 512, 16384, 4, 8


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
        may_offload: whether saved tensors may wait on the host.
    """

    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        hardware: Hardware,
        is_lossy: bool,
        excluded: Collection[str],
        replays_draws: bool,
        stores_last: bool,
        may_offload: bool,
    ) -> None:
        self.graph, self._sizes, self.hardware = graph, sizes, hardware
        self._is_lossy, self._excluded, self._replays_draws = is_lossy, excluded, replays_draws
        attention = [x for x in graph.forward if rule_for(x.name) is ATTENTION]
        self._stores_last, self._may_offload = stores_last, may_offload
        self._slices = 0
        self._sliced_menus: dict[int, Menu] = {}
        self._has_attention = bool(attention)
        self._can_rerun = replays_draws or not any(map(is_random, attention))

    def _backward(self, is_lossy: bool, reruns_attention: bool = True) -> Backward:
        reruns_attention &= self._can_rerun
        return Backward(self.graph, self._sizes, is_lossy, reruns_attention, self._excluded)

    def _schedule(self, backward: Backward, recompute: Recompute, price: float) -> Schedule:
        policy = Policy(recompute, price * self.hardware.bandwidth, self._replays_draws)
        cut = choose_cut(backward, policy, self.hardware)
        return Schedule(backward, cut, recompute is not Recompute.NOTHING, self._stores_last)

    def _packed_bytes(self, schedule: Schedule) -> list[int]:
        return [evaluate(x.layout.numel, self._sizes) * 17 // 32 for x in schedule.sites]

    def _footprint(self, schedule: Schedule) -> Footprint:
        return footprint_of(schedule, self._sizes, self._packed_bytes(schedule), self.hardware)

    @cached_property
    def usual(self) -> Choice:
        """The cut without a budget. It repeats a weight's product only inside a checkpoint."""
        if self.graph.has_checkpoints:
            return Choice(
                "recomputed",
                self._schedule(self._backward(is_lossy=False), Recompute.ANYTHING, _LEAST_PRICE),
            )
        return self._cheap

    @cached_property
    def _cheap(self) -> Choice:
        schedule = self._schedule(self._backward(self._is_lossy), Recompute.CHEAP, _USUAL_PRICE)
        return Choice("packed" if schedule.sites else "derived", schedule)

    @cached_property
    def plain(self) -> Choice:
        """The cut that keeps what PyTorch keeps."""
        backward = Backward(self.graph, self._sizes, False, uses_masks=False)
        return Choice("kept", self._schedule(backward, Recompute.NOTHING, _USUAL_PRICE))

    @cached_property
    def usual_offloaded(self) -> Choice:
        return next(self._offloaded(self.usual), self.usual)

    def for_tokens(self, tokens: int) -> Menu:
        """Return the same cuts, with as many slices as suit a batch of so many tokens."""
        count = min(max(_USUAL_SLICES, tokens // _MOST_ROWS), tokens // _LEAST_ROWS)
        count = count if count >= _FEWEST_SLICES else 0
        if count not in self._sliced_menus:
            cuts = self._cuts  # made before the copy, which then shares them
            menu = self._sliced_menus[count] = copy.copy(self)
            menu._slices, menu._cuts = count, cuts
        return self._sliced_menus[count]

    @cached_property
    def choices(self) -> list[Choice]:
        """All that a budget chooses from."""
        found = [*self._cuts]
        found += [
            x for choice in found if "recomputed" in choice.name for x in self._sliced(choice)
        ]
        return found + [
            x for choice in found[1:] if self._may_offload for x in self._offloaded(choice)
        ]

    def _sliced(self, choice: Choice) -> Iterator[Choice]:
        """Yield the cut in slices, in backward and then in both directions, where that helps."""
        count, last = self._slices, choice.schedule
        options = {
            "in slices": Slicing(1, count),
            "in slices in both directions": Slicing(count, count),
        }
        for name, slicing in [*options.items()][: 2 - self._stores_last if count else 0]:
            schedule = Schedule(last.mirrors, last.cut, True, self._stores_last, slicing)
            before, after = self._footprint(last), self._footprint(schedule)
            if max(after[1:3]) >= max(before[1:3]):
                return
            yield choice._replace(name=f"{choice.name}, {name}", schedule=(last := schedule))

    def _offloaded(self, choice: Choice) -> Iterator[Choice]:
        """Yield the cut with all on the host, and with what the bus moves in its forward pass."""
        schedule = choice.schedule
        nbytes = sizes_of_saved(schedule, self._sizes, self._packed_bytes(schedule))
        nbytes = [
            0 if x.is_copy else count for x, count in zip(schedule.saved, nbytes, strict=True)
        ]
        hidden = self._footprint(schedule).forward_seconds * self.hardware.bus_rate
        whole, part = chosen_for(nbytes, math.inf), chosen_for(nbytes, hidden)
        for sent, name in reversed({part: "partly offloaded", whole: "offloaded"}.items()):
            if sent:
                yield choice._replace(
                    name=f"{choice.name}, {name}", schedule=offloaded(schedule, sent)
                )

    @cached_property
    def _cuts(self) -> list[Choice]:
        exact = self._backward(is_lossy=False)
        cheap = (
            self._schedule(exact, Recompute.CHEAP, _USUAL_PRICE)
            if self._is_lossy
            else self._cheap.schedule
        )
        least = self._schedule(exact, Recompute.ANYTHING, _LEAST_PRICE)
        found = [self.plain, Choice("derived", cheap), Choice("recomputed", least)]
        between = self._between(exact, cheap, least, _BISECTIONS)
        found += (Choice("partly recomputed", each) for each in between)
        if self._is_lossy:
            lossy = self._cheap.schedule.mirrors
            found.append(self._cheap)
            least = self._schedule(lossy, Recompute.ANYTHING, _LEAST_PRICE)
            between = self._between(lossy, self._cheap.schedule, least, 1)
            found += (
                Choice("packed and recomputed", each, f"/{at}")
                for at, each in enumerate([least, *between])
            )
            if self._has_attention:
                once = self._schedule(self._backward(True, False), Recompute.CHEAP, _USUAL_PRICE)
                found.append(Choice("packed, with exact attention", once))
        return found

    def _between(
        self, backward: Backward, fast: Schedule, small: Schedule, depth: int
    ) -> list[Schedule]:
        """Return the cuts that beat any mixture of these two, by pricing time as they trade it."""
        first, second = self._footprint(fast), self._footprint(small)
        if not depth or first.held <= second.held or second.seconds <= first.seconds:
            return []
        price = (
            (first.held - second.held) / (second.seconds - first.seconds) / self.hardware.bandwidth
        )
        middle = self._schedule(backward, Recompute.ANYTHING, price)
        if not second.held < self._footprint(middle).held < first.held:
            return []
        around = (fast, middle), (middle, small)
        return [middle, *(x for pair in around for x in self._between(backward, *pair, depth - 1))]
