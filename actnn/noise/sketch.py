"""Short random projections, whose lengths and distances are about those of the whole tensors."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from actnn.codec.layout import ceil_div, densified
from actnn.codec.noise import group_keys

SIZE = 251  # a prime, so that it falls in with no dimension of a tensor
_SIGNS = 4096
_ROWS_AT_ONCE = {"cpu": 2**10}  # what is widened to float32 must not show in the peak
_ACCELERATOR_ROWS = 2**14


@functools.cache
def _sign_table(device: torch.device) -> Tensor:
    seed = torch.ones(1, dtype=torch.int64, device=device)
    return (group_keys(seed, 0, 2 * _SIGNS) & 1).float().mul_(2).sub_(1).view(2, -1)


@functools.lru_cache(maxsize=256)
def _first_signs(count: int, device: torch.device) -> Tensor:
    return _sign_table(device)[0, :count]


def signs(count: int, device: torch.device) -> Tensor:
    """Return signs that are always the same, from no random stream, and uncorrelated in pairs."""
    if count <= _SIGNS:
        return _first_signs(count, device)
    (fine, coarse), blocks = _sign_table(device).unbind(), ceil_div(count, _SIGNS)
    return torch.outer(coarse.repeat(ceil_div(blocks, _SIGNS))[:blocks], fine).view(-1)[:count]


def sketch(x: Tensor) -> Tensor:
    """Return a linear function of `x`. Tensors to be compared must have the same strides."""
    x = densified(x)
    (count, rest), start, device = divmod(x.numel(), SIZE), x.storage_offset(), x.device
    columns, each = x.as_strided((SIZE, count), (1, SIZE), start + rest), signs(count, device)
    at_once = _ROWS_AT_ONCE.get(device.type, _ACCELERATOR_ROWS)
    if x.dtype is torch.float32 or count <= at_once:
        total = columns.float().mv(each)
    else:
        total = each.new_zeros(SIZE)
        for part, its_signs in zip(columns.split(at_once, 1), each.split(at_once), strict=True):
            total.addmv_(part.float(), its_signs)
    total.as_strided((rest,), (1,)).add_(x.as_strided((rest,), (1,), start))
    return total


def length(x: Tensor) -> Tensor:
    wide = torch.float32 if x.dtype == torch.float16 else None  # or it overflows
    norm: Tensor = torch.linalg.vector_norm(x, dtype=wide)
    return norm.float()
