"""How a value is evened out for packing, by what its dimensions mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn.codec import standardize
from actnn.codec.format import INVERSE_SCALES, LENGTHS, NO_AXIS, SCALES, Scheme, Vectors
from actnn.codec.geometry import Geometry
from actnn.codec.layout import GROUP

BY_CHANNEL = "channels"
# From here on, a row's scale or a column's costs at most a bit an element.
_WORTH_A_TABLE = 32
_NARROW_ELEMENTS_WORTH_THE_TIME = 2**16
_AFFINE_SHARE = 32  # a norm's weight and bias are copied if the value has this many bytes for each


class Packing(NamedTuple):
    """A style, worked out for one layout."""

    layout: Geometry  # the same shape, perhaps in another memory order
    scheme: Scheme
    isolates: Hashable = None  # names the slices whose noise follows their own size
    # The centres and scales of a given axis, from the dense values and the rule's extras.
    axis: Callable[[Tensor, Sequence[Any]], Vectors] | None = None
    clean: Callable[[Tensor], Tensor] | None = None


class Style(NamedTuple):
    prepare: Callable[..., Packing]  # of a layout, a dtype and the parameters
    parameters: tuple[Any, ...] = ()
    # A norm divides each slice by its size, so a quiet slice must not get a loud neighbour's
    # noise. It shares only what was packed with these slices isolated.
    must_isolate: Hashable = None


def _matrix(layout: Geometry, dtype: torch.dtype, width: int, outer: int = LENGTHS) -> Packing:
    """Scales each row to one size, then standardises the columns.

    A few tokens of a language model are thousands of times larger than the rest. Without the
    rows' scales their neighbours in a group drown.
    """
    rows = layout.numel // width
    scheme = Scheme(layout.numel, dtype, outer, rows, width, bool(rows >= _WORTH_A_TABLE), True)
    return Packing(layout, scheme, width)


def _rows(layout: Geometry, dtype: torch.dtype, width: int) -> Packing:
    if width >= _WORTH_A_TABLE:
        return _matrix(layout, dtype, width)
    if layout.numel < _NARROW_ELEMENTS_WORTH_THE_TIME:
        return Packing(layout, Scheme(layout.numel, dtype, rotate=True))
    return Packing(
        layout, Scheme(layout.numel, dtype, NO_AXIS, layout.numel // width, width, True, True)
    )


def _features(layout: Geometry, dtype: torch.dtype) -> Packing:
    return _rows(layout, dtype, layout.shape[layout.moving_dims[-1]])


def _channel_scheme(layout: Geometry, dtype: torch.dtype, outer: int) -> Scheme:
    inner = layout.strides[1]
    return Scheme(layout.numel, dtype, outer, layout.shape[1], inner, rotate=bool(inner == 1))


def _channel_ranges(dense: Tensor, _: object) -> Vectors:
    return standardize.channel_ranges(dense.detach())


def _by_channel(layout: Geometry, dtype: torch.dtype) -> Packing:
    # Then a channel has groups of its own. Asking a symbolic stride would tie a graph to it.
    if isinstance(layout.strides[1], int) and layout.strides[1] % GROUP == 0:
        return Packing(layout, Scheme(layout.numel, dtype), BY_CHANNEL)
    return Packing(layout, _channel_scheme(layout, dtype, SCALES), BY_CHANNEL, _channel_ranges)


def _channels(layout: Geometry, dtype: torch.dtype) -> Packing:
    is_spatial = len(layout.shape) >= 3 and layout.strides[1] > 1
    has_room = is_spatial and layout.numel >= 64 * layout.shape[1]  # for 64 bits a channel
    return (_by_channel if has_room else _features)(layout, dtype)


def _by_rank(layout: Geometry, dtype: torch.dtype) -> Packing:
    return (_channels if len(layout.shape) >= 4 else _features)(layout, dtype)


def _projected(layout: Geometry, dtype: torch.dtype) -> Packing:
    """A projection has evened out the columns, and its noise dwarfs what short rows share."""
    is_wide = layout.shape[-1] >= GROUP // 2
    return _features(layout, dtype) if is_wide else Packing(layout, Scheme(layout.numel, dtype))


def _probabilities(layout: Geometry, dtype: torch.dtype, per_group: bool, clean: Any) -> Packing:
    """Most lie next to 0, where stochastic rounding adds almost no noise."""
    scheme = Scheme(layout.numel, dtype, rounding="stochastic", per_group=per_group)
    return Packing(layout, scheme, clean=clean)


features = Style(_features)  # rows of features, which lie innermost in memory
channels = Style(_channels)  # a batch of images or signals, with channels in dimension 1
by_rank = Style(_by_rank)
projected = Style(_projected)
probabilities = Style(_probabilities, (False, None))
# A row that is masked out entirely is NaN, which must not spread to its neighbours.
masked_probabilities = Style(_probabilities, (False, partial(torch.nan_to_num, nan=0.0)))
uneven_probabilities = Style(_probabilities, (True, None))


def _moments(dense: Tensor, extras: Sequence[Any]) -> Vectors:
    """A norm's first two extras are its mean and its inverse deviation."""
    return extras[0], extras[1]


