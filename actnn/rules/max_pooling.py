"""Max pooling, which keeps only where in its window each maximum lay."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.dispatch import is_traced, stream_of
from actnn.codec import operators
from actnn.codec.layout import flat, position_bits, unflat
from actnn.codec.noise import is_capturing
from actnn.rules.convolution import Sizes, per_dimension
from actnn.rules.registry import rule_for
from actnn.rules.rerun import Blank
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.saved.reading import Reading

_POOLS = {1: F.max_pool1d_with_indices, 2: F.max_pool2d_with_indices, 3: F.max_pool3d_with_indices}
_LARGEST_WINDOW = 256


class _Pooling(NamedTuple):
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    ceil_mode: bool

    def places(self, shape: Sequence[int]) -> int:
        """How many windows there are in all, but for those that `ceil_mode` adds."""
        count = len(self.kernel)
        rows = zip(shape[-count:], *self[:4], strict=True)
        sizes = ((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in rows)
        return math.prod(shape[:-count]) * math.prod(sizes)

    def windows(self, input_shape: tuple[int, ...], indices: Tensor) -> tuple[Tensor, Tensor, int]:
        """Where each window starts, where its positions lie from there, and the places' stride."""
        count = len(self.kernel)
        sizes = tuple(input_shape[-count:]), tuple(indices.shape[-count:]), *map(tuple, self[:4])
        is_passing = type(indices) is not Tensor or is_capturing(indices.device)
        tables = (_tables.__wrapped__ if is_passing else _tables)(
            indices.device, None if is_passing else stream_of(indices), *sizes
        )
        return *tables, 1 if indices.is_contiguous() else indices.shape[-count - 1]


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


def _forward(
    pooling: _Pooling, returns_indices: bool, _: object, tensors: Sequence[Tensor]
) -> tuple[Any, Sequence[Any]]:
    x, count = tensors[0].detach(), len(pooling.kernel)
    out, indices = _POOLS[count](x, *pooling)
    if is_traced(x):  # of which Inductor keeps only a byte, the place in the window
        return (out, indices) if returns_indices else out, (indices.int(), None)
    is_channels_last = indices.movedim(-count - 1, -1).is_contiguous()
    ordered = indices if is_channels_last else indices.contiguous()
    codes = operators.pack_positions(flat(ordered), *pooling.windows(x.shape, ordered))
    return (out, indices) if returns_indices else out, (codes, ordered.stride())


def _backward(pooling: _Pooling, x: Blank, grad: Tensor, saved: Reading) -> Gradients:
    packed, strides = saved.extra(0), saved.holdings.extras[1]
    if saved.is_traced:
        indices = packed.long()
    else:
        values = packed.new_empty(grad.numel(), dtype=torch.int64)
        indices = unflat(values, grad.shape, strides)
        operators.unpack_positions(packed, *pooling.windows(x.geometry.shape, indices), values)
    blank, aten = x.zeros(grad.device, grad.dtype), torch.ops.aten
    if len(pooling.kernel) == 1:
        sizes = [[first, *rest] for first, rest in zip((1, 1, 0, 1), pooling[:4], strict=True)]
        grad, blank, indices = (each.unsqueeze(-2) for each in (grad, blank, indices))
        return [
            aten.max_pool2d_with_indices_backward(
                grad, blank, *sizes, pooling.ceil_mode, indices
            ).squeeze(-2)
        ]
    kernel = getattr(aten, f"max_pool{len(pooling.kernel)}d_with_indices_backward")
    return [kernel(grad, blank, *pooling, indices)]


@rule_for(*(f"max_pool{count}d" for count in _POOLS), *_POOLS.values())
def max_pool(
    rule: Rule,
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> None:
    count = next(count for count in _POOLS if f"{count}d" in rule.name)
    sizes = [
        per_dimension(each, count)
        for each in (kernel_size, stride or kernel_size, padding, dilation)
    ]
    window = math.prod(sizes[0])
    casts = count == 3 and input.dtype != torch.float32 and rule.setting.has_autocast
    is_usual = all(len(each) == count for each in sizes) and window <= _LARGEST_WINDOW
    if input.is_packable and is_usual and not casts:
        pooling = _Pooling(sizes[0], sizes[1], sizes[2], sizes[3], ceil_mode)
        rule.own = "positions", position_bits(window)
        rule.plain_keeps(input, nbytes=8 * pooling.places(input.shape))
        forward = partial(_forward, pooling, return_indices or "with_indices" in rule.name)
        rule.replace(partial(_backward, pooling, Blank.like(input)), input, forward=forward)
