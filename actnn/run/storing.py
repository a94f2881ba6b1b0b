"""Carries out the instructions of a plan that store a value: pack, derive, join and share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actnn._torch.dispatch import is_traced
from actnn.codec.format import EXACT, NO_VECTORS, format_for
from actnn.codec.geometry import Geometry, geometry_of
from actnn.codec.layout import GROUP, copied, with_strides
from actnn.codec.projection import Projection
from actnn.plan.actions import Derive, Instruction, Join, Pack, PackOperand, Share
from actnn.rules import styles
from actnn.rules.rule import Computed, Pieces, Prepared, Reader
from actnn.rules.styles import Packing, Style
from actnn.run.activations import Activation, Memories, View
from actnn.run.step import Form, Step
from actnn.run.tapes import Cursor
from actnn.run.usage import Row
from actnn.saved.derived import COPY, Concatenated, Derived, Recipe, derived
from actnn.saved.entry import Size
from actnn.saved.reading import Kept
from actnn.saved.sources import Constant, Source, Window
from actnn.tape import Kind

# For one read of one call: the step, its row, the reader's kind, the reader, the call's tensors,
# and its extras.
Job = tuple[Step, Row, Kind, Reader, Sequence[Tensor], Any]


def packing_for(style: Style, layout: Geometry, dtype: torch.dtype, form: Form) -> Packing:
    """The style's, with the group size and the rounding that the user has chosen."""
    packing = style.prepare(layout, dtype, *style.parameters)
    scheme, size, layout = packing.scheme, form.group_size, packing.layout
    # Where a style has its own rounding, the values pile up at one end and need it.
    if scheme.rounding != "dither" or (size is None and form.rounding is None):
        return packing
    if size == "row":  # a token or a node; of images, a sample
        dims = layout.moving_dims
        group = layout.shape[dims[-1]] if len(layout.shape) <= 3 else layout.strides[dims[0]]
    elif size in (None, GROUP):
        group = GROUP if form.rounding == "nearest" else 0
    else:
        group = layout.numel if size == "tensor" else int(size or 0)
    rounding = form.rounding or scheme.rounding
    scheme = scheme._replace(rounding=rounding, group=group, rotate=scheme.rotate and not group)
    return packing._replace(scheme=scheme)


def follow(instruction: Instruction, numbered: Sequence[Any]) -> None:
    """For those that touch no tensor. `numbered` has the activations of the tape."""
    if (activation := numbered[instruction.number or 0]) is None:
        return  # the result was of a kind that is never stored
    if type(instruction) is Derive:
        origin, layout = activation.origin, activation.layout
        windows = [(each.source, geometry) for each, geometry in origin.operands]
        activation.source = derived(
            origin.rule.recipe, windows, layout, activation.dtype, origin.mask
        )
        activation.stored, activation.origin = instruction.stored, None
    elif type(instruction) is Share:
        twin = numbered[instruction.twin]
        activation.source, activation.stored = twin.source, twin.stored


def copy_of(
    x: Tensor, memories: Memories, step: Step, row: Row | None
) -> tuple[Constant, Geometry]:
    """A copy, because FSDP frees weights and fused optimizers change them unannounced."""
    geometry, traced = geometry_of(x), is_traced(x)
    key: Any = geometry.offset, geometry.runs, x.dtype
    key = repr(key) if traced else key  # symbolic sizes have no hash
    copies: dict[Any, Constant] = {}
    if not x.is_inference():
        memory = memories.of(x)
        copies = memory.copies = memory.copies or copies
    if (constant := copies.get(key)) is None:
        placement = geometry.without_repeats
        layout = placement.compacted
        if geometry is layout and not traced:
            dense = x.detach().clone()
        else:
            dense = copied(placement.of(x.detach()), layout.shape, layout.strides, x.dtype)
        constant = copies[key] = Constant(dense, layout)
        step.hold(constant, row)
    return constant, geometry.within_copy


def store(
    job: Job,
    instructions: Sequence[Instruction],
    x: Tensor,
    view: View,
    cursor: Cursor,
    memories: Memories,
) -> View:
    """Stores `x`, which is `view`, and returns the view that it is afterwards."""
    activation, geometry = view
    for each in instructions:
        if type(each) is Pack:
            if each.number is None:
                whole = geometry_of(x)
                activation = memories.of(x).add(Activation(whole.without_repeats, x.dtype))
                geometry = whole.within_copy
            is_whole = geometry is activation.layout
            _pack(job, activation, x if is_whole else activation.placement.of(x.detach()))
            activation.stored = each.stored
        elif type(each) is PackOperand:
            operand, tensor = cursor.activations[each.number], activation.origin.first()  # type: ignore[union-attr,misc]
            assert tensor is not None
            _pack(job, operand, operand.placement.of(tensor.detach()))
            operand.stored = each.stored
        elif type(each) is Join:
            _join(job, activation, activation.placement.of(x.detach()), each)
        else:
            follow(each, cursor.activations)
    return activation, geometry


