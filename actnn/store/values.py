"""Finds the value behind a tensor during the forward pass, by its live storage and version."""

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from actnn.control.ledger import Row
from actnn.store.deferred import Deferred
from actnn.store.geometry import Geometry, geometry_of
from actnn.store.slots import Slot
from actnn.store.sources import Constant, PackedSource, Recipe, Source, Window
from actnn.torch_internals import version_of

_MOST_VALUES_IN_A_BLOCK = 32  # a loop over a thousand time steps must not search them all
_numbers = itertools.count()


class Sentinels(enum.IntEnum):
    """Whether a value holds stand-ins such as -1e9, which would swamp the range of their group."""

    NO = 0
    PERHAPS = 1
    YES = 2


class View(NamedTuple):
    value: Value
    geometry: Geometry  # within the value's layout


class Unchanged:
    """Gives a tensor back for as long as it lives and is not written to."""

    def __init__(self, x: Tensor, keep_alive: bool = False) -> None:
        self._anchor = x.detach() if keep_alive else None
        self._tensor = weakref.ref(x if self._anchor is None else self._anchor)
        self._version = version_of(x)

    def __call__(self) -> Tensor | None:
        x = self._tensor()
        return x if x is not None and version_of(x) == self._version else None


class Origin(NamedTuple):
    """A recipe that waits for its first operand to be stored."""

    recipe: Recipe
    view: View
    constants: tuple[Window, ...]
    tensor: Unchanged | None  # the operand, if it is better packed than the result
    depth: int


class Parts(NamedTuple):
    views: tuple[View, ...]
    dim: int


class Value:
    """Some elements of a storage, as they were at one version."""

    source: Source | None = None
    origin: Origin | None = None
    parts: Parts | None = None
    twin: Value | None = None  # an earlier result of the very same computation
    anchors: tuple[Tensor, ...] = ()  # the source's constants, until a graph holds them
    zeros: Slot | None = None
    deferred: tuple[Deferred, ...] = ()  # of the operators that it has come through
    can_replace: tuple[tuple[Slot, ...], Row] | None = None  # what its operator keeps
    packed: tuple[PackedSource, Row] | None = None

    def __init__(self, placement: Geometry, dtype: torch.dtype) -> None:
        self.placement, self.dtype, self.number = placement, dtype, next(_numbers)
        self.layout = placement.compacted
        self.results: dict[Hashable, Value] = {}
        self.projections: dict[Geometry, Window] = {}


class Block:
    """What is known of one storage."""

    kept: Slot | None = None  # some node holds the original
    counted_before = False  # the ledger has its bytes as plain PyTorch's
    counted_after = False  # and as ours
    aliased = False  # it may change with no new version
    originals: tuple[Tensor, ...] = ()  # of deferred tensors, while this may yet be divided by
    # Packed before its memory was lent. A node that keeps the original may still replace them.
    lent: tuple[Value, ...] = ()

    def __init__(self, version: int) -> None:
        self.version = version
        self.values: list[Value] = []
        self.copies: dict[Hashable, tuple[Constant, Tensor]] = {}

    def lend(self, for_good: bool) -> None:
        self.lent += tuple(value for value in self.values if value.packed is not None)
        self.aliased |= for_good
        self.forget()

    def forget(self) -> None:
        self.values, self.copies, self.kept = [], {}, None


class Values:
    def __init__(self) -> None:
        self._blocks: weakref.WeakKeyDictionary[torch.UntypedStorage, Block]
        self._blocks = weakref.WeakKeyDictionary()
        self._sentinels: weakref.WeakKeyDictionary[torch.UntypedStorage, Sentinels]
        self._sentinels = weakref.WeakKeyDictionary()
        self.deferred: list[Deferred] = []

    def block(self, x: Tensor) -> Block:
        storage, version = x.untyped_storage(), version_of(x)
        block = self._blocks.get(storage)
        if block is None:
            block = self._blocks[storage] = Block(version)
        elif block.version != version or block.aliased:
            block.forget()
            block.lent = block.lent if block.version == version else ()
            block.version = version
        return block

    def find(self, x: Tensor) -> View | None:
        """A part of a stored value is found in it. A part of any other is a value of its own."""
        values = self.block(x).values
        return _find(values, geometry_of(x), x.dtype) if values else None

    def add(self, x: Tensor) -> View:
        return _add(self.block(x).values, geometry_of(x), x.dtype)

    def view(self, x: Tensor) -> View:
        sought = self.block(x).values, geometry_of(x), x.dtype
        return _find(*sought) or _add(*sought)

    def sentinels(self, x: Tensor) -> Sentinels:
        if not self._sentinels:
            return Sentinels.NO
        return self._sentinels.get(x.untyped_storage(), Sentinels.NO)

    def has_sentinels(self) -> bool:
        return bool(self._sentinels)

    def mark_sentinels(self, x: Tensor, level: Sentinels) -> None:
        self._sentinels[x.untyped_storage()] = max(level, self.sentinels(x))

    def deferred_behind(self, x: Tensor) -> list[Deferred]:
        return [each for value in self.block(x).values for each in value.deferred]


def _find(values: list[Value], geometry: Geometry, dtype: torch.dtype) -> View | None:
    for value in values:
        placed = value.placement
        if value.dtype != dtype:
            continue
        if placed.is_dense:
            inside = placed.offset <= geometry.offset and geometry.end <= placed.end
            once = geometry.without_repeats
            if inside and ((once.is_dense and once.numel == placed.numel) or _is_known(value)):
                return View(value, geometry.at(geometry.offset - placed.offset))
        elif placed.offset == geometry.offset and placed.runs == geometry.runs:
            return View(value, geometry.compacted)
    return None


def _add(values: list[Value], geometry: Geometry, dtype: torch.dtype) -> View:
    values.insert(0, Value(geometry.without_repeats, dtype))
    del values[_MOST_VALUES_IN_A_BLOCK:]
    return View(values[0], geometry.within_copy)


def _is_known(value: Value) -> bool:
    return value.source is not None and value.source.is_alive()
