"""The signature of a call, which is all that its rule may depend on, and the rule for one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from actnn._torch.dispatch import ORDINARY_TYPES
from actnn.codec.layout import DTYPES
from actnn.rules.rule import Operand, Rule, Setting
from actnn.tape import LEAST_ELEMENTS

_STRIDED = torch.strided
_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype})


class UnusualTensorError(Exception):
    """No rule applies beside this tensor."""


def signature_of(things: Sequence[Any], parts: list[Any], tensors: list[Tensor]) -> None:
    """Appends a part for each thing to `parts`, and the tensors among them to `tensors`."""
    for x in things:
        kind = type(x)
        if kind in ORDINARY_TYPES:
            if tensors and x is tensors[0]:
                parts.append(Tensor)
                continue
            tensors.append(x)
            order = x.stride() if x.layout is _STRIDED else x.layout
            parts.append((kind, x.shape, order, x.dtype, x.requires_grad, x.device))
        elif kind in _PLAIN:
            parts.append(x)
        elif kind is list or kind is tuple:
            parts.append((list, len(x)))
            signature_of(x, parts, tensors)
        elif isinstance(x, Tensor):
            raise UnusualTensorError
        elif isinstance(x, (list, tuple)):
            signature_of([tuple(x)], parts, tensors)
        else:
            parts.append(x)


def _described(x: Any, first: Tensor, operands: list[Operand], rest: Iterator[Operand]) -> Any:
    if isinstance(x, Tensor):
        return operands[0] if x is first else next(rest)
    if isinstance(x, (list, tuple)):  # as a tuple, since the caller may reuse a list
        return tuple(_described(each, first, operands, rest) for each in x)
    return x


def _why_no_rule_applies(operands: Sequence[Operand], takes_sparse: bool) -> str:
    for x in operands:
        if x.is_sparse and not takes_sparse:
            return "beside a tensor that is sparse"
        if x.dtype not in DTYPES and (x.dtype.is_complex or (x.dtype.is_floating_point and x.ndim)):
            return f"beside {str(x.dtype).removeprefix('torch.')}"
        if x.device.type == "meta":
            return "on the meta device"
    is_small = all(x.numel < LEAST_ELEMENTS for x in operands)
    return "small" if is_small or any(x.numel == 0 for x in operands) else ""


def rule_for_call(
    fill_in: Callable[..., None],
    takes_sparse: bool,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Sequence[Tensor],
    setting: Setting,
) -> Rule:
    """`tensors` are those that `signature_of` has found."""
    operands = [Operand(position, x) for position, x in enumerate(tensors)]
    rule = Rule(function, operands, setting)
    if reason := _why_no_rule_applies(operands, takes_sparse):
        rule.left_because = reason
        return rule
    rest = iter(operands[1:])
    given, named = (_described(x, tensors[0], operands, rest) for x in (args, [*kwargs.values()]))
    try:
        fill_in(rule, *given, **dict(zip(kwargs, named, strict=True)))
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RuntimeError):
        # Arguments that the rule lacks, such as `out`, or that PyTorch is about to refuse.
        return Rule(function, operands, setting)
    rule.operator = rule.described()
    return rule
