"""`Matrix`: a formula for logits, with a row for each token and a column for each class."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.run.logits.head import Head
from actnn.saved.sources import Context

_Result = TypeVar("_Result")


@dataclass
class Tile:
    """Some rows and columns. Only a tile that `is_final` may name its rows one by one."""

    rows: Any  # a slice or indices
    columns: slice
    context: Context = field(default_factory=Context)
    is_final: bool = False  # it becomes a tensor of the user's, and must have PyTorch's bits
    products: dict[Hashable, Tensor] = field(default_factory=dict)  # so that each is made once

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.rows
        height = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return height, self.columns.stop - self.columns.start


def stretches(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


class Matrix:
    """It never changes. Two with equal keys have equal values."""

    key: Hashable
    dtype: torch.dtype
    height: int
    width: int
    heads: tuple[Head, ...] = ()
    operators = 0
    is_affine = True  # in its heads' products, so that its derivative needs none of them

    def tile(self, tile: Tile) -> Tensor:
        """Others may share the result, so it must not be overwritten."""
        raise NotImplementedError

    def _at(self, rows: Tensor, columns: Tensor) -> Tensor:
        raise NotImplementedError

    def at(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Single values. A row's largest is the one that its statistics saw, or p could pass 1."""
        values = self._at(rows, columns)
        known = self.heads[0].results.get(("statistics", self.key)) if self.heads else None
        if known is None:
            return values
        largest, likeliest = known.largest[rows, 0], known.likeliest[rows, 0]
        return torch.where(columns == likeliest, largest.to(values.dtype), values)

    @property
    def narrowest(self) -> Matrix:
        """The same values, before any cast to a wider type."""
        return self

    def inherit(self, operands: Sequence[Matrix]) -> None:
        self.height, self.width = operands[0].height, operands[0].width
        self.heads = tuple(dict.fromkeys(head for each in operands for head in each.heads))
        self.operators = 1 + sum(each.operators for each in operands)
        self.is_affine = all(each.is_affine for each in operands)

    def check(self, may_wait: bool = False) -> None:
        """An ordinary step never waits for the device: its optimizer runs after its backward."""
        for head in self.heads:
            head.check(may_wait or head.may_be_stale)

    def bands(self) -> Iterator[Iterator[Tile]]:
        """The tiles of each stretch of rows."""
        height, width = self.heads[0].tile_shape
        for rows in stretches(self.height, height):
            yield (Tile(rows, columns) for columns in stretches(self.width, width))

    def reduced(self, name: Hashable, compute: Callable[[], _Result]) -> _Result:
        """Once for all rows, however many calls each ask for a few of them."""
        results, key = self.heads[0].results, (name, self.key)
        self.check(may_wait=key not in results and self.heads[0].reads_freely)
        if key not in results:
            with torch.no_grad():
                results[key] = compute()
        result: _Result = results[key]
        return result

    def row_sums(self) -> Tensor:
        """A column, in float32."""
        bands = (
            [self.tile(tile).sum(1, keepdim=True, dtype=torch.float32) for tile in band]
            for band in self.bands()
        )
        return torch.cat([torch.cat(sums, 1).sum(1, keepdim=True) for sums in bands])

    def column_sums(self) -> Tensor:
        bands = (
            [self.tile(tile).sum(0, dtype=torch.float32) for tile in band] for band in self.bands()
        )
        return torch.stack([torch.cat(sums) for sums in bands]).sum(0)


