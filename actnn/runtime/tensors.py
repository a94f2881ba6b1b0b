"""Finds the tensors among a call's arguments or results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

_PLAIN = {int, float, bool, str, type(None), torch.Size}  # asking a Mapping about them is slow


def tensors_in(things: Iterable[object]) -> list[Tensor]:
    found = []
    for thing in things:
        if type(thing) in _PLAIN:
            continue
        if isinstance(thing, Tensor):
            found.append(thing)
        elif isinstance(thing, (tuple, list)):
            found += tensors_in(thing)
        elif isinstance(thing, Mapping):
            found += tensors_in(thing.values())
    return found
