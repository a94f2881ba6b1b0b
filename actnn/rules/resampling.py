"""Average pooling, upsampling and padding. They are linear, so backward needs no values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from actnn._torch.compiler import hint
from actnn.rules.registry import rule_for
from actnn.rules.rerun import Blank, bind_options, replace_by_rerun
from actnn.rules.rule import Operand, Rule
from actnn.saved.derived import Recipe


def _suits(rule: Rule, x: Operand) -> bool:
    return x.is_packable and len(rule.operands) == 1


def _keep_nothing(rule: Rule, x: Operand, function: Callable[[Tensor], Tensor]) -> None:
    replace_by_rerun(rule, function, (x, Blank.like(x)))


def _derive_larger(
    rule: Rule, x: Operand, function: Callable[[Tensor], Tensor], dims: range, growth: float
) -> None:
    """`dims` are those that the operator mixes."""
    if dims and growth >= 1:
        recipe = Recipe(function, overwrites=False, whole_dims=tuple(dims), passes=2)
        rule.derive(recipe, x, nbytes=int(hint(x.nbytes) * growth), waits=True, packs_operand=True)


@rule_for("avg_pool1d", "avg_pool2d", "avg_pool3d")
def average_pool(rule: Rule, input: Operand, *args: Any, **options: Any) -> None:
    if _suits(rule, input):
        _keep_nothing(rule, input, bind_options(rule.function, *args, **options))


@rule_for("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def adaptive_average_pool(rule: Rule, input: Operand, output_size: Any) -> None:
    sizes = output_size if isinstance(output_size, Sequence) else [output_size]
    if not all(size == 1 for size in sizes):  # of a mean, PyTorch itself keeps nothing
        average_pool(rule, input, output_size)


def _product(numbers: Any, count: int) -> float:
    listed = numbers if isinstance(numbers, Sequence) else [numbers] * count
    return float(math.prod(each if isinstance(each, float) else hint(each) for each in listed))


@rule_for(F.interpolate)
def interpolate(rule: Rule, input: Operand, **options: Any) -> None:
    if not _suits(rule, input):
        return
    function, dims = bind_options(rule.function, **options), range(2, input.ndim)
    if options["mode"] == "area":
        _keep_nothing(rule, input, function)
    if options["size"] is None:
        growth = _product(options["scale_factor"], len(dims))
    else:
        growth = _product(options["size"], len(dims)) / _product(input.shape[2:], 0)
    _derive_larger(rule, input, function, dims, growth)


@rule_for(F.pad)
def pad(
    rule: Rule,
    input: Operand,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> None:
    if not _suits(rule, input):
        return
    function, dims = bind_options(rule.function, pad, mode, value), range(-(len(pad) // 2), 0)
    if mode in ("reflect", "replicate"):
        _keep_nothing(rule, input, function)
    pairs = zip(input.shape[::-1], pad[::2], pad[1::2], strict=False)
    growth = math.prod(hint(size + left + right) / hint(size) for size, left, right in pairs)
    _derive_larger(rule, input, function, dims, growth)
