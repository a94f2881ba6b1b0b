"""What is kept for backward is computed in its own type, whatever autocast says."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


@functools.cache
def _kind_of(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


def autocast_off(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if has_autocast(device) else nullcontext()


def has_autocast(device: torch.device) -> bool:
    return (kind := _kind_of(device)) is not None and torch.is_autocast_enabled(kind)
