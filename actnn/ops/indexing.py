"""Gathering, scattering and sparse products, as graph networks use them.

They are linear in their values, so backward needs only the indices or the adjacency, exactly.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actnn.codec.layout import bytes_of
from actnn.ops.call import Call, Gradients
from actnn.ops.registry import MOSTLY_VIEWS, rule
from actnn.ops.rerun import Blank, finish_by_rerun
from actnn.store.saved import Kept, Saved
from actnn.store.saver import is_packable
from actnn.store.sources import Recipe

MOSTLY_VIEWS.add(Tensor.__getitem__)


def _selected(dim: int, x: Tensor, index: Tensor) -> Tensor:
    return x.movedim(dim, 0)[index].movedim(0, dim)  # unlike index_select, it takes -1


def _note_selection(call: Call, out: Tensor, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Features gathered for every edge are served by packing those of the nodes."""
    if is_packable(x) and out.numel() >= x.numel() and bytes_of(out) >= 8 * bytes_of(index):
        recipe = Recipe(partial(_selected, dim), False, whole_dims=tuple(range(out.dim())), cost=2)
        call.recipes.derive_later(call.recipes.result(out, x), recipe, x, index, pack_operand=True)
    return out


@rule("index_select")
def index_select(call: Call, input: Tensor, dim: int, index: Tensor) -> Tensor | None:
    if not isinstance(dim, int) or index.dim() != 1:
        return None
    return _note_selection(call, call.run(), input, dim % max(1, input.dim()), index)


@rule(Tensor.__getitem__)
def get_item(call: Call, input: Tensor, index: Any) -> Tensor | None:
    picks_rows = isinstance(index, Tensor) and index.dim() == 1 and index.dtype == torch.int64
    if picks_rows and index.device == input.device:
        return _note_selection(call, call.run(), input, 0, index)
    return None


def _gather_backward(
    shape: torch.Size, dim: int, index: Kept, grad: Tensor, saved: Saved
) -> Gradients:
    add = Tensor.scatter_add_ if saved.simple else Tensor.scatter_add
    return [add(grad.new_zeros(shape), dim, saved.load(index), grad)]


@rule("gather")
def gather(call: Call, input: Tensor, dim: int, index: Tensor) -> Tensor | None:
    if not is_packable(input):
        return None
    out = call.run_to_replace()
    backward = partial(
        _gather_backward, input.shape, dim, call.keep.exact(index, "indices or flags")
    )
    return call.finish(out, backward, input)


def _scatter_backward(
    overwrites: bool, dim: int, kept: Kept, grad: Tensor, saved: Saved
) -> Gradients:
    index, grad_input = saved.load(kept), None
    if saved.needs[0]:
        grad_input = grad.index_fill(dim, index, 0) if overwrites else grad
    return grad_input, grad.index_select(dim, index)


@rule("index_add", "index_add_", "index_copy", "index_copy_")
def scatter_rows(
    call: Call, input: Tensor, dim: int, index: Tensor, source: Tensor
) -> Tensor | None:
    if not (source.requires_grad and is_packable(source) and index.dim() == 1):
        return None
    if call.in_place and input.requires_grad and not call.may_overwrite(input):
        return None
    out = call.run_in_place(input, plain_keeps_it=False) if call.in_place else call.run_to_replace()
    call.plain_keeps(source)
    kept = call.keep.exact(index, "indices or flags")
    return call.finish(
        out, partial(_scatter_backward, call.name == "index_copy", dim, kept), input, source
    )


def _sparse_product(
    function: Callable[..., Tensor], args: Any, kwargs: Any, *tensors: Tensor
) -> Tensor:
    return function(*tensors, *args, **kwargs)


@rule(torch.sparse.mm, torch.spmm, takes_sparse=True)
def sparse_product(
    call: Call, adjacency: Tensor, x: Tensor, *args: Any, **options: Any
) -> Tensor | None:
    is_linear = all(each in ("sum", "mean") for each in (*args, *options.values()))
    if adjacency.requires_grad or x.layout != torch.strided or not (is_linear and is_packable(x)):
        return None
    call.run_to_replace()
    function = partial(_sparse_product, call.function, args, options)
    return finish_by_rerun(
        call, function, (adjacency, call.keep.exact(adjacency, "an adjacency")), (x, Blank.like(x))
    )
