"""Centres and scales that even out a tensor before it is packed.

They need only be roughly right: unpacking undoes whichever were used, so they add no bias. A norm's
own moments are the exception, since its output is unpacked without undoing them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from actnn.codec import operators
from actnn.codec.layout import Axis
from actnn.codec.scale_reference import column_table, sample_stride

_ROWS_WORTH_A_TABLE = 32  # from here on, a column's statistics cost at most a bit an element
_NARROW_ELEMENTS_WORTH_THE_TIME = 2**16
_TINY = 2.0**-100  # keeps the reciprocal of a scale finite


def _axis(centre: Tensor, scale: Tensor, inner: int) -> Axis:
    table = torch.stack([centre.flatten().float(), scale.flatten().float().clamp_min(_TINY)])
    return Axis(table.nan_to_num_(1.0, 1.0, 1.0), max(1, inner))


def from_moments(mean: Tensor, inverse_deviation: Tensor, inner: int) -> Axis:
    return _axis(mean, inverse_deviation.float().reciprocal(), inner)


def along_dimension(dense: Tensor, dim: int) -> Axis:
    """The mean and standard deviation of each slice along `dim`."""
    dim %= dense.dim()
    others = [each for each in range(dense.dim() + 1) if each != dim]
    scale, centre = torch.std_mean(dense.unsqueeze(-1), others, correction=0)
    # A constant slice can miss its own mean by round-off, which must not be blown up.
    floor = centre.float().abs() * torch.finfo(dense.dtype).eps
    return _axis(centre, torch.maximum(scale.float(), floor), dense.stride(dim))


def channel_ranges(dense: Tensor) -> Axis:
    """The middle and the reach of each channel: quicker to find than its moments."""
    others = [0, *range(2, dense.dim())]
    low, high = dense.amin(others).float(), dense.amax(others).float()
    return _axis(low.lerp(high, 0.5), high - low, dense.stride(1))


def rows_and_columns(matrix: Tensor, rows: Axis | None = None) -> list[Axis]:
    """Scales each row of a contiguous matrix to one size, then standardises the columns.

    A few tokens of a language model are thousands of times larger than the rest. Without the
    rows' scales their neighbours in a group drown. `rows` may give them a deviation of 1.
    """
    has_columns = bool(matrix.shape[0] >= _ROWS_WORTH_A_TABLE)
    tables = operators.scale_matrix(matrix, rows and rows.table, has_columns)
    rows = rows or Axis(tables[0], matrix.shape[1])
    return [rows, Axis(tables[-1], 1)] if has_columns else [rows]


def narrow_columns(matrix: Tensor) -> list[Axis]:
    """For rows too short to pay for a scale each."""
    if matrix.numel() < _NARROW_ELEMENTS_WORTH_THE_TIME:
        return []
    sample = matrix[:: sample_stride(matrix)].to(torch.float32, copy=True)
    size = sample.square().mean().sqrt()
    return [Axis(column_table(sample, floor=(size / 3).where(size > 0, 1.0)), 1)]
