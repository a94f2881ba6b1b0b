"""Finds the value behind a tensor during the forward pass, by its live storage and version."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from actnn._torch.autograd import version_of
from actnn._torch.dispatch import is_ordinary
from actnn.codec.geometry import Geometry
from actnn.rules.rule import Rule
from actnn.run.usage import Row, Storage
from actnn.saved.buffers import Saved
from actnn.saved.reading import Holdings
from actnn.saved.sources import Codes, Constant, Source, Window
from actnn.tape import Stored

_ALIASED = -1  # in place of a version: it may change with no new one
_UNKNOWN = -2  # it has changed
_MOST_IN_A_STORAGE = 32  # a loop over a thousand time steps must not search them all


class Unchanged:
    """Gives a tensor back for as long as it lives and is not written to."""

    def __init__(self, x: Tensor) -> None:
        self._tensor, self._version = ref(x), version_of(x)

    def __call__(self) -> Tensor | None:
        x = self._tensor()
        return x if x is not None and version_of(x) == self._version else None


class Origin:
    """What a result is made of, until it is derived from that."""

    first: Unchanged | None = None  # the first operand, if it is better packed than the result

    def __init__(
        self, rule: Rule, operands: Sequence[tuple[Activation | Constant, Geometry]], mask: Any
    ) -> None:
        self.rule, self.operands, self.mask = rule, operands, mask


class Activation:
    """A value of the running step: some elements of a storage, as they were at one version."""

    storage: Storage
    packed: tuple[Codes, Row] | None = None
    maker: tuple[Callable[[], Holdings | None], Row] | None = None  # a node that could read this
    projections: dict[Geometry, Window] | None = None

    def __init__(self, placement: Geometry, dtype: torch.dtype) -> None:
        self.placement, self.layout, self.dtype = placement, placement.compacted, dtype
        self.number = -1  # counts through all tapes of the scope
        self.is_no_weight = False  # known, so that its history need not be searched again
        self.stored: Stored | None = None
        self.source: Source | None = None
        self.origin: Origin | None = None
        self.zeros: Saved | None = None  # a mask that is clear where it is exactly 0

    def is_isolated(self, slices: Hashable) -> bool:
        """Whether it is stored with these slices apart, or else all that is stored of its parts."""
        if self.source is not None:
            return self.source.isolates == slices
        parts = self.origin.operands if self.origin else ()
        return all(each.source is None or each.source.isolates == slices for each, _ in parts)


View = tuple[Activation, Geometry]  # within the activation's layout


class Memory:
    """What is known of one storage."""

    is_counted = False
    is_weight = False  # a module has it in the place of a parameter
    keeps_alive: tuple[Tensor, ...] = ()
    lent: tuple[Activation, ...] = ()  # packed before the memory was lent; may yet give way to it
    _lent_at = 0
    copies: dict[Hashable, Constant] | None = None

    def __init__(self, storage: Storage, version: int) -> None:
        self.storage, self.version = storage, version
        self.activations: tuple[Activation, ...] = ()
        self.kept: Callable[[], Tensor | None] | None = None  # some node holds this tensor of it

    def is_kept(self) -> bool:
        return self.kept is not None and self.kept() is not None

    def lend(self, version: int, for_good: bool) -> None:
        self._lent_at = version
        self.lent += tuple(each for each in self.activations if each.packed is not None)
        self.forget()
        if for_good:
            self.version = _ALIASED

    def change_to(self, version: int) -> None:
        self.forget()
        if self.version != _ALIASED:
            self.version = version
        if version != self._lent_at:
            self.lent = ()

    def forget(self) -> None:
        self.activations, self.copies, self.kept = (), None, None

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
        activation.storage = self.storage
        self.activations = (activation, *self.activations[:_MOST_IN_A_STORAGE])
        return activation


class ByStorage(dict[Any, Any]):
    """By `weakref.ref(storage)`. As a WeakKeyDictionary, but nothing it does runs Python."""

    def put(self, storage: torch.UntypedStorage, value: Any) -> None:
        self[ref(storage, self.pop)] = value


def _overlap(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
    return a.device == b.device and -a.nbytes() < a.data_ptr() - b.data_ptr() < b.nbytes()


class Memories(ByStorage):
    def of(self, x: Tensor) -> Memory:
        storage, version = x.untyped_storage(), version_of(x)
        memory: Memory | None = self.get(key := ref(storage))
        if memory is None:
            memory = self[ref(storage, self.pop)] = Memory((key, storage.nbytes()), version)
        elif memory.version != version:
            memory.change_to(version)
        return memory

    def note_write(self, x: object) -> None:
        """A tensor with no history may be an alias that has a version of its own."""
        if isinstance(x, (list, tuple)):
            for each in x:
                self.note_write(each)
        elif type(x) is Tensor and not x.requires_grad and is_ordinary(x):
            storage = x.untyped_storage()
            if (memory := self.get(ref(storage))) is not None:
                memory.change_to(_UNKNOWN)
            if not storage.resizable():  # it borrows its memory, as from a DLPack capsule
                for key, memory in [*self.items()]:
                    if (other := key()) is not None and _overlap(storage, other):
                        memory.change_to(_UNKNOWN)

    def is_known(self, x: Tensor) -> bool:
        """If not, nothing of it is stored."""
        try:
            return ref(x.untyped_storage()) in self
        except RuntimeError:  # it has no storage
            return False
