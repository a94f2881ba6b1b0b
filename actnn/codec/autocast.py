"""What is kept for backward is computed in its own type, whatever autocast says."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_is_available = functools.cache(torch.amp.is_autocast_available)


def autocast_off(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if has_autocast(device) else nullcontext()


def has_autocast(device: torch.device) -> bool:
    kind = device.type
    return _is_available(kind) and torch.is_autocast_enabled(kind)
