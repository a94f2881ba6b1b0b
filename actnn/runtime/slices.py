"""Runs a region of a block slice by slice, and puts its results together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from actnn.graph import Sizes, evaluate
from actnn.plan.slices import ROWS, Region


def run_region(
    region: Region, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor], sizes: Sizes
) -> list[Tensor]:
    """Return the whole results of `function`, which is the region's generated code."""
    rows, specs = (
        evaluate(region.rows, sizes),
        [(x.at(sizes), leading) for x, leading in region.results],
    )
    given = [
        (x.flatten(0, leading - 1) if leading > 0 else x, leading)
        for x, leading in zip(tensors, region.parameters, strict=True)
    ]
    # Sums are taken in float32 at least, or the later terms would vanish.
    results = [
        torch.empty(x.shape, dtype=x.dtype, device=x.device) if leading
        else torch.zeros(
            x.shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device,
        )
        for x, leading in specs
    ]  # fmt: skip
    length = -(-rows // region.slices)
    for start in range(0, rows, length):
        count = min(length, rows - start)
        parts = [
            x.narrow(int(leading < 0), start, count)[(None,) * (leading - 1)] if leading else x
            for x, leading in given
        ]
        parts = function(SimpleNamespace(sizes={**sizes, ROWS: count}), parts)
        for whole, (_, leading) in zip(results, specs, strict=True):
            if leading:
                whole.flatten(0, leading - 1)[start : start + count] = parts.pop(0).flatten(
                    0, leading - 1
                )
            else:
                whole += parts.pop(0)
    return [x.to(spec.dtype) for x, (spec, _) in zip(results, specs, strict=True)]
