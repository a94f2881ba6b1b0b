"""The functions of reference.py, carried out by native kernels. jobs.h has their arguments."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from actnn.codec.layout import DTYPES, GROUP, ROUNDINGS, Grids, Sample, ceil_div, position_bits
from actnn.codec.programs.interpreted import described
from actnn.codec.programs.program import Program
from actnn.cpp_extension.loader import LEVELS, Library

_LAUNCH = struct.Struct("2i")
_PACK_MASK, _APPLY_MASK = struct.Struct("q3P2f2i"), struct.Struct("2q3P2fi0P")
_POSITIONS, _COLUMNS = struct.Struct("3q4P2i"), struct.Struct("4q5P3i0P")
_GRIDS = struct.Struct("3q3P4i PqP 6q")
_address = Tensor.data_ptr
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class Native:
    """Fills in the jobs. The operators have checked their tensors."""

    def __init__(self, device: torch.device, target: str) -> None:
        self.device, self.target = device, target
        # Devices differ on the sign of relu(-0), and the forward pass must keep its bits.
        probes = {dtype: torch.full((1,), -0.0, dtype=dtype, device=device) for dtype in DTYPES}
        self._keeps_negative_zero = {key: bool(x.relu().signbit()) for key, x in probes.items()}

    def _start(self, kernel: str, threads: int, job: bytes) -> None:
        """`threads` is how many a GPU could keep busy."""
        raise NotImplementedError

    def run(
        self, program: Program, tensors: Sequence[Tensor], seed: int, salt: Tensor | None
    ) -> None:
        raise NotImplementedError

    def scale_columns(
        self,
        values: Tensor,
        centres: Tensor | None,
        sizes: Tensor | None,
        buffer: Tensor,
        terms: Tensor,
        sample: Sample,
    ) -> None:
        rows, width, step, moment_step, how, table_at = sample
        moments = values if sizes is None else sizes
        job = _COLUMNS.pack(
            rows,
            width,
            step * width,
            moment_step,
            values.data_ptr(),
            0 if centres is None else centres.data_ptr(),
            moments.data_ptr(),
            buffer.data_ptr() + table_at,
            terms.data_ptr(),
            _CODES[values.dtype],
            _CODES[moments.dtype],
            how,
        )
        self._start("scale_columns", 32 * width, job)

    def encode(self, grids: Grids, values: Tensor, first: int, codes: Tensor) -> None:
        if first % grids.row % 8 or (first + len(values)) % grids.row % 8:
            raise ValueError(f"{len(values)} elements from {first} on are not whole octets")
        self._on_octets("encode", grids, codes, values, first, first + len(values))

    def decode(self, grids: Grids, codes: Tensor, first: int, out: Tensor) -> None:
        self._on_octets("decode", grids, codes, out, first, first + len(out))

    def rectify(self, grids: Grids, codes: Tensor) -> None:
        self._on_octets("rectify", grids, codes, None, 0, grids.elements)

    def _on_octets(
        self, kernel: str, grids: Grids, codes: Tensor, values: Tensor | None, start: int, stop: int
    ) -> None:
        count, group, row, bits, rounding, zero_point, *tensors = grids
        first, last = (at // row * ceil_div(row, 8) + at % row // 8 for at in (start, stop - 1))
        octets = last + 1 - first if stop > start else 0
        kinds = (
            0 if values is None else _CODES[values.dtype],
            bits,
            ROUNDINGS.index(rounding),
            zero_point,
        )
        memory = (
            codes.data_ptr(),
            len(codes),
            0 if values is None else values.data_ptr(),
            start,
            stop,
        )
        sizes = first, octets, count // row, ceil_div(count, group)
        self._start(
            kernel,
            octets,
            _GRIDS.pack(
                count,
                group,
                row,
                *(0 if x is None else x.data_ptr() for x in tensors),
                *kinds,
                *memory,
                *sizes,
            ),
        )

    def pack_mask(
        self, values: Tensor, low: float, high: float, relu: Tensor | None, mask: Tensor
    ) -> None:
        count, dtype = values.numel(), values.dtype
        addresses = values.data_ptr(), 0 if relu is None else relu.data_ptr(), mask.data_ptr()
        job = _PACK_MASK.pack(
            count, *addresses, low, high, _CODES[dtype], self._keeps_negative_zero[dtype]
        )
        self._start("pack_mask", (count + 7) // 8, job)

    def apply_mask(
        self, values: Tensor, mask: Tensor, first: int, on: float, off: float, out: Tensor
    ) -> None:
        count, addresses = values.numel(), (values.data_ptr(), mask.data_ptr(), out.data_ptr())
        if 8 * mask.nbytes < first + count:
            raise ValueError(f"the mask is truncated: it lacks {count} bits from {first}")
        self._start(
            "apply_mask",
            (count + 7) // 8,
            _APPLY_MASK.pack(count, first, *addresses, on, off, _CODES[values.dtype]),
        )

    def pack_positions(
        self, indices: Tensor, origins: Tensor, offsets: Tensor, inner: int, codes: Tensor
    ) -> None:
        self._on_positions("pack_positions", inner, origins, offsets, indices, codes)

    def unpack_positions(
        self, codes: Tensor, origins: Tensor, offsets: Tensor, inner: int, indices: Tensor
    ) -> None:
        codes = codes.clone() if codes.data_ptr() % 4 else codes
        self._on_positions("unpack_positions", inner, origins, offsets, indices, codes)

    def _on_positions(self, kernel: str, inner: int, *tensors: Tensor) -> None:
        places, size, count, _ = map(len, tensors)
        job = _POSITIONS.pack(
            count, inner, places, *map(_address, tensors), size, position_bits(size)
        )
        self._start(kernel, 8 * ceil_div(count, GROUP), job)


class Cpu(Native):
    """The library that was built when actnn was installed. It interprets programs."""

    def __init__(self, library: Library, highest: str = LEVELS[-1]) -> None:
        self._kernels, self._level = library.kernels, min(library.level, LEVELS.index(highest))
        self._run = self._kernels["run"]
        super().__init__(torch.device("cpu"), LEVELS[self._level])

    def _start(self, kernel: str, threads: int, job: bytes) -> None:
        self._kernels[kernel](_LAUNCH.pack(torch.get_num_threads(), self._level), job)

    def run(
        self, program: Program, tensors: Sequence[Tensor], seed: int, salt: Tensor | None
    ) -> None:
        if (prepared := program.prepared.get(Cpu)) is None:
            # A call has the seed, then where its salt and the tensors lie.
            call = struct.Struct(f"{2 + len(tensors)}Q")
            prepared = program.prepared[Cpu] = described(program), call.pack
        launch = _LAUNCH.pack(torch.get_num_threads(), self._level)
        where = 0 if salt is None else salt.data_ptr()
        if self._run(
            launch, prepared[0], prepared[1](seed % 2**64, where, *map(_address, tensors))
        ):
            raise MemoryError("actnn's kernel could not allocate its registers")
