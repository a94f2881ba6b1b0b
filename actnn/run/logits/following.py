"""The autograd node of every operator on stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from actnn._torch.autograd import retains_graph
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_plain_gradient, torch_functions_off
from actnn.codec.autocast import autocast_off
from actnn.rules.registry import spellings
from actnn.rules.rerun import gradients_of
from actnn.rules.rule import Gradients
from actnn.run.logits.gradients import Sum
from actnn.run.logits.stand_ins import HANDLERS, LazyGradient, StandIn, lazy_sum

_Tensor = TypeVar("_Tensor", bound=Tensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])
Backward = Callable[[Any, Tensor], Gradients]  # takes the node and the gradient


def handler_for(*operators: Any) -> Callable[[_Function], _Function]:
    """Registers a function for torch's functions, or for names in all their spellings."""

    def register(function: _Function) -> _Function:
        for operator in operators:
            for each in spellings(operator) if isinstance(operator, str) else [operator]:
                HANDLERS[each] = function
        return function

    return register


class Lazy(torch.autograd.Function):
    makes_activations = True

    @staticmethod
    def forward(ctx: Any, job: tuple[Tensor, Backward], *inputs: Tensor) -> Tensor:
        result, ctx.derive = job
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        derive, _ = ctx.derive, ctx.saved_tensors  # PyTorch's own error if the graph has been freed
        if not retains_graph():
            ctx.derive = None
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        with torch_functions_off(), autocast_off(grad.device):
            return None, *derive(ctx, grad)


def attached(result: _Tensor, backward: Backward, *inputs: Tensor) -> _Tensor:
    out: _Tensor = Lazy.apply((result, backward), *inputs)
    return out


def identical(result: StandIn, x: StandIn) -> StandIn:
    """For a copy or a cast."""
    place, dtype = x.place, x.dtype

    def backward(_: Any, grad: Tensor) -> Gradients:
        total = lazy_sum(grad, place)
        return [made_dense(grad) if total is None else LazyGradient.of(total, place, dtype)]

    return attached(result, backward, x)


def made_dense(x: Tensor) -> Tensor:
    return x.dense("backward") if isinstance(x, StandIn) else x


def _frozen(x: Tensor, needs_values: bool) -> Callable[[], Tensor]:
    """Gives `x` as it is now, with its history."""
    if not isinstance(x, StandIn):
        copy = x.clone()
        return lambda: copy
    if needs_values:
        twin = identical(StandIn.of(x.matrix, x.place), x)
        return lambda: twin.dense("backward")
    shape, strides, dtype, device = x.shape, x.stride(), x.dtype, x.device
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def followed(
    result: _Tensor,
    inputs: Sequence[Tensor],
    function: Callable[..., Tensor],
    lazily: Callable[[Any, Sequence[bool]], Sequence[Sum | Tensor | None]],
    is_affine: bool = False,
) -> _Tensor:
    """Gives `result`, which is `function(*inputs)`, its history.

    `lazily(grad, needs)` gets a `Sum` if the result is a stand-in, and gives one for each input
    that is. Where someone has made the gradient whole, or wants its history, `function` serves.
    """
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return result
    place = result.place if isinstance(result, StandIn) else None
    targets = [(x.place, x.dtype) if isinstance(x, StandIn) else None for x in inputs]
    frozen = [_frozen(x, not is_affine) for x in inputs]

    def backward(node: Any, grad: Tensor) -> Gradients:
        needs = node.needs_input_grad[1:]
        if place is not None:
            incoming: Any = lazy_sum(grad, place)
        else:
            incoming = grad if is_plain_gradient(grad) and not torch.is_grad_enabled() else None
        if incoming is None:
            return gradients_of(function, [each() for each in frozen], needs, made_dense(grad))
        found: Sequence[Any] = lazily(incoming, needs)
        for each, target in zip(found, targets, strict=True):
            if target and each is not None and each.read is None:
                read = target[0].flags(grad.device) if place is None else incoming.read
                each.read = None if read is None else read[: each.height]
        return [
            LazyGradient.of(each, *target) if target and each is not None else each
            for each, target in zip(found, targets, strict=True)
        ]

    return attached(result, backward, *inputs)
