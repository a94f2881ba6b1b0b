"""Records how the outputs of cheap operators follow from stored values."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from actnn.codec.layout import copied
from actnn.store.deferred import Deferred
from actnn.store.geometry import geometry_of
from actnn.store.slots import Slot
from actnn.store.sources import (
    MASKED,
    SUM,
    Constant,
    Derived,
    Fused,
    PackedSource,
    Recipe,
    Rescaling,
    Source,
    Window,
)
from actnn.store.values import Origin, Parts, Unchanged, Value, Values, View
from actnn.torch_internals import hint, is_traced

# A value that would take more passes to rebuild is packed, and starts a new chain.
MOST_COST = 24.0
_MOST_WAITING = 8
# A broadcast operand is copied if it is this many times smaller than the result.
_SMALL = 8

Operand = Tensor | View | Slot


def source_of(value: Value) -> Source | None:
    """The value's source, if all that it needs is stored by now."""
    if value.source is not None and value.source.is_alive():
        return value.source
    value.source = None
    if value.twin is not None:
        value.source, value.anchors = source_of(value.twin), value.twin.anchors
    elif value.origin is not None:
        recipe, (operand, geometry), constants = value.origin[:3]
        if (source := source_of(operand)) is not None:
            value.anchors = value.anchors[: len(constants)] + operand.anchors
            operands = [Window(source, geometry), *constants]
            adopt(value, Derived(recipe, operands, value.layout, value.dtype))
    return value.source


def adopt(value: Value, source: Source) -> None:
    value.source = source if source.cost <= MOST_COST else None


def _aligned(value: Value, operand: Window | Slot) -> Source | None:
    """The operand's source, if element i in its memory is element i in the value's."""
    if not isinstance(operand, Window) or isinstance(operand.source, Constant):
        return None
    source = operand.source
    is_whole = (source.layout.numel, source.dtype) == (value.layout.numel, value.dtype)
    return source if is_whole and operand.geometry.is_like(value.layout) else None


def _fusable(value: Value, operand: Window | Slot) -> Fused | None:
    """The operand as an unpacking that has not come to its last step, the mask."""
    source = _aligned(value, operand)
    if isinstance(source, PackedSource) and source.zeros is None:
        return Fused(source)
    return source if isinstance(source, Fused) and source.mask is None else None


def _fuse(value: Value, recipe: Recipe, operands: Sequence[Window | Slot]) -> Fused | None:
    if recipe is MASKED and isinstance(mask := operands[1], Slot):
        term = _fusable(value, operands[0])
        return term and Fused(term.root, term.rescaling, term.addend, mask)
    if recipe is SUM:
        for one, other in (operands, operands[::-1]):
            term = _fusable(value, one)
            if term and term.addend is None and (addend := _aligned(value, other)):
                return Fused(term.root, term.rescaling, addend)
    return None


