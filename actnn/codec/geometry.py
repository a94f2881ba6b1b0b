"""Where a tensor's elements lie, so that any two views of the same elements can be matched."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from actnn._torch.dispatch import is_traced
from actnn.codec.layout import are_alike, flat, stretch, unflat

_Result = TypeVar("_Result")


class lazy(Generic[_Result]):
    """`functools.cached_property` without its lock, which costs more than these do."""

    def __init__(self, function: Callable[[Geometry], _Result]) -> None:
        self._function, self._name, self.__doc__ = function, function.__name__, function.__doc__

    def __get__(self, geometry: Geometry, _: type) -> _Result:
        result = geometry.__dict__[self._name] = self._function(geometry)
        return result


class _Numbers(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


class Geometry(_Numbers):
    """The same few come up in every layer and every step, so each keeps what follows from it."""

    @lazy
    def numel(self) -> int:
        return math.prod(self.shape)

    @lazy
    def end(self) -> int:
        """One past the last element that is touched."""
        reach = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return self.offset + reach + 1

    @lazy
    def moving_dims(self) -> tuple[int, ...]:
        """The dimensions that move through memory, outermost first."""
        dims = [d for d, size in enumerate(self.shape) if size > 1 and self.strides[d]]
        return tuple(sorted(dims, key=self.strides.__getitem__, reverse=True))

    @lazy
    def runs(self) -> tuple[tuple[int, int], ...]:
        """Sizes and strides with neighbours merged: the same for all views of the same elements."""
        runs: list[tuple[int, int]] = []
        for dim in self.moving_dims:
            size, stride = self.shape[dim], self.strides[dim]
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return tuple(runs)

    @lazy
    def is_dense(self) -> bool:
        """Whether the elements fill one stretch of memory, each once."""
        return self.runs == ((self.numel, 1),) or self.numel == 1

    @lazy
    def is_contiguous(self) -> bool:
        return self.is_dense and list(self.moving_dims) == sorted(self.moving_dims)

    @lazy
    def compacted(self) -> Geometry:
        """The same view of a copy without gaps. A broadcast stays a broadcast."""
        strides, step = [0] * len(self.shape), 1
        for dim in reversed(self.moving_dims):
            strides[dim] = step
            step *= self.shape[dim]
        for dim in reversed(range(len(strides))):  # kernels look even at strides that mean nothing
            if self.shape[dim] == 1:
                strides[dim] = max(
                    [1, *(strides[d] * self.shape[d] for d in range(dim + 1, len(strides)))]
                )
        return shared_geometry(self.shape, tuple(strides))

    @lazy
    def overlaps(self) -> bool:
        """Whether, broadcasts apart, it has more elements than lie between its ends."""
        return math.prod(self.shape[dim] for dim in self.moving_dims) > self.end - self.offset

    @lazy
    def has_gaps(self) -> bool:
        reach = 1
        for dim in reversed(self.moving_dims):
            if self.strides[dim] > reach:
                return True
            reach += (self.shape[dim] - 1) * self.strides[dim]
        return False

    @lazy
    def without_repeats(self) -> Geometry:
        """Broadcasts collapsed, and overlapping windows laid end to end if they leave no gap."""
        if self.is_dense:
            return self
        if self.overlaps and not self.has_gaps:
            return shared_geometry((self.end - self.offset,), (1,), self.offset)
        shape = tuple(
            size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return shared_geometry(shape, self.strides, self.offset)

    @lazy
    def within_copy(self) -> Geometry:
        """The same view of a copy of `without_repeats`."""
        return self.at(0) if self.without_repeats.is_dense else self.compacted

    def ordered(self, innermost: Sequence[int]) -> Geometry:
        """The same shape in dense memory, with these dimensions last, in this order."""
        order = [*(dim for dim in range(len(self.shape)) if dim not in innermost), *innermost]
        strides, step = [0] * len(order), 1
        for dim in reversed(order):
            strides[dim] = step
            step *= self.shape[dim]
        return shared_geometry(self.shape, tuple(strides))

    def at(self, offset: int) -> Geometry:
        return shared_geometry(self.shape, self.strides, offset)

    def narrowed(self, dim: int, start: int, stop: int) -> Geometry:
        shape = list(self.shape)
        shape[dim] = stop - start
        return shared_geometry(tuple(shape), self.strides, self.offset + start * self.strides[dim])

    def is_like(self, other: Geometry) -> bool:
        """Equal but for the strides of dimensions of size 1, which mean nothing."""
        return (self.shape, self.offset) == (other.shape, other.offset) and are_alike(
            self.shape, self.strides, other.strides
        )

    def can_view(self, x: Tensor) -> bool:
        """Whether `of` is possible. Under a compiler, only the elements of `x` itself exist."""
        if not is_traced(x):
            return True
        own = geometry_of(x)
        return own.offset == self.offset and own.runs == self.runs

    def of(self, x: Tensor) -> Tensor:
        """This view of the storage of `x`."""
        if not is_traced(x):
            return x.as_strided(self.shape, self.strides, self.offset)
        assert self.can_view(x)
        if self.is_like(geometry_of(x)):
            return x
        if 0 in x.stride():
            x = x[tuple(slice(None if stride else 1) for stride in x.stride())]
        return self.compacted.within(flat(x))

    def within(self, values: Tensor) -> Tensor:
        """This view of flat values, without `as_strided`, which depends on a compiler's layout."""
        dims, view = self.moving_dims, stretch(values, self.offset, self.end)
        once = tuple(size if dim in dims else 1 for dim, size in enumerate(self.shape))
        reach, strides = view.shape[0], self.strides
        if self.runs not in ((), ((reach, 1),)):
            for dim in dims:
                reach = reach - (self.shape[dim] - 1) * strides[dim]
                view = view.unfold(-1, reach, strides[dim])
            view, strides = view.reshape(-1).clone(), self.compacted.strides
        view = unflat(view, once, strides)
        return view if once == self.shape else view.expand(self.shape)


@lru_cache(maxsize=2048)
def _remembered(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Geometry:
    return Geometry(tuple(shape), strides, offset)


def shared_geometry(shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Geometry:
    try:
        return _remembered(shape, strides, offset)
    except TypeError:  # symbolic sizes have no hash
        return Geometry(tuple(shape), strides, offset)


def geometry_of(x: Tensor) -> Geometry:
    return shared_geometry(x.shape, x.stride(), x.storage_offset())  # type: ignore[arg-type]
