"""Shares a tensor's bits among its groups by their ranges, without a look from the host."""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.dispatch import is_faking
from actnn.codec.layout import GROUP, ceil_div, sections_of

_LEVELS, _PER_OCTAVE = 1024, 4  # of a range, from the top bits of its span
_NOT_FINITE = 1020


def _gain(bits: int) -> float:
    return (2.0**bits - 1) ** -2 - (2.0 ** (bits + 1) - 1) ** -2


@functools.cache
def _thresholds(device: torch.device) -> Tensor:
    """Return, at each price, the levels of range from which a group is worth bits 2 to 8."""
    steps = [round(_PER_OCTAVE * math.log2(_gain(1) / _gain(bits)) / 2) for bits in range(1, 8)]
    prices = torch.arange(-steps[-1], _LEVELS + 1, device=device)
    return torch.stack([prices + step for step in steps], 1).clamp_(0, _LEVELS)


def widths_by_range(payload: Tensor, count: int, payload_bits: int, bits: int) -> Tensor:
    """Return the widths with the least squared error and a mean of at most `bits`."""
    groups, start = ceil_div(count, GROUP), sections_of(count, payload_bits).spans
    levels = (payload[start : start + 2 * groups].view(torch.int16).long() & 0xFFFF) >> 6
    levels.masked_fill_(levels >= _NOT_FINITE, 0)  # no width helps such a group
    tally = levels.new_zeros(_LEVELS + 1).scatter_add_(0, levels, torch.ones_like(levels))
    at_least = tally.flip(0).cumsum(0).flip(0)
    thresholds = (_thresholds.__wrapped__ if is_faking() else _thresholds)(payload.device)
    too_cheap = (at_least[thresholds].sum(1) > (bits - 1) * groups).sum(0, keepdim=True)
    edges = thresholds.index_select(0, too_cheap)[0]
    return torch.bucketize(levels, edges, right=True).add_(1).to(torch.uint8)


def starts_of(widths: Tensor) -> Tensor:
    return F.pad(widths.cumsum(0), (1, 0))
