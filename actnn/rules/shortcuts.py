"""Patterns of several nodes whose backward is one kernel: the last node does it for the others.

It hands an earlier node of ours the gradients that this would have worked out, and returns none
for the value between them. So that value's own gradient never exists, and nobody may have asked
for it. A measured step hands nothing over, since its trials need every node's own gradient; so a
shortcut rounds where the nodes one by one would, and gives their very bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from actnn._torch.autograd import averages_rows, backward_pass_id, node_number
from actnn._torch.dispatch import stream_of
from actnn.codec.programs import terms, tiling
from actnn.codec.programs.terms import Formula, Term
from actnn.rules import fused_products
from actnn.rules.formulas import CURVES, Curve
from actnn.rules.fused_norms import across_rows
from actnn.rules.rule import Gradients
from actnn.saved.fusion import Fusion
from actnn.saved.reading import Holdings, Reading

_CAST = "ToCopyBackward0"


class TakesMask(NamedTuple):
    """A backward that can apply a ReLU's mask as it reads its gradient."""

    backward: Callable[..., Gradients | None]


class Activation(NamedTuple):
    curve: Curve
    dtype: torch.dtype


class Product(NamedTuple):
    """For each factor: its shape, its type, and the read by which its gradient is multiplied."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, torch.dtype]
    reads: tuple[int | None, ...]
    statistic: int | None  # the factor that has one number for each row of the other


def _unwatched(node: Any, saved: Reading) -> bool:
    return node is not None and node_number(node) in saved.holdings.unwatched


def _behind(node: Any, edge: int = 0) -> Any:
    return node.next_functions[edge][0]


def _past_cast(node: Any, saved: Reading) -> Any:
    return _behind(node) if _unwatched(node, saved) and node.name() == _CAST else node


def _pattern(node: Any, grad: Tensor, saved: Reading) -> Any:
    """Of a node of ours that can be spared its work."""
    holdings = getattr(node, "holdings", None)
    if type(holdings) is not Holdings or holdings.rule.pattern is None or holdings.output:
        return None
    # With no gradient between them, autograd would not make one stream wait for another.
    is_near = holdings.step is saved.holdings.step and holdings.stream == stream_of(grad)
    is_free = (
        is_near
        and not (holdings.is_hooked or holdings.rule.setting.has_hooks)
        and _unwatched(node, saved)
    )
    return holdings.rule.pattern if is_free else None


def _reading(node: Any, saved: Reading) -> Reading:
    return Reading(
        node.holdings, node.saved_tensors, node.needs_input_grad[1:], True, saved.slice_bytes
    )


def _hand(node: Any, gradients: Gradients) -> None:
    node.holdings.handed.setdefault(backward_pass_id(), []).append(gradients)


def relu(grad: Tensor, saved: Reading) -> bool:
    """Whether the BatchNorm before it has been served."""
    norm = _behind(saved.node)
    if type(pattern := _pattern(norm, grad, saved)) is not TakesMask:
        return False
    found = pattern.backward(
        grad, _reading(norm, saved), (saved.extra(0), saved.holdings.extras[1])
    )
    if found is not None:
        _hand(norm, found)
    return found is not None


def product(own: Product, grad: Tensor, saved: Reading) -> Gradients | None:
    """Alone, or with the activation that gates it, or with all of an RMSNorm written by hand."""
    if saved.node is not None and (found := _rms_norm(own, grad, saved)):
        return found
    wanted = [at for at, read in enumerate(own.reads) if read is not None and saved.needs[at]]
    fusions = (saved.fusion(own.reads[at] or 0) for at in wanted)
    fusion = next((x for x in fusions if x is not None and x.layout.shape == grad.shape), None)
    if fusion is None:
        return None
    targets = [
        fused_products.target_for(own.shapes[at], own.dtypes[at], fusion.layout) for at in wanted
    ]
    factors = [saved.formula(own.reads[at] or 0, fusion) for at in wanted]
    if None in targets or None in factors or (g := fusion.gradient(grad)) is None:
        return None
    products: list[Any] = [
        (target, g, factor) for target, factor in zip(targets, factors, strict=True)
    ]
    gates = {}
    for nth, at in enumerate(wanted if saved.may_hand_over else ()):
        node, (target, _, factor) = _behind(saved.node, at), products[nth]
        gate = not target.sums and _pattern(node, grad, saved)
        if type(gate) is Activation and (x := _gate_input(node, saved, fusion)):
            gates[at] = node
            products[nth] = (
                target._replace(dtype=gate.dtype),
                _stored(g, factor, target.dtype),
                (gate.curve.slope, x),
            )
    results = dict(zip(wanted, fused_products.times(fusion, products), strict=True))
    for at, node in gates.items():
        _hand(node, [results.pop(at)])
    return results.get(0), results.get(1)


def _stored(grad: Formula, factor: Formula, dtype: torch.dtype) -> Formula:
    return terms.rounded, (Term.__mul__, grad, factor), dtype


def _gate_input(node: Any, saved: Reading, fusion: Fusion) -> Formula | None:
    """If the activation's own backward would be a program too."""
    reading = _reading(node, saved)
    return None if reading.fusion(0) is None else reading.formula(0, fusion)


