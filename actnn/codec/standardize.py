"""Centres and scales that even out a tensor before it is packed.

They need only be roughly right: unpacking undoes whichever were used, so they add no bias. A norm's
own moments are the exception, since its output is unpacked without undoing them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from actnn.codec.layout import Axis, flat
from actnn.codec.scale_reference import LEAST_SCALE


def along_dimension(dense: Tensor, dim: int) -> Axis:
    """Return the mean and standard deviation of each slice along `dim`."""
    dim %= dense.dim()
    others = [each for each in range(dense.dim() + 1) if each != dim]
    scale, centre = torch.std_mean(dense.unsqueeze(-1), others, correction=0)
    # A constant slice can miss its own mean by round-off, which must not be blown up.
    floor = centre.float().abs() * torch.finfo(dense.dtype).eps
    scale = torch.maximum(scale.float(), floor).clamp_min(LEAST_SCALE)
    table = torch.stack([centre.flatten().float(), scale.flatten()])
    return Axis(table.nan_to_num_(1.0, 1.0, 1.0), max(1, dense.stride(dim)))


def channel_ranges(
    dense: Tensor, channels: int, inner: int, bounds: tuple[float, float] | None = None
) -> tuple[Tensor, Tensor]:
    """Return the middle and the reach of each channel: quicker to find than its moments."""
    values = flat(dense.detach()).view(-1, channels, inner)
    low, high = values.amin((0, 2)).float(), values.amax((0, 2)).float()
    if bounds:
        low, high = low.clamp_(*bounds), high.clamp_(*bounds)
    return low.lerp(high, 0.5), high - low
