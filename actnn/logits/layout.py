"""How the dimensions of a strided tensor map onto the rows and columns of a formula."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from actnn.logits.formulas import Rows


class TokenLayout(NamedTuple):
    """Where a view lies in a matrix that is stored row after row."""

    axis: int  # the dimension that runs along a row; past the last one for a view of one column
    rows: Rows  # it has the view's shape, with size 1 at `axis`
    columns: slice


def layout_of(x: Tensor, width: int) -> TokenLayout | None:
    """Return None if `x` runs across the ends of rows, or steps along them in several ways."""
    shape, strides = [*x.shape, 1], [*x.stride(), 1]
    along = [dim for dim, n in enumerate(shape) if n > 1 and strides[dim] % width]
    axis = along[0] if along else x.dim()
    first_row, first = divmod(int(x.storage_offset()), width)
    if len(along) > 1 or strides[axis] != 1 or first + shape[axis] > width or not x.numel():
        return None
    rows = np.full([1] * max(x.dim(), axis + 1), first_row)
    for dim, n in enumerate(x.shape):
        if dim != axis and n > 1:
            steps = np.arange(n) * (strides[dim] // width)
            rows = rows + steps.reshape(n, *[1] * (rows.ndim - 1 - dim))
    return TokenLayout(axis, rows, slice(first, first + shape[axis]))


class Frame(NamedTuple):
    """The shape of a new tensor, and the order of its dimensions in memory, the classes last."""

    shape: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], axis: int, like: Tensor | None = None) -> Frame:
        """Order the tokens as in `like`, as PyTorch does for the result of a pointwise operator."""
        shape = (*shape, 1) if axis == len(shape) else tuple(shape)
        dims = [dim for dim in range(len(shape)) if dim != axis]
        if like is not None and like.shape == shape and all(like.stride()):
            dims.sort(key=lambda dim: like.stride()[dim], reverse=True)
        return cls(shape, (*dims, axis))

    @property
    def axis(self) -> int:
        return self.order[-1]

    @property
    def matrix(self) -> tuple[int, int]:
        return math.prod(self.shape[dim] for dim in self.order[:-1]), self.shape[self.axis]

    @property
    def strides(self) -> list[int]:
        strides, step = [0] * len(self.shape), 1
        for dim in reversed(self.order):
            strides[dim], step = step, step * self.shape[dim]
        return strides

    def with_width(self, width: int) -> Frame:
        shape = (width if dim == self.axis else n for dim, n in enumerate(self.shape))
        return Frame(tuple(shape), self.order)

    def flatten(self, rows: Rows) -> Rows:
        """List the rows of a layout, broadcast to this shape, in this frame's order."""
        return np.broadcast_to(rows, self.with_width(1).shape).transpose(self.order).reshape(-1)

    def unflatten(self, matrix: Tensor) -> Tensor:
        """Give a matrix of results this frame's dimensions, with as many classes as it has."""
        x = matrix.view(*(self.shape[dim] for dim in self.order[:-1]), matrix.shape[1])
        return x.permute(*np.argsort(self.order).tolist())
