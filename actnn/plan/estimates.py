"""Running estimates of each tensor's sensitivity, and of the gradient's own variance."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from actnn.plan.entry import Entry

# In full-batch training there is no variance, and this share of the squared gradient stands in.
LEAST_VARIANCE = 0.01
# The spread includes our own noise. Taking off too large an estimate of that would leave nothing.
_LEAST_SHARE_OF_SPREAD = 0.3
_MOST_PASSES_APART = 4
_RECENT_PASSES = 16
_UNLIKE, _TURNS_REMEMBERED = 0.4, 8
_MOST_TENSORS = 20_000
_JUMP = 2.5  # a new value that is this many times off replaces the mean, if a jump is expected
_AFTER_A_JUMP = 7  # for so many passes
_LEAST_SAY, _MOST_SAY = 1 / 4, 2.0  # of a measurement, beside one with the usual gradient
_OTHER_LENGTH = 8.0  # a gradient so many times off is no scatter
_SAME_LEVEL = 0.5  # in powers of 2; attention's noise grows with the fourth power of its input
_MOST_KINDS, _FIRST_GAP, _LONGEST_GAP = 6, 8, 64


class Sensitivity(NamedTuple):
    """The squared gradient error that a tensor causes at a noise variance of 1."""

    total: float  # over the squared length of the whole gradient
    mean: float  # over each parameter's own, averaged: what Adam sees
    worst: float  # the same, for the parameter that suffers most


class Measurement(NamedTuple):
    """One backward pass, on the host."""

    backward_pass: int
    step: int
    sketch: list[float]
    variances: dict[str, float]  # of the noise that each tensor had
    sensitivities: dict[str, tuple[float, float, float]] | None


class Known(NamedTuple):
    sensitivity: Sensitivity
    measurements: int  # 0 for a tensor that was there, but that no trial could reach
    latest_pass: int


def distance(a: Mapping[str, float], b: Mapping[str, float]) -> float:
    """Between the levels of two batches' activations. Up to 1, they are of one kind."""
    return max((abs(x - b[key]) for key, x in a.items() if key in b), default=0.0) / _SAME_LEVEL


def _spread_between(first: list[float], second: list[float]) -> float:
    a, b = np.array(first), np.array(second)
    return 1 - float(a @ b) / math.sqrt(float(a @ a) * float(b @ b))


@dataclass(eq=False)
class BatchKind:
    """Batches whose activations are of about one size, and what was measured on them."""

    number: int  # the backward pass in which it was first measured
    levels: dict[str, float]
    tensors: dict[str, Known]
    latest_pass: int
    gap: int = _FIRST_GAP  # about the longest of late, between two such batches

    def is_expected(self, backward_pass: int) -> bool:
        return backward_pass - self.latest_pass <= 4 * (self.gap + 1)


