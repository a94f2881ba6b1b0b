"""Offers of the eager path: BatchNorm's result from its packed input, and then through masks.

In BatchNorm, ReLU, dropout, Linear, the last can thus do without codes of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn.codec.format_terms import VALUE
from actnn.codec.programs import terms
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.terms import Formula, Term
from actnn.graph import Spec
from actnn.runtime.offers import Offer
from actnn.runtime.step import PackedCodes, Step


def _normalized(x: Term, mean: Term, inverse: Term, weight: Term, bias: Term) -> Term:
    return terms.multiply_add(terms.standardize(x, mean, inverse), weight, bias)


def _masked(x: Term, slot: int, factor: float) -> Term:
    return terms.masked(x * factor, slot)


class _Norm(NamedTuple):
    """It reads the codes, the two statistics, and the weight and the bias if there are any."""

    elements: int
    inner: int
    sites: Sequence[int] = (0,)

    def value(self, inputs: Inputs, tensors: Sequence[Any], formats: Sequence[Any]) -> Formula:
        vectors = [
            (terms.number, default) if x is None else inputs.vector(x, self.inner)
            for x, default in zip(tensors[1:], (0, 1, 1, 0), strict=True)
        ]
        return (
            _normalized,
            formats[0].formula(inputs, tensors[0], VALUE, 0, self.elements),
            *vectors,
        )


class _Mask(NamedTuple):
    """It reads another offer, which needs no tensor, and a mask's bits."""

    factor: float
    sites: Sequence[int] = (0,)

    def value(self, inputs: Inputs, tensors: Sequence[Any], formats: Sequence[Any]) -> Formula:
        given = formats[0].formula(inputs, tensors[0], VALUE)
        return _masked, given, inputs.slot(tensors[1]), self.factor


def of_batch_norm(result: Tensor, packed: PackedCodes, vectors: Sequence[Tensor | None]) -> Offer:
    """`vectors` are the mean, the inverse deviation, the weight and the bias."""
    # See Note [Weights that change].
    copies = [x if x is None else x.detach().clone() for x in vectors[2:]]
    source, tensors = (
        _Norm(result.numel(), result.stride(1)),
        [packed.buffer, *vectors[:2], *copies],
    )
    return Offer(result, source, tensors, [packed.format], [packed.entry])


def through_mask(result: Tensor, given: Offer, mask: Tensor, factor: float) -> Offer:
    return Offer(result, _Mask(factor), [None, mask], [given], [None])


def derived(step: Step, offer: Offer, layout: Spec) -> Tensor:
    """Return the values of an offer, which are dense in `layout`."""
    out, inputs = (
        torch.empty_strided(*layout[:2], dtype=layout.dtype, device=layout.device),
        Inputs(),
    )
    formula = (offer.disturbed(step) if step.disturbed else offer).formula(inputs, out, VALUE)
    inputs.run((terms.store_finite, formula, out.dtype), 0, out.numel(), out)
    return out
