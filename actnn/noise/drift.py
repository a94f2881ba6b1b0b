"""Tells, from the samples of every step, when the data has jumped."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from actnn.noise.sampling import StepSample
from actnn.plan.estimates import LEAST_VARIANCE

_FIRST_VALUES, _MEMORY = 4, 16
_DEVIATIONS = 3
# The least changes that count, in powers of 2.
_CREEP, _CREEP_OF_SPREAD = 0.35, 0.6
_ELEMENTS, _GRADIENT_SIZE, _SPREAD, _LOSS_SCALE = 0.9, 2.0, 1.0, 8.0


@dataclass
class Series:
    """The usual value of a number, and how far it usually strays."""

    count: int = 0
    mean: float = 0.0
    deviation: float = 0.0
    latest: float = 0.0  # how far it was off, in limits
    anchor: float = 0.0  # the mean when the noise was last measured

    def jumps_to(self, value: float, least: float) -> bool:
        """True if it is far off twice in a row, or very far off. That is then its usual value."""
        limit = max(least, _DEVIATIONS * self.deviation)
        off = (value - self.mean) / limit if self.count >= _FIRST_VALUES else 0.0
        has_jumped = abs(off) > 2 or (min(abs(off), abs(self.latest)) > 1 and off * self.latest > 0)
        self.count, self.latest = self.count + 1, 0.0 if has_jumped else off
        weight = 1 / min(self.count, _MEMORY)
        if self.count > 1:
            self.deviation += weight * (abs(value - self.mean) - self.deviation)
        self.mean += (1 if has_jumped else weight) * (value - self.mean)
        if self.count <= _MEMORY or has_jumped:
            self.anchor = self.mean
        return has_jumped


@dataclass
class Drift:
    elements: Series = field(default_factory=Series)
    gradient_size: Series = field(default_factory=Series)
    spread: Series = field(default_factory=Series)
    scale: float = 0.0
    gradients: list[float] = field(default_factory=list)  # of the previous pass

    def sizes_jump(self, sample: StepSample) -> bool:
        """Of the batch or of its gradient. Then the sensitivities may have changed."""
        size = math.hypot(*sample.gradients)
        has_jumped = self.elements.jumps_to(sample.elements, _ELEMENTS)
        return (
            size > 0 and self.gradient_size.jumps_to(math.log2(size), _GRADIENT_SIZE)
        ) or has_jumped

    def sizes_have_crept(self) -> bool:
        """Since `anchor`. As a model fits its data, the gradient shrinks and the noise does not."""
        both = self.elements, self.gradient_size
        return any(abs(x.mean - x.anchor) > max(_CREEP, x.deviation) for x in both)

    def anchor(self) -> None:
        for series in (self.elements, self.gradient_size):
            series.anchor = series.mean

    def spread_jumps(self, sample: StepSample) -> bool:
        """How much consecutive gradients differ."""
        a, b, self.gradients = (
            np.array(self.gradients),
            np.array(sample.gradients),
            sample.gradients,
        )
        if len(a) != len(b) or not 0 < (lengths := math.sqrt((a @ a) * (b @ b))) < math.inf:
            return False
        spread = min(1.0, max(0.0, 1 - float(a @ b) / lengths))
        return self.spread.jumps_to(math.log2(spread + LEAST_VARIANCE), _SPREAD)

    def spread_has_sunk(self) -> bool:
        """Since the last time. A rise does no harm, and the regular sketches will find it."""
        fall = self.spread.anchor - self.spread.mean
        if abs(fall) > _CREEP_OF_SPREAD:
            self.spread.anchor = self.spread.mean
        return fall > _CREEP_OF_SPREAD

    def scale_jumps(self, sample: StepSample) -> bool:
        """As when a loss scale stops overflowing."""
        earlier, self.scale = self.scale, sample.scale
        return abs(sample.scale - earlier) > _LOSS_SCALE
