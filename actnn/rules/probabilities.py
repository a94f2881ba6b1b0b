"""Packed probabilities over many classes, with one of each row kept apart, exactly."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.dispatch import is_traced
from actnn.codec.geometry import shared_geometry
from actnn.codec.layout import ceil_div
from actnn.codec.programs import terms
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.terms import Formula, Term
from actnn.rules import styles
from actnn.rules.rule import Computed, Operand, Pieces, Rule
from actnn.saved.fusion import Fusion
from actnn.saved.reading import Kept, Part, Reading, split

# A small head saves nothing worth the noise, which would enter every gradient of the model.
_LEAST_CLASSES, _LEAST_LOGITS = 16, 2**14
_MOST_FUSED_CLASSES = 2**24  # a kernel counts them in float32
_ROW_ALIGNMENT = 16  # a kernel's order of summation can depend on where its input starts


def has_many_classes(logits: Operand, dim: int = 1) -> bool:
    is_large = logits.ndim >= 2 and logits.is_packable and logits.numel >= _LEAST_LOGITS
    return bool(is_large and logits.shape[dim] >= _LEAST_CLASSES)


def rows_of(logits: Tensor, dim: int = 1) -> Tensor:
    return logits.movedim(dim, -1).reshape(-1, logits.shape[dim])


def is_at(classes: Term, width: int) -> Term:
    return terms.equal(terms.position(width), classes)


def _others(logits: Term, largest: Term, its_log: Term, classes: Term, width: int) -> Term:
    return terms.choose(is_at(classes, width), 0, terms.exp(logits - largest + its_log))


class Probabilities(NamedTuple):
    """How those of one call are kept."""

    chunks: list[Part]  # of rows; PyTorch's kernels never get more at once
    exact_dtype: torch.dtype

    @classmethod
    def of(cls, rule: Rule, logits: Operand, dim: int = 1) -> Probabilities:
        rows, setting = logits.numel // logits.shape[dim], rule.setting
        # As large as what PyTorch keeps. In float16 the small ones would vanish.
        is_half = logits.dtype.itemsize == 2 and not (setting.has_autocast or setting.is_traced)
        dtype = torch.bfloat16 if is_half else torch.float32
        if setting.is_traced:
            return cls([Part(0, 0, rows)], dtype)
        blocks = split(0, ceil_div(rows, _ROW_ALIGNMENT), 4 * logits.numel, setting.slice_bytes)
        return cls(
            [Part(0, a * _ROW_ALIGNMENT, min(b * _ROW_ALIGNMENT, rows)) for _, a, b in blocks],
            dtype,
        )

    def but(
        self, classes: Tensor, rows: Tensor, on_chunk: Callable[[Part, Tensor], None] | None = None
    ) -> tuple[Computed | Pieces, Tensor]:
        """All but those of `classes`, to be packed, and those, which are there once that is done.

        If `can_fuse`, then `on_chunk` gets the logarithms of each chunk, in float32.
        """
        style, width = styles.uneven_probabilities, rows.shape[1]
        if not can_fuse(rows):
            apart = torch.empty_like(classes, dtype=torch.float32)
            return Pieces(
                self._by_chunk(classes, apart, rows), rows.numel(), self.exact_dtype, style
            ), apart
        largest, likeliest = rows.max(1, keepdim=True)
        both, found = torch.cat([likeliest, classes], 1), []
        for part in self.chunks:
            logarithms = F.log_softmax(part.of(rows), 1, dtype=torch.float32)
            if on_chunk:
                on_chunk(part, logarithms)
            found.append(logarithms.gather(1, part.of(both)))
            del logarithms
        its_log, apart = torch.cat(found).split(1, 1)
        inputs = Inputs()
        vectors = (
            inputs.vector(x, width) for x in (largest, its_log.contiguous(), classes.float())
        )
        formula = _others, inputs.dense(rows), *vectors, width
        return Computed(
            inputs, formula, shared_geometry(rows.shape, (width, 1)), self.exact_dtype, style
        ), apart.exp()

    def _by_chunk(self, classes: Tensor, apart: Tensor, rows: Tensor) -> Iterator[Tensor]:
        for part in self.chunks:
            p = F.softmax(part.of(rows), 1, dtype=torch.float32)
            part.of(apart).copy_(p.gather(1, part.of(classes)))
            yield p.scatter_(1, part.of(classes), 0.0)
            del p

    def loaded(
        self, kept: Sequence[Kept], classes: Tensor, apart: Tensor, saved: Reading
    ) -> Iterator[Tensor]:
        """By chunk, in float32 and in new memory."""
        for nth, part in enumerate(self.chunks):
            p = (
                kept[nth].load(saved)
                if len(kept) == len(self.chunks)
                else kept[0].load(saved, part)
            )
            yield p.float().scatter_(1, part.of(classes), part.of(apart))
            del p


def can_fuse(rows: Tensor) -> bool:
    return not is_traced(rows) and rows.is_contiguous() and rows.shape[1] <= _MOST_FUSED_CLASSES


def fused(
    kept: Sequence[Kept], classes: Tensor, apart: Tensor, saved: Reading
) -> tuple[Fusion, Formula, Formula] | None:
    """For a launch over all rows: the probabilities, and where the one that is apart lies."""
    source, layout = kept[0].source, kept[0].geometry
    if len(kept) > 1 or source is None or not saved.is_simple or saved.is_traced:
        return None
    fusion, width = Fusion(saved, layout), layout.shape[1]
    if (
        width > _MOST_FUSED_CLASSES
        or not layout.is_contiguous
        or not (others := source.formula(fusion))
    ):
        return None
    place = is_at, fusion.vector(classes.float(), width), width
    return fusion, (terms.choose, place, fusion.vector(apart.contiguous(), width), others), place
