"""Cuts one of Dynamo's graphs into consecutive stretches, each a module of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx


class Stretch(NamedTuple):
    module: fx.GraphModule
    inputs: Sequence[fx.Node]  # of the whole graph
    outputs: Sequence[fx.Node]


def extract(whole: fx.GraphModule, nodes: Sequence[fx.Node]) -> Stretch:
    """Return the stretch of these nodes. Alike ones get the same code, whatever their names."""
    inside, graph = set(nodes), fx.Graph()
    # The sizes come first, since a block may use symbols that none of its tensors shows alone.
    sizes = [
        x
        for x in whole.graph.find_nodes(op="placeholder")
        if isinstance(x.meta.get("example_value"), torch.SymInt)
    ]
    read = [*dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)]
    inputs = [*dict.fromkeys([*sizes, *(x for x in read if x.op != "get_attr")])]
    copies = {x: graph.placeholder(f"input_{at}") for at, x in enumerate(inputs)}
    for node, copy in copies.items():
        copy.meta["example_value"] = node.meta.get("example_value")
    for at, node in enumerate([*(x for x in read if x.op == "get_attr"), *nodes]):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"value_{at}")
        copies[node].meta = dict(node.meta)
    outputs = [x for x in nodes if not inside.issuperset(x.users)]
    graph.output(tuple(copies[x] for x in outputs))
    return Stretch(fx.GraphModule(whole, graph), inputs, outputs)
