"""The fast format in plain PyTorch: the definition of its codes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from actnn.codec import noise
from actnn.codec.layout import GROUP, LANES, ceil_div, sections_of
from actnn.codec.programs.terms import Coding

_ROTATED, _FLIPPED = 16, 0xB848  # how many elements are rotated together, and their signs
_NOT_FINITE = 0xFF80  # the span of such a group


def groups_of(start: int, stop: int) -> slice:
    return slice(start // GROUP, ceil_div(stop, GROUP))


def hadamard(x: Tensor, size: int) -> Tensor:
    """Apply the unnormalised transform to each `size` elements, adding in the kernels' order."""
    shape = x.shape
    for stage in range(size.bit_length() - 1):
        a, b = x.reshape(-1, 2, 2**stage).unbind(1)
        x = torch.stack([a + b, a - b], dim=1)
    return x.view(shape)


def _signs(device: torch.device) -> Tensor:
    return 1 - 2 * ((_FLIPPED >> torch.arange(32, device=device) % _ROTATED) & 1).float()


def _by_lane(x: Tensor) -> Tensor:
    return x.view(-1, 4, LANES, 8).transpose(1, 2).reshape(-1, LANES, 32)


def _in_order(x: Tensor) -> Tensor:
    return x.view(-1, LANES, 4, 8).transpose(1, 2).reshape(-1, GROUP)


def squeeze(codes: Tensor, bits: int | Tensor, count: int) -> Tensor:
    """Turn each group's [block, lane, half, byte] into its first `count` rows of words."""
    quads = codes.view(-1, 4, 8, 2, 4).transpose(2, 3).reshape(-1, 8, 32).long()
    places = torch.arange(8, device=codes.device)[:, None]
    streams = (quads << places * bits).sum(1, keepdim=True)
    words: Tensor = (streams >> _last_repeated(places[:count], bits) * 8).to(torch.uint8)
    return words


def spread(words: Tensor, bits: int | Tensor) -> Tensor:
    places = torch.arange(8, device=words.device)[:, None]
    streams = (words.long() << places[: words.shape[1]] * 8).sum(1, keepdim=True)
    quads: Tensor = ((streams >> places * bits) & (2**bits - 1)).int()
    return quads.view(-1, 4, 2, 8, 4).transpose(2, 3).reshape(-1, GROUP)


def _last_repeated(places: Tensor, bits: int | Tensor) -> Tensor:
    """Groups of unequal widths all get 8 rows: selecting fewer would wait for the device."""
    return places if isinstance(bits, int) else torch.minimum(places, bits - 1)


def places_of(starts: Tensor | None, bits: int, groups: slice, words: Tensor) -> tuple[Any, Tensor]:
    """Return the width of each group, and the rows of `words` that hold its codes."""
    places = torch.arange(bits if starts is None else 8, device=words.device)
    if starts is None:
        first = torch.arange(groups.start, groups.stop, device=words.device)[:, None] * bits
        return bits, first + places
    widths = starts[groups.start : groups.stop + 1].diff().clamp(1, min(8, len(words)))[:, None]
    first = torch.minimum(starts[groups, None].clamp_min(0), len(words) - widths)
    return widths[:, None], first + _last_repeated(places, widths)


