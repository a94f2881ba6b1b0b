"""Convolutions and transposed convolutions in one to three dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec.layout import bytes_of
from actnn.rules import styles
from actnn.rules.registry import rule_for
from actnn.rules.rerun import Blank
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.rules.slices import accumulate, assemble, cut
from actnn.saved.reading import Part, Reading

Sizes = int | Sequence[int]
_KERNEL = torch.ops.aten.convolution_backward.default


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
) -> Sequence[Tensor | None]:
    shape, is_batched = x.shape, x.dim() == weight.dim()
    if not is_batched:
        grad, x = grad[None], x[None]
    if overhangs := any(options.overhang):
        x = F.pad(x, [side for extra in reversed(options.overhang) for side in (0, extra)])
    grad_x, *others = _KERNEL(grad, x, weight, [grad.shape[1]], *options[:-1], needs)
    if needs[0] and (overhangs or not is_batched):
        grad_x = (grad_x if is_batched else grad_x[0])[tuple(map(slice, shape))]
    return [each if need else None for each, need in zip((grad_x, *others), needs, strict=True)]


def _backward(
    options: _Options,
    x: int | Blank,
    in_turn: Blank | None,
    kept_weight: int,
    grad: Tensor,
    saved: Reading,
) -> Gradients:
    weight = saved.load(kept_weight, dtype=grad.dtype)
    if isinstance(x, Blank):
        return _kernel_backward(
            options, grad, x.zeros(grad.device, grad.dtype), weight, saved.needs
        )
    first_whole = 0 if grad.dim() < weight.dim() else 2 if options.groups == 1 else 1
    grad_x = grad_weight = grad_bias = None
    parts, needs = saved.parts(x, range(first_whole, grad.dim()), bytes_of(grad)), saved.needs
    if in_turn and 2 * in_turn.geometry.numel <= grad.numel():
        parts = (None,)  # the node before this one has needed more: twice this gradient
    elif in_turn and len(parts) > 1 and needs[0]:  # x is gone before its gradient is made
        _, *others = _kernel_backward(
            options, grad, saved.load(x, dtype=grad.dtype), weight, (False, *needs[1:])
        )
        blank = grad.new_empty(()).expand(in_turn.geometry.shape)
        grad_x, *_ = _kernel_backward(options, grad, blank, weight, (True, False, False))
        return grad_x, *others
    for part in parts:
        if part is None:
            return _kernel_backward(
                options, grad, saved.load(x, dtype=grad.dtype), weight, saved.needs
            )
        if part.dim == 1:  # a batch of one is cut by input channel
            of_weight = Part(0 if options.transposed else 1, part.start, part.stop)
            needs = (*saved.needs[:2], saved.needs[2] and grad_bias is None)
            found = _kernel_backward(
                options, grad, saved.load(x, part, grad.dtype), of_weight.of(weight), needs
            )
            if found[1] is not None:
                grad_weight = torch.empty_like(weight) if grad_weight is None else grad_weight
                of_weight.of(grad_weight).copy_(found[1])
            grad_bias = found[2] if needs[2] else grad_bias
        else:
            found = _kernel_backward(
                options, cut(grad, part), saved.load(x, part, grad.dtype), weight, saved.needs
            )
            grad_weight, grad_bias = (
                accumulate(grad_weight, found[1]),
                accumulate(grad_bias, found[2]),
            )
        if found[0] is not None:
            grad_x = assemble(grad_x, found[0], saved.geometry(x), part)
        del found
    return grad_x, grad_weight, grad_bias


def _replace(
    rule: Rule, x: Operand, weight: Operand, bias: Operand | None, options: _Options
) -> None:
    rule.release(x)
    read = rule.lossy(x, styles.channels) if weight.requires_grad else Blank.like(x)
    # A CPU's kernels copy their operands into layouts of their own, which only slices keep small.
    # Without the input, they take their layout from the weight.
    has_one_layout = (x.geometry.strides[-1] == 1) == (weight.geometry.strides[-1] == 1)
    in_turn = Blank.like(x) if rule.setting.is_accelerated and has_one_layout else None
    rule.replace(partial(_backward, options, read, in_turn, rule.exact(weight)), x, weight, bias)
    rule.needs_no_graph = True


@rule_for(F.conv1d, F.conv2d, F.conv3d)
def convolution(
    rule: Rule,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> None:
    if not input.is_packable:
        return
    each = partial(per_dimension, count=weight.ndim - 2)
    overhang = each(0)
    if isinstance(padding, str):
        reaches = zip(each(dilation), weight.shape[2:], strict=True)
        totals = [gap * (size - 1) * (padding == "same") for gap, size in reaches]
        padding, overhang = [total // 2 for total in totals], [total % 2 for total in totals]
    options = _Options(
        each(stride), each(padding), each(dilation), False, each(0), groups, overhang
    )
    _replace(rule, input, weight, bias, options)


@rule_for(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def transposed_convolution(
    rule: Rule,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> None:
    if not input.is_packable:
        return
    each = partial(per_dimension, count=weight.ndim - 2)
    sizes = each(stride), each(padding), each(dilation)
    options = _Options(*sizes, True, each(output_padding), groups, each(0))
    _replace(rule, input, weight, bias, options)
