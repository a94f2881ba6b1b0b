"""Elementwise operators as the terms of programs, so that a chain of them takes one launch."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from actnn.codec.programs import terms
from actnn.codec.programs.terms import Term
from actnn.graph import Node, is_symbolic
from actnn.rules.table import is_whole_power

_CUBIC, _TWICE_ROOT = 0.044715, 2 * math.sqrt(2 / math.pi)  # of the GELU by tanh


class Curve(NamedTuple):
    value: Callable[[Term], Term]
    slope: Callable[[Term], Term]


def _gate_slope(gate: Term, growth: Term) -> Term:
    """Return the slope of x * sigmoid(u), given that sigmoid and x * u'."""
    return gate * terms.multiply_add(1 - gate, growth, 1)


def _gelu_slope(x: Term) -> Term:
    return terms.multiply_add(x * terms.bell(x), (2 * math.pi) ** -0.5, terms.normal_cdf(x))


def _cubic(x: Term, factor: float) -> Term:
    return x * terms.multiply_add(x * x, factor * _CUBIC * _TWICE_ROOT, _TWICE_ROOT)


_SILU = Curve(lambda x: x * terms.sigmoid(x), lambda x: _gate_slope(terms.sigmoid(x), x))
_GELU = {
    "none": Curve(lambda x: x * terms.normal_cdf(x), _gelu_slope),
    "tanh": Curve(
        lambda x: x * terms.sigmoid(_cubic(x, 1)),
        lambda x: _gate_slope(terms.sigmoid(_cubic(x, 1)), _cubic(x, 3)),
    ),
}


def _term(x: Term | float) -> Term:
    return x if isinstance(x, Term) else terms.number(x)


def _add(x: Term | float, other: Term | float, alpha: float = 1) -> Term:
    return _term(x) + other if alpha == 1 else terms.multiply_add(_term(other), alpha, x)


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    return terms.multiply_add(x, weight or 1, bias) if bias else x * (weight or 1)


# Each takes the operator's own arguments, with terms in place of tensors.
FORMULAS: dict[str, Callable[..., Term]] = {
    "add": _add,
    "sub": lambda x, other, alpha=1: _add(x, other, -alpha),
    "rsub": lambda x, other, alpha=1: _add(other, x, -alpha),
    "mul": lambda x, other: _term(x) * other,
    "div": lambda x, other: _term(x) / other,
    "neg": lambda x: -x,
    "pow": lambda x, exponent: functools.reduce(operator.mul, [x] * int(exponent)),
    "clone": lambda x, **_: x,
    "_to_copy": lambda x, **_: x,
    "where": terms.choose,
    "masked_fill": lambda x, mask, value: terms.choose(mask, value, x),
    "sigmoid": terms.sigmoid,
    "tanh": terms.tanh,
    "silu": _SILU.value,
    "gelu": lambda x, approximate="none": _GELU[approximate].value(x),
    "sigmoid_backward": lambda grad, y: grad * (y * (1 - y)),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "silu_backward": lambda grad, x: grad * _SILU.slope(x),
    "gelu_backward": lambda grad, x, approximate="none": grad * _GELU[approximate].slope(x),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
    "standardize": lambda x, mean, inverse: (
        terms.standardize(x, mean, inverse) if mean else x * inverse
    ),
    "affine": _affine,
    "clamp_by_masks": lambda x, inside, upper, low, high: terms.choose(
        inside, x, terms.choose(upper, high, low)
    ),
    "scale_by_mask": lambda x, mask, on, off: terms.choose(mask, x * on, x * off if off else 0),
}


def formula_for(node: Node) -> Callable[..., Term] | None:
    """Return the formula of a node, or None if a program cannot compute it."""
    if node.info.namespace not in ("aten", "") or "rounding_mode" in node.kwargs:
        return None
    if node.name == "pow" and not is_whole_power(node.args[1]):
        return None
    if any(is_symbolic(x) or isinstance(x, complex) for x in (*node.args, *node.kwargs.values())):
        return None
    return FORMULAS.get(node.name)
