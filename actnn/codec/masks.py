"""Exact one-bit masks over dense tensors, in memory order."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from actnn.codec import operators
from actnn.codec.layout import flat, unflat
from actnn.torch_internals import is_traced


def between(dense: Tensor, low: float, high: float = math.nan) -> Tensor:
    """The mask that is clear where `dense <= low` or `dense >= high`; a NaN sets its bit."""
    if is_traced(dense):
        return operators.mask_of(flat(dense), low, high)
    return operators.pack_mask(flat(dense), low, high, None)


def from_bools(dense: Tensor) -> Tensor:
    return between(dense.to(torch.bfloat16), 0.0)


def relu(dense: Tensor, out: Tensor) -> Tensor:
    """Writes the ReLU to `out`, which may be the input, and returns its mask, in one pass."""
    return operators.pack_mask(flat(dense), 0.0, math.nan, flat(out))


def apply(
    dense: Tensor, mask: Tensor, on: float, off: float, first: int = 0, in_place: bool = False
) -> Tensor:
    """`dense` times `on` where bit `first + i` is set, times `off` elsewhere."""
    if is_traced(dense):
        return unflat(
            operators.masked(flat(dense), mask, first, on, off), dense.shape, dense.stride()
        )
    out = dense if in_place else dense.new_empty_strided(dense.shape, dense.stride())
    operators.apply_mask(flat(dense), mask, first, on, off, flat(out))
    return out
