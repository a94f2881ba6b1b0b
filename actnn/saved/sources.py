"""The ways in which backward gets a value back: unpacked, derived from others, or as it is.

A source yields any stretch of its value alone, flat and in memory order, which lets a large
backward run in slices.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn._torch.autograd import version_of
from actnn.codec import masks
from actnn.codec.format import AFFINE, EXACT, VALUE, Format, format_for
from actnn.codec.geometry import Geometry, geometry_of
from actnn.codec.layout import GROUP, ceil_div, copied, flat, stretch, with_strides
from actnn.codec.programs import terms
from actnn.codec.programs.terms import Formula
from actnn.saved.buffers import Saved
from actnn.saved.entry import TRIAL_BITS, Entry
from actnn.saved.fusion import Fusion
from actnn.tape import Form, Kind


class Context:
    """What is special about one run of a backward."""

    is_traced = False  # by a compiler
    disturbed: Entry | None = None  # in a trial, the tensor that reads with more noise
    stand_ins: dict[Source, tuple[Format, Tensor]]


class Source:
    layout: Geometry
    dtype: torch.dtype
    entries: tuple[Entry, ...] = ()  # the packed tensors that it reads
    isolates: Hashable = None  # names the slices whose noise follows their own size
    is_sliceable = True
    original: Original | None = None  # has taken its place: a node keeps it anyway

    def build(self, context: Context, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop`, in new memory unless the source is a Constant."""
        raise NotImplementedError

    def whole(self, context: Context) -> Tensor:
        """All of it, in its layout."""
        shape, strides, _ = self.layout
        return self.build(context, 0, self.layout.numel).as_strided(shape, strides)

    def read(self, context: Context, geometry: Geometry) -> Tensor:
        """A view of the value."""
        if context.is_traced:
            return geometry.within(self.build(context, 0, self.layout.numel))
        if geometry is self.layout:
            return self.whole(context)
        shape, strides, offset = geometry
        return self.build(context, offset, geometry.end).as_strided(shape, strides)

    def formula(self, fusion: Fusion) -> Formula | None:
        """Of all its elements, in its own memory order, if one launch can work them out."""
        return None

    def formula_in(self, fusion: Fusion, geometry: Geometry) -> Formula | None:
        """Of a view of it, in the fusion's memory order."""
        is_aligned = self.layout is geometry is fusion.layout or fusion.is_aligned(
            self.layout, geometry
        )
        return self.formula(fusion) if is_aligned else None

    def note_reader(self, kind: Kind, pins: bool) -> None:
        """One that `pins` could not read the original in place of the codes."""
        for entry in self.entries:
            entry.is_pinned |= pins
            if kind > entry.size.kind:
                entry.note_reader(kind)

    def make_spare(self) -> None:
        """A reader has gone. What no other one holds was then never needed."""
        for entry in self.entries:
            entry.make_spare()

    def inherit(self, sources: Sequence[Source]) -> None:
        first = sources[0]
        self.entries, self.isolates = first.entries, first.isolates
        self.is_sliceable = first.is_sliceable
        for other in sources[1:]:
            if other.entries:
                self.entries += other.entries
                self.isolates = self.isolates if other.isolates == self.isolates else None
                self.is_sliceable &= other.is_sliceable


Window = tuple[Source, Geometry]  # a view of a source's value


class Original(NamedTuple):
    """A tensor as the forward pass left it."""

    tensor: Tensor
    version: int

    @classmethod
    def of(cls, x: Tensor) -> Original:
        return cls(x, version_of(x))

    def is_intact(self) -> bool:
        return version_of(self.tensor) == self.version

    def get(self) -> Tensor:
        if not self.is_intact():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self.tensor.shape)} is at version "
                f"{version_of(self.tensor)}; expected version {self.version} instead"
            )
        return self.tensor


class Mask(NamedTuple):
    """The bits of a mask from element `first` on."""

    bits: Tensor
    first: int = 0

    def apply_(self, dense: Tensor, on: float = 1.0, off: float = 0.0) -> Tensor:
        return masks.apply(dense, self.bits, on, off, self.first, in_place=True)


class Constant(Saved, Source):
    """A small exact tensor of our own."""

    def __init__(self, dense: Tensor, layout: Geometry | None = None) -> None:
        Saved.__init__(self, dense)
        self.layout, self.dtype = layout or geometry_of(dense), dense.dtype

    @property
    def source(self) -> Source:
        """So that it can stand among activations."""
        return self

    def whole(self, context: Context) -> Tensor:
        return self.get() if self.fetch is None else with_strides(self.get(), self.layout.strides)

    def build(self, context: Context, start: int, stop: int) -> Tensor:
        return stretch(flat(self.whole(context)), start, stop)

    def formula_in(self, fusion: Fusion, geometry: Geometry) -> Formula | None:
        return fusion.tensor(self.whole(fusion.context), geometry)