def _prepare(job: Job, layout: Geometry, dtype: torch.dtype) -> Prepared:
    step, _, kind, reader, *_ = job
    packing = packing_for(reader.style, layout, dtype, step.form)
    is_as_it_lies = packing.layout is layout or packing.layout.is_like(layout)
    size = Size(layout.numel, dtype.itemsize, kind)
    reader.prepared = prepared = Prepared(layout, dtype, packing, is_as_it_lies, size, {})
    return prepared


def _pack(job: Job, activation: Activation, elements: Tensor) -> Source:
    step, row, _, reader, tensors, extras = job
    prepared, layout = reader.prepared, activation.layout
    if prepared is None or prepared.layout is not layout or prepared.dtype is not activation.dtype:
        prepared = _prepare(job, layout, activation.dtype)
    packing, axis, affine = prepared.packing, NO_VECTORS, NO_VECTORS
    if not (prepared.is_as_it_lies and activation.placement.is_dense):
        elements = with_strides(elements.detach(), packing.layout.strides)
    if packing.clean:
        elements = packing.clean(elements.detach())
    if packing.axis:
        axis = packing.axis(elements, extras)
        if packing.scheme.affine_channels:
            bias, weight = reader.affine
            affine = (
                tensors[bias.position] if bias else None,
                tensors[weight.position] if weight else None,
            )
    entry = step.entry(row, prepared.size)
    source: Source
    source = codes = step.pack(elements, packing, prepared.formats, entry, row, axis, affine)
    if prepared.is_as_it_lies:
        codes.zeros, activation.packed = activation.zeros, (codes, row)
        is_at_hand = not step.is_traced and codes.fetch is None
        if entry.bits == EXACT and activation.maker and codes.zeros and is_at_hand:
            codes.imply_mask()
    else:
        source = Derived(COPY, [(codes, packing.layout)], layout, activation.dtype)
    activation.source, activation.origin = source, None
    return source


def _join(job: Job, activation: Activation, whole: Tensor, join: Join) -> None:
    """Stores a concatenation by its parts, which other operators may share."""
    assert activation.origin is not None
    parts, dim = activation.origin.operands, activation.origin.rule.dim
    pieces, windows = whole.split([geometry.shape[dim] for _, geometry in parts], dim), []
    for (part, geometry), piece, pack in zip(parts, pieces, join.parts, strict=True):
        assert isinstance(part, Activation)
        if pack is not None:
            if pack.number is None:
                part = Activation(geometry_of(piece).compacted, activation.dtype)
                geometry = part.layout
            _pack(job, part, with_strides(piece, part.layout.strides))
            part.stored = pack.stored
        assert part.source is not None
        windows.append((part.source, geometry))
    activation.source = Concatenated(windows, dim, activation.layout, activation.dtype)
    activation.stored, activation.origin = join.stored, None


def project(step: Step, row: Row, x: Tensor, view: View) -> Window:
    """Only a linear reader bears a projection's noise, so the value does not count as stored."""
    (activation, geometry), share = view, step.form.project
    assert share is not None
    known = activation.projections = activation.projections or {}
    if geometry not in known:
        projection = Projection.of(x.shape[-1], share, step.next_seed())
        small = projection.down(x.detach()).contiguous()
        job = step, row, Kind.PLAIN, Reader(styles.projected), (), ()
        root = _pack(job, Activation(geometry_of(small), x.dtype), small)
        layout, recipe = geometry.ordered(()), Recipe(projection.up, False, (-1,))
        known[geometry] = Derived(recipe, [(root, root.layout)], layout, x.dtype), layout
    return known[geometry]


def pack_pieces(step: Step, row: Row, kind: Kind, pieces: Pieces) -> list[Kept]:
    """All at one width."""
    entry, kept = step.entry(row, Size(pieces.elements, pieces.dtype.itemsize, kind)), []
    for dense in pieces.tensors:
        if entry.bits == EXACT:
            dense = dense.to(pieces.dtype)
        packing = packing_for(pieces.style, geometry_of(dense), dense.dtype, step.form)
        axis = packing.axis(dense, ()) if packing.axis else NO_VECTORS
        kept.append(Kept(step.pack(dense, packing, {}, entry, row, axis), packing.layout, None))
        del dense
    return kept


def pack_computed(step: Step, row: Row, kind: Kind, computed: Computed) -> list[Kept]:
    inputs, formula, layout, exact_dtype, style = computed
    entry = step.entry(row, Size(layout.numel, exact_dtype.itemsize, kind))
    packing = packing_for(
        style, layout, exact_dtype if entry.bits == EXACT else torch.float32, step.form
    )
    format = format_for(packing.scheme, entry.bits, inputs[0].device)
    buffer = format.pack_formula(inputs, formula, step.next_seed())
    return [Kept(step.adopt(buffer, format, packing, entry, row), layout, None)]
