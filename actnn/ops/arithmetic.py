"""Elementwise sums, products and quotients, from which hand-written layers are built."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from actnn.control.entry import Kind
from actnn.ops.call import Call, Gradients, is_number
from actnn.ops.registry import rule
from actnn.ops.rerun import bind_options
from actnn.ops.slices import times
from actnn.ops.squares import square
from actnn.store.saved import Kept, Saved
from actnn.store.saver import is_packable
from actnn.store.sources import SUM, Recipe
from actnn.store.values import View

_MULTIPLY, _DIVIDE = Recipe(Tensor.mul_), Recipe(Tensor.div_)


def _with_number(
    call: Call, x: Tensor, function: Callable[[Tensor], Tensor], scales: bool
) -> Tensor | None:
    if not is_packable(x):
        return None
    old = call.recipes.before_change(x) if call.in_place else x
    out: Tensor = call.run()
    # Scaling loses nothing, so 0.5 * x and x / sqrt(2) are both served by packing x.
    value = call.recipes.result(out, old)
    call.recipes.derive_later(value, Recipe(function), old, pack_operand=scales)
    return out


def _before(call: Call, x: Tensor) -> Tensor | View:
    return call.recipes.before_change(x) if call.in_place else x


def _add(sign: float, call: Call, a: Tensor, b: Tensor | float, alpha: float) -> Tensor | None:
    if not (isinstance(a, Tensor) and is_number(alpha)):
        return None
    if not isinstance(b, Tensor):
        function = bind_options(Tensor.add_, b, alpha=sign * alpha)
        return _with_number(call, a, function, scales=False) if is_number(b) else None
    old = _before(call, a)
    other = old if b is a else b
    out: Tensor = call.run()
    if not is_packable(out):
        return out
    value = call.recipes.result(out, old, other)
    if sign * alpha < 0 and call.recipes.is_stored(other):
        return out  # the difference of two lossy values may be all noise
    if sign * alpha == 1 and a.numel() < b.numel():
        old, other = other, old
    recipe = SUM if sign * alpha == 1 else Recipe(partial(Tensor.add_, alpha=sign * alpha))
    call.recipes.derive(value, recipe, old, other)
    if sign < 0 and not call.in_place and b.numel() < a.numel():
        call.recipes.note_repeat(value, f"add {sign * alpha}", a, b)  # as in x - mean, twice
    return out


@rule("add", "add_", "__add__", "__radd__", "__iadd__")
def add(call: Call, input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor | None:
    return _add(1, call, input, other, alpha)


@rule("sub", "sub_", "__sub__", "__isub__")
def subtract(
    call: Call, input: Tensor, other: Tensor | float, *, alpha: float = 1
) -> Tensor | None:
    return _add(-1, call, input, other, alpha)


@rule("neg", "__neg__")
def negate(call: Call, input: Tensor) -> Tensor | None:
    return _with_number(call, input, Tensor.neg_, scales=True)


def _multiply_backward(
    shapes: list[torch.Size], factors: list[Kept | None], grad: Tensor, saved: Saved
) -> Gradients:
    return [
        None if kept is None else times(grad, kept, saved).sum_to_size(shape)
        for shape, kept in zip(shapes, factors, strict=True)
    ]


def _is_lossy_factor(call: Call, x: Tensor, beside: Tensor) -> bool:
    """A factor that is broadcast is a statistic or a gate, and is kept as it is."""
    is_activation = x.requires_grad or call.recipes.is_stored(x)
    return (
        beside.requires_grad
        and x.numel() >= beside.numel()
        and is_activation
        and call.may_be_lossy(x)
    )


def _keep_factor(call: Call, x: Tensor, beside: Tensor, is_lossy: bool) -> Kept | None:
    if not beside.requires_grad:
        return None
    return call.keep.lossy(x) if is_lossy else call.keep.exact(x, "a broadcast or constant factor")


@rule("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__")
def multiply(call: Call, input: Tensor, other: Tensor | float) -> Tensor | None:
    if not isinstance(input, Tensor):
        return None
    if not isinstance(other, Tensor):
        function = bind_options(Tensor.mul_, other)
        return _with_number(call, input, function, scales=True) if is_number(other) else None
    if other is input:
        return square(call, input)
    old, pairs = _before(call, input), ((other, input), (input, other))
    lossy = [_is_lossy_factor(call, *pair) for pair in pairs]
    can_replace = not call.in_place or (
        call.may_overwrite(input) and (lossy[1] or not other.requires_grad)
    )
    if any(lossy) and can_replace:
        if not call.in_place:
            call.run_to_replace()
        call.keep.kind = Kind.PRODUCT
        factors = [_keep_factor(call, *pair, each) for pair, each in zip(pairs, lossy, strict=True)]
        out = call.run_in_place(input) if call.in_place else call.output
        backward = partial(_multiply_backward, [input.shape, other.shape], factors)
        out = call.finish(out, backward, input, other)
    else:
        out = call.run()
    if is_packable(out):
        operands = (other, old) if input.numel() < other.numel() else (old, other)
        call.recipes.derive(call.recipes.result(out, *operands), _MULTIPLY, *operands)
    return out


def _divide_backward(a: Kept, b: Kept, shape: torch.Size, grad: Tensor, saved: Saved) -> Gradients:
    divisor = saved.load(b)
    grad_a = grad / divisor
    grad_b = -times(grad_a, a, saved).sum_to_size(shape) / divisor
    return grad_a if saved.needs[0] else None, grad_b


@rule("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
def divide(
    call: Call, input: Tensor, other: Tensor | float, *, rounding_mode: str | None = None
) -> Tensor | None:
    if rounding_mode is not None or not isinstance(input, Tensor):
        return None
    if not isinstance(other, Tensor):
        function = bind_options(Tensor.div_, other)
        return _with_number(call, input, function, scales=True) if is_number(other) else None
    if not is_packable(input) or call.in_place:
        return None
    # An elementwise quotient such as exp(x) / sum can blow the numerator's noise up at will.
    by_statistic = 8 * other.numel() <= input.numel()
    if not other.requires_grad:
        call.run_to_replace()
        kept = call.keep.exact(other, "a divisor")
        out = call.finish(call.output, partial(_quotient_backward, kept), input)
    elif by_statistic and input.requires_grad and call.may_be_lossy(input):
        call.run_to_replace()
        numerator, divisor = call.keep.lossy(input), call.keep.exact(other, "a divisor")
        backward = partial(_divide_backward, numerator, divisor, other.shape)
        out = call.finish(call.output, backward, input, other)
    else:
        return None
    if by_statistic and not call.recipes.is_stored(other):
        call.recipes.derive(call.recipes.result(out), _DIVIDE, input, other)
    return out


def _quotient_backward(divisor: Kept, grad: Tensor, saved: Saved) -> Gradients:
    return [grad / saved.load(divisor)]
