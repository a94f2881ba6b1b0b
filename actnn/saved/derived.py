"""Values that backward computes from stored ones, whole or a stretch at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn.codec.format import VALUE
from actnn.codec.geometry import Geometry
from actnn.codec.layout import GROUP, ceil_div, copied, flat, stretch, with_strides
from actnn.codec.programs import terms
from actnn.codec.programs.terms import Formula
from actnn.saved.buffers import Saved
from actnn.saved.fusion import Fusion
from actnn.saved.sources import Codes, Context, Mask, Source, Unpacked, Window, fused
from actnn.tape import Form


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
