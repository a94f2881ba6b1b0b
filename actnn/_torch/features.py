"""Looks up private symbols one by one, and remembers which features lack one."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

# Each completes the sentence "this torch lacks ..., so".
COMPRESSION = "nothing is compressed"
MEASURING = "noise is not measured, and widths stay as they are"
COMPILE = "compiled code stays exact"
CAPTURE = "blocks are not traced, and take the slower eager path"
EARLY_RELEASE = "packed tensors are freed with their graph, not during backward"
SPEED = "steps take longer"
LAZY_LOGITS = "logits are computed whole"
PEAK_BUDGET = "peak_budget is ignored"
WORKSPACES = "the measured peak leaves out what a CPU's convolutions take for themselves"

_missing: dict[str, str] = {}
_warned: set[str] = set()


def private(path: str, feature: str, fallback: Any = None) -> Any:
    """`torch.<path>`. If there is none, `feature` is off and `fallback` stands in."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        switch_off(feature, f"torch.{path}")
        return fallback


def switch_off(feature: str, lacking: str) -> None:
    _missing.setdefault(feature, lacking)


def is_on(feature: str) -> bool:
    return feature not in _missing


def warn_of_missing() -> None:
    for feature in sorted(_missing.keys() - _warned):
        _warned.add(feature)
        warnings.warn(
            f"actnn: torch {torch.__version__} lacks {_missing[feature]}, so {feature}.",
            stacklevel=3,
        )
