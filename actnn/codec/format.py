"""A value and its tables in one buffer, and the launches that pack it and read it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from actnn._torch.dispatch import dispatch_modes
from actnn.codec import operators
from actnn.codec.autocast import autocast_off
from actnn.codec.backends import backend_for
from actnn.codec.encoding import encode_general
from actnn.codec.format_terms import (
    EVENED,
    EXACT,
    LENGTHS,
    NO_AXIS,
    SCALES,
    VALUE,
    Evened,
    FormatTerms,
)
from actnn.codec.general import Layout
from actnn.codec.group_widths import starts_of, widths_by_range
from actnn.codec.layout import (
    AS_THEY_ARE,
    BY_LENGTHS,
    BY_MOMENTS,
    BY_OWN_LENGTHS,
    GROUP,
    NARROW_ROWS,
    Rounding,
    Sample,
    ceil_div,
    flat,
    sections_of,
)
from actnn.codec.programs import terms, tiling
from actnn.codec.programs.inputs import Inputs, as_vector
from actnn.codec.programs.program import Program, program_for
from actnn.codec.programs.terms import Coding, Formula, Varying
from actnn.codec.scale_reference import sampled_rows

WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, EXACT)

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
        assert outer or not has_columns or inner < NARROW_ROWS, scheme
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
        coding = Coding(Varying(count), bits, scheme.rounding == "dither", bool(scheme.rotate))
        places = map(Varying, (self._scales_at, self._columns_at, self._payload_at))
        axes = self._outer, Varying(channels), inner, self._has_columns
        self._terms = FormatTerms(dtype, coding, scheme.bounds, *axes, *places)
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
            evened = FormatTerms.evened_out, self._terms, dense.dtype, centre_type, size_type
            self._fill(buffer, inputs, evened, seed)
        return buffer

    def pack_formula(self, inputs: Inputs, values: Formula, seed: int) -> Tensor:
        """Return the buffer of values that never exist in memory, for a scheme with no axis."""
        buffer = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        self._fill(buffer, Inputs(inputs), (Evened, values), seed)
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
            return (
                FormatTerms.restored,
                self._terms,
                inputs.dense(decoded, first),
                inputs.slot(buffer),
                stage,
            )
        slot, starts = inputs.slot(buffer), None
        if self.has_group_widths:
            starts = inputs.slot(starts_of(buffer[self._widths_at :]))
        return FormatTerms.value, self._terms, slot, stage, starts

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
        return FormatTerms.value, self._terms, slot, VALUE, None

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
        other._fill(repacked, inputs, (Evened, value), seed)
        return other, repacked

    def exact_values(self, buffer: Tensor) -> Tensor:
        """Return a flat view of the values, if the width is `EXACT`."""
        return buffer[self._payload_at :].view(self.scheme.dtype)

    # ---- Packing

    def _pack_program(self, *types: torch.dtype | None) -> Program:
        """`types` are those of the values and of any centres and sizes, as in `evened_out`."""
        tensors = sum(each is not None for each in types) + self._has_columns + 1
        formula = self._written((FormatTerms.evened_out, self._terms, *types), self._terms.coding)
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
        inputs.run(
            (FormatTerms.safe_scales, self._terms, centre, size),
            0,
            channels,
            buffer,
            centres,
            factors,
        )
        return centres, factors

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
        if dense.numel() < scheme.elements:
            raise ValueError(f"the values are truncated: {dense.numel()} are too few for {scheme}")
        is_safe = dense.device == buffer.device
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
            rows = flat(dense.detach()).unfold(0, sample.width, sample.step * sample.width)
            operators.scale_columns(rows, centres, sizes, buffer, wide, sample)
        return wide

    def _written(self, evened: Formula, coding: Coding) -> Formula:
        if self.bits == EXACT:
            return Evened.stored, evened, self.scheme.dtype, -1, self._terms.payload_at
        return Evened.packed, evened, self._terms.payload_at, coding

    def _fill(self, buffer: Tensor, inputs: Inputs, evened: Formula, seed: int) -> None:
        count, at, coding = self.scheme.elements, self._payload_at, self._terms.coding
        if self._general:
            values = buffer.new_empty(count, dtype=_FLOAT)
            inputs.run((Evened.stored, evened, _FLOAT, -2, 0), 0, count, buffer, values)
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


def _lengths(matrix: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(matrix, dim=1, dtype=_FLOAT)
    return lengths


format_for = functools.lru_cache(maxsize=2048)(Format)
