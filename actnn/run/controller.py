"""Chooses each tensor's width, from the goal and from what the steps so far have shown."""

from __future__ import annotations

import math
import statistics
import threading
import warnings
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter

import torch

from actnn._torch import features
from actnn.codec.format import EXACT
from actnn.codec.noise import is_capturing
from actnn.noise.observer import LAG, Observer
from actnn.noise.tracker import Tracker
from actnn.plan import widths as planning
from actnn.plan.estimates import LEAST_VARIANCE, Estimates
from actnn.plan.widths import FIRST_BITS, Goal
from actnn.run.budget import Budget
from actnn.run.narrowing import cheapest_cuts
from actnn.run.usage import Meter, Usage
from actnn.saved.entry import Entry, Size, average_bits, sizes_of

_SHARE_OF_NEW_TENSORS = 0.05  # from which on they are measured out of turn
_PAIRS_BEFORE_A_WARNING = 3
_LEEWAY = 1.25  # for the scatter of the estimates
_AIM_WHEN_PINNED = 0.5  # of `max_noise`, so that the next compilation is far off
_STEPS_TO_SETTLE = 64  # at most, even if no pass can be measured


def _elements(sizes: planning.Sizes, keys: Iterable[str]) -> int:
    return sum(map(attrgetter("elements"), map(sizes.__getitem__, keys)))


