"""The kernels in plain PyTorch: their definition, and the back end of last resort.

It runs on any device, never reads a value back to the host, and works in chunks so that its
temporaries stay small. Every function takes flat tensors and fills its last argument.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec.code_reference import groups_of, mask_bits, spread, squeeze
from actnn.codec.grid_reference import decode, encode, rectify  # noqa: F401
from actnn.codec.layout import GROUP, ceil_div, chunks, position_bits
from actnn.codec.programs.reference import run  # noqa: F401
from actnn.codec.scale_reference import scale_columns  # noqa: F401


def _channels(start: int, stop: int, inner: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(start, stop, device=device) // inner % count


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
        is_set = mask_bits(mask, first + start, first + stop)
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
        codes.view(-1, bits, 32)[groups_of(start, stop)] = squeeze(positions, bits, bits)


def unpack_positions(
    codes: Tensor, origins: Tensor, offsets: Tensor, inner: int, indices: Tensor
) -> None:
    bits = position_bits(len(offsets))
    for start, stop in chunks(0, indices.numel(), indices.device):
        origin = origins[_channels(start, stop, inner, len(origins), origins.device)]
        positions = spread(codes.view(-1, bits, 32)[groups_of(start, stop)], bits).view(-1)
        indices[start:stop] = (
            origin + offsets[positions[: stop - start].clamp_max(len(offsets) - 1)]
        )
