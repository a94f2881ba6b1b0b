"""The gradient of a matrix: a sum of terms, in float32, that only a head's backward works out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from actnn.run.logits.matrices import Matrix, Tile
from actnn.run.logits.softmax import Probabilities
from actnn.saved.entry import Entry


class Term:
    key: Hashable  # terms with equal keys merge, so a loss for each sequence costs no more than one
    entries: Sequence[Entry] = ()

    def plus(self, other: Term) -> Term:
        raise NotImplementedError

    def tile(self, tile: Tile) -> Tensor:
        """In new memory."""
        raise NotImplementedError

    def add_to(self, total: Tensor, tile: Tile) -> None:
        total.add_(self.tile(tile))


class Scaled(Term):
    """A number for each row, times the probabilities if there are any."""

    def __init__(self, by_row: Tensor, probabilities: Probabilities | None = None) -> None:
        self.by_row, self.probabilities = by_row, probabilities
        self.key = "scaled", probabilities
        self.entries = probabilities.entries if probabilities else ()

    def plus(self, other: Term) -> Term:
        assert isinstance(other, Scaled)
        return Scaled(self.by_row + other.by_row, self.probabilities)

    def tile(self, tile: Tile) -> Tensor:
        if self.probabilities is None:
            return self.by_row[tile.rows].repeat(1, tile.shape[1])
        return self.probabilities.times(self.by_row, tile)


class Points(Term):
    """Zero but at some places, which may repeat."""

    key = "points"

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor) -> None:
        self.parts = rows, columns, values

    def plus(self, other: Term) -> Term:
        assert isinstance(other, Points)
        return Points(*map(torch.cat, zip(self.parts, other.parts, strict=True)))

    def tile(self, tile: Tile) -> Tensor:
        self.add_to(total := self.parts[2].new_zeros(tile.shape), tile)
        return total

    def add_to(self, total: Tensor, tile: Tile) -> None:
        """Those outside add 0 at the edge, since leaving them out would need a synchronisation."""
        (rows, columns, values), (height, width) = self.parts, tile.shape
        rows, columns = rows - tile.rows.start, columns - tile.columns.start
        row, column = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
        values = values.where((row == rows) & (column == columns), 0)
        total.view(-1).scatter_add_(0, column.add_(row, alpha=width), values)


class Chained(Term):
    """A gradient, taken back through one operator by `derive`."""

    def __init__(self, key: Hashable, derive: Callable[[Sum], Matrix], inner: Sum) -> None:
        self.key, self.derive, self.inner, self.entries = key, derive, inner, inner.entries
        self.matrix = derive(inner)

    def plus(self, other: Term) -> Term:
        assert isinstance(other, Chained)
        return Chained(self.key, self.derive, self.inner.plus(*other.inner.terms))

    def tile(self, tile: Tile) -> Tensor:
        return self.matrix.tile(tile).contiguous()


class Sum(Matrix):
    """The gradient of `of`."""

    dtype = torch.float32
    read: Tensor | None = None  # a column of flags: the rows that a loss has read, if not all
    _is_masked = False

    def __init__(self, of: Matrix, terms: Iterable[Term]) -> None:
        self.inherit([of])
        self.key, merged = object(), dict[Hashable, Term]()
        for term in terms:
            merged[term.key] = merged[term.key].plus(term) if term.key in merged else term
        self.terms = sorted(merged.values(), key=lambda term: isinstance(term, Points))
        self.entries = [*dict.fromkeys(entry for term in self.terms for entry in term.entries)]

    def plus(self, *terms: Term) -> Sum:
        return Sum(self, [*self.terms, *terms])

    def joined(self, other: Sum) -> Sum:
        total = self.plus(*other.terms)
        total.read = None if self.read is None or other.read is None else self.read | other.read
        return total

    def masked(self) -> Sum:
        """The other rows are 0 times something, which may not be finite."""
        masked = copy.copy(self)
        masked._is_masked = True
        return masked

    def tile(self, tile: Tile) -> Tensor:
        total = self.terms[0].tile(tile)
        for term in self.terms[1:]:
            term.add_to(total, tile)
        if self._is_masked and self.read is not None:
            total.masked_fill_(~self.read[tile.rows], 0)
        return total

    def row_sums(self) -> Tensor:
        if not isinstance(first := self.terms[0], Points):
            return super().row_sums()
        rows, _, values = first.parts
        return values.new_zeros(self.height).index_add_(0, rows, values)[:, None]
