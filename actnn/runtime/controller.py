"""Chooses each tensor's width, from the goal and from what the steps so far have shown."""

from __future__ import annotations

import math
import statistics
import threading
import warnings
from collections.abc import Iterable
from operator import attrgetter

import torch

from actnn._torch import features
from actnn.codec.format_terms import EXACT
from actnn.codec.noise import is_capturing
from actnn.noise.observer import Observer
from actnn.noise.tracker import Tracker
from actnn.plan import widths as planning
from actnn.plan.entry import Entry, Size, average_bits, sizes_of
from actnn.plan.estimates import LEAST_VARIANCE, Estimates
from actnn.plan.widths import FIRST_BITS, Goal
from actnn.runtime.fingerprints import WeightChecks
from actnn.runtime.usage import Meter, Usage

_SHARE_OF_NEW_TENSORS = 0.05  # from which on they are measured out of turn
_PAIRS_BEFORE_A_WARNING = 3
_STEPS_UNTIL_ABSENT = 64  # a tensor that no step has packed for so long leaves the plan


def _elements(sizes: planning.Sizes, keys: Iterable[str]) -> int:
    return sum(map(attrgetter("elements"), map(sizes.__getitem__, keys)))


class Controller:
    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self.meter = Meter()
        self.usage = self._last_usage = self.meter.new_step()
        self.tracker = Tracker()
        self.weight_checks = WeightChecks()
        self.is_frozen = False  # it measures no more, and keeps its widths
        self.is_rehearsal = False
        self.visits = 0  # of backward passes to its steps
        self.widths: planning.Widths = {}
        self.revision = 0  # it counts the changes of the widths
        self.sizes: dict[str, Size] = {}
        self.is_plan_stale = True
        self.seed: int | None = None
        self.steps = 0
        self.is_idle = False  # the last step has packed nothing, so no pass was worth a probe
        self.widest_hidden = 0  # of the layers that are known to be no head
        self.lock = threading.RLock()  # DataParallel runs a step in several threads
        self._has_warned = False
        self._usual_width: int | None = None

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
    def reported_usage(self) -> Usage:
        """In a `with` block around a whole loop, even `loss.item()` begins the next step."""
        is_blank = not self.usage.records and self._last_usage.backward_has_run
        return self._last_usage if is_blank else self.usage

    def usage_for(self, opener: int) -> Usage:
        """An encoder and a decoder that are called one after the other make one step."""
        with self.lock:
            usage = self.usage
            if usage.backward_has_run or opener in usage.openers or not usage.openers:
                self._begin_step(usage)
            self.usage.openers.add(opener)
            return self.usage

    def take_stream(self) -> tuple[int, int]:
        """Return the seed and the number that name the rounding noise of a scope."""
        with self.lock:
            self.seed = torch.initial_seed() if self.seed is None else self.seed
            self.steps += 1
            return self.seed, self.steps

    def width_for(self, key: str) -> int:
        if key in self.tracker.hazards or self.is_exact:
            return EXACT
        if bits := self.widths.get(key):
            return bits
        if self.goal.bits is not None:
            return int(self.goal.bits)
        if self._usual_width is None:
            self._usual_width = statistics.median_high(self.widths.values() or [0])
        return max(FIRST_BITS, min(self._usual_width, 8))

    def note_hazard(self, key: str) -> None:
        """Keep a tensor exact also in the steps that cannot wait for a test."""
        self.revision += key not in self.tracker.hazards
        self.tracker.hazards[key] = self.observer.schedule.passes

    def close_scope(self, entries: list[Entry]) -> None:
        with self.lock:
            self._note_sizes(entries)
            bits = self.goal.bits
            if (
                bits
                and self.goal.adaptive
                and average_bits([x for x in entries if x.bits != EXACT]) > bits
            ):
                # The plan was made for tensors that this step lacks, or for other sizes.
                self.sizes, self.is_plan_stale = sizes_of(entries), True

    def noise_of(self, entries: list[Entry]) -> float | None:
        """Return the noise over the gradient's own variance, or None while that is unknown."""
        variance = self.estimates.variance
        if self.is_exact:
            return 0.0
        if variance is None or not self.estimates.tensors:
            return None
        return self.estimates.error_of(entries) / variance

    def doubt(self) -> str:
        """Return why the noise is unknown, or may no longer be as estimated. Empty if neither."""
        if self.is_exact:
            return ""
        if self.is_learning:
            return self.tracker.doubt(self.steps)
        return "the compressor is frozen" if self.is_frozen else "this torch cannot measure it"

    def rehearsal(self) -> Controller:
        """Return a controller that gives every tensor the width that it had last."""
        latest = {entry.key: entry.bits for entry in self.usage.entries}
        widths = {key: self.width_for(key) for key in self.sizes} | latest
        has_chosen = widths and self.goal.adaptive and not self.is_exact
        other = Controller(Goal(max_noise=math.inf) if has_chosen else self.goal)
        other.is_frozen = other.is_rehearsal = True
        other.tracker.hazards, other.widest_hidden = self.tracker.hazards, self.widest_hidden
        other.revision = self.revision
        if widths:
            other.widths, other.is_plan_stale = widths, False
            other.seed, other.steps = self.seed, self.steps
        return other

    def _begin_step(self, last: Usage) -> None:
        self.usage, self._last_usage = self.meter.new_step(), last
        self.is_idle = bool(last.openers) and not last.entries
        if is_capturing():
            return
        self.weight_checks.poll()
        hazards = {*self.tracker.hazards}
        has_news = self.is_learning and self.tracker.catch_up()
        self.revision += hazards != self.tracker.hazards.keys()
        self.is_plan_stale |= has_news
        if self.is_plan_stale and self.sizes and not (self.is_frozen and self.widths):
            self._plan()
        if has_news:
            self._warn_of_noise(last.entries)

    def _plan(self) -> None:
        self.is_plan_stale = False
        (bits, adaptive, max_noise), found = self.goal, self.widths
        if max_noise:
            found = planning.within_noise(self.estimates, self.sizes, max_noise, self.widths)
        elif bits is not None and adaptive:
            found = planning.within_bits(self.estimates, self.sizes, bits, self.widths)
        if found != self.widths:
            self.widths, self.revision, self._usual_width = found, self.revision + 1, None

    def _note_sizes(self, entries: list[Entry]) -> None:
        """Tensors that this step lacks stay in the plan, at the scale of those that it has."""
        if not self.goal.adaptive:
            return
        sizes, known = sizes_of(entries), self.estimates.tensors
        if sizes == self.sizes and known.keys() >= sizes.keys():
            return
        both = sizes.keys() & self.sizes.keys()
        scale = _elements(sizes, both) / _elements(self.sizes, both) if both else 1.0
        oldest = self.observer.schedule.latest - _STEPS_UNTIL_ABSENT
        self.sizes = {
            key: size.scaled(scale)
            for key, size in self.sizes.items()
            if key not in sizes and key in known and known[key].latest_pass >= oldest
        } | sizes
        new = _elements(sizes, sizes.keys() - known.keys())
        if known and new > _SHARE_OF_NEW_TENSORS * _elements(sizes, sizes):
            self.observer.schedule.note_new_tensors()

    def _warn_of_noise(self, entries: list[Entry]) -> None:
        bits, adaptive, _ = self.goal
        if self._has_warned or bits is None or self.estimates.pairs < _PAIRS_BEFORE_A_WARNING:
            return
        noise = self.noise_of(entries)
        # An error that is tiny beside the gradient is harmless, even where there is no variance.
        if noise and noise > 1 and noise * (self.estimates.variance or 0.0) > 2 * LEAST_VARIANCE:
            self._has_warned = True
            warnings.warn(
                f"at bits={bits:g}, compression adds about {noise:.2g} times the gradient's own "
                "variance, which may harm training. Raise bits"
                + ("" if adaptive else ", leave out adaptive=False")
                + ", or leave out bits and let actnn choose.",
                stacklevel=2,
            )
