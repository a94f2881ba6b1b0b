"""Makes a `Packed` of a dense tensor, in the fast format or in the general one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from actnn.codec import general, noise, operators
from actnn.codec.axes import mapped
from actnn.codec.general import Layout, Values
from actnn.codec.group_widths import starts_of, widths_by_range
from actnn.codec.layout import GROUP, Axis, Rounding, code_bytes, flat, sections_of
from actnn.codec.packed import Packed


def encode(
    dense: Tensor,
    bits: int,
    seed: int,
    rounding: Rounding,
    rotate: bool,
    axes: Sequence[Axis],
    per_group: bool = False,
) -> Packed:
    """Pack into the fast format. Each axis holds a centre and a scale, in any float type."""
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


def encode_result(
    function: Callable[[Tensor], Tensor], dense: Tensor, bits: int, seed: int, rounding: Rounding
) -> Packed:
    """Return the bytes of `encode(function(dense))`, a stretch at a time."""
    whole, salt = sections_of(dense.numel(), bits), noise.replay_salt(dense.device)
    payload = dense.new_zeros(whole.end, dtype=torch.uint8)
    for start, x in Values(flat(dense), function).stretches(GROUP):
        group, at = start // GROUP, sections_of(len(x), bits)
        piece = operators.pack(x, bits, False, [], [], noise.seed_from_group(seed, group), salt)
        sections = [
            (code_bytes(start, bits), piece[: at.offsets]),
            (whole.offsets + 4 * group, piece[at.offsets : at.spans]),
            (whole.spans + 2 * group, piece[at.spans :][: (at.spans - at.offsets) // 2]),
            (whole.seed, piece[at.seed : at.seed if start else at.end]),
        ]
        for first, section in sections:
            payload[first : first + len(section)] = section
    return Packed(payload, dense.shape, dense.stride(), dense.dtype, bits, rounding, False, ())


def encode_general(
    dense: Tensor,
    bits: int | Tensor,
    seed: int,
    rounding: Rounding,
    layout: Layout,
    axes: Sequence[Axis] = (),
    function: Callable[[Tensor], Tensor] | None = None,
    table: Tensor | None = None,
) -> Packed:
    """Without a table, each group gets the grid that covers it."""
    standardized = flat(dense)
    for axis in axes:
        standardized = mapped(standardized, axis, 0, packing=True)
    values = Values(standardized, function)
    if table is None:
        table = general.covering_grids(*values.extremes(layout.group), bits, layout.zero_point)
    payload = general.pack(values, layout, bits, rounding, table, seed)
    widest = bits if isinstance(bits, int) else int(bits.max())
    described = dense.shape, dense.stride(), dense.dtype
    return Packed(payload, *described, widest, rounding, False, tuple(axes), general=layout)
