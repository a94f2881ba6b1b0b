"""Norms. They keep their input lossily and their statistics exactly, and derive their output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn import torch_internals as internals
from actnn.control.entry import Kind
from actnn.ops.call import Call, Gradients
from actnn.ops.registry import NODE_RULES, rule
from actnn.ops.rerun import gradients_of
from actnn.ops.slices import assemble, cut
from actnn.store import styles
from actnn.store.saved import Held, Kept, Saved
from actnn.store.saver import Saver, is_packable
from actnn.store.sources import Recipe

aten = torch.ops.aten
Optional = Tensor | None


def _keep_weight(call: Call, weight: Optional) -> Kept | None:
    return None if weight is None else call.keep.exact(weight)


def _load(saved: Saved, kept: Kept | None) -> Any:
    return None if kept is None else saved.load(kept)


def _only_needed(found: Sequence[Optional], saved: Saved) -> Gradients:
    return [each if need else None for each, need in zip(found, saved.needs, strict=True)]


def _derive_by_channel(
    call: Call,
    out: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Optional,
    bias: Optional,
) -> Tensor:
    """The statistics are by channel, or by item of the batch and group of channels."""
    value = call.recipes.result(out)
    if call.recipes.fuse_norm(value, x, call.keep.normalized, (bias, weight), 1):
        return out
    if mean.dim() == 2:
        repeats = x.shape[1] // mean.shape[1]
        mean, inverse = (each.repeat_interleave(repeats, 1) for each in (mean, inverse))
    with torch.no_grad():
        factor = inverse.float() if weight is None else inverse.float() * weight
        shift = -mean.float() * factor if bias is None else bias - mean.float() * factor
    call.recipes.rescale(value, x, shift, factor)
    return out


# ---- BatchNorm


def _batch_backward(
    x: Kept,
    weight: Kept | None,
    statistics: list[Kept],
    training: bool,
    eps: float,
    grad: Tensor,
    saved: Saved,
) -> Gradients:
    mean, inverse, *running = map(saved.load, statistics)
    inputs = grad, saved.load(x).to(grad.dtype), _load(saved, weight)
    found = aten.native_batch_norm_backward(
        *inputs, *(running or (None, None)), mean, inverse, training, eps, list(saved.needs)
    )
    return _only_needed(found, saved)


def _frozen_backward(factor: Kept, grad: Tensor, saved: Saved) -> Gradients:
    grad_bias = grad.sum([0, *range(2, grad.dim())]) if saved.needs[1] else None
    return (grad * saved.load(factor)).to(grad.dtype) if saved.needs[0] else None, grad_bias


@rule(F.batch_norm)
def batch_norm(
    call: Call,
    input: Tensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional = None,
    bias: Optional = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Optional:
    if not is_packable(input):
        return None
    out: Tensor = call.run_to_replace()
    statistics: Sequence[Tensor] | None
    if training or running_mean is None or running_var is None:
        statistics = internals.norm_statistics(out)
    else:
        # Copies: a training call changes these with no new version. CUDA's backward wants the
        # mean and the inverse deviation in float32, and the running pair as they are.
        wide = running_mean.dtype if input.is_cpu else torch.float32
        running = running_mean.clone(), running_var.clone()
        statistics = running[0].to(wide), (running[1].to(wide) + eps).rsqrt(), *running
    if statistics is None:
        return out
    mean, inverse = statistics[:2]
    if training or (weight is not None and weight.requires_grad):
        # Running statistics may be far from this batch's, and then would even out nothing.
        style = styles.normalized_channels(input, (mean, inverse)) if training else styles.channels
        kept = call.keep.lossy(input, style), _keep_weight(call, weight)
        backward = partial(
            _batch_backward, *kept, list(map(call.keep.constant, statistics)), training, eps
        )
        out = call.finish(out, backward, input, weight, bias)
    else:
        call.keep.row(input, "nothing", 0)
        factor = (inverse if weight is None else inverse * weight).view(
            -1, *[1] * (input.dim() - 2)
        )
        out = call.finish(out, partial(_frozen_backward, call.keep.constant(factor)), input, bias)
    return _derive_by_channel(call, out, input, mean, inverse, weight, bias)


@rule(torch.batch_norm)
def positional_batch_norm(
    call: Call,
    input: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Optional:
    return batch_norm(call, input, mean, variance, weight, bias, training, momentum, eps)


def _sync_batch_norm(keep: Saver, node: Any, x: Tensor, *others: Tensor) -> bool:
    """Across processes, SyncBatchNorm is a Function of torch's. Only its saving is replaced."""
    if (
        not internals.is_ordinary(x)
        or keep.reason_to_keep_exact(x)
        or internals.has_saved_tensor_hooks()
    ):
        return False
    mean, inverse = others[-3:-1]
    kept = keep.lossy(x.detach(), styles.normalized_channels(x, (mean, inverse)))
    keep.forbid_trials()
    internals.replace_first_saved(node, Held.of(kept, keep.tensors), Held.load)
    return True


