"""Operators whose backward needs one bit an element: ReLU and its kin, dropout, clamp, where."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec import masks
from actnn.codec.layout import bytes_of, is_dense, with_strides
from actnn.ops.call import Call, Gradients, is_number
from actnn.ops.registry import rule
from actnn.store.originals import read_output
from actnn.store.saved import Saved
from actnn.store.saver import is_packable
from actnn.store.slots import Slot
from actnn.store.sources import MASKED, Mask, Recipe
from actnn.store.values import View
from actnn.store.weights import is_weight
from actnn.torch_internals import unobserved

Factors = tuple[float, float]  # where the bit is set, and where it is clear


def _backward(
    mask: Slot, strides: tuple[int, ...], factors: list[Factors], grad: Tensor, saved: Saved
) -> Gradients:
    if (out := read_output(saved.tensors)) is not None:  # of a ReLU
        return [torch.ops.aten.threshold_backward(grad, out, 0)]
    bits = saved.tensors[mask]

    def times(on: float, off: float) -> Tensor:
        if saved.simple:
            dense = with_strides(grad, strides)
            return masks.apply(dense, bits, on, off, in_place=dense is not grad)
        ones = bits.new_empty_strided(grad.shape, strides, dtype=torch.float32).fill_(1)
        factor = masks.apply(ones, bits, on, off, in_place=True)
        return (grad * factor).to(grad.dtype).masked_fill(factor == 0, 0)

    return [times(*pair) if need else None for pair, need in zip(factors, saved.needs, strict=True)]


def _finish(
    call: Call, out: Tensor, bits: Tensor, *pairs: tuple[Tensor, Factors]
) -> tuple[Tensor, Slot]:
    """`bits` is in the memory order of `out`."""
    mask = call.keep.own(bits, call.keep.row(out, "mask", 1))
    backward = partial(_backward, mask, out.stride(), [factors for _, factors in pairs])
    return call.finish(out, backward, *(x for x, _ in pairs)), mask


def _masked(on: float, off: float, x: Tensor, mask: Mask) -> Tensor:
    return mask.apply_(x, on, off)


def _finish_linear(
    call: Call, x: Tensor, old: View, out: Tensor, bits: Tensor, factors: Factors
) -> Tensor:
    """For an output that is `x` times the factors: given the mask, it is linear in `x`."""
    out, mask = _finish(call, out, bits, (x, factors))
    value = call.recipes.result(out, old)
    if call.name == "relu":
        call.keep.offer_output(value)
    value.zeros = mask if factors[1] == 0 else None
    recipe = MASKED if factors == (1, 0) else Recipe(partial(_masked, *factors))
    call.recipes.derive(value, recipe, old, mask)
    return out


def _suits(call: Call, x: Tensor) -> bool:
    # The mask of a weight would be smaller too, but its result must still be known as a weight.
    fits = not call.in_place or (is_dense(x) and call.may_overwrite(x))
    return fits and is_packable(x) and 0 not in x.stride() and not is_weight(x)


def _run_with_mask(
    call: Call, x: Tensor, mask_of: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The output, and `mask_of` the input in the output's memory order."""
    if call.in_place:
        bits = mask_of(x.detach())
        return call.run_in_place(x), bits
    out = call.run_to_replace()
    return out, mask_of(with_strides(x.detach(), out.stride()))


def _empty_result(x: Tensor) -> Tensor:
    """With the strides that an elementwise operator gives, which later kernels are chosen by."""
    for layout in (torch.contiguous_format, torch.channels_last):
        if x.is_contiguous(memory_format=layout):
            return torch.empty_like(x, memory_format=layout)
    return torch.empty_like(x)


@rule("relu", "relu_")
def relu(call: Call, input: Tensor, inplace: bool = False) -> Tensor | None:
    call.in_place |= inplace
    if not _suits(call, input):
        return None
    old = call.recipes.before_change(input)
    if call.step.is_traced:
        out = call.run_in_place(input) if call.in_place else call.run_to_replace()
        return _finish_linear(call, input, old, out, masks.between(out.detach(), 0.0), (1.0, 0.0))
    out = input if call.in_place else _empty_result(input)
    bits = masks.relu(with_strides(input.detach(), out.stride()), out.detach())
    call.plain_keeps(out)
    return _finish_linear(call, input, old, out, bits, (1.0, 0.0))


