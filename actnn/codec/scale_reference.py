"""The centres and scales in plain PyTorch, as scales.h and tables.h define them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from actnn.codec.layout import INVERSE_SCALES, INVERT, SCALES, Table

LEAST_SCALE = 2.0**-100  # its reciprocal is finite
_LARGEST_SCALE = 2.0**110  # sums of its multiples are finite
_LEAST_LENGTH = 2.0**-63  # the squares of a shorter row may underflow
_SAMPLED_ROWS = 128


def sample_stride(matrix: Tensor) -> int:
    """Odd, so that it walks through all positions."""
    return matrix.shape[0] // (2 * _SAMPLED_ROWS) * 2 + 1


def _table(centres: Tensor, scales: Tensor) -> Tensor:
    return torch.stack([centres, scales]).bfloat16().nan_to_num_(1.0, 1.0, 1.0)


def column_table(sample: Tensor, floor: Tensor | float) -> Tensor:
    """Overwrites `sample`. The floor covers columns that are quiet there but not elsewhere."""
    centres = sample.mean(0)
    return _table(centres, sample.sub_(centres).square_().mean(0).sqrt_().clamp_min_(floor))


def scale_matrix(
    matrix: Tensor, moments: Tensor | None, rows: Tensor | None, columns: Tensor | None
) -> None:
    usual_size, stride = 1.0, sample_stride(matrix)
    if rows is not None:
        lengths = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)
        moments = rows.copy_(_table(torch.zeros_like(lengths), lengths.clamp_min(_LEAST_LENGTH)))
        usual_size = matrix.shape[1] ** -0.5
    if columns is not None and moments is not None:
        centres, scales = moments[:, ::stride, None].float()
        columns.copy_(column_table((matrix[::stride] - centres).div_(scales), usual_size / 3))


def fill_tables(tables: Sequence[Table]) -> None:
    for shifts, factors, out, how in tables:
        out[0], out[1] = 0.0 if shifts is None else shifts, 1.0 if factors is None else factors
        if how in (INVERT, INVERSE_SCALES):
            out[1].reciprocal_()
        if how in (SCALES, INVERSE_SCALES):
            out[1].clamp_min_(LEAST_SCALE)
        if how == SCALES:
            out.nan_to_num_(1.0, 1.0, 1.0)
        elif how == INVERSE_SCALES:
            out[1].clamp_max_(_LARGEST_SCALE)
