"""Cuts a formula into tiles that fit the working memory, and computes them one after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from actnn._torch.dispatch import torch_functions_off
from actnn.logits.formulas import Formula, Tile
from actnn.logits.host import Host

_LEAST_TILES = 16  # a tile and its temporaries then take a fraction of the logits' bytes
_LEAST_ELEMENTS = 2**14  # a smaller tile saves nothing that matters, and costs as much Python
_MOST_SHRINKING = 16  # by a budget, against the usual tile
_PASSES = 4  # a tile, in all its forms, may take so many times `Hardware.slice_bytes`
_ALIGNMENT = 64  # products are quickest on multiples of it


@contextmanager
def computing(device: torch.device) -> Iterator[None]:
    """Run kernels as they are written: a formula has its types already, and needs no history."""
    is_casting = torch.amp.is_autocast_available(device.type)
    with (
        torch_functions_off(),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if is_casting else nullcontext(),
    ):
        yield


def _ranges(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _even(length: int, most: int) -> int:
    """Return a step of at most `most` that cuts `length` into parts of about the same size."""
    unit = _ALIGNMENT if most >= 2 * _ALIGNMENT else 1
    parts = math.ceil(length / max(most // unit * unit, 1))
    return length if length <= most else math.ceil(length / parts / unit) * unit


class Sweep:
    """One pass over all tiles of a formula.

    The reader takes `scratch` bytes for each element of a tile, and `fixed(rows, columns)` more.
    """

    def __init__(
        self,
        formula: Formula,
        host: Host,
        scratch: int = 0,
        fixed: Callable[[int, int], int] = lambda rows, columns: 0,
    ) -> None:
        self._formula, self._host, self._fixed = formula, host, fixed
        self._readers = formula.walk()
        self._cuts_columns = formula.is_separable
        # A few columns of a softmax take whole rows of what lies beneath it.
        self._widest = max(each.width for each in self._readers)
        self._bytes = self._bytes_per_element(scratch)
        hardware = host.hardware(formula.device)
        elements = _PASSES * hardware.slice_bytes // self._bytes
        if not self._cuts_columns:  # with fewer rows, a product waits for its weight to be read
            rows = 2 ** math.ceil(math.log2(hardware.product_rate / hardware.bandwidth))
            elements = max(elements, rows * self._widest)
        largest = max(each.height * each.width for each in self._readers)
        self.usual = max(min(elements, largest // _LEAST_TILES), _LEAST_ELEMENTS)
        self.least = max(self.usual // _MOST_SHRINKING, _LEAST_ELEMENTS)

    def _bytes_per_element(self, scratch: int) -> int:
        """Follow `Tile.of`: operands wait for their siblings, and shared results stay."""

        def size(formula: Formula, nbytes: int) -> float:
            return nbytes * (1 if self._cuts_columns else formula.width / self._widest)

        peaks: dict[Formula, float] = {}
        for formula in sorted(self._readers, key=lambda each: each.depth):
            waiting = peak = 0.0
            for source in formula.sources:
                peak = max(peak, waiting + peaks[source])
                waiting += size(source, source.dtype.itemsize) * (self._readers[source] == 1)
            own = size(formula, formula.dtype.itemsize + formula.scratch)
            peaks[formula] = max(peak, waiting + own)
        shared = sum(size(x, x.dtype.itemsize) for x, count in self._readers.items() if count > 1)
        return math.ceil(shared + max(peaks[self._formula], self._formula.dtype.itemsize + scratch))

    def _shape(self, elements: int) -> tuple[int, int]:
        """Tiles are as square as they can be, which reads the weight and the input least."""
        height, width = self._formula.shape
        side = 2 * math.isqrt(elements)  # one cut fewer is worth a tile that is not quite square
        if not self._cuts_columns:
            return _even(height, elements // self._widest), width
        if height <= width:
            rows = _even(height, side)
            return rows, _even(width, elements // rows)
        columns = _even(width, side)
        return _even(height, elements // columns), columns

    def working_bytes(self, elements: int) -> int:
        rows, columns = self._shape(elements)
        read = columns if self._cuts_columns else self._widest
        weights = sum(each.fixed_bytes(read) for each in self._readers)
        return rows * read * self._bytes + weights + self._fixed(rows, columns)

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        elements, room = self.usual, self._host.slice_bytes()
        while room is not None and elements > self.least and self.working_bytes(elements) > room:
            elements = max(elements * 3 // 4, self.least)
        return self._shape(elements)

    def tiles(self, shape: tuple[int, int] | None = None) -> Iterator[tuple[slice, Tile]]:
        """Yield each tile with its range of rows, going down before going across."""
        for formula in self._readers:
            formula.check()
        height, width = shape or self.shape
        for columns in _ranges(self._formula.width, width):
            weights: dict[Formula, tuple[slice, Tensor]] = {}
            for rows in _ranges(self._formula.height, height):
                tile = Tile(np.arange(rows.start, rows.stop), columns, {}, weights)
                tile.shared.update({x: {} for x, count in self._readers.items() if count > 1})
                yield rows, tile
                tile.shared.clear()
            weights.clear()


def evaluate(formula: Formula, host: Host, device: torch.device | None = None) -> Tensor:
    """Compute a whole formula into new, contiguous memory on `device`."""
    sweep, device = Sweep(formula, host), device or formula.device
    with computing(formula.device):
        # In one piece a product has PyTorch's bits, so it is cut only to save temporaries.
        if device == formula.device and (host.slice_bytes() is None or not formula.sources):
            x = next(sweep.tiles(formula.shape))[1].of(formula)
            is_new = formula.makes_new_memory and x.is_contiguous() and not x.storage_offset()
            return x if is_new else x.clone(memory_format=torch.contiguous_format)
        out = torch.empty(formula.shape, dtype=formula.dtype, device=device)
        for rows, tile in sweep.tiles():
            out[rows, tile.columns] = tile.of(formula)
        return out
