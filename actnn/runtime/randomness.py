"""The state of a device's default random stream, so that backward can repeat a draw."""

from __future__ import annotations

import torch
from torch import Tensor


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
