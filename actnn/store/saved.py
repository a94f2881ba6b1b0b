"""Reads back, in backward, what a Saver has kept."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from actnn.codec.layout import ceil_div
from actnn.control.entry import Entry
from actnn.store.compiled import AFTER
from actnn.store.deferred import released
from actnn.store.originals import has_original, read_original
from actnn.store.slots import Slot, Tensors, fetched
from actnn.store.sources import PackedSource, Window
from actnn.torch_internals import is_traced, with_history_of

# A slice should fit the last-level cache of a CPU, and be worth a launch on anything else.
CPU_SLICE_BYTES = 8 << 20
ACCELERATOR_SLICE_BYTES = 64 << 20
_MOST_SLICES = 16


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


@functools.lru_cache(maxsize=1024)
def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _zero(dtype, device).expand(shape)


def token_for(x: Tensor) -> Tensor | None:
    """Zeros that take no memory and have the history of `x`.

    An unpacked value has no history, so a second derivative would miss all that flows through
    it. Adding the token mends that.
    """
    if not x.requires_grad or is_traced(x):
        return None
    return with_history_of(x, _zeros(x.shape, x.dtype, x.device))


class Kept(NamedTuple):
    """A tensor as a rule remembers it: a view of a stored value, or the slot of the original."""

    place: Window | Slot
    token: Tensor | None


class Held(NamedTuple):
    """A kept tensor with all that it is rebuilt from, for a node that is not ours to hold."""

    kept: Kept
    tensors: Tensors

    @classmethod
    def of(cls, kept: Kept, tensors: Tensors) -> Held:
        slots = [kept.place] if isinstance(kept.place, Slot) else kept.place.source.slots
        return cls(kept, {slot: tensors[slot] for slot in slots})

    def without_history(self) -> Held:
        return Held(Kept(self.kept.place, None), self.tensors)

    def load(self) -> Tensor:
        return Saved(self.tensors).load(self.kept)


class Part(NamedTuple):
    dim: int
    start: int
    stop: int

    def of(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, self.start, self.stop - self.start)


def split(dim: int, length: int, nbytes: int, device: torch.device) -> list[Part]:
    """Even parts of a dimension of a tensor of `nbytes`."""
    limit = CPU_SLICE_BYTES if device.type == "cpu" else ACCELERATOR_SLICE_BYTES
    count = max(1, min(nbytes // limit, _MOST_SLICES, length))
    size = max(1, ceil_div(length, count))
    return [Part(dim, start, min(start + size, length)) for start in range(0, length, size)]


def _with_released(tensors: Tensors) -> Tensors:
    found = dict(tensors)
    for lossy in filter(None, map(released, tensors.values())):
        found.update(lossy[1])
    return found


def entries_in(tensors: Tensors) -> list[Entry]:
    """The quantized tensors that a backward may read, and that may be measured."""
    found = (slot.entry() for slot in _with_released(tensors))
    return [each for each in dict.fromkeys(found) if each and each.is_measurable]


class Saved:
    def __init__(
        self, tensors: Tensors, needs: tuple[bool, ...] = (), simple: bool = False
    ) -> None:
        self.tensors = fetched(tensors)
        self.needs = needs  # for each input, whether it wants a gradient
        self.simple = simple  # no graph is built and no vmap runs: kernels may work in place
        self._manages_memory = simple and AFTER not in tensors  # else a compiler does

    def resolve(self, kept: Kept) -> Kept:
        """What has become of a tensor that `Saver.deferred` kept."""
        lossy = released(self.tensors[kept.place]) if isinstance(kept.place, Slot) else None
        if lossy is None:
            return kept
        self.tensors = {**fetched(lossy[1]), **self.tensors}
        return Kept(lossy[0], kept.token)

    def disturbed(self, entry: Entry) -> Saved:
        """The same, with more noise in one entry."""
        tensors = dict(fetched(_with_released(self.tensors)))
        for piece in entry.pieces:
            tensors.update(piece.disturbed(tensors))
        return Saved(tensors, self.needs, self.simple)

    def load(self, kept: Kept, part: Part | None = None) -> Tensor:
        """Rebuilds the tensor, or a part of it. Nothing is cached, so it is freed after use."""
        if isinstance(kept.place, Slot):
            x = part.of(self.tensors[kept.place]) if part else self.tensors[kept.place]
        else:
            window = kept.place.narrowed(*part) if part else kept.place
            with nullcontext() if self.simple else torch.no_grad():
                original = read_original(window, self.tensors)
                x = window.read(self.tensors) if original is None else original
        if kept.token is not None and torch.is_grad_enabled():
            x = x + (part.of(kept.token) if part else kept.token)
        return x

    def is_scratch(self, kept: Kept) -> bool:
        """Whether `load` makes it in one pass, in new memory that a kernel may overwrite."""
        if not (self._manages_memory and isinstance(kept.place, Window)):
            return False
        source, geometry = kept.place
        is_packed = isinstance(source, PackedSource) and not has_original(source, self.tensors)
        return is_packed and geometry.runs == ((geometry.numel, 1),)

    def parts(self, kept: Kept, *, but: Iterable[int] = (), beside: int = 0) -> list[Part | None]:
        """Slices along the outermost dimension in memory, or None for the whole at once.

        Dimensions in `but` are not cut. `beside` is the size of another tensor that is cut too.
        """
        if not (self._manages_memory and isinstance(kept.place, Window)):
            return [None]
        source, geometry = kept.place
        nbytes = max(beside, geometry.numel * source.dtype.itemsize)
        is_large = nbytes >= 2 * min(CPU_SLICE_BYTES, ACCELERATOR_SLICE_BYTES)
        if not (is_large and source.sliceable and geometry.moving_dims):
            return [None]
        dim, device = geometry.moving_dims[0], self.tensors[source.slots[0]].device
        may_cut = all((dim - other) % len(geometry.shape) for other in but)
        parts = split(dim, geometry.shape[dim], nbytes, device) if may_cut else []
        return [*parts] if len(parts) > 1 else [None]
