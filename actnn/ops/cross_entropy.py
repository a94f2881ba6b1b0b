"""Cross-entropy over many classes. It keeps packed probabilities, and the target's exactly."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec.layout import ceil_div
from actnn.control.entry import Kind
from actnn.ops.call import Call, Gradients
from actnn.ops.registry import rule
from actnn.ops.softmax import with_history
from actnn.store import styles
from actnn.store.saved import Kept, Part, Saved, split, token_for
from actnn.store.saver import is_packable
from actnn.store.sources import Window
from actnn.torch_internals import is_traced

# A small head saves nothing worth the noise, which would enter every gradient of the model.
_LEAST_CLASSES, _LEAST_LOGITS = 16, 2**14
_ROW_ALIGNMENT = 16  # a kernel's order of summation can depend on where its input starts


class _Kept(NamedTuple):
    chunks: list[tuple[Part, Kept]]  # the probabilities, with 0 at the target
    target: Kept
    target_probability: Kept
    row_weight: Kept  # 0 for an ignored row; divided by the total for a mean
    smoothing: tuple[Kept, Kept] | None  # the smoothed target's weights, by row and by class
    shape: torch.Size
    dtype: torch.dtype
    token: Tensor | None


def _rows_of(logits: Tensor) -> Tensor:
    return logits.movedim(1, -1).reshape(-1, logits.shape[1])


def _backward(kept: _Kept, grad: Tensor, saved: Saved) -> Gradients:
    target, at_target = saved.load(kept.target), saved.load(kept.target_probability)
    grad = grad.float().reshape(-1, 1)
    hard = total = grad * saved.load(kept.row_weight)
    soft = share = None
    if kept.smoothing is not None:
        soft, share = grad * saved.load(kept.smoothing[0]), saved.load(kept.smoothing[1])
        total = hard + soft * share.sum()
    token = None if kept.token is None or saved.simple else _rows_of(kept.token)

    def chunk_gradient(part: Part, chunk: Kept) -> Tensor:
        p = saved.load(chunk).scatter_(1, part.of(target), part.of(at_target))
        if saved.simple:
            rows = p.mul_(part.of(total)).scatter_add_(1, part.of(target), -part.of(hard))
        else:
            p = with_history(p, None if token is None else part.of(token), 1)
            rows = (p * part.of(total)).scatter_add(1, part.of(target), -part.of(hard))
        return rows if soft is None or share is None else rows - part.of(soft) * share

    if saved.simple:
        rows = grad.new_empty(target.shape[0], kept.shape[1], dtype=kept.dtype)
        for part, chunk in kept.chunks:
            part.of(rows).copy_(chunk_gradient(part, chunk))
    else:
        rows = torch.cat([chunk_gradient(*pair) for pair in kept.chunks])
    return [rows.view(kept.shape[0], *kept.shape[2:], -1).movedim(-1, 1)]


def _chunks_of(rows: Tensor) -> list[Part]:
    if is_traced(rows):
        return [Part(0, 0, rows.shape[0])]
    blocks = split(0, ceil_div(len(rows), _ROW_ALIGNMENT), 4 * rows.numel(), rows.device)
    return [Part(0, a * _ROW_ALIGNMENT, min(b * _ROW_ALIGNMENT, len(rows))) for _, a, b in blocks]


def _loss_in_chunks(rows: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """PyTorch's own bits, without its log-probabilities of the whole batch."""
    each = partial(F.cross_entropy, ignore_index=ignore_index, reduction="none")
    losses = torch.cat([each(part.of(rows), part.of(target)) for part in _chunks_of(rows)])
    counted = torch.where(target == ignore_index, -1, 0)
    return F.nll_loss(-losses[:, None], counted, ignore_index=-1, reduction=reduction)


@rule(F.cross_entropy)
def cross_entropy(
    call: Call,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    is_large = (
        input.dim() >= 2 and input.shape[1] >= _LEAST_CLASSES and input.numel() >= _LEAST_LOGITS
    )
    is_usual = size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    if not (is_large and is_usual and is_packable(input) and target.dtype == torch.int64):
        return None
    if target.shape != (input.shape[0], *input.shape[2:]) or (
        weight is not None and weight.requires_grad
    ):
        return None
    with torch.no_grad():
        if input.dim() == 2 and weight is None and label_smoothing == 0:
            loss = _loss_in_chunks(input, target, ignore_index, reduction)
        else:  # these sum in an order that only the whole batch gives
            loss = call.run()
        rows, counted = _rows_of(input.detach()), (target != ignore_index).reshape(-1, 1)
        classes = target.reshape(-1, 1) * counted
        call.keep.kind = Kind.UNEVEN
        entry = call.keep.entry(call.keep.row(input, "packed", 0), input.numel(), torch.float32)
        chunks, at_target = [], []
        for part in _chunks_of(rows):
            p = F.softmax(part.of(rows), 1, dtype=torch.float32)
            at_target.append(p.gather(1, part.of(classes)))
            p.scatter_(1, part.of(classes), 0.0)
            source = call.keep.packed(styles.probabilities.prepare(p), entry)
            chunks.append((part, Kept(Window(source, source.layout), None)))
            del p
        class_weight = (
            rows.new_ones(rows.shape[1], dtype=torch.float32) if weight is None else weight.float()
        )
        row_weight = class_weight[classes] * counted
        scale = torch.where(counted, 1 / row_weight.sum() if reduction == "mean" else 1.0, 0.0)
    constant = call.keep.constant
    smoothing = None
    if label_smoothing:
        smoothing = constant(scale * label_smoothing), constant(class_weight / rows.shape[1])
    kept = _Kept(
        chunks,
        constant(classes),
        constant(torch.cat(at_target)),
        constant(row_weight * scale * (1 - label_smoothing)),
        smoothing,
        input.shape,
        input.dtype,
        token_for(input),
    )
    call.plain_keeps(input.numel() * loss.element_size())
    return call.finish(loss, partial(_backward, kept), input)
