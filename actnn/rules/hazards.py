"""Tests for values at which lossy codes would give a wrong gradient, at any width.

Each reduces its tensors to a few numbers on their device, and judges those on the host. So a step
that must not wait for an accelerator can still run them, and read the verdict later.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_LEAST_OUTLIER, _OUTLIER_OVER_USUAL = 256.0, 128.0
_WIDEST_RANGE = 1024.0  # over the lower quartile; a product of two normal values stays below it
_SAMPLES = 61  # a prime, so that they fall in with no column or diagonal
# The deviation of the scores from which on 8 bits of queries and keys bias the gradient by 0.5%.
_LARGE_DEVIATION = 12.0
_MAXIMUM_OVER_DEVIATION = 2.0


@dataclass(eq=False)
class Suspicion:
    """A test that has run, as far as the device's part goes."""

    numbers: Sequence[Tensor]  # vectors
    judge: Callable[[list[float]], bool]  # given all of them in a row

    @functools.cached_property
    def is_confirmed(self) -> bool:
        """The verdict. Reading it waits for the device."""
        return self.judge([x for each in self.numbers for x in each.tolist()])


def _has_outlier(numbers: list[float]) -> bool:
    low, high, *sample = numbers
    if not (peak := max(-low, high)) > _LEAST_OUTLIER:
        return False
    # The lower quartile, since a mask may have filled in half of them.
    return (
        peak == math.inf or peak > _OUTLIER_OVER_USUAL * sorted(map(abs, sample))[len(sample) // 4]
    )


def _has_wide_range(numbers: list[float]) -> bool:
    low, high, *sample = numbers
    sizes = sorted(abs(x) for x in sample if x)  # a mask may have zeroed the others
    return bool(sizes) and max(-low, high) > _WIDEST_RANGE * sizes[len(sizes) // 4]


def _extremes_and_sample(x: Tensor) -> Tensor:
    values = (x if x.is_contiguous() else x.permute(x.dim_order())).reshape(-1)
    low, high = torch.aminmax(values)
    return torch.cat([low.view(1), high.view(1), values[:: x.numel() // _SAMPLES | 1]])


def outliers(x: Tensor) -> Suspicion:
    """One such value sets the noise of its whole row, on whose derivative it has no bearing."""
    return Suspicion([_extremes_and_sample(x)], _has_outlier)


def wide_range(x: Tensor) -> Suspicion:
    """Where `exp(a)` and `exp(-a)` cancel, as in linear attention, small values count too."""
    return Suspicion([_extremes_and_sample(x)], _has_wide_range)


def _lengths(x: Tensor) -> Tensor:
    """Return the length of each item of the batch. No sample will do: a few tokens are enough."""
    wide = torch.float32 if x.dtype is torch.float16 else None  # or it overflows
    lengths: Tensor = torch.linalg.vector_norm(x, dim=[*range(-min(3, x.dim()), 0)], dtype=wide)
    return lengths if lengths.dim() == 1 else lengths.view(-1)


def large_products(query: Tensor, key: Tensor, scale: float | None) -> Suspicion:
    """A small error in large scores moves a peaked softmax's mass, which does not average out."""
    queries, keys = _lengths(query), _lengths(key)
    count = queries.numel()
    factor = 1 if scale is None else abs(scale) * query.shape[-1] ** 0.5
    factor *= (count / query.numel() * keys.numel() / key.numel()) ** 0.5
    return Suspicion(
        [queries, keys], lambda x: factor * max(x[:count]) * max(x[count:]) > _LARGE_DEVIATION
    )


def large_scores(scores: Tensor, dim: int) -> Suspicion:
    """The same, from the scores themselves. Their maxima pass over what a mask has filled in."""
    maxima = scores.amax(dim).clamp_min_(0)
    limit = _MAXIMUM_OVER_DEVIATION * _LARGE_DEVIATION * maxima.numel() ** 0.5
    length = torch.linalg.vector_norm(maxima, dtype=torch.float32)
    return Suspicion([length.view(1)], lambda x: x[0] > limit)
