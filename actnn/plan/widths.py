"""Turns a goal and the estimates into a width for each tensor."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from actnn.codec.format import WIDTHS
from actnn.codec.format_terms import EXACT
from actnn.plan.allocation import Table, allocate
from actnn.plan.entry import Size
from actnn.plan.estimates import Estimates, Sensitivity
from actnn.rules.table import Kind

Widths = dict[str, int]
Sizes = Mapping[str, Size]

DEFAULT_NOISE = 0.1
FIRST_BITS = 4  # before anything is known
# With fewer, noise in a nonlinear backward turns into bias, which trials do not show and no number
# of steps averages out.
_LEAST_BITS = {Kind.PLAIN: 2, Kind.UNEVEN: 2, Kind.PRODUCT: 3, Kind.CURVED: 3}
_LEAST_BITS |= {Kind.EXPONENTIAL: 4, Kind.RECTIFIED: 4}
# Multiples of `max_noise` for the parameters one by one: their mean, and one tensor's harm to one.
_MEAN_ALLOWANCE, _WORST_ALLOWANCE = 2.0, 3.0
# Attention turns about half of a parameter's squared error into bias, which no steps average out.
_WORST_ALLOWANCE_IN_ATTENTION = 0.4
_AIM = 0.8  # of `max_noise`, so that the scatter of the estimates does not change the plan
_BYTES_WORTH_A_CHANGE, _NOISE_WORTH_A_CHANGE = 0.95, 0.85


class Goal(NamedTuple):
    bits: float | None = None
    adaptive: bool = True
    max_noise: float | None = None


def _harm(sensitivity: Sensitivity) -> float:
    return max(sensitivity.total, sensitivity.mean / _MEAN_ALLOWANCE, 1e-30)


def harm_per_element(estimates: Estimates, sizes: Sizes) -> tuple[dict[str, float], float]:
    """Of the measured tensors, and a guess for any other."""
    found = {key: (estimates.sensitivity(key), size.elements) for key, size in sizes.items()}
    known = {key: _harm(each) / size for key, (each, size) in found.items() if each}
    return known, statistics.median(known.values()) if known else 1.0


def _table(function: Callable[[Size, int], float], sizes: Sizes) -> Table:
    rows = {size: [function(size, bits) for bits in WIDTHS] for size in set(sizes.values())}
    return np.array([rows[size] for size in sizes.values()], np.float64).reshape(-1, len(WIDTHS))


class _Tables:
    """The noise and the bytes of some tensors, at every width."""

    def __init__(self, estimates: Estimates, sizes: Sizes) -> None:
        known, guess = harm_per_element(estimates, sizes)
        self.keys = list(sizes)
        harms = np.array([known.get(key, guess) * size.elements for key, size in sizes.items()])
        self.noise: Table = harms[:, None] * _table(Size.variance_at, sizes)
        self.bytes = _table(Size.bytes_at, sizes)

    def solve(
        self, loss: Table, load: Table, limit: float, least: list[int] | int, most: list[int] | int
    ) -> Widths:
        low, high = (
            np.searchsorted(WIDTHS, np.broadcast_to(b, len(self.keys))) for b in (least, most)
        )
        allowed = np.arange(len(WIDTHS)).clip(low[:, None], high[:, None])
        loss, load = (np.take_along_axis(table, allowed, 1) for table in (loss, load))
        choice = allocate(loss, load, limit)
        return {
            key: WIDTHS[row[at]] for key, row, at in zip(self.keys, allowed, choice, strict=True)
        }

    def sum(self, table: Table, widths: Widths) -> float:
        columns = [WIDTHS.index(widths[key]) for key in self.keys]
        return float(table[np.arange(len(columns)), columns].sum())


def _safe(size: Size) -> tuple[int, ...]:
    return WIDTHS[_LEAST_BITS[size.kind] - 1 :]


def within_noise(estimates: Estimates, sizes: Sizes, max_noise: float, present: Widths) -> Widths:
    """The fewest bytes. The present widths stay while they are safe and not much larger."""
    if (variance := estimates.variance) is None:
        return present
    found = {key: each for key in sizes if (each := estimates.sensitivity(key))}
    tables, limit = _Tables(estimates, {key: sizes[key] for key in found}), max_noise * variance

    def least_for(size: Size, worst: float, share: float) -> int:
        is_attention = size.kind == Kind.EXPONENTIAL
        bound = (
            share * limit * (_WORST_ALLOWANCE_IN_ATTENTION if is_attention else _WORST_ALLOWANCE)
        )
        return next(bits for bits in _safe(size) if worst * size.variance_at(bits) <= bound)

    def least_bits(share: float) -> list[int]:
        return [least_for(sizes[key], each.worst, share) for key, each in found.items()]

    best = tables.solve(tables.bytes, tables.noise, _AIM * limit, least_bits(_AIM), EXACT)
    if not present.keys() >= best.keys():
        return best
    kept = {key: max(present[key], bits) for key, bits in zip(found, least_bits(1), strict=True)}
    is_safe = tables.sum(tables.noise, kept) <= limit
    is_small = tables.sum(tables.bytes, best) >= _BYTES_WORTH_A_CHANGE * tables.sum(
        tables.bytes, kept
    )
    return kept if is_safe and is_small else best


def within_bits(estimates: Estimates, sizes: Sizes, bits: float, present: Widths) -> Widths:
    """The least noise at an average width."""
    tables = _Tables(estimates, sizes)
    load, limit = _table(Size.bits_at, sizes), sum(size.elements for size in sizes.values()) * bits
    least = [1 if estimates.sensitivity(key) else int(bits) for key in sizes]
    best = tables.solve(tables.noise, load, limit, least, 8)
    return _steadier(tables, load, limit, best, present)


def _steadier(tables: _Tables, load: Table, limit: float, best: Widths, present: Widths) -> Widths:
    if not present.keys() >= best.keys() or tables.sum(load, present) > limit:
        return best
    gain = tables.sum(tables.noise, best), tables.sum(tables.noise, present)
    return (
        best if gain[0] < _NOISE_WORTH_A_CHANGE * gain[1] else {key: present[key] for key in best}
    )
