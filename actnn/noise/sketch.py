"""Short random projections, whose lengths and distances are about those of the whole tensors."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec.layout import ceil_div, densified, flat
from actnn.codec.noise import group_keys

SIZE = 251  # a prime, so that it falls in with no dimension of a tensor
_SIGNS = 4096
_ROWS_AT_ONCE = {"cpu": 2**10}  # what is widened to float32 must not show in the peak
_ACCELERATOR_ROWS = 2**14


@functools.cache
def _sign_table(device: torch.device) -> Tensor:
    seed = torch.ones(1, dtype=torch.int64, device=device)
    return (group_keys(seed, 0, 2 * _SIGNS) & 1).float().mul_(2).sub_(1).view(2, -1)


def signs(count: int, device: torch.device) -> Tensor:
    """Always the same ones, from no random stream, and uncorrelated in pairs."""
    fine, coarse = _sign_table(device).unbind()
    if count <= _SIGNS:
        return fine[:count]
    blocks = ceil_div(count, _SIGNS)
    return torch.outer(coarse.repeat(ceil_div(blocks, _SIGNS))[:blocks], fine).view(-1)[:count]


def sketch(x: Tensor) -> Tensor:
    """Linear in `x`, in one pass over it. Tensors to be compared must have the same strides."""
    values = flat(densified(x))
    count, rest = divmod(len(values), SIZE)
    rows, each_row = values[rest:].view(count, SIZE), signs(count, x.device)
    total = F.pad(values[:rest].float(), (0, SIZE - rest))
    if x.dtype == torch.float32:
        return total.addmv_(rows.T, each_row)
    at_once = _ROWS_AT_ONCE.get(x.device.type, _ACCELERATOR_ROWS)
    for start in range(0, count, at_once):
        part = slice(start, start + at_once)
        total.addmv_(rows[part].float().T, each_row[part])
    return total


def length(x: Tensor) -> Tensor:
    wide = torch.float32 if x.dtype == torch.float16 else None  # or it overflows
    norm: Tensor = torch.linalg.vector_norm(x, dtype=wide)
    return norm.float()
