"""Packing and unpacking as the operators of a compiled graph.

The compiler takes a buffer's size to be unknown until it runs. So the controller goes on choosing
widths and seeds at every step, and one graph serves all widths, and all blocks of a model.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from actnn._torch.compiler import size_from_data
from actnn.codec.format import EXACT, WIDTHS, Scheme, Vectors, format_for
from actnn.codec.layout import Rounding, flat
from actnn.codec.operators import operator
from actnn.rules.styles import Packing
from actnn.saved import offloading
from actnn.saved.buffers import Saved
from actnn.saved.entry import Entry
from actnn.saved.sources import Codes, Context

_SCHEME = "ScalarType dtype, str rounding, SymInt[] numbers"
_NUMBERS = tuple(name for name in Scheme._fields if name not in ("dtype", "rounding"))
ENTRY = "actnn_entry"  # on the storage of a buffer
_thread = threading.local()


class Packer(Protocol):
    def pack(
        self,
        site: int,
        values: Tensor,
        scheme: Scheme,
        vectors: tuple[Vectors, Vectors],
        offloads: bool,
    ) -> Tensor | None:
        """The buffer, or None to keep the values exact."""


@contextmanager
def packing_by(packer: Packer) -> Iterator[None]:
    outer = getattr(_thread, "packer", None)
    try:
        _thread.packer = packer
        yield
    finally:
        _thread.packer = outer


def _arguments(scheme: Scheme) -> tuple[torch.dtype, str, list[Any]]:
    return scheme.dtype, scheme.rounding, [getattr(scheme, name) + 0 for name in _NUMBERS]


def _scheme(dtype: torch.dtype, rounding: Rounding, numbers: Sequence[int]) -> Scheme:
    fields: dict[str, Any] = dict(zip(_NUMBERS, numbers, strict=True))
    return Scheme(dtype=dtype, rounding=rounding, **fields)


def _unknown_buffer(values: Tensor, site: int, offloads: bool, *_: object) -> Tensor:
    device = "cpu" if offloads else values.device
    return torch.empty(size_from_data(), dtype=torch.uint8, device=device)


@operator(
    "(Tensor values, int site, bool offloads, Tensor? centres, Tensor? scales, Tensor? bias,"
    f" Tensor? weight, {_SCHEME}) -> Tensor",
    _unknown_buffer,
    torch.Tag.cudagraph_unsafe,
)
def keep(values: Tensor, site: int, offloads: bool, *rest: Any) -> Tensor:
    values, vectors, scheme = values.contiguous(), (rest[:2], rest[2:4]), _scheme(*rest[4:])
    packer: Packer | None = getattr(_thread, "packer", None)
    # There is none if the compiler keeps the values anyway, and has moved this into backward.
    buffer = packer.pack(site, values, scheme, vectors, offloads) if packer else None
    if buffer is None:
        buffer = format_for(scheme, EXACT, values.device).pack(values, 0, *vectors)
        buffer = offloading.to_host(buffer) if offloads else buffer
    return buffer


@operator(
    f"(Tensor buffer, Tensor after, Tensor? mask, int stage, {_SCHEME}) -> Tensor",
    lambda buffer, after, mask, stage, dtype, _, numbers: after.new_empty(numbers[0], dtype=dtype),
    torch.Tag.cudagraph_unsafe,
)
def rebuild(buffer: Tensor, after: Tensor, mask: Tensor | None, stage: int, *rest: Any) -> Tensor:
    if (entry := getattr(buffer.untyped_storage(), ENTRY, None)) and entry.on_read:
        entry.on_read(entry)
    scheme, buffer = _scheme(*rest), offloading.to_device(buffer, after.device)
    formats = (format_for(scheme, bits, after.device) for bits in reversed(WIDTHS))
    out = after.new_empty(scheme.elements, dtype=scheme.dtype)
    next(each for each in formats if each.nbytes == len(buffer)).unpack(buffer, out, 0, mask, stage)
    return out


class TracedCodes(Codes):
    """Codes whose width is chosen when the graph runs. Backward is not sliced there."""

    def __init__(
        self,
        dense: Tensor,
        packing: Packing,
        entry: Entry,
        site: int,
        offloads: bool,
        vectors: Sequence[Tensor | None],
    ) -> None:
        self.scheme, self.layout, self.isolates = packing.scheme, packing.layout, packing.isolates
        self.dtype, self.entries = dense.dtype, (entry,)
        given = (None if x is None else x.detach() for x in vectors)
        buffer = keep(flat(dense.detach()), site, offloads, *given, *_arguments(self.scheme))
        Saved.__init__(self, buffer)
        entry.pieces.append(weakref.ref(self))

    def unpack(
        self,
        context: Context,
        start: int,
        stop: int,
        mask: Saved | None,
        stage: int,
    ) -> Tensor:
        assert context.after is not None
        bits = mask.get() if mask else None
        return rebuild(self.buffer, context.after, bits, stage, *_arguments(self.scheme))