def parts_of(payload: Tensor, count: int, bits: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return views of the words, of the offsets and spans by group, and of the seed."""
    at = sections_of(count, bits)
    return (
        payload[: at.offsets].view(-1, 32),
        payload[at.offsets : at.spans].view(torch.float32)[:, None],
        payload[at.spans : at.seed].view(torch.int16)[:, None],
        payload[at.seed :].view(torch.int64),
    )


def boost_of(half: Tensor) -> Tensor:
    """Return a power of two that brings a huge or tiny half range to where nothing overflows."""
    boost = torch.ones_like(half).masked_fill(half > 2.0**100, 2.0**-32)
    return boost.masked_fill((half > 0) & (half < 2.0**-64), 2.0**64)


def half_of(span: Tensor) -> Tensor:
    return ((span.int() & 0xFFFF) << 15).view(torch.float32)


def _span_of(half: Tensor) -> Tensor:
    is_finite = half <= float.fromhex("0x1.ffp127")
    return ((half.view(torch.int32) + 0x7FFF) >> 15).where(is_finite, _NOT_FINITE).short()


def _levels(bits: int | Tensor, half: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 256ths of a step in half the range, and an encoder's bits below those."""
    widths = torch.zeros_like(half, dtype=torch.int32) + bits
    return (128 * (2**widths - 1)).int(), (8 * (widths < 8)).int()


def _rotated_unit(half: Tensor, drops: Tensor, levels: Tensor) -> Tensor:
    unit = (half.view(torch.int32) - (drops << 20)).view(torch.float32) * (1 / levels.float())
    return ((unit.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)


def _fine_noise(keys: Tensor, below: Tensor) -> Tensor:
    """Return noise in 256ths of a level. Where it has no room, rounding to nearest stands in."""
    return ((keys >> 24 & 0xF8) + 4).where(below > 0, 128)


def _nibbles(device: torch.device) -> Tensor:
    return 4 * torch.arange(LANES, dtype=torch.int32, device=device)[:, None]


def mask_bits(mask: Tensor, start: int, stop: int) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    bits = (mask[start // 8 : ceil_div(stop, 8), None] >> places) & 1
    return bits.view(-1)[start % 8 :][: stop - start].bool()


def begin(payload: Tensor, coding: Coding, seed: int, salt: Tensor | None) -> None:
    """Prepare a payload, before its first group is packed."""
    *_, spans, stored_seed = parts_of(payload, coding.elements, coding.bits)
    spans.zero_()
    stored_seed.fill_(seed)
    if salt is not None:
        stored_seed.add_(salt)


def pack(
    x: Tensor, payload: Tensor, coding: Coding, starts: Tensor | None, start: int, stop: int
) -> None:
    """`x` has the elements `start` to `stop` in float32."""
    words, offsets, spans, seed = parts_of(payload, coding.elements, coding.bits)
    groups, x = groups_of(start, stop), _by_lane(torch.cat([x, x[-1:].expand(-stop % GROUP)]))
    if coding.rotate:
        x = hadamard(x * (_signs(x.device) / _ROTATED), _ROTATED)
        half = x.abs().amax((1, 2), keepdim=True)
        low = torch.zeros_like(half)
    else:
        low, high = x.amin((1, 2), keepdim=True), x.amax((1, 2), keepdim=True)
        half = (high * 0.5 - low * 0.5) + (high > low).float() * 2.0**-148
    span = _span_of(half)
    spans[groups], half = span[:, 0], half_of(span)
    offsets[groups] = (low + 0.0).where(half >= 0, torch.nan)[:, 0]
    # A constant or non-finite group is packed as zeros in a half range of 1.
    boost, has_grid = boost_of(half), half > 0
    x, half = (x * boost - low * boost).where(has_grid, 0.0), (half * boost).where(has_grid, 1.0)
    widths, rows = places_of(starts, coding.bits, groups, words)
    (levels, below), keys = _levels(widths, half), noise.lane_keys(seed, groups)
    lift = 2**23 + _fine_noise(keys, below) * (below > 0)
    if coding.rotate:
        sizes = x.abs().amax(2, keepdim=True).where(has_grid, 1.0)
        drops = ((half.view(torch.int32) - sizes.view(torch.int32)) >> 20).clamp_max(15)
        offsets.view(torch.int32)[groups] = (drops << _nibbles(x.device)).sum(1).int()
        gain, lift = 1 / _rotated_unit(half, drops, levels) * 2**below, lift + (levels << below)
    else:
        gain = 1 / half * (levels << below)
    level = ((x * gain + lift).view(torch.int32) >> below) & 0xFFFF
    codes = (level + (255 - noise.lane_noise(keys))) >> 8
    words[rows] = squeeze(_in_order(codes), widths, rows.shape[1])


def unpack(payload: Tensor, coding: Coding, starts: Tensor | None, start: int, stop: int) -> Tensor:
    words, offsets, spans, seed = parts_of(payload, coding.elements, coding.bits)
    groups = groups_of(start, stop)
    widths, rows = places_of(starts, coding.bits, groups, words)
    half, offset = half_of(spans[groups, None]), offsets[groups, None]
    boost, has_grid = boost_of(half), half > 0
    (levels, below), keys = _levels(widths, half), noise.lane_keys(seed, groups)
    level = _by_lane(spread(words[rows], widths)) * 256
    if coding.rotate:
        drops = (offset.view(torch.int32) >> _nibbles(half.device)) & 15
        unit = _rotated_unit(half * boost, drops, levels).where(has_grid, half)
        level = level + (noise.lane_noise(keys) | 1 if coding.dither else 128)
        x = hadamard((level - (levels + 128)) * unit / boost, _ROTATED) * _signs(half.device)
    else:
        unit, base = (half * boost * (1 / levels.float())).where(has_grid, 0.0), offset * boost
        if coding.dither:
            level = level + noise.lane_noise(keys)
            base = base - (127 + _fine_noise(keys, below) / 256) * unit
        x = (level * unit + base) / boost
    return _in_order(x).view(-1)[: stop - start]
