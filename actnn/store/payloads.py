"""The bytes of one quantized tensor, at whatever width the controller wants, exact included.

A payload tells its own width, by its type and size. So a copy that a saved-tensor hook has made
stays readable when the original is repacked.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from actnn.codec import masks
from actnn.codec.layout import Axis, ceil_div, code_bytes, flat, sections_of
from actnn.codec.packed import Packed, encode, unpack_into
from actnn.control.entry import EXACT, TRIAL_BITS
from actnn.store.slots import Slot, Tensors
from actnn.store.styles import Prepared

_TRIAL = "actnn_trial"


def _format_of(payload: Tensor, count: int) -> tuple[int, bool]:
    """The width, and whether each group has its own."""
    if payload.dtype != torch.uint8:
        return EXACT, False
    bits, rest = divmod(payload.numel() - sections_of(count, 0).end, code_bytes(count, 1))
    return bits, rest > 0


def pack(prepared: Prepared, bits: int, seed: int, per_group: bool) -> Packed:
    dense, axes, _, rotate, rounding = prepared
    if bits != EXACT:
        return encode(dense, bits, seed, rounding, rotate, axes, per_group and 1 < bits < 8)
    described = dense.shape, dense.stride(), dense.dtype
    return Packed(flat(dense).clone(), *described, EXACT, rounding, rotate, tuple(axes))


def _repacked(packed: Packed, bits: int, seed: int, per_group: bool = False) -> Packed:
    values = packed.payload if packed.bits == EXACT else flat(packed.dequantize())
    return encode(
        values,
        bits,
        seed,
        packed.rounding,
        packed.rotated,
        packed.axes,
        per_group and 1 < bits < 8,
    )


class Codes:
    """A `Packed` with slots in place of its tensors."""

    def __init__(self, payload: Slot, tables: Sequence[tuple[Slot, int]], like: Packed) -> None:
        self._payload, self._tables, self._count = payload, tables, like.shape.numel()
        self._described = like.shape, like.strides, like.dtype
        self._format = like.rounding, like.rotated

    def packed(self, tensors: Tensors) -> Packed:
        payload = tensors[self._payload]
        if (trial := getattr(payload, _TRIAL, None)) is not None:
            return cast(Packed, trial)
        axes = tuple(Axis(tensors[slot], inner) for slot, inner in self._tables)
        bits, per_group = _format_of(payload, self._count)
        return Packed(payload, *self._described, bits, *self._format, axes, per_group)

    def is_alive(self) -> bool:
        return self._payload.tensor() is not None

    def repack(self, bits: int, seed: int, per_group: bool) -> None:
        slots = [self._payload, *(slot for slot, _ in self._tables)]
        tensors = {slot: x for slot in slots if (x := slot.tensor()) is not None}
        if len(tensors) == len(slots):
            self._payload.replace(_repacked(self.packed(tensors), bits, seed, per_group).payload)

    def disturbed(self, tensors: Tensors) -> Tensors:
        """A stand-in for the payload that reads with more noise, of `trial_variance`."""
        if self._payload not in tensors:
            return {}
        stand_in = tensors[self._payload].detach()
        vars(stand_in).update(vars(tensors[self._payload]))
        setattr(stand_in, _TRIAL, _with_more_noise(self.packed(tensors)))
        return {self._payload: stand_in}


def read_into(
    packed: Packed, rescaling: Axis | None, first: int, out: Tensor, add: bool, mask: Tensor | None
) -> None:
    """As `unpack_into`, with a last shift and factor before the sum and the mask."""
    if packed.bits != EXACT:
        if rescaling is not None:
            packed = replace(packed, axes=(rescaling, *packed.axes))
        return unpack_into(packed, first, out, add, mask)
    values = packed.payload[first : first + len(out)]
    if rescaling is not None:
        values = _rescaled(values, rescaling, first)
    (Tensor.add_ if add else Tensor.copy_)(out, values)
    if mask is not None:
        masks.apply(out, mask, 1.0, 0.0, first, in_place=True)


def _rescaled(values: Tensor, axis: Axis, first: int) -> Tensor:
    table, inner = axis
    period = inner * table.shape[1]
    lead = first % period
    periods = ceil_div(lead + len(values), period)
    if periods == 1:  # less than one item of the batch: only its own channels
        low, high = lead // inner, ceil_div(lead + len(values), inner)
        table, lead = table[:, low:high], lead % inner
    padded = values.new_empty(periods, table.shape[1], inner, dtype=torch.float32)
    result = padded.view(-1)[lead : lead + len(values)].copy_(values)
    padded.mul_(table[1, :, None]).add_(table[0, :, None])
    return result


def _with_more_noise(packed: Packed) -> Packed:
    if packed.bits == EXACT:
        return _repacked(packed, TRIAL_BITS, 0)
    if packed.rounding == "stochastic" and packed.bits > 1 and not packed.per_group:
        # Its variance depends on the values, which lie on the grid by now. A coarser one stands in.
        return _repacked(packed, packed.bits - 1, 0)
    # Subtracting the dither or not is a difference with the very variance of its noise.
    return replace(packed, rounding="stochastic" if packed.rounding == "dither" else "dither")
