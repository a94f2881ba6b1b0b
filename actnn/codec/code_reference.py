"""The fast format in plain PyTorch: the definition of its codes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from actnn.codec import noise
from actnn.codec.layout import BLOCK, GROUP, ceil_div, sections_of
from actnn.codec.programs.terms import Coding


def groups_of(start: int, stop: int) -> slice:
    return slice(start // GROUP, ceil_div(stop, GROUP))


def _hadamard(x: Tensor) -> Tensor:
    for stage in range(6):
        a, b = x.view(-1, 2, 2**stage).unbind(1)
        x = torch.stack([a + b, a - b], dim=1)
    return x.view(-1, BLOCK)


def squeeze(codes: Tensor, bits: int | Tensor, count: int) -> Tensor:
    """The first `count` rows of words of each group, which is [block, lane, half, byte] before."""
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


def mask_bits(mask: Tensor, start: int, stop: int) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    bits = (mask[start // 8 : ceil_div(stop, 8), None] >> places) & 1
    return bits.view(-1)[start % 8 :][: stop - start].bool()


def begin(payload: Tensor, coding: Coding, seed: int, salt: Tensor | None) -> None:
    """Before the first group is packed."""
    *_, spans, stored_seed = _parts(payload, coding.elements, coding.bits)
    spans.zero_()
    stored_seed.fill_(seed)
    if salt is not None:
        stored_seed.add_(salt)


def pack(
    x: Tensor, payload: Tensor, coding: Coding, starts: Tensor | None, start: int, stop: int
) -> None:
    """`x` has the elements `start` to `stop` in float32."""
    words, offsets, spans, seed = _parts(payload, coding.elements, coding.bits)
    groups, x = groups_of(start, stop), torch.cat([x, x[-1:].expand(-stop % GROUP)])
    if coding.rotate:
        x = _hadamard(x.view(-1, BLOCK) * (noise.rotation_signs(seed) / BLOCK))
    x = x.view(-1, GROUP)
    offsets[groups], spans[groups] = offset, span = _range_of(x)
    widths, rows = _places(starts, coding.bits, groups, words)
    half, boost, levels = _grid(span, widths)
    keys = noise.group_keys(seed, groups.start, groups.stop)
    level = (x * boost - offset * boost) * (levels / half) + noise.fine_noise(keys)
    codes = (level.where(span != 0, 0.0).round().int() + noise.noise_bytes(keys)) >> 8
    words[rows] = squeeze(codes, widths, rows.shape[1])


def unpack(payload: Tensor, coding: Coding, starts: Tensor | None, start: int, stop: int) -> Tensor:
    words, offsets, spans, seed = _parts(payload, coding.elements, coding.bits)
    groups = groups_of(start, stop)
    widths, rows = _places(starts, coding.bits, groups, words)
    half, boost, levels = _grid(spans[groups], widths)
    level, unit, base = spread(words[rows], widths) * 256, half / levels, offsets[groups] * boost
    if coding.dither:
        keys = noise.group_keys(seed, groups.start, groups.stop)
        level = level + (255 - noise.noise_bytes(keys))
        base = base - (127.5 + noise.fine_noise(keys)) * unit
    x = (level.float() * unit + base) / boost
    if coding.rotate:
        x = _hadamard(x) * noise.rotation_signs(seed)
    return x.view(-1)[: stop - start]
