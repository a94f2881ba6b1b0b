"""Collects what one operator call keeps for backward, storing each value once."""

from __future__ import annotations

from torch import Tensor

from actnn.codec.layout import DTYPES, with_strides
from actnn.codec.packed import encode
from actnn.control.ledger import Row
from actnn.control.step import Step
from actnn.store import originals, styles, weights
from actnn.store.geometry import geometry_of
from actnn.store.recipes import Recipes, adopt, source_of
from actnn.store.saved import Kept, token_for
from actnn.store.sources import COPY, Concatenated, Derived, PackedSource, Slot, Source, Window
from actnn.store.styles import Prepared, Style
from actnn.store.values import Sentinels, Value, Values
from actnn.torch_internals import has_saved_tensor_hooks, is_ordinary

# Below this many elements, packing saves too little to pay for its time.
LEAST_ELEMENTS = 1024


def is_packable(x: Tensor) -> bool:
    return x.dtype in DTYPES and x.numel() >= LEAST_ELEMENTS


class Saver:
    def __init__(self, values: Values, step: Step, module: str, operator: str) -> None:
        self._values, self._step, self._place = values, step, (module, operator)
        self.tensors: dict[Slot, Tensor] = {}
        self.rows: list[Row] = []

    def lossy(self, x: Tensor, style: Style = styles.by_rank) -> Kept:
        """Keeps an activation: by sharing or deriving it if possible, else packed."""
        if reason := self.reason_to_keep_exact(x):
            return self.exact(x, reason)
        value, geometry = self._values.view(x)
        row = self.row(x, "shared", 0)
        source = self._stored(value) or self._store(value, x.detach(), style, row)
        if row.kept == "shared" and source.roots:
            row.kept = "derived"
        for root in source.roots:
            root.pinned = True
        if isinstance(source, PackedSource) and has_saved_tensor_hooks():
            source.pinned = True
        for slot in source.slots:
            self._hold(slot, row)
        return Kept(Window(source, geometry), token_for(x))

    def operand(self, x: Tensor, style: Style = styles.by_rank) -> Kept:
        """Keeps a factor of a product. One that needs no gradient is a mask, a table or a graph."""
        if x.requires_grad or Recipes(self._values).is_stored(x):
            return self.lossy(x, style)
        return self.exact(x, "a constant")

    def exact(self, x: Tensor, reason: str = "") -> Kept:
        """Keeps `x` itself, as PyTorch would. Weights need no reason."""
        slot = Slot(x)
        self.tensors[slot] = x
        self.note_exact(x, reason or "a computed weight")
        return Kept(slot, None)

    def note_exact(self, x: Tensor, reason: str, size: int = 0) -> Row | None:
        """Accounts for a tensor that a node holds as it is. `size` is for one with no storage."""
        if weights.is_held_anyway(x):
            return None
        if is_ordinary(x):
            originals.note_kept(self._values, x, f"kept exact elsewhere: {reason}")
            block = self._values.block(x)
            size = 0 if block.counted_after else x.untyped_storage().nbytes()
            block.counted_after = True
        row = self.row(x, "exact", 8 * x.element_size(), reason)
        row.bytes_after = size
        return row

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

    def packed(self, prepared: Prepared, row: Row, zeros: Slot | None = None) -> PackedSource:
        dense, axes, rotate, rounding = prepared
        packed = encode(dense, self._step.bits, self._step.next_seed(), rounding, rotate, axes)
        source = PackedSource(packed, zeros)
        for slot in source.slots:
            self._hold(slot, row)
        row.kept, row.bits = "packed", packed.bits
        return source

    def row(self, x: Tensor, kept: str, bits: int, reason: str = "") -> Row:
        self.rows.append(
            Row(*self._place, () if x.is_nested else tuple(x.shape), kept, bits, 0, 0, reason)
        )
        self._step.ledger.rows.append(self.rows[-1])
        return self.rows[-1]

    def _hold(self, slot: Slot, row: Row) -> None:
        tensor = slot.tensor()
        assert tensor is not None
        self.tensors[slot] = tensor
        if not slot.counted:
            slot.counted = True
            row.bytes_after += tensor.nbytes

    def reason_to_keep_exact(self, x: Tensor) -> str:
        if weights.is_held_anyway(x):
            return "a leaf"
        if not is_packable(x):
            return "small" if x.dtype in DTYPES else str(x.dtype).removeprefix("torch.")
        kept = self._values.block(x).kept
        if kept is not None and kept.tensor() is not None:
            return "another operator keeps it"
        if self._values.sentinels(x) == Sentinels.YES:
            return "holds a mask's large values"
        if self._values.view(x).value.layout.numel < LEAST_ELEMENTS:
            return "a broadcast"
        return "a computed weight" if weights.is_computed_weight(x) else ""

    @staticmethod
    def _stored(value: Value) -> Source | None:
        source = source_of(value)
        return None if source is None or source.speculative else source

    def _store(self, value: Value, x: Tensor, style: Style, row: Row) -> Source:
        """Packs the value, or what it is made of. `x` is any view of its storage."""
        operand = value.origin.tensor() if value.origin and value.origin.tensor else None
        if value.origin and operand is not None and source_of(value.origin.view.value) is None:
            if not self.reason_to_keep_exact(operand):
                self._store(value.origin.view.value, operand.detach(), style, row)
        elif value.parts is not None:
            self._store_parts(value, value.placement.of(x), style, row)
        return self._stored(value) or self._pack(value, value.placement.of(x), style, row)

    def _store_parts(self, value: Value, whole: Tensor, style: Style, row: Row) -> None:
        """Stores a concatenation by its parts, which other operators may share."""
        assert value.parts is not None
        (views, dim), value.parts = value.parts, None
        pieces = whole.split([view.geometry.shape[dim] for view in views], dim)
        windows = []
        for (part, geometry), piece in zip(views, pieces, strict=True):
            if (source := self._stored(part)) is None:
                if not geometry.is_like(part.layout) or part.dtype != value.dtype:
                    part = Value(geometry_of(piece).compacted(), value.dtype)
                    geometry = part.layout
                source = self._pack(part, piece, style, row)
            windows.append(Window(source, geometry))
            value.anchors += part.anchors
        adopt(value, Concatenated(windows, dim, value.layout, value.dtype))

    def _pack(self, value: Value, elements: Tensor, style: Style, row: Row) -> Source:
        dense = with_strides(elements, value.layout.strides)
        prepared = style(dense)
        reordered = prepared.dense.stride() != dense.stride()
        has_zeros = value.zeros is not None and value.zeros.tensor() is not None and not reordered
        packed = self.packed(prepared, row, value.zeros if has_zeros else None)
        if reordered:
            value.source = Derived(COPY, [Window(packed, packed.layout)], value.layout, value.dtype)
        else:
            value.source, value.packed = packed, (packed, row)
        return value.source