@rule("leaky_relu", "leaky_relu_")
def leaky_relu(
    call: Call, input: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> Tensor | None:
    call.in_place |= inplace
    if not (_suits(call, input) and is_number(negative_slope)):
        return None
    old = call.recipes.before_change(input)
    out, bits = _run_with_mask(call, input, partial(masks.between, low=0.0))
    return _finish_linear(call, input, old, out, bits, (1.0, negative_slope))


def _clipped(low: float, high: float, x: Tensor, mask: Mask) -> Tensor:
    """The mask says exactly where a bound was hit, and the lossy value which of the two."""
    if high == math.inf or low == -math.inf:
        bound = low if high == math.inf else high
        return mask.apply_(x.sub_(bound)).add_(bound) if bound else mask.apply_(x)
    bounds = torch.full_like(x, low).masked_fill_(x > (low + high) / 2, high)
    return mask.apply_(x.sub_(bounds)).add_(bounds)


def _clip(
    call: Call, x: Tensor, low: float, high: float, mask_of: Callable[[Tensor], Tensor]
) -> Tensor | None:
    if not _suits(call, x) or low >= high or (low, high) == (-math.inf, math.inf):
        return None
    old = call.recipes.before_change(x)
    out, bits = _run_with_mask(call, x, mask_of)
    out, mask = _finish(call, out, bits, (x, (1.0, 0.0)))
    value = call.recipes.result(out, old)
    # The input's noise could exceed a narrow range; a far bound would round the input away.
    near = [abs(bound) <= 64 for bound in (low, high) if math.isfinite(bound)]
    if high - low >= 6 and all(near):
        call.recipes.derive(value, Recipe(partial(_clipped, low, high), cost=3), old, mask)
    return out


@rule("hardtanh", "hardtanh_")
def hardtanh(
    call: Call, input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor | None:
    call.in_place |= inplace
    if not (is_number(min_val) and is_number(max_val)):
        return None
    return _clip(call, input, min_val, max_val, partial(masks.between, low=min_val, high=max_val))


@rule("relu6")
def relu6(call: Call, input: Tensor, inplace: bool = False) -> Tensor | None:
    return hardtanh(call, input, 0.0, 6.0, inplace)


@rule("hardsigmoid")
def hardsigmoid(call: Call, input: Tensor, inplace: bool = False) -> Tensor | None:
    call.in_place |= inplace
    if not _suits(call, input):
        return None
    out, bits = _run_with_mask(call, input, partial(masks.between, low=-3.0, high=3.0))
    return _finish(call, out, bits, (input, (1 / 6, 0.0)))[0]


@cache
def _passes_at_bound(name: str) -> bool:
    """Torch versions differ on the gradient of a clamp exactly at a bound."""
    with unobserved():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(getattr(torch, name)(x, 0.0), x)[0])


def _inside(low: float | None, high: float | None, closed: bool, x: Tensor) -> Tensor:
    above, below = (torch.ge, torch.le) if closed else (torch.gt, torch.lt)
    tests = [test(x, bound) for test, bound in ((above, low), (below, high)) if bound is not None]
    return masks.from_bools(with_strides(tests[0] & tests[-1], x.stride()))


@rule("clamp", "clamp_", "clip", "clip_", "clamp_min", "clamp_min_")
def clamp(
    call: Call, input: Tensor, min: float | None = None, max: float | None = None
) -> Tensor | None:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds or not all(is_number(bound) and not math.isnan(bound) for bound in bounds):
        return None
    mask_of = partial(_inside, min, max, _passes_at_bound(call.name))
    return _clip(
        call, input, -math.inf if min is None else min, math.inf if max is None else max, mask_of
    )


@rule("clamp_max", "clamp_max_")
def clamp_max(call: Call, input: Tensor, max: float) -> Tensor | None:
    return clamp(call, input, None, max)


@lru_cache(maxsize=64)
def _rounded_scale(p: float, dtype: torch.dtype) -> float:
    with unobserved():
        return float(torch.ones((), dtype=dtype, device="cpu").div_(1 - p))


@rule(F.dropout)
def dropout(
    call: Call, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    call.in_place |= inplace
    kind = input.device.type
    if not (
        training and is_number(p) and 0 < p < 1 and kind in ("cpu", "cuda") and _suits(call, input)
    ):
        return None
    call.release(input)  # what has dropout is no input of a loss
    old, x = call.recipes.before_change(input), input.detach()
    # Each branch draws and rounds as PyTorch does on that path.
    if (kind == "cuda" or call.step.is_traced) and not call.in_place:
        out, kept = torch.native_dropout(x, p, True)
        bits, scale = masks.from_bools(with_strides(kept, out.stride())), 1 / (1 - p)
        call.plain_keeps(bytes_of(kept))
    else:
        factors = torch.empty_like(x).bernoulli_(1 - p).div_(1 - p)
        out = x.mul_(factors) if call.in_place else x * factors
        bits = masks.between(with_strides(factors, out.stride()), 0.0)
        scale = _rounded_scale(p, x.dtype)
        call.plain_keeps(bytes_of(factors))
    return _finish_linear(call, input, old, input if call.in_place else out, bits, (scale, 0.0))


@rule(torch.dropout, torch.dropout_)
def positional_dropout(call: Call, input: Tensor, p: float, train: bool) -> Tensor | None:
    return dropout(call, input, p, train)


def _is_worth_a_mask(condition: Tensor, size: int) -> bool:
    """A condition that is broadcast far is smaller as it is."""
    return 4 * condition.untyped_storage().nbytes() > size


def _filled(mask_is_kept: bool, fill: float, x: Tensor, condition: Tensor) -> Tensor:
    return x.masked_fill_(~condition if mask_is_kept else condition, fill)


def _filled_by_mask(fill: float, x: Tensor, mask: Mask) -> Tensor:
    return x.masked_fill_(mask.apply_(torch.ones_like(x)) == 0, fill)


def _choose(
    call: Call, x: Tensor, condition: Tensor, fill: Tensor | float, keeps: bool
) -> Tensor | None:
    """`x` where `condition` equals `keeps`, `fill` elsewhere."""
    if condition.dtype != torch.bool or not (is_number(fill) or isinstance(fill, Tensor)):
        return None
    old = call.recipes.before_change(x)
    operand: Tensor | Slot
    if _suits(call, x) and _is_worth_a_mask(condition, x.numel()):
        call.plain_keeps(condition if call.in_place else 0)
        out = call.run_in_place(x, plain_keeps_it=False) if call.in_place else call.run_to_replace()
        chosen = (condition if keeps else ~condition).expand(out.shape)
        pairs = [(x, (1.0, 0.0)), *([(fill, (0.0, 1.0))] if isinstance(fill, Tensor) else [])]
        out, operand = _finish(
            call, out, masks.from_bools(with_strides(chosen, out.stride())), *pairs
        )
        function: Callable[..., Tensor] = _filled_by_mask
    else:
        out, operand, function = call.run(), condition, partial(_filled, keeps)
    value = call.recipes.result(out, old)
    if not isinstance(fill, Tensor):
        call.recipes.derive(value, Recipe(partial(function, fill), cost=2), old, operand)
    return out


@rule("masked_fill", "masked_fill_")
def masked_fill(call: Call, input: Tensor, mask: Tensor, value: Tensor | float) -> Tensor | None:
    return _choose(call, input, mask, value, keeps=False) if is_packable(input) else None


@rule(torch.where)
def where(
    call: Call, condition: Tensor, input: Tensor | float, other: Tensor | float
) -> Tensor | None:
    for x, fill, keeps in ((input, other, True), (other, input, False)):
        if isinstance(x, Tensor) and x.requires_grad and is_packable(x):
            return _choose(call, x, condition, fill, keeps)
    return None


@rule(Tensor.where)
def where_method(
    call: Call, input: Tensor, condition: Tensor, other: Tensor | float
) -> Tensor | None:
    return where(call, condition, input, other)
