"""Probes the backward passes that the schedule names, and hands their results on after a lag."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial

from actnn._torch.autograd import after_backward_pass, backward_pass_id
from actnn._torch.compiler import never_compiled
from actnn.noise.probe import Probe
from actnn.noise.recording import Recording
from actnn.noise.schedule import Schedule
from actnn.noise.tracing import sensitivities_in
from actnn.plan.estimates import Measurement
from actnn.saved.entry import Entry

# A result is read once this many further passes have begun. The device has long finished by then,
# and unlike polling, a fixed lag makes a run reproducible.
_LAG = 1
_MOST_AT_ONCE = 8  # passes in other threads, or ended by an exception


class Observer:
    def __init__(self) -> None:
        self.schedule = Schedule()
        self._running: dict[int, tuple[Probe | None, dict[str, float]]] = {}
        self._waiting: list[Measurement | Callable[[], Measurement]] = []
        self._waiting_since: list[int] = []
        self._lock = threading.Lock()

    def probe_for(
        self, step: int, entries: list[Entry], is_adaptive: bool, can_measure: bool
    ) -> Probe | None:
        """For each step that the running backward pass comes to."""
        task = backward_pass_id()
        with self._lock:
            if task not in self._running:
                now = self.schedule.passes
                is_sketched, measures_noise = self.schedule.next_pass(is_adaptive, can_measure)
                self._running[task] = Probe(measures_noise) if is_sketched else None, {}
                after_backward_pass(partial(self._finish, task, now, step))
                for stale in list(self._running)[:-_MOST_AT_ONCE]:
                    del self._running[stale]
            probe, variances = self._running[task]
            if probe is not None:
                variances.update(
                    (entry.key, entry.variance) for entry in entries if entry.is_stored
                )
            return probe

    def due(self) -> Iterator[Measurement]:
        while self._waiting and self._waiting_since[0] + _LAG < self.schedule.passes:
            del self._waiting_since[0]
            measurement = _resolved(self._waiting.pop(0))
            if measurement.sensitivities is not None:
                self.schedule.note_result(bool(measurement.sketch))
            if measurement.sketch:
                yield measurement

    def waiting(self) -> list[Measurement]:
        """The results that are not due yet. This waits for the device."""
        resolved = list(map(_resolved, self._waiting))
        self.restore(resolved)
        return resolved

    def restore(self, waiting: list[Measurement]) -> None:
        self._waiting = list(waiting)
        self._waiting_since = [each.backward_pass for each in waiting]

    @never_compiled
    def _finish(self, task: int, backward_pass: int, step: int) -> None:
        with self._lock:
            probe, variances = self._running.pop(task, (None, {}))
            if probe is not None:
                blank = Measurement(
                    backward_pass, step, [], variances, {} if probe.measures_noise else None
                )
                self._waiting.append(partial(_read, blank, probe.close()))
                self._waiting_since.append(backward_pass)


def _resolved(waiting: Measurement | Callable[[], Measurement]) -> Measurement:
    return waiting if isinstance(waiting, Measurement) else waiting()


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
