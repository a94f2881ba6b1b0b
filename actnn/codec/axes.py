"""Axes and masks applied by PyTorch, for the formats whose kernels do not fuse them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from actnn.codec import masks
from actnn.codec.layout import Axis, ceil_div


def mapped(values: Tensor, axis: Axis, first: int, packing: bool = False) -> Tensor:
    """Of flat elements from `first` on, in float32."""
    table, inner = axis.table.float(), axis.inner
    period = inner * table.shape[1]
    lead = first % period
    periods = ceil_div(lead + len(values), period)
    if periods == 1:  # less than one item of the batch: only its own channels
        low, high = lead // inner, ceil_div(lead + len(values), inner)
        table, lead = table[:, low:high], lead % inner
    padded = values.new_empty(periods, table.shape[1], inner, dtype=torch.float32)
    result = padded.view(-1)[lead : lead + len(values)].copy_(values)
    centre, scale = table[:, :, None]
    if packing:
        padded.sub_(centre).div_(scale)
    else:
        padded.mul_(scale).add_(centre)
    return result


def finish_into(
    values: Tensor, axes: Sequence[Axis], first: int, out: Tensor, add: bool, mask: Tensor | None
) -> None:
    """The steps that follow the decoding, in the order of the fused kernel."""
    for axis in reversed(axes):
        largest = torch.finfo(out.dtype).max
        values = mapped(values, axis, first).clamp_(-largest, largest)
    (Tensor.add_ if add else Tensor.copy_)(out, values)
    if mask is not None:
        masks.apply(out, mask, 1.0, 0.0, first, in_place=True)
