"""Operators whose backward needs one bit an element: ReLU and its kin, dropout, clamp, where.

Their extras are the mask, and the strides in whose memory order it lies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.checkpoints import unobserved
from actnn.codec import masks
from actnn.codec.layout import with_strides
from actnn.rules import formulas, shortcuts
from actnn.rules.registry import rule_for
from actnn.rules.rule import Forward, Gradients, Operand, Rule, broadcast_elements, is_number
from actnn.saved.derived import Recipe
from actnn.saved.reading import Reading
from actnn.saved.sources import Mask
from actnn.tape import Form

Factors = tuple[float, float]  # where the bit is set, and where it is clear
Run = Callable[[], Tensor]
Outcome = tuple[Tensor, Sequence[Any]]
_KEEP: Factors = 1.0, 0.0


def _times(factors: Factors, grad: Tensor, saved: Reading) -> Tensor:
    bits, strides = saved.extra(0), saved.holdings.extras[1]
    if saved.is_simple:
        dense = with_strides(grad, strides)
        return masks.apply(dense, bits, *factors, in_place=dense is not grad)
    ones = bits.new_empty_strided(grad.shape, strides, dtype=torch.float32).fill_(1)
    factor = masks.apply(ones, bits, *factors, in_place=True)
    return (grad * factor).to(grad.dtype).masked_fill(factor == 0, 0)


def _backward(factors: Sequence[Factors], grad: Tensor, saved: Reading) -> Gradients:
    if saved.holdings.output and (out := saved.output()) is not None:  # of a ReLU
        return [torch.ops.aten.threshold_backward(grad, out, 0)]
    if saved.may_hand_over and factors == (_KEEP,) and shortcuts.relu(grad, saved):
        return [None]
    pairs = zip(factors, saved.needs, strict=True)
    return [_times(each, grad, saved) if need else None for each, need in pairs]


def _replace(rule: Rule, forward: Forward, *pairs: tuple[Operand, Factors]) -> None:
    inputs, factors = zip(*pairs, strict=True)
    rule.own, rule.takes_mask, rule.is_elementwise = ("mask", 1), True, True
    rule.replace(partial(_backward, factors), *inputs, forward=forward)


def _masked(on: float, off: float, x: Tensor, mask: Mask) -> Tensor:
    return mask.apply_(x, on, off)


def _replace_linear(rule: Rule, forward: Forward, x: Operand, factors: Factors) -> None:
    """For an output that is `x` times the factors: given the mask, it is linear in `x`."""
    _replace(rule, forward, (x, factors))
    rule.has_exact_zeros = factors[1] == 0
    form = Form.MASK if factors == _KEEP else Form.PLAIN
    rule.derive(
        Recipe(partial(_masked, *factors), form=form, formula=(formulas.by_mask, *factors)), x
    )


def _suits(rule: Rule, x: Operand) -> bool:
    fits = not rule.in_place or x.geometry.is_dense
    return fits and x.is_packable and 0 not in x.geometry.strides


def _with_mask(
    mask_of: Callable[[Tensor], Tensor], in_place: bool, run: Run, tensors: Sequence[Tensor]
) -> Outcome:
    x = tensors[0].detach()
    if in_place:
        bits = mask_of(x)
        return run(), (bits, x.stride())
    out = run()
    return out, (mask_of(with_strides(x, out.stride())), out.stride())


def _empty_result(x: Tensor) -> Tensor:
    """With the strides that an elementwise operator gives, which later kernels are chosen by."""
    for layout in (torch.contiguous_format, torch.channels_last):
        if x.is_contiguous(memory_format=layout):
            return torch.empty_like(x, memory_format=layout)
    return torch.empty_like(x)


def _relu_forward(in_place: bool, _: Run, tensors: Sequence[Tensor]) -> Outcome:
    x = tensors[0]
    out = x if in_place else _empty_result(x)
    strides = out.stride()
    dense = x if in_place or x.stride() == strides else with_strides(x.detach(), strides)
    return out, (masks.relu(dense, out), strides)


def _traced_relu_forward(run: Run, _: object) -> Outcome:
    out = run()
    return out, (masks.between(out.detach(), 0.0), out.stride())


@rule_for("relu", "relu_")
def relu(rule: Rule, input: Operand, inplace: bool = False) -> None:
    rule.in_place |= inplace
    if _suits(rule, input):
        rule.plain_keeps(result=True)
        rule.may_read_result = True
        fused = partial(_relu_forward, rule.in_place)
        _replace_linear(
            rule, _traced_relu_forward if rule.setting.is_traced else fused, input, _KEEP
        )


@rule_for("leaky_relu", "leaky_relu_")
def leaky_relu(
    rule: Rule, input: Operand, negative_slope: float = 0.01, inplace: bool = False
) -> None:
    rule.in_place |= inplace
    if _suits(rule, input) and is_number(negative_slope):
        forward = partial(_with_mask, partial(masks.between, low=0.0), rule.in_place)
        _replace_linear(rule, forward, input, (1.0, negative_slope))


def _clipped(low: float, high: float, x: Tensor, mask: Mask) -> Tensor:
    if high == math.inf or low == -math.inf:
        bound = low if high == math.inf else high
        return mask.apply_(x.sub_(bound)).add_(bound) if bound else mask.apply_(x)
    bounds = torch.full_like(x, low).masked_fill_(x > (low + high) / 2, high)
    return mask.apply_(x.sub_(bounds)).add_(bounds)


def _clip(
    rule: Rule, x: Operand, low: float, high: float, mask_of: Callable[[Tensor], Tensor]
) -> None:
    if not _suits(rule, x) or low >= high or (low, high) == (-math.inf, math.inf):
        return
    _replace(rule, partial(_with_mask, mask_of, rule.in_place), (x, _KEEP))
    # The input's noise could exceed a narrow range; a far bound would round the input away.
    near = [abs(bound) <= 64 for bound in (low, high) if math.isfinite(bound)]
    if high - low >= 6 and all(near):
        rule.derive(
            Recipe(partial(_clipped, low, high), passes=3, formula=(formulas.clipped, low, high)), x
        )


@rule_for("hardtanh", "hardtanh_")
def hardtanh(
    rule: Rule, input: Operand, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> None:
    rule.in_place |= inplace
    if is_number(min_val) and is_number(max_val):
        _clip(rule, input, min_val, max_val, partial(masks.between, low=min_val, high=max_val))


@rule_for("relu6")
def relu6(rule: Rule, input: Operand, inplace: bool = False) -> None:
    hardtanh(rule, input, 0.0, 6.0, inplace)


@rule_for("hardsigmoid")
def hardsigmoid(rule: Rule, input: Operand, inplace: bool = False) -> None:
    rule.in_place |= inplace
    if _suits(rule, input):
        forward = partial(_with_mask, partial(masks.between, low=-3.0, high=3.0), rule.in_place)
        _replace(rule, forward, (input, (1 / 6, 0.0)))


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


@rule_for("clamp", "clamp_", "clip", "clip_", "clamp_min", "clamp_min_")
def clamp(rule: Rule, input: Operand, min: float | None = None, max: float | None = None) -> None:
    bounds = [bound for bound in (min, max) if bound is not None]
    if bounds and all(is_number(bound) and not math.isnan(bound) for bound in bounds):
        mask_of = partial(_inside, min, max, _passes_at_bound(rule.name))
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        _clip(rule, input, low, high, mask_of)


@rule_for("clamp_max", "clamp_max_")
def clamp_max(rule: Rule, input: Operand, max: float) -> None:
    clamp(rule, input, None, max)


@lru_cache(maxsize=64)
def _rounded_scale(p: float, dtype: torch.dtype) -> float:
    with unobserved():
        return float(torch.ones((), dtype=dtype, device="cpu").div_(1 - p))


def _fused_dropout(p: float, _: Run, tensors: Sequence[Tensor]) -> Outcome:
    out, kept = torch.native_dropout(tensors[0].detach(), p, True)
    return out, (masks.from_bools(with_strides(kept, out.stride())), out.stride())


def _plain_dropout(p: float, in_place: bool, _: Run, tensors: Sequence[Tensor]) -> Outcome:
    x = tensors[0].detach()
    factors = torch.empty_like(x).bernoulli_(1 - p).div_(1 - p)
    out = x.mul_(factors) if in_place else x * factors
    bits = masks.between(with_strides(factors, out.stride()), 0.0)
    return tensors[0] if in_place else out, (bits, out.stride())


@rule_for(F.dropout)
def dropout(
    rule: Rule, input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False
) -> None:
    rule.in_place |= inplace
    kind = input.device.type
    if not (training and is_number(p) and 0 < p < 1 and kind in ("cpu", "cuda")):
        return
    if not _suits(rule, input):
        return
    rule.release(input)  # what has dropout is no input of a loss
    # Each branch draws and rounds as PyTorch does on that path.
    if (kind == "cuda" or rule.setting.is_traced) and not rule.in_place:
        rule.plain_keeps(nbytes=input.numel)
        _replace_linear(rule, partial(_fused_dropout, p), input, (1 / (1 - p), 0.0))
    else:
        rule.plain_keeps(nbytes=input.nbytes)
        forward = partial(_plain_dropout, p, rule.in_place)
        _replace_linear(rule, forward, input, (_rounded_scale(p, input.dtype), 0.0))


@rule_for(torch.dropout, torch.dropout_)
def positional_dropout(rule: Rule, input: Operand, p: float, train: bool) -> None:
    dropout(rule, input, p, train)


def _filled(mask_is_kept: bool, fill: float, x: Tensor, condition: Tensor) -> Tensor:
    return x.masked_fill_(~condition if mask_is_kept else condition, fill)


def _filled_by_mask(fill: float, x: Tensor, mask: Mask) -> Tensor:
    return x.masked_fill_(mask.apply_(torch.ones_like(x)) == 0, fill)


def _choose_forward(condition: int, keeps: bool, run: Run, tensors: Sequence[Tensor]) -> Outcome:
    out = run()
    chosen = (tensors[condition] if keeps else ~tensors[condition]).expand(out.shape)
    return out, (masks.from_bools(with_strides(chosen, out.stride())), out.stride())


def _choose(rule: Rule, x: Operand, condition: Operand, fill: Operand | float, keeps: bool) -> None:
    """`x` where `condition` equals `keeps`, `fill` elsewhere."""
    if condition.dtype != torch.bool or not (is_number(fill) or isinstance(fill, Operand)):
        return
    rule.is_elementwise, size = True, broadcast_elements(x, condition) * x.dtype.itemsize
    # A condition that is broadcast far is smaller as it is.
    if _suits(rule, x) and 4 * condition.geometry.without_repeats.numel > x.numel:
        if rule.in_place:
            rule.plain_keeps(condition)
        others = [(fill, (0.0, 1.0))] if isinstance(fill, Operand) else []
        _replace(rule, partial(_choose_forward, condition.position, keeps), (x, _KEEP), *others)
        if not isinstance(fill, Operand):
            rule.derive(Recipe(partial(_filled_by_mask, fill), passes=2), x, nbytes=size)
    elif not isinstance(fill, Operand):
        rule.derive(Recipe(partial(_filled, keeps, fill), passes=2), x, condition, nbytes=size)


@rule_for("masked_fill", "masked_fill_")
def masked_fill(rule: Rule, input: Operand, mask: Operand, value: Operand | float) -> None:
    if input.is_packable:
        _choose(rule, input, mask, value, keeps=False)


@rule_for(torch.where)
def where(rule: Rule, condition: Operand, input: Operand | float, other: Operand | float) -> None:
    for x, fill, keeps in ((input, other, True), (other, input, False)):
        if isinstance(x, Operand) and x.requires_grad and x.is_packable:
            return _choose(rule, x, condition, fill, keeps)


@rule_for(Tensor.where)
def where_method(rule: Rule, input: Operand, condition: Operand, other: Operand | float) -> None:
    where(rule, condition, input, other)
