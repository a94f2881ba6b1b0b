"""The backward of elementwise products and curves, straight from the codes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actnn.codec.geometry import Geometry, shared_geometry
from actnn.codec.programs import terms, tiling
from actnn.codec.programs.terms import Formula, Place, Term
from actnn.rules.formulas import Curve
from actnn.saved.fusion import Fusion, Spread, spread_of
from actnn.saved.reading import Reading


def through_curve(curve: Curve, dtype: torch.dtype, grad: Tensor, saved: Reading) -> Tensor | None:
    """The gradient of the curve's input, which is the first read."""
    fusion = saved.fusion(0)
    if fusion is not None and (x := saved.formula(0, fusion)) and (g := fusion.gradient(grad)):
        return fusion.result((Term.__mul__, g, (curve.slope, x)), dtype)
    return None


class Target(NamedTuple):
    """A factor's gradient: it is summed over all that the factor was broadcast to."""

    geometry: Geometry
    dtype: torch.dtype
    spread: Spread
    sums: str  # "", "rows" or "columns"

    def term(self, slot: int, grad: Term, factor: Term) -> Term:
        if self.sums == "columns":
            return terms.column_sums(Place(slot), self.spread.channels, grad, factor)
        if self.sums == "rows":
            return terms.table(
                terms.row_sum(self.spread.inner, grad, factor),
                Place(slot, 0, self.dtype),
                *self.spread,
            )
        return terms.store(grad * factor, self.dtype, slot)

    def new(self, fusion: Fusion) -> Tensor:
        if self.sums == "columns":
            width = self.spread.channels
            return fusion[0].new_empty(
                tiling.parts_of(fusion.layout.numel, width), width, dtype=torch.float32
            )
        return fusion[0].new_empty_strided(
            self.geometry.shape, self.geometry.strides, dtype=self.dtype
        )

    def finished(self, out: Tensor) -> Tensor:
        return out.sum(0).as_strided(*self.geometry[:2]) if self.sums == "columns" else out


@functools.lru_cache(maxsize=1024)
def target_for(shape: tuple[int, ...], dtype: torch.dtype, layout: Geometry) -> Target | None:
    geometry = shared_geometry(shape, layout.strides[len(layout.shape) - len(shape) :]).compacted
    if geometry.numel == 1 or (spread := spread_of(geometry, layout)) is None:
        return None
    if spread.channels == layout.numel:
        return Target(layout if shape == layout.shape else geometry, dtype, spread, "")
    if spread.inner == 1 and tiling.can_sum(spread.channels, 0, 1):
        return Target(geometry, dtype, spread, "columns")
    is_by_row = spread.channels * spread.inner == layout.numel and tiling.can_sum(spread.inner, 1)
    return Target(geometry, dtype, spread, "rows") if is_by_row else None


def _results(*each: Term) -> list[Term]:
    return [*each]


def times(fusion: Fusion, products: Sequence[tuple[Target, Formula, Formula]]) -> list[Tensor]:
    """Each product of two formulas, in one launch. Any sums are over one width."""
    outputs = [target.new(fusion) for target, _, _ in products]
    results = [(Target.term, target, -1 - nth, a, b) for nth, (target, a, b) in enumerate(products)]
    fusion.run((_results, *results), 0, fusion.layout.numel, *outputs)
    return [each[0].finished(out) for each, out in zip(products, outputs, strict=True)]
