"""Which backward passes are measured: many at first, then few."""

from __future__ import annotations

from dataclasses import dataclass

# The passes from one measurement of the noise to the next. One costs about two steps.
_GAPS = (1, 2, 3, 4, 5, 64, 128)
_GAPS_FOR_A_FIXED_WIDTH = (1, 128)  # which only the report and the warning need
_SOONEST_FOR_NEW_TENSORS = 16
# A sketch costs one read of the gradients.
_SKETCHES_AT_FIRST, _SKETCH_PERIOD, _SKETCHES_IN_A_ROW = 16, 32, 4


@dataclass
class Schedule:
    passes: int = 0
    due: int = 0
    latest: int = 0
    measurements: int = 0
    failures: int = 0

    def is_sketch_next(self, is_adaptive: bool) -> bool:
        is_settling = is_adaptive and self.measurements < len(_GAPS) - 1
        return (
            self.passes >= self.due
            or is_settling
            or self.passes < _SKETCHES_AT_FIRST
            or self.passes % _SKETCH_PERIOD < _SKETCHES_IN_A_ROW
        )

    def next_pass(self, is_adaptive: bool, can_measure: bool = True) -> tuple[bool, bool]:
        """Whether the pass that begins is sketched, and whether its noise is measured."""
        is_sketched = self.is_sketch_next(is_adaptive)
        is_measured = can_measure and self.passes >= self.due
        if is_measured:
            gaps = _GAPS if is_adaptive else _GAPS_FOR_A_FIXED_WIDTH
            self.due = self.passes + gaps[min(self.measurements, len(gaps) - 1)]
            self.latest, self.measurements = self.passes, self.measurements + 1
        self.passes += 1
        return is_sketched, is_measured

    def note_result(self, is_usable: bool) -> None:
        """A pass is of no use if it overflowed, or reached no parameter."""
        self.failures = 0 if is_usable else self.failures + 1
        if not is_usable:
            self.measurements -= 1
            self.due = min(self.due, self.passes + min(2 ** (self.failures // 4) - 1, _GAPS[-1]))

    def note_new_tensors(self) -> None:
        self.due = min(self.due, self.latest + _SOONEST_FOR_NEW_TENSORS)
