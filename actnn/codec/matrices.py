"""Traced tensors as the matrices of the column format."""

from __future__ import annotations

import itertools
import math
import threading
from typing import NamedTuple

from torch import Tensor

from actnn._torch.compiler import hint
from actnn.codec import columns
from actnn.codec.geometry import Geometry, geometry_of
from actnn.codec.layout import flat, unflat

_LEAST_ROWS = 16  # with fewer, the ranges would outweigh the codes
_MASKED = "actnn_masked"


class ReadingOrder(threading.local):
    """The last arguments of an operator that reads in backward.

    A number from a gradient keeps the partitioner from moving it into the forward pass. One of its
    own keeps it from serving two readers, so that it is fused into each.
    """

    after: Tensor | None = None
    _readers = itertools.count()

    def begin(self, after: Tensor | None) -> None:
        self.after, self._readers = after, itertools.count()

    def take(self) -> tuple[Tensor, int]:
        assert self.after is not None
        return self.after, next(self._readers)


reading_order = ReadingOrder()


class Matrix(NamedTuple):
    """A way to see a tensor as a matrix."""

    shape: tuple[int, ...]
    order: tuple[int, ...]  # of its dimensions
    rows: int
    columns: int

    @classmethod
    def in_memory_order(cls, layout: Geometry, width: int | None = None) -> Matrix:
        order = sorted(range(len(layout.shape)), key=lambda dim: -hint(layout.strides[dim]))
        width = layout.shape[(layout.moving_dims or order)[-1]] if width is None else width
        return cls(layout.shape, (*order,), layout.numel // width, width)

    @classmethod
    def by_channel(cls, shape: tuple[int, ...]) -> Matrix:
        """Whatever the strides: Inductor puts the channels last."""
        order = (0, *range(2, len(shape)), 1)
        return cls(shape, order, math.prod(shape[dim] for dim in order[:-1]), shape[1])

    @property
    def is_low(self) -> bool:
        """Then it is packed with its rows for columns."""
        return hint(self.rows) < min(_LEAST_ROWS, hint(self.columns))

    @property
    def height(self) -> int:
        return self.columns if self.is_low else self.rows

    def upright(self, matrix: Tensor) -> Tensor:
        return matrix.t() if self.is_low else matrix

    def of(self, x: Tensor) -> Tensor:
        ordered = x if self._is_in_order else x.permute(self.order)
        return ordered.reshape(self.rows, self.columns)

    def undone(self, matrix: Tensor) -> Tensor:
        x = matrix.reshape([self.shape[dim] for dim in self.order])
        back = [self.order.index(dim) for dim in range(len(self.order))]
        return x if self._is_in_order else x.permute(back)

    @property
    def _is_in_order(self) -> bool:
        return [*self.order] == sorted(self.order)


def mask_of(flags: Tensor, layout: Geometry) -> Tensor:
    """Of a value with that layout. One of four dimensions is taken for images."""
    is_image = len(layout.shape) >= 4
    matrix = Matrix.by_channel(layout.shape) if is_image else Matrix.in_memory_order(layout)
    words = columns.pack_flags(matrix.upright(matrix.of(flags)))
    setattr(words, _MASKED, (matrix, layout))
    return words


def flags_like(dense: Tensor, mask: Tensor) -> Tensor:
    """`dense` has the memory order of the value that the mask was made of."""
    matrix, layout = getattr(mask, _MASKED)
    unpacked = columns.unpack_flags(mask, matrix.height, *reading_order.take())
    flags: Tensor = matrix.undone(matrix.upright(unpacked))
    if layout.is_like(geometry_of(dense).at(layout.offset)):
        return flags
    order = sorted(range(flags.dim()), key=lambda dim: -layout.strides[dim])
    return unflat(flat(flags.permute(order).contiguous()), dense.shape, dense.stride())
