"""Squares and the means over them, which are how a norm is written by hand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from actnn.rules.formulas import CURVES
from actnn.rules.fused_products import through_curve
from actnn.rules.registry import rule_for
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.rules.shortcuts import Activation
from actnn.rules.slices import times
from actnn.saved.derived import Recipe
from actnn.saved.reading import Reading

SHORTEST_ROW = 8  # below this a scale for each row costs more than packing saves


def _backward(own: Activation, grad: Tensor, saved: Reading) -> Gradients:
    if (found := through_curve(*own, grad, saved)) is not None:
        return [found]
    product = times(grad, 0, saved)
    return [product.add_(product) if saved.is_simple else product * 2]


@rule_for("square")
def square(rule: Rule, input: Operand) -> None:
    if not (rule.in_place or rule.setting.has_hooks):  # hooks would hold the exact tensor for good
        read = rule.lossy(input, is_elementwise=True, is_deferred=True)
        rule.pattern = own = Activation(CURVES["square"], input.dtype)
        rule.replace(partial(_backward, own), input, needs_one_of=[read])
        recipe = Recipe(Tensor.square_, formula=(own.curve.value,))
        rule.derive(recipe, input, waits=True, packs_operand=True, is_elementwise=False)


@rule_for("mean", "sum")
def reduce(
    rule: Rule, input: Operand, dim: int | Sequence[int] | None = None, *args: Any, **options: Any
) -> None:
    """A root of the result divides each row by its size, which a scale for each row can bear."""
    dims = (dim,) if isinstance(dim, int) else tuple(dim or range(input.ndim))
    width = math.prod(input.shape[each] for each in dims)
    if width == input.numel:
        rule.reduced = ()
    elif width >= SHORTEST_ROW:
        rule.reduced = dims
