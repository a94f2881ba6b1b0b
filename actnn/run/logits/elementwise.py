"""Elementwise operators on stand-ins: scales, biases, adapters, soft caps, entropy's products."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actnn._torch.dispatch import is_ordinary
from actnn.codec.layout import DTYPES
from actnn.rules.registry import spellings
from actnn.rules.rerun import gradients_of
from actnn.run.logits.following import followed, handler_for
from actnn.run.logits.gradients import Chained, Sum
from actnn.run.logits.matrices import Broadcast, Elementwise, Matrix, cast
from actnn.run.logits.stand_ins import StandIn

_SUMS = "add", "__add__", "__radd__"
_SHIFTS = *_SUMS, "sub", "subtract", "__sub__", "__rsub__", "neg", "__neg__", "masked_fill"
_PRODUCTS = "mul", "multiply", "__mul__", "__rmul__"
_QUOTIENTS = "div", "divide", "true_divide", "__truediv__"
_CURVES = "tanh", "sigmoid", "exp", "log", "square", "pow", "__pow__", "abs", "xlogy", "nan_to_num"
_CLAMPS = "clamp", "clip", "clamp_min", "clamp_max"
_NAMES = *_SHIFTS, *_PRODUCTS, *_QUOTIENTS, *_CURVES, *_CLAMPS
_IN_PLACE = {each: getattr(Tensor, name) for name in _NAMES for each in spellings(f"{name}_")}
_IN_PLACE |= {Tensor.__iadd__: Tensor.add, Tensor.__isub__: Tensor.sub}
_IN_PLACE |= {Tensor.__imul__: Tensor.mul, Tensor.__itruediv__: Tensor.div}
_MOST_OPERATORS = 64
# A formula with a number for each row is new each time, and a reduction of it sweeps all rows.
_LEAST_SHARE_OF_ROWS = 1 / 8


def _broadcast(x: Tensor, like: StandIn) -> Broadcast | None:
    """None if it varies both by row and by class."""
    place, rank = like.place, like.dim()
    if not is_ordinary(x) or x.dim() > rank or (x.dim() and x.device != like.device):
        return None
    if x.dim() == 0:
        return Broadcast(x.detach().clone(), like.matrix)
    x = x.detach()[(None,) * (rank - x.dim())]
    if any(size not in (1, full) for size, full in zip(x.shape, like.shape, strict=True)):
        return None
    if x.numel() == x.shape[place.axis]:
        return Broadcast(x.reshape(1, -1).clone(), like.matrix)
    if x.shape[place.axis] > 1 or place.count < _LEAST_SHARE_OF_ROWS * place.height:
        return None
    return Broadcast(place.by_row(x, fill=1).clone(), like.matrix)


def _operand(x: Tensor, like: StandIn) -> Matrix | None:
    if not isinstance(x, StandIn):
        return _broadcast(x, like)
    return x.matrix if x.shape == like.shape and x.place.is_like(like.place) else None


def _is_affine(name: str, tensors: Sequence[Tensor], is_first_lazy: bool) -> bool:
    """Whether no derivative that may be asked for reads a stand-in."""
    is_alone = sum(isinstance(x, StandIn) or x.requires_grad for x in tensors) == 1
    is_scale = name in _PRODUCTS or (name in _QUOTIENTS and is_first_lazy)
    return name in _SHIFTS or (is_scale and is_alone)


def _derivative(
    function: Callable[..., Tensor], nth: int, grad: Tensor, *operands: Tensor
) -> Tensor:
    inputs = [x.float() if x.is_floating_point() else x for x in operands]
    inputs[nth] = inputs[nth].to(grad.device).expand(grad.shape)
    found = gradients_of(function, inputs, [at == nth for at in range(len(inputs))], grad)[nth]
    assert found is not None
    return found


def _backward(
    result: Elementwise,
    function: Callable[..., Tensor],
    like: tuple[Any, ...],
    grad: Sum,
    needs: Sequence[bool],
) -> list[Sum | Tensor | None]:
    place, is_affine, is_sum = like
    operands, found = [*result.operands], list[Sum | Tensor | None]()
    if is_affine:
        zero = Broadcast(grad.heads[0].x.new_zeros(()), grad)
        operands = [each if isinstance(each, Broadcast) else zero for each in operands]

    def derive(nth: int, inner: Sum) -> Matrix:
        derivative = partial(_derivative, function, nth)
        return Elementwise(derivative, None, [inner, *operands], torch.float32)

    for nth, (operand, need) in enumerate(zip(result.operands, needs, strict=True)):
        terms = grad.terms if is_sum else [Chained((result.key, nth), partial(derive, nth), grad)]
        own = Sum(result, terms)
        own.read = grad.read
        if not (need and isinstance(operand, Broadcast)):
            found.append(own if need else None)
        elif operand.values.numel() > 1 and len(operand.values) == 1:
            found.append(own.masked().column_sums().view(-1, *[1] * (len(place.lead) - place.axis)))
        else:
            found.append(place.arranged(own.masked().row_sums()))  # autograd sums a broadcast
    return found


@handler_for(*_NAMES, torch.special.entr)
def _elementwise(func: Any, *args: Any, **kwargs: Any) -> StandIn | None:
    flat, names = [*args, *kwargs.values()], [*kwargs]
    places = [at for at, x in enumerate(flat) if isinstance(x, Tensor)]
    tensors, count = [flat[at] for at in places], len(args)
    constants = [None if isinstance(x, Tensor) else x for x in flat]
    like = next((x for x in tensors if isinstance(x, StandIn)), None)
    if like is None or "out" in kwargs or not all(isinstance(x, Hashable) for x in constants):
        return None
    if func.__name__ == "masked_fill" and any(x.requires_grad for x in tensors if x is not like):
        return None
    operands = [each for x in tensors if (each := _operand(x, like)) is not None]
    if len(operands) < len(tensors) or sum(x.operators for x in operands) > _MOST_OPERATORS:
        return None

    def function(*given: Tensor) -> Tensor:
        flat = [*constants]
        for at, x in zip(places, given, strict=True):
            flat[at] = x
        result: Tensor = func(*flat[:count], **dict(zip(names, flat[count:], strict=True)))
        return result

    with torch.no_grad():  # autocast has its say here, and not when a tile is worked out
        blanks = [torch.empty(0, dtype=x.dtype, device=x.device) if x.dim() else x for x in tensors]
        dtype = function(*blanks).dtype
    if dtype not in DTYPES:
        return None
    name, is_lazy = func.__name__, [isinstance(x, StandIn) for x in tensors]
    is_affine = _is_affine(name, tensors, bool(args) and isinstance(args[0], StandIn))
    operands = [cast(x, dtype) if lazy else x for x, lazy in zip(operands, is_lazy, strict=True)]
    matrix = Elementwise(
        function, (func, *names, *constants, (*places,)), operands, dtype, is_affine
    )

    def on_dense(*given: Tensor) -> Tensor:
        pairs = zip(given, is_lazy, strict=True)
        return function(*(x.to(dtype) if lazy else x for x, lazy in pairs))

    facts = like.place, is_affine, name in _SUMS and len(flat) == 2
    backward = partial(_backward, matrix, function, facts)
    return followed(StandIn.of(matrix, like.place), tensors, on_dense, backward, is_affine)


@handler_for(*_IN_PLACE)
def _in_place(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> StandIn | None:
    """Only if nothing else would have to see the write."""
    if not isinstance(x, StandIn) or len(x.memory.aliases) > 1 or x.root is not None:
        return None
    is_all = x.matrix is x.memory.matrix and x.place.rows is x.memory.rows
    result = _elementwise(_IN_PLACE[func], x, *args, **kwargs) if is_all else None
    if result is None or result.dtype is not x.dtype:
        return None
    x.take_history(result)
    x.matrix = x.memory.matrix = result.matrix
    return x
