"""Norms. They keep their input lossily and their statistics exactly, and derive their output.

Their first two extras are the mean and the inverse deviation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.autograd import norm_statistics
from actnn.codec.programs import terms
from actnn.codec.programs.terms import Term
from actnn.rules import fused_norms, styles
from actnn.rules.fused_norms import INPUT, WEIGHT, Types
from actnn.rules.registry import rule_for
from actnn.rules.rerun import gradients_of
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.rules.shortcuts import TakesMask
from actnn.rules.slices import assemble, cut
from actnn.saved.derived import Recipe
from actnn.saved.reading import Reading
from actnn.tape import Form, Kind

aten = torch.ops.aten
OptionalOperand = Operand | None
Run = Callable[[], Tensor]
Outcome = tuple[Tensor, Sequence[Any] | None]
# The true gradient of a norm over fewer elements cancels, and leaves nothing but the noise.
_LEAST_SLICE = 3


def _tensor(x: OptionalOperand, tensors: Sequence[Tensor]) -> Any:
    return None if x is None else tensors[x.position].detach()


def _keep(
    rule: Rule, x: Operand, style: styles.Style, weight: OptionalOperand, bias: OptionalOperand
) -> Types:
    rule.lossy(x, style, affine=(bias, weight))
    if weight is not None:
        rule.exact(weight)
    return Types(x.dtype, weight.dtype if weight else None, bias.dtype if bias else None)


def _affine_size(weight: OptionalOperand, bias: OptionalOperand) -> int:
    return next((x.numel for x in (weight, bias) if x is not None), 1)


def _only_needed(found: Sequence[Tensor | None], saved: Reading) -> Gradients:
    return [each if need else None for each, need in zip(found, saved.needs, strict=True)]


def _with_statistics(run: Run, _: object) -> Outcome:
    out = run()
    return out, norm_statistics(out)


def _factor_and_shift(
    x: Operand,
    weight: OptionalOperand,
    bias: OptionalOperand,
    tensors: Sequence[Tensor],
    extras: Sequence[Any],
) -> Sequence[Tensor]:
    """The statistics are by channel, or by item of the batch and group of channels."""
    mean, factor = extras[0].float(), extras[1].float()
    if mean.dim() == 2:
        mean, factor = (v.repeat_interleave(x.shape[1] // v.shape[1], 1) for v in (mean, factor))
    factor = factor.clone() if weight is None else factor * _tensor(weight, tensors)
    shift = -mean * factor if bias is None else _tensor(bias, tensors) - mean * factor
    shape = (-1, x.shape[1]) + (1,) * (x.ndim - 2)
    return factor.view(shape), shift.view(shape)


_AFFINE = Recipe(
    lambda x, factor, shift: x.mul_(factor).add_(shift),
    passes=2,
    form=Form.NORM,
    formula=(terms.multiply_add,),
)


def _derive_by_channel(
    rule: Rule, x: Operand, weight: OptionalOperand, bias: OptionalOperand
) -> None:
    rule.constants = partial(_factor_and_shift, x, weight, bias)
    rule.derive(_AFFINE, x, is_elementwise=False)


# ---- BatchNorm


def _batch_backward(
    types: Types, training: bool, eps: float, grad: Tensor, saved: Reading
) -> Gradients:
    if fused := fused_norms.batch_norm(types, training, grad, saved):
        return fused
    mean, inverse, *running = [each.get() for each in saved.holdings.extras]
    weight = saved.load(WEIGHT).contiguous() if types.weight else None  # the kernel assumes so
    inputs = grad, saved.load(INPUT, dtype=grad.dtype), weight
    found = aten.native_batch_norm_backward.default(
        *inputs, *(running or (None, None)), mean, inverse, training, eps, saved.needs
    )
    return _only_needed(found, saved)


def _with_running_statistics(
    mean: Operand, variance: Operand, eps: float, run: Run, tensors: Sequence[Tensor]
) -> Outcome:
    # Copies: a training call changes these with no new version. CUDA's backward wants the mean and
    # the inverse deviation in float32, and the running pair as they are.
    out, running = run(), [_tensor(each, tensors).clone() for each in (mean, variance)]
    wide = mean.dtype if out.is_cpu else torch.float32
    return out, (running[0].to(wide, copy=True), (running[1].to(wide) + eps).rsqrt(), *running)


def _frozen_forward(
    statistics: Callable[..., Any], weight: OptionalOperand, run: Run, tensors: Sequence[Tensor]
) -> Outcome:
    out, (mean, inverse, *_) = statistics(run, tensors)
    factor = inverse.clone() if weight is None else inverse * _tensor(weight, tensors)
    return out, (mean, inverse, factor.view(-1, *[1] * (out.dim() - 2)))


def _frozen_backward(grad: Tensor, saved: Reading) -> Gradients:
    grad_bias = grad.sum([0, *range(2, grad.dim())]) if saved.needs[1] else None
    return (grad * saved.extra(2)).to(grad.dtype) if saved.needs[0] else None, grad_bias


@rule_for(F.batch_norm)
def batch_norm(
    rule: Rule,
    input: Operand,
    running_mean: OptionalOperand,
    running_var: OptionalOperand,
    weight: OptionalOperand = None,
    bias: OptionalOperand = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> None:
    if not input.is_packable or (training and input.numel < _LEAST_SLICE * input.shape[1]):
        return
    forward: Callable[..., Outcome] = _with_statistics
    if not (training or running_mean is None or running_var is None):
        forward = partial(_with_running_statistics, running_mean, running_var, eps)
    if training or (weight is not None and weight.requires_grad):
        # Running statistics may be far from this batch's, and then would even out nothing.
        by_batch = styles.normalized_channels(input.shape, _affine_size(weight, bias))
        types = _keep(rule, input, by_batch if training else styles.channels, weight, bias)
        rule.pattern = TakesMask(partial(fused_norms.batch_norm, types, training))
        backward = partial(_batch_backward, types, training, eps)
        rule.replace(backward, input, weight, bias, forward=forward)
    else:
        forward = partial(_frozen_forward, forward, weight)
        rule.replace(_frozen_backward, input, bias, forward=forward)
    _derive_by_channel(rule, input, weight, bias)


@rule_for(torch.batch_norm)
def positional_batch_norm(
    rule: Rule,
    input: Operand,
    weight: OptionalOperand,
    bias: OptionalOperand,
    mean: OptionalOperand,
    variance: OptionalOperand,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> None:
    batch_norm(rule, input, mean, variance, weight, bias, training, momentum, eps)


# ---- GroupNorm and InstanceNorm


def _group_forward(run: Run, _: object) -> Outcome:
    out = run()
    found = norm_statistics(out)
    return out, found and [each.view(out.shape[0], -1) for each in found]


def _group_backward(types: Types, eps: float, grad: Tensor, saved: Reading) -> Gradients:
    mean, inverse = saved.extra(0).float(), saved.extra(1).float()
    channels, groups = grad.shape[1], mean.shape[1]
    scale = saved.load(WEIGHT).float() if types.weight else mean.new_ones(channels)
    if not saved.is_simple:  # the kernel below has no derivative of its own
        inputs = [saved.load(INPUT).float(), scale, torch.zeros_like(scale)]
        return gradients_of(
            lambda x, w, b: F.group_norm(x, groups, w, b, eps), inputs, saved.needs, grad.float()
        )
    grad_x, grad_affine = None, mean.new_zeros(2, channels)
    for part in saved.parts(INPUT, but=range(2 if groups == channels else 1, grad.dim())):
        by_channel = slice(part.start, part.stop) if part and part.dim == 1 else slice(None)
        pair = [each.float().contiguous() for each in (cut(grad, part), saved.load(INPUT, part))]
        moments = [cut(each, part).contiguous() for each in (mean, inverse)]
        sizes = *pair[0].shape[:2], math.prod(grad.shape[2:]), moments[0].shape[1]
        piece, *affine = aten.native_group_norm_backward(
            *pair, *moments, scale[by_channel], *sizes, [True] * 3
        )
        grad_x = assemble(grad_x, piece.to(grad.dtype), saved.geometry(INPUT), part)
        grad_affine[:, by_channel] += torch.stack(affine)
        del pair, piece
    return _only_needed([grad_x, *grad_affine], saved)


@rule_for("group_norm")
def group_norm(
    rule: Rule,
    input: Operand,
    num_groups: int,
    weight: OptionalOperand = None,
    bias: OptionalOperand = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> None:
    if input.is_packable and input.numel >= _LEAST_SLICE * input.shape[0] * num_groups:
        style = styles.normalized_groups(input.shape, num_groups, _affine_size(weight, bias))
        backward = partial(_group_backward, _keep(rule, input, style, weight, bias), eps)
        rule.replace(backward, input, weight, bias, forward=_group_forward)
        if input.numel >= 16 * input.shape[0] * input.shape[1]:  # or the factors are not small
            _derive_by_channel(rule, input, weight, bias)


@rule_for(F.instance_norm)
def instance_norm(
    rule: Rule,
    input: Operand,
    running_mean: OptionalOperand = None,
    running_var: OptionalOperand = None,
    weight: OptionalOperand = None,
    bias: OptionalOperand = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> None:
    if use_input_stats:
        return group_norm(rule, input, input.shape[1], weight, bias, eps)
    batch_norm(rule, input, running_mean, running_var, weight, bias, False, momentum, eps)


# ---- LayerNorm and RMSNorm


class _Steps(tuple[Any, ...]):
    """As a plain tuple, they would be taken for a formula."""


def _normalized(steps: Iterable[Any], x: Any, *operands: Any) -> Any:
    for step, operand in zip(steps, operands, strict=True):
        x = step(x, operand)
    return x


def _row_constants(
    weight: OptionalOperand, bias: OptionalOperand, tensors: Sequence[Tensor], extras: Sequence[Any]
) -> Sequence[Tensor]:
    found = *extras, _tensor(weight, tensors), _tensor(bias, tensors)
    return [each.clone() for each in found if each is not None]


def _keep_rows(
    rule: Rule, x: Operand, shape: Sequence[int], weight: OptionalOperand, bias: OptionalOperand
) -> Types:
    rule.kind = Kind.PRODUCT
    style = styles.normalized_rows(x.geometry, range(-len(shape), 0), _affine_size(weight, bias))
    return _keep(rule, x, style, weight, bias)


def _derive_by_row(
    rule: Rule, x: Operand, has_mean: bool, weight: OptionalOperand, bias: OptionalOperand
) -> None:
    if 8 * _affine_size(weight, bias) <= x.numel:
        wanted = has_mean, True, weight, bias
        present = [*compress((Tensor.sub_, Tensor.mul_, Tensor.mul_, Tensor.add_), wanted)]
        formula = (
            _normalized,
            _Steps(compress((Term.__sub__, Term.__mul__, Term.__mul__, Term.__add__), wanted)),
        )
        rule.constants = partial(_row_constants, weight, bias)
        recipe = Recipe(
            partial(_normalized, present), passes=len(present), form=Form.NORM, formula=formula
        )
        rule.derive(recipe, x, is_elementwise=False)


def _layer_backward(types: Types, shape: Sequence[int], grad: Tensor, saved: Reading) -> Gradients:
    if fused := fused_norms.row_norm(types, shape, grad, saved):
        return fused
    mean, inverse = saved.extra(0), saved.extra(1)
    scale = saved.load(WEIGHT) if types.weight else mean.new_ones(shape)
    if not types.weight or grad.dtype is torch.float32:  # autocast may have widened it
        dtype = mean.dtype if grad.is_cpu else grad.dtype
        scale = scale if scale.dtype is dtype else scale.to(dtype)
    bias = scale if saved.is_simple else scale.detach()  # the kernel reads only its shape
    inputs = grad, saved.load(INPUT, dtype=grad.dtype), shape, mean, inverse, scale, bias
    return _only_needed(aten.native_layer_norm_backward.default(*inputs, saved.needs), saved)


@rule_for("layer_norm")
def layer_norm(
    rule: Rule,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: OptionalOperand = None,
    bias: OptionalOperand = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> None:
    if input.is_packable and math.prod(normalized_shape) >= _LEAST_SLICE:
        types = _keep_rows(rule, input, normalized_shape, weight, bias)
        backward = partial(_layer_backward, types, normalized_shape)
        rule.replace(backward, input, weight, bias, forward=_with_statistics)
        _derive_by_row(rule, input, True, weight, bias)


def _rms_forward(
    x: Operand, dims: list[int], eps: float, run: Run, tensors: Sequence[Tensor]
) -> Outcome:
    out, width = run(), math.prod(x.shape[dims[0] :])
    norm = torch.linalg.vector_norm(
        _tensor(x, tensors), dim=dims, keepdim=True, dtype=torch.float32
    )
    return out, (None, norm.square_().div_(width).add_(eps).rsqrt_())


def _rms_backward(types: Types, dims: list[int], grad: Tensor, saved: Reading) -> Gradients:
    if fused := fused_norms.row_norm(types, grad.shape[dims[0] :], grad, saved):
        return fused
    x, inverse = saved.load(INPUT).float(), saved.extra(1)
    if torch.is_grad_enabled():  # the exact statistic, with the derivative that it has in x
        mean_square = x.square().mean(dims, keepdim=True)
        inverse = (inverse.pow(-2) + (mean_square - mean_square.detach())).rsqrt()
    x = x * inverse
    grad_weight = (grad * x).sum_to_size(x.shape[dims[0] :]) if saved.needs[1] else None
    grad = grad.float() * saved.load(WEIGHT) if types.weight else grad.float()
    along = (grad * x).mean(dims, keepdim=True)
    return torch.addcmul(grad, x, along, value=-1) * inverse, grad_weight


@rule_for("rms_norm")
def rms_norm(
    rule: Rule,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: OptionalOperand = None,
    eps: float | None = None,
) -> None:
    if input.is_packable and math.prod(normalized_shape) >= _LEAST_SLICE:
        dims = list(range(-len(normalized_shape), 0))
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        types = _keep_rows(rule, input, normalized_shape, weight, None)
        forward = partial(_rms_forward, input, dims, eps)
        rule.replace(partial(_rms_backward, types, dims), input, weight, forward=forward)
        _derive_by_row(rule, input, False, weight, None)
