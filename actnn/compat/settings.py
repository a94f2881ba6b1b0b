"""The old global `config`, and what it means in today's options."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from actnn.runtime.weights import is_held_anyway

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm

_FIELDS: dict[str, Any] = {
    "activation_compression_bits": [2],
    "compress_activation": True,
    "stochastic": True,
    "group_size": 256,
    "perlayer": True,
    "swap": False,
    "use_gradient": False,
    "_keeps_batch_norm": False,
}
_FIXED_4_BITS = {"activation_compression_bits": [4], "perlayer": False}
_LEVELS: dict[str, dict[str, Any]] = {
    "L0": {"compress_activation": False},
    "L1": {**_FIXED_4_BITS, "_keeps_batch_norm": True},
    "L2": _FIXED_4_BITS,
    "L3": {},
    "L3.1": {},
    "L4": {"swap": True},
    "L5": {"swap": True},
    "swap": {"compress_activation": False, "swap": True},
}
_SET_BY_A_LEVEL = {name for level in _LEVELS.values() for name in level}
_warned: set[str] = set()


def _warn_of(name: str) -> None:
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"actnn.config.{name} has no effect in this actnn", stacklevel=3)


class Config:
    activation_compression_bits: Sequence[float]
    compress_activation: bool
    stochastic: bool
    group_size: int
    perlayer: bool
    swap: bool
    use_gradient: bool
    _keeps_batch_norm: bool

    def __init__(self) -> None:
        vars(self).update({name: copy(value) for name, value in _FIELDS.items()})

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _FIELDS:
            _warn_of(name)
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        """Old scripts also read switches that they never set."""
        if name.startswith("_"):
            raise AttributeError(name)
        _warn_of(name)
        return None


config = Config()


class QScheme:
    """Old scripts tell it the size of the data set and each batch's indices. Nothing reads them."""

    num_samples: int = 1
    batch: Any = None


def set_optimization_level(level: str) -> None:
    if not isinstance(level, str) or level not in _LEVELS:
        raise ValueError(f"the optimization level must be one of {list(_LEVELS)}, not {level!r}")
    for name in _SET_BY_A_LEVEL:
        setattr(config, name, copy(_LEVELS[level].get(name, _FIELDS[name])))


def current_options() -> dict[str, Any] | None:
    """For `compress`; None if compression is off."""
    if not config.compress_activation:
        return None
    widths = config.activation_compression_bits
    if not (isinstance(widths, (list, tuple)) and widths):
        raise TypeError(
            f"config.activation_compression_bits must be a list such as [2], not {widths!r}"
        )
    return {
        "bits": widths[0],
        "adaptive": bool(config.perlayer),
        "group_size": config.group_size,
        "rounding": None if config.stochastic else "nearest",
        "exclude": BATCH_NORMS if config._keeps_batch_norm else (),
    }


def _to_host(x: Tensor) -> tuple[torch.device, Tensor]:
    moves = x.layout == torch.strided and not x.is_cpu and not is_held_anyway(x)
    host = torch.empty_like(x, device="cpu", pin_memory=x.is_cuda) if moves else None
    return x.device, x.detach() if host is None else host.copy_(x.detach(), non_blocking=x.is_cuda)


def _from_host(moved: tuple[torch.device, Tensor]) -> Tensor:
    return moved[1].to(moved[0], non_blocking=True)


def swapping(inputs: Sequence[Tensor]) -> AbstractContextManager[Any]:
    """As `save_on_cpu`, but weights stay where they are, and on the CPU it does nothing."""
    if config.swap and not all(x.is_cpu for x in inputs):
        return torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host)
    return nullcontext()
