"""Centres and scales that even out a tensor before it is packed.

They need only be roughly right: unpacking undoes whichever were used, so they add no bias.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from actnn.codec.layout import Axis

_SAMPLED_ROWS = 128
_ROWS_WORTH_A_TABLE = 32  # from here on, a column's statistics cost at most a bit an element
_WIDTH_WORTH_A_TABLE = 32
_NARROW_ELEMENTS_WORTH_THE_TIME = 2**16
_TINY = 2.0**-100  # keeps the reciprocal of a scale finite


def axis_of(dense: Tensor, dim: int, centre: Tensor, scale: Tensor) -> Axis:
    table = torch.stack([centre.flatten(), scale.flatten().clamp_min(_TINY)])
    return Axis(table.nan_to_num_(1.0, 1.0, 1.0), max(1, dense.stride(dim)))


def along_dimension(dense: Tensor, dim: int) -> Axis:
    """The mean and standard deviation of each slice along `dim`."""
    dim %= dense.dim()
    others = [each for each in range(dense.dim() + 1) if each != dim]
    scale, centre = torch.std_mean(dense.unsqueeze(-1), others, correction=0)
    # A constant slice can miss its own mean by round-off, which must not be blown up.
    scale = torch.maximum(scale.float(), centre.float().abs() * torch.finfo(dense.dtype).eps)
    return axis_of(dense, dim, centre.float(), scale)


def rows_and_columns(matrix: Tensor) -> list[Axis]:
    """Scales each row of a contiguous matrix to one size, then standardises the columns.

    A few tokens of a language model are thousands of times larger than the rest. Without the
    rows' scales their neighbours in a group drown, and a norm's backward multiplies that error.
    """
    rows, width = matrix.shape
    wants_columns = rows >= _ROWS_WORTH_A_TABLE
    stride = max(1, rows // _SAMPLED_ROWS) | 1  # odd, so that it walks through all positions
    if width < _WIDTH_WORTH_A_TABLE:
        worth_it = wants_columns and matrix.numel() >= _NARROW_ELEMENTS_WORTH_THE_TIME
        return [_from_sample(matrix, 1, matrix[::stride].float(), [0])] if worth_it else []
    wide = torch.float32 if matrix.dtype == torch.float16 else None  # or the norm overflows
    sizes = torch.linalg.vector_norm(matrix, dim=1, dtype=wide).clamp_min_(_TINY)
    table = matrix.new_zeros(2, rows, dtype=torch.bfloat16)
    table[1] = sizes.nan_to_num_(1.0, 1.0)
    if not wants_columns:
        return [Axis(table, width)]
    sample = matrix[::stride] / sizes[::stride, None]
    centre = sample.mean(0)
    # The floor covers columns that are quiet in the sample but not elsewhere.
    floor = math.sqrt(len(sample) / width) / 3
    scale = sample.sub_(centre).square_().sum(0).sqrt_().clamp_min_(floor)
    columns = torch.stack([centre, scale]).bfloat16().nan_to_num_(1.0, 1.0, 1.0)
    return [Axis(table, width), Axis(columns, 1)]


def sampled_channels(dense: Tensor) -> list[Axis]:
    """Standardises dimension 1, judging by a few items of the batch."""
    per_channel = dense.numel() // dense.shape[1]
    if per_channel < _ROWS_WORTH_A_TABLE:
        return []
    sample = dense[:: max(1, per_channel // _SAMPLED_ROWS)].float()
    return [_from_sample(dense, 1, sample, [0, *range(2, dense.dim())])]


def _from_sample(dense: Tensor, dim: int, sample: Tensor, others: list[int]) -> Axis:
    centre = sample.mean(others, keepdim=True).bfloat16()
    variance = (sample - centre).square_().mean(others)
    # The floor covers channels that are quiet in the sample but not elsewhere.
    floor = variance.mean() / 4 + centre.square().mean() / 1024
    return axis_of(dense, dim, centre, (variance + floor).sqrt_().bfloat16().where(floor > 0, 1.0))
