"""Picks one option for each item, for the least total loss under a limit on the total load."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]  # a row for each item, a column for each option
Choice = NDArray[np.intp]

# This many items are searched exhaustively: those on which the price is least decided.
_CORE = 8
_HALVINGS = 48


def allocate(loss: Table, load: Table, limit: float) -> Choice:
    """The column for each row. If nothing meets the limit, the choice with the least load."""
    items = np.arange(len(loss))
    lightest: Choice = np.lexsort((loss, load))[:, 0]
    if not len(items) or load[items, lightest].sum() >= limit:
        return lightest
    # Equal items must not all tip over at one price.
    tilted = loss / (loss.max() or 1) * (1 + 1e-4 * items / len(items))[:, None]
    scaled = load / (load.max() or 1)
    low, high, choice = -200.0, 200.0, lightest
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        trial = (tilted + 2**middle * scaled).argmin(1)
        if load[items, trial].sum() <= limit:
            high, choice = middle, trial
        else:
            low = middle
    regret = tilted + 2**high * scaled
    regret -= regret[items, choice][:, None]
    regret[load == load[items, choice][:, None]] = np.inf
    core = np.argsort(regret.min(1), kind="stable")[:_CORE]
    room = limit - load[items, choice].sum() + load[core, choice[core]].sum()
    choice[core] = _search(loss[core], load[core], room, choice[core])
    return choice


def _search(loss: Table, load: Table, limit: float, fallback: Choice) -> Choice:
    """Item by item, keeps only the partial choices that no other beats on both counts."""
    losses, loads, choices = np.zeros(1), np.zeros(1), np.zeros((1, 0), np.intp)
    for item_loss, item_load in zip(loss, load, strict=True):
        losses, loads = (losses[:, None] + item_loss).ravel(), (loads[:, None] + item_load).ravel()
        order = np.lexsort((losses, loads))
        order = order[loads[order] <= limit]
        if not len(order):  # by round-off
            return fallback
        best_before = np.minimum.accumulate(np.append(np.inf, losses[order]))[:-1]
        order = order[losses[order] < best_before]
        earlier, option = np.divmod(order, len(item_loss))
        losses, loads, choices = losses[order], loads[order], np.c_[choices[earlier], option]
    best: Choice = choices[-1]
    return best
