"""Which backward passes are measured: many at first, then few, and more when the data changes."""

from __future__ import annotations

from dataclasses import dataclass

from actnn.codec.noise import scramble

# The passes from one measurement of the noise to the next. One costs about four steps more.
_GAPS = (1, 2, 3, 4, 5, 64, 128)
_GAPS_FOR_A_FIXED_WIDTH = (1, 128)  # which only the report and the warning need
LONGEST_GAP = 3 * _GAPS[-1] // 2
_SOONEST_FOR_NEW_TENSORS = 16
# A sketch costs one read of the gradients.
_SKETCHES_AT_FIRST, _SKETCH_PERIOD, _SKETCHES_IN_A_ROW, _SKETCHES_AFTER_A_JUMP = 16, 32, 4, 10
# A measurement out of turn is paid off in so many passes. So much may be owed for a search after a
# single odd batch, and for all else.
_PRICE, _DEBT_FOR_A_SEARCH, _MOST_DEBT = 48, 4 * 48, 16 * 48
_SEARCH = 6  # passes in a row, in the hope that one is like the odd one


@dataclass
class MeasuringSchedule:
    passes: int = 0
    due: int = 0
    latest: int = 0
    measurements: int = 0
    failures: int = 0  # in a row
    extra: int = 0  # so many passes from now on are measured out of turn
    aim: int = -1  # and this one
    debt: int = 0
    sketches_until: int = 0

    def is_measurement_next(self) -> bool:
        is_wanted = self.extra > 0 or self.passes == self.aim
        return self.passes >= self.due or (
            is_wanted and self.debt < _MOST_DEBT and not self.failures
        )

    def is_settling(self) -> bool:
        return self.measurements < len(_GAPS) - 1

    def is_sketch_next(self, is_adaptive: bool) -> bool:
        period, turn = divmod(self.passes, _SKETCH_PERIOD)
        is_settling = is_adaptive and self.is_settling()
        return (
            self.is_measurement_next()
            or ((is_settling or self.passes < _SKETCHES_AT_FIRST) and not self.failures)
            or self.passes < self.sketches_until
            or (
                period > 0
                and 0
                <= turn - scramble(period) % (_SKETCH_PERIOD - _SKETCHES_IN_A_ROW)
                < _SKETCHES_IN_A_ROW
            )
        )

    def next_pass(self, is_adaptive: bool, can_measure: bool, seed: int) -> tuple[bool, bool]:
        """Whether the pass that begins is sketched, and whether its noise is measured."""
        is_sketched = self.is_sketch_next(is_adaptive)
        is_measured = can_measure and self.is_measurement_next()
        if is_measured and self.passes < self.due:
            self.debt += _PRICE
        elif is_measured:
            gaps = _GAPS if is_adaptive else _GAPS_FOR_A_FIXED_WIDTH
            gap = gaps[min(self.measurements, len(gaps) - 1)]
            if self.failures or gap > _SOONEST_FOR_NEW_TENSORS:
                gap = self._irregular(
                    min(2**self.failures, _GAPS[-1]) if self.failures else gap, seed
                )
            self.due, self.measurements = self.passes + gap, self.measurements + 1
        if is_measured:
            self.latest = self.passes
        self.passes, self.debt = self.passes + 1, max(0, self.debt - 1)
        self.extra = max(0, self.extra - 1)
        return is_sketched, is_measured

    def note_result(self, is_usable: bool) -> None:
        """A pass is of no use if it overflowed, ran out of memory, or reached no parameter."""
        if not is_usable:
            self.measurements = max(0, self.measurements - 1)
        if is_usable == bool(self.failures):  # the first failure, or the end of them
            self.retry()
        self.failures = 0 if is_usable else min(self.failures + 1, _GAPS[-1])

    def retry(self) -> None:
        self.due = min(self.due, self.passes)

    def note_new_tensors(self) -> None:
        if not self.failures:
            self.due = min(self.due, self.latest + _SOONEST_FOR_NEW_TENSORS)

    def sketch_soon(self) -> None:
        self.sketches_until = self.passes + _SKETCHES_AFTER_A_JUMP

    def measure_soon(self, count: int) -> None:
        self.extra = max(self.extra, count)

    def look_for(self, backward_pass: int, earlier: int | None) -> None:
        """That pass had a batch unlike any that was measured, and so had the `earlier` one."""
        if earlier is not None:
            gap = backward_pass - earlier
            self.aim = self.passes + (backward_pass - self.passes) % gap
        if self.debt < _DEBT_FOR_A_SEARCH:
            self.extra = _SEARCH

    def _irregular(self, gap: int, seed: int) -> int:
        """Or a kind of batch that comes in turn with others might never be met."""
        return gap // 2 + scramble(seed, self.passes) % (gap + 1)
