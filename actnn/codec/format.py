"""A value and its tables in one buffer, and the terms that pack it and read it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actnn._torch.dispatch import dispatch_modes
from actnn.codec import operators
from actnn.codec.autocast import autocast_off
from actnn.codec.backends import backend_for
from actnn.codec.encoding import encode_general
from actnn.codec.general import Layout
from actnn.codec.group_widths import starts_of, widths_by_range
from actnn.codec.layout import (
    AS_THEY_ARE,
    BY_LENGTHS,
    BY_MOMENTS,
    BY_OWN_LENGTHS,
    GROUP,
    Rounding,
    Sample,
    ceil_div,
    flat,
    sections_of,
)
from actnn.codec.programs import terms, tiling
from actnn.codec.programs.inputs import Inputs, as_vector
from actnn.codec.programs.program import Program, program_for
from actnn.codec.programs.terms import Coding, Formula, Place, Term
from actnn.codec.scale_reference import LARGEST_SCALE, LEAST_LENGTH, LEAST_SCALE, sampled_rows

EXACT = 32  # the width of a value that is kept as it is, whatever its type
WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, EXACT)
# Where the outer axis comes from. The caller gives the last two, with their centres.
NO_AXIS, LENGTHS, SCALES, INVERSE_SCALES = range(4)
# What is read: the value itself, or the value as it was evened out for rounding.
VALUE, EVENED = range(2)

Vectors = tuple[Tensor | None, Tensor | None]  # shifts and factors
NO_VECTORS: Vectors = None, None
_SAMPLED_ROWS = 128
# Each thread block that measures columns finds the lengths of all sampled rows again.
_WIDEST_FOR_OWN_LENGTHS = 2048
_FLOAT = torch.float32


class Scheme(NamedTuple):
    """How a value is evened out and rounded: all of a format but its width."""

    elements: int
    dtype: torch.dtype
    outer: int = NO_AXIS
    channels: int = 0
    inner: int = 1
    has_columns: bool = False  # then it is a matrix of `channels` rows of `inner` elements
    rotate: bool = False
    rounding: Rounding = "dither"
    group: int = 0  # of the general format; 0 for the fast one
    per_group: bool = False  # each group has a width of its own
    bounds: tuple[float, float] | None = None  # values beyond these are packed as the bounds


def _aligned(size: int) -> int:
    return ceil_div(size, 16) * 16


class Format:
    """One packed layout: the outer axis, the columns, and the payload."""

    def __init__(self, scheme: Scheme, bits: int, device: torch.device) -> None:
        self.scheme, self.bits, self.device = scheme, bits, device
        count, dtype, outer, channels, inner, has_columns = scheme[:6]
        self._general = Layout(scheme.group) if scheme.group and bits != EXACT else None
        self.has_group_widths = scheme.per_group and 1 < bits < 8
        # An exact copy needs no scales that can be found again from its values.
        self._is_bare = bits == EXACT and outer <= LENGTHS
        self._outer, self._has_columns = (NO_AXIS, False) if self._is_bare else (outer, has_columns)
        self._scales_at = _aligned(4 * channels) if self._outer >= SCALES else 0
        self._columns_at = self._scales_at + _aligned(4 * channels) * bool(self._outer)
        self._payload_at = self._columns_at + _aligned(4 * inner) * self._has_columns
        if bits == EXACT:
            payload = count * dtype.itemsize
        elif self._general:
            payload = self._general.head_bytes(count) + self._general.code_bytes(count, bits)
        else:
            payload = sections_of(count, bits).end
        self._widths_at = self._payload_at + payload
        self.nbytes = self._widths_at + self.has_group_widths * ceil_div(count, GROUP)
        self._coding = Coding(count, bits, scheme.rounding == "dither", bool(scheme.rotate))
        self._finds_lengths = self._outer == LENGTHS and tiling.can_sum(inner, 1)
        self._sample = self._choose_sample()
        self.is_simple = not (self._general or self.has_group_widths)  # one program does it all
        # Every step packs and unpacks, so each program is found by its tensors' types alone.
        self._packing = functools.cache(self._pack_program)
        self._unpacking = functools.cache(self._unpack_program)

    def __repr__(self) -> str:
        return f"Format({self.scheme}, bits={self.bits}, nbytes={self.nbytes})"

    def pack(self, dense: Tensor, seed: int, axis: Vectors = NO_VECTORS) -> Tensor:
        """Return the buffer. `axis` has the outer centres and scales, if the scheme takes them."""
        inputs = Inputs((dense,))
        buffer = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        centres, sizes = axis if self._outer >= SCALES else NO_VECTORS
        if self._outer == SCALES:
            centres, sizes = self._tabled(axis, buffer)
        elif self._outer == LENGTHS and not self._finds_lengths:
            sizes = _lengths(flat(dense.detach()).view(-1, self.scheme.inner))
        centre_type = size_type = None
        if centres is not None:
            inputs.append(centres := as_vector(centres))
            centre_type = centres.dtype
        if sizes is not None:
            inputs.append(sizes := as_vector(sizes))
            size_type = sizes.dtype
        if self._has_columns:
            inputs.append(self._scale_columns(dense, centres, sizes, buffer))
        if self.is_simple:
            inputs.launch(self._packing(dense.dtype, centre_type, size_type), (buffer,), seed)
        else:
            evened = Format._evened_out, self, dense.dtype, centre_type, size_type
            self._fill(buffer, inputs, evened, seed)
        return buffer

    def pack_formula(self, inputs: Inputs, values: Formula, seed: int) -> Tensor:
        """Return the buffer of values that never exist in memory, for a scheme with no axis."""
        buffer = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        self._fill(buffer, Inputs(inputs), (_Evened, values), seed)
        return buffer

    def formula(
        self, inputs: Inputs, buffer: Tensor, stage: int, first: int = 0, count: int = 0
    ) -> Formula:
        """Return the values as a formula. Only the `count` elements from `first` on may be read."""
        if self._general:
            scheme, decoded = self.scheme, buffer.new_empty(count, dtype=_FLOAT)
            grids, codes = self._general.grids(
                buffer[self._payload_at :], scheme.elements, self.bits, scheme.rounding
            )
            operators.decode(*grids, codes, first, decoded)
            return Format._restored, self, inputs.dense(decoded, first), inputs.slot(buffer), stage
        slot, starts = inputs.slot(buffer), None
        if self.has_group_widths:
            starts = inputs.slot(starts_of(buffer[self._widths_at :]))
        return Format._value, self, slot, stage, starts

    def unpack(self, buffer: Tensor, out: Tensor, first: int = 0) -> None:
        """Fill the dense `out` in memory order from `first`, where a group must start."""
        count = out.numel()
        if self.is_simple:
            Inputs((buffer,)).launch(self._unpacking(out.dtype, first, first + count), (out,))
        else:
            value = self.formula(inputs := Inputs(), buffer, VALUE, first, count)
            inputs.run((terms.store_finite, value, out.dtype), first, first + count, out)

    def formula_in(self, slot: int) -> Formula:
        """Return `formula` without a tensor, if the format `is_simple`."""
        assert self.is_simple
        return Format._value, self, slot, VALUE, None

    def usual_programs(self) -> tuple[Program, Program]:
        """Return the programs that pack and unpack the whole value, if the format `is_simple`.

        Statistics are taken to be float32, as they are on a GPU.
        """
        count, dtype = self.scheme[:2]
        centre_type = _FLOAT if self._outer >= SCALES else None
        size_type = _FLOAT if self._outer and not self._finds_lengths else None
        return self._packing(dtype, centre_type, size_type), self._unpacking(dtype, 0, count)

    def repack(self, buffer: Tensor, bits: int, seed: int) -> tuple[Format, Tensor]:
        """Return the same values at another width, with the same tables."""
        scheme = self.scheme
        other, inputs = format_for(scheme, bits, self.device), Inputs()
        if self._is_bare:
            return other, other.pack(self.exact_values(buffer), seed)
        repacked = buffer.new_empty(other.nbytes)
        repacked[: other._payload_at] = buffer[: other._payload_at]
        value = self.formula(inputs, buffer, VALUE if bits == EXACT else EVENED, 0, scheme.elements)
        other._fill(repacked, inputs, (_Evened, value), seed)
        return other, repacked

    def exact_values(self, buffer: Tensor) -> Tensor:
        """Return a flat view of the values, if the width is `EXACT`."""
        return buffer[self._payload_at :].view(self.scheme.dtype)

    # ---- Packing

    def _pack_program(self, *types: torch.dtype | None) -> Program:
        """`types` are those of the values and of any centres and sizes, as in `_evened_out`."""
        tensors = sum(each is not None for each in types) + self._has_columns + 1
        formula = self._written((Format._evened_out, self, *types), self._coding)
        return program_for(formula, tensors, 1, 0, self.scheme.elements)

    def _tabled(self, axis: Vectors, buffer: Tensor) -> Vectors:
        """Write given centres and scales, made safe. Return those centres and inverse scales.

        A launch of its own does that once for each channel, where packing would for each run.
        """
        inputs, channels = Inputs(), self.scheme.channels
        centre = (terms.number, 0) if axis[0] is None else inputs.vector(axis[0], 1)
        size = (terms.number, 1) if axis[1] is None else inputs.vector(axis[1], 1)
        centres = torch.empty(channels, dtype=_FLOAT, device=self.device)
        factors = torch.empty_like(centres)
        inputs.run((Format._safe_scales, self, centre, size), 0, channels, buffer, centres, factors)
        return centres, factors

    def _safe_scales(self, centre: Term, size: Term) -> list[Term]:
        centre, scale = map(terms.finite_or_one, (centre, terms.clamp(size, LEAST_SCALE)))
        places = (centre, -1, 0), (scale, -1, self._scales_at), (centre, -2, 0), (1 / scale, -3, 0)
        return [terms.store(x, _FLOAT, slot, at) for x, slot, at in places]

    def _choose_sample(self) -> Sample:
        rows, width = self.scheme.channels, self.scheme.inner
        step = rows // (2 * _SAMPLED_ROWS) * 2 + 1  # odd, to walk through all positions
        how = BY_MOMENTS if self._outer >= SCALES else BY_LENGTHS if self._outer else AS_THEY_ARE
        moment_step = step
        if self._finds_lengths:
            how, moment_step = BY_OWN_LENGTHS if width <= _WIDEST_FOR_OWN_LENGTHS else how, 1
        return Sample(ceil_div(rows, step), width, step, moment_step, how, self._columns_at)

    def _scale_columns(
        self, dense: Tensor, centres: Tensor | None, sizes: Tensor | None, buffer: Tensor
    ) -> Tensor:
        """Fill the columns' table from some rows. Return their centres and inverse scales."""
        sample, scheme = self._sample, self.scheme
        # The kernel reads through raw pointers, before the program checks the same tensors.
        is_safe = dense.numel() == scheme.elements and dense.device == buffer.device
        if sizes is not None:
            is_safe &= sizes.numel() == scheme.channels and sizes.device == buffer.device
            if centres is not None:
                is_safe &= centres.numel() == scheme.channels and centres.device == buffer.device
                centres = centres if centres.dtype is sizes.dtype else centres.to(sizes.dtype)
        elif sample.how == BY_LENGTHS:
            sizes = _lengths(sampled_rows(dense, sample))
        elif sample.how == BY_MOMENTS:
            raise ValueError(f"{scheme} needs the inverse scales of its rows")
        wide = torch.empty(2 * sample.width, dtype=_FLOAT, device=self.device)
        if is_safe and not dispatch_modes():
            backend_for(self.device).scale_columns(dense, centres, sizes, buffer, wide, sample)
        else:
            centres, sizes = (x if x is None else flat(x.detach()) for x in (centres, sizes))
            operators.scale_columns(flat(dense.detach()), centres, sizes, buffer, wide, sample)
        return wide

    def _evened_out(
        self, dtype: torch.dtype, centre_type: torch.dtype | None, size_type: torch.dtype | None
    ) -> _Evened:
        """The slots hold the values, then those that exist of the centres, sizes and columns."""
        scheme, slots, entries = self.scheme, itertools.count(), []
        x = given = terms.dense(next(slots), 0, dtype)
        if scheme.bounds:
            x = terms.clamp(x, *scheme.bounds)
        centre, size = (
            terms.vector(next(slots), 0, each, scheme.channels, scheme.inner) if each else None
            for each in (centre_type, size_type)
        )
        if self._outer == LENGTHS:
            if size:
                scale = terms.clamp(terms.finite_or_one(size), LEAST_LENGTH, LARGEST_SCALE)
                factor = terms.reciprocal(scale)
            else:
                squares = terms.row_sum(scheme.inner, x, x)
                squares = terms.finite_or_one(terms.clamp(squares, LEAST_LENGTH**2))
                factor = terms.inverse_sqrt(squares)
                scale = squares * factor
            x, entries = x * factor, [(scale, self._scales_at)]
        elif self._outer == SCALES:  # `_tabled` has written their tables
            assert centre is not None
            assert size is not None
            x = terms.standardize(x, centre, size)
        elif self._outer:  # a NaN among a norm's statistics stays, and so reaches the gradient
            centre = centre or terms.number(0)
            factor = terms.clamp(size or terms.number(1), 1 / LARGEST_SCALE, 1 / LEAST_SCALE)
            x = terms.standardize(x, centre, factor)
            entries = [(centre, 0), (terms.reciprocal(factor), self._scales_at)]
        tables = [
            terms.table(value, Place(-1, at), scheme.channels, scheme.inner)
            for value, at in entries
        ]
        if self._has_columns:
            width, columns = scheme.inner, next(slots)
            x = terms.standardize(
                x, *(terms.vector(columns, at, _FLOAT, width, 1) for at in (0, 4 * width))
            )
        return _Evened(given if self.bits == EXACT else x, tables)

    def _written(self, evened: Formula, coding: Coding) -> Formula:
        if self.bits == EXACT:
            return _Evened.stored, evened, self.scheme.dtype, -1, self._payload_at
        return _Evened.packed, evened, self._payload_at, coding

    def _fill(self, buffer: Tensor, inputs: Inputs, evened: Formula, seed: int) -> None:
        count, at, coding = self.scheme.elements, self._payload_at, self._coding
        if self._general:
            values = buffer.new_empty(count, dtype=_FLOAT)
            inputs.run((_Evened.stored, evened, _FLOAT, -2, 0), 0, count, buffer, values)
            with autocast_off(self.device):
                buffer[at:] = encode_general(
                    values, self.bits, seed, self.scheme.rounding, self._general
                ).payload
            return None
        if self.has_group_widths:  # they follow from the ranges, which one bit shows as well as any
            inputs.run(self._written(evened, coding._replace(bits=1)), 0, count, buffer, seed=seed)
            widths = buffer[self._widths_at :] = widths_by_range(buffer[at:], count, 1, self.bits)
            coding = coding._replace(starts=inputs.slot(starts_of(widths)))
        inputs.run(self._written(evened, coding), 0, count, buffer, seed=seed)

    # ---- Reading

    def _unpack_program(self, dtype: torch.dtype, first: int, stop: int) -> Program:
        # In an exact copy an infinity is the value's own, and not the work of noise.
        store = terms.store if self.bits == EXACT else terms.store_finite
        return program_for((store, self.formula_in(0), dtype), 2, 1, first, stop)

    def _value(self, slot: int, stage: int, starts: int | None) -> Term:
        if self.bits != EXACT:
            coded = terms.codes(slot, self._payload_at, self._coding._replace(starts=starts))
            return self._restored(coded, slot, stage)
        x = terms.dense(slot, self._payload_at, self.scheme.dtype)
        if stage == VALUE:
            return x
        centre, scale = self._outer_terms(slot)
        x = terms.standardize(x, centre, 1 / scale)
        if self._has_columns:
            centre, scale = self._column_terms(slot)
            x = (x - centre) / scale
        return x

    def _restored(self, x: Term, slot: int, stage: int) -> Term:
        if stage == EVENED:
            return x
        if self._has_columns:
            centre, scale = self._column_terms(slot)
            x = terms.multiply_add(x, scale, centre)
        if not self._outer:
            return x
        centre, scale = self._outer_terms(slot)
        return x * scale if self._outer == LENGTHS else terms.multiply_add(x, scale, centre)

    def _outer_terms(self, slot: int) -> list[Term]:
        """Return the centres and the scales."""
        return [
            terms.vector(slot, at, _FLOAT, self.scheme.channels, self.scheme.inner)
            for at in (0, self._scales_at)
        ]

    def _column_terms(self, slot: int) -> list[Term]:
        """Return the centres and the scales, which share their words."""
        scale = terms.vector(slot, self._columns_at, _FLOAT, self.scheme.inner, 1)
        return [terms.low_half(scale), scale]


class _Evened(NamedTuple):
    """What goes into a payload, and the tables that are written on the way."""

    values: Term
    tables: Sequence[Term] = ()

    def stored(self, dtype: torch.dtype, slot: int, at: int) -> list[Term]:
        return [*self.tables, terms.store(self.values, dtype, slot, at)]

    def packed(self, at: int, coding: Coding) -> list[Term]:
        return [*self.tables, terms.pack(self.values, -1, at, coding)]


def _lengths(matrix: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(matrix, dim=1, dtype=_FLOAT)
    return lengths


format_for = functools.lru_cache(maxsize=2048)(Format)
