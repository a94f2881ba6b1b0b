"""The bytes of one quantized tensor, at whatever width the controller wants, exact included.

A payload tells its own width, by its type and size. So a copy that a saved-tensor hook has made
stays readable when the original is repacked.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from actnn.codec.axes import finish_into, mapped
from actnn.codec.encoding import encode, encode_general
from actnn.codec.general import Layout
from actnn.codec.layout import GROUP, Axis, code_bytes, flat, sections_of
from actnn.codec.packed import Packed, unpack_into
from actnn.control.entry import EXACT, TRIAL_BITS
from actnn.control.step import Form
from actnn.store.geometry import geometry_of
from actnn.store.slots import Slot, Tensors, fetched
from actnn.store.styles import Prepared
from actnn.torch_internals import is_traced

_TRIAL = "actnn_trial"


def format_of(payload: Tensor, count: int, general: Layout | None) -> tuple[int, bool]:
    """The width, and whether each group has its own."""
    if payload.dtype != torch.uint8:
        return EXACT, False
    if general is not None:
        return (len(payload) - general.head_bytes(count)) // general.code_bytes(count, 1), False
    bits, rest = divmod(len(payload) - sections_of(count, 0).end, code_bytes(count, 1))
    return bits, rest > 0


def _layout_for(dense: Tensor, form: Form) -> Layout | None:
    if form.group_size in (None, GROUP) and form.rounding != "nearest":
        return None
    if form.group_size == "row":  # a token or a node; of images, a sample
        dims = geometry_of(dense).moving_dims
        return Layout(dense.shape[dims[-1]] if dense.dim() <= 3 else dense.stride(dims[0]))
    return Layout(dense.numel() if form.group_size == "tensor" else int(form.group_size or GROUP))


def described(prepared: Prepared, form: Form) -> Packed:
    """Its format, with the values themselves as the payload."""
    dense, axes, _, rotate, rounding, _ = prepared
    if rounding == "dither":  # else the values pile up at one end, and need what was chosen
        rounding = form.rounding or rounding
    else:
        form = Form()
    general = _layout_for(dense, form)
    return Packed(
        flat(dense),
        dense.shape,
        dense.stride(),
        dense.dtype,
        EXACT,
        rounding,
        rotate and not general,
        tuple(axes),
        general=general,
    )


def encoded(dense: Tensor, like: Packed, bits: int, seed: int, per_group: bool) -> Packed:
    if bits == EXACT:
        return replace(like, payload=flat(dense).clone(), bits=EXACT)
    if like.general is not None:
        return encode_general(dense, bits, seed, like.rounding, like.general, like.axes)
    per_group = per_group and 1 < bits < 8
    return encode(dense, bits, seed, like.rounding, like.rotated, like.axes, per_group)


def _repacked(packed: Packed, bits: int, seed: int, per_group: bool = False) -> Packed:
    values = packed.payload if packed.bits == EXACT else flat(packed.dequantize())
    return encoded(values, packed, bits, seed, per_group)


class Codes:
    """A `Packed` with slots in place of its tensors."""

    def __init__(self, payload: Slot, tables: Sequence[tuple[Slot, int]], like: Packed) -> None:
        self._payload, self._tables, self._count = payload, tables, math.prod(like.shape)
        self._described = like.shape, like.strides, like.dtype
        self._format, self._general = (like.rounding, like.rotated), like.general

    def packed(self, tensors: Tensors) -> Packed:
        payload = tensors[self._payload]
        if (trial := getattr(payload, _TRIAL, None)) is not None:
            return cast(Packed, trial)
        axes = tuple(Axis(tensors[slot], inner) for slot, inner in self._tables)
        bits, per_group = (
            (0, False) if is_traced(payload) else format_of(payload, self._count, self._general)
        )
        return Packed(
            payload, *self._described, bits, *self._format, axes, per_group, self._general
        )

    def is_alive(self) -> bool:
        return self._payload.tensor() is not None

    def repack(self, bits: int, seed: int, per_group: bool) -> None:
        slots = [self._payload, *(slot for slot, _ in self._tables)]
        tensors = {slot: x for slot in slots if (x := slot.tensor()) is not None}
        if len(tensors) == len(slots):
            self._payload.replace(
                _repacked(self.packed(fetched(tensors)), bits, seed, per_group).payload
            )

    def disturbed(self, tensors: Tensors) -> Tensors:
        """A stand-in for the payload that reads with more noise, of `trial_variance`."""
        if self._payload not in tensors:
            return {}
        stand_in = tensors[self._payload].detach()
        vars(stand_in).update(vars(tensors[self._payload]))
        setattr(stand_in, _TRIAL, _with_more_noise(self.packed(tensors)))
        return {self._payload: stand_in}


def read_into(
    packed: Packed,
    rescaling: Axis | None,
    first: int,
    out: Tensor,
    add: bool,
    mask: Tensor | None,
    stays_normalized: bool = False,
) -> None:
    """As `unpack_into`, with a last shift and factor before the sum and the mask.

    With `stays_normalized`, they apply in place of the tensor's first axis.
    """
    last = () if rescaling is None else (rescaling,)
    if packed.bits != EXACT:
        return unpack_into(packed, first, out, add, mask, last + packed.axes[stays_normalized:])
    values = packed.payload[first : first + len(out)]
    if stays_normalized:
        values = mapped(values, packed.axes[0], first, packing=True)
    finish_into(values, last, first, out, add, mask)


def _with_more_noise(packed: Packed) -> Packed:
    if packed.bits == EXACT:
        return _repacked(packed, TRIAL_BITS, 0)
    if packed.rounding == "stochastic" and packed.bits > 1 and not packed.per_group:
        # Its variance depends on the values, which lie on the grid by now. A coarser one stands in.
        return _repacked(packed, packed.bits - 1, 0)
    # Subtracting the dither or not is a difference with the very variance of its noise.
    return replace(packed, rounding="stochastic" if packed.rounding == "dither" else "dither")
