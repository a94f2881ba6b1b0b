"""Where a tensor's elements lie, so that any two views of the same elements can be matched."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

from torch import Tensor

from actnn.codec.layout import are_alike, flat, stretch, unflat
from actnn.torch_internals import is_traced


class _Numbers(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


class Geometry(_Numbers):
    """The same few come up in every layer and every step, so each keeps what follows from it."""

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def end(self) -> int:
        """One past the last element that is touched."""
        reach = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return self.offset + reach + 1

    @cached_property
    def moving_dims(self) -> tuple[int, ...]:
        """The dimensions that move through memory, outermost first."""
        dims = [d for d, size in enumerate(self.shape) if size > 1 and self.strides[d]]
        return tuple(sorted(dims, key=self.strides.__getitem__, reverse=True))

    @cached_property
    def runs(self) -> tuple[tuple[int, int], ...]:
        """Sizes and strides with neighbours merged: the same for all views of the same elements."""
        runs: list[tuple[int, int]] = []
        for dim in self.moving_dims:
            size, stride = self.shape[dim], self.strides[dim]
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return tuple(runs)

    @cached_property
    def is_dense(self) -> bool:
        return self.runs in ((), ((self.numel, 1),))

    @cached_property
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
        return Geometry(self.shape, tuple(strides))

    @cached_property
    def overlaps(self) -> bool:
        """Whether, broadcasts apart, it has more elements than lie between its ends."""
        return math.prod(self.shape[dim] for dim in self.moving_dims) > self.end - self.offset

    @cached_property
    def has_gaps(self) -> bool:
        reach = 1
        for dim in reversed(self.moving_dims):
            if self.strides[dim] > reach:
                return True
            reach += (self.shape[dim] - 1) * self.strides[dim]
        return False

    @cached_property
    def without_repeats(self) -> Geometry:
        """Broadcasts collapsed, and overlapping windows laid end to end if they leave no gap."""
        if self.overlaps and not self.has_gaps:
            return Geometry((self.end - self.offset,), (1,), self.offset)
        shape = tuple(
            size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return Geometry(shape, self.strides, self.offset)

    @cached_property
    def within_copy(self) -> Geometry:
        """The same view of a copy of `without_repeats`."""
        return (
            Geometry(self.shape, self.strides) if self.without_repeats.is_dense else self.compacted
        )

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
