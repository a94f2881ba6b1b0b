"""Cross-entropy and nll_loss of a stand-in, made of the reductions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.dispatch import is_ordinary
from actnn.run.logits.following import handler_for
from actnn.run.logits.moves import emptied
from actnn.run.logits.reductions import normalized, picked, row_sums
from actnn.run.logits.stand_ins import HANDLERS, StandIn


def _is_usual(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    if not (isinstance(input, StandIn) and input.place.axis == min(1, input.dim() - 1)):
        return False
    if weight is not None and (weight.shape != (input.matrix.width,) or weight.requires_grad):
        return False
    others = [target] if weight is None else [target, weight]
    is_at_hand = all(is_ordinary(x) and x.device == input.device for x in others)
    return is_at_hand and target.dtype is torch.int64 and target.shape == input.place.lead


@handler_for(F.cross_entropy, F.nll_loss)
def _loss(
    func: Any,
    input: Any,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    if size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        return None
    if not (_is_usual(input, target, weight) and 0 <= label_smoothing <= 1):
        return None
    axis, width = input.place.axis, input.matrix.width
    blanks = emptied(input).view(0, width), target.new_empty(0), weight
    dtype = func(*blanks, reduction="none").dtype
    logarithms = input if func is F.nll_loss else normalized(F.log_softmax, input, torch.float32)
    counted = target != ignore_index
    classes = target * counted
    losses = -picked(logarithms, classes.unsqueeze(axis)).squeeze(axis).float()
    shares = counted
    if weight is not None:
        weight = weight.float()
        shares = weight[classes] * counted
        losses = losses * shares
    if label_smoothing:
        if weight is not None:
            by_class = weight.view(-1, *[1] * (input.dim() - 1 - axis))
            logarithms = HANDLERS[torch.mul](torch.mul, logarithms, by_class)
        if logarithms is None:
            return None
        smoothed = row_sums(logarithms).squeeze(axis)
        losses = losses * (1 - label_smoothing) - smoothed * (label_smoothing / width)
    # Last, so that with every label ignored the gradient is 0, though the mean is NaN.
    losses = losses.where(counted, 0)
    if reduction != "none":
        losses = losses.sum() / shares.sum() if reduction == "mean" else losses.sum()
    return losses.to(dtype)
