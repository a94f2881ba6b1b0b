"""The kernels in plain PyTorch: the definition of the codes, and the back end of last resort.

It runs on any device, never reads a value back to the host, and works in chunks so that its
temporaries stay small. Every function takes flat tensors and fills its last argument.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec import noise
from actnn.codec.grid_reference import decode, encode, rectify  # noqa: F401
from actnn.codec.layout import BLOCK, GROUP, Axis, ceil_div, chunks, position_bits, sections_of
from actnn.codec.scale_reference import fill_tables, scale_matrix  # noqa: F401


def _groups(start: int, stop: int) -> slice:
    return slice(start // GROUP, ceil_div(stop, GROUP))


def _channels(start: int, stop: int, inner: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(start, stop, device=device) // inner % count


def _shift_and_factor(axis: Axis, start: int, stop: int) -> tuple[Tensor, Tensor]:
    channels = _channels(start, stop, axis.inner, axis.table.shape[1], axis.table.device)
    return axis.table[0][channels], axis.table[1][channels]


def _hadamard(x: Tensor) -> Tensor:
    for stage in range(6):
        a, b = x.view(-1, 2, 2**stage).unbind(1)
        x = torch.stack([a + b, a - b], dim=1)
    return x.view(-1, BLOCK)


def _squeeze(codes: Tensor, bits: int | Tensor, count: int) -> Tensor:
    """The first `count` rows of words of each group, which is [block, lane, half, byte] before."""
    quads = codes.view(-1, 4, 8, 2, 4).transpose(2, 3).reshape(-1, 8, 32).long()
    places = torch.arange(8, device=codes.device)[:, None]
    streams = (quads << places * bits).sum(1, keepdim=True)
    words: Tensor = (streams >> _last_repeated(places[:count], bits) * 8).to(torch.uint8)
    return words


def _spread(words: Tensor, bits: int | Tensor) -> Tensor:
    places = torch.arange(8, device=words.device)[:, None]
    streams = (words.long() << places[: words.shape[1]] * 8).sum(1, keepdim=True)
    quads: Tensor = ((streams >> places * bits) & (2**bits - 1)).int()
    return quads.view(-1, 4, 2, 8, 4).transpose(2, 3).reshape(-1, GROUP)


def _last_repeated(places: Tensor, bits: int | Tensor) -> Tensor:
    """Groups of unequal widths all get 8 rows: selecting fewer would wait for the device."""
    return places if isinstance(bits, int) else torch.minimum(places, bits - 1)


def _places(starts: Tensor | None, bits: int, groups: slice, words: Tensor) -> tuple[Any, Tensor]:
    """The width of each group, and the rows of `words` that hold its codes."""
    places = torch.arange(bits if starts is None else 8, device=words.device)
    if starts is None:
        first = torch.arange(groups.start, groups.stop, device=words.device)[:, None] * bits
        return bits, first + places
    widths = starts[groups.start : groups.stop + 1].diff().clamp(1, min(8, len(words)))[:, None]
    first = torch.minimum(starts[groups, None].clamp_min(0), len(words) - widths)
    return widths[:, None], first + _last_repeated(places, widths)


def _parts(payload: Tensor, count: int, bits: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of the words, of the offsets and spans with a row for each group, and of the seed."""
    at = sections_of(count, bits)
    return (
        payload[: at.offsets].view(-1, 32),
        payload[at.offsets : at.spans].view(torch.float32)[:, None],
        payload[at.spans : at.seed].view(torch.int16)[:, None],
        payload[at.seed :].view(torch.int64),
    )


def _range_of(x: Tensor) -> tuple[Tensor, Tensor]:
    low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    half = (high * 0.5 - low * 0.5) + (high > low).float() * 2.0**-148
    finite = half <= float.fromhex("0x1.ffp127")
    span = (half.where(finite, 0.0).view(torch.int32) + 0x7FFF) >> 15
    return (low + 0.0).where(finite, torch.nan), span.short()


