"""Softmax. After a product of queries and keys it keeps nothing; else, its probabilities."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.control.entry import Kind
from actnn.ops.call import Call, Gradients
from actnn.ops.registry import rule
from actnn.ops.slices import map_slices
from actnn.store import styles
from actnn.store.saved import Kept, Saved, token_for
from actnn.store.saver import is_packable
from actnn.store.sources import Recipe
from actnn.store.values import Sentinels, Unchanged
from actnn.store.weights import is_held_anyway, is_weight
from actnn.torch_internals import has_saved_tensor_hooks

_TINY = torch.finfo(torch.float32).tiny


def with_history(probabilities: Tensor, token: Tensor | None, dim: int) -> Tensor:
    """The same values, with the derivative that a softmax has in the logits behind `token`."""
    if token is None or not torch.is_grad_enabled():
        return probabilities
    moved = probabilities * token.float().exp()
    total = probabilities.sum(dim, keepdim=True)
    return moved * (total / moved.sum(dim, keepdim=True).clamp_min(_TINY))


def _backward(kept: Kept, token: Tensor | None, dim: int, grad: Tensor, saved: Saved) -> Gradients:
    def one_slice(grad: Tensor, p: Tensor) -> Tensor:
        p = with_history(p.float(), token, dim)
        weighted = grad * p
        # Lossy probabilities do not sum to 1, and a constant in `grad` must still cancel.
        mean = weighted.sum(dim, keepdim=True) / p.sum(dim, keepdim=True).clamp_min(_TINY)
        add = Tensor.addcmul_ if saved.simple else Tensor.addcmul
        return add(weighted, p, mean, value=-1).to(grad.dtype)

    return [map_slices(one_slice, grad, saved.resolve(kept), saved, but=[dim])]


def _without_nan(dense: Tensor) -> styles.Prepared:
    """A row that is masked out entirely is NaN, which must not spread to its neighbours."""
    return styles.probabilities.prepare(dense.nan_to_num(0.0))


@rule("softmax")
def softmax(call: Call, input: Tensor, dim: int, *args: Any, **options: Any) -> Tensor | None:
    if not isinstance(dim, int) or not is_packable(input) or "out" in options:
        return None
    if is_held_anyway(input) or is_weight(input):
        return None
    if any(each == torch.float64 for each in (*args, *options.values())):
        return None
    if has_saved_tensor_hooks():  # they would hold a copy that `release` cannot reach
        return None
    out = call.run_to_replace()
    probabilities, value = out.detach(), call.recipes.result(out)
    function = partial(F.softmax, dim=dim, dtype=torch.float32)
    call.recipes.derive(value, Recipe(function, False, whole_dims=(dim,), cost=2), input)
    if value.source is not None:  # its error is relative, so even a logarithm may follow
        value.source.speculative = False
        call.keep.kind = Kind.EXPONENTIAL
        kept = call.keep.lossy(probabilities)
        return call.finish(out, partial(_backward, kept, token_for(input), dim), input)
    is_masked = call.values.sentinels(input) != Sentinels.NO
    style = styles.Style(_without_nan) if is_masked else styles.probabilities
    kept, deferred = call.keep.deferred(probabilities, style, None)
    out = call.finish(out, partial(_backward, kept, token_for(input), dim), input)
    value.deferred, deferred.original, deferred.is_output = (deferred,), Unchanged(out), True
    return out
