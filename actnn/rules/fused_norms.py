"""The backward of norms, straight from the codes. Each gives None where no program can do it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn.codec.format import NORMALIZED
from actnn.codec.geometry import Geometry
from actnn.codec.layout import GROUP, are_alike
from actnn.codec.programs import terms, tiling
from actnn.codec.programs.terms import Formula, Place, Term
from actnn.rules.rule import Gradients
from actnn.saved.fusion import Fusion
from actnn.saved.reading import Reading

INPUT, WEIGHT = 0, 1  # the reads
_FLOAT = torch.float32


class Types(NamedTuple):
    """Of a norm's operands; None for one that it lacks."""

    input: torch.dtype | None
    weight: torch.dtype | None
    bias: torch.dtype | None


@functools.cache
def _wanted(types: Types, needs: tuple[bool, ...]) -> Types:
    return Types(
        *(dtype if need else None for dtype, need in zip(types, (*needs, False), strict=False))
    )


def _formulas(
    fusion: Fusion, grad: Tensor, saved: Reading, types: Types, inner: int, weight_inner: int
) -> tuple[Formula, Formula, Formula, Formula | float] | None:
    """The gradient, the standardised input, the inverse deviation and the weight."""
    holdings: Any = saved.holdings
    (mean, inverse, *_), kept = holdings.extras, holdings.reads[INPUT]
    x = kept.is_own and kept.source.formula(fusion, NORMALIZED)
    factor = fusion.vector(inverse.get(), inner)
    if not x and (x := saved.formula(INPUT, fusion)):
        x = terms.standardize, x, fusion.vector(mean.get(), inner) if mean else 0.0, factor
    if not x or (g := fusion.gradient(grad)) is None:
        return None
    return g, x, factor, fusion.vector(saved.load(WEIGHT), weight_inner) if types.weight else 1.0


# ---- Over channels


@functools.lru_cache(maxsize=1024)
def _piece_of(inner: int) -> int | None:
    """The stretch of a channel's run that one sum covers. Long ones leave fewer sums to add up."""
    pieces = [
        n
        for n in range(tiling.SHORTEST_RUN, min(inner, tiling.USUAL_TILE) + 1)
        if inner % n == 0 and tiling.can_sum(n, 2)
    ]
    return max(pieces, key=lambda n: (n % GROUP == 0, n), default=None)


def _sums_by_column(grad: Term, x: Term, channels: int, size: int) -> list[Term]:
    return [
        terms.column_sums(Place(-1), channels, grad, x),
        terms.column_sums(Place(-1, 4 * size), channels, grad),
    ]


def _sums_by_piece(grad: Term, x: Term, piece: int, size: int) -> list[Term]:
    sums = terms.row_sum(piece, grad, x), terms.row_sum(piece, grad)
    return [
        terms.table(each, Place(-1, 4 * size * nth), size, piece) for nth, each in enumerate(sums)
    ]


class _Sums(NamedTuple):
    """For each channel: of the gradient times the standardised input, then of the gradient."""

    slot: int
    channels: int
    inner: int
    share: float  # of one element in a channel's statistics


def _batch_gradients(
    grad: Term, x: Term, inverse: Term, weight: Term | float, sums: _Sums, types: Types
) -> list[Term]:
    slot, channels, inner, share = sums
    along, total = (terms.vector(slot, at, _FLOAT, channels, inner) for at in (0, 4 * channels))
    if share:
        grad = terms.multiply_add(terms.multiply_add(x, along, total), -share, grad)
    results = [terms.store(grad * (inverse * weight), types.input or _FLOAT)]
    for each, dtype in zip((along, total), types[1:], strict=True):
        if dtype:
            results.append(terms.table(each, Place(-1 - len(results), 0, dtype), channels, inner))
    return results


