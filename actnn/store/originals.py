"""Lets a tensor that some operator keeps anyway stand in for what was packed in its place."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from actnn.codec.layout import flat, with_strides
from actnn.control.ledger import Row
from actnn.store.slots import Slot, Tensors
from actnn.store.sources import PackedSource, Window
from actnn.store.values import Value, Values
from actnn.torch_internals import is_traced, version_of

# They ride on a payload, so that they are freed when the payload would have been.
_ORIGINAL, _OUTPUT = "actnn_original", "actnn_output"


def note_kept(values: Values, x: Tensor, reason: str) -> None:
    """Records that a node holds `x`, and with it all of its storage."""
    block = values.block(x)
    if block.kept is None or block.kept.tensor() is None:
        block.kept = Slot(x)
    for value in block.lent:  # unless pinned, PyTorch's own readers would rely on this memory too
        if value.dtype == x.dtype and value.packed and not value.packed[0].pinned:
            _replace_packed(value, x, reason)
    for value in block.values:
        for deferred in value.deferred:  # it may be the logarithm or the root that was feared
            deferred.restore()
        if value.dtype == x.dtype and value.placement.can_view(x):
            _replace_packed(value, x, reason)
            _replace_by_output(value, x, reason)


def _attach(slot: Slot, name: str, value: Value, x: Tensor) -> None:
    if (carrier := slot.tensor()) is not None:
        original = value.placement.of(x.detach())
        setattr(carrier, name, (original, version_of(original)))


def _drop(slots: Iterable[Slot], row: Row, reason: str) -> None:
    for slot in slots:
        slot.retire()
    row.kept, row.bits, row.reason, row.key = "shared", 0, reason, ""


def _replace_packed(value: Value, x: Tensor, reason: str) -> None:
    if value.packed is not None:
        (source, row), value.packed = value.packed, None
        _attach(source.payload, _ORIGINAL, value, x)
        if not source.pinned:
            if source.zeros is not None:  # the original has its zeros in place
                source.zeros.holders -= source.payload.holders
            _drop((source.payload, *(slot for slot, _ in source.tables)), row, reason)


def _replace_by_output(value: Value, x: Tensor, reason: str) -> None:
    if value.can_replace is not None:
        (slots, row), value.can_replace = value.can_replace, None
        if all(slot.holders == 1 for slot in slots):
            _attach(slots[0], _OUTPUT, value, x)
            _drop(slots, row, reason)


def _attached(carrier: Tensor, name: str) -> Tensor | None:
    original, version = getattr(carrier, name, (None, 0))
    if original is None or version_of(original) == version:
        return original
    if is_traced(carrier) or carrier.numel():
        return None
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {tuple(original.shape)} is at version "
        f"{version_of(original)}; expected version {version} instead"
    )


def has_original(source: PackedSource, tensors: Tensors) -> bool:
    return hasattr(tensors[source.payload], _ORIGINAL)


def read_original(window: Window, tensors: Tensors) -> Tensor | None:
    source = window.source
    if not isinstance(source, PackedSource):
        return None
    if (original := _attached(tensors[source.payload], _ORIGINAL)) is None:
        return None
    dense = with_strides(original, source.layout.strides)
    if is_traced(dense):
        return window.geometry.within(flat(dense))
    shape, strides, offset = window.geometry
    return dense.as_strided(shape, strides, dense.storage_offset() + offset)


def read_output(tensors: Tensors) -> Tensor | None:
    """An operator's own output, if that has replaced all that it kept."""
    return _attached(next(iter(tensors.values())), _OUTPUT)
