"""Casts, copies and concatenations. They keep nothing, but their results can be derived."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actnn.ops.call import Call
from actnn.ops.registry import MOSTLY_VIEWS, rule, spellings
from actnn.store.geometry import geometry_of
from actnn.store.saver import is_packable
from actnn.store.sources import COPY
from actnn.store.weights import is_weight
from actnn.torch_internals import is_ordinary

_MOST_PARTS = 64
_CASTS = Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16
_RESHAPES = "reshape", "reshape_as", "flatten"
MOSTLY_VIEWS.update(_CASTS, spellings("contiguous", *_RESHAPES))


def _note_copy(call: Call, out: Tensor, x: Tensor) -> None:
    """`out` has the shape of `x`. A copy of a broadcast is served by packing what was broadcast."""
    is_copy = out.device == x.device and out.untyped_storage() is not x.untyped_storage()
    if is_copy and is_packable(out) and is_packable(x):
        repeats = geometry_of(x).without_repeats.numel < x.numel()
        call.recipes.derive_later(call.recipes.result(out, x), COPY, x, pack_operand=repeats)


@rule(*_CASTS, "clone", "contiguous")
def copy(call: Call, input: Tensor, *args: Any, **options: Any) -> Any:
    out = call.run()
    if isinstance(out, Tensor) and out is not input and is_ordinary(out):
        _note_copy(call, out.detach(), input.detach())
    return out


@rule(*_RESHAPES)
def reshape(call: Call, input: Tensor, *args: Any, **options: Any) -> Tensor:
    out: Tensor = call.run()
    if out.untyped_storage() is not input.untyped_storage():
        _note_copy(call, out.detach().view(input.shape), input.detach())
    return out


@rule("repeat_interleave")
def repeat_interleave(call: Call, input: Tensor, repeats: int, dim: int) -> Tensor | None:
    if not (isinstance(repeats, int) and isinstance(dim, int) and repeats > 0):
        return None
    out: Tensor = call.run()
    dim %= input.dim()
    repeated = out.detach().unflatten(dim, (-1, repeats))
    _note_copy(call, repeated, input.detach().unsqueeze(dim + 1).expand(repeated.shape))
    return out


@rule(torch.cat, torch.concat, torch.concatenate)
def concatenate(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    out: Tensor = call.run()
    if is_packable(out):
        value = call.recipes.result(out, *tensors)
        if len(tensors) <= _MOST_PARTS and all(
            x.requires_grad and x.dtype == out.dtype and not is_weight(x) and is_packable(x)
            for x in tensors
        ):
            call.recipes.note_parts(value, tensors, dim % out.dim())
    return out
