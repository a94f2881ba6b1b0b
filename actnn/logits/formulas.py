"""Immutable matrices, with a row for each token, of which any tile can be computed on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actnn._torch.subclasses import version_of

# Row numbers stay on the host, so that choosing what to compute never waits for the device.
Rows = NDArray[np.int64]


def on_device(rows: Rows, device: torch.device) -> Tensor:
    return torch.tensor(np.ascontiguousarray(rows), device="cpu").to(device, non_blocking=True)


def as_index(rows: Rows, device: torch.device) -> slice | Tensor:
    """Turn increasing row numbers into an index, which is a slice if they have no gaps."""
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first + 1 == len(rows) else on_device(rows, device)


class Tile(NamedTuple):
    """Some rows, in increasing order, by a range of columns."""

    rows: Rows
    columns: slice
    shared: dict[Formula, dict[Any, Tensor]]  # results of the formulas that are read twice
    weights: dict[Formula, tuple[slice, Tensor]]  # cast once for all tiles of the same columns

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.columns.stop - self.columns.start

    def of(self, formula: Formula) -> Tensor:
        """Compute this tile of `formula`. The caller must not write to the result."""
        if (results := self.shared.get(formula)) is None:
            return formula.compute(self)
        key = self.rows.tobytes(), self.columns.start, self.columns.stop
        if key not in results:
            results[key] = formula.compute(self)
        return results[key]


class Formula:
    is_separable = True  # a range of columns can be computed without the rest of each row
    makes_new_memory = False  # a tile is never a view of a tensor that outlives it
    is_finite = False  # unless something has overflowed: no class can have been banned
    scratch = 0  # bytes of temporaries for each element of a tile
    statistics: tuple[Tensor, Tensor] | None = None  # remembered by `log_probs`

    def __init__(
        self,
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        sources: Sequence[Formula] = (),
    ) -> None:
        self.height, self.width = self.shape = shape
        self.dtype, self.device, self.sources = dtype, device, sources
        self.depth: int = 1 + max((each.depth for each in sources), default=0)
        self.is_separable = self.is_separable and all(each.is_separable for each in sources)

    def compute(self, tile: Tile) -> Tensor:
        raise NotImplementedError

    def pick(self, rows: Tensor, columns: Tensor) -> Tensor | None:
        """Return single elements, or None if that takes computing the tiles around them."""
        return None

    def check(self) -> None:
        """Raise if a tensor that this formula reads no longer has the values that it had."""

    def fixed_bytes(self, columns: int) -> int:
        """Return the memory that a tile of so many columns takes, however few its rows."""
        return 0

    def cast(self, dtype: torch.dtype) -> Formula:
        return self if dtype is self.dtype else Cast(self, dtype)

    def narrowest(self) -> Formula:
        """Return the same values without a cast that only widens them to float32."""
        return self

    def walk(self) -> dict[Formula, int]:
        """List this formula and all that it reads, each with its number of readers."""
        readers, pending = {self: 1}, [self]
        while pending:
            for source in pending.pop().sources:
                if source not in readers:
                    pending.append(source)
                readers[source] = readers.get(source, 0) + 1
        return readers


class Constant(Formula):
    def __init__(
        self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, value: Any = 0
    ) -> None:
        super().__init__(shape, dtype, device)
        self.value = value

    def compute(self, tile: Tile) -> Tensor:
        return torch.full((), self.value, dtype=self.dtype, device=self.device).expand(tile.shape)


class Dense(Formula):
    """An ordinary tensor, broadcast to `shape`, with its dimensions taken in `order`."""

    def __init__(self, operand: Tensor, shape: Sequence[int], order: tuple[int, ...]) -> None:
        x = operand.expand(shape).permute(order)
        super().__init__((math.prod(x.shape[:-1]), x.shape[-1]), x.dtype, x.device)
        distinct = x.detach()[tuple(slice(None if step else 1) for step in x.stride())]
        # A small operand is copied, so that its owner may overwrite it. A large one is watched.
        is_small = distinct.numel() <= max(x.numel() // 16, self.height, self.width)
        self._watched = (
            None if is_small else operand
        )  # a view made here would not share its version
        self._version = version_of(operand)
        self._values: Tensor = (distinct.clone() if self._watched is None else distinct).expand(
            x.shape
        )
        lead = [(n, self._values.stride(dim)) for dim, n in enumerate(x.shape[:-1]) if n > 1]
        if all(outer == n * inner for (_, outer), (n, inner) in pairwise(lead)):
            self._values = self._values.view(self.shape)

    def compute(self, tile: Tile) -> Tensor:
        x = self._values[..., tile.columns]
        x = x if x.stride(-1) else x[..., :1]
        if x.dim() != 2:
            places = np.unravel_index(tile.rows, x.shape[:-1])
            x = x[tuple(on_device(each, self.device) for each in places)]
        else:
            x = x[as_index(tile.rows, self.device)] if x.stride(0) else x[:1]
        return x.expand(tile.shape)

    def pick(self, rows: Tensor, columns: Tensor) -> Tensor | None:
        return self._values[rows, columns] if self._values.dim() == 2 else None

    def check(self) -> None:
        if self._watched is not None and version_of(self._watched) != self._version:
            raise RuntimeError(
                f"actnn: a tensor of shape {tuple(self._watched.shape)} was combined with lazy "
                "logits, and overwritten before the result was read. Combine them with a clone of "
                "it, or pass lazy_logits=False."
            )


class Pointwise(Formula):
    makes_new_memory = True

    def __init__(
        self, function: Callable[..., Tensor], sources: Sequence[Formula], dtype: torch.dtype
    ) -> None:
        super().__init__(sources[0].shape, dtype, sources[0].device, sources)
        self.function = function
        # On a CPU, operands of another type are converted whole before the kernel runs.
        self.scratch = sum(dtype.itemsize for each in sources if each.dtype is not dtype)

    def compute(self, tile: Tile) -> Tensor:
        return self.function(*map(tile.of, self.sources))

    def pick(self, rows: Tensor, columns: Tensor) -> Tensor | None:
        if self.depth > 12:  # nothing is shared here, so a deep formula could take exponential time
            return None
        operands = [each.pick(rows, columns) for each in self.sources]
        return None if any(each is None for each in operands) else self.function(*operands)


class Cast(Pointwise):
    def __init__(self, source: Formula, dtype: torch.dtype) -> None:
        super().__init__(lambda x: x.to(dtype), [source], dtype)
        self.scratch = 0

    def narrowest(self) -> Formula:
        (source,) = self.sources
        widens = self.dtype is torch.float32 and source.dtype in (torch.bfloat16, torch.float16)
        return source if widens else self


class Rowwise(Formula):
    """A function that needs whole rows, such as a softmax."""

    is_separable = False

    def __init__(
        self,
        function: Callable[..., Tensor],
        sources: Sequence[Formula],
        width: int,
        dtype: torch.dtype,
        scratch: int = 0,
    ) -> None:
        super().__init__((sources[0].height, width), dtype, sources[0].device, sources)
        self.function, self.scratch = function, scratch

    def apply(self, tile: Tile) -> Tensor:
        return self.function(
            *(tile._replace(columns=slice(0, x.width)).of(x) for x in self.sources)
        )

    def compute(self, tile: Tile) -> Tensor:
        return self.apply(tile)[:, tile.columns]


class Selected(Formula):
    """Rows of another formula, in any order and with repeats, by a range of its columns."""

    def __init__(self, source: Formula, rows: Rows, columns: slice) -> None:
        shape = len(rows), columns.stop - columns.start
        super().__init__(shape, source.dtype, source.device, [source])
        self._rows, self._first, self.is_finite = rows, columns.start, source.is_finite

    def compute(self, tile: Tile) -> Tensor:
        rows, order = self._rows[tile.rows], None
        if (rows[1:] <= rows[:-1]).any():
            rows, order = np.unique(rows, return_inverse=True)
        columns = slice(tile.columns.start + self._first, tile.columns.stop + self._first)
        x = tile._replace(rows=rows, columns=columns).of(self.sources[0])
        return x if order is None else x[on_device(order, self.device)]

    def pick(self, rows: Tensor, columns: Tensor) -> Tensor | None:
        return self.sources[0].pick(on_device(self._rows, self.device)[rows], columns + self._first)


def selected(source: Formula, rows: Rows, columns: slice) -> Formula:
    if columns == slice(0, source.width) and np.array_equal(rows, np.arange(source.height)):
        return source
    return Selected(source.narrowest(), rows, columns).cast(source.dtype)


class Patched(Formula):
    """A formula in which some rows, by a range of columns, have been overwritten by others."""

    def __init__(self, base: Formula, patches: Sequence[tuple[Rows, slice, Formula]]) -> None:
        sources = [base, *(patch for _, _, patch in patches)]
        super().__init__(base.shape, base.dtype, base.device, sources)
        self.patches = patches

    def compute(self, tile: Tile) -> Tensor:
        out = None
        for targets, columns, patch in self.patches:
            start = max(columns.start, tile.columns.start)
            stop = min(columns.stop, tile.columns.stop)
            places = np.searchsorted(targets, tile.rows).clip(max=len(targets) - 1)
            hits = np.flatnonzero(targets[places] == tile.rows)
            if start >= stop or not len(hits):
                continue
            own = slice(start - columns.start, stop - columns.start)
            part = tile._replace(rows=places[hits], columns=own)
            if part.shape == tile.shape:
                return part.of(patch)
            if out is None:
                out = tile.of(self.sources[0]).clone(memory_format=torch.contiguous_format)
            across = slice(start - tile.columns.start, stop - tile.columns.start)
            out[as_index(hits, self.device), across] = part.of(patch)
        return tile.of(self.sources[0]) if out is None else out


def patched(base: Formula, patches: Sequence[tuple[Rows, slice, Formula]]) -> Formula:
    """Overwrite parts of `base`. The rows of a patch are distinct, and no two patches overlap."""
    ordered = []
    for rows, columns, patch in patches:
        order = np.argsort(rows)
        patch = selected(patch.cast(base.dtype), order, slice(0, patch.width))
        if patch.shape == base.shape:
            return patch
        ordered.append((rows[order], columns, patch))
    return Patched(base, ordered)
