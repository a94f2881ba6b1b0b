"""What a budget must know of transformers and its relatives: checkpoints, caches and heads."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from actnn.logits import Host
from actnn.runtime import randomness
from actnn.runtime.tensors import tensors_in

# The switches of transformers and diffusers, and of timm.
CHECKPOINT_SWITCHES = "gradient_checkpointing", "grad_checkpointing"
_CACHE_NAMES = "cache", "past_key_values"  # the second until transformers 5.27
_SWITCHED_OFF = "_actnn_switched_off"
_TRL_MODULE, _TRL_HEAD = "trl.trainer.utils", "_ChunkedLogProbFunction"
_TRL_ROWS, _LEAST_TILE_WIDTH = 4096, 256
# For each logit of a tile. Without Triton, TRL's head makes about nine float32 temporaries.
_TILE_BYTES_WITH_TRITON, _TILE_BYTES = 8, 40


def take_over_checkpoints(modules: Iterable[nn.Module], is_quiet: bool) -> None:
    """Turn off the modules' own checkpointing, so that the plan covers their blocks."""
    for attributes in map(vars, modules):
        for name in (x for x in CHECKPOINT_SWITCHES if attributes.get(x) is True):
            attributes[name], attributes[_SWITCHED_OFF] = False, name
    if not is_quiet:
        warnings.warn(
            "actnn has turned this model's own activation checkpointing off, and recomputes what "
            "the budget needs. actnn.remove turns it back on.",
            stacklevel=3,
        )


def checkpoints_itself(module: nn.Module) -> bool:
    return module.training and vars(module).get(CHECKPOINT_SWITCHES[0]) is True


def restore_checkpoints(module: nn.Module) -> None:
    if name := vars(module).pop(_SWITCHED_OFF, None):
        setattr(module, name, True)


class _TrlHead:
    """Stands in for TRL's head during a step, and gives it tiles that fit the budget.

    TRL calls it after the model's body has returned, where no scope may be open.
    """

    def __init__(self, function: Any, host: Callable[[], Host | None]) -> None:
        self.function, self._host = function, host

    def apply(self, *args: Any) -> Any:
        given = dict(
            zip([*inspect.signature(self.function.forward).parameters][1:], args, strict=False)
        )
        if (host := self._host()) and given.keys() >= {"hidden", "weight", "chunk_size"}:
            hidden, classes = given["hidden"], len(given["weight"])
            each = _TILE_BYTES_WITH_TRITON if hidden.is_cuda else _TILE_BYTES
            column, widest = (
                each * min(max(len(hidden), 1), _TRL_ROWS),
                min(classes, given["chunk_size"]),
            )
            host.note_head(
                (len(hidden), classes),
                hidden.nbytes,
                column * min(widest, _LEAST_TILE_WIDTH),
                column * widest,
            )
            steps = (host.slice_bytes() or column * widest) // (column * _LEAST_TILE_WIDTH)
            given["chunk_size"] = min(widest, max(1, steps) * _LEAST_TILE_WIDTH)
        return self.function.apply(*given.values())


def expect_head(host: Callable[[], Host | None]) -> None:
    """If TRL is in use, size its heads' tiles by what `host` returns, until `release_head`."""
    if (module := sys.modules.get(_TRL_MODULE)) and hasattr(module, _TRL_HEAD):
        release_head()
        setattr(module, _TRL_HEAD, _TrlHead(getattr(module, _TRL_HEAD), host))


def release_head() -> None:
    module = sys.modules.get(_TRL_MODULE)
    if isinstance(head := getattr(module, _TRL_HEAD, None), _TrlHead):
        setattr(module, _TRL_HEAD, head.function)


@functools.cache
def _cache_position(forward: Callable[..., Any]) -> int | None:
    """Return how many positional arguments come before those that concern the cache."""
    names = [*inspect.signature(forward).parameters][1:]
    return (
        min(names.index(x) for x in ("use_cache", *_CACHE_NAMES) if x in names)
        if "use_cache" in names
        else None
    )


def makes_unasked_cache(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether this call would fill a key-value cache only because that is the default."""
    config = vars(module).get("config")
    if not (module.training and getattr(config, "use_cache", False) is True):
        return False
    position = _cache_position(type(module).forward)
    is_default = all(kwargs.get(name) is None for name in ("use_cache", *_CACHE_NAMES))
    gives_tuple = kwargs.get("return_dict") is False or not getattr(config, "return_dict", True)
    return position is not None and len(args) <= position and is_default and not gives_tuple


@functools.cache
def _lazy_cache_class() -> type:
    from transformers import DynamicCache

    fields = frozenset(vars(DynamicCache()))

    class LazyCache(DynamicCache):
        """The cache of a training pass, which is computed if someone reads it."""

        def __init__(self, compute: Callable[[], Any]) -> None:
            self._compute = compute

        def __getattr__(self, name: str) -> Any:
            if name not in fields or "_compute" not in vars(self):
                raise AttributeError(name)
            found = vars(self).pop("_compute")()
            self.__class__, self.__dict__ = type(found), vars(found)
            return getattr(self, name)

    return LazyCache


def run_with_lazy_cache(
    run: Callable[..., Any], again: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Return `run` with no cache. Reading the output's cache calls `again`, with the same draws."""
    tensors = tensors_in([args, kwargs])
    device = tensors[0].device if tensors else torch.device("cpu")
    state, versions = randomness.state_of(device), [x._version for x in tensors]
    autocast = torch.autocast(
        device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    )

    def compute() -> Any:
        if versions != [x._version for x in tensors]:
            raise RuntimeError("the inputs have changed since this pass; pass use_cache=True to it")
        present = randomness.swap_state(state, device)
        try:
            with autocast:
                return getattr(again(*args, **kwargs | {"use_cache": True}), name)
        finally:
            randomness.swap_state(present, device)

    output = run(*args, **kwargs | {"use_cache": False})
    fields = getattr(output, "__dataclass_fields__", ())
    if name := next((x for x in _CACHE_NAMES if x in fields), ""):
        # As an attribute only, so that the output's items stay as they are under checkpointing.
        object.__setattr__(output, name, _lazy_cache_class()(compute))
    return output
