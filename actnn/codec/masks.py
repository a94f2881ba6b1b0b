"""Exact one-bit masks over dense tensors, in memory order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from actnn._torch.dispatch import dispatch_modes
from actnn.codec import operators
from actnn.codec.backends import backend_for
from actnn.codec.layout import DTYPES, flat
from actnn.codec.native import Native
from actnn.codec.programs import terms
from actnn.codec.programs.inputs import Inputs


def between(
    dense: Tensor, low: float, high: float = math.nan, relu: Tensor | None = None
) -> Tensor:
    """Return a mask that is clear where `dense <= low` or `dense >= high`. A NaN sets its bit.

    `relu`, which may be the input, receives the input's ReLU in the same pass.
    """
    if not dispatch_modes() and isinstance(native := backend_for(dense.device), Native):
        mask = dense.new_empty((dense.numel() + 7) // 8, dtype=torch.uint8)
        native.pack_mask(dense, low, high, relu, mask)
        return mask
    values = flat(dense.detach())
    return operators.pack_mask(values, low, high, None if relu is None else flat(relu.detach()))


def relu(dense: Tensor, out: Tensor) -> Tensor:
    """Write the ReLU to `out`, and return its mask."""
    return between(dense, 0.0, math.nan, out)


def from_bools(dense: Tensor) -> Tensor:
    return between(dense.to(torch.bfloat16), 0.0)


def unpacked(
    mask: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Return the mask as a tensor of ones and zeros."""
    out = mask.new_empty_strided(shape, strides, dtype=dtype if dtype in DTYPES else torch.bfloat16)
    Inputs([mask]).run((terms.store, (terms.masked, 1, 0), out.dtype), 0, out.numel(), out)
    return out.to(dtype)


def apply(
    dense: Tensor, mask: Tensor, on: float, off: float, first: int = 0, in_place: bool = False
) -> Tensor:
    """Return `dense` times `on` where bit `first + i` is set, and times `off` elsewhere."""
    out = dense if in_place else torch.empty_like(dense)
    if not dispatch_modes() and isinstance(native := backend_for(dense.device), Native):
        native.apply_mask(dense, mask, first, on, off, out)
    else:
        operators.apply_mask(flat(dense), mask, first, on, off, flat(out))
    return out
