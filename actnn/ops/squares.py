"""Squares and the means over them, which are how a norm is written by hand."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from actnn.ops.call import Call, Gradients
from actnn.ops.registry import rule
from actnn.ops.slices import times
from actnn.store import styles
from actnn.store.saved import Kept, Saved, token_for
from actnn.store.sources import Recipe
from actnn.store.values import Unchanged
from actnn.torch_internals import has_saved_tensor_hooks

_SQUARE = Recipe(Tensor.square_)
_SHORTEST_ROW = 8  # below this a scale for each row costs more than packing saves


def _backward(x: Kept, grad: Tensor, saved: Saved) -> Gradients:
    product = times(grad, saved.resolve(x), saved)
    return [product.mul_(2) if saved.simple else product * 2]


@rule("square")
def square(call: Call, input: Tensor) -> Tensor | None:
    if call.in_place or has_saved_tensor_hooks() or not call.may_be_lossy(input):
        return None
    out = call.run_to_replace()
    kept, deferred = call.keep.deferred(input, styles.by_rank, token_for(input))
    deferred.original = Unchanged(input)
    out = call.finish(out, partial(_backward, kept), input)
    value = call.recipes.result(out)
    value.deferred = (deferred,)
    call.recipes.derive_later(value, _SQUARE, input, pack_operand=True)
    return out


@rule("mean", "sum")
def reduce(
    call: Call, input: Tensor, dim: int | Sequence[int] | None = None, *args: Any, **options: Any
) -> Tensor:
    """A root of the result divides each row by its size, which a scale for each row can bear."""
    out: Tensor = call.run()
    view = call.values.find(input)
    origin = view.value.origin if view else None
    if view and origin and origin.recipe is _SQUARE and view.geometry.is_like(view.value.layout):
        deferred, dims = view.value.deferred[0], [dim] if isinstance(dim, int) else dim
        if (x := deferred.exact()) is not None and x.shape == input.shape:
            if out.numel() == 1:
                call.keep.release(deferred)
            elif dims and input.numel() >= _SHORTEST_ROW * out.numel():
                call.keep.release(deferred, styles.normalized_rows(x, dims))
    return out
