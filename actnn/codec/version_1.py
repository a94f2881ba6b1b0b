"""Reads the fast format as version 1 stored it, in plain PyTorch. Nothing writes it any more.

Its sections and the order of its codes are those of today. Its noise and its rotation were not.
"""

from __future__ import annotations

import torch
from torch import Tensor

from actnn.codec import code_reference, noise
from actnn.codec.layout import BLOCK, GROUP, ceil_div, chunks, sections_of
from actnn.codec.programs.terms import Coding


def decode(payload: Tensor, coding: Coding, starts: Tensor | None, first: int, out: Tensor) -> None:
    """Fill the flat float32 `out` with the elements from `first` on, which begins a group."""
    size = sections_of(coding.elements, coding.bits).end
    has_widths = starts is None or len(starts) == ceil_div(coding.elements, GROUP) + 1
    if not (1 <= coding.bits <= 8 and len(payload) == size and has_widths):
        raise ValueError(f"the payload is truncated or damaged: it does not hold {coding}")
    if not len(out):
        return
    payload = payload.clone() if payload.storage_offset() % 8 else payload
    words, offsets, spans, seed = code_reference.parts_of(payload, coding.elements, coding.bits)
    flips = noise.group_keys(seed, -2, 0).flip(0) >> torch.arange(32, device=seed.device)
    signs = 1 - 2 * (flips & 1).float().view(BLOCK)
    for start, stop in chunks(first, first + len(out), out.device):
        groups = code_reference.groups_of(start, stop)
        widths, rows = code_reference.places_of(starts, coding.bits, groups, words)
        half = code_reference.half_of(spans[groups])
        boost = code_reference.boost_of(half)
        # A tensor, because torch divides by a number through its reciprocal, which rounds twice.
        levels = (
            torch.ones_like(half) * 128 * (2 ** (widths if starts is None else widths[:, 0]) - 1)
        )
        level = code_reference.spread(words[rows], widths) * 256
        unit, base = half * boost / levels, offsets[groups] * boost
        if coding.dither:
            dither = noise.hashed(seed, groups.start, groups.stop, GROUP // 4).view(torch.uint8)
            fine = (noise.group_keys(seed, groups.start, groups.stop) >> 27 & 31) - 15.5
            level, base = level + (255 - dither), base - (127.5 + fine.float() / 32) * unit
        x = (level.float() * unit + base) / boost
        if coding.rotate:
            x = code_reference.hadamard(x.view(-1, BLOCK), BLOCK) * signs
        out[start - first : stop - first] = x.view(-1)[: stop - start]
