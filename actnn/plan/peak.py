"""Chooses a way for each stretch of a step, so that the step is quickest and its peak fits."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_STATES = 1024  # beyond that, plans that hold nearly the same count as one


class Way(enum.Enum):
    KEEP = "keep"  # what PyTorch keeps
    PACK = "pack"  # by the rules
    RECOMPUTE = "recompute"  # from exact inputs
    RECOMPUTE_PACKED = "recompute from packed inputs"


class Thrift(enum.IntEnum):
    """What a replay gives up time for. Each includes those before it."""

    NONE = 0
    LEAN = 1  # it makes cheap values again for each reader, and holds none
    SLICED = 2  # row-wise modules run their backward in slices


class Option(NamedTuple):
    way: Way
    held: int  # from the stretch's forward to its backward
    peak: int  # while either runs, above what earlier stretches hold
    seconds: float  # beyond plain PyTorch's
    holds_output: int = 0  # which counts once if the next stretch holds it as its input
    thrift: Thrift = Thrift.NONE
    offloads: bool = False  # what it packs
    margin: int = 0  # the part of the peak that is there for safety

    @property
    def holds_input(self) -> bool:
        return self.way in (Way.KEEP, Way.RECOMPUTE)


Choices = Sequence[Sequence[Option]]  # the options of each stretch, in the order of the forward


def nearest(options: Sequence[Option], ran: Option) -> Option:
    """To the way in which a stretch has run."""

    def distance(option: Option) -> tuple[int, ...]:
        way = (ran.way, Way.RECOMPUTE, Way.PACK, option.way).index(option.way)
        return way, abs(option.thrift - ran.thrift), option.offloads != ran.offloads

    return min(options, key=distance)


def peaks_of(plan: Sequence[Option]) -> list[int]:
    """While each stretch runs."""
    peaks, held, output = [], 0, 0
    for option in plan:
        held += 0 if option.holds_input else output
        peaks.append(held + option.peak)
        held, output = held + option.held, option.holds_output
    return peaks


def likely_peaks_of(plan: Sequence[Option]) -> list[int]:
    return [most - option.margin for most, option in zip(peaks_of(plan), plan, strict=True)]


class _States(NamedTuple):
    """Plans for the stretches so far, as columns."""

    held: NDArray[np.int64]
    output: NDArray[np.int64]
    seconds: NDArray[np.float64]
    before: NDArray[np.int64]  # the plan that each extends
    option: NDArray[np.int64]


def _undominated(states: _States) -> _States:
    """No other plan holds less and is as quick."""
    chosen = []
    for output in np.unique(states.output):
        rows = np.flatnonzero(states.output == output)
        rows = rows[np.lexsort((states.seconds[rows], states.held[rows]))]
        seconds = states.seconds[rows]
        rows = rows[np.r_[True, seconds[1:] < np.minimum.accumulate(seconds)[:-1] * (1 - 1e-9)]]
        if len(rows) > _MOST_STATES:
            rows = rows[np.linspace(0, len(rows) - 1, _MOST_STATES).astype(int)]
        chosen.append(rows)
    return _States(*(column[np.concatenate(chosen)] for column in states))


def quickest(choices: Choices, budget: float) -> list[Option] | None:
    """None if no plan fits."""
    zero = np.zeros(1, np.int64)
    history = [_States(zero, zero, np.zeros(1), zero, zero)]
    for options in choices:
        last, parts = history[-1], []
        for nth, option in enumerate(options):
            held = last.held if option.holds_input else last.held + last.output
            rows = np.flatnonzero(held + option.peak <= budget)
            output, number = (np.full(len(rows), x) for x in (option.holds_output, nth))
            seconds = last.seconds[rows] + option.seconds
            parts.append((held[rows] + option.held, output, seconds, rows, number))
        states = _States(*map(np.concatenate, zip(*parts, strict=True)))
        if not len(states.held):
            return None
        history.append(_undominated(states))
    plan, row = [], int(history[-1].seconds.argmin())
    for options, states in zip(choices[::-1], history[:0:-1], strict=True):
        plan.append(options[states.option[row]])
        row = int(states.before[row])
    return plan[::-1]


def least_peak(choices: Choices) -> int:
    """From the end: what the rest needs depends only on the output that comes before it."""
    needs = dict.fromkeys((False, True), 0)  # by whether the next stretch holds its input
    for options in reversed(choices):
        found: dict[bool, int] = {}
        for option in options:
            rest = min(
                need + (0 if holds else option.holds_output) for holds, need in needs.items()
            )
            need = max(option.peak, option.held + rest)
            found[option.holds_input] = min(need, found.get(option.holds_input, need))
        needs = found
    return min(needs.values())
