"""Backward by running the operator again on what was kept.

All that its backward then reads comes from the same values, so whatever must cancel still does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn.codec.autocast import has_autocast
from actnn.ops.call import Call, Gradients
from actnn.store.geometry import Geometry, geometry_of
from actnn.store.saved import Kept, Saved

Setting = Callable[[], AbstractContextManager[Any]]
# Settings such as attention's back end are process-wide, and autograd runs a thread a device.
_settings_lock = threading.Lock()


class Blank(NamedTuple):
    """Stands in for a tensor whose values backward does not read."""

    geometry: Geometry
    dtype: torch.dtype
    is_contiguous: bool

    @classmethod
    def like(cls, x: Tensor) -> Blank:
        return cls(geometry_of(x).compacted, x.dtype, x.is_contiguous())

    def zeros(self, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        shape, strides, _ = self.geometry
        zero = torch.zeros((), dtype=dtype or self.dtype, device=device)
        if self.is_contiguous:
            return zero.expand(shape)
        return zero.new_empty_strided(shape, strides).zero_()  # kernels follow its memory format


def current_autocast(device: torch.device) -> Setting:
    kind = device.type
    if has_autocast(device):
        return partial(torch.autocast, kind, torch.get_autocast_dtype(kind), cache_enabled=False)
    return nullcontext


def gradients_of(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], needs: Sequence[bool], grad: Tensor
) -> Gradients:
    builds_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that an input which also lies in another's history is not counted twice.
        aliases = [
            x.view_as(x) if builds_graph and x.requires_grad else x.detach().requires_grad_(need)
            for x, need in zip(inputs, needs, strict=True)
        ]
        output = function(*aliases)
    wanted = [x for x, need in zip(aliases, needs, strict=True) if need]
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=builds_graph))
    return [next(found) if need else None for need in needs]


def _backward(
    function: Callable[..., Tensor],
    kept: Sequence[Kept | Blank],
    settings: Sequence[Setting],
    grad: Tensor,
    saved: Saved,
) -> Gradients:
    def forward(*inputs: Tensor) -> Tensor:
        with _settings_lock, ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting())
            return function(*inputs)

    inputs = [x.zeros(grad.device) if isinstance(x, Blank) else saved.load(x) for x in kept]
    return gradients_of(forward, inputs, saved.needs, grad)


def finish_by_rerun(
    call: Call,
    function: Callable[..., Tensor],
    *pairs: tuple[Tensor, Kept | Blank],
    settings: Sequence[Setting] = (),
) -> Tensor:
    """`function` takes the tensors of `pairs`, and must have no tensor bound into it."""
    inputs, kept = zip(*pairs, strict=True)
    settings = [current_autocast(call.output.device), *settings]
    return call.finish(call.output, partial(_backward, function, kept, settings), *inputs)


def _call_with(function: Callable[..., Tensor], args: Any, kwargs: Any, x: Tensor) -> Tensor:
    return function(x, *args, **kwargs)


def bind_options(
    function: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Callable[..., Tensor]:
    """`function` of its first argument alone."""
    kwargs = {name: _copied(each) for name, each in kwargs.items()}
    return partial(_call_with, function, tuple(map(_copied, args)), kwargs)


def _copied(option: object) -> object:
    return list(option) if isinstance(option, list) else option  # the caller may reuse a list
