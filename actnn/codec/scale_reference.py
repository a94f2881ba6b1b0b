"""The centres and scales of a matrix's columns in plain PyTorch, as scales.h has them."""

from __future__ import annotations

import torch
from torch import Tensor

from actnn.codec.layout import AS_THEY_ARE, BY_MOMENTS, Sample

LEAST_SCALE = 2.0**-100  # its reciprocal is finite
LARGEST_SCALE = 2.0**110  # sums of its multiples are finite
LEAST_LENGTH = 2.0**-63  # the squares of a shorter row may underflow


def sampled_rows(values: Tensor, sample: Sample) -> Tensor:
    return values.detach().as_strided((sample.rows, sample.width), (sample.step * sample.width, 1))


def scale_columns(
    values: Tensor,
    centres: Tensor | None,
    sizes: Tensor | None,
    buffer: Tensor,
    terms: Tensor,
    sample: Sample,
) -> None:
    rows, width, _, moment_step, how, table_at = sample
    x, table = sampled_rows(values, sample).float(), buffer[table_at : table_at + 4 * width]
    centres, sizes = (
        None if each is None else each.detach().as_strided((rows,), (moment_step,))
        for each in (centres, sizes)
    )
    floor: Tensor | float  # it covers columns that are quiet in the sample but not elsewhere
    if how == AS_THEY_ARE:
        size = x.square().mean().sqrt()
        floor = (size / 3).where(size > 0, 1.0)
    elif how == BY_MOMENTS and sizes is not None:
        x = x if centres is None else x - centres[:, None]
        x, floor = x * sizes.float().clamp(1 / LARGEST_SCALE, 1 / LEAST_SCALE)[:, None], 1 / 3
    else:
        lengths = torch.linalg.vector_norm(x, dim=1) if sizes is None else sizes
        x, floor = (
            x / lengths.clamp_min(LEAST_LENGTH).nan_to_num(1.0, 1.0)[:, None],
            width**-0.5 / 3,
        )
    mean = x.mean(0)
    moments = torch.stack([mean, (x - mean).square_().mean(0).sqrt_().clamp_min_(floor)])
    is_finite = moments.abs() <= torch.finfo(torch.bfloat16).max
    centre, wanted = moments.where(is_finite, 1.0)
    low = (centre := centre.bfloat16()).view(torch.int16).int() & 0xFFFF
    table.view(torch.int32).copy_((wanted.view(torch.int32) - low + 0x8000) & -0x10000 | low)
    torch.cat([centre.float(), table.view(torch.float32).reciprocal()], out=terms)
