"""Runs a backward in slices, so that a rebuilt tensor never exists whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor

from actnn.codec.geometry import Geometry
from actnn.saved.reading import Part, Reading


def cut(x: Tensor, part: Part | None) -> Tensor:
    return part.of(x) if part else x


def assemble(
    whole: Tensor | None, piece: Tensor, like: Geometry | None, part: Part | None
) -> Tensor:
    """Writes `piece` into `whole`, which is first made in the shape and memory order of `like`."""
    if part is None:
        return piece
    if whole is None:
        assert like is not None
        order = sorted(range(len(like.shape)), key=lambda dim: -like.strides[dim])
        whole = piece.new_empty_strided(like.shape, like.ordered(order).strides)
    part.of(whole).copy_(piece)
    return whole


def accumulate(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if total is None or term is None:
        return term
    return total.float().add_(term)


def times(grad: Tensor, read: int, saved: Reading) -> Tensor:
    """`grad * x`, in new memory."""
    geometry = saved.geometry(read)
    if geometry is not None and geometry.shape == grad.shape:
        if saved.is_scratch(read):
            return saved.load(read, dtype=grad.dtype).mul_(grad)
        return map_slices(Tensor.mul, grad, read, saved)
    return grad * saved.load(read)


def map_slices(
    function: Callable[[Tensor, Tensor], Tensor],
    grad: Tensor,
    read: int,
    saved: Reading,
    but: Iterable[int] = (),
) -> Tensor:
    """`function(grad, x)`, where all three have one shape."""
    result, like = None, saved.geometry(read)
    for part in saved.parts(read, but):
        result = assemble(result, function(cut(grad, part), saved.load(read, part)), like, part)
    assert result is not None
    return result
