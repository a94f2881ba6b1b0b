"""How a tensor is prepared for packing, by what its dimensions mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from actnn.codec import standardize
from actnn.codec.layout import GROUP, Axis, flat
from actnn.codec.packed import Rounding
from actnn.store.geometry import geometry_of


class Prepared(NamedTuple):
    dense: Tensor  # the same values and shape, perhaps in another memory order
    axes: list[Axis]
    rotate: bool = False
    rounding: Rounding = "dither"


Style = Callable[[Tensor], Prepared]


def _as_matrix(dense: Tensor, width: int) -> Prepared:
    return Prepared(dense, standardize.rows_and_columns(flat(dense).view(-1, width)), rotate=True)


def features(dense: Tensor) -> Prepared:
    """Rows of features, which lie innermost in memory."""
    return _as_matrix(dense, dense.shape[geometry_of(dense).moving_dims()[-1]])


def channels(dense: Tensor) -> Prepared:
    """A batch of images or signals, with channels in dimension 1."""
    if dense.dim() < 3 or dense.stride(1) == 1:
        return features(dense)
    if dense.stride(1) >= GROUP:  # a group has a range of its own, and seldom spans two channels
        return Prepared(dense, [])
    return Prepared(dense, standardize.sampled_channels(dense))


def by_rank(dense: Tensor) -> Prepared:
    """For operators that do not say what the dimensions mean."""
    return channels(dense) if dense.dim() >= 4 else features(dense)


def probabilities(dense: Tensor) -> Prepared:
    """Most values lie next to 0, where stochastic rounding adds almost no noise."""
    return Prepared(dense, [], rounding="stochastic")


def standardized(shape: tuple[int, ...], mean: Tensor, inverse_deviation: Tensor) -> Style:
    """Channels of a tensor of `shape`, with the statistics that a norm has computed anyway."""

    def prepare(dense: Tensor) -> Prepared:
        if dense.shape != shape:
            return by_rank(dense)
        axis = standardize.axis_of(dense, 1, mean.float(), inverse_deviation.float().reciprocal())
        return Prepared(dense, [axis], rotate=dense.stride(1) == 1)

    return prepare


def heads(batch: int, length: int) -> Style:
    """Attention heads: a token is one row, and each feature of each head a column."""

    def prepare(dense: Tensor) -> Prepared:
        dims = [dim for dim in geometry_of(dense).moving_dims()[:-1] if dense.shape[dim] == length]
        width, ragged = divmod(dense.numel(), batch * length)
        if ragged or not dims:
            return features(dense)
        token = dims[-1]
        if dense.stride(token) % width:
            order = [token, *(dim for dim in geometry_of(dense).moving_dims() if dim != token)]
            order += [dim for dim in range(dense.dim()) if dim not in order]
            back = [order.index(dim) for dim in range(dense.dim())]
            dense = dense.permute(order).contiguous().permute(back)
        return _as_matrix(dense, width)

    return prepare
