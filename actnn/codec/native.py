"""The functions of reference.py, carried out by a native library."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from actnn._torch.dispatch import cuda_stream
from actnn.codec.layout import DTYPES, ROUNDINGS, Axis, Grids, Table, position_bits
from actnn.cpp_extension import loader
from actnn.cpp_extension.loader import FORMAT, LAUNCH, TABLE, Library, Windows


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _buffer(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.numel()


def _elements(x: Tensor) -> tuple[int, int, int]:
    return DTYPES.index(x.dtype), x.numel(), x.data_ptr()


def _format(
    count: int,
    dtype: torch.dtype,
    bits: int,
    dither: bool,
    rotate: bool,
    axes: Sequence[Axis],
    starts: Tensor | None,
) -> bytes:
    described = [0] * 6
    for at, (table, inner) in enumerate(axes):
        described[3 * at : 3 * at + 3] = table.data_ptr(), table.shape[1], inner
    kinds = DTYPES.index(dtype), bits, dither, rotate
    return FORMAT.pack(count, *kinds, *described, _address(starts))


def _windows(count: int, origins: Tensor, offsets: Tensor, inner: int) -> Windows:
    tables = origins.data_ptr(), offsets.data_ptr()
    return Windows(count, inner, len(origins), *tables, len(offsets), position_bits(len(offsets)))


def _grids(grids: Grids, dtype: torch.dtype = torch.float32) -> loader.Grids:
    kinds = DTYPES.index(dtype), grids.bits, ROUNDINGS.index(grids.rounding), grids.zero_point
    return loader.Grids(*grids[:3], *kinds, *map(_address, (grids.table, grids.starts, grids.seed)))


class Native:
    def __init__(self, library: Library, device: torch.device, portable: bool = False) -> None:
        self.library, self._device, self._portable = library, device, portable
        self._is_cuda = device.type == "cuda"
        self.needs_scratch = library.target.startswith("CUDA")
        # Devices differ on the sign of relu(-0), and the forward pass must keep its bits.
        probes = {dtype: torch.full((1,), -0.0, dtype=dtype, device=device) for dtype in DTYPES}
        self._keeps_negative_zero = {key: bool(x.relu().signbit()) for key, x in probes.items()}

    def launch(self) -> bytes:
        if self._is_cuda:
            return LAUNCH.pack(cuda_stream(self._device.index), self._device.index, 0, 0)
        return LAUNCH.pack(0, 0, torch.get_num_threads(), self._portable)

    def _call(self, kernel: str, *arguments: object) -> None:
        self.library.call(kernel, self.launch(), *arguments)

    def fill_tables(self, tables: Sequence[Table]) -> None:
        described = (
            TABLE.pack(
                *map(_address, each[:3]), each.out.shape[1], DTYPES.index(each.dtype), each.how
            )
            for each in tables
        )
        self._call("fill_tables", b"".join(described), len(tables))

    def pack(
        self,
        values: Tensor,
        bits: int,
        rotate: bool,
        axes: Sequence[Axis],
        seed: int,
        salt: Tensor | None,
        payload: Tensor,
        starts: Tensor | None = None,
    ) -> None:
        described = _format(values.numel(), values.dtype, bits, False, rotate, axes, starts)
        self._call("pack", described, values.data_ptr(), seed, _address(salt), *_buffer(payload))

    def unpack(
        self,
        payload: Tensor,
        count: int,
        bits: int,
        dither: bool,
        rotate: bool,
        axes: Sequence[Axis],
        first: int,
        add: bool,
        mask: Tensor | None,
        out: Tensor,
        starts: Tensor | None = None,
    ) -> None:
        described = _format(count, out.dtype, bits, dither, rotate, axes, starts)
        stretch, masking = (
            (first, first + out.numel()),
            (None, 0) if mask is None else _buffer(mask),
        )
        self._call("unpack", described, *_buffer(payload), *stretch, add, *masking, out.data_ptr())

    def scale_matrix(
        self, matrix: Tensor, moments: Tensor | None, rows: Tensor | None, columns: Tensor | None
    ) -> None:
        addresses = map(_address, (matrix, moments, rows, columns))
        self._call("scale_matrix", DTYPES.index(matrix.dtype), *matrix.shape, *addresses)

    def encode(self, grids: Grids, values: Tensor, first: int, codes: Tensor) -> None:
        stretch = values.data_ptr(), first, first + len(values)
        self._call("encode", _grids(grids, values.dtype), *_buffer(codes), *stretch)

    def decode(self, grids: Grids, codes: Tensor, first: int, out: Tensor) -> None:
        stretch = out.data_ptr(), first, first + len(out)
        self._call("decode", _grids(grids, out.dtype), *_buffer(codes), *stretch)

    def rectify(self, grids: Grids, codes: Tensor) -> None:
        self._call("rectify", _grids(grids), *_buffer(codes))

    def pack_mask(
        self, values: Tensor, low: float, high: float, relu: Tensor | None, mask: Tensor
    ) -> None:
        signed = self._keeps_negative_zero[values.dtype]
        self._call(
            "pack_mask", *_elements(values), low, high, _address(relu), signed, *_buffer(mask)
        )

    def apply_mask(
        self, values: Tensor, mask: Tensor, first: int, on: float, off: float, out: Tensor
    ) -> None:
        self._call("apply_mask", *_elements(values), *_buffer(mask), first, on, off, out.data_ptr())

    def pack_positions(
        self, indices: Tensor, origins: Tensor, offsets: Tensor, inner: int, codes: Tensor
    ) -> None:
        windows = _windows(indices.numel(), origins, offsets, inner)
        self._call("pack_positions", windows, indices.data_ptr(), *_buffer(codes))

    def unpack_positions(
        self, codes: Tensor, origins: Tensor, offsets: Tensor, inner: int, indices: Tensor
    ) -> None:
        windows = _windows(indices.numel(), origins, offsets, inner)
        self._call("unpack_positions", windows, *_buffer(codes), indices.data_ptr())
