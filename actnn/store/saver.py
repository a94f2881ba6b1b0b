"""Collects what one operator call keeps for backward, storing each value once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from actnn.codec.autocast import autocast_off
from actnn.codec.layout import DTYPES, with_strides
from actnn.codec.projection import Projection
from actnn.control.entry import Entry, Kind, Size
from actnn.control.ledger import Row
from actnn.control.step import Step
from actnn.store import compiled, offloading, originals, payloads, styles, weights
from actnn.store.deferred import Deferred
from actnn.store.geometry import geometry_of
from actnn.store.recipes import Recipes, adopt, source_of
from actnn.store.saved import Kept, entries_in, token_for
from actnn.store.slots import Slot
from actnn.store.sources import COPY, Concatenated, Derived, PackedSource, Recipe, Source, Window
from actnn.store.styles import Prepared, Style
from actnn.store.values import Origin, Sentinels, Value, Values
from actnn.torch_internals import has_saved_tensor_hooks, is_ordinary

# Below this many elements, packing saves too little to pay for its time.
LEAST_ELEMENTS = 1024


def is_packable(x: Tensor) -> bool:
    return x.dtype in DTYPES and x.numel() >= LEAST_ELEMENTS


def _stored(value: Value, must_isolate: Hashable = None) -> Source | None:
    source = source_of(value)
    if source is None or source.speculative:
        return None
    if must_isolate is None:
        return source
    roots = [source] if isinstance(source, PackedSource) else source.roots
    is_isolated = not source.follows_norm and all(r.isolates == must_isolate for r in roots)
    return source if is_isolated else None


class Saver:
    def __init__(self, values: Values, step: Step, module: str, operator: str) -> None:
        self._values, self._step, self._place = values, step, (module, operator)
        self.tensors: dict[Slot, Tensor] = {}
        self.rows: list[Row] = []
        self.normalized: PackedSource | None = None  # packed by this norm's own statistics
        self.kind = Kind.PLAIN  # a rule sets it before it keeps anything
        # What PyTorch's own operator would keep, if known. The program may overwrite all else.
        self.plain_storages: set[torch.UntypedStorage] | None = None

    def reason_to_keep_exact(self, x: Tensor, style: Style = styles.by_rank) -> str:
        if weights.is_held_anyway(x):
            return "a leaf"
        if not is_packable(x):
            return "small" if x.dtype in DTYPES else str(x.dtype).removeprefix("torch.")
        kept = self._values.block(x).kept
        if kept is not None and kept.tensor() is not None:
            return "another operator keeps it"
        if self._values.sentinels(x) == Sentinels.YES:
            return "holds a mask's large values"
        geometry = geometry_of(x)
        if geometry.overlaps and (style.must_isolate or geometry.has_gaps):
            return "overlapping windows"
        once = geometry.without_repeats
        if once.numel < LEAST_ELEMENTS or not once.can_view(x):
            return "a broadcast"
        return "a computed weight" if weights.is_computed_weight(x) else ""

    def lossy(self, x: Tensor, style: Style = styles.by_rank) -> Kept:
        """Keeps an activation: by sharing or deriving it if possible, else packed."""
        if reason := self.reason_to_keep_exact(x, style):
            return self.exact(x, reason)
        return Kept(self._window(x, style, self.row(x, "shared", 0)), token_for(x))

    def linear_input(self, x: Tensor) -> Kept:
        """As `lossy`, or projected if the user wants that: only a linear reader bears its noise."""
        share = self._step.form.project
        if share is None or self.reason_to_keep_exact(x) or Recipes(self._values).is_stored(x):
            return self.lossy(x, styles.features)
        (value, geometry), row = self._values.view(x), self.row(x, "shared", 0)
        window = value.projections.get(geometry)
        if window is None or not window.source.is_alive():
            projection = Projection.of(x.shape[-1], share, self._step.next_seed())
            small = projection.down(x.detach()).contiguous()
            with autocast_off(x.device):
                root = self.packed(
                    styles.projected.prepare(small), self.entry(row, small.numel(), x.dtype)
                )
            layout = geometry_of(torch.empty(x.shape, device="meta"))
            recipe = Recipe(projection.up, overwrites=False, whole_dims=(-1,))
            source = Derived(recipe, [Window(root, root.layout)], layout, x.dtype)
            window = value.projections[geometry] = Window(source, layout)
        for slot in window.source.slots:
            self._hold(slot, row)
        return Kept(window, token_for(x))

    def operand(self, x: Tensor, style: Style = styles.by_rank) -> Kept:
        """Keeps a factor of a product. One that needs no gradient is a mask, a table or a graph."""
        if x.requires_grad or Recipes(self._values).is_stored(x):
            return self.lossy(x, style)
        return self.exact(x, "a constant")

    def exact(self, x: Tensor, reason: str = "") -> Kept:
        """Keeps `x` as it is. Weights need no reason."""
        if (
            reason
            and self._may_be_overwritten(x)
            and geometry_of(x).without_repeats.can_view(x)
            and not (x.requires_grad or weights.is_parameter(x))
        ):
            self.row(x, "exact", 8 * x.element_size(), reason)
            return self.constant(x)
        slot = Slot(x)
        self.tensors[slot] = x
        self.note_exact(x, reason or "a computed weight")
        return Kept(slot, None)

    def note_exact(self, x: Tensor, reason: str, size: int = 0) -> Row | None:
        """Accounts for a tensor that a node holds as it is. `size` is for one with no storage."""
        if weights.is_held_anyway(x):
            return None
        row = self.row(x, "exact", 8 * x.element_size(), reason)
        if is_ordinary(x):
            _count_exact(self._values, self._step, row, x)
        else:
            self._step.ledger.charge(row, self._step.ledger, size, is_own=False)
            self._step.keep_within_budget()
        return row

    def deferred(self, x: Tensor, style: Style, token: Tensor | None) -> tuple[Kept, Deferred]:
        """Keeps `x` exact until `release`. Backward reads it through `Saved.resolve`."""
        row = self.row(x, "exact", 8 * x.element_size(), "a later operator may divide by it")
        deferred = Deferred(holder := x.detach(), style, row, self._step)
        self.tensors[deferred.slot] = holder
        self._values.deferred.append(deferred)
        return Kept(deferred.slot, token), deferred

    def release(self, deferred: Deferred, style: Style | None = None) -> None:
        x, style = deferred.exact(), style or deferred.style
        if x is not None and not self.reason_to_keep_exact(x, style):
            saver, row = Saver(self._values, self._step, *self._place), deferred.row
            saver.plain_storages = set()
            row.kept, row.bits, row.reason = "shared", 0, ""
            deferred.release((saver._window(x, style, row), saver.tensors))

    def offer_output(self, value: Value) -> None:
        """If another operator keeps the output exact, that can replace all that this one keeps."""
        if not has_saved_tensor_hooks() and self.rows[0].kept in ("mask", "packed"):
            value.can_replace = tuple(self.tensors), self.rows[0]

    def constant(self, x: Tensor) -> Kept:
        """Keeps a copy of a small tensor that needs no history, which recipes will share."""
        window, _anchor = Recipes(self._values).constant(x)
        self._hold(window.source.slots[0], self.rows[-1])
        return Kept(window, None)

    def own(self, tensor: Tensor, row: Row | None = None) -> Slot:
        """Keeps a tensor that was made for backward, such as a mask."""
        slot = Slot(tensor)
        self._hold(slot, row or self.rows[-1])
        return slot

    def entry(self, row: Row, elements: int, dtype: torch.dtype) -> Entry:
        return self._step.entry(row, Size(elements, dtype.itemsize, self.kind))

    def packed(self, prepared: Prepared, entry: Entry, zeros: Slot | None = None) -> PackedSource:
        form, dense, seed = self._step.form, prepared.dense, self._step.next_seed()
        packed = payloads.described(prepared, form)
        home = dense.device if form.offload and offloading.is_worthwhile(dense) else None
        if self._step.is_traced:
            packed = compiled.packed(packed, site=seed, offloads=home is not None)
            home = None  # the compiled operators move it
        else:
            packed = payloads.encoded(dense, packed, entry.bits, seed, self.kind == Kind.UNEVEN)
        if home is not None:
            packed = replace(packed, payload=offloading.to_host(packed.payload))
        source = PackedSource(packed, zeros, prepared.isolates, entry)
        source.payload.home = home
        for slot in source.slots:
            self._hold(slot, entry.row)
        return source

    def forbid_trials(self) -> None:
        """For a backward that is not ours: it may have side effects, so it must run only once."""
        for entry in entries_in(self.tensors):
            entry.is_measurable = False

    def row(self, x: Tensor, kept: str, bits: int, reason: str = "") -> Row:
        shape = () if x.is_nested else tuple(x.shape)
        self.rows.append(Row(*self._place, shape, kept, bits, reason=reason))
        self._step.ledger.rows.append(self.rows[-1])
        return self.rows[-1]

    def _may_be_overwritten(self, x: Tensor) -> bool:
        known = self.plain_storages
        return known is not None and is_ordinary(x) and x.untyped_storage() not in known

    def _hold(self, slot: Slot, row: Row) -> None:
        tensor = slot.tensor()
        assert tensor is not None
        if slot in self.tensors:
            return
        self.tensors[slot] = tensor
        slot.holders += 1
        if self._step.is_traced:
            return
        if slot.holders == 1:
            slot.charge = self._step.ledger.charge(row, tensor, tensor.nbytes, is_own=True)
            self._step.keep_within_budget()
        elif tensor.is_cuda:  # this operator may run on another stream than the one that packed
            tensor.record_stream(torch.cuda.current_stream(tensor.device))

    def _window(self, x: Tensor, style: Style, row: Row) -> Window:
        value, geometry = self._values.view(x)
        source = _stored(value, style.must_isolate)
        if source is None:
            is_part = style.must_isolate and not geometry.is_like(value.layout)
            if is_part or not value.placement.can_view(x):
                value, geometry = self._values.add(x)
            source = self._store(value, x.detach(), style, row)
        if row.kept == "shared" and source.roots:
            row.kept = "derived"
        for root in source.roots:
            root.pinned = True
        for root in [source] if isinstance(source, PackedSource) else source.roots:
            root.entry.note_reader(self.kind)
        if isinstance(source, PackedSource):
            source.pinned |= self._may_be_overwritten(x) or has_saved_tensor_hooks()
        for slot in source.slots:
            self._hold(slot, row)
        return Window(source, geometry)

    def _store(self, value: Value, x: Tensor, style: Style, row: Row) -> Source:
        """Packs the value, or what it is made of. `x` is any view of its storage."""
        if value.origin is not None and not style.must_isolate:
            root = value.origin.view.value
            if source_of(root) is None and (operand := self._intact(value.origin)) is not None:
                self._store(root, operand.detach(), style, row)
        elif value.parts is not None and style.must_isolate in (None, styles.BY_CHANNEL):
            self._store_parts(value, value.placement.of(x), style, row)
        stored = _stored(value, style.must_isolate)
        return stored or self._pack(value, value.placement.of(x), style, row)

    def _intact(self, origin: Origin) -> Tensor | None:
        """The operand of a recipe, if it may be packed and still holds what it held then."""
        x = origin.tensor() if origin.tensor else None
        view = None if x is None else self._values.find(x)
        if x is None or view is None or view.value is not origin.view.value:
            return None
        if not view.value.placement.can_view(x):
            return None
        return None if self.reason_to_keep_exact(x) else x

    def _store_parts(self, value: Value, whole: Tensor, style: Style, row: Row) -> None:
        """Stores a concatenation by its parts, which other operators may share."""
        assert value.parts is not None
        (views, dim), value.parts = value.parts, None
        pieces = whole.split([view.geometry.shape[dim] for view in views], dim)
        windows = []
        for (part, geometry), piece in zip(views, pieces, strict=True):
            if (source := _stored(part, style.must_isolate)) is None:
                if not geometry.is_like(part.layout):
                    part = Value(geometry_of(piece).compacted, value.dtype)
                    geometry = part.layout
                source = self._pack(part, piece, style, row)
            windows.append(Window(source, geometry))
            value.anchors += part.anchors
        adopt(value, Concatenated(windows, dim, value.layout, value.dtype))

    def _pack(self, value: Value, elements: Tensor, style: Style, row: Row) -> Source:
        dense = with_strides(elements, value.layout.strides)
        with autocast_off(dense.device):
            prepared = style.prepare(dense)
        reordered = not geometry_of(prepared.dense).at(0).is_like(value.layout)
        has_zeros = value.zeros is not None and value.zeros.tensor() is not None and not reordered
        entry = self.entry(row, dense.numel(), dense.dtype)
        packed = self.packed(prepared, entry, value.zeros if has_zeros else None)
        if reordered:
            value.source = Derived(COPY, [Window(packed, packed.layout)], value.layout, value.dtype)
        else:
            value.source, value.packed = packed, (packed, row)
            self.normalized = packed if prepared.is_normalized and packed.tables else None
        return value.source


def _count_exact(values: Values, step: Step, row: Row, x: Tensor) -> None:
    """Accounts for a node that holds `x` as it is."""
    originals.note_kept(values, x, f"kept exact elsewhere: {row.reason}")
    block, storage = values.block(x), x.untyped_storage()
    if not (block.counted_after or step.is_traced):
        block.counted_after = True
        step.ledger.charge(row, storage, storage.nbytes(), is_own=False)
        step.keep_within_budget()


def settle_deferred(values: Values) -> None:
    """At the end of a scope, what no operator has released stays exact."""
    for deferred in values.deferred:
        if deferred.is_output:  # what is done to it outside cannot be seen
            deferred.restore()
        if (x := deferred.exact()) is not None:
            _count_exact(values, deferred.step, deferred.row, x)
    values.deferred.clear()
