"""Packing and unpacking as the operators of a compiled graph.

The compiler takes a payload's size to be unknown until it runs. So the controller goes on choosing
widths and seeds at every step, and one graph serves all widths, and all blocks of a model.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from actnn.codec.general import Layout
from actnn.codec.layout import Axis
from actnn.codec.operators import operator
from actnn.codec.packed import Packed
from actnn.control.entry import EXACT
from actnn.store import offloading, payloads
from actnn.store.slots import Slot
from actnn.torch_internals import size_from_data

# In a traced backward, a number from the gradient. Every unpacking waits for it, or the compiler
# would be free to do them all at the start.
AFTER = Slot(torch.empty(0))
_FORMAT = "Tensor[] tables, SymInt[] inners, str rounding, bool rotated, SymInt group"
_thread = threading.local()


class Packer(Protocol):
    def pack(self, site: int, values: Packed, offloads: bool) -> Tensor | None:
        """The payload, or None to keep the values exact."""


@contextmanager
def packing_by(packer: Packer) -> Iterator[None]:
    outer = getattr(_thread, "packer", None)
    try:
        _thread.packer = packer
        yield
    finally:
        _thread.packer = outer


def sign_of_arrival(grad: Tensor) -> Tensor:
    return grad[(0,) * grad.dim()].isnan()


def _format_of(packed: Packed) -> tuple[Any, ...]:
    tables, inners = [axis.table for axis in packed.axes], [axis.inner for axis in packed.axes]
    return (
        tables,
        inners,
        packed.rounding,
        packed.rotated,
        packed.general.group if packed.general else 0,
    )


def _from_format(payload: Tensor, count: int, dtype: torch.dtype, described: Any) -> Packed:
    tables, inners, rounding, rotated, group = described
    axes = tuple(
        Axis(table.contiguous(), inner) for table, inner in zip(tables, inners, strict=True)
    )
    general = Layout(group) if group else None
    shape = torch.Size([count])
    return Packed(payload, shape, (1,), dtype, EXACT, rounding, rotated, axes, general=general)


def _unknown_payload(values: Tensor, site: int, offloads: bool, *_: object) -> Tensor:
    device = "cpu" if offloads else values.device
    return torch.empty(size_from_data(), dtype=torch.uint8, device=device)


@operator(
    f"(Tensor values, int site, bool offloads, {_FORMAT}) -> Tensor",
    _unknown_payload,
    torch.Tag.cudagraph_unsafe,
)
def keep(values: Tensor, site: int, offloads: bool, *described: Any) -> Tensor:
    exact = _from_format(values.contiguous(), len(values), values.dtype, described)
    packer: Packer | None = getattr(_thread, "packer", None)
    # There is none if the compiler keeps the values anyway, and has moved this into backward.
    payload = packer.pack(site, exact, offloads) if packer else None
    if payload is None:
        payload = (offloading.to_host if offloads else torch.clone)(exact.payload)
    return payload.view(torch.uint8)


@operator(
    "(Tensor payload, Tensor after, SymInt count, ScalarType dtype, Tensor? mask,"
    f" Tensor? rescaling, SymInt inner, {_FORMAT}) -> Tensor",
    lambda payload, after, count, dtype, *_: after.new_empty(count, dtype=dtype),
    torch.Tag.cudagraph_unsafe,
)
def rebuild(
    payload: Tensor,
    after: Tensor,
    count: int,
    dtype: torch.dtype,
    mask: Tensor | None,
    rescaling: Tensor | None,
    inner: int,
    *described: Any,
) -> Tensor:
    payload, out = offloading.to_device(payload, after.device), after.new_empty(count, dtype=dtype)
    packed = _from_format(payload, count, dtype, described)
    if len(payload) == out.nbytes:
        packed = replace(packed, payload=payload.view(dtype))
    else:
        bits, per_group = payloads.format_of(payload, count, packed.general)
        packed = replace(packed, bits=bits, per_group=per_group)
    axis = None if rescaling is None else Axis(rescaling.contiguous(), inner)
    payloads.read_into(packed, axis, 0, out, False, mask)
    return out


def packed(exact: Packed, site: int, offloads: bool) -> Packed:
    return replace(exact, payload=keep(exact.payload, site, offloads, *_format_of(exact)))


def rebuilt(packed: Packed, rescaling: Axis | None, mask: Tensor | None, after: Tensor) -> Tensor:
    table, inner = rescaling or (None, 0)
    described = math.prod(packed.shape), packed.dtype, mask, table, inner
    return rebuild(packed.payload, after, *described, *_format_of(packed))
