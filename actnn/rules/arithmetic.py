"""Elementwise sums, products and quotients, from which hand-written layers are built."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from actnn.rules.registry import rule_for
from actnn.rules.rerun import bind_options
from actnn.rules.rule import Gradients, Operand, Rule, broadcast_elements, is_number
from actnn.rules.slices import times
from actnn.rules.squares import square
from actnn.saved.reading import Reading
from actnn.saved.sources import Recipe
from actnn.tape import Form, Kind, Need

_SUM, _MULTIPLY = Recipe(Tensor.add_, form=Form.SUM), Recipe(Tensor.mul_)
_FACTOR = "a broadcast or constant factor"


def _with_number(rule: Rule, x: Operand, function: Callable[..., Tensor], scales: bool) -> None:
    # Scaling loses nothing, so 0.5 * x and x / sqrt(2) are both served by packing x.
    if x.is_packable:
        rule.derive(Recipe(function), x, waits=True, packs_operand=scales and not rule.in_place)


def _size(a: Operand, b: Operand) -> int:
    return broadcast_elements(a, b) * max(a.dtype.itemsize, b.dtype.itemsize * bool(b.ndim))


def _add(sign: float, rule: Rule, a: Operand, b: Operand | float, alpha: float) -> None:
    if not (isinstance(a, Operand) and is_number(alpha)):
        return
    factor = sign * alpha
    if not isinstance(b, Operand):
        if is_number(b):
            _with_number(rule, a, bind_options(Tensor.add_, b, alpha=factor), scales=False)
    elif factor == 1:
        a, b = (b, a) if a.numel < b.numel else (a, b)
        rule.derive(_SUM, a, b, nbytes=_size(a, b))
    else:
        centres = factor == -1 and not rule.in_place and b.numel < a.numel
        b.is_followed = bool(centres) and not b.is_parameter  # however small, to know it again
        form = Form.CENTRING if centres else Form.PLAIN
        # The difference of two lossy values may be all noise.
        other = b, Need.SMALL if factor < 0 else Need.STORED_OR_SMALL
        recipe = Recipe(partial(Tensor.add_, alpha=factor), form=form)
        rule.derive(recipe, a, other, nbytes=_size(a, b))


@rule_for("add", "add_", "__add__", "__radd__", "__iadd__")
def add(rule: Rule, input: Operand, other: Operand | float, *, alpha: float = 1) -> None:
    _add(1, rule, input, other, alpha)


@rule_for("sub", "sub_", "__sub__", "__isub__")
def subtract(rule: Rule, input: Operand, other: Operand | float, *, alpha: float = 1) -> None:
    _add(-1, rule, input, other, alpha)


@rule_for("neg", "__neg__")
def negate(rule: Rule, input: Operand) -> None:
    _with_number(rule, input, Tensor.neg_, scales=True)


def _multiply_backward(
    shapes: list[torch.Size], factors: list[int | None], grad: Tensor, saved: Reading
) -> Gradients:
    return [
        None if read is None else times(grad, read, saved).sum_to_size(shape)
        for shape, read in zip(shapes, factors, strict=True)
    ]


def _factor(rule: Rule, x: Operand, beside: Operand) -> int | None:
    """A factor that is broadcast is a statistic or a gate, and is kept as it is."""
    if not beside.requires_grad:
        return None
    if x.numel < beside.numel:
        return rule.exact(x, _FACTOR)
    return rule.lossy(
        x, exact_unless_stored="" if x.requires_grad else _FACTOR, is_elementwise=True
    )


@rule_for("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__")
def multiply(rule: Rule, input: Operand, other: Operand | float) -> None:
    if not isinstance(input, Operand):
        return
    if not isinstance(other, Operand):
        if is_number(other):
            _with_number(rule, input, bind_options(Tensor.mul_, other), scales=True)
        return
    if other is input:
        return square(rule, input)
    rule.kind = Kind.PRODUCT
    reads = [_factor(rule, other, input), _factor(rule, input, other)]
    # What is about to be overwritten cannot be kept exact.
    deciding = reads[1:] if rule.in_place and other.requires_grad else reads
    lossy = [read for read in deciding if read is not None and not rule.reads[read].exact_because]
    if lossy:
        backward = partial(_multiply_backward, [input.shape, other.shape], reads)
        rule.replace(backward, input, other, needs_one_of=lossy)
        rule.needs_no_graph = True
    a, b = (other, input) if input.numel < other.numel else (input, other)
    rule.derive(_MULTIPLY, a, b, nbytes=_size(a, b), needs_function=False)


def _divide_backward(a: int, b: int, shape: torch.Size, grad: Tensor, saved: Reading) -> Gradients:
    divisor = saved.load(b)
    grad_a = grad / divisor
    grad_b = -times(grad_a, a, saved).sum_to_size(shape) / divisor
    return grad_a if saved.needs[0] else None, grad_b


def _quotient_backward(divisor: int, grad: Tensor, saved: Reading) -> Gradients:
    return [grad / saved.load(divisor)]


@rule_for("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
def divide(
    rule: Rule, input: Operand, other: Operand | float, *, rounding_mode: str | None = None
) -> None:
    if rounding_mode is not None or not isinstance(input, Operand):
        return
    if not isinstance(other, Operand):
        if is_number(other):
            _with_number(rule, input, bind_options(Tensor.div_, other), scales=True)
        return
    if not input.is_packable or rule.in_place:
        return
    # An elementwise quotient such as exp(x) / sum can blow the numerator's noise up at will.
    by_statistic = 8 * other.numel <= input.numel
    if not other.requires_grad:
        rule.replace(partial(_quotient_backward, rule.exact(other, "a divisor")), input)
    elif by_statistic and input.requires_grad:
        reads = rule.lossy(input, is_elementwise=True), rule.exact(other, "a divisor")
        backward = partial(_divide_backward, *reads, other.shape)
        rule.replace(backward, input, other, needs_one_of=reads[:1])
    else:
        return
    if by_statistic:
        rule.derive(Recipe(Tensor.div_), input, (other, Need.SMALL), is_elementwise=False)
