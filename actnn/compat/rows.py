"""EXACT's two row functions, on the kernels of the general format."""

from __future__ import annotations

import torch
from torch import Tensor

from actnn.codec import arguments, noise, operators
from actnn.codec.layout import Grids, ceil_div


def _grids(
    shape: tuple[int, int], bits: int, mn: Tensor, scale: Tensor, rounding: str, seed: int
) -> Grids:
    rows, features = shape
    for name, each in (("mn", mn), ("scale", scale)):
        if not isinstance(each, Tensor) or each.numel() != rows:
            raise ValueError(f"{name} must be a tensor with a number for each of the {rows} rows")
    table = torch.stack([each.detach().flatten().float() for each in (mn, scale)])
    stored_seed = torch.full((1,), seed, dtype=torch.int64, device=table.device)
    if (salt := noise.replay_salt(table.device)) is not None:
        stored_seed += salt
    count, bits = rows * features, arguments.width_in(bits, 16)
    described = count, max(1, features), max(1, count), bits, rounding, False
    return Grids(*described, table if count else table[:, :0], None, stored_seed)


def pack_single_precision(
    data: Tensor, mn: Tensor, mx: Tensor, scale: Tensor, bits: int, stochastic: bool
) -> Tensor:
    """The packed codes of `(data - mn) * scale`, with an `mn` and a `scale` for each row.

    `mx` is not needed: codes saturate.
    """
    arguments.check_tensor(data)
    if data.dim() < 1:
        raise ValueError("data must have rows")
    how = ("stochastic", noise.fresh_seed()) if stochastic else ("nearest", 0)
    grids = _grids((len(data), data.shape[1:].numel()), bits, mn, scale, *how)
    packed = data.new_zeros(ceil_div(data.numel(), 8) * bits, dtype=torch.uint8)
    operators.encode(*grids, data.detach().contiguous().view(-1), 0, packed)
    return packed


def unpack_single_precision(
    packed: Tensor, bits: int, scale: Tensor, mn: Tensor, N: int, num_features: int
) -> Tensor:
    """The `N` by `num_features` values, in the type of `scale`."""
    grids = _grids((N, num_features), bits, mn, scale, "nearest", 0)
    steps = grids.table[1]
    steps.copy_(steps.reciprocal().where(steps != 0, 0.0))  # a constant row may have 0 or infinity
    out = scale.new_empty(N, num_features)
    operators.decode(*grids, packed, 0, out.view(-1))
    return out
