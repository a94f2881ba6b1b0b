"""The few operators that the rules add to a graph. Programs usually stand in for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_UNUSED = "actnn_is_unused"


def passes(x: Tensor, low: float, high: float) -> Tensor:
    """Return where a ReLU or a clamp lets the gradient through. As in PyTorch, a NaN does."""
    return ~(x <= low if math.isnan(high) else (x <= low) | (x >= high))


def scale_by_mask(x: Tensor, mask: Tensor, on: float, off: float) -> Tensor:
    return torch.where(mask, x if on == 1 else x * on, x * off if off else 0)


def clamp_by_masks(x: Tensor, inside: Tensor, upper: Tensor, low: float, high: float) -> Tensor:
    return torch.where(inside, x, torch.where(upper, high, low).to(x.dtype))


def standardize(x: Tensor, mean: Tensor | None, inverse: Tensor) -> Tensor:
    """Return the float32 result of a norm before its weight and bias."""
    return (x.float() if mean is None else x.float() - mean) * inverse


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x.clone() if weight is None else x * weight
    return x if bias is None else x.add_(bias)


def laid_out(x: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return `x` with these strides and this type, as a copy only if it has others."""
    if x.stride() == tuple(strides) and x.dtype is dtype:
        return x
    return x.new_empty_strided(shape, strides, dtype=dtype).copy_(x)


def blank(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return a tensor for an operator that reads only its shape and its layout."""
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def unused_gradient(*layout: Any) -> Tensor:
    """Return the zeros that stand for the gradient of an output that has none."""
    zeros = blank(*layout).zero_()
    vars(zeros)[_UNUSED] = True
    return zeros


def is_any_used(device: torch.device, *gradients: Tensor) -> Tensor:
    return torch.full((), not all(_UNUSED in vars(x) for x in gradients), device=device)


# What they return has PyTorch's choice of layout, and must be brought to the graph's.
LOOSELY_LAID_OUT = passes, scale_by_mask, clamp_by_masks, standardize, affine
