"""Operators that only move a stand-in's values: views, copies, casts, selections and padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.dispatch import is_ordinary, without_dispatch_modes
from actnn.codec.geometry import geometry_of
from actnn.codec.layout import DTYPES
from actnn.run.logits.following import followed, handler_for, identical
from actnn.run.logits.gradients import Chained, Sum
from actnn.run.logits.matrices import Matrix, Window, cast
from actnn.run.logits.places import Place
from actnn.run.logits.stand_ins import StandIn, root_of
from actnn.run.nodes import replaced, tensors_in

INDEX_TYPES = torch.int32, torch.int64


def _moved(
    result: StandIn, x: StandIn, function: Callable[[Tensor], Tensor], first: int = 0
) -> StandIn:
    """`first` is the column of `x` at which the result begins."""
    source = x.matrix
    height, width = source.height, source.width

    def lazily(grad: Sum, _: Sequence[bool]) -> list[Sum]:
        if (grad.height, grad.width, first) == (height, width, 0):
            return [grad]
        back = partial(Window, height=height, first=-first, width=width, fill=0)
        return [Sum(source, [Chained((grad.height, first, grad.width), back, grad)])]

    return followed(result, [x], function, lazily, is_affine=True)


def _view_of(x: StandIn, meta: Tensor, function: Callable[[Tensor], Tensor]) -> StandIn | None:
    """None unless it takes whole rows, or the same stretch of each."""
    memory, shape, strides = x.memory, [*meta.shape], [*meta.stride()]
    matrix, width = memory.matrix, memory.matrix.width
    across = [d for d, size in enumerate(shape) if size > 1 and strides[d] % width]
    if len(across) != 1 or strides[across[0]] != 1 or meta.dtype is not x.dtype:
        return None
    (first_row, first), axis = divmod(int(meta.storage_offset()), width), across[0]
    classes, _ = shape.pop(axis), strides.pop(axis)
    if first + classes > width:
        return None
    place, steps = Place(matrix.height, memory.rows, (*shape,), axis), [s // width for s in strides]
    if place.count != memory.height or not meta.as_strided(shape, steps, 0).is_contiguous():
        rows = place.numbers(x.device)
        rows = rows.as_strided(shape, steps, rows.storage_offset() + first_row)
        place = place._replace(rows=rows.contiguous().view(-1))
    if classes < width:
        matrix = Window(matrix, matrix.height, first, classes, 0)
    view = StandIn.within(memory, matrix, place, geometry_of(meta))
    if torch.is_grad_enabled():
        view.root = root_of(x)
    return _moved(view, x, function, first - int(x.storage_offset()) % width)


@handler_for("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "narrow", "select")
@handler_for("transpose", "swapaxes", "swapdims", "permute", "movedim", "t", "squeeze", "unsqueeze")
@handler_for("unbind", "split", "chunk", "tensor_split", "split_with_sizes")
@handler_for(Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
def _view(func: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
    """PyTorch works out the shape and the strides, and raises what it would raise."""
    if not isinstance(x, StandIn):
        return None
    if func.__name__.endswith("_as") and args:
        func, args = getattr(Tensor, func.__name__.removesuffix("_as")), (args[0].shape,)
    if tensors_in([args, kwargs]):
        return None
    with without_dispatch_modes():
        memory = torch.empty(x.memory.height, x.memory.matrix.width, dtype=x.dtype, device="meta")
        before = geometry_of(x).of(memory)
        after = func(before, *args, **kwargs)
    if after is before:
        return x
    if isinstance(after, Tensor):
        if after.untyped_storage() is memory.untyped_storage():
            return _view_of(x, after, lambda dense: func(dense, *args, **kwargs))
        copy = _contiguous(None, x)
        return None if copy is None else _view(func, copy, *args, **kwargs)

    def piece(nth: int, dense: Tensor) -> Tensor:
        """An alias, so that its node has this one result."""
        alias: Tensor = func(dense, *args, **kwargs)[nth][...]
        return alias

    views = [_view_of(x, each, partial(piece, nth)) for nth, each in enumerate(after)]
    return None if any(each is None for each in views) else tuple(views)


def _selected(x: StandIn, select: Callable[[Tensor], Tensor], may_repeat: bool) -> StandIn | None:
    place = x.place
    rows = select(place.numbers(x.device).view(*place.lead, 1))
    if may_repeat and rows.unique().numel() < rows.numel():
        return None
    place = Place(place.height, rows.contiguous().view(-1), rows.shape[:-1], rows.dim() - 1)
    return _moved(StandIn.of(x.matrix, place), x, select)


def _has_classes_last(x: object) -> bool:
    return isinstance(x, StandIn) and x.place.axis == x.dim() - 1


def _plain_index(x: Any) -> Any:
    """PyTorch takes a whole number in a tensor for that number, and gives a view."""
    return int(x) if isinstance(x, Tensor) and x.dim() == 0 and x.dtype in INDEX_TYPES else x


def rows_by_index(x: Any, index: Any) -> Any:
    items = (*map(_plain_index, index if isinstance(index, tuple) else (index,)),)
    if all(each is None or type(each) in (int, slice, type(...)) for each in items):
        return _view(Tensor.__getitem__, x, items)
    tensors = [each for each in items if isinstance(each, Tensor)]
    others = [each for each in items if not isinstance(each, Tensor)]
    if not (_has_classes_last(x) and all(map(is_ordinary, tensors))):
        return None
    if not all(type(each) in (int, slice, type(...)) for each in others):
        return None
    masks = [each for each in tensors if each.dtype in (torch.bool, torch.uint8)]
    dims = len(items) - others.count(...) + sum(each.dim() - 1 for each in masks)
    last = items[-1]
    has_dims_left = dims < x.dim() and (last is ... or ... not in others)
    if not (has_dims_left or (isinstance(last, slice) and last == slice(None))):
        return None
    items = replaced(Tensor, Tensor.clone, items)
    return _selected(x, lambda dense: dense[items], may_repeat=len(masks) < len(tensors))


@handler_for("index_select")
def _index_select(_: Any, input: Any, dim: int, index: Tensor) -> Any:
    if not _has_classes_last(input) or dim in (-1, input.dim() - 1):
        return None
    return _selected(input, partial(torch.index_select, dim=dim, index=index.clone()), True)


@handler_for(F.pad)
def _pad(
    _: Any, input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Any:
    """New rows come after the matrix's own."""
    if not _has_classes_last(input) or mode != "constant" or len(pad) < 2 or min(pad) < 0:
        return None
    source: Matrix = input.matrix
    place, (left, right, *by_row) = input.place, pad
    if any(by_row):
        rows = F.pad(place.numbers(input.device).view(place.lead), by_row, value=-1)
        is_new, height = rows.view(-1) < 0, place.height + rows.numel() - place.count
        numbers = torch.where(is_new, is_new.cumsum(0) + (place.height - 1), rows.view(-1))
        place = Place(height, numbers, rows.shape, place.axis)
    matrix = Window(source, place.height, -left, source.width + left + right, value or 0)
    return _moved(StandIn.of(matrix, place), input, partial(F.pad, pad=pad, value=value), -left)


