"""log_softmax and logsumexp over many classes, and the nll_loss that often follows.

As cross-entropy does, they keep packed probabilities. Having no target, they keep each row's
largest exactly: that is where 1 - p cancels, and it would set the range of its group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec.programs import terms
from actnn.codec.programs.terms import Term
from actnn.rules import probabilities
from actnn.rules.probabilities import Probabilities, has_many_classes, rows_of
from actnn.rules.registry import rule_for
from actnn.rules.rerun import Blank, replace_by_rerun
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.rules.softmax import with_history
from actnn.saved.reading import Part, Reading, history_of
from actnn.tape import Kind


class _Call(NamedTuple):
    logits: Operand
    dim: int
    kept: Probabilities
    is_reduced: bool  # as by logsumexp


def _forward(
    call: _Call, run: Callable[[], Tensor], tensors: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Any]]:
    out, rows = run(), rows_of(tensors[0].detach(), call.dim)
    likeliest = rows.argmax(1, keepdim=True)
    others, largest = call.kept.but(likeliest, rows)
    return out, (others, likeliest, largest, history_of(tensors[0]))


def _probabilities(call: _Call, saved: Reading) -> Iterator[Tensor]:
    """By chunk, each in new memory."""
    if (out := saved.output()) is not None:
        rows = rows_of(out, call.dim)
        return (part.of(rows).float().exp() for part in call.kept.chunks)
    return call.kept.loaded(saved.holdings.extras[0], saved.extra(1), saved.extra(2), saved)


def _fused(call: _Call, grad: Tensor, saved: Reading) -> Tensor | None:
    if saved.holdings.output or not (
        launch := probabilities.fused(
            saved.holdings.extras[0], saved.extra(1), saved.extra(2), saved
        )
    ):
        return None
    (fusion, p, _), total = launch, grad.sum(1, dtype=torch.float32)
    if call.is_reduced:
        return fusion.result(
            (Term.__mul__, p, fusion.vector(total, fusion.layout.shape[1])), call.logits.dtype
        )
    if (g := fusion.gradient(grad)) is None:
        return None
    return fusion.result(
        (terms.multiply_add, p, fusion.vector(-total, grad.shape[1]), g), call.logits.dtype
    )


def _backward(call: _Call, grad: Tensor, saved: Reading) -> Gradients:
    history, chunks = saved.holdings.extras[3], _probabilities(call, saved)
    zeros = None if history is None or saved.is_simple else rows_of(history(), call.dim)
    grad = grad.reshape(-1, 1) if call.is_reduced else rows_of(grad, call.dim)

    def chunk_gradient(part: Part) -> Tensor:
        p = with_history(next(chunks), None if zeros is None else part.of(zeros), 1)
        total = part.of(grad).sum(1, keepdim=True, dtype=torch.float32)
        if call.is_reduced:
            return p * total
        return p.mul_(-total).add_(part.of(grad)) if saved.is_simple else part.of(grad) - p * total

    shape = [*call.logits.shape]
    classes = shape.pop(call.dim)
    if (fused := _fused(call, grad, saved)) is not None:
        rows = fused
    elif saved.is_simple:
        rows = grad.new_empty(grad.shape[0], classes, dtype=call.logits.dtype)
        for part in call.kept.chunks:
            part.of(rows).copy_(chunk_gradient(part))
    else:
        rows = torch.cat([*map(chunk_gradient, call.kept.chunks)])
    return [rows.view(*shape, classes).movedim(-1, call.dim)]


def _keep_probabilities(rule: Rule, logits: Operand, dim: object, is_reduced: bool) -> None:
    if isinstance(dim, int) and has_many_classes(logits, dim):
        call = _Call(logits, dim, Probabilities.of(rule, logits, dim), is_reduced)
        rule.kind, rule.own = Kind.UNEVEN, ("packed", 0)
        rule.may_read_result = not is_reduced
        rule.replace(partial(_backward, call), logits, forward=partial(_forward, call))


@rule_for("log_softmax", torch.special.log_softmax)
def log_softmax(rule: Rule, input: Operand, dim: int, *args: Any, **options: Any) -> None:
    if torch.float64 not in (*args, *options.values()):
        _keep_probabilities(rule, input, dim, is_reduced=False)


@rule_for("logsumexp", torch.special.logsumexp)
def logsumexp(rule: Rule, input: Operand, dim: int | Sequence[int], keepdim: bool = False) -> None:
    one = dim[0] if isinstance(dim, tuple) and len(dim) == 1 else dim
    _keep_probabilities(rule, input, one, is_reduced=True)


@rule_for(F.nll_loss)
def nll_loss(
    rule: Rule, input: Operand, target: Operand, weight: Operand | None = None, **options: Any
) -> None:
    """PyTorch keeps the log-probabilities, of which backward reads only the shape."""
    if input.is_packable and not (weight and weight.requires_grad):
        others = [(x, rule.exact(x, "indices or flags")) for x in (target, weight) if x]
        replace_by_rerun(rule, partial(F.nll_loss, **options), (input, Blank.like(input)), *others)
