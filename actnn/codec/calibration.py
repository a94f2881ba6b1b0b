"""Chooses one grid for a whole tensor: a scale and a zero point, or a power of two."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actnn.codec.arguments import check_choice, check_flag, check_tensor, width_in
from actnn.codec.general import Values
from actnn.codec.layout import densified, flat

Clip = Literal["minmax", "percentile", "mse", "mse_approx"]
Numbers = NDArray[np.float64]

_BINS = 2048
_MASS = 0.99
_CANDIDATES, _ROUNDS = 24, 4  # of the search, for each end of the range
_TINY = float(np.finfo(np.float32).tiny)
_LARGEST_EXPONENT = 126  # so that the step is a normal float32


def finite_range(values: Values, needed_by: str) -> tuple[float, float]:
    """Return the least and the greatest value, or 0 if that lies outside them."""
    if not len(values.flat):
        return 0.0, 0.0
    low, high = map(float, values.extremes(len(values.flat)))
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError(f"{needed_by} needs finite values, but the input holds an infinity or NaN")
    return min(low, 0.0), max(high, 0.0)


def shared_exponent(low: float, high: float, bits: int) -> int:
    """Return the largest e for which both ends, times 2^e, round to signed codes."""
    if low == high:
        return 0
    half = 2 ** (bits - 1)
    exponent = bits - math.frexp(max(-low, high))[1]
    while math.ldexp(high, exponent) > half - 0.5 or math.ldexp(low, exponent) < -half - 0.5:
        exponent -= 1
    return max(-_LARGEST_EXPONENT - 1, min(exponent, _LARGEST_EXPONENT))


def _grid_of(low: Numbers, high: Numbers, top: int, symmetric: bool) -> tuple[Numbers, Numbers]:
    """Return the scale and the zero point, as PyTorch's observers choose them."""
    if symmetric:
        scale = np.maximum(-low, high) * 2 / top
        return scale, np.full_like(scale, (top + 1) // 2)
    scale = np.maximum(high - low, 1e-300) / top
    return scale, np.clip(np.round(-low / scale), 0, top)


class _Histogram:
    """Values are taken to be spread evenly within a bin."""

    def __init__(self, values: Values, low: float, high: float) -> None:
        reach, counts = max(-low, high, _TINY), np.zeros(_BINS)
        # In stretches even without a function: float32 counts exactly only up to 2^24.
        for _, x in Values(values.flat, values.function or torch.detach).stretches(1):
            scaled = (x.float() / reach).clamp_(low / reach, high / reach)
            counts += torch.histc(scaled, _BINS, low / reach, high / reach).tolist()
        self.mass, self.edges = counts / counts.sum(), np.linspace(low, high, _BINS + 1)
        self.below = np.append(0.0, self.mass.cumsum())

    def narrowest(self, symmetric: bool) -> tuple[float, float]:
        """Return the narrowest range that holds 0 and `_MASS` of the values."""
        edges, below = self.edges, self.below
        if symmetric:
            reach = np.sort(np.abs(edges))
            inside = np.interp(reach, edges, below) - np.interp(-reach, edges, below)
            best = reach[np.argmax(inside >= _MASS)]
            return -best, best
        ends = np.searchsorted(below, below + _MASS)
        lows, highs = edges[ends <= _BINS].clip(max=0), edges[ends[ends <= _BINS]].clip(min=0)
        best = np.argmin(highs - lows)
        return lows[best], highs[best]

    def error(self, top: int, symmetric: bool, low: Numbers, high: Numbers) -> Numbers:
        """Return the mean squared error of rounding to each range's grid."""
        scale, zero = _grid_of(low, high, top, symmetric)
        used = np.flatnonzero(self.mass)

        def integral(x: Numbers) -> Numbers:
            level = x / scale[:, None] + zero[:, None]
            code = level.round().clip(0, top)
            result: Numbers = code / 12 + (level - code) * (level - code) ** 2 / 3
            return result

        by_bin = integral(self.edges[used + 1]) - integral(self.edges[used])
        errors: Numbers = by_bin @ self.mass[used] * scale**3 / (self.edges[1] - self.edges[0])
        return errors

    def rough_error(self, top: int, symmetric: bool, low: Numbers, high: Numbers) -> Numbers:
        """Estimate `error` from running sums, with step^2 / 12 for all that is inside."""
        scale, zero = _grid_of(low, high, top, symmetric)
        centres = (self.edges[1:] + self.edges[:-1]) / 2
        sums = np.c_[np.zeros(3), np.cumsum([self.mass * centres**n for n in range(3)], 1)]
        low, high = -zero * scale, (top - zero) * scale
        under = sums[:, np.searchsorted(centres, low)]
        over = sums[:, -1:] - sums[:, np.searchsorted(centres, high)]
        clipped = sum(
            m[2] - 2 * end * m[1] + end**2 * m[0] for m, end in ((under, low), (over, high))
        )
        errors: Numbers = clipped + (1 - under[0] - over[0]) * scale**2 / 12
        return errors


def _search(
    error: Callable[[Numbers, Numbers], Numbers], low: float, high: float, symmetric: bool
) -> tuple[float, float]:
    """Search for the share of each end to keep, on ever finer grids."""
    best, reach = np.ones(2), 1.0
    for _ in range(_ROUNDS):
        offsets = np.linspace(-reach, reach, _CANDIDATES + 1)
        lows, highs = (np.unique((share + offsets).clip(1 / _BINS, 1)) for share in best)
        shares = np.stack([lows, lows] if symmetric else np.meshgrid(lows, highs)).reshape(2, -1)
        shares = np.c_[best, shares]  # first, so that it wins a tie
        best = shares[:, np.argmin(error(low * shares[0], high * shares[1]))]
        reach *= 4 / _CANDIDATES
    return low * best[0], high * best[1]


def qparams_of(
    low: float, high: float, values: Values | None, bits: int, clip: Clip, keep_zero: bool
) -> tuple[float, int]:
    if low == high:
        return 1.0, 0
    top, symmetric = 2**bits - 1, keep_zero and low < 0 < high
    if clip != "minmax":
        if values is None:
            raise ValueError(f'clip={clip!r} needs the tensor; (min, max) serves only "minmax"')
        histogram = _Histogram(values, low, high)
        if clip == "percentile":
            low, high = histogram.narrowest(symmetric)
        else:
            error = histogram.error if clip == "mse" else histogram.rough_error
            low, high = _search(partial(error, top, symmetric), low, high, symmetric)
    scale, zero = _grid_of(np.array([low]), np.array([high]), top, symmetric)
    return float(np.float32(np.clip(scale[0], _TINY, np.finfo(np.float32).max))), int(zero[0])


def choose_qparams(
    x: Tensor | Sequence[float], bits: int = 8, *, clip: Clip = "minmax", keep_zero: bool = False
) -> tuple[float, int]:
    """Return a scale and an integer zero point, for `quantize(x, bits, qparams=...)`.

    Args:
        x: a tensor, or for "minmax" just its `(min, max)`. The range always includes 0.
        clip: "minmax"; "percentile", which keeps 99% of the values; "mse", the least squared
            error; or "mse_approx", its fast approximation.
        keep_zero: for data of both signs, make the range symmetric.
    """
    bits = width_in(bits, 16)
    check_choice("clip", clip, get_args(Clip))
    check_flag("keep_zero", keep_zero)
    if isinstance(x, Tensor):
        x = x if x.is_complex() or (x.element_size() == 2 and x.is_floating_point()) else x.float()
        check_tensor(x)
        values = Values(flat(densified(x.detach())))
        return qparams_of(*finite_range(values, "choose_qparams"), values, bits, clip, keep_zero)
    try:
        low, high = (float(end) for end in (() if isinstance(x, str) else x))
    except (TypeError, ValueError):
        raise TypeError(f"x must be a tensor or a pair (min, max), not {x!r}") from None
    if low > high:
        raise ValueError(f"the min, {low}, is above the max, {high}")
    ends = Values(torch.tensor([low, high], dtype=torch.float32, device="cpu"))
    return qparams_of(*finite_range(ends, "choose_qparams"), None, bits, clip, keep_zero)
