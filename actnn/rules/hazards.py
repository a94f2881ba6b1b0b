"""Tests for values at which a rule's usual way would give a wrong gradient, at any width.

They read their result, so on an accelerator they wait for it, and only measured steps run them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

OUTLIERS, LARGE_SCORES = "holds extreme values", "attention's scores are large"

_LEAST_OUTLIER, _OUTLIER_OVER_MEDIAN = 256.0, 64.0
# The deviation of the scores from which on 8 bits of queries and keys bias the gradient by 0.5%.
_LARGE_DEVIATION = 12.0
_MAXIMUM_OVER_DEVIATION = 2.0


def has_outliers(tensors: Sequence[Tensor]) -> bool:
    """One such value sets the noise of its whole row, on whose derivative it has no bearing."""
    x = tensors[0].detach()
    low, high = torch.aminmax(x if x.is_contiguous() else x.permute(x.dim_order()))
    if not (peak := max(-low.item(), high.item())) > _LEAST_OUTLIER:
        return False
    sample = x.reshape(-1)[:: x.numel() // 1024 | 1]
    return peak == torch.inf or peak > _OUTLIER_OVER_MEDIAN * sample.abs().median().item()


def _largest_size(x: Tensor) -> float:
    """The root mean square of the item of the batch in which that is largest.

    No sample will do: a few large tokens are enough.
    """
    dims = [*range(-min(3, x.dim()), 0)]
    lengths = torch.linalg.vector_norm(x.detach(), dim=dims, dtype=torch.float32)
    return float(lengths.max().item() * (lengths.numel() / x.numel()) ** 0.5)


def has_large_scores(query: int, key: int, scale: float | None, tensors: Sequence[Tensor]) -> bool:
    """A small error in large scores moves a peaked softmax's mass, which does not average out."""
    factor = 1 if scale is None else abs(scale) * tensors[query].shape[-1] ** 0.5
    return factor * _largest_size(tensors[query]) * _largest_size(tensors[key]) > _LARGE_DEVIATION


def are_large_scores(dim: int, tensors: Sequence[Tensor]) -> bool:
    """The same, from the scores themselves. Their maxima pass over what a mask has filled in."""
    maxima = tensors[0].detach().amax(dim).clamp_min_(0)
    size = torch.linalg.vector_norm(maxima, dtype=torch.float32).item() / maxima.numel() ** 0.5
    return bool(size > _MAXIMUM_OVER_DEVIATION * _LARGE_DEVIATION)
