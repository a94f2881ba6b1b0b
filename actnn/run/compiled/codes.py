"""Packed values in a traced graph, at fixed widths: in columns if they can be, else as in eager."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actnn.codec import columns, masks
from actnn.codec.format import AFFINE, EXACT, INVERSE_SCALES, LENGTHS, Format, Scheme, format_for
from actnn.codec.geometry import Geometry
from actnn.codec.layout import GROUP, Rounding, ceil_div, flat, unflat, with_strides
from actnn.codec.matrices import Matrix, reading_order
from actnn.codec.noise import fresh_seed
from actnn.codec.operators import operator
from actnn.codec.scale_reference import LARGEST_SCALE, LEAST_LENGTH, LEAST_SCALE
from actnn.rules.styles import BY_CHANNEL, Packing
from actnn.saved import offloading
from actnn.saved.buffers import Saved
from actnn.saved.entry import Entry
from actnn.saved.sources import Codes, Context

Vectors = Sequence[Tensor | None]  # the centres and sizes of the axis, and a norm's bias and weight
_SCHEME = "ScalarType dtype, str rounding, SymInt[] numbers"
_NUMBERS = tuple(name for name in Scheme._fields if name not in ("dtype", "rounding"))
_MOST_PARTS = 8


class TracedCodes(Codes):
    """As it is, it holds the value exact."""

    nbytes: Any  # it may be symbolic

    def __init__(self, dense: Tensor, packing: Packing, entry: Entry, vectors: Vectors) -> None:
        self.scheme, self.layout, self.isolates = packing.scheme, packing.layout, packing.isolates
        self.dtype, self.entries = dense.dtype, (entry,)
        self._vectors = [None if x is None else x.detach().float().reshape(-1) for x in vectors]
        self._matrix, self._has_rows = _matrix_for(packing)
        self.nbytes = self.layout.numel * dense.element_size()
        Saved.__init__(self, dense.detach())
        entry.pieces.append(weakref.ref(self))

    def _values(self) -> Tensor:
        """In the value's shape."""
        return columns.again(self.buffer, *reading_order.take())

    def read(self, context: Context, geometry: Geometry) -> Tensor:
        is_whole = geometry.is_like(self.layout)
        return self.whole(context) if is_whole else super().read(context, geometry)

    def unpack(
        self, context: Context, start: int, stop: int, mask: Saved | None, stage: int
    ) -> Tensor:
        return flat(self.unpack_whole(context, mask, stage))

    def unpack_whole(self, context: Context, mask: Saved | None, stage: int) -> Tensor:
        x = self._matrix.undone(self._affine()) if stage == AFFINE else self._values()
        if self.dtype is torch.float16 and self.entries[0].bits != EXACT:
            x = x.clamp(torch.finfo(self.dtype).min, torch.finfo(self.dtype).max)
        x = with_strides(x.to(self.dtype), self.layout.strides)
        return x if mask is None else masks.apply(x, mask.get(), 1.0, 0.0)

    def _moments(self) -> tuple[Tensor | None, Tensor]:
        """A norm's centres and inverse scales, to go with the matrix."""
        centre, factor = (
            x if x is None or not self._has_rows else x[:, None] for x in self._vectors[:2]
        )
        assert factor is not None
        return centre, factor.clamp(1 / LARGEST_SCALE, 1 / LEAST_SCALE)

    def _normalized(self) -> Tensor:
        x, (centre, factor) = self._matrix.of(self._values()).float(), self._moments()
        return (x if centre is None else x - centre) * factor

    def _affine(self) -> Tensor:
        x, (bias, weight), scheme = self._normalized(), self._vectors[2:], self.scheme
        if self._has_rows and not scheme.has_columns and scheme.affine_channels != scheme.inner:
            x = x.reshape(-1, scheme.affine_channels, scheme.affine_inner)
            bias, weight = (None if each is None else each[:, None] for each in (bias, weight))
        x = x if weight is None else x * weight
        return x if bias is None else x + bias


def _matrix_for(packing: Packing) -> tuple[Matrix, bool]:
    """And whether each row has a scale. A channel needs none, since it has ranges of its own."""
    scheme, layout = packing.scheme, packing.layout
    if isinstance(packing.isolates, str) and packing.isolates == BY_CHANNEL:
        return Matrix.by_channel(layout.shape), False
    has_rows = scheme.outer in (LENGTHS, INVERSE_SCALES)
    return Matrix.in_memory_order(layout, scheme.inner if has_rows else None), has_rows


def fits_columns(scheme: Scheme) -> bool:
    """Probabilities need widths by group, and the general format is the user's own choice."""
    return scheme.rounding == "dither" and not scheme.group


