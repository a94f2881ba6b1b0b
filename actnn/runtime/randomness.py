"""The states of random streams, so that backward can repeat a draw."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
HOST_STREAMS = random, np.random  # the modules, which keep their default streams


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]  # type: ignore[no-any-return]


def state_of(device: torch.device) -> Tensor:
    return _generator(device).get_state()


def swap_state(state: Tensor, device: torch.device) -> Tensor:
    """Set the stream's state, and return the one that it had."""
    generator = _generator(device)
    present = generator.get_state()
    generator.set_state(state)
    return present


def accessors_of(source: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """Return the functions that get and set the state of one of `GENERATORS` or `HOST_STREAMS`."""
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if hasattr(source, "getstate"):
        return source.getstate, source.setstate
    return source.get_state, source.set_state