def converted(x: StandIn, dtype: torch.dtype) -> StandIn:
    """Always a copy."""
    return identical(StandIn.of(cast(x.matrix, dtype), x.place), x)


@handler_for("contiguous")
def _contiguous(_: Any, x: StandIn, memory_format: Any = torch.contiguous_format) -> Any:
    if x.is_contiguous(memory_format=memory_format):
        return x
    is_usual = _has_classes_last(x) and memory_format == torch.contiguous_format
    return converted(x, x.dtype) if is_usual else None


@handler_for("clone")
def _clone(_: Any, input: StandIn, memory_format: Any = torch.preserve_format) -> Any:
    is_usual = _has_classes_last(input) and memory_format == torch.contiguous_format
    is_kept = memory_format == torch.preserve_format
    return converted(input, input.dtype) if is_usual or is_kept else None


@handler_for("detach", Tensor.data.__get__)  # type: ignore[attr-defined]
def _detach(_: Any, input: StandIn) -> StandIn:
    return StandIn.within(input.memory, input.matrix, input.place, geometry_of(input))


def emptied(things: Any) -> Any:
    """With no elements in any stand-in, for a call that reads only their type and device."""
    return replaced(StandIn, lambda x: torch.empty(0, dtype=x.dtype, device=x.device), things)


@handler_for("to", "type", "type_as", "float", "half", "bfloat16", "cpu", "cuda")
def _to(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    before, args, kwargs = emptied((x, args, kwargs))
    if kwargs.get("memory_format", torch.preserve_format) != torch.preserve_format:
        return None
    after = func(before, *args, **kwargs)
    if not isinstance(x, StandIn) or not isinstance(after, Tensor):
        return after
    if after is before:
        return x
    is_followed = after.device == x.device and after.dtype in DTYPES
    return converted(x, after.dtype) if is_followed else None


@handler_for("broadcast_tensors")
def _broadcast(_: Any, *tensors: Tensor) -> Any:
    shapes = [x.shape for x in tensors if isinstance(x, StandIn)]
    if len({*shapes}) > 1 or any(x.dim() > len(shapes[0]) for x in tensors):
        return None
    pairs = (zip(x.shape[::-1], shapes[0][::-1], strict=False) for x in tensors)
    if any(size not in (1, full) for each in pairs for size, full in each):
        return None
    return tuple(x if isinstance(x, StandIn) else x.expand(shapes[0]) for x in tensors)


@handler_for("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor")
def _new(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_only_type = not any(isinstance(each, StandIn) for each in tensors_in([args, kwargs]))
    return func(emptied(x), *args, **kwargs) if is_only_type else None
