"""Chooses one option for each block, so that a step's peak fits and its time is least.

Backward visits the blocks in reverse. So whatever runs at block i, in either direction, lies on
top of what the blocks before i hold, and each limit is one on a prefix of the sum of held bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MOST_STATES = 512


class Option(NamedTuple):
    held: int
    peak: int  # the most that is live while the block runs, beyond what earlier blocks hold
    seconds: float


Stages = Sequence[Sequence[Option]]


def peaks_of(stages: Stages, plan: Sequence[int]) -> list[int]:
    held, peaks = 0, []
    for options, chosen in zip(stages, plan, strict=True):
        peaks.append(held + options[chosen].peak)
        held += options[chosen].held
    return peaks


def least_plan(stages: Stages) -> list[int]:
    """Return the plan with the lowest peak, by working back from the last block."""
    plan, later = [], 0
    for options in reversed(stages):
        peaks = [(max(x.peak, x.held + later), x.seconds) for x in options]
        plan.append(peaks.index(min(peaks)))
        later = min(peaks)[0]
    return plan[::-1]


def least_peak(stages: Stages) -> int:
    return max(peaks_of(stages, least_plan(stages)), default=0)


def quickest_plan(stages: Stages, limit: float) -> list[int] | None:
    """Return the index of each block's option, or None if no plan fits."""
    held, seconds, history = np.zeros(1), np.zeros(1), []
    for options in stages:
        table = np.array(options, np.float64)
        states, choices = np.nonzero(held[:, None] + table[:, 1] <= limit)
        if not len(states):
            return None
        held, seconds = held[states] + table[choices, 0], seconds[states] + table[choices, 2]
        # Keep the states that no other beats in both bytes and time.
        order = np.lexsort((seconds, held))
        best = np.minimum.accumulate(seconds[order])
        order = order[np.append(True, best[1:] < best[:-1])]
        if len(order) > _MOST_STATES:
            order = order[np.linspace(0, len(order) - 1, _MOST_STATES).astype(int)]
        held, seconds = held[order], seconds[order]
        history.append((states[order], choices[order]))
    plan, state = [], int(np.argmin(seconds))
    for states, choices in reversed(history):
        plan.append(int(choices[state]))
        state = states[state]
    return plan[::-1]
