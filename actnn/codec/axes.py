"""The axes of a `Packed`: as terms for the fast format, and by PyTorch for the general one."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from actnn.codec.layout import Axis, ceil_div
from actnn.codec.programs import terms
from actnn.codec.programs.terms import Term


class Shapes(tuple[tuple[int, int], ...]):
    """The channels and the inner size of each axis. Their tables are in the slots from 1 on."""

    def vectors(self) -> Iterator[list[Term]]:
        for slot, (channels, inner) in enumerate(self, 1):
            yield [
                terms.vector(slot, at, torch.float32, channels, inner) for at in (0, 4 * channels)
            ]


def standardized(x: Term, shapes: Shapes) -> Term:
    for centre, factor in shapes.vectors():
        x = terms.standardize(x, centre, factor)
    return x


def restored(x: Term, shapes: Shapes) -> Term:
    for centre, scale in reversed([*shapes.vectors()]):
        x = terms.multiply_add(x, scale, centre)
    return x


def mapped(values: Tensor, axis: Axis, first: int, packing: bool = False) -> Tensor:
    """Apply an axis to the flat elements from `first` on, and return them in float32."""
    table, inner = axis.table.float(), axis.inner
    period = inner * table.shape[1]
    lead = first % period
    periods = ceil_div(lead + len(values), period)
    if periods == 1:  # less than one item of the batch: only its own channels
        low, high = lead // inner, ceil_div(lead + len(values), inner)
        table, lead = table[:, low:high], lead % inner
    padded = values.new_empty(periods, table.shape[1], inner, dtype=torch.float32)
    result = padded.view(-1)[lead : lead + len(values)].copy_(values)
    centre, scale = table[:, :, None]
    if packing:
        padded.sub_(centre).div_(scale)
    else:
        padded.mul_(scale).add_(centre)
    return result