def _with_affine(scheme: Scheme, channels: int, inner: int) -> Scheme:
    """`channels` is 0 if the result cannot be unpacked with the norm's weight and bias."""
    if channels and _AFFINE_SHARE * channels <= scheme.elements * scheme.dtype.itemsize:
        return scheme._replace(affine_channels=channels, affine_inner=inner)
    return scheme


def _normalized_channels(
    layout: Geometry, dtype: torch.dtype, shape: tuple[int, ...], affine: int
) -> Packing:
    if layout.shape != shape:  # a part of a concatenation
        return _by_channel(layout, dtype)
    scheme = _with_affine(_channel_scheme(layout, dtype, INVERSE_SCALES), affine, layout.strides[1])
    return Packing(layout, scheme, BY_CHANNEL, _moments)


def normalized_channels(shape: tuple[int, ...], affine: int) -> Style:
    """For BatchNorm, with the statistics that it has computed anyway."""
    return Style(_normalized_channels, (shape, affine), BY_CHANNEL)


def _normalized_groups(
    layout: Geometry, dtype: torch.dtype, shape: tuple[int, ...], groups: int, affine: int
) -> Packing:
    if layout.shape != shape:  # a broadcast
        return _channels(layout, dtype)
    count, ordered = shape[0] * groups, layout if layout.is_contiguous else layout.ordered(())
    scheme = Scheme(layout.numel, dtype, INVERSE_SCALES, count, layout.numel // count)
    scheme = _with_affine(scheme, affine if ordered is layout else 0, math.prod(shape[2:]))
    return Packing(ordered, scheme, ("groups", shape[0], groups), _moments)


def normalized_groups(shape: tuple[int, ...], groups: int, affine: int) -> Style:
    """For GroupNorm, whose statistics have a row for each item of the batch."""
    return Style(_normalized_groups, (shape, groups, affine), ("groups", shape[0], groups))


def _reordered_moments(order: list[int], dense: Tensor, extras: Sequence[Any]) -> Vectors:
    order = [*(dim for dim in range(dense.dim()) if dim not in order), *order]
    mean, inverse = (None if x is None else x.permute(order).contiguous() for x in extras[:2])
    return mean, inverse


def _normalized_rows(
    layout: Geometry,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    width: int,
    name: Hashable,
    affine: int | None,
) -> Packing:
    if layout.shape != shape or width == 1:  # a broadcast, or nothing to reduce
        return _features(layout, dtype)
    ordered = layout if order == layout.moving_dims else layout.ordered(order)
    if affine is None:
        return _matrix(ordered, dtype, width)._replace(isolates=name)
    scheme = _matrix(ordered, dtype, width, INVERSE_SCALES).scheme
    if ordered is layout and layout.is_contiguous:
        return Packing(layout, _with_affine(scheme, affine, 1), name, _moments)
    return Packing(ordered, scheme, name, partial(_reordered_moments, list(order)))


def normalized_rows(geometry: Geometry, dims: Sequence[int], affine: int | None = None) -> Style:
    """For a norm over `dims`. Without `affine`, it is one by hand and has no statistics."""
    shape = geometry.shape
    reduced = {dim % len(shape) for dim in dims}
    width = math.prod(shape[dim] for dim in reduced)
    order = tuple(sorted(geometry.moving_dims, key=reduced.__contains__))
    name = width if order == geometry.moving_dims else ("rows", geometry, *sorted(reduced))
    return Style(_normalized_rows, (shape, order, width, name, affine), name)


def _heads(layout: Geometry, dtype: torch.dtype, batch: int, length: int) -> Packing:
    moving = layout.moving_dims
    dims = [dim for dim in moving[:-1] if layout.shape[dim] == length]
    width, ragged = layout.numel // (batch * length), layout.numel % (batch * length)
    if ragged or not dims:
        return _features(layout, dtype)
    if layout.strides[dims[-1]] % width:
        layout = layout.ordered([dims[-1], *(dim for dim in moving if dim != dims[-1])])
    return _rows(layout, dtype, width)


def heads(batch: int, length: int) -> Style:
    """Attention heads: a token is one row, and each feature of each head a column."""
    return Style(_heads, (batch, length))
