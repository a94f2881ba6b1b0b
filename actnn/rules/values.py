"""Sorts the values of a graph: which are weights, and which must never be packed."""

from __future__ import annotations

from collections.abc import Iterator

from actnn.graph import Graph, Node, Role, Sizes, ancestors, evaluate
from actnn.rules.table import rule_for

_PICKS = "index", "index_select", "gather"  # as `experts[chosen]` does
_EXPONENTIALS = "_softmax", "_safe_softmax", "_log_softmax", "exp", "logsumexp"
_CARRIERS = "add", "sub", "mul", "div", "where", "masked_fill", "_to_copy", "clone", "cat"
_SOFTMAXES = "_softmax", "_safe_softmax"
_POLES = "sqrt", "rsqrt", "log", "log2", "log10", "reciprocal"
_LEAST_FILL = 1e4
_MANY = 32  # a sum of so many squares is far from zero, unless all of them are


def is_random(node: Node) -> bool:
    return node.info.is_seeded and node.arguments.get("dropout_p") != 0


def weights_in(graph: Graph) -> set[Node]:
    """Return the values that do not depend on the batch, and the parts picked out of those."""
    weights = {x for x in graph.inputs if x.role in (Role.PARAMETER, Role.BUFFER)}
    for node in (*graph.forward, *graph.backward):
        sources = node.inputs[:1] if node.name in _PICKS else node.inputs
        if weights.issuperset(sources) and not is_random(node) and not node.is_gradient:
            weights.add(node)
    return weights


def _numbers_in(node: Node) -> Iterator[float]:
    constants = (x.root for x in node.inputs if not x.root.inputs)
    for each in (node, *constants):
        yield from (x for x in each.args if isinstance(x, float))


def _carries(node: Node) -> bool:
    return node.is_view or node.name in _CARRIERS


def _operand_of_pole(node: Node) -> Node | None:
    """Return the operand at whose zero the operator's slope is infinite, if it has one."""
    is_root = node.name == "pow" and isinstance(node.args[1], (int, float)) and node.args[1] < 1
    found = node.args[1] if node.name == "div" else node.args[0] if is_root or node.name in _POLES else None
    return found if isinstance(found, Node) else None


def magnified_in(graph: Graph, sizes: Sizes) -> set[Node]:
    """Return the values that must stay exact because a small one may meet a huge gradient.

    In `log(softmax(x))` or `sqrt(x * x)` the two factors cancel, and the noise of the small one
    would not. Probabilities that leave the block may meet the same.
    """

    def count(node: Node) -> int:
        return evaluate(node.spec.numel, sizes) if node.spec else 0

    def is_opaque(node: Node) -> bool:
        is_rearranged = node.is_view or node.name in (*_PICKS, "flip", "cat", "sum", "mean")
        return not (node.info.is_pointwise or is_rearranged)

    found, outputs = set[Node](), [x for x in graph.outputs if isinstance(x, Node)]
    for operand in filter(None, map(_operand_of_pole, graph.forward)):
        for node in ancestors([operand], is_opaque):
            is_square = node.name == "pow" or (node.name == "mul" and node.args[0] is node.args[1])
            if is_square and count(node) < _MANY * count(operand):
                found.update(node.inputs)
            found.update([node] if node.name in _SOFTMAXES else [])
    return found | {x for x in ancestors(outputs, is_opaque) if x.name in _SOFTMAXES}


def unpackable_in(graph: Graph) -> set[Node]:
    """Return the values that may be derived from lossy ones, but never rounded themselves.

    A mask's fills, such as -1e9, would swamp their neighbours, and an exponential turns the noise
    of its argument into a bias.
    """
    scores = [x.inputs[0] for x in graph.forward if x.name in _EXPONENTIALS]
    found = set(ancestors(scores, stop=lambda node: not _carries(node)))
    filled: set[Node] = set()
    for node in graph.forward:
        is_fill = node.name in ("where", "masked_fill") and any(
            abs(x) >= _LEAST_FILL for x in _numbers_in(node)
        )
        if is_fill or (_carries(node) and not filled.isdisjoint(node.inputs)):
            filled.add(node)
        rule = rule_for(node.name)
        if (rule and not rule.is_result_packable) or (node.is_view and node.root in found):
            found.add(node)
    return found | filled