NODE_RULES[internals.SYNC_BATCH_NORM] = _sync_batch_norm


# ---- GroupNorm and InstanceNorm


def _group_backward(
    x: Kept, weight: Kept | None, statistics: list[Kept], eps: float, grad: Tensor, saved: Saved
) -> Gradients:
    mean, inverse = (saved.load(each).float() for each in statistics)
    channels, groups = grad.shape[1], mean.shape[1]
    scale = mean.new_ones(channels) if weight is None else saved.load(weight).float()
    if not saved.simple:  # the kernel below has no derivative of its own
        inputs = [saved.load(x).float(), scale, torch.zeros_like(scale)]
        return gradients_of(
            lambda x, w, b: F.group_norm(x, groups, w, b, eps),
            inputs,
            saved.needs,
            grad.float(),
        )
    grad_x, grad_affine = None, mean.new_zeros(2, channels)
    for part in saved.parts(x, but=range(2 if groups == channels else 1, grad.dim())):
        by_channel = slice(part.start, part.stop) if part and part.dim == 1 else slice(None)
        pair = [each.float().contiguous() for each in (cut(grad, part), saved.load(x, part))]
        moments = [cut(each, part).contiguous() for each in (mean, inverse)]
        sizes = *pair[0].shape[:2], math.prod(grad.shape[2:]), moments[0].shape[1]
        piece, *affine = aten.native_group_norm_backward(
            *pair, *moments, scale[by_channel], *sizes, [True] * 3
        )
        grad_x = assemble(grad_x, piece.to(grad.dtype), x, part)
        grad_affine[:, by_channel] += torch.stack(affine)
        del pair, piece
    return _only_needed([grad_x, *grad_affine], saved)


def _grouped(call: Call, x: Tensor, weight: Optional, bias: Optional, eps: float) -> Optional:
    if not is_packable(x):
        return None
    out: Tensor = call.run_to_replace()
    if (found := internals.norm_statistics(out)) is None:
        return out
    statistics = [each.view(x.shape[0], -1) for each in found]
    style = styles.normalized_groups(x, (statistics[0], statistics[1]))
    kept = call.keep.lossy(x, style), _keep_weight(call, weight)
    backward = partial(_group_backward, *kept, list(map(call.keep.constant, statistics)), eps)
    out = call.finish(out, backward, x, weight, bias)
    return _derive_by_channel(call, out, x, statistics[0], statistics[1], weight, bias)


