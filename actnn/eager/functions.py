"""The autograd.Functions for Linear, convolution, ReLU and BatchNorm.

Each runs PyTorch's own kernel, and saves less than PyTorch's node would. `SAVED` names what it
saves as its rule knows it, and the keeper packs those tensors like any other node's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.autograd import direct_apply
from actnn._torch.dispatch import is_ordinary, is_plain_gradient
from actnn.codec import masks
from actnn.codec.autocast import autocast_off
from actnn.codec.layout import DTYPES, is_dense, with_strides
from actnn.rules.table import LEAST_ELEMENTS

aten = torch.ops.aten
Gradients = tuple[Tensor | None, ...]


def _unless_unused(
    backward: Callable[[Any, Tensor], Gradients],
) -> Callable[[Any, Tensor | None], Gradients]:
    """As with PyTorch's own nodes, a result that gets no gradient gives none to the weights."""
    return lambda ctx, grad: (
        (None,) * len(ctx.needs_input_grad) if grad is None else backward(ctx, grad)
    )


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


class Linear(torch.autograd.Function):
    """Under autocast it keeps no copy of the weight."""

    OPERATOR, SAVED, makes_activations = "mm", ("self", "weight"), True

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _save(ctx, x if weight.requires_grad else None, weight)
        return _unviewed(_uncached(F.linear, x, weight, bias))

    @staticmethod
    @_unless_unused
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, weight), needs, rows = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
            grad.reshape(-1, grad.shape[-1]),
        )
        with autocast_off(grad.device):
            of_weight = rows.T @ x.reshape(-1, x.shape[-1]).to(grad.dtype) if needs[1] else None
            del x
            of_input = grad @ weight.to(grad.dtype) if needs[0] else None
            return of_input, of_weight, rows.sum(0) if needs[2] else None


class Convolution(torch.autograd.Function):
    """It keeps no input for a weight that is frozen."""

    OPERATOR, SAVED, makes_activations = "convolution", ("input", "weight"), True

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, function: Any, options: Any
    ) -> Tensor:
        _save(ctx, x if weight.requires_grad else None, weight)
        ctx.options, ctx.layout = options, (x.shape, x.stride())
        return _unviewed(_uncached(function, x, weight, bias, *options))

    @staticmethod
    @_unless_unused
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, weight), (stride, padding, dilation, groups) = ctx.saved_tensors, ctx.options
        x = grad.new_empty_strided(*ctx.layout) if x is None else x.to(grad.dtype)
        geometry = stride, padding, dilation, False, [0] * len(stride), groups
        with autocast_off(grad.device):
            operands = grad, x, weight.to(grad.dtype), [weight.shape[0]]
            return (
                *aten.convolution_backward(*operands, *geometry, ctx.needs_input_grad[:3]),
                None,
                None,
            )


class ReLU(torch.autograd.Function):
    """It writes a mask of one bit an element in the same pass as its result."""

    OPERATOR, SAVED = "relu", ("mask",)

    @staticmethod
    def forward(ctx: Any, x: Tensor, in_place: bool) -> Tensor:
        out = x if in_place else torch.empty_like(x)
        _save(ctx, masks.relu(x, out))
        ctx.strides = x.stride()
        if in_place:
            ctx.mark_dirty(x)
        ctx.result = out  # until the keeper has counted it
        return out

    @staticmethod
    @_unless_unused
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (mask,) = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_plain_gradient(grad):
            return torch.where(
                masks.unpacked(mask, grad.shape, ctx.strides, torch.bool), grad, 0
            ), None
        return masks.apply(with_strides(grad, ctx.strides), mask, 1.0, 0.0), None


class BatchNorm(torch.autograd.Function):
    """It holds no running statistics, which its backward does not read in training."""

    OPERATOR, SAVED = "native_batch_norm", ("input", "weight", "result1", "result2", "reserve")

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Any,
        momentum: float,
        eps: float,
    ) -> Tensor:
        found = aten._batch_norm_impl_index(
            x, weight, bias, *running, True, momentum, eps, torch.backends.cudnn.enabled
        )
        out, mean, inverse, reserve, ctx.kernel = found
        _save(ctx, x, weight, mean, inverse, reserve)
        ctx.eps, ctx.bias = eps, bias
        return _unviewed(out)

    @staticmethod
    @_unless_unused
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, mean, inverse, reserve = ctx.saved_tensors
        needs = ctx.needs_input_grad[:3]
        found = aten._batch_norm_impl_index_backward(
            ctx.kernel, x, grad, weight, None, None, mean, inverse, True, ctx.eps, needs, reserve
        )
        return (
            *(each if is_needed else None for each, is_needed in zip(found, needs, strict=True)),
            None,
            None,
            None,
        )


def _uncached(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Autocast would keep its copy of the weight until its block ends."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        return function(*args)
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _unviewed(x: Tensor) -> Tensor:
    """Autograd would forbid writing in place to a view that a Function has made."""
    return x.data


_linear, _convolution, _relu, _batch_norm = map(
    direct_apply, (Linear, Convolution, ReLU, BatchNorm)
)


def _is_usual(x: Any, *others: Tensor | None) -> bool:
    is_large = is_ordinary(x) and x.dtype in DTYPES and x.numel() >= LEAST_ELEMENTS
    given = [x, *(each for each in others if each is not None)]
    return is_large and all(map(is_ordinary, given)) and any(each.requires_grad for each in given)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    is_matrix = weight.dim() == 2 and (bias is None or bias.dim() == 1)
    is_of_weights = isinstance(weight, torch.nn.Parameter) and not isinstance(
        input, torch.nn.Parameter
    )
    # For other layouts, PyTorch picks its kernel by whether the weight needs a gradient.
    is_matrix = is_matrix and is_ordinary(input) and (input.dim() == 2 or input.is_contiguous())
    return (
        _linear(input, weight, bias)
        if is_matrix and is_of_weights and _is_usual(input, weight, bias)
        else None
    )


def _convolution_by(function: Callable[..., Tensor], rank: int) -> Callable[..., Tensor | None]:
    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        if (
            isinstance(padding, str)
            or input.dim() != rank + 2
            or not _is_usual(input, weight, bias)
        ):
            return None
        sizes = (
            [*x] * (rank // len(x)) if isinstance(x, Sequence) else [x] * rank
            for x in (stride, padding, dilation)
        )
        return (
            _convolution(input, weight, bias, function, (*sizes, groups))
            if is_dense(input)
            else None
        )

    return convolution


def relu(input: Tensor, inplace: bool = False) -> Tensor | None:
    may_write = not inplace or not (input.is_leaf or input._is_view())
    return _relu(input, inplace) if _is_usual(input) and is_dense(input) and may_write else None


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if not (
        training
        and eps > 0
        and _is_usual(input, weight, bias)
        and input.dim() > 1
        and input.numel() > input.shape[1]
    ):
        return None
    return _batch_norm(input, weight, bias, (running_mean, running_var), momentum, eps)  # type: ignore[no-any-return]


# Each returns None to leave a call to PyTorch.
WRAPPERS: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: linear,
    **{f: _convolution_by(f, rank) for rank, f in enumerate((F.conv1d, F.conv2d, F.conv3d), 1)},
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), lambda input: relu(input, True)),
    F.batch_norm: batch_norm,
}
