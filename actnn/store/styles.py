"""How a tensor is prepared for packing, by what its dimensions mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from actnn.codec import standardize
from actnn.codec.layout import GROUP, Axis, Rounding, flat
from actnn.store.geometry import geometry_of

BY_CHANNEL = "channels"
_WIDTH_WORTH_A_TABLE = 32  # from here on, a row's scale costs at most a bit an element

Moments = tuple[Tensor, Tensor]  # a mean and an inverse deviation


class Prepared(NamedTuple):
    dense: Tensor  # the same values and shape, perhaps in another memory order
    axes: list[Axis]
    isolates: Hashable = None  # names the slices whose noise follows their own size
    rotate: bool = False
    rounding: Rounding = "dither"
    is_normalized: bool = False  # the first axis holds the statistics of the norm that packs it


class Style(NamedTuple):
    prepare: Callable[[Tensor], Prepared]
    # A norm divides each slice by its size, so a quiet slice must not get a loud neighbour's
    # noise. It shares only what was packed with these slices isolated.
    must_isolate: Hashable = None


def _reordered(dense: Tensor, order: Sequence[int]) -> Tensor:
    """With the dimensions of `order` outermost to innermost in memory."""
    order = [*(dim for dim in range(dense.dim()) if dim not in order), *order]
    return dense.permute(order).contiguous().permute([order.index(d) for d in range(dense.dim())])


def _as_matrix(dense: Tensor, width: int, scale_rows: bool = False) -> Prepared:
    matrix = flat(dense).view(-1, width)
    if width < _WIDTH_WORTH_A_TABLE and not scale_rows:
        return Prepared(dense, standardize.narrow_columns(matrix), rotate=True)
    return Prepared(dense, standardize.rows_and_columns(matrix), width, rotate=True)


def _features(dense: Tensor) -> Prepared:
    return _as_matrix(dense, dense.shape[geometry_of(dense).moving_dims[-1]])


def _by_channel(dense: Tensor) -> Prepared:
    # Then a channel has groups of its own. Asking a symbolic stride would tie a graph to it.
    is_aligned = isinstance(dense.stride(1), int) and dense.stride(1) % GROUP == 0
    axes = [] if is_aligned else [standardize.channel_ranges(dense)]
    return Prepared(dense, axes, BY_CHANNEL, rotate=dense.stride(1) == 1)


def _channels(dense: Tensor) -> Prepared:
    is_spatial = dense.dim() >= 3 and dense.stride(1) > 1
    has_room = is_spatial and dense.numel() >= 64 * dense.shape[1]  # for 64 bits a channel
    return _by_channel(dense) if has_room else _features(dense)


features = Style(_features)  # rows of features, which lie innermost in memory
channels = Style(_channels)  # a batch of images or signals, with channels in dimension 1
by_rank = Style(lambda dense: (_channels if dense.dim() >= 4 else _features)(dense))
# A projection has evened out the columns, and its own noise dwarfs what rows of this width share.
projected = Style(
    lambda dense: _features(dense) if dense.shape[-1] >= GROUP // 2 else Prepared(dense, [])
)
# Most lie next to 0, where stochastic rounding adds almost no noise.
probabilities = Style(lambda dense: Prepared(dense, [], rounding="stochastic"))


def _normalized_channels(shape: tuple[int, ...], moments: Moments, dense: Tensor) -> Prepared:
    if dense.shape != shape:  # a part of a concatenation
        return _by_channel(dense)
    axis = standardize.from_moments(*moments, max(1, dense.stride(1)))
    return Prepared(dense, [axis], BY_CHANNEL, rotate=dense.stride(1) == 1, is_normalized=True)


def normalized_channels(x: Tensor, moments: Moments) -> Style:
    """For BatchNorm, with the statistics that it has computed anyway."""
    return Style(partial(_normalized_channels, x.shape, moments), BY_CHANNEL)


def normalized_groups(x: Tensor, moments: Moments) -> Style:
    """For GroupNorm, whose statistics have a row for each item of the batch."""
    shape, name = x.shape, ("groups", *moments[0].shape)

    def prepare(dense: Tensor) -> Prepared:
        if dense.shape != shape:  # a broadcast
            return _channels(dense)
        axis = standardize.from_moments(*moments, dense.numel() // moments[0].numel())
        return Prepared(dense.contiguous(), [axis], name, is_normalized=True)

    return Style(prepare, name)


def normalized_rows(x: Tensor, dims: Sequence[int], moments: Moments | None = None) -> Style:
    """For a norm over `dims`. Its statistics broadcast against `x`."""
    shape, geometry, reduced = x.shape, geometry_of(x), {dim % x.dim() for dim in dims}
    width = math.prod(shape[dim] for dim in reduced)
    order = sorted(geometry.moving_dims, key=reduced.__contains__)
    name = width if tuple(order) == geometry.moving_dims else ("rows", geometry, *sorted(reduced))

    def prepare(dense: Tensor) -> Prepared:
        if dense.shape != shape or width == 1:  # a broadcast, or nothing to reduce
            return _features(dense)
        dense = _reordered(dense, order)
        if moments is None:
            return _as_matrix(dense, width, scale_rows=True)._replace(isolates=name)
        mean, inverse = (_in_memory_order(each, order) for each in moments)
        rows = standardize.from_moments(mean, inverse, width)
        axes = standardize.rows_and_columns(flat(dense).view(-1, width), rows)
        return Prepared(dense, axes, name, rotate=True, is_normalized=True)

    return Style(prepare, name)


def _in_memory_order(statistic: Tensor, order: Sequence[int]) -> Tensor:
    return flat(_reordered(statistic, order))


def _heads(batch: int, length: int, dense: Tensor) -> Prepared:
    moving = geometry_of(dense).moving_dims
    dims = [dim for dim in moving[:-1] if dense.shape[dim] == length]
    width, ragged = dense.numel() // (batch * length), dense.numel() % (batch * length)
    if ragged or not dims:
        return _features(dense)
    if dense.stride(dims[-1]) % width:
        dense = _reordered(dense, [dims[-1], *(dim for dim in moving if dim != dims[-1])])
    return _as_matrix(dense, width)


def heads(batch: int, length: int) -> Style:
    """Attention heads: a token is one row, and each feature of each head a column."""
    return Style(partial(_heads, batch, length))