@rule("group_norm")
def group_norm(
    call: Call,
    input: Tensor,
    num_groups: int,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Optional:
    return _grouped(call, input, weight, bias, eps)


@rule(F.instance_norm)
def instance_norm(
    call: Call,
    input: Tensor,
    running_mean: Optional = None,
    running_var: Optional = None,
    weight: Optional = None,
    bias: Optional = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Optional:
    if use_input_stats:
        return _grouped(call, input, weight, bias, eps)
    return batch_norm(call, input, running_mean, running_var, weight, bias, False, momentum, eps)


# ---- LayerNorm and RMSNorm


def _normalized(steps: Sequence[Any], x: Tensor, *operands: Tensor) -> Tensor:
    for step, operand in zip(steps, operands, strict=True):
        step(x, operand)
    return x


def _derive_by_row(call: Call, out: Tensor, x: Tensor, *operands: Optional) -> Tensor:
    """The operands are the mean, the inverse deviation, the weight and the bias."""
    value, root = call.recipes.result(out), call.keep.normalized
    if x.is_contiguous() and call.recipes.fuse_norm(value, x, root, (operands[3], operands[2]), -1):
        return out
    steps = zip((Tensor.sub_, Tensor.mul_, Tensor.mul_, Tensor.add_), operands, strict=True)
    present = [(step, operand) for step, operand in steps if operand is not None]
    recipe = Recipe(
        partial(_normalized, [step for step, _ in present]), cost=len(present), is_norm=True
    )
    call.recipes.derive(value, recipe, x, *(operand for _, operand in present))
    return out


def _layer_backward(
    x: Kept,
    weight: Kept | None,
    statistics: list[Kept],
    shape: Sequence[int],
    grad: Tensor,
    saved: Saved,
) -> Gradients:
    mean, inverse = map(saved.load, statistics)
    scale = mean.new_ones(shape) if weight is None else saved.load(weight)
    if weight is None or grad.dtype == torch.float32:  # autocast may have widened it
        scale = scale.to(mean.dtype if grad.device.type == "cpu" else grad.dtype)
    # The kernel reads only the shape of the bias.
    inputs = grad, saved.load(x).to(grad.dtype), shape, mean, inverse, scale, scale.detach()
    return _only_needed(aten.native_layer_norm_backward(*inputs, list(saved.needs)), saved)


@rule("layer_norm")
def layer_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Optional:
    if not is_packable(input):
        return None
    out: Tensor = call.run_to_replace()
    if (statistics := internals.norm_statistics(out)) is None:
        return out
    call.keep.kind = Kind.PRODUCT
    style = styles.normalized_rows(input, range(-len(normalized_shape), 0), statistics)
    kept = call.keep.lossy(input, style), _keep_weight(call, weight)
    backward = partial(
        _layer_backward, *kept, list(map(call.keep.constant, statistics)), tuple(normalized_shape)
    )
    out = call.finish(out, backward, input, weight, bias)
    return _derive_by_row(call, out, input, *statistics, weight, bias)


def _rms_backward(
    kept: Kept, weight: Kept | None, statistic: Kept, dims: list[int], grad: Tensor, saved: Saved
) -> Gradients:
    x, inverse = saved.load(kept).float(), saved.load(statistic)
    if torch.is_grad_enabled():  # the exact statistic, with the derivative that it has in x
        mean_square = x.square().mean(dims, keepdim=True)
        inverse = (inverse.pow(-2) + (mean_square - mean_square.detach())).rsqrt()
    x = x * inverse
    grad_weight = (grad * x).sum_to_size(x.shape[dims[0] :]) if saved.needs[1] else None
    grad = grad.float() if weight is None else grad.float() * saved.load(weight)
    return torch.addcmul(
        grad, x, (grad * x).mean(dims, keepdim=True), value=-1
    ) * inverse, grad_weight


@rule("rms_norm")
def rms_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Optional = None,
    eps: float | None = None,
) -> Optional:
    if not is_packable(input):
        return None
    out: Tensor = call.run_to_replace()
    dims = list(range(-len(normalized_shape), 0))
    norm = torch.linalg.vector_norm(input.detach(), dim=dims, keepdim=True, dtype=torch.float32)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    inverse = norm.square_().div_(math.prod(normalized_shape)).add_(eps).rsqrt_()
    call.keep.kind = Kind.PRODUCT
    style = styles.normalized_rows(input, dims, (torch.zeros_like(inverse), inverse))
    kept = call.keep.lossy(input, style), _keep_weight(call, weight)
    out = call.finish(
        out, partial(_rms_backward, *kept, call.keep.constant(inverse), dims), input, weight
    )
    return _derive_by_row(call, out, input, None, inverse, weight, None)
