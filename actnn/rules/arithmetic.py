"""Elementwise sums, products and quotients, from which hand-written layers are built."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from actnn._torch.compiler import hint
from actnn.codec.programs.terms import Term
from actnn.rules import formulas, shortcuts
from actnn.rules.registry import rule_for
from actnn.rules.rerun import bind_options
from actnn.rules.rule import Gradients, Operand, Rule, broadcast_elements, is_number
from actnn.rules.slices import times
from actnn.rules.squares import square
from actnn.saved.derived import Recipe
from actnn.saved.reading import Reading
from actnn.tape import Form, Kind, Need

_SUM = Recipe(Tensor.add_, form=Form.SUM, formula=(Term.__add__,))
_MULTIPLY = Recipe(Tensor.mul_, formula=(Term.__mul__,))
_DIVIDE = Recipe(Tensor.div_, formula=(Term.__truediv__,))
_OUTER_GROWTH = 8
_FACTOR = "a broadcast or constant factor"


def _with_number(
    rule: Rule,
    x: Operand,
    function: Callable[..., Tensor],
    term: Callable[[Term, float], Term],
    number: float,
) -> None:
    # Scaling loses nothing, so 0.5 * x and x / sqrt(2) are both served by packing x.
    if x.is_packable:
        recipe = Recipe(function, formula=(formulas.with_number, term, number))
        rule.derive(
            recipe, x, waits=True, packs_operand=term is not Term.__add__ and not rule.in_place
        )


def _size(a: Operand, b: Operand) -> int:
    return broadcast_elements(a, b) * max(a.dtype.itemsize, b.dtype.itemsize * bool(b.ndim))


def _add(sign: float, rule: Rule, a: Operand, b: Operand | float, alpha: float) -> None:
    if not (isinstance(a, Operand) and is_number(alpha)):
        return
    factor = sign * alpha
    if not isinstance(b, Operand):
        if is_number(b):
            _with_number(
                rule, a, bind_options(Tensor.add_, b, alpha=factor), Term.__add__, factor * b
            )
    elif factor == 1:
        a, b = (b, a) if a.numel < b.numel else (a, b)
        rule.derive(_SUM, a, b, nbytes=_size(a, b))
    else:
        centres = factor == -1 and not rule.in_place and b.numel < a.numel
        b.is_followed = bool(centres) and not b.is_parameter  # however small, to know it again
        form = Form.CENTRING if centres else Form.PLAIN
        # The difference of two lossy values may be all noise.
        other = b, Need.SMALL if factor < 0 else Need.STORED_OR_SMALL
        recipe = Recipe(
            partial(Tensor.add_, alpha=factor), form=form, formula=(formulas.add_multiple, factor)
        )
        rule.derive(recipe, a, other, nbytes=_size(a, b))


@rule_for("add", "add_", "__add__", "__radd__", "__iadd__")
def add(rule: Rule, input: Operand, other: Operand | float, *, alpha: float = 1) -> None:
    _add(1, rule, input, other, alpha)


@rule_for("sub", "sub_", "__sub__", "__isub__")
def subtract(rule: Rule, input: Operand, other: Operand | float, *, alpha: float = 1) -> None:
    _add(-1, rule, input, other, alpha)


@rule_for("neg", "__neg__")
def negate(rule: Rule, input: Operand) -> None:
    _with_number(rule, input, Tensor.neg_, Term.__mul__, -1)


def _multiply_backward(own: shortcuts.Product, grad: Tensor, saved: Reading) -> Gradients:
    return shortcuts.product(own, grad, saved) or [
        None if read is None else times(grad, read, saved).sum_to_size(shape)
        for shape, read in zip(own.shapes, own.reads, strict=True)
    ]


def _product(
    rule: Rule, factors: tuple[Operand, Operand], reads: list[int | None]
) -> shortcuts.Product:
    shapes, statistic = tuple(x.geometry.shape for x in factors), None
    if not (rule.setting.is_traced or rule.setting.has_hooks or None in reads):
        for at in (0, 1):
            if shapes[at] == (*shapes[1 - at][:-1], 1) != shapes[1 - at]:
                statistic, rule.detached = at, reads[1 - at]
    return shortcuts.Product(shapes, (factors[0].dtype, factors[1].dtype), tuple(reads), statistic)


def _factor(rule: Rule, x: Operand, beside: Operand) -> int | None:
    """A factor that is broadcast is a statistic or a gate, and is kept as it is."""
    if not beside.requires_grad:
        return None
    if x.numel < beside.numel:
        return rule.exact(x, _FACTOR)
    return rule.lossy(
        x, exact_unless_stored="" if x.requires_grad else _FACTOR, is_elementwise=True
    )


def _is_free(a: Operand, b: Operand) -> bool:
    """An outer product, or a weight under a mask."""
    if b.is_parameter and not a.requires_grad and a.shape == b.shape:
        return True
    return broadcast_elements(a, b) >= _OUTER_GROWTH * max(hint(a.numel), hint(b.numel))


@rule_for("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__")
def multiply(rule: Rule, input: Operand, other: Operand | float) -> None:
    if not isinstance(input, Operand):
        return
    if not isinstance(other, Operand):
        if is_number(other):
            _with_number(rule, input, bind_options(Tensor.mul_, other), Term.__mul__, other)
        return
    if other is input:
        return square(rule, input)
    rule.kind, rule.is_free = Kind.PRODUCT, not rule.in_place and _is_free(input, other)
    reads = [_factor(rule, other, input), _factor(rule, input, other)]
    # What is about to be overwritten cannot be kept exact.
    deciding = reads[1:] if rule.in_place and other.requires_grad else reads
    lossy = [read for read in deciding if read is not None and not rule.reads[read].exact_because]
    if lossy:
        rule.pattern = own = _product(rule, (input, other), reads)
        rule.replace(partial(_multiply_backward, own), input, other, needs_one_of=lossy)
        rule.needs_no_graph = True
    a, b = (other, input) if input.numel < other.numel else (input, other)
    rule.derive(_MULTIPLY, a, b, nbytes=_size(a, b), needs_function=False)


def _divide_backward(
    a: int, b: int, shape: tuple[int, ...], grad: Tensor, saved: Reading
) -> Gradients:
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
            _with_number(
                rule,
                input,
                bind_options(Tensor.div_, other),
                Term.__mul__,
                1 / other if other else math.inf,
            )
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
        rule.derive(_DIVIDE, input, (other, Need.SMALL), is_elementwise=False)
