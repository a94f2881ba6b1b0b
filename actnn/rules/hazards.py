"""Tests for values at which lossy codes would give a wrong gradient, at any width.

They read their result, so on an accelerator they wait for it, and only measured steps run them.
"""

from __future__ import annotations

import torch
from torch import Tensor

_LEAST_OUTLIER, _OUTLIER_OVER_MEDIAN = 256.0, 64.0
# The deviation of the scores from which on 8 bits of queries and keys bias the gradient by 0.5%.
_LARGE_DEVIATION = 12.0
_MAXIMUM_OVER_DEVIATION = 2.0


def has_outliers(x: Tensor) -> bool:
    """One such value sets the noise of its whole row, on whose derivative it has no bearing."""
    low, high = torch.aminmax(x if x.is_contiguous() else x.permute(x.dim_order()))
    if not (peak := max(-low.item(), high.item())) > _LEAST_OUTLIER:
        return False
    sample = x.reshape(-1)[:: x.numel() // 1024 | 1]
    return peak == torch.inf or peak > _OUTLIER_OVER_MEDIAN * sample.abs().median().item()


def _largest_size(x: Tensor) -> float:
    """Return the root mean square of the item of the batch in which that is largest.

    No sample will do: a few large tokens are enough.
    """
    dims = [*range(-min(3, x.dim()), 0)]
    lengths = torch.linalg.vector_norm(x, dim=dims, dtype=torch.float32)
    return float(lengths.max().item() * (lengths.numel() / x.numel()) ** 0.5)


def has_large_scores(query: Tensor, key: Tensor, scale: float | None) -> bool:
    """A small error in large scores moves a peaked softmax's mass, which does not average out."""
    factor = 1 if scale is None else abs(scale) * query.shape[-1] ** 0.5
    return factor * _largest_size(query) * _largest_size(key) > _LARGE_DEVIATION


def are_large_scores(scores: Tensor, dim: int) -> bool:
    """The same, from the scores themselves. Their maxima pass over what a mask has filled in."""
    maxima = scores.amax(dim).clamp_min_(0)
    size = torch.linalg.vector_norm(maxima, dtype=torch.float32).item() / maxima.numel() ** 0.5
    return bool(size > _MAXIMUM_OVER_DEVIATION * _LARGE_DEVIATION)
