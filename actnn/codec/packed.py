"""`Packed`: a tensor in a few bits, and how to read it."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from actnn.codec import operators, version_1
from actnn.codec.axes import mapped
from actnn.codec.general import Layout
from actnn.codec.group_widths import starts_of
from actnn.codec.layout import GROUP, Axis, Rounding, flat, is_dense, sections_of, with_strides
from actnn.codec.programs.terms import Coding
from actnn.codec.projection import Projection

FORMAT_VERSION = 2
_RECORDS: dict[str, Any] = {"general": Layout, "projection": Projection}


@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """A quantized tensor. Made by `actnn.quantize`; `torch.save` and `torch.load` keep it."""

    payload: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    bits: int  # of the widest row, if each has its own
    rounding: Rounding
    rotated: bool
    axes: tuple[Axis, ...]
    per_group: bool = False  # the payload ends with a width for each group
    general: Layout | None = None  # else it has the fast format
    projection: Projection | None = None
    exponent: int | None = None  # with scale="pow2", a value is its code times 2 ** -exponent
    version: int = FORMAT_VERSION  # of the release that packed it

    @property
    def nbytes(self) -> int:
        """Return all the bytes that it holds: codes, ranges, seed and channel statistics."""
        return self.payload.nbytes + sum(axis.table.nbytes for axis in self.axes)

    def dequantize(self, rows: slice | None = None) -> Tensor:
        """Return the values, with the shape, strides, dtype and device of the original.

        `rows` unpacks only that slice of the first dimension.
        """
        if self.projection is not None:
            values = self.projection.up(self._projected().dequantize(rows))
            return with_strides(values, self.strides) if rows is None else values
        if self.general is not None:
            self._check_size(self.general)
        if rows is not None:
            return self._rows(rows)
        out = self.payload.new_empty_strided(self.shape, self.strides, dtype=self.dtype)
        if not is_dense(out):
            raise ValueError(f"damaged Packed: strides {self.strides} do not fit {self.shape}")
        if self.general is not None and self.general.by_row and not has_rows_apart(out):
            return out.copy_(replace(self, strides=_contiguous(self.shape)).dequantize())
        unpack_into(self, 0, flat(out))
        return out

    def qparams(self) -> tuple[float, int]:
        """Return the scale and the zero point, if one pair serves the whole tensor."""
        table = self._zero_point_layout("qparams").parts(self.payload, self.shape.numel())[1]
        if table.shape[1] != 1:
            raise ValueError(
                f"this Packed has {table.shape[1]} grids, not one for the whole tensor"
            )
        return float(table[1]), int(table[0]) if self.exponent is None else 0

    def codes(self) -> Tensor:
        """Return the codes of a zero-point format, as int32; they are signed with scale="pow2"."""
        layout, payload = self._zero_point_layout("codes"), self.payload.clone()
        table = layout.parts(payload, self.shape.numel())[1]
        table[0] *= self.exponent is not None
        table[1] = 1
        return (
            replace(self, payload=payload, dtype=torch.float32, rounding="nearest")
            .dequantize()
            .int()
        )

    def relu(self) -> Packed:
        """Return the ReLU, taken on the codes of a zero-point format."""
        layout, payload = self._zero_point_layout("relu"), self.payload.clone()
        if self.rounding == "dither":
            raise ValueError('relu needs exact zeros, which rounding="dither" does not keep')
        grids, codes = layout.grids(payload, self.shape.numel(), self.bits, self.rounding)
        operators.rectify(*grids, codes)
        return replace(self, payload=payload)

    def __repr__(self) -> str:
        return f"Packed({tuple(self.shape)}, {self.dtype}, bits={self.bits}, nbytes={self.nbytes})"

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        records = {name: state[name] and tuple(state[name]) for name in _RECORDS}
        return state | records | {"axes": list(map(tuple, self.axes))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"this Packed has format version {state.get('version')!r}, and this actnn reads "
                f"versions 1 to {FORMAT_VERSION}; upgrade actnn"
            )
        vars(self).update({f.name: state[f.name] for f in fields(self) if f.name in state})
        vars(self).update({k: kind(*state[k]) for k, kind in _RECORDS.items() if state.get(k)})
        vars(self)["axes"] = tuple(Axis(*axis) for axis in state["axes"])

    def _projected(self) -> Packed:
        assert self.projection is not None
        shape = torch.Size([*self.shape[:-1], self.projection.kept])
        return replace(self, shape=shape, strides=_contiguous(shape), projection=None)

    def _zero_point_layout(self, method: str) -> Layout:
        if self.general is None or not self.general.zero_point or self.projection:
            raise ValueError(
                f"{method} needs a zero-point format: quantize with keep_zero=True, clip, qparams "
                'or scale="pow2"'
            )
        self._check_size(self.general)
        return self.general

    def _check_size(self, layout: Layout) -> None:
        count = self.shape.numel()
        *_, widths, codes = layout.parts(self.payload, count)
        size = layout.code_bytes(count, int(widths.sum()) if layout.rows else self.bits)
        if len(codes) != size:
            raise ValueError(
                f"the payload is truncated or damaged: {len(codes)} bytes of codes, not {size}"
            )

    def _rows(self, rows: slice) -> Tensor:
        if not isinstance(rows, slice) or not self.shape:
            raise TypeError(f"rows must be a slice of the first dimension, not {rows!r}")
        start, stop, step = rows.indices(self.shape[0])
        like = torch.empty_strided(self.shape, self.strides, device="meta")
        if not has_rows_apart(like):
            if self.general is None or not self.general.by_row:  # its rows are interleaved
                return self.dequantize()[rows].clone()
            like = like.contiguous()
        width, count = self.shape[1:].numel(), max(0, stop - start)
        lead = start * width % GROUP if self.general is None and count else 0
        out = self.payload.new_empty(lead + count * width, dtype=self.dtype)
        if len(out):
            unpack_into(self, start * width - lead, out)
        return out[lead:].as_strided((count, *self.shape[1:]), (width, *like.stride()[1:]))[::step]


Packed.__module__ = "actnn"  # saved files name the class, and must outlive any move of this file
torch.serialization.add_safe_globals([Packed])


def _contiguous(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def has_rows_apart(dense: Tensor) -> bool:
    """Return whether each index of the first dimension has one stretch of memory to itself."""
    return (
        dense.dim() < 2
        or len(dense) < 2
        or dense.stride(0) * len(dense) == dense.numel()
        or dense.is_contiguous()
    )


def unpack_into(packed: Packed, first: int, out: Tensor) -> None:
    """Fill `out`, in memory order from `first`, which begins a group."""
    payload, count, axes, starts = packed.payload, packed.shape.numel(), packed.axes, None
    is_dithered = packed.rounding == "dither"
    if packed.per_group:
        end = sections_of(count, packed.bits).end
        payload, starts = payload[:end], starts_of(payload[end:])
    if packed.general is not None:
        grids, codes = packed.general.grids(payload, count, packed.bits, packed.rounding)
        values = torch.empty_like(out, dtype=torch.float32) if axes else out
        operators.decode(*grids, codes, first, values)
    elif packed.version == 1:
        values = torch.empty_like(out, dtype=torch.float32)
        coding = Coding(count, packed.bits, is_dithered, packed.rotated)
        version_1.decode(payload, coding, starts, first, values)
    else:
        tables, inners = [axis.table.float() for axis in axes], [axis.inner for axis in axes]
        style = packed.bits, is_dithered, packed.rotated, tables, inners
        return operators.unpack(payload, count, *style, first, out, starts)
    if values is not out:
        for axis in reversed(axes):
            values = mapped(values, axis, first)
        largest = torch.finfo(out.dtype).max
        out.copy_(values.clamp_(-largest, largest))
