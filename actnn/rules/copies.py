"""Casts, copies and concatenations. They keep nothing, but their results can be derived."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actnn.rules.registry import MOSTLY_VIEWS, rule_for, spellings
from actnn.rules.rerun import bind_options
from actnn.rules.rule import Operand, Rule
from actnn.saved.derived import COPY, Recipe
from actnn.tape import Form

_MOST_PARTS = 64
_CASTS = Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16
_RESHAPES = "reshape", "reshape_as", "flatten"
MOSTLY_VIEWS.update(_CASTS, spellings("contiguous", *_RESHAPES))


@rule_for(*_CASTS, "clone", "contiguous")
def copy(rule: Rule, input: Operand, *args: Operand | Any, **options: Operand | Any) -> None:
    """A copy of a broadcast is served by packing what was broadcast."""
    if input.is_packable:
        rule.may_convert = rule.function in _CASTS
        repeats = bool(input.geometry.without_repeats.numel < input.numel)
        rule.derive(COPY, input, waits=True, packs_operand=repeats)


@rule_for(*_RESHAPES)
def reshape(rule: Rule, input: Operand, *args: Operand | Any, **options: Operand | Any) -> None:
    rule.result_layout = input.geometry.ordered(())
    copy(rule, input)


@rule_for("repeat_interleave")
def repeat_interleave(rule: Rule, input: Operand, repeats: int, dim: int) -> None:
    if isinstance(repeats, int) and isinstance(dim, int) and repeats > 0 and input.is_packable:
        recipe = Recipe(bind_options(Tensor.repeat_interleave, repeats, dim), False, (dim,), 0.5)
        rule.derive(recipe, input, nbytes=repeats * input.nbytes, waits=True, packs_operand=True)


@rule_for(torch.cat, torch.concat, torch.concatenate, takes_sequences=True)
def concatenate(rule: Rule, tensors: Sequence[Operand], dim: int = 0) -> None:
    rule.is_elementwise, first = True, tensors[0]
    if len(tensors) <= _MOST_PARTS and all(
        x.requires_grad and x.dtype == first.dtype and x.is_packable for x in tensors
    ):
        rule.dim = dim % first.ndim
        rule.derive(Recipe(torch.cat, form=Form.CONCATENATION), *tensors)