class Codes(Saved, Source):
    """A packed value."""

    zeros: Saved | None = None  # a mask that is clear where the value is exactly 0
    # For a value that compiled steps pack in another format: adds that one's noise, in place.
    disturb: Callable[[Tensor, int], None] | None = None
    _implied: Callable[[], Saved | None] | None = None  # one that is read off an exact value

    def __init__(
        self, buffer: Tensor, format: Format, layout: Geometry, isolates: Hashable, entry: Entry
    ) -> None:
        Saved.__init__(self, buffer)
        self.format, self.layout, self.isolates = format, layout, isolates
        self.scheme, self.dtype, self.entries = format.scheme, format.scheme.dtype, (entry,)
        entry.pieces.append(weakref.ref(self))

    def whole(self, context: Context) -> Tensor:
        return self.unpack_whole(context, self.zeros, VALUE)

    def unpack_whole(self, context: Context, mask: Saved | None, stage: int) -> Tensor:
        is_special = context.disturbed or self.entries[0].on_read
        format, buffer = self._contents(context) if is_special else (self.format, self.get())
        shape, strides, _ = self.layout
        out = buffer.new_empty_strided(shape, strides, dtype=self.dtype)
        format.unpack(buffer, out, 0, mask.get() if mask else None, stage)
        return out

    def build(self, context: Context, start: int, stop: int) -> Tensor:
        return self.unpack(context, start, stop, self.zeros, VALUE)

    def unpack(
        self, context: Context, start: int, stop: int, mask: Saved | None, stage: int
    ) -> Tensor:
        (format, buffer), first = self._contents(context), start - start % GROUP
        out = buffer.new_empty(stop - first, dtype=self.dtype)
        format.unpack(buffer, out, first, mask.get() if mask else None, stage)
        return out[start - first :] if start > first else out

    def formula(self, fusion: Fusion, stage: int = VALUE) -> Formula | None:
        if (
            self.original
            or not self.format.has_terms
            or (self.zeros and stage not in (VALUE, AFFINE))
        ):
            return None
        is_special = fusion.context.disturbed or self.entries[0].on_read
        format, buffer = self._contents(fusion.context) if is_special else (self.format, self.get())
        if not format.has_terms or (fusion and buffer.get_device() != fusion[0].get_device()):
            return None
        formula = format.formula(fusion, buffer, stage)
        return _masked(formula, self.zeros, fusion) if self.zeros and stage == VALUE else formula

    def imply_mask(self) -> None:
        """Of an exact ReLU's result, which tells its own mask. PyTorch keeps none either."""
        mask, self.zeros = self.zeros, None
        assert mask is not None
        mask.buffer, mask.fetch, self._implied = self, Codes._positives, weakref.ref(mask)
        if mask.counted is not None:
            mask.counted.resize(0)

    def _positives(self) -> Tensor:
        return masks.between(self.format.exact_values(self.get()), 0.0)

    def _restore_mask(self) -> None:
        if self._implied and (mask := self._implied()) is not None:
            mask.buffer, mask.fetch, self.zeros, self._implied = self._positives(), None, mask, None
            if mask.counted is not None:
                mask.counted.resize(mask.buffer.nbytes)

    def repack(self, bits: int, seed: int) -> None:
        self._restore_mask()
        is_offloaded = self.fetch is not None
        self.format, self.buffer = self.format.repack(self.get(), bits, seed)
        if is_offloaded:
            self.offload()
        if self.counted is not None:
            self.counted.resize(self.format.nbytes)

    def give_way_to(self, original: Tensor) -> None:
        """Frees the buffer. No derived value may be read from it any more."""
        self._restore_mask()
        self.original, self.buffer, self.zeros = Original.of(original), None, None
        self.entries[0].pieces.clear()
        self.entries = ()
        if self.counted is not None:
            self.counted.resize(0)

    def _contents(self, context: Context) -> tuple[Format, Tensor]:
        if (entry := self.entries[0]).on_read:
            entry.on_read(entry)
        if context.disturbed is not entry:
            return self.format, self.get()
        if self not in context.stand_ins:
            context.stand_ins[self] = self._with_more_noise()
        return context.stand_ins[self]

    def _with_more_noise(self) -> tuple[Format, Tensor]:
        format, buffer = self.format, self.get()
        if self.disturb is None:
            return _with_more_noise(format, buffer)
        bits, (shape, strides, _) = min(format.bits, TRIAL_BITS), self.layout
        is_exact = format.bits == EXACT
        format, buffer = (format, buffer.clone()) if is_exact else format.repack(buffer, EXACT, 0)
        self.disturb(format.exact_values(buffer).as_strided(shape, strides), bits)
        is_coarse = bits <= TRIAL_BITS - 2  # then packing it again saves memory, and adds little
        return (
            format.repack(buffer, TRIAL_BITS, 0, per_group=False) if is_coarse else (format, buffer)
        )


