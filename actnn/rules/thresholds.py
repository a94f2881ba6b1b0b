"""Masks that a traced backward makes by comparing one value with numbers, as a clamp's does.

The cut may store such a mask in place of the value. A double backward then needs a value again,
and any will do that gives the same masks. No other mask of backward's own is ever stored.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from actnn.graph import Graph, Node, ancestors, is_symbolic, map_nodes


def compared_in(mask: Node, graph: Graph) -> Node | None:
    """Return the one forward value that a mask tests, element by element, if it is of that kind."""
    parts = ancestors([mask], graph.users.__contains__)
    values = [x for x in parts if x in graph.users]
    steps = [x for x in parts if x not in graph.users]
    is_simple = all(x.info.is_pointwise and not any(map(is_symbolic, x.args)) for x in steps)
    # After arithmetic, the numbers among the arguments would no longer be the bounds.
    is_simple &= all(x.spec and x.spec.dtype is torch.bool for x in steps)
    return values[0] if is_simple and len(values) == 1 and values[0] is not mask else None


def _evaluated(mask: Node, graph: Graph, x: Tensor) -> Tensor:
    known: dict[Node, Tensor] = {}
    for node in ancestors([mask], graph.users.__contains__):
        if node in graph.users:
            known[node] = x
        else:
            args, kwargs = map_nodes(known.__getitem__, (node.args, node.kwargs))
            known[node] = node.op(*args, **kwargs)
    return known[mask]


def agreeing_with(masks: Mapping[Node, Tensor], graph: Graph, x: Tensor) -> Tensor:
    """Return `x`, with other numbers wherever it does not give these masks of one value."""
    parts = ancestors(masks, graph.users.__contains__)
    given = (each for node in parts if node not in graph.users for each in node.args)
    bounds = sorted({0.0, *(each for each in given if type(each) in (int, float))})
    between = [(low + high) / 2 for low, high in itertools.pairwise(bounds)]

    def agrees(y: Tensor) -> Tensor:
        found = [_evaluated(node, graph, y) == mask for node, mask in masks.items()]
        return torch.stack(found).all(0)

    for number in (*between, 2 * bounds[0] - 1, 2 * bounds[-1] + 1, *bounds):
        other = x.new_full((), number)
        x = torch.where(~agrees(x) & agrees(other), other, x)
    return x