class Product(Matrix):
    def __init__(self, head: Head) -> None:
        self.heads, self.key, self.dtype = (head,), object(), head.x.dtype
        self.height, self.width = head.height, head.width

    def tile(self, tile: Tile) -> Tensor:
        head, rows, columns = self.heads[0], tile.rows, tile.columns
        key = self.key, columns.start, columns.stop, tile.shape
        if key not in tile.products and tile.is_final:
            # A loop over a few rows at a time would otherwise repeat the whole product.
            whole = head.whole(is_kept=2 * tile.shape[0] <= self.height)
            is_shared = head.kept_whole is not None and isinstance(rows, slice)
            tile.products[key] = whole[rows, columns].clone() if is_shared else whole[rows, columns]
        elif key not in tile.products:
            tile.products[key] = head.product(head.inputs[rows], columns)
        return tile.products[key]

    def _at(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.heads[0].at(rows, columns)


class Broadcast(Matrix):
    """A number, one for each row or one for each column. Its tiles are as small."""

    def __init__(self, values: Tensor, like: Matrix) -> None:
        self.values, self.key, self.dtype = values, object(), values.dtype
        self.height, self.width = like.height, like.width

    def tile(self, tile: Tile) -> Tensor:
        x = self.values
        if x.numel() == 1:
            return x
        return x[:, tile.columns] if len(x) == 1 else x[tile.rows]

    def _at(self, rows: Tensor, columns: Tensor) -> Tensor:
        x = self.values
        if x.numel() == 1:
            return x.view(-1) if x.dim() else x
        return x[0, columns] if len(x) == 1 else x[rows, 0]


class Elementwise(Matrix):
    def __init__(
        self,
        function: Callable[..., Tensor],
        name: Hashable,
        operands: Sequence[Matrix],
        dtype: torch.dtype,
        is_affine: bool = False,
    ) -> None:
        self.inherit(operands)
        self.function, self.operands, self.dtype = function, operands, dtype
        self.key = name, dtype, *(each.key for each in operands)
        self.is_affine &= is_affine

    def tile(self, tile: Tile) -> Tensor:
        return self.function(*(each.tile(tile) for each in self.operands))

    def _at(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.function(*(each.at(rows, columns) for each in self.operands))


class Cast(Elementwise):
    def __init__(self, source: Matrix, dtype: torch.dtype) -> None:
        super().__init__(lambda x: x.to(dtype), "cast", [source], dtype, is_affine=True)

    @property
    def narrowest(self) -> Matrix:
        return self.operands[0].narrowest if self.dtype is torch.float32 else self


def cast(source: Matrix, dtype: torch.dtype) -> Matrix:
    if source.dtype is dtype:
        return source
    return source.narrowest if source.narrowest.dtype is dtype else Cast(source, dtype)


class Window(Matrix):
    """The first `height` rows, and `width` columns from `first` on. Outside it is `fill`."""

    def __init__(self, source: Matrix, height: int, first: int, width: int, fill: float) -> None:
        self.inherit([source])
        self.source, self.first, self.fill, self.dtype = source, first, fill, source.dtype
        self.height, self.width = height, width
        self.key = "window", height, first, width, fill, source.key

    def tile(self, tile: Tile) -> Tensor:
        source, rows, (height, width) = self.source, tile.rows, tile.shape
        start, stop = tile.columns.start + self.first, tile.columns.stop + self.first
        columns = slice(max(start, 0), min(stop, source.width))
        if isinstance(rows, slice):
            inner = slice(rows.start, min(rows.stop, source.height))
            is_outside = inner.start >= inner.stop
        else:
            inner, is_outside = rows.clamp(max=source.height - 1), False
        if is_outside or columns.start >= columns.stop:
            return self.heads[0].x.new_full((height, width), self.fill, dtype=self.dtype)
        x = source.tile(replace(tile, rows=inner, columns=columns))
        if isinstance(rows, Tensor) and self.height > source.height:
            x = x.masked_fill((rows >= source.height)[:, None], self.fill)
        padding = columns.start - start, stop - columns.stop, 0, height - len(x)
        return F.pad(x, padding, value=self.fill) if any(padding) else x

    def _at(self, rows: Tensor, columns: Tensor) -> Tensor:
        source, columns = self.source, columns + self.first
        inner = rows.clamp(max=source.height - 1), columns.clamp(0, source.width - 1)
        return source.at(*inner).masked_fill((rows != inner[0]) | (columns != inner[1]), self.fill)
