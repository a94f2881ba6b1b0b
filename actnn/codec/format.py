"""A value and its tables in one buffer, packed or read by one prepared native call.

Where a dispatch mode must see the kernels, or no native call covers the format, the same steps go
through the operators one by one. buffers.h has them in C.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from actnn._torch.dispatch import dispatch_modes
from actnn.codec import operators
from actnn.codec.autocast import autocast_off
from actnn.codec.axes import finish_into, mapped
from actnn.codec.backends import backend_for
from actnn.codec.encoding import encode, encode_general
from actnn.codec.general import Layout
from actnn.codec.layout import (
    COPY,
    DTYPES,
    GROUP,
    INVERT,
    SCALES,
    Axis,
    Rounding,
    Table,
    ceil_div,
    flat,
    sections_of,
)
from actnn.codec.native import Native
from actnn.codec.noise import replay_salt
from actnn.codec.packed import Packed, unpack_into
from actnn.cpp_extension.loader import KEEP_JOB, LAYOUT, REBUILD_JOB

EXACT = 32  # the width of a value that is kept as it is, whatever its type
WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, EXACT)
NO_AXIS, LENGTHS = 0, 1  # beside SCALES and INVERSE_SCALES, which the caller gives

Vectors = tuple[Tensor | None, Tensor | None]  # shifts and factors
NO_VECTORS: Vectors = None, None
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class Scheme(NamedTuple):
    """How a value is evened out and rounded: all of a format but its width."""

    elements: int
    dtype: torch.dtype
    outer: int = NO_AXIS  # where the outer axis comes from
    channels: int = 0
    inner: int = 1
    has_columns: bool = False  # then it is a matrix of `channels` rows of `inner` elements
    rotate: bool = False
    rounding: Rounding = "dither"
    affine_channels: int = 0  # of a norm's bias and weight
    affine_inner: int = 1
    group: int = 0  # of the general format; 0 for the fast one
    per_group: bool = False  # each group has a width of its own


def _aligned(size: int) -> int:
    return ceil_div(size, 16) * 16


def _alike(vectors: Vectors) -> tuple[Vectors, int]:
    """Contiguous and of one type, with the code of that type."""
    a, b = vectors
    if a is None or b is None:
        one = b if a is None else a
        if one is None:
            return vectors, 0
        if one.dtype in _DTYPE_CODES and one.is_contiguous():
            return vectors, _DTYPE_CODES[one.dtype]
    elif a.dtype is b.dtype and a.dtype in _DTYPE_CODES and a.is_contiguous() and b.is_contiguous():
        return vectors, _DTYPE_CODES[a.dtype]
    a, b = (None if x is None else x.detach().float().contiguous() for x in vectors)
    return (a, b), 0


def _fill(tables: list[Table]) -> None:
    if tables:
        operators.fill_tables(*map(list, zip(*tables, strict=True)))


class Format:
    """One packed layout, with its sizes, offsets and the kernels' arguments worked out."""

    def __init__(self, scheme: Scheme, bits: int, device: torch.device) -> None:
        self.scheme, self.bits, self.device = scheme, bits, device
        count, dtype, outer, channels, inner, has_columns, rotate, rounding, *affine = scheme[:10]
        self._general = Layout(scheme.group) if scheme.group else None
        self.has_group_widths = scheme.per_group and 1 < bits < 8
        # An exact copy needs no scales that can be found again from its values.
        self._is_bare = bits == EXACT and outer == LENGTHS
        if self._is_bare:
            outer, channels, has_columns = 0, 0, False
        self._columns_at = _aligned(channels * (4 if outer == LENGTHS else 8))
        self._affine_at = self._columns_at + _aligned(4 * inner * has_columns)
        self._payload_at = self._affine_at + _aligned(8 * scheme.affine_channels)
        if bits == EXACT:
            payload = count * dtype.itemsize
        elif self._general:
            payload = self._general.head_bytes(count) + self._general.code_bytes(count, bits)
        else:
            payload = sections_of(count, bits).end + self.has_group_widths * ceil_div(count, GROUP)
        self.nbytes = self._payload_at + payload
        self._is_fast = not (bits == EXACT or self._general or self.has_group_widths)
        self._native: Native | None = None
        self._is_cuda = device.type == "cuda"
        self._scratch = 2 * channels + (2 * inner + 2) * has_columns
        self._reads_scratch = outer == LENGTHS or has_columns
        kinds = _DTYPE_CODES[dtype], bits, rounding == "dither", rotate, outer, has_columns
        offsets = self._columns_at, self._affine_at, self._payload_at, self.nbytes
        self._layout = LAYOUT.pack(count, *kinds, channels, inner, *affine, *offsets)

    def __repr__(self) -> str:
        return f"Format({self.scheme}, bits={self.bits}, nbytes={self.nbytes})"

    def pack(
        self, dense: Tensor, seed: int, axis: Vectors = NO_VECTORS, affine: Vectors = NO_VECTORS
    ) -> Tensor:
        """The buffer. `axis` has the outer centres and scales, if the scheme has them given."""
        axis_dtype = affine_dtype = 0
        if axis is not NO_VECTORS:
            (axis, axis_dtype), (affine, affine_dtype) = _alike(axis), _alike(affine)
        native = None if dispatch_modes() else self._native or self._find_native()
        if native is None:
            with autocast_off(self.device):
                return self._pack_in_steps(flat(dense.detach()), seed, axis, affine)
        buffer = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        scratch = self._new_scratch() if native.needs_scratch and self._scratch else None
        salt = replay_salt(self.device) if self._is_cuda else None
        (centres, scales), (bias, weight) = axis, affine
        job = KEEP_JOB.pack(
            buffer.data_ptr(),
            self.nbytes,
            0 if scratch is None else scratch.data_ptr(),
            dense.data_ptr(),
            seed & 0xFFFFFFFFFFFFFFFF,
            0 if salt is None else salt.data_ptr(),
            0 if centres is None else centres.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            axis_dtype,
            affine_dtype,
        )
        if status := native.library.kernels["keep"](native.launch(), self._layout, job):
            raise native.library.error("keep", status)
        return buffer

    def unpack(
        self,
        buffer: Tensor,
        out: Tensor,
        first: int = 0,
        add: bool = False,
        mask: Tensor | None = None,
        affine: bool = False,
    ) -> None:
        """Fills the dense `out`, or adds to it, in memory order from `first`, a group's start.

        With `affine`, the norm's bias and weight apply in place of the outer axis. `mask` covers
        the whole value, and zeroes the result where it is clear.
        """
        native = None if dispatch_modes() else self._native or self._find_native()
        if native is None:
            return self._unpack_in_steps(buffer, flat(out), first, add, mask, affine)
        scratch = self._new_scratch() if native.needs_scratch and self._reads_scratch else None
        job = REBUILD_JOB.pack(
            buffer.data_ptr(),
            buffer.nbytes,
            0 if scratch is None else scratch.data_ptr(),
            out.data_ptr(),
            first,
            first + out.numel(),
            0 if mask is None else mask.data_ptr(),
            0 if mask is None else mask.nbytes,
            add,
            affine,
        )
        if status := native.library.kernels["rebuild"](native.launch(), self._layout, job):
            raise native.library.error("rebuild", status)

    def repack(
        self, buffer: Tensor, bits: int, seed: int, per_group: bool = True
    ) -> tuple[Format, Tensor]:
        """The same values at another width, with the same tables."""
        scheme = self.scheme if per_group else self.scheme._replace(per_group=False)
        other = format_for(scheme, bits, self.device)
        if self.bits == EXACT:
            values = self.exact_values(buffer)
        else:
            values = buffer.new_empty(self.scheme.elements, dtype=self.scheme.dtype)
            self.unpack(buffer, values)
        if self._is_bare:
            return other, other.pack(values, seed)
        repacked = buffer.new_empty(other.nbytes)
        repacked[: self._payload_at] = buffer[: self._payload_at]
        other._fill_payload(repacked, values, seed)
        return other, repacked

    def exact_values(self, buffer: Tensor) -> Tensor:
        """A flat view, at the width `EXACT`."""
        return buffer[self._payload_at :].view(self.scheme.dtype)

    def _find_native(self) -> Native | None:
        backend = backend_for(self.device) if self._is_fast else None
        self._native = backend if isinstance(backend, Native) else None
        return self._native

    def _new_scratch(self) -> Tensor:
        return torch.empty(self._scratch, dtype=torch.float32, device=self.device)

    def _axes(self, buffer: Tensor) -> list[Axis]:
        """The outer one and the columns, as they are stored."""
        scheme, axes = self.scheme, []
        if self._is_bare:
            return []
        if scheme.outer:
            dtype = torch.bfloat16 if scheme.outer == LENGTHS else torch.float32
            axes.append(Axis(_table(buffer, 0, scheme.channels, dtype), scheme.inner))
        if scheme.has_columns:
            axes.append(Axis(_table(buffer, self._columns_at, scheme.inner, torch.bfloat16), 1))
        return axes

    def _affine(self, buffer: Tensor) -> Axis:
        table = _table(buffer, self._affine_at, self.scheme.affine_channels, torch.float32)
        return Axis(table, self.scheme.affine_inner)

    def _pack_in_steps(self, values: Tensor, seed: int, axis: Vectors, affine: Vectors) -> Tensor:
        scheme, buffer = self.scheme, values.new_empty(self.nbytes, dtype=torch.uint8)
        axes, given = self._axes(buffer), []
        if scheme.outer >= SCALES:
            given.append(Table(*_flattened(axis), axes[0].table, scheme.outer))
        if scheme.affine_channels:
            given.append(Table(*_flattened(affine), self._affine(buffer).table, COPY))
        _fill(given)
        if self._reads_scratch:
            outer = axes[0].table
            moments, rows = (None, outer) if scheme.outer == LENGTHS else (outer, None)
            columns = axes[1].table if scheme.has_columns else None
            operators.scale_matrix(values.view(-1, scheme.inner), moments, rows, columns)
        self._fill_payload(buffer, values, seed)
        return buffer

    def _fill_payload(self, buffer: Tensor, values: Tensor, seed: int) -> None:
        scheme, payload, axes = self.scheme, buffer[self._payload_at :], self._axes(buffer)
        if self.bits == EXACT:
            payload.view(scheme.dtype).copy_(values)
        elif self._general:
            packed = encode_general(values, self.bits, seed, scheme.rounding, self._general, axes)
            payload.copy_(packed.payload)
        elif self.has_group_widths:
            packed = encode(values, self.bits, seed, scheme.rounding, scheme.rotate, axes, True)
            payload.copy_(packed.payload)
        else:
            axes, salt = _widened(axes, INVERT), replay_salt(self.device)
            tables, inners = [axis.table for axis in axes], [axis.inner for axis in axes]
            how = self.bits, scheme.rotate, tables, inners, seed, salt
            operators.pack_into(values, *how, None, payload)

    def _unpack_in_steps(
        self, buffer: Tensor, out: Tensor, first: int, add: bool, mask: Tensor | None, affine: bool
    ) -> None:
        scheme, payload, axes = self.scheme, buffer[self._payload_at :], self._axes(buffer)
        last = [self._affine(buffer)] if affine else []
        if self.bits == EXACT:
            values = payload.view(scheme.dtype)[first : first + len(out)]
            values = mapped(values, axes[0], first, packing=True) if affine else values
            return finish_into(values, last, first, out, add, mask)
        described = torch.Size([scheme.elements]), (1,), scheme.dtype, self.bits, scheme.rounding
        read = tuple(last + _widened(axes[affine:], COPY))
        packed = Packed(
            payload, *described, scheme.rotate, read, self.has_group_widths, self._general
        )
        unpack_into(packed, first, out, add, mask)


def _table(buffer: Tensor, at: int, channels: int, dtype: torch.dtype) -> Tensor:
    return buffer[at : at + 2 * channels * dtype.itemsize].view(dtype).view(2, channels)


def _flattened(vectors: Vectors) -> Vectors:
    a, b = (None if x is None else x.detach().view(-1) for x in vectors)
    return a, b


def _widened(axes: list[Axis], how: int) -> list[Axis]:
    """With the float32 tables that the kernels read."""
    widened, jobs = [], []
    for table, inner in axes:
        if how != COPY or table.dtype != torch.float32:
            jobs.append(
                Table(table[0], table[1], torch.empty_like(table, dtype=torch.float32), how)
            )
            table = jobs[-1].out
        widened.append(Axis(table, inner))
    _fill(jobs)
    return widened


format_for = functools.lru_cache(maxsize=2048)(Format)
