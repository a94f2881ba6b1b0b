"""Convolutions and transposed convolutions in one to three dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec.layout import bytes_of
from actnn.ops.call import Call, Gradients
from actnn.ops.registry import rule
from actnn.ops.rerun import Blank
from actnn.ops.slices import accumulate, assemble, cut
from actnn.store import styles
from actnn.store.saved import Kept, Part, Saved
from actnn.store.saver import is_packable

Sizes = int | Sequence[int]


def per_dimension(sizes: Sizes, count: int) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return [int(size) for size in listed] * (count // len(listed))


class _Options(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int
    overhang: list[int]  # padding="same" with an even kernel pads one more at the far end


def _kernel_backward(
    options: _Options, grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    shape, is_batched = x.shape, x.dim() == weight.dim()
    if not is_batched:
        grad, x = grad[None], x[None]
    if any(options.overhang):
        x = F.pad(x, [side for extra in reversed(options.overhang) for side in (0, extra)])
    grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
        grad, x.to(grad.dtype), weight, [grad.shape[1]], *options[:-1], list(needs)
    )
    if needs[0]:
        grad_x = (grad_x if is_batched else grad_x[0])[tuple(map(slice, shape))]
    found = grad_x, grad_weight, grad_bias
    return tuple(each if need else None for each, need in zip(found, needs, strict=True))


def _backward(
    options: _Options, x: Kept | Blank, kept_weight: Kept, grad: Tensor, saved: Saved
) -> Gradients:
    weight = saved.load(kept_weight).to(grad.dtype)
    if isinstance(x, Blank):
        return _kernel_backward(
            options, grad, x.zeros(grad.device, grad.dtype), weight, saved.needs
        )
    first_whole = 0 if grad.dim() < weight.dim() else 2 if options.groups == 1 else 1
    grad_x = grad_weight = grad_bias = None
    for part in saved.parts(x, but=range(first_whole, grad.dim()), beside=bytes_of(grad)):
        if part is not None and part.dim == 1:  # a batch of one is cut by input channel
            of_weight = Part(0 if options.transposed else 1, part.start, part.stop)
            needs = (*saved.needs[:2], saved.needs[2] and grad_bias is None)
            found = _kernel_backward(
                options, grad, saved.load(x, part), of_weight.of(weight), needs
            )
            if found[1] is not None:
                grad_weight = torch.empty_like(weight) if grad_weight is None else grad_weight
                of_weight.of(grad_weight).copy_(found[1])
            grad_bias = found[2] if needs[2] else grad_bias
        else:
            found = _kernel_backward(
                options, cut(grad, part), saved.load(x, part), weight, saved.needs
            )
            grad_weight, grad_bias = (
                accumulate(grad_weight, found[1]),
                accumulate(grad_bias, found[2]),
            )
        if found[0] is not None:
            grad_x = assemble(grad_x, found[0], x, part)
        del found
    return grad_x, grad_weight, grad_bias


def _finish(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, options: _Options
) -> Tensor:
    call.release(x)
    kept = call.keep.lossy(x, styles.channels) if weight.requires_grad else Blank.like(x)
    backward = partial(_backward, options, kept, call.keep.exact(weight))
    return call.finish(call.output, backward, x, weight, bias)


@rule(F.conv1d, F.conv2d, F.conv3d)
def convolution(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor | None:
    if not is_packable(input):
        return None
    call.run_to_replace()
    each = partial(per_dimension, count=weight.dim() - 2)
    overhang = each(0)
    if isinstance(padding, str):
        reaches = zip(each(dilation), weight.shape[2:], strict=True)
        totals = [gap * (size - 1) * (padding == "same") for gap, size in reaches]
        padding, overhang = [total // 2 for total in totals], [total % 2 for total in totals]
    options = _Options(
        each(stride), each(padding), each(dilation), False, each(0), groups, overhang
    )
    return _finish(call, input, weight, bias, options)


@rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def transposed_convolution(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor | None:
    if not is_packable(input):
        return None
    call.run_to_replace()
    each = partial(per_dimension, count=weight.dim() - 2)
    sizes = each(stride), each(padding), each(dilation)
    options = _Options(*sizes, True, each(output_padding), groups, each(0))
    return _finish(call, input, weight, bias, options)
