"""Finds the values whose noise a later operator would magnify, and which therefore stay exact.

In `log(softmax(x))`, `sqrt(x * x)` or `x / x.norm()` a small value meets a huge gradient. The two
cancel, but the small value's noise is as large as that of its neighbours, and does not.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from actnn.graph import Graph, Node, Sizes, Spec, ancestors, evaluate
from actnn.rules.table import Style, rule_for
from actnn.rules.values import PICKS

LEAST_SAMPLE = 4  # elements under one statistic of a norm; fewer are all but determined by it
_LONG_ROW = 32  # from this length on, a row is packed with a scale of its own
_SOFTMAXES = "_softmax", "_safe_softmax"
# Their results have the range of their operands, under the names of both paths.
KEEPS_RANGE = frozenset({
    "mul", "div", "cumsum", "clone", "to_copy", "_to_copy", "tril", "triu", "view", "_unsafe_view",
    "_reshape_alias", "expand", "transpose", "permute", "t", "squeeze", "unsqueeze", "slice",
    "select",
})  # fmt: skip
_POLES = "sqrt", "rsqrt", "log", "log2", "log10", "reciprocal"


def is_by_long_rows(statistic: tuple[int, ...], x: Spec) -> bool:
    """Whether a tensor of this shape, broadcast to `x`, is constant along long runs of it."""
    run, shape = 1, (*[1] * (len(x.shape) - len(statistic)), *statistic)
    for dim in reversed(x.memory_order({})):
        if shape[dim] != 1:
            break
        run *= x.shape[dim]
    return run >= _LONG_ROW


def _is_opaque(node: Node) -> bool:
    is_rearranged = node.is_view or node.name in (*PICKS, "flip", "cat", "sum", "mean")
    return not (node.info.is_pointwise or is_rearranged)


def exponentials_at(value: Node, graph: Graph) -> list[Node]:
    """Return those with a factor `exp(a)` among a value and what it is multiplied by."""
    factors = (x for user in graph.users.get(value, ()) if user.name == "mul" for x in user.inputs)
    return [
        each
        for each in dict.fromkeys([value, *factors])
        if any(x.name == "exp" for x in ancestors([each], lambda x: x.name not in KEEPS_RANGE))
    ]


def _operand_of_pole(node: Node) -> Node | None:
    """Return the operand at whose zero the operator's slope is infinite, if it has one."""
    is_root = node.name == "pow" and isinstance(node.args[1], (int, float)) and node.args[1] < 1
    found = (
        node.args[1]
        if node.name == "div"
        else node.args[0]
        if is_root or node.name in _POLES
        else None
    )
    return found if isinstance(found, Node) else None


def _near_poles(graph: Graph, sizes: Sizes, weights: Collection[Node]) -> Iterator[Node]:
    for pole in graph.forward:
        if (operand := _operand_of_pole(pole)) is None or operand in weights:
            continue
        count = evaluate(operand.tensor.numel, sizes)
        for node in (x for x in ancestors([operand], _is_opaque) if x.spec):
            is_square = node.name == "pow" or (node.name == "mul" and node.args[0] is node.args[1])
            if is_square and evaluate(node.tensor.numel, sizes) < _LONG_ROW * count:
                yield from node.inputs
            yield from [node] * (node.name in _SOFTMAXES)
        # A norm that is written out by hand.
        for scaling in [pole] if pole.name == "div" else graph.users[pole]:
            x = max(scaling.inputs, key=lambda x: evaluate(x.tensor.numel, sizes) if x.spec else 0)
            if scaling.name in ("mul", "div") and evaluate(x.tensor.numel, sizes) > count > 1:
                statistic = min(
                    (each.tensor.at(sizes) for each in scaling.inputs), key=lambda spec: spec.numel
                )
                yield from [x] * (not is_by_long_rows(statistic.shape, x.tensor.at(sizes)))


def magnified_in(graph: Graph, sizes: Sizes, weights: Collection[Node]) -> set[Node]:
    """Return the values that backward must read exactly."""
    found, outputs = (
        set(_near_poles(graph, sizes, weights)),
        [x for x in graph.outputs if isinstance(x, Node)],
    )
    found.update(x for x in ancestors(outputs, _is_opaque) if x.name in _SOFTMAXES)
    trained = {
        x for x, gradient in zip(graph.inputs, graph.input_gradients, strict=True) if gradient
    }
    for node in graph.forward:
        trained.update([node] * (not trained.isdisjoint(node.inputs)))
        if (rule := rule_for(node.name)) is None:
            continue
        operands = [node.arguments[name] for name in rule.reads if name in node.arguments]
        if rule.is_product and any(x in trained and x not in weights for x in operands):
            found.update(x for x in operands if x not in trained)  # such as a graph's adjacency
        if rule.style is Style.NORM:
            statistics = max(
                (evaluate(x.tensor.numel, sizes) for x in graph.users[node] if x.args[1]), default=0
            )
            found.update(
                node.inputs[:1]
                * (evaluate(node.inputs[0].tensor.numel, sizes) < LEAST_SAMPLE * statistics)
            )
    return found