def _masked(formula: Formula, mask: Saved, fusion: Fusion) -> Formula:
    return terms.masked, formula, fusion.slot(mask.get())


def fused(source: Source, context: Context, layout: Geometry, dtype: torch.dtype) -> Tensor | None:
    """A dense view of the whole value, as any type, if one launch can rebuild it."""
    if context.is_traced or not (formula := source.formula(fusion := Fusion(context, layout))):
        return None
    out = fusion.new(dtype)
    fusion.run((terms.store_finite, formula, dtype), 0, layout.numel, out)
    return out


def _with_more_noise(format: Format, buffer: Tensor) -> tuple[Format, Tensor]:
    """By `Entry.trial_variance`."""
    scheme, bits = format.scheme, format.bits
    if bits == EXACT:
        return format.repack(buffer, TRIAL_BITS, 0, per_group=False)
    if scheme.rounding == "stochastic" and bits > 1 and not format.has_group_widths:
        # Its variance depends on the values, which lie on the grid by now. A coarser one stands in.
        return format.repack(buffer, bits - 1, 0, per_group=False)
    # Subtracting the dither or not is a difference with the very variance of its noise.
    scheme = scheme._replace(rounding="stochastic" if scheme.rounding == "dither" else "dither")
    return format_for(scheme, bits, format.device), buffer


class Unpacked(Source):
    """A norm's output, or any value under a mask, or both: unpacking can do that in any format."""

    def __init__(self, root: Codes, stage: int, mask: Saved | None = None) -> None:
        self.layout, self.dtype, self.entries = root.layout, root.dtype, root.entries
        self.root, self.stage, self.mask = root, stage, mask
        # A slice far below a norm's epsilon has the noise of a full-sized one.
        self.isolates = root.isolates if stage == VALUE else None

    def whole(self, context: Context) -> Tensor:
        return self.root.unpack_whole(context, self.mask, self.stage)

    def build(self, context: Context, start: int, stop: int) -> Tensor:
        return self.root.unpack(context, start, stop, self.mask, self.stage)

    def formula(self, fusion: Fusion) -> Formula | None:
        formula = self.root.formula(fusion, self.stage)
        return _masked(formula, self.mask, fusion) if formula and self.mask else formula


class Recipe(NamedTuple):
    """The function that gives an operator's result from its operands.

    The operands broadcast against the result, so a slice of it needs only their slices, except
    along `whole_dims`. With `overwrites`, the function gets its first operand as new memory
    with the result's shape, strides and dtype, and works in place.
    """

    function: Callable[..., Tensor]
    overwrites: bool = True
    whole_dims: tuple[int, ...] = ()
    passes: float = 1.0
    form: Form = Form.PLAIN
    # The same as a formula, less its last arguments: the operands, and the slot of any mask.
    formula: Formula | None = None


def _same(x: Any) -> Any:
    return x


COPY = Recipe(_same, passes=0.5, formula=(_same,))


def _slabs(start: int, stop: int, layout: Geometry, outer: int) -> tuple[int, int]:
    """The stretch of the outermost dimension that holds some elements."""
    if stop - start == layout.numel:
        return 0, layout.shape[outer]
    slab = layout.numel // layout.shape[outer]
    return start // slab, ceil_div(stop, slab)


