"""A head's backward: each tile of the gradient is made, used for both products, and dropped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actnn.noise.trials import Trials
from actnn.rules.rule import Gradients
from actnn.run.logits.following import made_dense
from actnn.run.logits.gradients import Sum
from actnn.run.logits.head import Head
from actnn.run.logits.matrices import Tile, stretches
from actnn.run.logits.places import Place
from actnn.run.logits.stand_ins import lazy_sum
from actnn.saved.entry import Entry
from actnn.saved.reading import History
from actnn.saved.sources import Context


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """A sum of many is kept in float32: in bfloat16 the later terms would vanish."""
    if total is None:
        return a.mm(b)
    return total.addmm_(a, b) if a.dtype is torch.float32 else total.float().add_(a.mm(b))


def _in_tiles(
    head: Head, grad: Sum, needs: Sequence[bool], disturbed: Entry | None = None
) -> Gradients:
    x, weight, context = head.inputs, head.weight, Context()
    grad, bands = grad.masked(), stretches(head.height, head.tile_shape[0])
    by_band: list[Any] = [None] * len(bands)
    grad_weight = torch.empty_like(weight) if needs[1] else None
    grad_bias = x.new_zeros(head.width, dtype=torch.float32) if any(needs[2:]) else None
    for columns in stretches(head.width, head.tile_shape[1]):
        matrix, of_columns = weight[columns].to(x.dtype) if needs[0] else None, None
        for nth, rows in enumerate(bands):
            context.disturbed, context.stand_ins = disturbed, {}
            tile = grad.tile(Tile(rows, columns, context))
            if grad_bias is not None:
                grad_bias[columns].add_(tile.sum(0))
            tile = tile.to(x.dtype)
            if matrix is not None:
                by_band[nth] = _add_product(by_band[nth], tile, matrix)
            if grad_weight is not None:
                of_columns = _add_product(of_columns, tile.t(), x[rows])
            del tile
        if grad_weight is not None and of_columns is not None:
            grad_weight[columns] = of_columns
    grad_x = None
    if needs[0]:
        grad_x = (by_band[0] if len(bands) == 1 else torch.cat(by_band)).view(head.x.shape)
    return (grad_x, grad_weight, grad_bias)[: len(needs)]


def _at_once(
    head: Head, history: History | None, weight: Tensor, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    x = head.x if history is None or not torch.is_grad_enabled() else head.x + history()
    rows = grad.reshape(head.height, head.width)
    return (
        grad.matmul(weight.to(grad.dtype)) if needs[0] else None,
        rows.t().mm(x.reshape(head.height, -1).to(grad.dtype)) if needs[1] else None,
        grad if any(needs[2:]) else None,  # autograd sums a broadcast
    )[: len(needs)]


def backward_bytes(head: Head, inputs: Sequence[Tensor]) -> int:
    """The gradients, the sum in float32 for the input's, and a tile in all its forms."""
    height, width = head.tile_shape
    tile = min(height, head.height) * min(width, head.width) * (4 + 2 * head.x.element_size())
    weights = (
        width
        * head.x.shape[-1]
        * 4
        * (inputs[1].requires_grad + (inputs[1].dtype is not head.x.dtype))
    )
    return sum(x.nbytes for x in inputs if x.requires_grad) + 4 * head.x.numel() + tile + weights


def head_backward(
    head: Head, place: Place, history: History | None, weight: Tensor, node: Any, grad: Tensor
) -> Gradients:
    """`weight` is the one with a history, of which the head may have a copy."""
    step, needs, total = head.step, node.needs_input_grad[1:], lazy_sum(grad, place)
    with torch.no_grad():
        for each in total.heads if total else [head]:
            each.check(compares=head.reads_freely)
    head.kept_whole = None
    step.usage.backward_has_run = True
    step.enter_backward()
    if total is None or torch.is_grad_enabled():
        return _at_once(head, history, weight, made_dense(grad), needs)
    entries = [entry for entry in total.entries if entry.is_measurable]
    if (probe := step.probe(head.x, None)) is not None:
        probe.watch(node)
    if probe is not None and probe.measures_noise and entries:

        def backward(_: Tensor, disturbed: Entry | None = None, **__: Any) -> Gradients:
            return _in_tiles(head, total, needs, disturbed)

        try:
            return Trials(probe, node, backward, room=0).run(grad, entries)  # type: ignore[arg-type]
        except torch.OutOfMemoryError:
            probe.give_up()
    return _in_tiles(head, total, needs)
