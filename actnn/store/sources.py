"""The ways in which backward gets a value back.

A source describes; it owns no tensor. Its tensors go through `save_for_backward`, so the autograd
graph frees them, and the source names them by slots. It yields its value flat, in memory order,
and any stretch of it on its own, which lets a large backward run in slices.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn.codec import masks
from actnn.codec.layout import GROUP, Axis, ceil_div, copied, flat, stretch, with_strides
from actnn.codec.packed import Packed
from actnn.control.entry import Entry
from actnn.store import compiled, payloads
from actnn.store.geometry import Geometry, geometry_of, shared_geometry
from actnn.store.payloads import Codes
from actnn.store.slots import Slot, Tensors
from actnn.torch_internals import hint


class Source:
    layout: Geometry
    dtype: torch.dtype
    slots: tuple[Slot, ...]
    cost = 1.0  # passes over the value that a rebuild takes
    sliceable = True
    speculative = False  # too dear to rebuild, unless a softmax follows
    follows_norm = False  # a slice far below the norm's epsilon has the noise of a full-sized one
    roots: tuple[PackedSource, ...] = ()  # of a derived value

    def build(self, tensors: Tensors, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop`, in new memory unless the source is a Constant."""
        raise NotImplementedError

    def is_alive(self) -> bool:
        return all(slot.tensor() is not None for slot in self.slots)

    def inherit(self, sources: Sequence[Source], extra: Iterable[Slot] = ()) -> None:
        self.slots = tuple(dict.fromkeys([*(s for each in sources for s in each.slots), *extra]))
        roots = (each.roots or (each,) for each in sources)
        self.roots = tuple({r: None for some in roots for r in some if isinstance(r, PackedSource)})
        self.sliceable = all(each.sliceable for each in sources)
        self.speculative = any(each.speculative for each in sources)
        self.follows_norm = any(each.follows_norm for each in sources)
        size = hint(self.layout.numel)
        self.cost = sum(each.cost * min(1.0, hint(each.layout.numel) / size) for each in sources)


class Window(NamedTuple):
    """A view of a source's value."""

    source: Source
    geometry: Geometry

    def narrowed(self, dim: int, start: int, stop: int) -> Window:
        return Window(self.source, self.geometry.narrowed(dim, start, stop))

    def read(self, tensors: Tensors) -> Tensor:
        source, geometry = self
        if geometry == source.layout and isinstance(source, Derived):
            return source.around(tensors, 0, geometry.numel)[0]
        if compiled.AFTER in tensors:
            return geometry.within(source.build(tensors, 0, source.layout.numel))
        shape, strides, offset = geometry
        return source.build(tensors, offset, geometry.end).as_strided(shape, strides)


class Mask(NamedTuple):
    """The bits of a mask from element `first` on."""

    bits: Tensor
    first: int = 0

    def apply_(self, dense: Tensor, on: float = 1.0, off: float = 0.0) -> Tensor:
        return masks.apply(dense, self.bits, on, off, self.first, in_place=True)


class Rescaling(NamedTuple):
    """A norm's shift and factor for each channel, as in an `Axis`."""

    table: Slot
    inner: int
    is_of_normalized: bool = False  # it applies to the root less its mean, over its deviation


class Constant(Source):
    """A small exact tensor of the store's own."""

    cost = 0.0

    def __init__(self, dense: Tensor) -> None:
        self.layout, self.dtype, self.slots = geometry_of(dense), dense.dtype, (Slot(dense),)

    def build(self, tensors: Tensors, start: int, stop: int) -> Tensor:
        return stretch(flat(with_strides(tensors[self.slots[0]], self.layout.strides)), start, stop)


class PackedSource(Source):
    def __init__(
        self, packed: Packed, zeros: Slot | None, isolates: Hashable, entry: Entry
    ) -> None:
        """`zeros` is a mask that is clear where the value is exactly 0."""
        self.layout, self.dtype = shared_geometry(packed.shape, packed.strides), packed.dtype
        self.payload, self.zeros = Slot(packed.payload), zeros
        self.tables = tuple((Slot(axis.table), axis.inner) for axis in packed.axes)
        self.codes = Codes(self.payload, self.tables, packed)
        self.payload.entry = weakref.ref(entry)
        self.slots = (self.payload, *(s for s, _ in self.tables), *filter(None, [zeros]))
        self.isolates, self.entry = isolates, entry
        self.pinned = False  # something reads the codes that could not read the original instead
        entry.pieces.append(self.codes)

    def build(self, tensors: Tensors, start: int, stop: int) -> Tensor:
        return self.unpack(tensors, start, stop, self.zeros)

    def unpack(
        self,
        tensors: Tensors,
        start: int,
        stop: int,
        mask: Slot | None,
        rescaling: Rescaling | None = None,
        addend: Source | None = None,
    ) -> Tensor:
        packed, first = self.codes.packed(tensors), start - start % GROUP
        axis = Axis(tensors[rescaling.table], rescaling.inner) if rescaling else None
        if compiled.AFTER in tensors:
            fused_mask = tensors[mask] if mask and addend is None else None
            out = compiled.rebuilt(packed, axis, fused_mask, tensors[compiled.AFTER])
            if addend is not None:
                out = out + addend.build(tensors, start, stop)
                out = Mask(tensors[mask]).apply_(out) if mask else out
            return out
        if addend is None:
            out = packed.payload.new_empty(stop - first, dtype=packed.dtype)
        else:
            out = addend.build(tensors, first, stop)
        bits = tensors[mask] if mask else None
        stays_normalized = rescaling is not None and rescaling.is_of_normalized
        payloads.read_into(packed, axis, first, out, addend is not None, bits, stays_normalized)
        return out[start - first :] if start > first else out


