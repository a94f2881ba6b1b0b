"""The terms that write a format's buffer and read it. See format.py for the buffer's parts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from actnn.codec.programs import terms
from actnn.codec.programs.terms import Coding, Place, Term
from actnn.codec.scale_reference import LARGEST_SCALE, LEAST_LENGTH, LEAST_SCALE

EXACT = 32  # the width of a value that is kept as it is, whatever its type
# Where the outer axis comes from. The caller gives the last two, with their centres.
NO_AXIS, LENGTHS, SCALES, INVERSE_SCALES = range(4)
# What is read: the value itself, or the value as it was evened out for rounding.
VALUE, EVENED = range(2)
_FLOAT = torch.float32


class Evened(NamedTuple):
    """What goes into a payload, and the tables that are written on the way."""

    values: Term
    tables: Sequence[Term] = ()

    def stored(self, dtype: torch.dtype, slot: int, at: int) -> list[Term]:
        return [*self.tables, terms.store(self.values, dtype, slot, at)]

    def packed(self, at: int, coding: Coding) -> list[Term]:
        return [*self.tables, terms.pack(self.values, -1, at, coding)]


class FormatTerms(NamedTuple):
    """All that programs must know of a format. What follows from its length is `Varying`."""

    dtype: torch.dtype
    coding: Coding
    bounds: tuple[float, float] | None
    outer: int
    channels: int
    inner: int
    has_columns: bool
    scales_at: int
    columns_at: int
    payload_at: int

    def safe_scales(self, centre: Term, size: Term) -> list[Term]:
        """Write given centres and scales to the buffer, and their inverses beside it."""
        centre, scale = map(terms.finite_or_one, (centre, terms.clamp(size, LEAST_SCALE)))
        places = (centre, -1, 0), (scale, -1, self.scales_at), (centre, -2, 0), (1 / scale, -3, 0)
        return [terms.store(x, _FLOAT, slot, at) for x, slot, at in places]

    def evened_out(
        self, dtype: torch.dtype, centre_type: torch.dtype | None, size_type: torch.dtype | None
    ) -> Evened:
        """The slots hold the values, then those that exist of the centres, sizes and columns."""
        slots, entries = itertools.count(), []
        x = given = terms.dense(next(slots), 0, dtype)
        if self.bounds:
            x = terms.clamp(x, *self.bounds)
        centre, size = (
            terms.vector(next(slots), 0, each, self.channels, self.inner) if each else None
            for each in (centre_type, size_type)
        )
        if self.outer == LENGTHS:
            if size:
                scale = terms.clamp(terms.finite_or_one(size), LEAST_LENGTH, LARGEST_SCALE)
                factor = terms.reciprocal(scale)
            else:
                squares = terms.row_sum(self.inner, x, x)
                squares = terms.finite_or_one(terms.clamp(squares, LEAST_LENGTH**2))
                factor = terms.inverse_sqrt(squares)
                scale = squares * factor
            x, entries = x * factor, [(scale, self.scales_at)]
        elif self.outer == SCALES:  # `safe_scales` has written their tables
            assert centre is not None
            assert size is not None
            x = terms.standardize(x, centre, size)
        elif self.outer:  # a NaN among a norm's statistics stays, and so reaches the gradient
            centre = centre or terms.number(0)
            factor = terms.clamp(size or terms.number(1), 1 / LARGEST_SCALE, 1 / LEAST_SCALE)
            x = terms.standardize(x, centre, factor)
            entries = [(centre, 0), (terms.reciprocal(factor), self.scales_at)]
        tables = [
            terms.table(value, Place(-1, at), self.channels, self.inner) for value, at in entries
        ]
        if self.has_columns:
            width, columns = self.inner, next(slots)
            x = terms.standardize(
                x, *(terms.vector(columns, at, _FLOAT, width, 1) for at in (0, 4 * width))
            )
        return Evened(given if self.coding.bits == EXACT else x, tables)

    def value(self, slot: int, stage: int, starts: int | None) -> Term:
        """Read the buffer in `slot`. `starts` is the slot of the groups' widths, if they differ."""
        if self.coding.bits != EXACT:
            coded = terms.codes(slot, self.payload_at, self.coding._replace(starts=starts))
            return self.restored(coded, slot, stage)
        x = terms.dense(slot, self.payload_at, self.dtype)
        if stage == VALUE:
            return x
        centre, scale = self._outer_terms(slot)
        x = terms.standardize(x, centre, 1 / scale)
        if self.has_columns:
            centre, scale = self._column_terms(slot)
            x = (x - centre) / scale
        return x

    def restored(self, x: Term, slot: int, stage: int) -> Term:
        """Undo the evening out, by the tables of the buffer in `slot`."""
        if stage == EVENED:
            return x
        if self.has_columns:
            centre, scale = self._column_terms(slot)
            x = terms.multiply_add(x, scale, centre)
        if not self.outer:
            return x
        centre, scale = self._outer_terms(slot)
        return x * scale if self.outer == LENGTHS else terms.multiply_add(x, scale, centre)

    def _outer_terms(self, slot: int) -> list[Term]:
        """Return the centres and the scales."""
        places = 0, self.scales_at
        return [terms.vector(slot, at, _FLOAT, self.channels, self.inner) for at in places]

    def _column_terms(self, slot: int) -> list[Term]:
        """Return the centres and the scales, which share their words."""
        scale = terms.vector(slot, self.columns_at, _FLOAT, self.inner, 1)
        return [terms.low_half(scale), scale]
