"""Elementwise functions and their derivatives, as the terms of programs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from actnn.codec.programs import terms
from actnn.codec.programs.terms import Term

_CUBIC, _TWICE_ROOT = 0.044715, 2 * math.sqrt(2 / math.pi)  # of the GELU by tanh


class Curve(NamedTuple):
    value: Callable[[Term], Term]
    slope: Callable[[Term], Term]


def _sigmoid_slope(x: Term) -> Term:
    """s * (1 - s) would cancel where it saturates."""
    return terms.sigmoid(x) * terms.sigmoid(-x)


def _gate_slope(gate: Term, growth: Term) -> Term:
    """Of x * sigmoid(u), given that sigmoid and x * u'."""
    return gate * terms.multiply_add(1 - gate, growth, 1)


def _gelu_slope(x: Term) -> Term:
    return terms.multiply_add(x * terms.bell(x), (2 * math.pi) ** -0.5, terms.normal_cdf(x))


def _cubic(x: Term, factor: float) -> Term:
    return x * terms.multiply_add(x * x, factor * _CUBIC * _TWICE_ROOT, _TWICE_ROOT)


CURVES = {
    "sigmoid": Curve(terms.sigmoid, _sigmoid_slope),
    "tanh": Curve(terms.tanh, lambda x: _sigmoid_slope(x * 2) * 4),
    "silu": Curve(lambda x: x * terms.sigmoid(x), lambda x: _gate_slope(terms.sigmoid(x), x)),
    "gelu": Curve(lambda x: x * terms.normal_cdf(x), _gelu_slope),
    "gelu by tanh": Curve(
        lambda x: x * terms.sigmoid(_cubic(x, 1)),
        lambda x: _gate_slope(terms.sigmoid(_cubic(x, 1)), _cubic(x, 3)),
    ),
    "cube": Curve(lambda x: x * x * x, lambda x: x * x * 3),
    "square": Curve(lambda x: x * x, lambda x: x * 2),
}


def with_number(function: Callable[[Term, float], Term], number: float, x: Term) -> Term:
    return function(x, number)


def add_multiple(factor: float, a: Term, b: Term) -> Term:
    return terms.multiply_add(b, factor, a)


def by_mask(on: float, off: float, x: Term, mask: int) -> Term:
    if off == 0:
        return terms.masked(x * on, mask)
    return terms.choose(terms.masked(1, mask), x * on, x * off)


def clipped(low: float, high: float, x: Term, mask: int) -> Term:
    """The mask says exactly where a bound was hit, and the lossy value which of the two."""
    bound: Term | float = low if high == math.inf else high
    if math.isfinite(low + high):
        middle = (low + high) / 2
        bound = terms.choose(terms.equal(terms.clamp(x, middle), middle), low, high)
    return terms.choose(terms.masked(1, mask), x, bound)