class Controller:
    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self.meter = Meter()
        self.usage = self.meter.new_step()
        self._earlier_part: Usage | None = None
        self.tracker = Tracker()
        self.is_frozen = False  # it measures no more, and keeps its widths
        self.is_pinned = False  # compiled code has its widths, which change only if they are unsafe
        self._leaders: dict[str, str] = {}  # of tensors that compiled code gives one width
        self.is_rehearsal = False
        self.visits = 0  # of backward passes to its steps
        self.budget = Budget(goal.budget, self.meter) if goal.budget else None
        self.widths: planning.Widths = {}
        self.sizes: dict[str, Size] = {}
        self.is_plan_stale = True
        self.seed: int | None = None
        self.steps = 0
        self.is_idle = False  # the last step has packed nothing, so no pass was worth a probe
        self.small_share: float | None = None  # of small operators' results, what they hold
        self.widest_hidden = 0  # of the layers that are known to be no head
        self.lock = threading.RLock()  # DataParallel runs a step in several threads
        self._has_warned = False
        self._unjudged: list[Entry] = []  # of the narrowest step whose noise is not known yet
        self._has_closed_a_scope = False
        self._is_first_step = True  # until one has come to its end, and another begins

    @property
    def estimates(self) -> Estimates:
        return self.tracker.estimates

    @property
    def observer(self) -> Observer:
        return self.tracker.observer

    @property
    def is_learning(self) -> bool:
        return not (self.is_frozen or self.is_exact) and features.is_on(features.MEASURING)

    @property
    def is_exact(self) -> bool:
        return self.goal.max_noise == 0

    @property
    def is_settled(self) -> bool:
        """Whether the widths are good enough to be compiled."""
        if self.is_pinned or not (self.is_learning and self.goal.adaptive):
            return True
        schedule = self.observer.schedule
        has_results = not schedule.is_settling() and schedule.passes > schedule.latest + LAG + 1
        return has_results or self.steps > _STEPS_TO_SETTLE or (self.is_idle and not self.sizes)

    def tie(self, keys: Collection[str]) -> None:
        """From the next plan on, these have one width."""
        leader = min(self._leaders.get(key, key) for key in keys)
        if len(keys) > 1 and any(self._leaders.get(key) != leader for key in keys):
            self._leaders |= dict.fromkeys(keys, leader)
            self.is_plan_stale = True

    @property
    def reported(self) -> Usage:
        """The latest step. Of a forward pass with backward passes inside, the largest part."""
        return max(self._earlier_part or self.usage, self.usage, key=attrgetter("peak"))

    def usage_for(self, opener: int, before: Usage | None = None) -> Usage:
        """An encoder and a decoder that are called one after the other make one step."""
        with self.lock:
            if before is self.usage and before.alive():  # the graph was retained
                return before
            if (
                self.usage.backward_has_run
                or opener in self.usage.openers
                or not self.usage.openers
            ):
                last = self.reported
                self._begin_step(last)
                self._earlier_part = last if before else None
            self.usage.openers.add(opener)
            return self.usage

    def take_stream(self) -> tuple[int, int]:
        """Names the rounding noise of a scope."""
        with self.lock:
            self.seed = torch.initial_seed() if self.seed is None else self.seed
            self.steps += 1
            return self.seed, self.steps

    def width_for(self, key: str, size: Size) -> int:
        if self.budget is None:
            return self.widths.get(key) or self.planned(key)
        with self.lock:
            return self.budget.width_for(key, size, self.estimates, self.planned)

    def close_scope(self, entries: list[Entry], next_seed: Callable[[], int]) -> None:
        with self.lock:
            stored = [entry for entry in entries if entry.is_stored]
            self._note_sizes(stored)
            if self.goal.bits is not None and self.goal.adaptive:
                self._hold_average(self.goal.bits, stored, next_seed)
            if self.budget is not None:
                self.budget.close_scope(self._is_first_step and not self.observer.schedule.passes)
                self._warn_of_noise([*self.usage.entries])
            self._has_closed_a_scope = True

    def noise_of(self, entries: list[Entry]) -> float | None:
        """Over the gradient's own variance; None before that and the sensitivities are known."""
        variance = self.estimates.variance
        if self.is_exact:
            return 0.0
        if variance is None or not self.estimates.tensors:
            return None
        return self.estimates.error_of(each for each in entries if each.is_stored) / variance

    def doubt(self) -> str:
        """Why the noise is unknown, or may no longer be as estimated. Empty if neither."""
        if self.is_exact:
            return ""
        if self.is_learning:
            return self.tracker.doubt(self.steps)
        return "the compressor is frozen" if self.is_frozen else "this torch cannot measure it"

    def rehearsal(self) -> Controller:
        """One that gives every tensor the width that it had last, whatever the batch."""
        planned = self.budget.forecasts[-1].widths if self.budget else self.widths
        latest = {entry.key: entry.bits for entry in self.reported.entries}
        widths = {key: self.planned(key) for key in self.sizes} | planned | latest
        has_chosen = widths and self.goal.adaptive and not self.is_exact
        other = Controller(Goal(max_noise=math.inf) if has_chosen else self.goal)
        other.is_frozen = other.is_rehearsal = True
        other.tracker.hazards, other.widest_hidden = self.tracker.hazards, self.widest_hidden
        if widths:
            other.widths, other.is_plan_stale = widths, False
            other.seed, other.steps = self.seed, self.steps
        return other

    def planned(self, key: str) -> int:
        if self.goal.bits is not None:
            return self.widths.get(key) or int(self.goal.bits)
        if not self.goal.max_noise:
            return EXACT
        if key in self.widths:
            return self.widths[key]
        usual = statistics.median_high(self.widths.values() or [0])
        return max(FIRST_BITS, min(usual, 8))

    def _begin_step(self, last: Usage) -> None:
        self.usage = self.meter.new_step()
        self.is_idle = bool(last.openers) and not last.entries
        self._is_first_step = not self._has_closed_a_scope
        if self.budget is not None:
            (self.budget.end_round if last.backward_has_run else self.budget.end_round_if_dropped)()
        has_news = self.is_learning and not is_capturing() and self.tracker.catch_up()
        self.is_plan_stale |= has_news
        if self.is_plan_stale and self.sizes and not (self.is_frozen and self.widths):
            self._plan()
        if has_news:
            self._warn_of_noise(self._unjudged or last.entries)

    def _plan(self) -> None:
        self.is_plan_stale = False
        bits, adaptive, max_noise, _ = self.goal
        estimates, sizes = planning.tied(self.estimates, self.sizes, self._leaders)
        if self.is_pinned:
            widths, bound = {key: self.planned(key) for key in sizes}, _LEEWAY * (max_noise or 0)
            if not bound or planning.is_within_noise(estimates, sizes, bound, widths):
                return
        if max_noise:
            aim = max_noise * (_AIM_WHEN_PINNED if self.is_pinned else 1)
            found = planning.within_noise(estimates, sizes, aim, self.widths)
        elif bits is not None and adaptive:
            found = planning.within_bits(estimates, sizes, bits, self.widths)
        else:
            return
        self.widths = found | {key: found[x] for key, x in self._leaders.items() if x in found}

    def _note_sizes(self, stored: list[Entry]) -> None:
        """Tensors that this step lacks stay in the plan, at the scale of those that it has."""
        if not self.goal.adaptive:
            return
        sizes, known = sizes_of(stored), self.estimates.tensors
        if sizes == self.sizes and known.keys() >= sizes.keys():
            return
        both = sizes.keys() & self.sizes.keys()
        scale = _elements(sizes, both) / _elements(self.sizes, both) if both else 1.0
        absent = self.sizes.keys() - sizes.keys()
        self.sizes = {
            key: size.scaled(scale)
            for key, size in self.sizes.items()
            if key in absent and key in known
        } | sizes
        new = _elements(sizes, sizes.keys() - known.keys())
        if known and new > _SHARE_OF_NEW_TENSORS * _elements(sizes, sizes):
            self.observer.schedule.note_new_tensors()

    def _hold_average(self, bits: float, stored: list[Entry], next_seed: Callable[[], int]) -> None:
        """The plan was made for other sizes, or for tensors that this step has skipped."""
        if (excess := sum(entry.size.elements * (entry.bits - bits) for entry in stored)) > 0:
            known, guess = planning.harm_per_element(self.estimates, self.sizes)
            live = filter(Entry.is_alive, stored)
            cuts, _ = cheapest_cuts(live, lambda key: known.get(key, guess), excess, Size.bits_at)
            for entry, width in cuts.items():
                entry.repack(width, next_seed())
            self.is_plan_stale = True

    def _warn_of_noise(self, entries: list[Entry]) -> None:
        bits, adaptive, max_noise, budget = self.goal
        if self._has_warned or (bits is None and budget is None):
            return
        if max_noise and all(each.bits >= each.wanted_bits for each in entries):
            return  # whatever the noise, it is not the budget's doing
        if self.estimates.pairs < _PAIRS_BEFORE_A_WARNING:
            self._unjudged = min(entries, self._unjudged or entries, key=average_bits)
            return
        noise, self._unjudged = self.noise_of(entries), []
        bound = _LEEWAY * max_noise if max_noise else 1
        # An error that is tiny beside the gradient is harmless, even where there is no variance.
        least = 0 if max_noise else 2 * LEAST_VARIANCE
        if noise and noise > bound and noise * (self.estimates.variance or 0.0) > least:
            self._has_warned = True
            setting = f"bits={bits:g}" if bits else f"activation_budget={budget}"
            harm = f"above max_noise={max_noise:g}" if max_noise else "which may harm training"
            remedy = "Raise the budget or use a smaller batch" if budget else "Raise bits"
            warnings.warn(
                f"at {setting}, compression adds about {noise:.2g} times the gradient's own "
                f"variance, {harm}. {remedy}"
                + ("" if adaptive else ", leave out adaptive=False")
                + f", or leave out {setting.split('=')[0]} and let actnn choose.",
                stacklevel=2,
            )
