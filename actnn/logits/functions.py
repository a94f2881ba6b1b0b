"""The rules above autograd, for calls whose gradient PyTorch would allocate whole.

A sum or a `gather` has a small, ordinary result, so its derivative meets no lazy tensor and starts
from `expand` or `zeros`. Here they get a lazy gradient instead, and the losses are made of them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import torch_functions_off
from actnn._torch.subclasses import is_plain, tree_map_only
from actnn.logits.formulas import Formula
from actnn.logits.host import Host
from actnn.logits.layout import Frame
from actnn.logits.log_probs import Pick, wide
from actnn.logits.tensor import FUNCTIONS, LazyLogits, Rule, formula_of, materialize

_MOST_STEPS = 16  # that a rule here adds to a formula, counting on each result to be lazy
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_signature = functools.cache(inspect.signature)


def rule_for(*functions: Any) -> Callable[[Rule], Rule]:
    """Register a rule for torch's functions. A name stands for both its function and its method."""

    def register(rule: Rule) -> Rule:
        def checked(*args: Any, **kwargs: Any) -> Any:
            kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
            try:
                _signature(rule).bind(*args, **kwargs)
            except TypeError:  # a spelling that the rule lacks is left to PyTorch
                return NotImplemented
            return rule(*args, **kwargs)

        for each in functions:
            named = (getattr(owner, str(each), None) for owner in (torch, Tensor))
            for function in filter(callable, named) if isinstance(each, str) else [each]:
                FUNCTIONS[function] = checked
        return rule

    return register


def _frame(x: Any) -> Frame | None:
    """Return the frame of a lazy tensor that has a dimension of classes."""
    place = x.place(_MOST_STEPS) if isinstance(x, LazyLogits) else None
    return None if place is None or place.axis == x.dim() else Frame.of(x.shape, place.axis)