def _is_norm(node: Any, own: Product, grad: Tensor, saved: Reading) -> bool:
    """Whether `node` multiplies x by rsqrt(mean(x^2) + a constant) over rows."""
    if own.statistic is None or None in own.reads:
        return False
    edges = node.next_functions
    x, node = edges[1 - own.statistic], edges[own.statistic][0]
    if not (_unwatched(node, saved) and node.name() == "RsqrtBackward0"):
        return False
    if _unwatched(node := _behind(node), saved) and node.name() in ("AddBackward0", "AddBackward1"):
        node, *others = (each for each, _ in node.next_functions)
        node = None if any(others) else node
    if not (_unwatched(node, saved) and averages_rows(node, own.shapes[1 - own.statistic])):
        return False
    pattern = _pattern(square := _behind(node), grad, saved)
    if type(pattern) is not Activation or pattern.curve is not CURVES["square"]:
        return False
    edge = square.next_functions[0]
    is_cast = edge != x and _past_cast(edge[0], saved) is not edge[0]
    return bool((edge[0].next_functions[0] if is_cast else edge) == x)


def _only(at: int, gradient: Tensor | None = None) -> Gradients:
    return (None, gradient) if at else (gradient, None)


def _rms_norm(own: Product, grad: Tensor, saved: Reading) -> Gradients | None:
    """`own` is either the product with the statistic, or that with the weight which follows it."""
    node, norm, width = saved.node, own, grad.shape[-1:]
    is_weighted = own.statistic is None
    if is_weighted:
        if not saved.may_hand_over or width not in own.shapes or width == grad.shape:
            return None
        weight = own.shapes.index(width)
        node = _past_cast(_behind(node, 1 - weight), saved)
        if type(norm := _pattern(node, grad, saved)) is not Product:
            return None
    if not _is_norm(node, norm, grad, saved):
        return None
    at, reading = 1 - (norm.statistic or 0), _reading(node, saved) if is_weighted else saved
    of_x, of_statistic = norm.reads[1 - at] or 0, norm.reads[at] or 0
    fusion, wants_weight = reading.fusion(of_x), is_weighted and saved.needs[weight]
    if fusion is None or fusion.layout.shape != grad.shape or not fusion.layout.is_contiguous:
        return None
    read = [reading.formula(of_x, fusion), reading.formula(of_statistic, fusion)]
    if is_weighted:
        read += [
            saved.formula(own.reads[each] or 0, fusion)
            for each in (1 - weight, weight)[: 1 + wants_weight]
        ]
    if (
        None in read
        or not tiling.can_sum(width[0], 1, wants_weight)
        or (g := fusion.gradient(grad)) is None
    ):
        return None
    x, inverse, *others = cast("list[Formula]", read)
    before = g
    if is_weighted:
        before = (
            terms.rounded,
            _stored(g, others[0], own.dtypes[1 - weight]),
            torch.promote_types(*norm.dtypes),
        )
    across = across_rows, width[0], before, (Term.__mul__, x, inverse)
    products: list[Any] = [
        (fused_products.target_for(grad.shape, norm.dtypes[at], fusion.layout), across, inverse)
    ]
    if wants_weight:
        products.append(
            (fused_products.target_for(width, own.dtypes[weight], fusion.layout), g, others[1])
        )
    grad_x, *grad_weight = fused_products.times(fusion, products)
    if not is_weighted:
        return _only(at, grad_x)
    _hand(node, _only(at, grad_x))
    return _only(weight, *grad_weight)
