"""Chooses how a value is evened out before it is rounded, by what its dimensions mean."""

from __future__ import annotations

import math
from typing import NamedTuple

from actnn.codec.format import Scheme
from actnn.codec.format_terms import INVERSE_SCALES, LENGTHS, NO_AXIS, SCALES
from actnn.codec.layout import GROUP, GroupSize, Rounding
from actnn.graph import Spec
from actnn.rules.table import Style

# From this length on, a row's scale or a column's costs at most a bit an element.
_WORTH_A_TABLE = 32
_NARROW_ELEMENTS_WORTH_THE_TIME = 2**16


class Statistics(NamedTuple):
    """Where a norm's statistics apply: element i has number `i // inner % channels`."""

    channels: int
    inner: int
    is_by_row: bool  # then the elements that share them are a row of features


def _rows(spec: Spec, width: int, outer: int = LENGTHS) -> Scheme:
    """Scale each row to one size, then standardise the columns.

    A few tokens of a language model are thousands of times larger than the rest. Without the
    rows' scales their neighbours in a group drown.
    """
    count, rows = spec.numel, spec.numel // width
    if width >= _WORTH_A_TABLE or outer != LENGTHS:
        return Scheme(count, spec.dtype, outer, rows, width, rows >= _WORTH_A_TABLE, True)
    if count < _NARROW_ELEMENTS_WORTH_THE_TIME:
        return Scheme(count, spec.dtype, rotate=True)
    return Scheme(count, spec.dtype, NO_AXIS, rows, width, True, True)


def scheme_for(style: Style, spec: Spec, statistics: Statistics | None = None) -> Scheme:
    """Return the scheme for a dense tensor, which its reader sees with this shape and layout."""
    shape, strides, dtype, _ = spec
    count = math.prod(shape)
    if statistics is not None:
        number, inner, is_by_row = statistics
        if is_by_row:
            return _rows(spec, inner, INVERSE_SCALES)
        return Scheme(count, dtype, INVERSE_SCALES, number, inner, rotate=inner == 1)
    if style is Style.PROBABILITIES:  # most lie next to 0, where this adds almost no noise
        return Scheme(count, dtype, rounding="stochastic")
    has_channels = len(shape) >= (3 if style is Style.CHANNELS else 4) and strides[1] > 1
    if style in (Style.CHANNELS, Style.BY_RANK) and has_channels and count >= 64 * shape[1]:
        if strides[1] % GROUP == 0:  # then each channel has groups of its own
            return Scheme(count, dtype)
        return Scheme(count, dtype, SCALES, shape[1], strides[1])
    if style is Style.HEADS and len(shape) == 4 and strides[2] == shape[1] * shape[3]:
        return _rows(spec, strides[2])  # a token is one row, with the features of all its heads
    return _rows(spec, shape[spec.memory_order({})[-1]])


def with_options(
    scheme: Scheme, spec: Spec, group_size: GroupSize | None, rounding: Rounding | None
) -> Scheme:
    """Return the scheme with the group size and the rounding that the user has chosen."""
    # Where a style has its own rounding, the values pile up at one end and need it.
    if scheme.rounding != "dither" or (group_size is None and rounding is None):
        return scheme
    if group_size == "row":  # a token or a node; of images, a sample
        dims = spec.memory_order({})
        group = spec.shape[dims[-1]] if len(spec.shape) <= 3 else spec.strides[dims[0]]
    elif group_size in (None, GROUP):
        group = GROUP if rounding == "nearest" else 0
    else:
        group = spec.numel if group_size == "tensor" else int(group_size or 0)
    rotate = scheme.rotate and not group
    return scheme._replace(rounding=rounding or scheme.rounding, group=group, rotate=rotate)
