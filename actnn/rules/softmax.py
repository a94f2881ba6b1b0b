"""Softmax. After a product of queries and keys it keeps nothing; else, its probabilities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.rules import hazards, styles
from actnn.rules.registry import rule_for
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.rules.slices import map_slices
from actnn.saved.derived import Recipe
from actnn.saved.reading import Reading, history_of
from actnn.tape import Form, Kind

_TINY = torch.finfo(torch.float32).tiny


def with_history(probabilities: Tensor, history: Tensor | None, dim: int) -> Tensor:
    """The same values, with the derivative that a softmax has in the logits behind `history`."""
    if history is None or not torch.is_grad_enabled():
        return probabilities
    moved = probabilities * history.float().exp()
    total = probabilities.sum(dim, keepdim=True)
    return moved * (total / moved.sum(dim, keepdim=True).clamp_min(_TINY))


def _forward(run: Callable[[], Tensor], tensors: Sequence[Tensor]) -> tuple[Tensor, Sequence[Any]]:
    return run(), (history_of(tensors[0]),)


def _backward(dim: int, grad: Tensor, saved: Reading) -> Gradients:
    history = saved.holdings.extras[0]
    zeros = None if history is None or saved.is_simple else history()

    def one_slice(grad: Tensor, p: Tensor) -> Tensor:
        p = with_history(p.float(), zeros, dim)
        weighted = grad * p
        # Lossy probabilities do not sum to 1, and a constant in `grad` must still cancel.
        mean = weighted.sum(dim, keepdim=True) / p.sum(dim, keepdim=True).clamp_min(_TINY)
        add = Tensor.addcmul_ if saved.is_simple else Tensor.addcmul
        return add(weighted, p, mean, value=-1).to(grad.dtype)

    return [map_slices(one_slice, grad, 0, saved, but=[dim])]


@rule_for("softmax")
def softmax(rule: Rule, input: Operand, dim: int, *args: Any, **options: Any) -> None:
    if not isinstance(dim, int) or not input.is_packable:
        return
    # Hooks would hold the exact probabilities for good.
    if torch.float64 in (*args, *options.values()) or rule.setting.has_hooks:
        return
    rule.kind = Kind.EXPONENTIAL
    read = rule.lossy_result(styles.probabilities, styles.masked_probabilities)
    rule.replace(partial(_backward, dim), input, forward=_forward, needs_one_of=[read])
    if rule.setting.is_careful:
        return
    rule.hazard = partial(hazards.are_large_scores, dim)
    function = partial(F.softmax, dim=dim, dtype=torch.float32)
    rule.derive(Recipe(function, False, (dim,), 2, Form.SOFTMAX), input, is_elementwise=False)
