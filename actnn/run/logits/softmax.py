"""One sweep for all that softmax needs of each row, and the probabilities for backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.checkpoints import must_stand_down
from actnn.codec.programs import terms
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.terms import Term
from actnn.plan.heads import keeps_probabilities
from actnn.rules import styles
from actnn.rules.rule import Pieces
from actnn.run.logits.matrices import Matrix, Tile
from actnn.run.storing import pack_pieces
from actnn.saved.entry import Entry
from actnn.saved.reading import Kept
from actnn.tape import Kind

_LOWEST = torch.finfo(torch.float32).min  # a shift for rows that are all -inf


class Statistics(NamedTuple):
    """Each is a column."""

    largest: Tensor
    likeliest: Tensor
    total: Tensor  # of exp(x - largest)

    def logsumexp(self) -> Tensor:
        return torch.where(self.largest.isinf(), self.largest, self.largest + self.total.log())


def _exponential(x: Term, shift: Term, *factor: Term) -> Term:
    return terms.exp(x - shift) * (factor[0] if factor else 1)


def _exponentials(x: Tensor, *columns: Tensor) -> Tensor:
    """exp(x - shift) * factor, in one launch and in new memory of float32."""
    inputs, out = Inputs(), x.new_empty(x.shape, dtype=torch.float32)
    vectors = (inputs.vector(each, x.shape[1]) for each in columns)
    formula = _exponential, inputs.dense(x.contiguous()), *vectors
    inputs.run((terms.store, formula, out.dtype), 0, out.numel(), out)
    return out


class _Piece(NamedTuple):
    """One tile's own statistics."""

    rows: slice
    columns: slice
    statistics: Statistics


def _sweep(logits: Matrix, bands: list[list[_Piece]]) -> Iterator[Tensor]:
    """Yields each tile's exponentials, and adds its statistics to `bands`."""
    for band in logits.bands():
        bands.append([])
        for tile in band:
            x = logits.tile(tile)
            tile.products.clear()
            largest, likeliest = x.max(1, keepdim=True)
            largest = largest.float()
            x = _exponentials(x, largest.clamp(min=_LOWEST))
            found = Statistics(largest, likeliest, x.sum(1, keepdim=True))
            bands[-1].append(_Piece(tile.rows, tile.columns, found))
            yield x
            del x


def _combined(band: list[_Piece]) -> Statistics:
    columns = zip(*(piece.statistics for piece in band), strict=True)
    largests, places, totals = (torch.cat(each, 1) for each in columns)
    largest, nth = largests.max(1, keepdim=True)
    total = (totals * (largests - largest.clamp(min=_LOWEST)).exp()).sum(1, keepdim=True)
    return Statistics(largest, places.gather(1, nth) + nth * band[0].columns.stop, total)


class Probabilities:
    """The softmax of a matrix: computed again, or unpacked from its tiles."""

    def __init__(self, logits: Matrix, statistics: Statistics) -> None:
        self.logits, self.statistics = logits, statistics
        self.packed: list[tuple[_Piece, Kept]] = []

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.packed[0][1].entries if self.packed else ()

    def times(self, by_row: Tensor, tile: Tile) -> Tensor:
        """In new memory of float32."""
        largest = self.statistics.largest[tile.rows]
        factor = by_row[tile.rows] / self.statistics.total[tile.rows]
        if not self.packed:
            return _exponentials(self.logits.tile(tile), largest, factor)
        out = None
        for (rows, columns, own), kept in self.packed:
            down, across = _overlap(rows, tile.rows), _overlap(columns, tile.columns)
            if down is None or across is None:
                continue
            (own_rows, new_rows), (own_columns, new_columns) = down, across
            x = kept.load(tile.context).float().scatter_(1, own.likeliest, 1.0)
            x = x[own_rows, own_columns]
            x.mul_((own.largest[own_rows] - largest[new_rows]).exp_().mul_(factor[new_rows]))
            if x.shape == tile.shape:
                return x.contiguous()
            out = x.new_empty(tile.shape) if out is None else out
            out[new_rows, new_columns] = x
        assert out is not None
        return out


def _overlap(a: slice, b: slice) -> tuple[slice, slice] | None:
    """Counted from the start of each."""
    start, stop = max(a.start, b.start), min(a.stop, b.stop)
    if start >= stop:
        return None
    return slice(start - a.start, stop - a.start), slice(start - b.start, stop - b.start)


def _is_worth_packing(logits: Matrix) -> bool:
    """Only while the step is open, since a controller must account for what is packed."""
    head = logits.heads[0]
    step, depth, itemsize = head.step, head.x.shape[-1], head.x.element_size()
    has_budget = step.has_budget or step.form.peak_budget is not None
    if not (logits.is_affine and step.is_open) or has_budget or must_stand_down():
        return False
    bits = step.next_width(head.module, head.row.operator)
    return keeps_probabilities(depth, itemsize, bits, head.hardware)


def probabilities_of(logits: Matrix, has_backward: bool) -> Probabilities:
    """The head remembers the statistics, but only the graph holds what is packed."""
    if has_backward:
        logits.heads[0].row.plain_bytes = logits.height * logits.width * logits.dtype.itemsize
    logits = logits.narrowest
    head, bands, kept = logits.heads[0], list[list[_Piece]](), list[Kept]()

    head.has_softmax = True

    def compute() -> Statistics:
        tiles = _sweep(logits, bands)
        if has_backward and _is_worth_packing(logits):
            # A row's largest would set the range of its group, and it is known to be 1.
            others = (x.scatter_(1, bands[-1][-1].statistics.likeliest, 0.0) for x in tiles)
            elements, style = logits.height * logits.width, styles.uneven_probabilities
            pieces = Pieces(others, elements, head.x.dtype, style)
            kept.extend(pack_pieces(head.step, head.row, Kind.UNEVEN, pieces))
        else:
            for x in tiles:
                del x
        return Statistics(*map(torch.cat, zip(*map(_combined, bands), strict=True)))

    statistics, key = logits.reduced("statistics", compute), ("probabilities", logits.key)
    found: Probabilities | None = head.results[key]() if key in head.results else None
    if found is None:
        found = Probabilities(logits, statistics)
        found.packed = [*zip((piece for band in bands for piece in band), kept, strict=False)]
        head.results[key] = weakref.ref(found)
    return found


class Normalized(Matrix):
    """softmax or log_softmax of each row."""

    def __init__(
        self, source: Matrix, statistics: Statistics, function: Callable[..., Tensor]
    ) -> None:
        self.inherit([source])
        self.source, self.function, self.dtype = source, function, source.dtype
        self.key, self.is_affine = (function, source.key), False
        self._largest, self._log_total = statistics.largest, statistics.total.log()

    def _of(self, x: Tensor, largest: Tensor, log_total: Tensor) -> Tensor:
        x = (x - largest).sub_(log_total)
        return (x.exp_() if self.function is F.softmax else x).to(self.dtype)

    def tile(self, tile: Tile) -> Tensor:
        if tile.is_final:
            rows = Tile(tile.rows, slice(0, self.width), tile.context, True, tile.products)
            return self.function(self.source.tile(rows), 1)[:, tile.columns]
        x = self.source.narrowest.tile(tile)
        return self._of(x, self._largest[tile.rows], self._log_total[tile.rows])

    def _at(self, rows: Tensor, columns: Tensor) -> Tensor:
        x = self.source.narrowest.at(rows, columns)
        return self._of(x, self._largest[rows, 0], self._log_total[rows, 0])
