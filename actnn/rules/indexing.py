"""Gathering, scattering and sparse products, as graph networks use them.

They are linear in their values, so backward needs only the indices or the adjacency, exactly.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actnn.rules.registry import MOSTLY_VIEWS, rule_for
from actnn.rules.rerun import Blank, replace_by_rerun
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.saved.derived import Recipe
from actnn.saved.reading import Reading
from actnn.tape import Need

MOSTLY_VIEWS.add(Tensor.__getitem__)
_INDICES = "indices or flags"


def _selected(dim: int, x: Tensor, index: Tensor) -> Tensor:
    return x.movedim(dim, 0)[index].movedim(0, dim)  # unlike index_select, it takes -1


def _derive_selection(rule: Rule, x: Operand, dim: int, index: Operand) -> None:
    """Features gathered for every edge are served by packing those of the nodes."""
    size = x.nbytes // x.shape[dim] * index.numel
    if x.is_packable and index.numel >= x.shape[dim] and size >= 8 * index.nbytes:
        recipe = Recipe(partial(_selected, dim), False, tuple(range(x.ndim)), passes=2)
        rule.derive(recipe, x, (index, Need.COPY), nbytes=size, waits=True, packs_operand=True)


@rule_for("index_select")
def index_select(rule: Rule, input: Operand, dim: int, index: Operand) -> None:
    if isinstance(dim, int) and index.ndim == 1 and input.ndim:
        _derive_selection(rule, input, dim % input.ndim, index)


@rule_for(Tensor.__getitem__, takes_sequences=True)
def get_item(rule: Rule, input: Operand, index: Operand | Any) -> None:
    picks_rows = isinstance(index, Operand) and index.ndim == 1 and index.dtype == torch.int64
    if picks_rows and index.device == input.device:
        _derive_selection(rule, input, 0, index)


def _gather_backward(shape: torch.Size, dim: int, grad: Tensor, saved: Reading) -> Gradients:
    add = Tensor.scatter_add_ if saved.is_simple else Tensor.scatter_add
    return [add(grad.new_zeros(shape), dim, saved.load(0), grad)]


@rule_for("gather")
def gather(rule: Rule, input: Operand, dim: int, index: Operand) -> None:
    if input.is_packable:
        rule.exact(index, _INDICES)
        rule.replace(partial(_gather_backward, input.shape, dim), input)


def _scatter_backward(overwrites: bool, dim: int, grad: Tensor, saved: Reading) -> Gradients:
    index, grad_input = saved.load(0), None
    if saved.needs[0]:
        grad_input = grad.index_fill(dim, index, 0) if overwrites else grad
    return grad_input, grad.index_select(dim, index)


@rule_for("index_add", "index_add_", "index_copy", "index_copy_")
def scatter_rows(rule: Rule, input: Operand, dim: int, index: Operand, source: Operand) -> None:
    if source.requires_grad and source.is_packable and index.ndim == 1:
        if rule.in_place:
            rule.plain_keeps(source, index)
        rule.exact(index, _INDICES)
        rule.replace(partial(_scatter_backward, rule.name == "index_copy", dim), input, source)


def _sparse_product(
    function: Callable[..., Tensor], args: Any, kwargs: Any, *tensors: Tensor
) -> Tensor:
    return function(*tensors, *args, **kwargs)


@rule_for(torch.sparse.mm, torch.spmm, takes_sparse=True)
def sparse_product(rule: Rule, adjacency: Operand, x: Operand, *args: Any, **options: Any) -> None:
    is_linear = all(each in ("sum", "mean") for each in (*args, *options.values()))
    if is_linear and x.is_packable and not (adjacency.requires_grad or x.is_sparse):
        function = partial(_sparse_product, rule.function, args, options)
        matrix = adjacency, rule.exact(adjacency, "an adjacency")
        replace_by_rerun(rule, function, matrix, (x, Blank.like(x)))