class _Copy(torch.autograd.Function):
    """A lazy copy of any tensor, in `frame` and of type `dtype`, whose gradient is one too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, frame: Frame, dtype: torch.dtype, host: Host) -> Tensor:
        ctx.arguments = frame, x.dtype, host
        ctx.set_materialize_grads(False)
        formula = formula_of(x, frame)
        return x.to(dtype) if formula is None else LazyLogits.of(formula.cast(dtype), frame, host)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        with torch_functions_off():
            # Autograd casts an ordinary gradient by itself. An expanded one comes from a sum.
            if isinstance(grad, LazyLogits) or (grad is not None and not all(grad.stride())):
                grad = _Copy.apply(grad, *ctx.arguments)
        return grad, None, None, None


def _copy(x: Tensor, frame: Frame, like: Any, dtype: torch.dtype | None = None) -> Tensor:
    return cast(Tensor, _Copy.apply(x, frame, dtype or x.dtype, like.memory.host))


@rule_for("float", "to")
def _cast(func: Any, x: Tensor, dtype: Any = torch.float32) -> Any:
    """The usual cast before a loss stays out of the dispatcher, so profilers see only kernels."""
    frame = _frame(x)
    if frame is None or not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        return NotImplemented
    return x if dtype is x.dtype else _copy(x, Frame.of(x.shape, frame.axis, x), x, dtype)


@rule_for("sum", "mean")
def _sum(
    func: Any, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if (frame := _frame(input)) is None or not input.is_floating_point():
        return NotImplemented
    dtype = func(input.new_empty(0), dtype=dtype).dtype  # autocast may have a say
    if not dtype.is_floating_point:
        return NotImplemented
    total = _copy(input, frame, input, wide(dtype)).sum(dim, keepdim)
    return (total / (input.numel() // total.numel()) if func.__name__ == "mean" else total).to(
        dtype
    )


def _picked(
    x: Tensor, frame: Frame, choose: Callable[[Tensor], Tensor], dim: int | None = None
) -> Any:
    """Return `choose(x)`, for a function that only chooses elements, by asking it where from.

    `dim` is the dimension along which it chooses, if it leaves the others alone.
    """
    height, width = frame.matrix
    numbers = functools.partial(torch.arange, dtype=torch.int32, device=x.device)
    along = [width if dim == frame.axis else 1 for dim in range(x.dim())]
    columns = choose(numbers(width).view(along).expand(x.shape))
    if not 0 < 16 * columns.numel() <= x.numel():  # the points would take more than the logits
        return NotImplemented
    rows, one_each = None, frame.with_width(1).shape
    if dim is None or dim % x.dim() != frame.axis or columns.shape != one_each:
        rows = choose(numbers(height).view(one_each).expand(x.shape)).reshape(-1).long()
    out = Pick.apply(_copy(x, frame, x), frame, rows, columns.reshape(-1).long(), False)
    return out.view(columns.shape)


@rule_for("gather")
def _gather(func: Any, input: Any, dim: int, index: Tensor) -> Any:
    if (frame := _frame(input)) is None or not is_plain(index):
        return NotImplemented
    return _picked(input, frame, lambda x: x.gather(dim, index), dim)


@rule_for("take_along_dim")
def _take_along_dim(func: Any, input: Any, indices: Tensor, dim: int) -> Any:
    if (frame := _frame(input)) is None or not is_plain(indices) or dim is None:
        return NotImplemented
    return _picked(input, frame, lambda x: x.take_along_dim(indices, dim), dim)


@rule_for("select", "narrow", "index_select")
def _part(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """A part may get an ordinary gradient, which PyTorch would pad with zeros to the whole."""
    out = func(input, *args, **kwargs)
    place = out.place() if _frame(input) and isinstance(out, LazyLogits) else None
    if place is not None and out.grad_fn is not None and out.numel() < input.numel():
        frame, host = Frame.of(out.shape, place.axis), out.memory.host
        out.grad_fn.register_prehook(functools.partial(_made_lazy, frame, host))
    return out


@never_compiled
def _made_lazy(frame: Frame, host: Host, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    if (grad := grads[0]) is None or not is_plain(grad) or torch.is_grad_enabled():
        return None
    return (_Copy.apply(grad.view(frame.shape), frame, grad.dtype, host).view(grad.shape),)


@rule_for(Tensor.__getitem__)
def _getitem(func: Any, x: Any, index: Any) -> Any:
    """Classes that are chosen by a tensor or a list, in the last dimension, are points."""
    frame, parts = _frame(x), index if isinstance(index, tuple) and index else (index,)
    reaches_classes = any(each is ... for each in parts) or len(parts) == x.dim()
    is_chosen = reaches_classes and isinstance(parts[-1], Tensor | list)
    are_plain = all(is_plain(each) for each in parts if isinstance(each, Tensor))
    if frame is not None and frame.axis == x.dim() - 1 and is_chosen and are_plain:
        return _picked(x, frame, lambda numbers: numbers[index])
    return _part(func, x, index)


@rule_for("max", "min", "topk")
def _extremes(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    is_binary = any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
    has_grad = torch.is_grad_enabled() and input.requires_grad
    if (frame := _frame(input)) is None or is_binary or not has_grad or not (args or kwargs):
        return NotImplemented
    position = func.__name__ == "topk"
    dim = kwargs.get("dim", args[position] if len(args) > position else -1)
    if dim % input.dim() != frame.axis:
        return NotImplemented
    out = func(input.detach(), *args, **kwargs)
    index = out.indices if out.indices.dim() == input.dim() else out.indices.unsqueeze(dim)
    values = NotImplemented if not is_plain(index) else _gather(None, input, dim, index)
    return values if values is NotImplemented else type(out)((values.view_as(out[0]), out[1]))


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    func = torch.mean if reduction == "mean" else torch.sum
    total = _sum(func, losses)
    total = func(losses) if total is NotImplemented else total
    return cast(Tensor, total / len(losses) if reduction == "batchmean" else total)


@rule_for(F.kl_div, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
def _pointwise_loss(func: Any, input: Tensor, target: Tensor, **options: Any) -> Any:
    """The ordinary operand becomes lazy too, or `kl_div` would compute its exponential whole."""
    lazy, reduction = input if _frame(input) else target, options.get("reduction", "mean")
    is_legacy = any(options.get(name) is not None for name in ("size_average", "reduce", "weight"))
    is_known = reduction in ("none", "mean", "sum") or (func, reduction) == (F.kl_div, "batchmean")
    if (frame := _frame(lazy)) is None or input.shape != target.shape or is_legacy or not is_known:
        return NotImplemented
    input, target = _copy(input, frame, lazy), _copy(target, frame, lazy)
    return _reduced(func(input, target, **options | {"reduction": "none"}), reduction)


@rule_for(F.cross_entropy, F.nll_loss)
def _cross_entropy(
    func: Any,
    input: Any,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    frame, axis = _frame(input), min(1, input.dim() - 1)
    is_legacy = size_average is not None or reduce is not None
    if frame is None or frame.axis != axis or is_legacy or not 0 <= label_smoothing <= 1:
        return NotImplemented
    width = frame.matrix[1]
    has_labels = is_plain(target) and target.dtype is torch.int64
    has_labels = has_labels and target.shape == input.shape[:axis] + input.shape[axis + 1 :]
    is_soft = func is F.cross_entropy and target.shape == input.shape and ignore_index < 0
    if not (has_labels or (is_soft and target.is_floating_point())):
        return NotImplemented
    if weight is not None and (weight.shape != (width,) or weight.requires_grad):
        return NotImplemented
    # PyTorch checks the remaining arguments, and tells the type of the result under autocast.
    blank = target.new_empty((0,) if has_labels else (0, width))
    dtype = func(input.new_empty(0, width), blank, weight, reduction=reduction).dtype
    x = _copy(input, frame, input, wide(dtype))
    along = [width if dim == axis else 1 for dim in range(x.dim())]
    by_class = None if weight is None else weight.to(x.dtype).view(along)

    def weighted_sum(terms: Tensor) -> Tensor:
        return cast(Tensor, _sum(torch.sum, terms if by_class is None else terms * by_class, axis))

    if not has_labels:
        shares = _copy(target, frame, input, x.dtype)
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + label_smoothing / width
        return _reduced(-weighted_sum(x.log_softmax(axis) * shares), reduction).to(dtype)
    counted = target != ignore_index
    # `index_select` makes a label that is out of range an error, as in PyTorch.
    labels = torch.arange(width, device=x.device).index_select(0, (target * counted).reshape(-1))
    if label_smoothing:
        x = x.log_softmax(axis)
    normalizes = func is F.cross_entropy and not label_smoothing
    losses = -Pick.apply(x, frame, None, labels, normalizes).view(target.shape)
    shares = counted
    if by_class is not None:
        shares = by_class.view(-1)[labels].view(target.shape) * counted
        losses = losses * shares
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - weighted_sum(x) * (label_smoothing / width)
    # This comes last, so that with every label ignored the gradient is 0 though the mean is NaN.
    losses = losses.where(counted, 0)
    out = losses.sum() / shares.sum() if reduction == "mean" else _reduced(losses, reduction)
    return out.to(dtype)


@rule_for(torch.autograd.grad, cast(Any, Tensor.grad).__get__)
def _gradients(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A gradient that the user asks for is an ordinary tensor."""
    return tree_map_only(LazyLogits, lambda x: materialize(x, "grad"), func(*args, **kwargs))


@rule_for(cast(Any, Tensor.data).__get__)
def _get_data(func: Any, x: LazyLogits) -> Any:
    return func(x)  # a rule keeps it from passing for metadata, so the result counts as detached


@rule_for(cast(Any, Tensor.data).__set__)
def _set_data(func: Any, x: LazyLogits, new: Tensor) -> None:
    if not isinstance(new, LazyLogits):
        frame = Frame.of(new.shape, new.dim() - 1)
        new = LazyLogits.of(cast(Formula, formula_of(new.clone(), frame)), frame, x.memory.host)
    func(x, new)
    x.memory = new.memory
