"""Keeps the backward of an unused output from spoiling the other gradients.

PyTorch never runs that branch. A block's graph runs it on zeros, and zero times an infinite slope
is NaN, as for an entropy that is only logged. So where a branch joins others, it is switched off
unless one of its outputs has a gradient.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from actnn.graph import Graph, Node, Spec
from actnn.rules.operators import is_any_used


def _switched(x: Node, gradients: list[Node]) -> Node:
    spec = Spec((), (), torch.bool, x.tensor.device)
    is_used = Node(is_any_used, (spec.device, *gradients), spec=spec)
    return replace(x, op=torch.ops.aten.where.ScalarOther, args=(is_used, x, 0.0), kwargs={})


def _ends_of_branches(graph: Graph, given: list[Node]) -> dict[Node, set[Node]]:
    """Return the end of each branch that reads forward values, and the gradients that feed it."""
    sources, at_risk, ends = {x: {x} for x in given}, set[Node](), dict[Node, set[Node]]()
    for node in graph.backward:
        own = sources[node] = {each for x in node.inputs for each in sources.get(x, ())}
        for x in node.inputs:
            if x in at_risk and sources[x] < own and x.root.spec and x.root.spec.is_dense:
                ends[x.root] = sources[x]
        if own and any(
            not sources.get(x) or (x in at_risk and x.root not in ends) for x in node.inputs
        ):
            at_risk.add(node)
    return ends


def with_switches(graph: Graph) -> Graph:
    """Return the graph with a switch at the end of each output's own part of backward."""
    given = [*filter(None, graph.output_gradients)]
    if not (ends := _ends_of_branches(graph, given)):
        return graph
    new: dict[Node, Node] = {}
    backward: list[Node] = []
    for node in graph.backward:
        is_changed = not new.keys().isdisjoint(node.inputs)
        backward.append(found := node.with_inputs(lambda x: new.get(x, x)) if is_changed else node)
        if node in ends:
            found = _switched(found, [x for x in given if x in ends[node]])
            backward += found.args[0], found
        if found is not node:
            new[node] = found
    results = [x and new.get(x, x) for x in graph.input_gradients]
    return replace(graph, backward=backward, input_gradients=results)