class Recipes:
    def __init__(self, values: Values) -> None:
        self._values = values

    def before_change(self, x: Tensor) -> View:
        """The present value of a tensor that an operator is about to overwrite."""
        return self._values.view(x)

    def is_stored(self, x: Tensor | View) -> bool:
        view = self._find(x)
        return view is not None and source_of(view.value) is not None

    def result(self, out: Tensor, *operands: Tensor | View) -> Value:
        """A new value for all of `out`, whose consumers may release what `operands` defer."""
        behind: list[Deferred] = []
        for x in operands if self._values.deferred else ():
            behind += x.value.deferred if isinstance(x, View) else self._values.deferred_behind(x)
        value = self._values.add(out).value
        if behind:
            waiting = filter(Deferred.may_change, dict.fromkeys(behind))
            value.deferred = tuple(waiting)[-_MOST_WAITING:]
            alive = (each.original() for each in value.deferred)
            self._values.block(out).originals = tuple(
                x for x in alive if x is not None and _is_copy_of(out, x)
            )
        return value

    def derive(self, value: Value, recipe: Recipe, first: Tensor | View, *others: Operand) -> None:
        """Makes `value` derived, if `first` is stored and each other operand stored or small."""
        operands: list[Window | Slot] = []
        anchors: list[Tensor] = []
        room = value.layout.numel * value.dtype.itemsize // _SMALL
        for operand in (first, *others):
            if isinstance(operand, Slot):
                operands.append(operand)
                continue
            view = self._find(operand)
            source = source_of(view.value) if view else None
            if view is None or source is None:
                if operand is first or isinstance(operand, View) or not _can_copy(operand, room):
                    return
                window, anchor = self.constant(operand)
                operands.append(window)
                anchors.append(anchor)
                continue
            operands.append(Window(source, view.geometry))
            anchors.extend(view.value.anchors)
            if source.speculative:  # an attention mask is large, but one copy serves all layers
                room = max(room, value.layout.numel * value.dtype.itemsize // 2)
        value.anchors = tuple({id(anchor): anchor for anchor in anchors}.values())
        fused = _fuse(value, recipe, operands)
        adopt(value, fused or Derived(recipe, operands, value.layout, value.dtype))

    def derive_later(
        self,
        value: Value,
        recipe: Recipe,
        operand: Tensor | View,
        *constants: Tensor,
        pack_operand: bool = False,
    ) -> None:
        """For a function of one large operand, which some later operator may be the first to save.

        With `pack_operand`, a saved `value` is served by packing the operand instead, for others
        to share. An operand that is much smaller than the value is kept alive for that.
        """
        view = operand if isinstance(operand, View) else self._values.view(operand)
        depth = view.value.origin.depth + 1 if view.value.origin else 0
        if depth >= _MOST_WAITING:
            return
        tensor = None
        if pack_operand and isinstance(operand, Tensor):
            smaller = 2 * view.value.layout.numel <= value.layout.numel
            tensor = Unchanged(operand, keep_alive=smaller)
        copies = [self.constant(each) for each in constants]
        value.anchors = tuple(anchor for _, anchor in copies)
        value.origin = Origin(recipe, view, tuple(window for window, _ in copies), tensor, depth)

    def fuse_norm(
        self,
        value: Value,
        x: Tensor,
        root: PackedSource | None,
        affine: tuple[Tensor | None, Tensor | None],
        dim: int,
    ) -> bool:
        """`value` is a norm of `x`, whose statistics have standardised `root`. False if it cannot.

        Unpacking then applies the norm's bias and weight in place of the statistics. They vary
        along `dim` and those that they span before it.
        """
        view = None if root is None or is_traced(x) else self._values.find(x)
        if root is None or view is None or view.value.source is not root:
            return False
        bias, weight = (None if each is None else each.detach().flatten() for each in affine)
        if weight is None:
            weight = x.new_ones(1) if bias is None else torch.ones_like(bias)
        is_small = 4 * weight.numel() * _SMALL <= x.nbytes
        if not (is_small and _fusable(value, Window(root, view.geometry))):
            return False
        table = torch.stack([torch.zeros_like(weight) if bias is None else bias, weight]).float()
        value.anchors = (table,)
        adopt(
            value,
            Fused(root, Rescaling(Slot(table), value.layout.strides[dim], is_of_normalized=True)),
        )
        return True

    def rescale(self, value: Value, x: Tensor, shift: Tensor, factor: Tensor) -> None:
        """`value` is `x * factor + shift`, by channel or by batch item and channel."""
        view = self._values.find(x)
        root = source_of(view.value) if view else None
        if view is None or root is None:
            return
        by_channel = shift.dim() == 1 or x.is_contiguous()
        fusable = _fusable(value, Window(root, view.geometry))
        if fusable and by_channel and root is fusable.root and len(fusable.root.tables) < 2:
            table = torch.stack([shift.flatten(), factor.flatten()]).float()
            value.anchors = (table,)
            inner = value.layout.strides[1] if shift.dim() == 1 else math.prod(x.shape[2:])
            return adopt(value, Fused(fusable.root, Rescaling(Slot(table), inner)))
        shape = (-1, x.shape[1]) + (1,) * (x.dim() - 2)
        self.derive(value, _AFFINE, x, factor.view(shape), shift.view(shape))

    def note_parts(self, value: Value, parts: Sequence[Tensor], dim: int) -> None:
        value.parts = Parts(tuple(map(self._values.view, parts)), dim)

    def note_repeat(self, value: Value, name: str, x: Tensor, other: Tensor) -> None:
        """Lets a second `name(x, other)` share what is stored of the first."""
        view, beside = self._values.view(x), self._values.view(other)
        key: Hashable = (
            name,
            view.geometry,
            beside.value.number,
            beside.geometry,
            value.layout,
            value.dtype,
        )
        key = _hashable(key, x)
        if key in view.value.results:
            value.twin, value.source = view.value.results[key], None
        else:
            view.value.results[key] = value

    def constant(self, x: Tensor) -> tuple[Window, Tensor]:
        """A copy, because FSDP frees weights and fused optimizers change them unannounced."""
        geometry, copies = geometry_of(x), self._values.block(x).copies
        key = _hashable((geometry.offset, geometry.runs, x.dtype), x)
        placement = geometry.without_repeats
        if key not in copies:
            layout = placement.compacted
            copy = copied(placement.of(x.detach()), layout.shape, layout.strides, x.dtype)
            copies[key] = Constant(copy), copy
        source, copy = copies[key]
        return Window(source, geometry.within_copy), copy

    def _find(self, x: Tensor | View) -> View | None:
        return x if isinstance(x, View) else self._values.find(x)


_AFFINE = Recipe(lambda x, factor, shift: x.mul_(factor).add_(shift), cost=2, is_norm=True)


def _is_copy_of(out: Tensor, x: Tensor) -> bool:
    """Whether `out` may be an elementwise function of `x`, in other memory."""
    return hint(out.numel()) == hint(x.numel()) and out.untyped_storage() is not x.untyped_storage()


def _hashable(key: Hashable, x: Tensor) -> Hashable:
    return repr(key) if is_traced(x) else key  # symbolic sizes have no hash


def _can_copy(x: Tensor, room: int) -> bool:
    once = geometry_of(x).without_repeats
    return once.numel * x.element_size() <= room and once.can_view(x)
