"""Lets an original that some operator keeps anyway stand in for its packed copy."""

from __future__ import annotations

from torch import Tensor

from actnn.codec.layout import with_strides
from actnn.store.sources import PackedSource, Slot, Tensors, Window
from actnn.store.values import Value, Values
from actnn.torch_internals import version_of

# It rides on the payload, so that it is freed when the payload would have been.
_ATTRIBUTE = "actnn_original"


def note_kept(values: Values, x: Tensor, reason: str) -> None:
    """Records that a node holds `x`, and with it all of its storage."""
    block = values.block(x)
    if block.kept is None or block.kept.tensor() is None:
        block.kept = Slot(x)
    for value in block.values:
        _replace(value, x, reason)
        # log(p + eps) divides by what it keeps, and p's own backward must multiply that out.
        while value.origin is not None:
            value = value.origin.view.value
            _keep_if_fragile(value, "a later operator may divide by it")


def keep_escaping(values: Values) -> None:
    """Fragile values that outlive the scope stay exact: what is done to them cannot be seen."""
    for block in values.live_blocks():
        for value in block.values:
            _keep_if_fragile(value, "probabilities that leave the scope")


def _keep_if_fragile(value: Value, reason: str) -> None:
    x = value.fragile() if value.fragile else None
    if x is not None and value.packed is not None:
        row = value.packed[1]
        _replace(value, x, reason)
        row.kept, row.bits, row.reason = "exact", 8 * x.element_size(), reason
        row.bytes_after += x.nbytes


def _replace(value: Value, x: Tensor, reason: str) -> None:
    if value.packed is None or x.dtype != value.dtype:
        return
    (source, row), value.packed = value.packed, None
    payload = source.payload.tensor()
    if payload is None:
        return
    original = value.placement.of(x.detach())
    setattr(payload, _ATTRIBUTE, (original, version_of(original)))
    if not source.pinned:
        for slot in (source.payload, *(slot for slot, _ in source.tables)):
            if (tensor := slot.tensor()) is not None:
                row.bytes_after -= tensor.nbytes
                tensor.data = tensor.new_empty(0)
        source.payload.retire()
        row.kept, row.bits, row.reason = "shared", 0, reason


def has_original(source: PackedSource, tensors: Tensors) -> bool:
    return hasattr(tensors[source.payload], _ATTRIBUTE)


def read_original(window: Window, tensors: Tensors) -> Tensor | None:
    source = window.source
    if not isinstance(source, PackedSource):
        return None
    payload = tensors[source.payload]
    original, version = getattr(payload, _ATTRIBUTE, (None, 0))
    if original is None:
        return None
    if version_of(original) != version:
        if payload.numel():
            return None
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(original.shape)} is at version "
            f"{version_of(original)}; expected version {version} instead"
        )
    dense = with_strides(original, source.layout.strides)
    shape, strides, offset = window.geometry
    return dense.as_strided(shape, strides, dense.storage_offset() + offset)
