"""The payload of the general format: any group size, 1 to 16 bits, any rounding, zero points."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from actnn.codec import noise, operators
from actnn.codec.group_widths import starts_of
from actnn.codec.layout import Grids, Rounding, ceil_div

STRETCH = 2**18  # of values that are computed on the way
_LEAST_STEP = torch.finfo(torch.float32).tiny  # its reciprocal is finite


class Values(NamedTuple):
    """Flat values, perhaps under a function that is never applied to all of them at once."""

    flat: Tensor
    function: Callable[[Tensor], Tensor] | None = None

    def stretches(self, unit: int) -> Iterator[tuple[int, Tensor]]:
        """Yield stretches that are some whole units, or lie within one. The last may be short."""
        count = len(self.flat)
        size = STRETCH if self.function else max(count, unit)
        block = max(unit, size - size % unit)
        for first in range(0, count, block):
            for start in range(first, min(first + block, count), size):
                x = self.flat[start : min(start + size, first + block)]
                yield start, self.function(x) if self.function else x

    def extremes(self, group: int) -> tuple[Tensor, Tensor]:
        low = self.flat.new_full((ceil_div(len(self.flat), group),), torch.inf, dtype=torch.float32)
        high = -low
        for start, x in self.stretches(group):
            whole = len(x) // group * group
            for at, rows in ((start, x[:whole].view(-1, group)), (start + whole, x[whole:][None])):
                if rows.numel():
                    part = slice(at // group, at // group + len(rows))
                    low[part] = torch.minimum(low[part], rows.amin(1))
                    high[part] = torch.maximum(high[part], rows.amax(1))
        return low, high


class Layout(NamedTuple):
    group: int  # elements that share a grid
    zero_point: bool = False
    by_row: bool = False  # a group is a row, so a transposed tensor was made contiguous
    rows: int = 0  # if each has a width of its own

    def row(self, count: int) -> int:
        return max(1, count // max(1, self.rows))

    def code_bytes(self, count: int, summed_widths: int) -> int:
        return ceil_div(self.row(count), 8) * summed_widths if count else 0

    def head_bytes(self, count: int) -> int:
        return 8 + 8 * ceil_div(count, self.group) + self.rows

    def parts(self, payload: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return views of the seed, the table of grids, the rows' widths and the codes."""
        head = self.head_bytes(count)
        if payload.dtype != torch.uint8 or payload.dim() != 1 or len(payload) < head:
            raise ValueError("the payload is truncated or damaged")
        payload = payload.clone() if payload.storage_offset() % 8 else payload
        table = payload[8 : head - self.rows].view(torch.float32).view(2, -1 if count else 0)
        return (
            payload[:8].view(torch.int64),
            table,
            payload[head - self.rows : head],
            payload[head:],
        )

    def grids(
        self, payload: Tensor, count: int, bits: int, rounding: Rounding
    ) -> tuple[Grids, Tensor]:
        seed, table, widths, codes = self.parts(payload, count)
        described = count, self.group, self.row(count), bits, rounding, self.zero_point
        return Grids(*described, table, starts_of(widths) if self.rows else None, seed), codes


def covering_grids(low: Tensor, high: Tensor, bits: int | Tensor, zero_point: bool) -> Tensor:
    """Return the table of the finest grids that saturate nothing. A constant group is exact."""
    top = torch.ones_like(low) * (2**bits - 1)
    is_constant, finite = low == high, (high - low).isfinite()
    if zero_point:
        below, above = (-low).clamp_min(0), high.clamp_min(0)
        base = (top * (below / (below + above))).nan_to_num(0.0).round()
        # Each sign that occurs needs a code. One bit has only one to give, to the larger side.
        needed = torch.minimum(torch.maximum(base, below.sign()), top - above.sign())
        base = base.where(top == 1, needed).where(~is_constant, below.sign())
        step = torch.maximum(below / base.clamp_min(1), above / (top - base).clamp_min(1))
        step = (below + above).where(is_constant, step)
    else:
        base, step = low, (high - low) / top
    step = step.clamp_min(_LEAST_STEP).where(step > 0, 0.0)
    return torch.stack([base.where(finite, 0.0), step.where(finite, torch.nan)])


def pack(
    values: Values, layout: Layout, bits: int | Tensor, rounding: Rounding, table: Tensor, seed: int
) -> Tensor:
    count = len(values.flat)
    summed, widest = (bits, bits) if isinstance(bits, int) else (int(bits.sum()), 16)
    size = layout.head_bytes(count) + layout.code_bytes(count, summed)
    payload = values.flat.new_zeros(size, dtype=torch.uint8)
    stored_seed, stored_table, widths, _ = layout.parts(payload, count)
    stored_seed.fill_(seed)
    if (salt := noise.replay_salt(payload.device)) is not None:
        stored_seed.add_(salt)
    stored_table.copy_(table)
    widths[:] = bits
    grids, codes = layout.grids(payload, count, widest, rounding)
    gains = torch.stack([table[0], table[1].reciprocal().where(table[1] > 0, 0.0)])
    for start, x in values.stretches(grids.row):
        operators.encode(*grids._replace(table=gains), x, start, codes)
    return payload
