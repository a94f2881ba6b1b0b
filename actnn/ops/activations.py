"""Smooth elementwise functions. They keep their input, and their output is derived from it.

Keeping the output instead, as PyTorch does for tanh and sigmoid, would not survive the noise:
1 - y^2 is all cancellation where they saturate.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec import masks
from actnn.codec.layout import with_strides
from actnn.control.entry import Kind
from actnn.ops.call import Call, Gradients, is_number
from actnn.ops.registry import rule
from actnn.ops.rerun import bind_options, finish_by_rerun, gradients_of
from actnn.ops.slices import map_slices
from actnn.ops.squares import square
from actnn.ops.watcher import tensors_in
from actnn.store import styles
from actnn.store.originals import read_output
from actnn.store.saved import Kept, Saved
from actnn.store.slots import Slot
from actnn.store.sources import Mask, Recipe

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
# These spare the commonest two a second forward.
_KERNELS = {"gelu": torch.ops.aten.gelu_backward, "silu": torch.ops.aten.silu_backward}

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
    x: Kept,
    grad: Tensor,
    saved: Saved,
) -> Gradients:
    def one_slice(grad: Tensor, x: Tensor) -> Any:
        x = x.to(grad.dtype)
        if kernel is not None and saved.simple:
            return kernel(grad, x, grad_input=torch.empty_like(x))
        return gradients_of(function, [x], [True], grad)[0]

    if name in _FROM_OUTPUT and (y := read_output(saved.tensors)) is not None:
        from_output, shifted = _FROM_OUTPUT[name]
        return [from_output(grad, y if saved.simple or x.token is None else shifted(y, x.token))]
    if kernel is not None and saved.is_scratch(x):
        scratch = saved.load(x).to(grad.dtype)
        return [kernel(grad, scratch, grad_input=scratch)]
    return [map_slices(one_slice, grad, x, saved)]


def _elementwise(
    call: Call,
    x: Tensor,
    function: Callable[[Tensor], Tensor],
    in_place: Callable[[Tensor], Tensor] | None,
    kernel: Kernel | None,
) -> Tensor | None:
    if not call.may_be_lossy(x) or (call.in_place and not call.may_overwrite(x)):
        return None
    if not call.in_place:
        call.run_to_replace()
    call.keep.kind = Kind.CURVED
    kept, old = call.keep.lossy(x), call.recipes.before_change(x)
    out = call.run_in_place(x) if call.in_place else call.output
    out = call.finish(out, partial(_backward, call.name, function, kernel, kept), x)
    recipe = Recipe(in_place or function, overwrites=in_place is not None, cost=2)
    value = call.recipes.result(out, old)
    call.recipes.derive(value, recipe, old)
    if call.name in _FROM_OUTPUT:
        call.keep.offer_output(value)
    return out


@rule(*_FUNCTIONS, *(f"{name}_" for name in _FUNCTIONS))
def activation(call: Call, input: Tensor, *args: Any, **options: Any) -> Tensor | None:
    call.in_place |= bool(options.pop("inplace", False))
    if tensors_in([args, options]):
        return None
    if call.name == "elu" and (
        len(args) > 1 or set(options) - {"alpha"}
    ):  # elu_ has scales that elu lacks
        return None
    kernel = partial(_KERNELS[call.name], **options) if call.name in _KERNELS else None
    function = bind_options(_FUNCTIONS[call.name], *args, **options)
    overwriting = getattr(torch.ops.aten, f"{call.name}_", None)
    in_place = overwriting and bind_options(overwriting, *args, **options)
    return _elementwise(call, input, function, in_place, kernel)


def _power_backward(exponent: float, grad: Tensor, x: Tensor, grad_input: Tensor) -> Tensor:
    return torch.pow(x, exponent - 1, out=grad_input).mul_(grad).mul_(exponent)


@rule("pow", "pow_", "__pow__", "__ipow__")
def power(call: Call, input: Tensor, exponent: float) -> Tensor | None:
    # Other powers have a pole or an end of their domain at 0, which noise would cross.
    if not (
        isinstance(input, Tensor) and is_number(exponent) and exponent >= 2 and exponent % 1 == 0
    ):
        return None
    if exponent == 2:
        return square(call, input)
    function, in_place = (bind_options(each, exponent) for each in (Tensor.pow, Tensor.pow_))
    return _elementwise(call, input, function, in_place, partial(_power_backward, exponent))


def _by_channel(slopes: Tensor, like: Tensor) -> Tensor:
    return slopes.reshape(-1, *[1] * (like.dim() - 2))


def _prelu(x: Tensor, slopes: Tensor, mask: Mask) -> Tensor:
    return x.mul_(torch.where(mask.apply_(torch.ones_like(x)) != 0, 1.0, slopes))


def _prelu_backward(
    x: Kept, mask: Slot, strides: tuple[int, ...], weight: Kept, grad: Tensor, saved: Saved
) -> Gradients:
    bits, slopes = saved.tensors[mask], saved.load(weight)
    ones = bits.new_empty_strided(grad.shape, strides, dtype=grad.dtype).fill_(1)
    positive, shaped = Mask(bits).apply_(ones) != 0, _by_channel(slopes, grad)
    grad_slopes = None
    if saved.needs[1]:
        terms = (grad * saved.load(x)).masked_fill(positive, 0)
        grad_slopes = terms.sum_to_size(shaped.shape).view(slopes.shape)
    return torch.where(positive, grad, grad * shaped), grad_slopes


_PRELU = Recipe(_prelu, cost=3)
_GLU = Recipe(lambda x, gate: x.mul_(gate.sigmoid()), cost=2)


@rule("prelu")
def prelu(call: Call, input: Tensor, weight: Tensor) -> Tensor | None:
    if input.dim() < 2 or not call.may_be_lossy(input):
        return None
    call.run_to_replace()
    # Noise in the input would flip its sign near 0, so the sign is kept apart, exactly.
    x = with_strides(input.detach(), call.output.stride())
    kept = call.keep.lossy(input, styles.channels)
    mask = call.keep.own(masks.between(x, 0.0))
    backward = partial(_prelu_backward, kept, mask, x.stride(), call.keep.exact(weight))
    out = call.finish(call.output, backward, input, weight)
    call.recipes.derive(
        call.recipes.result(out), _PRELU, input, _by_channel(weight.detach(), input), mask
    )
    return out


@rule("glu")
def glu(call: Call, input: Tensor, dim: int = -1) -> Tensor | None:
    if not call.may_be_lossy(input):
        return None
    call.run_to_replace()
    call.keep.kind = Kind.CURVED
    out = finish_by_rerun(call, bind_options(F.glu, dim), (input, call.keep.lossy(input)))
    call.recipes.derive(call.recipes.result(out), _GLU, *input.detach().chunk(2, dim))
    return out