@dataclass
class Estimates:
    """All relative to the squared length of the gradient, so that a loss scale cancels.

    A step's batch is not known in time, so `tensors` has the worst of the kinds that are expected.
    """

    tensors: dict[str, Known] = field(default_factory=dict)
    spread: float = 0.0  # half the squared distance between the gradients of two steps
    noise_in_spread: float = 0.0
    pairs: int = 0
    recent: list[Measurement] = field(default_factory=list)  # the latest sketches
    turn: int = 0  # for so many more sketches, passes are taken to be of several sorts
    kinds: list[BatchKind] = field(default_factory=list)  # the latest seen comes last
    expected: list[int] = field(default_factory=list)  # their numbers
    jumped_at: int = -_AFTER_A_JUMP - 1  # a backward pass that came after the latest jump
    usual_length: float = 0.0  # the gradient's root mean square over recent batches

    def sensitivity(self, key: str) -> Sensitivity | None:
        known = self.tensors.get(key)
        return known.sensitivity if known and known.measurements else None

    @property
    def variance(self) -> float | None:
        """Of the exact gradient, from batch to batch."""
        if not self.pairs:
            return None
        # No gradient varies by more than its own size: beyond that, the weights oscillate.
        spread = min(self.spread, 1.0)
        own = max(spread - self.noise_in_spread, _LEAST_SHARE_OF_SPREAD * spread)
        return max(own, LEAST_VARIANCE)

    def error_of(self, entries: Iterable[Entry]) -> float:
        return self.error_at({entry.key: entry.variance for entry in entries})

    def error_at(self, variances: Mapping[str, float], kind: BatchKind | None = None) -> float:
        tensors = self.tensors if kind is None else kind.tensors
        return sum(tensors[k].sensitivity.total * x for k, x in variances.items() if k in tensors)

    def kind_of(self, levels: Mapping[str, float]) -> BatchKind | None:
        nearest = min(self.kinds, key=lambda each: distance(levels, each.levels), default=None)
        return nearest if nearest and distance(levels, nearest.levels) <= 1 else None

    def note_batch(
        self, levels: dict[str, float], backward_pass: int, is_measured: bool
    ) -> BatchKind | None:
        """Its kind, unless none such has been measured."""
        if (kind := self.kind_of(levels)) is not None:
            self.kinds.remove(kind)
            kind.gap = min(max(backward_pass - kind.latest_pass, kind.gap - 1), _LONGEST_GAP)
            weight = 1 / 2 if is_measured else 0
            for key, level in levels.items():
                kind.levels[key] = level + (1 - weight) * (kind.levels.get(key, level) - level)
        elif is_measured or (self.tensors and not self.kinds):  # as from a state that had none
            tensors = dict(self.kinds[-1].tensors if self.kinds else self.tensors)
            kind = BatchKind(backward_pass, dict(levels), tensors, backward_pass)
            if self.kinds:
                self.jumped_at = backward_pass
        if kind is not None:
            kind.latest_pass = backward_pass
            self.kinds = [*self.kinds[1 - _MOST_KINDS :], kind]
        return kind

    def update_tensors(self, backward_pass: int, has_news: bool) -> bool:
        """Returns whether they have changed."""
        kinds = [each for each in self.kinds if each.is_expected(backward_pass)] or self.kinds[-1:]
        expected = sorted(each.number for each in kinds)
        if not (kinds and (has_news or expected != self.expected)):
            return False
        self.expected, self.tensors = expected, dict(kinds[0].tensors)
        for key, known in (item for kind in kinds[1:] for item in kind.tensors.items()):
            other = self.tensors.get(key, known)
            worst = Sensitivity(*map(max, known.sensitivity, other.sensitivity))
            self.tensors[key] = Known(worst, *map(max, known[1:], other[1:]))
        return True

    def absorb(self, new: Measurement, loss_scale: float) -> None:
        """After `note_batch` for the same pass, and before `update_tensors`."""
        if not self.kinds:
            self.note_batch({}, new.backward_pass, is_measured=True)
        kind, follows_jump = (
            self.kinds[-1],
            0 <= new.backward_pass - self.jumped_at <= _AFTER_A_JUMP,
        )
        say = self._say_of(math.hypot(*new.sketch) / loss_scale, follows_jump)
        if new.sensitivities is not None:
            for key in new.variances:
                _update(kind.tensors, key, new, follows_jump, say)
            for key in list(kind.tensors)[:-_MOST_TENSORS]:
                del kind.tensors[key]
        spreads = [
            _spread_between(old.sketch, new.sketch)
            for old in reversed(self.recent)
            if old.step != new.step and new.backward_pass - old.backward_pass <= _MOST_PASSES_APART
        ]
        self.recent = [
            *self.recent[1 - _MOST_PASSES_APART :],
            new._replace(variances={}, sensitivities=None),
        ]
        # Where losses or tasks take turns, the variance is that among the passes of one of them.
        self.turn = max(self.turn - 1, 0)
        if spreads and min(spreads) < _UNLIKE * spreads[0]:
            self.pairs, self.turn = self.pairs if self.turn else 0, _TURNS_REMEMBERED
        has_like_pass = (
            not self.turn or (spreads and min(spreads) * _UNLIKE < self.spread) or not self.pairs
        )
        if spreads and has_like_pass:
            spread = min(spreads) if self.turn else spreads[0]
            if (
                follows_jump
                and not 1 / 2 < (spread + LEAST_VARIANCE) / (self.spread + LEAST_VARIANCE) < 2
            ):
                self.pairs = 0
            self.pairs += 1
            weight = (
                1 / self.pairs if self.pairs <= _RECENT_PASSES else 1 / 6
            )  # later ones are rare
            self.spread += weight * (spread - self.spread)
            self.noise_in_spread += weight * (
                self.error_at(new.variances, kind) - self.noise_in_spread
            )

    def _say_of(self, length: float, follows_jump: bool) -> float:
        """A batch whose gradient happens to be short has no more error, but far more beside it."""
        is_like = self.usual_length / _OTHER_LENGTH < length < self.usual_length * _OTHER_LENGTH
        usual = self.usual_length if is_like and not follows_jump else length
        self.usual_length = math.hypot(usual, usual, usual, length) / 2
        return min(max((length / self.usual_length) ** 2, _LEAST_SAY), _MOST_SAY)


def _update(
    tensors: dict[str, Known], key: str, new: Measurement, follows_jump: bool, say: float
) -> None:
    mean, count, latest = tensors.pop(key, Known(Sensitivity(0, 0, 0), 0, new.backward_pass))
    if (found := (new.sensitivities or {}).get(key)) is not None:
        if follows_jump:
            count = min(count, int(mean.total / _JUMP < found[0] < mean.total * _JUMP))
        count += 1
        weight = max(1 / count, 1 / 5 if new.backward_pass - latest <= _RECENT_PASSES else 1 / 2)
        weight *= say / (1 + weight * (say - 1))
        mean = Sensitivity(*(a + weight * (b - a) for a, b in zip(mean, found, strict=True)))
    tensors[key] = Known(mean, count, new.backward_pass)  # last, so forgotten last
