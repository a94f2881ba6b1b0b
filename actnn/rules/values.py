"""Sorts the values of a graph: which are weights, and which must never be packed."""

from __future__ import annotations

import math
from collections.abc import Iterator

from actnn.graph import Graph, Node, Role, ancestors
from actnn.rules.table import rule_for

PICKS = "index", "index_select", "gather"  # as `experts[chosen]` does
_EXPONENTIALS = "_softmax", "_safe_softmax", "_log_softmax", "exp", "logsumexp"
_CARRIERS = "add", "sub", "mul", "div", "where", "masked_fill", "_to_copy", "clone", "cat"
_LEAST_FILL = 1e4


def is_random(node: Node) -> bool:
    return node.info.is_seeded and node.arguments.get("dropout_p") != 0


def weights_in(graph: Graph) -> set[Node]:
    """Return the values that do not depend on the batch, and the parts picked out of those."""
    weights = {x for x in graph.inputs if x.role in (Role.PARAMETER, Role.BUFFER)}
    for node in (*graph.forward, *graph.backward):
        sources = node.inputs[:1] if node.name in PICKS else node.inputs
        if weights.issuperset(sources) and not is_random(node) and not node.is_gradient:
            weights.add(node)
    return weights


def _numbers_in(node: Node) -> Iterator[float]:
    constants = (x.root for x in node.inputs if not x.root.inputs)
    for each in (node, *constants):
        yield from (x for x in each.args if isinstance(x, float))


def _carries(node: Node) -> bool:
    return node.is_view or node.name in _CARRIERS


def unpackable_in(graph: Graph) -> set[Node]:
    """Return the values that may be derived from lossy ones, but never rounded themselves.

    A mask's fills, such as -1e9, would swamp their neighbours, and an exponential turns the noise
    of its argument into a bias.
    """
    scores = [x.inputs[0] for x in graph.forward if x.name in _EXPONENTIALS]
    found = set(ancestors(scores, stop=lambda node: not _carries(node)))
    filled, infinite = set[Node](), set[Node]()
    for node in graph.forward:
        is_fill = node.name in ("where", "masked_fill") and any(
            abs(x) >= _LEAST_FILL for x in _numbers_in(node)
        )
        if is_fill or (_carries(node) and not filled.isdisjoint(node.inputs)):
            filled.add(node)
        # A row that is all -inf has probabilities of NaN, which would spread to their group.
        is_passed_on = (_carries(node) or node.name == "_softmax") and not infinite.isdisjoint(
            node.inputs
        )
        if is_passed_on or (is_fill and -math.inf in _numbers_in(node)):
            infinite.add(node)
        rule = rule_for(node.name)
        if (rule and not rule.is_result_packable) or (node.is_view and node.root in found):
            found.add(node)
    return found | filled | infinite