def _lengths(matrix: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    return lengths.clamp(LEAST_LENGTH, LARGEST_SCALE)


class ColumnCodes(TracedCodes):
    def pack(self, noise: Tensor, site: int) -> None:
        matrix, bits = self._matrix, self.entries[0].bits
        x, self._scale = matrix.of(self.buffer).float(), None
        if self._has_rows and self.scheme.outer == LENGTHS:
            self._scale = _lengths(x)
            x = x * self._scale.reciprocal()
        elif self._has_rows:
            centre, factor = self._moments()
            x = (x if centre is None else x - centre) * factor
        options = noise.to(x.device), site, bits, columns.rows_in_a_group(matrix.height)
        self.buffer = *columns.pack_columns(matrix.upright(x), *options), *options
        self.nbytes = 4 * sum(x.numel() for x in (*self.buffer[:3], self._scale) if x is not None)

    def _evened(self) -> Tensor:
        unpacked = columns.unpack_columns(*self.buffer, self._matrix.height, *reading_order.take())
        return self._matrix.upright(unpacked)

    def _values(self) -> Tensor:
        x = self._evened()
        if self._scale is not None:
            x = x * self._scale
        elif self._has_rows:
            centre, factor = self._moments()
            x = x * factor.reciprocal() if centre is None else x * factor.reciprocal() + centre
        return self._matrix.undone(x)

    def _normalized(self) -> Tensor:
        return self._evened() if self._has_rows else super()._normalized()


def measure_as_columns(codes: Codes, packing: Packing) -> None:
    """Makes trials of an uncompiled step show the noise that compiled steps will have."""
    if fits_columns(packing.scheme):
        codes.disturb = partial(_add_noise, packing)


def _add_noise(packing: Packing, x: Tensor, bits: int) -> None:
    (matrix, has_rows), noise = _matrix_for(packing), columns.noise_table(0, x.device)
    ordered = x.permute(matrix.order)
    slab = ordered.numel() // len(ordered)
    count = ceil_div(max(x.numel() // _MOST_PARTS, GROUP * matrix.columns), slab)
    parts = [ordered] if matrix.is_low or slab % matrix.columns else ordered.split(count)
    for site, part in enumerate(parts):
        y = part.reshape(-1, matrix.columns).to(torch.float32, copy=True)
        is_centred = has_rows and packing.scheme.outer == INVERSE_SCALES
        scale = _lengths(y.sub_(y.mean(1, keepdim=True)) if is_centred else y) if has_rows else 1
        error = columns.error_like(matrix.upright(y.div_(scale)), noise, site, bits)
        part.add_(matrix.upright(error).mul_(scale).reshape(part.shape))


# ---- By the native kernels, which a compiler cannot see into


class _Thread(threading.local):
    next_seed: Callable[[], int] | None = None  # of the step whose graph is running


thread = _Thread()


def _arguments(scheme: Scheme) -> tuple[torch.dtype, str, list[Any]]:
    return scheme.dtype, scheme.rounding, [getattr(scheme, name) + 0 for name in _NUMBERS]


def _scheme(dtype: torch.dtype, rounding: Rounding, numbers: Sequence[int]) -> Scheme:
    fields: dict[str, Any] = dict(zip(_NUMBERS, numbers, strict=True))
    return Scheme(dtype=dtype, rounding=rounding, **fields)


def _new_buffer(values: Tensor, bits: int, offloads: bool, *rest: Any) -> Tensor:
    nbytes = Format(_scheme(*rest[4:]), bits, values.device).nbytes
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu" if offloads else values.device)


@operator(
    "(Tensor values, int bits, bool offloads, Tensor? centres, Tensor? scales, Tensor? bias,"
    f" Tensor? weight, {_SCHEME}) -> Tensor",
    _new_buffer,
    torch.Tag.cudagraph_unsafe,
)
def keep(values: Tensor, bits: int, offloads: bool, *rest: Any) -> Tensor:
    # No step runs if the compiler keeps the values anyway, and has moved this into backward.
    format, seed = (
        format_for(_scheme(*rest[4:]), bits, values.device),
        thread.next_seed or fresh_seed,
    )
    buffer = format.pack(values.contiguous(), seed(), rest[:2], rest[2:4])
    return offloading.to_host(buffer) if offloads else buffer


@operator(
    f"(Tensor buffer, int bits, int stage, Device device, Tensor after, int reader, {_SCHEME})"
    " -> Tensor",
    lambda *x: torch.empty(x[-1][0], dtype=x[-3], device=x[3]),
    torch.Tag.cudagraph_unsafe,
)
def rebuild(buffer: Tensor, bits: int, stage: int, device: torch.device, *rest: Any) -> Tensor:
    scheme = _scheme(*rest[2:])
    out = torch.empty(scheme.elements, dtype=scheme.dtype, device=device)
    format_for(scheme, bits, device).unpack(
        offloading.to_device(buffer, device), out, 0, None, stage
    )
    return out


class NativeCodes(TracedCodes):
    def pack(self, offloads: bool) -> None:
        self._device, bits = self.buffer.device, self.entries[0].bits
        scheme = _arguments(self.scheme)
        self.buffer = keep(flat(self.buffer), bits, offloads, *self._vectors, *scheme)
        self.nbytes = self.buffer.shape[0]

    def unpack_whole(self, context: Context, mask: Saved | None, stage: int) -> Tensor:
        where = self.buffer, self.entries[0].bits, stage, self._device
        x = unflat(
            rebuild(*where, *reading_order.take(), *_arguments(self.scheme)), *self.layout[:2]
        )
        return x if mask is None else masks.apply(x, mask.get(), 1.0, 0.0)