class Fused(Source):
    """`mask * (addend + root * factor + shift)`, any part optional, in the one pass of unpacking.

    That is the output of a norm, and with a residual sum and ReLU, of a convolutional block.
    """

    def __init__(
        self,
        root: PackedSource,
        rescaling: Rescaling | None = None,
        addend: Source | None = None,
        mask: Slot | None = None,
    ) -> None:
        self.layout, self.dtype = root.layout, root.dtype
        self.root, self.rescaling, self.addend, self.mask = root, rescaling, addend, mask
        extra = rescaling.table if rescaling else None, mask
        self.inherit([root, addend] if addend else [root], filter(None, extra))
        self.follows_norm |= rescaling is not None
        self.cost += 2 * (addend is not None)  # as much as the unfused steps: the noise adds up too

    def build(self, tensors: Tensors, start: int, stop: int) -> Tensor:
        return self.root.unpack(tensors, start, stop, self.mask, self.rescaling, self.addend)


@dataclass(frozen=True)
class Recipe:
    """How an operator's output follows from its operands.

    The operands broadcast against the output, so a slice of it needs only their slices, except
    along `whole_dims`. With `overwrites`, the function gets its first operand as new memory
    with the output's shape, strides and dtype, and works in place.
    """

    function: Callable[..., Tensor]
    overwrites: bool = True
    whole_dims: tuple[int, ...] = ()
    cost: float = 1.0
    is_norm: bool = False


COPY = Recipe(lambda x: x, cost=0.5)
SUM = Recipe(Tensor.add_)
MASKED = Recipe(lambda x, mask: mask.apply_(x))


def _slabs(start: int, stop: int, layout: Geometry, outer: int) -> tuple[int, int]:
    """The stretch of the outermost dimension that holds some elements."""
    if stop - start == layout.numel:
        return 0, layout.shape[outer]
    slab = layout.numel // layout.shape[outer]
    return start // slab, ceil_div(stop, slab)


class Derived(Source):
    def __init__(
        self,
        recipe: Recipe,
        operands: Sequence[Window | Slot],
        layout: Geometry,
        dtype: torch.dtype,
    ) -> None:
        """A slot among the operands is a mask in the output's memory order."""
        self.recipe, self.operands, self.layout, self.dtype = recipe, tuple(operands), layout, dtype
        sources = [each.source for each in operands if isinstance(each, Window)]
        self.inherit(sources, (each for each in operands if isinstance(each, Slot)))
        self.cost += recipe.cost
        self.follows_norm |= recipe.is_norm
        outer = (layout.moving_dims or (0,))[0]
        self._outer = outer - len(layout.shape)  # from the right, as broadcasting counts
        self._splits = all((outer - dim) % len(layout.shape) for dim in recipe.whole_dims)
        self.sliceable &= self._splits

    def build(self, tensors: Tensors, start: int, stop: int) -> Tensor:
        x, first = self.around(tensors, start, stop)
        return stretch(flat(x), start - first, stop - first)

    def around(self, tensors: Tensors, start: int, stop: int) -> tuple[Tensor, int]:
        """The whole slabs that hold these elements, and the first element of theirs."""
        dim, layout = self._outer, self.layout
        slab = layout.numel // layout.shape[dim]
        low, high = _slabs(start, stop, layout, dim) if self._splits else (0, layout.shape[dim])
        shape = layout.narrowed(dim, low, high).shape

        def read(operand: Window | Slot) -> Any:
            if isinstance(operand, Slot):
                return Mask(tensors[operand], low * slab)
            sizes = operand.geometry.shape
            if high - low != layout.shape[dim] and len(sizes) >= -dim and sizes[dim] > 1:
                operand = operand.narrowed(dim, low, high)
            return operand.read(tensors)

        first, *others = self.operands
        x = read(first)
        if self.recipe.overwrites:
            is_own = isinstance(first, Window) and not isinstance(first.source, Constant)
            if not (is_own and x.shape == shape and x.dtype == self.dtype):
                x = copied(x, shape, layout.strides, self.dtype)
            x = with_strides(x, layout.strides)
        x = self.recipe.function(x, *map(read, others))
        return with_strides(x.to(self.dtype), layout.strides), low * slab


class Concatenated(Source):
    def __init__(
        self, parts: Sequence[Window], dim: int, layout: Geometry, dtype: torch.dtype
    ) -> None:
        self._parts, self._dim, self.layout, self.dtype = tuple(parts), dim, layout, dtype
        self.inherit([part.source for part in parts])
        self.cost += 1

    def build(self, tensors: Tensors, start: int, stop: int) -> Tensor:
        if compiled.AFTER in tensors:
            whole = torch.cat([part.read(tensors) for part in self._parts], self._dim)
            return flat(with_strides(whole, self.layout.strides))
        outer = self.layout.moving_dims[0]
        slab = self.layout.strides[outer]
        low, high = _slabs(start, stop, self.layout, outer)
        shape = self.layout.narrowed(outer, low, high).shape
        out = tensors[self.slots[0]].new_empty_strided(shape, self.layout.strides, dtype=self.dtype)
        at = 0
        for part in self._parts:
            size = part.geometry.shape[self._dim]
            if outer != self._dim:
                out.narrow(self._dim, at, size).copy_(part.narrowed(outer, low, high).read(tensors))
            elif (begin := max(low, at)) < (end := min(high, at + size)):
                piece = part.narrowed(outer, begin - at, end - at)
                out.narrow(outer, begin - low, end - begin).copy_(piece.read(tensors))
            at += size
        return stretch(flat(out), start - low * slab, stop - low * slab)
