"""Cross-entropy over many classes. It keeps packed probabilities, and the target's exactly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec.programs import terms
from actnn.codec.programs.terms import Formula, Term
from actnn.rules import probabilities
from actnn.rules.probabilities import Probabilities, has_many_classes, rows_of
from actnn.rules.registry import rule_for
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.rules.softmax import with_history
from actnn.saved.reading import History, Part, Reading, history_of
from actnn.tape import Kind


class _Loss(NamedTuple):
    logits: Operand
    target: Operand
    weight: Operand | None
    ignore_index: int
    reduction: str
    smoothing: float
    kept: Probabilities


class _Extras(NamedTuple):
    probabilities: Any  # with 0 at the target
    target: Any
    target_probability: Any
    row_weight: Any  # 0 for an ignored row; divided by the total for a mean
    smoothed_by_row: Any  # the smoothed target's weights
    smoothed_by_class: Any
    history: History | None


def _gradient(p: Term, is_target: Term, total: Term, hard: Term, *smoothing: Term) -> Term:
    gradient = p * total - terms.choose(is_target, hard, 0)
    return gradient - smoothing[0] * smoothing[1] if smoothing else gradient


def _backward(loss: _Loss, grad: Tensor, saved: Reading) -> Gradients:
    kept, shape = _Extras(*saved.holdings.extras), loss.logits.shape
    target, at_target = kept.target.get(), kept.target_probability.get()
    grad = grad.float().reshape(-1, 1)
    hard = total = grad * kept.row_weight.get()
    soft = share = None
    if loss.smoothing:
        soft, share = grad * kept.smoothed_by_row.get(), kept.smoothed_by_class.get()
        total = hard + soft * share.sum()
    if launch := probabilities.fused(kept.probabilities, target, at_target, saved):
        fusion, *formulas = launch
        by_row: list[Formula] = [
            fusion.vector(x.contiguous(), shape[1]) for x in (total, hard, soft) if x is not None
        ]
        by_class = [] if share is None else [fusion.vector(share, 1)]
        rows = fusion.result((_gradient, *formulas, *by_row, *by_class), loss.logits.dtype)
        return [rows.view(shape[0], *shape[2:], -1).movedim(-1, 1)]
    history = None if kept.history is None or saved.is_simple else rows_of(kept.history())
    chunks = loss.kept.loaded(kept.probabilities, target, at_target, saved)

    def chunk_gradient(part: Part) -> Tensor:
        if saved.is_simple:
            rows = (
                next(chunks).mul_(part.of(total)).scatter_add_(1, part.of(target), -part.of(hard))
            )
        else:
            p = with_history(next(chunks), None if history is None else part.of(history), 1)
            rows = (p * part.of(total)).scatter_add(1, part.of(target), -part.of(hard))
        return rows if soft is None or share is None else rows - part.of(soft) * share

    if saved.is_simple:
        rows = grad.new_empty(target.shape[0], shape[1], dtype=loss.logits.dtype)
        for part in loss.kept.chunks:
            part.of(rows).copy_(chunk_gradient(part))
    else:
        rows = torch.cat([*map(chunk_gradient, loss.kept.chunks)])
    return [rows.view(shape[0], *shape[2:], -1).movedim(-1, 1)]


def _forward(
    loss: _Loss, run: Callable[[], Tensor], tensors: Sequence[Tensor]
) -> tuple[Tensor, _Extras]:
    logits, target = tensors[loss.logits.position], tensors[loss.target.position]
    rows = rows_of(logits.detach())
    counted = (target != loss.ignore_index).reshape(-1, 1)
    classes, losses = target.reshape(-1, 1) * counted, []
    options: dict[str, Any] = {"ignore_index": loss.ignore_index, "reduction": "none"}

    def add_losses(part: Part, logarithms: Tensor) -> None:
        losses.append(F.nll_loss(logarithms, part.of(target), **options))

    # In chunks it has PyTorch's own bits, without its log-probabilities of the whole batch.
    by_chunk = logits.dim() == 2 and loss.weight is None and not loss.smoothing
    shares_logarithms = by_chunk and rows.dtype is torch.float32 and probabilities.can_fuse(rows)
    if not by_chunk:  # these sum in an order that only the whole batch gives
        with torch.no_grad():
            value = run()
    elif not shares_logarithms:
        losses += (
            F.cross_entropy(part.of(rows), part.of(target), **options) for part in loss.kept.chunks
        )
    others, at_target = loss.kept.but(classes, rows, add_losses if shares_logarithms else None)
    if by_chunk:
        logarithms, first_or_ignored = -torch.cat(losses)[:, None], counted.view(-1).long() - 1
        value = F.nll_loss(logarithms, first_or_ignored, ignore_index=-1, reduction=loss.reduction)
    if loss.weight is None:
        class_weight = rows.new_ones(rows.shape[1], dtype=torch.float32)
    else:
        class_weight = tensors[loss.weight.position].float()
    row_weight = class_weight[classes] * counted
    scale = torch.where(counted, 1 / row_weight.sum() if loss.reduction == "mean" else 1.0, 0.0)
    return value, _Extras(
        others,
        classes,
        at_target,
        row_weight * scale * (1 - loss.smoothing),
        scale * loss.smoothing if loss.smoothing else None,
        class_weight / rows.shape[1] if loss.smoothing else None,
        history_of(logits),
    )


@rule_for(F.cross_entropy)
def cross_entropy(
    rule: Rule,
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> None:
    is_usual = size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    if not (has_many_classes(input) and is_usual and target.dtype == torch.int64):
        return
    if target.shape != (input.shape[0], *input.shape[2:]) or (weight and weight.requires_grad):
        return
    options = ignore_index, reduction, label_smoothing
    loss = _Loss(input, target, weight, *options, Probabilities.of(rule, input))
    rule.kind, rule.own = Kind.UNEVEN, ("packed", 0)
    rule.plain_keeps(nbytes=4 * input.numel if rule.setting.has_autocast else input.nbytes)
    rule.replace(partial(_backward, loss), input, forward=partial(_forward, loss))
