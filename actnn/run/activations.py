"""Finds the value behind a tensor during the forward pass, by its live storage and version."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from actnn._torch.autograd import version_of
from actnn.codec.geometry import Geometry
from actnn.run.deferred import Deferred, Unchanged
from actnn.run.usage import Row
from actnn.saved.buffers import Saved
from actnn.saved.reading import Holdings
from actnn.saved.sources import Codes, Constant, Recipe, Source, Window
from actnn.tape import Stored

_MOST_IN_A_STORAGE = 32  # a loop over a thousand time steps must not search them all


class Origin(NamedTuple):
    """What a result is made of, until it is derived from that."""

    recipe: Recipe
    operands: Sequence[tuple[Activation | Constant, Geometry]]
    mask: Saved | None = None
    first: Unchanged | None = None  # the first operand, if it is better packed than the result
    dim: int = 0  # of a concatenation


class Activation:
    """A value of the running step: some elements of a storage, as they were at one version."""

    number = -1  # counts through all tapes of the scope
    stored: Stored | None = None
    source: Source | None = None
    origin: Origin | None = None
    zeros: Saved | None = None  # a mask that is clear where it is exactly 0
    is_no_weight = False  # known, so that its history need not be searched again
    packed: tuple[Codes, Row] | None = None
    maker: tuple[Callable[[], Holdings | None], Row] | None = None  # a node that could read this
    projections: dict[Geometry, Window] | None = None

    def __init__(self, placement: Geometry, dtype: torch.dtype) -> None:
        self.placement, self.layout, self.dtype = placement, placement.compacted, dtype

    def is_isolated(self, slices: Hashable) -> bool:
        """Whether it is stored with these slices apart, or else all that is stored of its parts."""
        if self.source is not None:
            return self.source.isolates == slices
        parts = self.origin.operands if self.origin else ()
        return all(each.source is None or each.source.isolates == slices for each, _ in parts)


View = tuple[Activation, Geometry]  # within the activation's layout


class Memory:
    """What is known of one storage."""

    kept: Callable[[], Tensor | None] | None = None  # a node of PyTorch's holds this tensor of it
    is_counted_as_plain = False
    is_counted = False
    is_aliased = False  # it may change with no new version
    deferred: tuple[Deferred, ...] = ()  # of the operators that it has come through
    keeps_alive: tuple[Tensor, ...] = ()
    lent: tuple[Activation, ...] = ()  # packed before the memory was lent; may yet give way to it
    copies: dict[Hashable, Constant] | None = None

    def __init__(self, version: int) -> None:
        self.version = version
        self.activations: list[Activation] = []

    def is_kept(self) -> bool:
        return self.kept is not None and self.kept() is not None

    def lend(self, for_good: bool) -> None:
        self.lent += tuple(each for each in self.activations if each.packed is not None)
        self.is_aliased |= for_good
        self.forget()

    def forget(self) -> None:
        self.activations, self.copies, self.kept = [], None, None

    def find(self, geometry: Geometry, dtype: torch.dtype) -> View | None:
        """A part of a stored value is found in it. A part of any other is a value of its own."""
        for each in self.activations:
            placed = each.placement
            if each.dtype is not dtype:
                continue
            if placed.is_dense:
                if placed.offset <= geometry.offset and geometry.end <= placed.end:
                    once = geometry.without_repeats
                    if each.source is not None or (once.is_dense and once.numel == placed.numel):
                        return each, geometry.at(geometry.offset - placed.offset)
            elif placed.offset == geometry.offset and placed.runs == geometry.runs:
                return each, geometry.compacted
        return None

    def add(self, activation: Activation) -> Activation:
        self.activations.insert(0, activation)
        del self.activations[_MOST_IN_A_STORAGE:]
        return activation


class ByStorage(dict[Any, Any]):
    """By `weakref.ref(storage)`. As a WeakKeyDictionary, but nothing it does runs Python."""

    def put(self, storage: torch.UntypedStorage, value: Any) -> None:
        self[ref(storage, self.pop)] = value


class Memories(ByStorage):
    def of(self, x: Tensor) -> Memory:
        storage, version = x.untyped_storage(), version_of(x)
        memory: Memory | None = self.get(ref(storage))
        if memory is None:
            memory = self[ref(storage, self.pop)] = Memory(version)
        elif memory.version != version or memory.is_aliased:
            memory.forget()
            memory.lent = memory.lent if memory.version == version else ()
            memory.version = version
        return memory

    def known(self, x: Tensor) -> Memory | None:
        """Of whatever version."""
        memory: Memory | None = self.get(ref(x.untyped_storage()))
        return memory
