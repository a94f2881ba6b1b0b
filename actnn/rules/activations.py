"""Smooth elementwise functions. They keep their input, and their output is derived from it.

Keeping the output instead, as PyTorch does for tanh and sigmoid, would not survive the noise:
1 - y^2 is all cancellation where they saturate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec import masks
from actnn.codec.layout import densified, with_strides
from actnn.rules import hazards, styles
from actnn.rules.formulas import CURVES, Curve
from actnn.rules.fused_products import through_curve
from actnn.rules.registry import rule_for
from actnn.rules.rerun import bind_options, gradients_of, replace_by_rerun
from actnn.rules.rule import Gradients, Operand, Pieces, Rule, is_number
from actnn.rules.shortcuts import Activation
from actnn.rules.slices import map_slices
from actnn.rules.squares import square
from actnn.saved.derived import Recipe
from actnn.saved.reading import Reading, history_of
from actnn.saved.sources import Mask
from actnn.tape import Kind

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "gelu": F.gelu,
    "silu": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
    "softplus": F.softplus,
    "elu": F.elu,
    "celu": F.celu,
    "selu": F.selu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "erf": torch.erf,
}
# Beyond these the derivative no longer changes. A tail counts until float32 underflows, because a
# later logarithm may magnify it.
_TAIL = -104.0
_LIMITS = {
    "gelu": (-8.0, 8.0),
    "silu": (-24.0, 24.0),
    "mish": (-24.0, 12.0),
    "hardswish": (-8.0, 8.0),
}
_LIMITS |= {"tanh": (-12.0, 12.0), "erf": (-12.0, 12.0), "sigmoid": (_TAIL, 20.0)}
# These spare the commonest two a second forward.
_KERNELS = {
    "gelu": torch.ops.aten.gelu_backward.grad_input,
    "silu": torch.ops.aten.silu_backward.grad_input,
}

# PyTorch's backward from the output y = f(x), and f(x + t) from y, which gives y a history.
_FROM_OUTPUT: dict[str, tuple[Callable[..., Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "sigmoid": (torch.ops.aten.sigmoid_backward, lambda y, t: y * t.exp() / (1 + y * t.expm1())),
    "tanh": (torch.ops.aten.tanh_backward, lambda y, t: (y + t.tanh()) / (1 + y * t.tanh())),
}

Kernel = Callable[..., Tensor]  # (grad, x, grad_input=...) writes the gradient to grad_input


def _backward(
    name: str,
    function: Callable[[Tensor], Tensor],
    kernel: Kernel | None,
    own: Activation | None,
    grad: Tensor,
    saved: Reading,
) -> Gradients:
    if saved.holdings.output and (y := saved.output()) is not None:
        (from_output, shifted), history = _FROM_OUTPUT[name], saved.history(0)
        return [from_output(grad, y if history is None else shifted(y, history))]
    if own and (found := through_curve(*own, grad, saved)) is not None:
        return [found]
    if kernel is not None and saved.is_scratch(0):
        scratch = saved.load(0, dtype=grad.dtype)
        return [kernel(grad, scratch, grad_input=scratch)]

    def one_slice(grad: Tensor, x: Tensor) -> Any:
        x = x.to(grad.dtype)
        if kernel is not None and saved.is_simple:
            return kernel(grad, x, grad_input=torch.empty_like(x))
        return gradients_of(function, [x], [True], grad)[0]

    return [map_slices(one_slice, grad, 0, saved)]


def _elementwise(
    rule: Rule,
    x: Operand,
    function: Callable[[Tensor], Tensor],
    in_place: Callable[[Tensor], Tensor] | None,
    kernel: Kernel | None,
    curve: Curve | None,
) -> None:
    rule.kind, rule.may_read_result = Kind.CURVED, rule.name in _FROM_OUTPUT
    read = rule.lossy(x, is_elementwise=True)
    rule.pattern = own = curve and Activation(curve, x.dtype)
    rule.replace(partial(_backward, rule.name, function, kernel, own), x, needs_one_of=[read])
    rule.needs_no_graph = True
    rule.derive(
        Recipe(
            in_place or function,
            overwrites=in_place is not None,
            passes=2,
            formula=curve and (curve.value,),
        ),
        x,
    )


def _limits(name: str, *args: Any, **options: Any) -> Sequence[float]:
    if name == "softplus":
        beta, threshold = _softplus_options(*args, **options)
        return sorted([_TAIL / beta, (max(threshold, 0) + 4) / beta])
    if name == "celu":
        alpha = args[0] if args else options.get("alpha", 1.0)
        return _TAIL * alpha if alpha > 0 else -math.inf, 16.0
    return _LIMITS.get(name, (_TAIL, 16.0))


def _softplus_options(beta: float = 1.0, threshold: float = 20.0) -> tuple[float, float]:
    return beta, threshold


def _clamping_forward(
    limits: Sequence[float], run: Callable[[], Tensor], tensors: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Any]]:
    x, history = tensors[0].detach().clamp(*limits), history_of(tensors[0])
    return run(), (Pieces(iter([x]), x.numel(), x.dtype, styles.by_rank), history)


def _clamped_backward(
    function: Callable[[Tensor], Tensor], grad: Tensor, saved: Reading
) -> Gradients:
    (kept,), history = saved.holdings.extras
    x = kept.load(saved)
    x = x if history is None or saved.is_simple else x + history()
    return gradients_of(function, [x.to(grad.dtype)], [True], grad)


def _jumps_at_zero(name: str, *args: Any, **options: Any) -> bool:
    """Whether the slope does. Noise that crosses there would be bias."""
    alpha = args[0] if args else options.get("alpha", 1.0)
    return name == "selu" or (name == "elu" and alpha > 0 and alpha != 1)


def _signed_forward(run: Callable[[], Tensor], _: object) -> tuple[Tensor, Sequence[Any]]:
    out = run()
    dense = densified(out.detach())
    return out, (masks.between(dense, 0.0), dense.stride())


def _is_positive(grad: Tensor, saved: Reading) -> Tensor:
    bits, strides = saved.extra(0), saved.holdings.extras[1]
    ones = bits.new_empty_strided(grad.shape, strides, dtype=grad.dtype).fill_(1)
    return Mask(bits).apply_(ones) != 0


def _signed_backward(
    function: Callable[[Tensor], Tensor], grad: Tensor, saved: Reading
) -> Gradients:
    x = torch.where(_is_positive(grad, saved), 1.0, saved.load(0).to(grad.dtype).clamp_max(0))
    return gradients_of(function, [x], [True], grad)


@rule_for(*_FUNCTIONS, *(f"{name}_" for name in _FUNCTIONS))
def activation(rule: Rule, input: Operand, *args: Any, **options: Any) -> None:
    rule.in_place |= bool(options.pop("inplace", False))
    if rule.name == "elu" and (len(args) > 1 or set(options) - {"alpha"}):
        return  # only elu_ has scales
    kernel = partial(_KERNELS[rule.name], **options) if rule.name in _KERNELS else None
    function = bind_options(_FUNCTIONS[rule.name], *args, **options)
    if rule.setting.is_careful:  # nothing else can share what is clamped, not even the output
        rule.kind, rule.own = Kind.CURVED, ("packed", 0)
        forward = partial(_clamping_forward, _limits(rule.name, *args, **options))
        return rule.replace(partial(_clamped_backward, function), input, forward=forward)
    rule.hazard = hazards.has_outliers
    overwriting = getattr(torch.ops.aten, f"{rule.name}_", None)
    in_place = overwriting and bind_options(overwriting.default, *args, **options)
    is_by_tanh = "tanh" in (*args, *options.values())
    curve = CURVES.get(f"{rule.name} by tanh" if is_by_tanh else rule.name)
    _elementwise(rule, input, function, in_place, kernel, curve)
    if _jumps_at_zero(rule.name, *args, **options):
        rule.backward, rule.forward = partial(_signed_backward, function), _signed_forward


def _power_backward(exponent: float, grad: Tensor, x: Tensor, grad_input: Tensor) -> Tensor:
    return torch.pow(x, exponent - 1, out=grad_input).mul_(grad).mul_(exponent)


@rule_for("pow", "pow_", "__pow__", "__ipow__")
def power(rule: Rule, input: Operand, exponent: float) -> None:
    # Other powers have a pole or an end of their domain at 0, which noise would cross.
    is_whole = is_number(exponent) and exponent >= 2 and exponent % 1 == 0
    if not (isinstance(input, Operand) and is_whole):
        return
    if exponent == 2:
        return square(rule, input)
    if rule.setting.is_careful:
        rule.left_because = hazards.OUTLIERS
        return
    rule.hazard = hazards.has_outliers
    function, in_place = (bind_options(each, exponent) for each in (Tensor.pow, Tensor.pow_))
    _elementwise(
        rule,
        input,
        function,
        in_place,
        partial(_power_backward, exponent),
        CURVES["cube"] if exponent == 3 else None,
    )


def _by_channel(slopes: Tensor, rank: int) -> Tensor:
    return slopes.reshape(-1, *[1] * (rank - 2))


def _prelu_forward(
    x: Operand, run: Callable[[], Tensor], tensors: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Any]]:
    """Noise in the input would flip its sign near 0, so the sign is kept apart, exactly."""
    out = run()
    signs = masks.between(with_strides(tensors[x.position].detach(), out.stride()), 0.0)
    return out, (signs, out.stride())


def _prelu_backward(x: int, weight: int, grad: Tensor, saved: Reading) -> Gradients:
    slopes = saved.load(weight)
    positive, shaped = _is_positive(grad, saved), _by_channel(slopes, grad.dim())
    grad_slopes = None
    if saved.needs[1]:
        terms = (grad * saved.load(x)).masked_fill(positive, 0)
        grad_slopes = terms.sum_to_size(shaped.shape).view(slopes.shape)
    return torch.where(positive, grad, grad * shaped), grad_slopes


def _prelu(x: Tensor, slopes: Tensor, mask: Mask) -> Tensor:
    return x.mul_(torch.where(mask.apply_(torch.ones_like(x)) != 0, 1.0, slopes))


@rule_for("prelu")
def prelu(rule: Rule, input: Operand, weight: Operand) -> None:
    if input.ndim < 2:
        return
    x = rule.lossy(input, styles.channels, is_elementwise=True)
    backward = partial(_prelu_backward, x, rule.exact(weight))
    rule.replace(backward, input, weight, forward=partial(_prelu_forward, input), needs_one_of=[x])
    if 8 * weight.numel <= input.numel:
        at, rank = weight.position, input.ndim
        rule.constants = lambda tensors, _: [_by_channel(tensors[at].detach().clone(), rank)]
        rule.takes_mask = True
        rule.derive(Recipe(_prelu, passes=3), input, is_elementwise=False)


@rule_for("glu")
def glu(rule: Rule, input: Operand, dim: int = -1) -> None:
    if rule.setting.is_careful:
        rule.left_because = hazards.OUTLIERS
        return
    rule.kind, function = Kind.CURVED, bind_options(F.glu, dim)
    rule.hazard = hazards.has_outliers
    x = rule.lossy(input, is_elementwise=True)
    replace_by_rerun(rule, function, (input, x), needs_one_of=[x])
    rule.derive(Recipe(function, False, (dim,), passes=2), input, is_elementwise=False)