def batch_norm(
    types: Types,
    training: bool,
    grad: Tensor,
    saved: Reading,
    mask: tuple[Tensor, Sequence[int]] | None = None,
) -> Gradients | None:
    """One pass for the two sums of each channel, and one for the gradient.

    With a ReLU's mask and the strides that it follows, `grad` is that of the ReLU's result.
    """
    if (fusion := saved.fusion(INPUT)) is None:
        return None
    layout = fusion.layout
    channels, inner, count = layout.shape[1], layout.strides[1], layout.numel
    piece = 1 if inner == 1 and tiling.can_sum(channels, 0, 2) else _piece_of(inner)
    if (
        channels == 1
        or piece is None
        or (mask and not are_alike(layout.shape, layout.strides, mask[1]))
    ):
        return None
    if (formulas := _formulas(fusion, grad, saved, types, inner, inner)) is None:
        return None
    g, x, inverse, weight = formulas
    g = (terms.masked, g, fusion.slot(mask[0])) if mask else g
    size = tiling.parts_of(count, channels) * channels if piece == 1 else count // piece
    pieces = inner // piece
    partial = grad.new_empty(2, size // (channels * pieces), channels, pieces, dtype=_FLOAT)
    summing = (_sums_by_column, g, x, channels) if piece == 1 else (_sums_by_piece, g, x, piece)
    fusion.run((*summing, size), 0, count, partial)
    sums, needs = partial.sum((1, 3)), saved.needs
    if not needs[0]:
        return None, sums[0] if needs[1] else None, sums[1] if needs[2] else None
    share, types = channels / count if training else 0.0, _wanted(types, needs)
    found: list[Tensor | None] = [fusion.new(types.input or grad.dtype)]
    for dtype in types[1:]:
        found.append(grad.new_empty(channels, dtype=dtype) if dtype else None)
    placed = _Sums(fusion.slot(sums), channels, inner, share)
    formula = _batch_gradients, g, x, inverse, weight, placed, types
    fusion.run(formula, 0, count, *(each for each in found if each is not None))
    return found


# ---- Over rows


def across_rows(width: int, grad: Term, normalized: Term) -> Term:
    """What a norm lets through of a gradient: it does not change along its own input."""
    return terms.multiply_add(
        normalized, terms.row_sum(width, grad, normalized) * (-1 / width), grad
    )


class _Rows(NamedTuple):
    """The backward of a norm over the last dimensions."""

    width: int
    has_mean: bool
    types: Types  # of the gradients that are wanted
    sums: tuple[int, int, int]  # the shape of those of the columns
    sums_dtype: torch.dtype

    def terms(self, grad: Term, x: Term, inverse: Term, weight: Term | float) -> list[Term]:
        """The column sums go to the first output, and the input's gradient to the last."""
        width, (dtype, *others) = self.width, self.types
        wanted = compress([(grad, x), (grad,)], others)
        results = [
            terms.column_sums(Place(-1, 4 * self.sums[1] * width * nth), width, *each)
            for nth, each in enumerate(wanted)
        ]
        if dtype:
            across = across_rows(width, grad := grad * weight, x)
            mean = terms.row_sum(width, grad) * (1 / width)
            result = terms.standardize(across, mean, inverse) if self.has_mean else across * inverse
            results.append(terms.store(result, dtype, -1 - bool(results)))
        return results


@functools.lru_cache(maxsize=1024)
def _rows(
    layout: Geometry, width: int, has_mean: bool, types: Types, needs: tuple[bool, ...]
) -> _Rows | None:
    types = _wanted(types, needs)
    summed = [dtype for dtype in types[1:] if dtype]
    fits = width >= tiling.SHORTEST_RUN and tiling.can_sum(
        width, (1 + has_mean) * bool(types.input), len(summed)
    )
    sums = len(summed), tiling.parts_of(layout.numel, width), width
    rows = _Rows(width, has_mean, types, sums, summed[0] if len({*summed}) == 1 else _FLOAT)
    return rows if fits and layout.is_contiguous and any(types) else None


def row_norm(types: Types, shape: Sequence[int], grad: Tensor, saved: Reading) -> Gradients | None:
    """LayerNorm or RMSNorm, in one pass."""
    if (fusion := saved.fusion(INPUT)) is None:
        return None
    has_mean = saved.holdings.extras[0] is not None
    rows = _rows(fusion.layout, math.prod(shape), has_mean, types, saved.needs)
    if rows is None or not (formulas := _formulas(fusion, grad, saved, types, rows.width, 1)):
        return None
    dtype, has_weight, has_bias = rows.types
    outputs = [grad.new_empty(rows.sums, dtype=_FLOAT)] if rows.sums[0] else []
    outputs += [fusion.new(dtype)] if dtype else []
    fusion.run((_Rows.terms, rows, *formulas), 0, fusion.layout.numel, *outputs)
    sums = outputs[0].sum(1).to(rows.sums_dtype).view(-1, *shape).unbind() if rows.sums[0] else ()
    found = (
        outputs[-1] if dtype else None,
        sums[0] if has_weight else None,
        sums[-1] if has_bias else None,
    )
    return found[: len(saved.needs)]
