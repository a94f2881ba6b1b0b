"""Keeps the estimates true: takes in results, and asks for measurements when the data changes."""

from __future__ import annotations

import warnings
from copy import deepcopy
from dataclasses import dataclass, field

from actnn.noise.drift import Drift
from actnn.noise.observer import Observer, Result
from actnn.noise.sampling import NOT_FINITE, StepSample
from actnn.plan.estimates import Estimates, Measurement, distance

_FAILURES_BEFORE_A_WARNING = 6  # a loss scale that is finding its level takes fewer
_ODD_BATCH_MEMORY, _HAZARD_MEMORY = 64, 512  # in backward passes
_STEPS_UNTIL_STALE, _STEPS_UNTIL_MISSED = 256, 16
_NO_MEMORY = "measuring runs out of memory"
_NO_GRADIENT = "the gradient is zero, not finite or too extreme to measure, or reaches no parameter"
_NO_PASS = "no backward pass can be measured, as with create_graph=True"


@dataclass
class Tracker:
    estimates: Estimates = field(default_factory=Estimates)
    observer: Observer = field(default_factory=Observer)
    drift: Drift = field(default_factory=Drift)
    odd_levels: dict[str, float] = field(default_factory=dict)  # of a batch unlike any measured
    odd_pass: int = 0
    is_unsettled: bool = False  # something has jumped, and has not been measured since
    lacks_memory: bool = False  # the latest measurement did
    hazards: dict[str, int] = field(default_factory=dict)  # where, and in which pass last
    _has_warned: bool = False

    def catch_up(self) -> bool:
        """Takes in the results that are due. Returns whether the estimates have changed."""
        has_changed = False
        for result in self.observer.due():
            measurement = result.measurement
            is_usable = measurement is not None and bool(measurement.sketch)
            is_measured = measurement is not None and measurement.sensitivities is not None
            if is_measured:
                self._note_outcome(result, is_usable)
            if result.sample is not None:
                self.hazards |= dict.fromkeys(result.sample.hazards, result.backward_pass)
                self._note_levels(result.sample, is_measured and is_usable)
                self._note_jumps(result.sample, is_measured)
            if measurement is not None and is_usable:
                self._absorb(measurement, result.sample)
            has_changed |= self.estimates.update_tensors(result.backward_pass, is_usable)
        return has_changed

    def doubt(self, steps: int) -> str:
        """Why the noise is unknown, or may no longer be as estimated. Empty if neither."""
        estimates = self.estimates
        if self.observer.schedule.failures > 1:
            return _NO_MEMORY if self.lacks_memory else _NO_GRADIENT
        if not estimates.recent or estimates.variance is None or not estimates.tensors:
            is_missed = steps > _STEPS_UNTIL_MISSED and not self.observer.schedule.passes
            return _NO_PASS if is_missed else "it takes a few training steps"
        arrived = self.observer.arrived_samples() if estimates.kinds else []
        is_odd = self.odd_levels or not all(estimates.kind_of(each.levels) for each in arrived)
        drift, latest = deepcopy(self.drift), self.observer.schedule.latest
        unmeasured = (each for each in arrived if each.backward_pass > latest)
        has_jumped = any(drift.sizes_jump(each) or drift.spread_jumps(each) for each in unmeasured)
        is_extreme = any(key not in self.hazards for each in arrived for key in each.hazards)
        if self.is_unsettled or is_odd or has_jumped or is_extreme:
            return "the data has changed since it was measured"
        return _NO_PASS if steps - estimates.recent[-1].step > _STEPS_UNTIL_STALE else ""

    def _note_outcome(self, result: Result, is_usable: bool) -> None:
        schedule, self.lacks_memory = self.observer.schedule, result.ran_out_of_memory
        schedule.note_result(is_usable)
        oldest = result.backward_pass - _HAZARD_MEMORY
        self.hazards = {site: found for site, found in self.hazards.items() if found > oldest}
        if schedule.failures >= _FAILURES_BEFORE_A_WARNING and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"actnn cannot measure the gradient's noise: {self.doubt(0)}. The widths stay as "
                "they are, with no bound on the noise, and it tries again less and less often.",
                stacklevel=2,
            )

    def _note_levels(self, sample: StepSample, is_measured: bool) -> None:
        estimates, schedule, now = self.estimates, self.observer.schedule, sample.backward_pass
        kind = estimates.note_batch(sample.levels, now, is_measured)
        if kind is None and estimates.kinds:
            is_again = bool(self.odd_levels) and distance(sample.levels, self.odd_levels) <= 2
            schedule.look_for(now, self.odd_pass if is_again and self.odd_pass < now else None)
            self.odd_levels, self.odd_pass = sample.levels, now
        elif kind is not None and kind.number == now and len(estimates.kinds) > 1:
            schedule.sketch_soon()
        if self.odd_levels and (
            estimates.kind_of(self.odd_levels) or now - self.odd_pass > _ODD_BATCH_MEMORY
        ):
            self.odd_levels, schedule.extra, schedule.aim = {}, 0, -1

    def _note_jumps(self, sample: StepSample, is_measured: bool) -> None:
        schedule, drift = self.observer.schedule, self.drift
        if drift.scale_jumps(sample) and schedule.failures:
            schedule.retry()
        if is_measured:  # compiled code then has other nodes, which give other samples
            drift.gradients = []
            drift.anchor()
            return
        if sizes_jump := drift.sizes_jump(sample):
            schedule.measure_soon(2)
        elif drift.sizes_have_crept():
            drift.anchor()
            schedule.measure_soon(1)
        if drift.spread_jumps(sample) or sizes_jump:
            schedule.sketch_soon()
            self.estimates.jumped_at, self.is_unsettled = schedule.passes, True
        elif drift.spread_has_sunk():
            schedule.sketch_soon()
            self.estimates.jumped_at = schedule.passes

    def _absorb(self, measurement: Measurement, sample: StepSample | None) -> None:
        has_scale = sample is not None and abs(sample.scale) < NOT_FINITE
        self.estimates.absorb(measurement, 2**sample.scale if sample and has_scale else 1.0)
        self.is_unsettled &= measurement.backward_pass <= self.estimates.jumped_at
