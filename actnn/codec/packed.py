"""`Packed`, a tensor in a few bits, and `quantize`, which makes one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor

from actnn.codec import noise, operators
from actnn.codec.group_widths import starts_of, widths_by_range
from actnn.codec.layout import DTYPES, Axis, densified, flat, is_dense, sections_of
from actnn.codec.standardize import along_dimension

FORMAT_VERSION = 1
Rounding = Literal["dither", "stochastic"]

_unseeded_calls = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """A quantized tensor. Made by `actnn.quantize`; `torch.save` and `torch.load` keep it."""

    payload: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    bits: int
    rounding: Rounding
    rotated: bool
    axes: tuple[Axis, ...]
    per_group: bool = False  # the payload ends with a width for each group

    @property
    def nbytes(self) -> int:
        """All the bytes that it holds: codes, ranges, seed and channel statistics."""
        return self.payload.nbytes + sum(axis.table.nbytes for axis in self.axes)

    def dequantize(self) -> Tensor:
        """The values, with the shape, strides, dtype and device of the original."""
        out = self.payload.new_empty_strided(self.shape, self.strides, dtype=self.dtype)
        if not is_dense(out):
            raise ValueError(f"damaged Packed: strides {self.strides} do not fit {self.shape}")
        unpack_into(self, 0, flat(out))
        return out

    def __repr__(self) -> str:
        return f"Packed({tuple(self.shape)}, {self.dtype}, bits={self.bits}, nbytes={self.nbytes})"

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"version": FORMAT_VERSION, "axes": [tuple(axis) for axis in self.axes]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != FORMAT_VERSION:
            raise ValueError(
                f"this Packed has format version {state.get('version')!r}, and this actnn reads "
                f"version {FORMAT_VERSION}; upgrade actnn"
            )
        self.__dict__.update({f.name: state[f.name] for f in fields(self) if f.name in state})
        self.__dict__["axes"] = tuple(Axis(*axis) for axis in state["axes"])


Packed.__module__ = "actnn"  # saved files name the class, and must outlive any move of this file
torch.serialization.add_safe_globals([Packed])


def encode(
    dense: Tensor,
    bits: int,
    seed: int,
    rounding: Rounding,
    rotate: bool,
    axes: Sequence[Axis],
    per_group: bool = False,
) -> Packed:
    """Packs a dense tensor. Each axis holds a centre and a scale, in any float type."""
    tables = [axis.table.to(torch.float32, copy=True) for axis in axes]
    for table in tables:
        table[1].reciprocal_()
    inners, salt = [axis.inner for axis in axes], noise.replay_salt(dense.device)
    values, how = flat(dense), (rotate, tables, inners, seed, salt)
    if per_group and len(values):
        widths = widths_by_range(operators.pack(values, 1, *how), len(values), 1, bits)
        payload = torch.cat([operators.pack(values, bits, *how, starts_of(widths)), widths])
    else:
        payload = operators.pack(values, bits, *how)
    described = dense.shape, dense.stride(), dense.dtype
    return Packed(payload, *described, bits, rounding, rotate, tuple(axes), per_group)


def unpack_into(
    packed: Packed, first: int, out: Tensor, add: bool = False, mask: Tensor | None = None
) -> None:
    """Fills `out`, or adds to it, in memory order from `first`, which begins a group.

    `mask` covers the whole tensor, and zeroes the result where it is clear.
    """
    tables = [axis.table.float() for axis in packed.axes]
    inners = [axis.inner for axis in packed.axes]
    style = packed.bits, packed.rounding == "dither", packed.rotated, tables, inners
    payload, count, starts = packed.payload, packed.shape.numel(), None
    if packed.per_group:
        end = sections_of(count, packed.bits).end
        payload, starts = payload[:end], starts_of(payload[end:])
    operators.unpack(payload, count, *style, first, add, mask, out, starts)


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def quantize(
    x: Tensor,
    bits: int,
    *,
    seed: int | None = None,
    rounding: Rounding = "dither",
    channel_dim: int | None = None,
    rotate: bool = False,
    per_group: bool = False,
) -> Packed:
    """Packs `x` into codes of `bits` bits, without bias.

    Args:
        x: float32, bfloat16 or float16, of any shape and strides.
        bits: 1 to 8.
        seed: fixes the rounding noise. By default every call has new noise, which follows from
            `torch.manual_seed` but draws nothing from torch's random streams.
        rounding: "dither" has half the variance on dense values; "stochastic" keeps the least
            value of each group exact, which suits zeros and probabilities.
        channel_dim: centre and scale each slice along this dimension first.
        rotate: spread outliers over blocks of 64 with a random Hadamard rotation first.
        per_group: give groups with a wide range more bits and others fewer, `bits` on average.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be float32, bfloat16 or float16, not {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x must be a dense tensor, not a sparse or nested one")
    if not 1 <= whole_number("bits", bits) <= 8:
        raise ValueError(f"bits must be from 1 to 8, not {bits}")
    if rounding not in ("dither", "stochastic"):
        raise ValueError(f'rounding must be "dither" or "stochastic", not {rounding!r}')
    for name, flag in (("rotate", rotate), ("per_group", per_group)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if (
        channel_dim is not None
        and not -x.dim() <= whole_number("channel_dim", channel_dim) < x.dim()
    ):
        raise ValueError(f"channel_dim {channel_dim} is no dimension of shape {tuple(x.shape)}")
    if seed is None:
        seed = noise.scramble(torch.initial_seed(), next(_unseeded_calls))
    else:
        seed = noise.scramble(whole_number("seed", seed))
    dense = densified(x.detach())
    axes = [along_dimension(dense, channel_dim)] if channel_dim is not None and x.numel() else []
    return encode(dense, int(bits), seed, rounding, rotate, axes, per_group)
