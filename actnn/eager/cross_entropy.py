"""Cross-entropy over many classes. It keeps packed probabilities, and the target's exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.autograd import direct_apply, lazy_zeros_behind
from actnn._torch.dispatch import is_ordinary, is_plain_gradient
from actnn.codec.autocast import autocast_off, has_autocast
from actnn.codec.format import Scheme, format_for
from actnn.codec.format_terms import EXACT, VALUE
from actnn.codec.layout import DTYPES
from actnn.codec.programs import terms
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.terms import Term
from actnn.eager.keeper import Keeper
from actnn.plan.entry import Size
from actnn.plan.hardware import hardware_for
from actnn.rules.table import Kind
from actnn.runtime.usage import Row

# A small head saves nothing worth the noise, which would enter every gradient of the model.
_LEAST_CLASSES, _LEAST_LOGITS = 16, 2**14
_MOST_CLASSES = 2**24  # a kernel counts them in float32
_ROW_ALIGNMENT = 16  # a kernel's order of summation can depend on where its input starts


def _is_target(classes: Term, width: int) -> Term:
    return terms.equal(terms.position(width), classes)


def _other_probabilities(
    logits: Term, largest: Term, its_log: Term, classes: Term, width: int
) -> Term:
    return terms.choose(_is_target(classes, width), 0, terms.exp(logits - largest + its_log))


def _gradient(
    others: Term, classes: Term, width: int, smoothing: float, at_target: Term, factor: Term
) -> Term:
    return terms.choose(_is_target(classes, width), at_target, others - smoothing / width) * factor


class CrossEntropy(torch.autograd.Function):
    """Its loss has PyTorch's own bits, without the log-probabilities of the whole batch."""

    OPERATOR, SAVED = "cross_entropy", ()

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        target: Tensor,
        keeper: Keeper,
        options: dict[str, Any],
        history: Any,
    ) -> Tensor:
        step, (count, width), smoothing = keeper.step, rows.shape, options["label_smoothing"]
        counted = (target != options["ignore_index"]).view(-1, 1)
        classes, (largest, likeliest) = target.view(-1, 1) * counted, rows.max(1, keepdim=True)
        at_once = hardware_for(rows.device, step.settings.plan_for).slice_bytes // (4 * width)
        at_once = max(1, at_once // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        losses, found, both = [], [], torch.cat([likeliest, classes], 1)
        for part, labels, picked in zip(
            *(x.split(at_once) for x in (rows, target, both)), strict=True
        ):
            logarithms = F.log_softmax(part, 1, dtype=torch.float32)
            found.append(logarithms.gather(1, picked))
            each = {"ignore_index": options["ignore_index"], "reduction": "none"}
            if rows.dtype is torch.float32 and not smoothing:
                losses.append(F.nll_loss(logarithms, labels, **each))
            elif not smoothing:
                losses.append(F.cross_entropy(part, labels, **each))
            del logarithms
        if smoothing:  # it sums in an order that only the whole batch gives
            loss = F.cross_entropy(rows, target, **options)
        else:
            first_or_ignored = counted.view(-1).long() - 1
            loss = F.nll_loss(
                -torch.cat(losses)[:, None],
                first_or_ignored,
                ignore_index=-1,
                reduction=options["reduction"],
            )
        its_log, at_target = (x.contiguous() for x in torch.cat(found).split(1, 1))
        inputs, (module, _), classes = Inputs(), keeper.locate(), classes.float()
        vectors = [inputs.vector(x, width) for x in (largest, its_log, classes)]
        formula = _other_probabilities, inputs.dense(rows), *vectors, width
        bits = step.width_for(key := keeper.key_for(module, "cross_entropy"), rows.device)
        # As large as what PyTorch keeps, if it stays exact. In float16 the small ones would vanish.
        is_half = rows.element_size() == 2 and not has_autocast(rows.device)
        dtype = torch.bfloat16 if is_half and bits == EXACT else torch.float32
        format = format_for(
            Scheme(rows.numel(), dtype, rounding="stochastic", per_group=True), bits, rows.device
        )
        buffer = format.pack_formula(inputs, formula, step.next_seed())
        entry = step.add_entry(key, Size(rows.numel(), 4 - 2 * is_half, Kind.UNEVEN), bits, None)
        weights = (
            counted / counted.sum().clamp_min(1)
            if options["reduction"] == "mean"
            else counted.float()
        )
        ctx.save_for_backward(buffer, classes, at_target.exp(), weights)
        ctx.kept, ctx.history = (step, format, entry, width, smoothing, rows.dtype), history
        nbytes = buffer.nbytes + 12 * count
        row = Row(
            module,
            "cross_entropy",
            (count, width),
            "packed",
            bits,
            entry.size.itemsize * rows.numel(),
            nbytes,
            entry=entry,
        )
        step.usage.add(step.holder, nbytes, [row].__iter__)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        (buffer, classes, at_target, weights), (step, format, entry, width, smoothing, dtype) = (
            ctx.saved_tensors,
            ctx.kept,
        )
        format, buffer = step.disturb(format, buffer, entry)
        factor, inputs = grad.float().reshape(-1, 1) * weights, Inputs()
        is_simple = not torch.is_grad_enabled() and is_plain_gradient(grad)
        out = buffer.new_empty((len(classes), width), dtype=dtype if is_simple else torch.float32)
        given = (
            (at_target - (1 - smoothing + smoothing / width), factor)
            if is_simple
            else (at_target, torch.ones_like(weights))
        )
        vectors = [inputs.vector(x, width) for x in (classes, *given)]
        others = format.formula(inputs, buffer, VALUE, 0, out.numel())
        formula = _gradient, others, vectors[0], width, smoothing * is_simple, *vectors[1:]
        inputs.run((terms.store, formula, out.dtype), 0, out.numel(), out)
        if not is_simple:  # `out` has the probabilities, which must follow the logits
            with autocast_off(out.device):
                change = ctx.history().float()
                p = out * (1 + change - (out * change).sum(1, keepdim=True))
                wanted = torch.full_like(out, smoothing / width).scatter_add_(
                    1, classes.long(), torch.full_like(weights, 1 - smoothing)
                )
                out = (p - wanted) * factor
        return out, None, None, None, None


_apply = direct_apply(CrossEntropy)


def cross_entropy(
    keeper: Keeper,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Return the loss, or None to leave the call to PyTorch."""
    is_usual = (
        weight is None
        and size_average is None
        and reduce is None
        and reduction in ("mean", "sum", "none")
    )
    if not (
        is_usual
        and is_ordinary(input)
        and is_ordinary(target)
        and input.requires_grad
        and input.dtype in DTYPES
    ):
        return None
    is_matrix = input.dim() == 2 and input.is_contiguous() and target.shape == input.shape[:1]
    is_large = (
        is_matrix
        and _LEAST_CLASSES <= input.shape[1] <= _MOST_CLASSES
        and input.numel() >= _LEAST_LOGITS
    )
    if not is_large or target.dtype is not torch.int64 or keeper.step.controller.is_exact:
        return None
    options = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }
    loss: Tensor = _apply(input, target.contiguous(), keeper, options, lazy_zeros_behind(input))
    assert loss.grad_fn is not None
    keeper.step.notice(loss.grad_fn, dict.fromkeys(keeper.step.entries[-1:]))
    return loss
