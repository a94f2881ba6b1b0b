"""Max pooling, which keeps only where in its window each maximum lay."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec import operators
from actnn.codec.autocast import has_autocast
from actnn.codec.layout import bytes_of, flat, position_bits, unflat
from actnn.ops.call import Call, Gradients
from actnn.ops.convolution import Sizes, per_dimension
from actnn.ops.registry import rule
from actnn.ops.rerun import Blank
from actnn.store.saved import Saved
from actnn.store.saver import is_packable
from actnn.store.slots import Slot

_POOLS = {1: F.max_pool1d_with_indices, 2: F.max_pool2d_with_indices, 3: F.max_pool3d_with_indices}
_LARGEST_WINDOW = 256


class _Pooling(NamedTuple):
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    ceil_mode: bool

    def windows(self, input_shape: tuple[int, ...], indices: Tensor) -> tuple[Tensor, Tensor, int]:
        """Where each window starts, where its positions lie from there, and the places' stride."""
        count = len(self.kernel)
        origins = offsets = indices.new_zeros(1)
        for size, places, (kernel, stride, padding, dilation) in zip(
            input_shape[-count:], indices.shape[-count:], zip(*self[:4], strict=True), strict=True
        ):
            steps = partial(torch.arange, device=indices.device)
            origins = (origins[:, None] * size + steps(places) * stride - padding).flatten()
            offsets = (offsets[:, None] * size + steps(kernel) * dilation).flatten()
        inner = 1 if indices.is_contiguous() else indices.shape[-count - 1]
        return origins, offsets.sort().values, inner


def _backward(
    pooling: _Pooling, x: Blank, strides: tuple[int, ...], codes: Slot, grad: Tensor, saved: Saved
) -> Gradients:
    packed = saved.tensors[codes]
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


@rule(*(f"max_pool{count}d" for count in _POOLS), *_POOLS.values())
def max_pool(
    call: Call,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    count = next(count for count in _POOLS if f"{count}d" in call.name)
    sizes = [
        per_dimension(each, count)
        for each in (kernel_size, stride or kernel_size, padding, dilation)
    ]
    window = math.prod(sizes[0])
    casts = count == 3 and input.dtype != torch.float32 and has_autocast(input.device)
    if (
        not is_packable(input)
        or window > _LARGEST_WINDOW
        or casts
        or any(len(each) != count for each in sizes)
    ):
        return None
    pooling = _Pooling(sizes[0], sizes[1], sizes[2], sizes[3], ceil_mode)
    out, indices = _POOLS[count](input.detach(), *pooling)
    is_channels_last = indices.movedim(-count - 1, -1).is_contiguous()
    ordered = indices if is_channels_last else indices.contiguous()
    codes = operators.pack_positions(flat(ordered), *pooling.windows(input.shape, ordered))
    slot = call.keep.own(codes, call.keep.row(out, "positions", position_bits(window)))
    call.plain_keeps(input)
    call.plain_keeps(bytes_of(indices))
    out = call.finish(
        out, partial(_backward, pooling, Blank.like(input), ordered.stride(), slot), input
    )
    return (out, indices) if return_indices or "with_indices" in call.name else out
