"""Running estimates of each tensor's sensitivity, and of the gradient's own variance."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from actnn.saved.entry import Entry

# In full-batch training there is no variance, and this share of the squared gradient stands in.
LEAST_VARIANCE = 0.01
# The spread includes our own noise. Taking off too large an estimate of that would leave nothing.
_LEAST_SHARE_OF_SPREAD = 0.3
_MOST_PASSES_APART = 4
_RECENT_PASSES = 16
_MOST_TENSORS = 20_000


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


@dataclass
class Estimates:
    """All relative to the squared length of the gradient, so that a loss scale cancels."""

    tensors: dict[str, Known] = field(default_factory=dict)
    spread: float = 0.0  # half the squared distance between the gradients of two steps
    noise_in_spread: float = 0.0
    pairs: int = 0
    previous: Measurement | None = None

    def sensitivity(self, key: str) -> Sensitivity | None:
        known = self.tensors.get(key)
        return known.sensitivity if known and known.measurements else None

    @property
    def variance(self) -> float | None:
        """Of the exact gradient, from batch to batch."""
        if not self.pairs:
            return None
        own = max(self.spread - self.noise_in_spread, _LEAST_SHARE_OF_SPREAD * self.spread)
        return max(own, LEAST_VARIANCE)

    def error_of(self, entries: Iterable[Entry]) -> float:
        return self._error({entry.key: entry.variance for entry in entries})

    def absorb(self, new: Measurement) -> None:
        if new.sensitivities is not None:
            for key in new.variances:
                self._update(key, new.sensitivities.get(key), new.backward_pass)
            for key in list(self.tensors)[:-_MOST_TENSORS]:
                del self.tensors[key]
        old, self.previous = self.previous, new._replace(variances={}, sensitivities=None)
        if (
            old
            and old.step != new.step
            and new.backward_pass - old.backward_pass <= _MOST_PASSES_APART
        ):
            a, b = np.array(old.sketch), np.array(new.sketch)
            cosine = float(a @ b) / math.sqrt(float(a @ a) * float(b @ b))
            self.pairs += 1
            weight = (
                1 / self.pairs if self.pairs <= _RECENT_PASSES else 1 / 6
            )  # later ones are rare
            # No gradient varies by more than its own size: beyond that, the weights oscillate.
            self.spread += weight * (min(1 - cosine, 1.0) - self.spread)
            self.noise_in_spread += weight * (self._error(new.variances) - self.noise_in_spread)

    def _error(self, variances: dict[str, float]) -> float:
        found = ((self.sensitivity(key), variance) for key, variance in variances.items())
        return sum(each.total * variance for each, variance in found if each)

    def _update(self, key: str, found: tuple[float, ...] | None, backward_pass: int) -> None:
        mean, count, latest = self.tensors.pop(key, Known(Sensitivity(0, 0, 0), 0, backward_pass))
        if found is not None:
            count += 1
            weight = max(1 / count, 1 / 5 if backward_pass - latest <= _RECENT_PASSES else 1 / 2)
            mean = Sensitivity(*(a + weight * (b - a) for a, b in zip(mean, found, strict=True)))
        self.tensors[key] = Known(mean, count, backward_pass)  # last, so forgotten last
