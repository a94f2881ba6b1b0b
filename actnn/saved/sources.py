"""The ways in which backward gets a value back: unpacked or as it is. See also derived.py.

A source yields any stretch of its value alone, flat and in memory order, which lets a large
backward run in slices.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actnn._torch.autograd import version_of
from actnn.codec import masks
from actnn.codec.format import AFFINE, EXACT, VALUE, Format, format_for
from actnn.codec.geometry import Geometry, geometry_of
from actnn.codec.layout import GROUP, flat, stretch, with_strides
from actnn.codec.programs import terms
from actnn.codec.programs.terms import Formula
from actnn.saved.buffers import Saved
from actnn.saved.entry import TRIAL_BITS, Entry
from actnn.saved.fusion import Fusion
from actnn.tape import Kind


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