def _grid(span: Tensor, bits: int | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Half the range after its boost, the boost, and the 256ths of a step in half the range."""
    half = ((span.int() & 0xFFFF) << 15).view(torch.float32)
    boost = torch.ones_like(half).masked_fill(half > 2.0**100, 2.0**-32)
    boost = boost.masked_fill((half > 0) & (half < 2.0**-64), 2.0**64)
    # A tensor, because torch divides by a number through its reciprocal, which rounds twice.
    levels = 128 * (2 ** (bits if isinstance(bits, int) else bits[:, 0]) - 1)
    return half * boost, boost, torch.ones_like(half) * levels


def _mask_bits(mask: Tensor, start: int, stop: int) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    bits = (mask[start // 8 : ceil_div(stop, 8), None] >> places) & 1
    return bits.view(-1)[start % 8 :][: stop - start].bool()


def pack(
    values: Tensor,
    bits: int,
    rotate: bool,
    axes: Sequence[Axis],
    seed: int,
    salt: Tensor | None,
    payload: Tensor,
    starts: Tensor | None = None,
) -> None:
    words, offsets, spans, stored_seed = _parts(payload, values.numel(), bits)
    spans.zero_()
    stored_seed.fill_(seed)
    if salt is not None:
        stored_seed.add_(salt)
    for start, stop in chunks(0, values.numel(), values.device):
        groups = _groups(start, stop)
        x = values[start:stop].float()
        for axis in axes:
            shift, factor = _shift_and_factor(axis, start, stop)
            x = (x - shift) * factor
        x = torch.cat([x, x[-1:].expand(-stop % GROUP)])
        if rotate:
            x = _hadamard(x.view(-1, BLOCK) * (noise.rotation_signs(stored_seed) / BLOCK))
        x = x.view(-1, GROUP)
        offsets[groups], spans[groups] = offset, span = _range_of(x)
        widths, rows = _places(starts, bits, groups, words)
        half, boost, levels = _grid(span, widths)
        keys = noise.group_keys(stored_seed, groups.start, groups.stop)
        level = (x * boost - offset * boost) * (levels / half) + noise.fine_noise(keys)
        codes = (level.where(span != 0, 0.0).round().int() + noise.noise_bytes(keys)) >> 8
        words[rows] = _squeeze(codes, widths, rows.shape[1])


def unpack(
    payload: Tensor,
    count: int,
    bits: int,
    dither: bool,
    rotate: bool,
    axes: Sequence[Axis],
    first: int,
    add: bool,
    mask: Tensor | None,
    out: Tensor,
    starts: Tensor | None = None,
) -> None:
    words, offsets, spans, seed = _parts(payload, count, bits)
    largest = torch.finfo(out.dtype).max
    for start, stop in chunks(first, first + out.numel(), out.device):
        groups = _groups(start, stop)
        widths, rows = _places(starts, bits, groups, words)
        half, boost, levels = _grid(spans[groups], widths)
        level, unit, base = (
            _spread(words[rows], widths) * 256,
            half / levels,
            offsets[groups] * boost,
        )
        if dither:
            keys = noise.group_keys(seed, groups.start, groups.stop)
            level = level + (255 - noise.noise_bytes(keys))
            base = base - (127.5 + noise.fine_noise(keys)) * unit
        x = (level.float() * unit + base) / boost
        if rotate:
            x = _hadamard(x) * noise.rotation_signs(seed)
        x = x.view(-1)[: stop - start]
        for axis in reversed(axes):
            shift, factor = _shift_and_factor(axis, start, stop)
            x = x * factor + shift
        if add:
            x = x + out[start - first : stop - first]
        if mask is not None:
            x = x.where(_mask_bits(mask, start, stop), 0.0)
        out[start - first : stop - first] = x.clamp(-largest, largest)


def pack_mask(values: Tensor, low: float, high: float, relu: Tensor | None, mask: Tensor) -> None:
    places = torch.arange(8, dtype=torch.uint8, device=values.device)
    for start, stop in chunks(0, values.numel(), values.device):
        x = values[start:stop].float()
        bits = F.pad(~((x <= low) | (x >= high)), (0, -stop % 8)).to(torch.uint8)
        mask[start // 8 : ceil_div(stop, 8)] = (bits.view(-1, 8) << places).sum(
            1, dtype=torch.uint8
        )
    if relu is not None:
        torch.clamp_min(values, 0, out=relu)


def apply_mask(
    values: Tensor, mask: Tensor, first: int, on: float, off: float, out: Tensor
) -> None:
    for start, stop in chunks(0, values.numel(), values.device):
        is_set = _mask_bits(mask, first + start, first + stop)
        x = values[start:stop].float()
        factor = torch.full_like(x, off).masked_fill_(is_set, on)
        out[start:stop] = (x * factor).masked_fill_(factor == 0, 0.0)


def pack_positions(
    indices: Tensor, origins: Tensor, offsets: Tensor, inner: int, codes: Tensor
) -> None:
    bits = position_bits(len(offsets))
    for start, stop in chunks(0, indices.numel(), indices.device):
        origin = origins[_channels(start, stop, inner, len(origins), origins.device)]
        found = torch.searchsorted(offsets, indices[start:stop] - origin)
        positions = F.pad(found.clamp_max(len(offsets) - 1), (0, -stop % GROUP))
        codes.view(-1, bits, 32)[_groups(start, stop)] = _squeeze(positions, bits, bits)


def unpack_positions(
    codes: Tensor, origins: Tensor, offsets: Tensor, inner: int, indices: Tensor
) -> None:
    bits = position_bits(len(offsets))
    for start, stop in chunks(0, indices.numel(), indices.device):
        origin = origins[_channels(start, stop, inner, len(origins), origins.device)]
        positions = _spread(codes.view(-1, bits, 32)[_groups(start, stop)], bits).view(-1)
        indices[start:stop] = (
            origin + offsets[positions[: stop - start].clamp_max(len(offsets) - 1)]
        )
