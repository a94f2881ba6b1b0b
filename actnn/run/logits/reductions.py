"""Operators that read each row of a stand-in, and give a few numbers for it or its softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.dispatch import is_ordinary
from actnn.codec.layout import DTYPES
from actnn.run.logits.following import followed, handler_for
from actnn.run.logits.gradients import Chained, Points, Scaled, Sum
from actnn.run.logits.matrices import Elementwise, Matrix
from actnn.run.logits.moves import INDEX_TYPES, converted, emptied, rows_by_index
from actnn.run.logits.softmax import Normalized, Probabilities, probabilities_of
from actnn.run.logits.stand_ins import StandIn, computing

_MOST_OF_A_ROW = 1 / 16  # more single values than this are quicker by a product


def _is_across_classes(x: object, dim: object) -> TypeGuard[StandIn]:
    dim = dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim
    return isinstance(x, StandIn) and dim in (x.place.axis, x.place.axis - x.dim())


def _has_backward(x: Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


def _probabilities(x: StandIn) -> Probabilities:
    has_backward = _has_backward(x)
    with computing(x.device):
        return probabilities_of(x.matrix, has_backward)


def _arranged(x: StandIn, by_row: Tensor, dtype: torch.dtype, keepdim: bool = True) -> Tensor:
    """In new memory."""
    found = x.place.arranged(by_row)
    found = found if keepdim else found.squeeze(x.place.axis)
    return found.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _result_type(func: Any, x: StandIn, *args: Any, **options: Any) -> torch.dtype:
    """Which autocast may have a say in."""
    dtype: torch.dtype = func(emptied(x).view(0, 2), 1, *args, **options).dtype
    return dtype


@handler_for("logsumexp", torch.special.logsumexp)
def _logsumexp(func: Any, input: Any, dim: Any, keepdim: bool = False) -> Any:
    if not _is_across_classes(input, dim):
        return None
    place, matrix, dtype = input.place, input.matrix, _result_type(func, input)
    probabilities = _probabilities(input)

    def lazily(grad: Tensor, _: Sequence[bool]) -> list[Sum]:
        by_row = place.by_row(grad if keepdim else grad.unsqueeze(place.axis))
        return [Sum(matrix, [Scaled(by_row.float(), probabilities)])]

    result = _arranged(input, probabilities.statistics.logsumexp(), dtype, keepdim)
    return followed(result, [input], lambda x: x.to(dtype).logsumexp(dim, keepdim), lazily)


def normalized(function: Callable[..., Tensor], x: StandIn, dtype: torch.dtype) -> StandIn:
    """`function` is `F.softmax` or `F.log_softmax`."""
    x = x if x.dtype is dtype else converted(x, dtype)
    source, probabilities = x.matrix, _probabilities(x)
    with computing(x.device):
        matrix = Normalized(source, probabilities.statistics, function)

    def times_result(grad: Sum) -> Matrix:
        return Elementwise(torch.mul, None, [grad, matrix], torch.float32)

    def lazily(grad: Sum, _: Sequence[bool]) -> list[Sum]:
        if function is F.softmax:
            grad = Sum(source, [Chained(matrix.key, times_result, grad)])
        return [grad.plus(Scaled(-grad.row_sums(), probabilities))]

    return followed(StandIn.of(matrix, x.place), [x], partial(function, dim=x.place.axis), lazily)


@handler_for("softmax", "log_softmax", torch.special.softmax, torch.special.log_softmax)
def _softmax(func: Any, input: Any, dim: Any = None, *args: Any, **options: Any) -> Any:
    if not _is_across_classes(input, dim) or "out" in options:
        return None
    dtype = _result_type(func, input, *args, **options)
    function = F.log_softmax if "log" in func.__name__ else F.softmax
    return normalized(function, input, dtype) if dtype in DTYPES else None


def _points(
    x: StandIn,
    rows: Tensor,
    columns: Tensor,
    function: Callable[[Tensor], Tensor],
    values: Tensor | None = None,
) -> Tensor:
    """`function(x)`, which has the values at these places of the matrix, if those are not given."""
    matrix, shape = x.matrix, columns.shape
    rows, columns = rows.expand(shape).reshape(-1), columns.reshape(-1).long()
    if values is None:
        with computing(x.device):
            matrix.check(may_wait=matrix.heads[0].reads_freely and not matrix.heads[0].results)
            # PyTorch's own check of the range, which needs no synchronisation.
            torch.empty(matrix.width, dtype=torch.bool, device=x.device).index_select(0, columns)
            values = matrix.at(rows, columns)
        values = values.view(shape).clone()

    def lazily(grad: Tensor, _: Sequence[bool]) -> list[Sum]:
        return [Sum(matrix, [Points(rows, columns, grad.reshape(-1).float())])]

    return followed(values, [x], function, lazily, is_affine=True)


def picked(x: StandIn, index: Tensor, values: Tensor | None = None) -> Tensor:
    """`x.gather` across the classes. `values` is that result, if it is known."""
    place, index = x.place, index.clone()
    rows = place.numbers(x.device).view(place.lead).unsqueeze(place.axis)
    return _points(x, rows, index, partial(torch.gather, dim=place.axis, index=index), values)


@handler_for(Tensor.__getitem__)
def _item(_: Any, x: Any, index: Any) -> Any:
    """With an index for every dimension, as in `x[arange(n), labels]`, it picks single values."""
    items = index if isinstance(index, tuple) and isinstance(x, StandIn) else ()
    are_lists = all(type(each) is Tensor and each.dtype in INDEX_TYPES for each in items)
    if not (are_lists and len(items) == x.dim() > 1 and all(each.dim() for each in items)):
        return rows_by_index(x, index)
    items = tuple(each.to(x.device, copy=True) for each in items)
    others, width = [*torch.broadcast_tensors(*items)], x.matrix.width
    columns = others.pop(x.place.axis)
    if columns.numel() > _MOST_OF_A_ROW * x.numel():
        return None
    rows = x.place.numbers(x.device).view(x.place.lead)[tuple(others)]
    return _points(x, rows, columns.where(columns >= 0, columns + width), lambda x: x[items])


@handler_for("gather")
def _gather(_: Any, input: Any, dim: Any, index: Tensor, **options: Any) -> Any:
    if not _is_across_classes(input, dim) or options or not is_ordinary(index):
        return None
    shape = [*index.shape]
    if len(shape) != input.dim() or index.dtype not in INDEX_TYPES:
        return None
    is_few = shape.pop(dim) <= _MOST_OF_A_ROW * input.matrix.width
    return picked(input, index) if is_few and tuple(shape) == input.place.lead else None


@handler_for("take_along_dim")
def _take_along_dim(func: Any, input: Any, indices: Tensor, dim: Any = None) -> Any:
    if not _is_across_classes(input, dim):
        return None
    return _gather(func, input, dim, indices.where(indices >= 0, indices + input.matrix.width))


def row_sums(x: StandIn) -> Tensor:
    """In float32, with the dimension of the classes kept."""
    place, matrix = x.place, x.matrix
    with computing(x.device):
        sums = matrix.narrowest.reduced("sums", matrix.narrowest.row_sums)

    def lazily(grad: Tensor, _: Sequence[bool]) -> list[Sum]:
        return [Sum(matrix, [Scaled(place.by_row(grad))])]

    function = partial(torch.sum, dim=place.axis, keepdim=True, dtype=torch.float32)
    return followed(_arranged(x, sums, torch.float32), [x], function, lazily, is_affine=True)


@handler_for("sum", "mean")
def _sum(func: Any, input: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    if not isinstance(input, StandIn) or options.keys() - {"dtype"}:
        return None
    dims = [*(dim or range(input.dim()))] if isinstance(dim, (tuple, list, type(None))) else [dim]
    dtype = _result_type(func, input, **options)
    if dtype not in DTYPES or not any(_is_across_classes(input, each) for each in dims):
        return None
    total = row_sums(input).sum(dims, keepdim)
    if func.__name__ == "mean":
        total = total / math.prod(input.shape[each] for each in dims)
    return total.to(dtype)


@handler_for("argmax", "max", "amax")
def _largest(func: Any, input: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    if isinstance(dim, Tensor) or not _is_across_classes(input, dim) or options:
        return None
    if func.__name__ == "amax" and _has_backward(input):  # it shares its gradient among ties
        return None
    with torch.no_grad():
        statistics = _probabilities(input).statistics
    if func.__name__ == "argmax":
        return _arranged(input, statistics.likeliest, torch.int64, keepdim)
    indices = _arranged(input, statistics.likeliest, torch.int64)
    values = picked(input, indices, _arranged(input, statistics.largest, input.dtype))
    if not keepdim:
        values, indices = values.squeeze(input.place.axis), indices.squeeze(input.place.axis)
    return values if func.__name__ == "amax" else torch.return_types.max((values, indices))


def _top(matrix: Matrix, k: int, largest: bool) -> list[Tensor]:
    bands = []
    for band in matrix.bands():
        found = []
        for tile in band:
            values, indices = matrix.tile(tile).topk(min(k, tile.shape[1]), 1, largest)
            found.append((values, indices + tile.columns.start))
        values, indices = (torch.cat(each, 1) for each in zip(*found, strict=True))
        values, chosen = values.topk(k, 1, largest)
        bands.append((values, indices.gather(1, chosen)))
    return [torch.cat(each) for each in zip(*bands, strict=True)]


@handler_for("topk")
def _topk(
    _: Any,
    input: Any,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Any:
    if not _is_across_classes(input, dim):
        return None
    matrix = input.matrix.narrowest
    if not 0 < k <= _MOST_OF_A_ROW * matrix.width:
        return None
    with computing(input.device):
        values, indices = matrix.reduced(("top", k, largest), partial(_top, matrix, k, largest))
    indices = _arranged(input, indices, torch.int64)
    values = picked(input, indices, _arranged(input, values, input.dtype))
    return torch.return_types.topk((values, indices))