class Derived(Source):
    """A value that a recipe computes again."""

    def __init__(
        self,
        recipe: Recipe,
        operands: Sequence[Window],
        layout: Geometry,
        dtype: torch.dtype,
        mask: Saved | None = None,
    ) -> None:
        """`mask`, in the result's memory order, is the recipe's last argument."""
        self.recipe, self.operands, self.mask = recipe, operands, mask
        self.layout, self.dtype = layout, dtype
        self.inherit([source for source, _ in operands])
        if recipe.form == Form.NORM:
            self.isolates = None
        self._splits = not recipe.whole_dims or all(
            (self._outer - dim) % len(layout.shape) for dim in recipe.whole_dims
        )
        self.is_sliceable &= self._splits

    @property
    def _outer(self) -> int:
        """Counted from the right, as in broadcasting."""
        return (self.layout.moving_dims or (0,))[0] - len(self.layout.shape)

    def read(self, context: Context, geometry: Geometry) -> Tensor:
        if geometry is self.layout or (context.is_traced and geometry == self.layout):
            return self.whole(context)
        return super().read(context, geometry)

    def formula(self, fusion: Fusion) -> Formula | None:
        if (formula := self.recipe.formula) is None:
            return None
        outer, fusion.layout = fusion.layout, self.layout
        for source, geometry in self.operands:
            if (operand := source.formula_in(fusion, geometry)) is None:
                formula = None
                break
            formula += (operand,)
        fusion.layout = outer
        return (*formula, fusion.slot(self.mask.get())) if formula and self.mask else formula

    def whole(self, context: Context) -> Tensor:
        if (out := fused(self, context, self.layout, self.dtype)) is not None:
            return out
        operands = [source.read(context, geometry) for source, geometry in self.operands]
        return self._computed(operands, self.layout.shape, 0)

    def build(self, context: Context, start: int, stop: int) -> Tensor:
        dim, layout = self._outer, self.layout
        if not context.is_traced and (formula := self.formula(fusion := Fusion(context, layout))):
            first = start - start % GROUP
            out = fusion[0].new_empty(stop - first, dtype=self.dtype)
            fusion.run((terms.store_finite, formula, self.dtype), first, stop, out)
            return stretch(out, start - first, stop - first)
        low, high = _slabs(start, stop, layout, dim) if self._splits else (0, layout.shape[dim])
        if high - low == layout.shape[dim]:
            return stretch(flat(self.whole(context)), start, stop)
        operands = []
        for source, geometry in self.operands:
            if len(geometry.shape) >= -dim and geometry.shape[dim] > 1:
                geometry = geometry.narrowed(dim, low, high)
            operands.append(source.read(context, geometry))
        first = low * (layout.numel // layout.shape[dim])
        slabs = self._computed(operands, layout.narrowed(dim, low, high).shape, first)
        return stretch(flat(slabs), start - first, stop - first)

    def _computed(self, operands: list[Any], shape: tuple[int, ...], first: int) -> Tensor:
        strides, dtype = self.layout.strides, self.dtype
        if self.mask is not None:
            operands.append(Mask(self.mask.get(), first))
        if self.recipe.overwrites:
            x = operands[0]
            fits = x.shape == shape and x.dtype is dtype
            operands[0] = with_strides(x, strides) if fits else copied(x, shape, strides, dtype)
        x = self.recipe.function(*operands)
        return with_strides(x if x.dtype is dtype else x.to(dtype), strides)


def derived(
    recipe: Recipe,
    operands: Sequence[Window],
    layout: Geometry,
    dtype: torch.dtype,
    mask: Saved | None,
) -> Source:
    if recipe.form == Form.MASK and is_aligned(operands[0], layout, dtype):
        source = operands[0][0]
        if isinstance(source, Unpacked) and source.mask is None:
            return Unpacked(source.root, source.stage, mask)
        if isinstance(source, Codes) and source.zeros is None:
            return Unpacked(source, VALUE, mask)
    return Derived(recipe, operands, layout, dtype, mask)


def is_aligned(operand: Window, layout: Geometry, dtype: torch.dtype) -> bool:
    """Whether element i in its source's memory is element i in `layout`."""
    source, geometry = operand
    if source.dtype is not dtype or not source.entries:
        return False
    return source.layout.numel == layout.numel and (geometry is layout or geometry.is_like(layout))


class Concatenated(Source):
    """A value that is stored as its parts."""

    def __init__(
        self, parts: Sequence[Window], dim: int, layout: Geometry, dtype: torch.dtype
    ) -> None:
        self._parts, self._dim, self.layout, self.dtype = parts, dim, layout, dtype
        self.inherit([source for source, _ in parts])

    def build(self, context: Context, start: int, stop: int) -> Tensor:
        if context.is_traced:
            whole = torch.cat([each.read(context, at) for each, at in self._parts], self._dim)
            return flat(with_strides(whole, self.layout.strides))
        outer = self.layout.moving_dims[0]
        slab = self.layout.strides[outer]
        low, high = _slabs(start, stop, self.layout, outer)
        shape, out, at = self.layout.narrowed(outer, low, high).shape, None, 0
        for source, geometry in self._parts:
            size = geometry.shape[self._dim]
            if outer != self._dim:
                place, wanted = (at, size), (low, high)
            else:
                begin, end = max(low, at), min(high, at + size)
                place, wanted = (begin - low, end - begin), (begin - at, end - at)
            at += size
            if place[1] > 0:
                piece = source.read(context, geometry.narrowed(outer, *wanted))
                out = piece.new_empty_strided(shape, self.layout.strides) if out is None else out
                out.narrow(self._dim, *place).copy_(piece)
                del piece
        assert out is not None
        return stretch(flat(out), start - low * slab, stop - low * slab)
