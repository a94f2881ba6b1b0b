"""Sizes and positions in the packed formats. docs/format.md describes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

GROUP = 256
BLOCK = 64
LANES = 8  # a lane owns 8 neighbouring elements of each block of a group
DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of the C enum
Rounding = Literal["dither", "stochastic", "nearest"]
ROUNDINGS = ("dither", "stochastic", "nearest")  # likewise
GroupSize = int | Literal["row", "tensor"]
# The reference works in chunks. On an accelerator the launches cost more than the passes.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**17, 2**21


class Sections(NamedTuple):
    """Where each part of a payload begins, in bytes. The codes begin at 0."""

    offsets: int
    spans: int
    seed: int
    end: int


class Axis(NamedTuple):
    """A shift and a factor (the rows of `table`) for channel `i // inner % channels`."""

    table: Tensor
    inner: int


# How the rows of a sample are brought to one size before its columns are measured, as in jobs.h.
AS_THEY_ARE, BY_OWN_LENGTHS, BY_LENGTHS, BY_MOMENTS = range(4)
NARROW_ROWS = 32  # only rows shorter than this can stay as they are


class Sample(NamedTuple):
    """The rows of a dense matrix from which its columns are measured."""

    rows: int
    width: int
    step: int  # from one sampled row to the next
    moment_step: int  # likewise, among the centres and sizes that are given for the rows
    how: int
    table_at: int  # the byte of the buffer at which the columns' table starts


class Grids(NamedTuple):
    """A tensor in the general format, as `Grids` in jobs.h describes it."""

    elements: int
    group: int
    row: int
    bits: int
    rounding: str
    zero_point: bool
    table: Tensor
    starts: Tensor | None
    seed: Tensor


def chunks(start: int, stop: int, device: torch.device, unit: int = 1) -> Iterator[tuple[int, int]]:
    size = ceil_div(CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK, unit) * unit
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def code_bytes(count: int, bits: int) -> int:
    return ceil_div(count, GROUP) * (GROUP // 8) * bits


def sections_of(count: int, bits: int) -> Sections:
    groups, offsets = ceil_div(count, GROUP), code_bytes(count, bits)
    spans = offsets + 4 * groups
    seed = ceil_div(spans + 2 * groups, 8) * 8
    return Sections(offsets, spans, seed, seed + 8 if count else 0)


def position_bits(window_size: int) -> int:
    return max(1, (window_size - 1).bit_length())


def memory_order(x: Tensor) -> list[int]:
    """Return the dimensions from the outermost in memory to the innermost."""
    strides = x.stride()
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def is_dense(x: Tensor) -> bool:
    """Return whether the elements fill one stretch of memory, each once, in whatever order."""
    return x.is_contiguous() or x.permute(memory_order(x)).is_contiguous()


def densified(x: Tensor) -> Tensor:
    return x if is_dense(x) else x.clone()


def flat(dense: Tensor) -> Tensor:
    """Return the elements of a dense tensor in memory order, without a copy."""
    return dense.as_strided((dense.numel(),), (1,))


def are_alike(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Return whether two layouts agree. The strides of dimensions of size 1 mean nothing."""
    return strides == others or all(
        size == 1 or a == b for size, a, b in zip(shape, strides, others, strict=True)
    )


def with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Return `x` laid out by the dense `strides`, copied only if it is not so already."""
    own = x.stride()
    if own == strides or are_alike(x.shape, own, strides):
        return x
    return copied(x, x.shape, strides, x.dtype)


def copied(x: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return `x` broadcast into new, dense memory."""
    return x.new_empty_strided(shape, strides, dtype=dtype).copy_(x)
