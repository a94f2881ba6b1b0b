"""Runs a backward in slices, so that a rebuilt tensor never exists whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor

from actnn.store.saved import Kept, Part, Saved
from actnn.store.sources import Window


def cut(x: Tensor, part: Part | None) -> Tensor:
    return part.of(x) if part else x


def assemble(whole: Tensor | None, piece: Tensor, kept: Kept, part: Part | None) -> Tensor:
    """Writes `piece` into `whole`, which is first made in the shape and layout of `kept`."""
    if part is None:
        return piece
    if whole is None:
        assert isinstance(kept.place, Window)
        shape, strides, _ = kept.place.geometry
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        whole = piece.new_empty([shape[dim] for dim in order])
        whole = whole.permute([order.index(dim) for dim in range(len(shape))])
    part.of(whole).copy_(piece)
    return whole


def accumulate(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if total is None or term is None:
        return term
    return total.float().add_(term)


def times(grad: Tensor, kept: Kept, saved: Saved) -> Tensor:
    """`grad * x`, in new memory."""
    if isinstance(kept.place, Window) and kept.place.geometry.shape == grad.shape:
        if saved.is_scratch(kept):
            return saved.load(kept).to(grad.dtype).mul_(grad)
        return map_slices(Tensor.mul, grad, kept, saved)
    return grad * saved.load(kept)


def map_slices(
    function: Callable[[Tensor, Tensor], Tensor],
    grad: Tensor,
    kept: Kept,
    saved: Saved,
    but: Iterable[int] = (),
) -> Tensor:
    """`function(grad, x)`, where all three have one shape."""
    result = None
    for part in saved.parts(kept, but=but):
        result = assemble(result, function(cut(grad, part), saved.load(kept, part)), kept, part)
    assert result is not None
    return result
