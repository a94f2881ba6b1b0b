"""Cross-entropy over many classes. It keeps packed probabilities, and the target's exactly."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec.layout import ceil_div
from actnn.rules import styles
from actnn.rules.registry import rule_for
from actnn.rules.rule import Gradients, Operand, Pieces, Rule
from actnn.rules.softmax import with_history
from actnn.saved.reading import History, Kept, Part, Reading, history_of, split
from actnn.tape import Kind

# A small head saves nothing worth the noise, which would enter every gradient of the model.
_LEAST_CLASSES, _LEAST_LOGITS = 16, 2**14
_ROW_ALIGNMENT = 16  # a kernel's order of summation can depend on where its input starts


class _Loss(NamedTuple):
    logits: Operand
    target: Operand
    weight: Operand | None
    ignore_index: int
    reduction: str
    smoothing: float
    chunks: list[Part]
    exact_dtype: torch.dtype


class _Extras(NamedTuple):
    probabilities: Any  # by chunk, with 0 at the target
    target: Any
    target_probability: Any
    row_weight: Any  # 0 for an ignored row; divided by the total for a mean
    smoothed_by_row: Any  # the smoothed target's weights
    smoothed_by_class: Any
    history: History | None


def has_many_classes(logits: Operand, dim: int = 1) -> bool:
    is_large = logits.ndim >= 2 and logits.is_packable and logits.numel >= _LEAST_LOGITS
    return bool(is_large and logits.shape[dim] >= _LEAST_CLASSES)


def rows_of(logits: Tensor, dim: int = 1) -> Tensor:
    return logits.movedim(dim, -1).reshape(-1, logits.shape[dim])


def _backward(loss: _Loss, grad: Tensor, saved: Reading) -> Gradients:
    kept, shape = _Extras(*saved.holdings.extras), loss.logits.shape
    target, at_target = kept.target.get(), kept.target_probability.get()
    grad = grad.float().reshape(-1, 1)
    hard = total = grad * kept.row_weight.get()
    soft = share = None
    if loss.smoothing:
        soft, share = grad * kept.smoothed_by_row.get(), kept.smoothed_by_class.get()
        total = hard + soft * share.sum()
    history = None if kept.history is None or saved.is_simple else rows_of(kept.history())

    def chunk_gradient(part: Part, chunk: Kept) -> Tensor:
        p = chunk.load(saved).float().scatter_(1, part.of(target), part.of(at_target))
        if saved.is_simple:
            rows = p.mul_(part.of(total)).scatter_add_(1, part.of(target), -part.of(hard))
        else:
            p = with_history(p, None if history is None else part.of(history), 1)
            rows = (p * part.of(total)).scatter_add(1, part.of(target), -part.of(hard))
        return rows if soft is None or share is None else rows - part.of(soft) * share

    chunks = zip(loss.chunks, kept.probabilities, strict=True)
    if saved.is_simple:
        rows = grad.new_empty(target.shape[0], shape[1], dtype=loss.logits.dtype)
        for part, chunk in chunks:
            part.of(rows).copy_(chunk_gradient(part, chunk))
    else:
        rows = torch.cat([chunk_gradient(*pair) for pair in chunks])
    return [rows.view(shape[0], *shape[2:], -1).movedim(-1, 1)]


def _value_in_chunks(loss: _Loss, rows: Tensor, target: Tensor) -> Tensor:
    """PyTorch's own bits, without its log-probabilities of the whole batch."""
    each = partial(F.cross_entropy, ignore_index=loss.ignore_index, reduction="none")
    losses = torch.cat([each(part.of(rows), part.of(target)) for part in loss.chunks])
    counted = torch.where(target == loss.ignore_index, -1, 0)
    return F.nll_loss(-losses[:, None], counted, ignore_index=-1, reduction=loss.reduction)


def probabilities_but(
    classes: Tensor, apart: Tensor, rows: Tensor, chunks: Sequence[Part]
) -> Iterator[Tensor]:
    """By chunk, with 0 at one class of each row, whose probability is written to `apart`."""
    for part in chunks:
        p = F.softmax(part.of(rows), 1, dtype=torch.float32)
        part.of(apart).copy_(p.gather(1, part.of(classes)))
        yield p.scatter_(1, part.of(classes), 0.0)
        del p


def _forward(
    loss: _Loss, run: Callable[[], Tensor], tensors: Sequence[Tensor]
) -> tuple[Tensor, _Extras]:
    logits, target = tensors[loss.logits.position], tensors[loss.target.position]
    rows = rows_of(logits.detach())
    if logits.dim() == 2 and loss.weight is None and not loss.smoothing:
        value = _value_in_chunks(loss, rows, target)
    else:  # these sum in an order that only the whole batch gives
        with torch.no_grad():
            value = run()
    counted = (target != loss.ignore_index).reshape(-1, 1)
    classes = target.reshape(-1, 1) * counted
    at_target = torch.empty_like(classes, dtype=torch.float32)
    chunks = probabilities_but(classes, at_target, rows, loss.chunks)
    if loss.weight is None:
        class_weight = rows.new_ones(rows.shape[1], dtype=torch.float32)
    else:
        class_weight = tensors[loss.weight.position].float()
    row_weight = class_weight[classes] * counted
    scale = torch.where(counted, 1 / row_weight.sum() if loss.reduction == "mean" else 1.0, 0.0)
    return value, _Extras(
        Pieces(chunks, rows.numel(), loss.exact_dtype, styles.uneven_probabilities),
        classes,
        at_target,
        row_weight * scale * (1 - loss.smoothing),
        scale * loss.smoothing if loss.smoothing else None,
        class_weight / rows.shape[1] if loss.smoothing else None,
        history_of(logits),
    )


def chunks_of(rule: Rule, logits: Operand, dim: int = 1) -> list[Part]:
    rows = logits.numel // logits.shape[dim]
    if rule.setting.is_traced:
        return [Part(0, 0, rows)]
    blocks = split(0, ceil_div(rows, _ROW_ALIGNMENT), 4 * logits.numel, rule.setting.slice_bytes)
    return [Part(0, a * _ROW_ALIGNMENT, min(b * _ROW_ALIGNMENT, rows)) for _, a, b in blocks]


def exact_dtype_of(rule: Rule, logits: Operand) -> torch.dtype:
    """For probabilities, as large as what PyTorch keeps. In float16 the small ones would vanish."""
    is_half = logits.dtype.itemsize == 2 and not (
        rule.setting.has_autocast or rule.setting.is_traced
    )
    return torch.bfloat16 if is_half else torch.float32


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
    loss = _Loss(
        input, target, weight, *options, chunks_of(rule, input), exact_dtype_of(rule, input)
    )
    rule.kind, rule.own = Kind.UNEVEN, ("packed", 0)
    rule.plain_keeps(nbytes=4 * input.numel if rule.setting.has_autocast else input.nbytes)
    rule.replace(partial(_backward, loss), input, forward=partial(_forward, loss))
