"""Max pooling's indices, kept exactly as the place of each maximum within its window."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn._torch.dispatch import dispatch_modes, stream_of
from actnn.codec import operators
from actnn.codec.layout import flat, position_bits
from actnn.codec.noise import is_capturing

_LARGEST_WINDOW = 256
GEOMETRY = "kernel_size", "stride", "padding", "dilation"


class Pooling(NamedTuple):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(cls, rank: int, arguments: Mapping[str, Any]) -> Pooling | None:
        """Return the pooling with these ATen arguments, or None if its windows are too large."""
        given = [arguments[name] or arguments["kernel_size"] for name in GEOMETRY]
        pooling = cls(*(tuple(x) * (rank // len(x)) for x in given))
        is_fixed = all(type(size) is int for sizes in pooling for size in sizes)
        return pooling if is_fixed and math.prod(pooling.kernel_size) <= _LARGEST_WINDOW else None

    @property
    def bits(self) -> int:
        return position_bits(math.prod(self.kernel_size))

    def pack(self, indices: Tensor, input_shape: Sequence[int]) -> Tensor:
        """`indices` must be contiguous, or have its channels last."""
        return operators.pack_positions(flat(indices), *self._windows(input_shape, indices))

    def unpack(
        self,
        codes: Tensor,
        input_shape: Sequence[int],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> Tensor:
        indices = codes.new_empty_strided(shape, strides, dtype=torch.int64)
        operators.unpack_positions(codes, *self._windows(input_shape, indices), flat(indices))
        return indices

    def _windows(self, input_shape: Sequence[int], indices: Tensor) -> tuple[Tensor, Tensor, int]:
        """Return where each window starts, its positions from there, and the windows' stride."""
        rank = len(self.kernel_size)
        sizes = tuple(input_shape[-rank:]), tuple(indices.shape[-rank:]), *self
        is_passing = dispatch_modes() or is_capturing(indices.device)
        tables = (_tables.__wrapped__ if is_passing else _tables)(
            indices.device, None if is_passing else stream_of(indices), *sizes
        )
        return *tables, 1 if indices.is_contiguous() else indices.shape[-rank - 1]


@lru_cache(maxsize=32)
def _tables(
    device: torch.device, stream: int | None, *sizes: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Each stream has its own, or it would have to wait for the one that made them."""
    steps = partial(torch.arange, device=device)
    origins = offsets = steps(1)
    for size, places, kernel, stride, padding, dilation in zip(*sizes, strict=True):
        origins = (origins[:, None] * size + steps(places) * stride - padding).flatten()
        offsets = (offsets[:, None] * size + steps(kernel) * dilation).flatten()
    return origins, offsets.sort().values
