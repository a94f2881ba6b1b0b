"""Samples every backward pass, probes those that the schedule names, and reports after a lag."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from actnn._torch.autograd import after_backward_pass, backward_pass_id
from actnn._torch.compiler import never_compiled
from actnn.noise.probe import Probe
from actnn.noise.recording import Recording
from actnn.noise.sampling import Sampler, StepSample
from actnn.noise.schedule import MeasuringSchedule
from actnn.noise.tracing import sensitivities_in
from actnn.plan.entry import Entry
from actnn.plan.estimates import Measurement

# A result is read once this many further passes have begun. The device has long finished by then,
# and unlike polling, a fixed lag makes a run reproducible.
LAG = 1
_MOST_WAITING = 64  # as when one graph has a thousand backward passes
_MOST_AT_ONCE = 8  # passes in other threads, or ended by an exception


class Watched(NamedTuple):
    """A running backward pass."""

    sampler: Sampler
    probe: Probe | None
    variances: dict[str, float]  # of the noise that each tensor has


class Result(NamedTuple):
    backward_pass: int
    sample: StepSample | None  # None in a state that was saved without
    measurement: Measurement | None
    ran_out_of_memory: bool = False


class _Pending(NamedTuple):
    backward_pass: int
    sampler: Sampler
    read_measurement: Callable[[], Measurement] | None
    ran_out_of_memory: bool

    def read(self) -> Result:
        measurement = self.read_measurement() if self.read_measurement else None
        return Result(self.backward_pass, self.sampler.read(), measurement, self.ran_out_of_memory)


class Observer:
    def __init__(self) -> None:
        self.schedule = MeasuringSchedule()
        self._running: dict[int, Watched] = {}
        self._waiting: list[Result | _Pending] = []
        self._lock = threading.Lock()

    def watch(
        self,
        step: int,
        entries: list[Entry],
        levels: dict[str, Tensor],
        known_levels: dict[str, float],
        is_adaptive: bool,
        can_measure: bool,
        seed: int,
    ) -> Watched:
        """For each step that the running backward pass comes to."""
        task = backward_pass_id()
        with self._lock:
            if task not in self._running:
                elements = sum([entry.size.elements for entry in entries])
                sampler = Sampler(self.schedule.passes, elements, levels, known_levels)
                is_sketched, measures = self.schedule.next_pass(is_adaptive, can_measure, seed)
                self._running[task] = Watched(sampler, Probe(measures) if is_sketched else None, {})
                after_backward_pass(partial(self._finish, task, step))
                for stale in list(self._running)[:-_MOST_AT_ONCE]:
                    del self._running[stale]
            watched = self._running[task]
            if watched.probe is not None:
                watched.variances.update((x.key, x.variance) for x in entries)
            return watched

    def due(self) -> Iterator[Result]:
        while self._waiting and self._waiting[0].backward_pass + LAG < self.schedule.passes:
            yield _resolved(self._waiting.pop(0))

    def waiting(self) -> list[Result]:
        """The results that are not due yet. This waits for the device."""
        resolved = list(map(_resolved, self._waiting))
        self.restore(resolved)
        return resolved

    def arrived_samples(self) -> list[StepSample]:
        """Of those results, without waiting. Nothing that a step computes may depend on them."""
        found = (
            x.sample if isinstance(x, Result) else x.sampler.has_arrived() and x.sampler.read()
            for x in self._waiting
        )
        return [each for each in found if isinstance(each, StepSample)]

    def restore(self, waiting: list[Result]) -> None:
        self._waiting = list(waiting)

    @never_compiled
    def _finish(self, task: int, step: int) -> None:
        with self._lock:
            if (watched := self._running.pop(task, None)) is None:
                return
            (sampler, probe, variances), read = watched, None
            sampler.close()
            if probe is not None:
                found: Any = {} if probe.measures_noise else None
                blank = Measurement(sampler.backward_pass, step, [], variances, found)
                read = partial(_read, blank, probe.close())
            lacks_memory = probe is not None and probe.ran_out_of_memory
            self._waiting.append(_Pending(sampler.backward_pass, sampler, read, lacks_memory))
            del self._waiting[:-_MOST_WAITING]


def _resolved(waiting: Result | _Pending) -> Result:
    return waiting if isinstance(waiting, Result) else waiting.read()


def _read(blank: Measurement, recording: Recording | None) -> Measurement:
    """One that is of no use keeps its empty sketch."""
    if recording is None:
        return blank
    sketch = recording.sketch.read()[0]
    if not 0 < float(sketch @ sketch) < math.inf:
        return blank
    if recording.lengths is None:
        return blank._replace(sketch=sketch.tolist())
    if (found := sensitivities_in(recording)) is None:
        return blank
    plain = {key: (each.total, each.mean, each.worst) for key, each in found.items()}
    return blank._replace(sketch=sketch.tolist(), sensitivities=plain)
