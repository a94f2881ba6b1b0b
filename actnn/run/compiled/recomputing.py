"""A pass over the joint graph: backward computes a block again from its inputs, packed or not."""

from __future__ import annotations

import itertools
import operator as python_operator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.traceback import annotate

from actnn._torch import compiler
from actnn.codec.operators import operator

_BLOCK = "actnn_block"
_OPERATORS = torch.ops.actnn
_READERS = "unpack_columns", "unpack_flags", "rebuild", "again"


def in_block(number: int) -> AbstractContextManager[Any]:
    """What is traced in here is computed again."""
    annotating: AbstractContextManager[Any] = annotate({_BLOCK: number})
    return annotating


@operator("(Tensor x, Tensor rebuilt) -> ()", lambda *_: None)
def stands_for(x: Tensor, rebuilt: Tensor) -> None:
    """Says in the graph that the block's backward starts from `rebuilt` in place of `x`."""


fx.node.has_side_effect(_OPERATORS.stands_for.default)


def _block_of(node: fx.Node) -> int | None:
    return None if compiler.is_in_backward(node) else node.meta.get("custom", {}).get(_BLOCK)


def _is_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point()


class _Replays:
    def __init__(self, graph: fx.Graph, after: fx.Node) -> None:
        self._graph, self._after, self._numbers = graph, after, itertools.count(2**20)
        self._copies: dict[tuple[int, fx.Node], fx.Node] = {}
        self.stand_ins: dict[tuple[int | None, fx.Node], fx.Node] = {}
        writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        self._overwritten = {each.args[0] for each in writes}
        for node in graph.nodes:
            if getattr(node.target, "is_view", False) and node.args[0] in self._overwritten:
                self._overwritten.add(node)

    def is_replayed(self, node: fx.Node, block: int) -> bool:
        """Indices, flags and what was drawn are kept, and with them every choice."""
        target: Any = node.target
        if node.op != "call_function" or _block_of(node) != block:
            return False
        if target is python_operator.getitem:
            return _is_float(node) and self.is_replayed(node.all_input_nodes[0], block)
        name, namespace = str(target), getattr(target, "namespace", "")
        is_ours = namespace == "actnn" and name.split(".")[1] in _READERS
        is_pure = namespace in ("aten", "prims") and not name.startswith("aten.copy_")
        if not (is_ours or is_pure) or _is_random(node):
            return False
        if "batch_norm" not in name and not self._overwritten.isdisjoint(node.all_input_nodes):
            return False  # a buffer will have changed by then
        is_number = isinstance(node.meta.get("val"), Tensor) and not _is_float(node)
        return is_ours or not is_number or self._follows_ours(node)

    @staticmethod
    def _follows_ours(node: fx.Node) -> bool:
        """The views of a mask that a packed input is rebuilt with."""
        while node.all_input_nodes and getattr(node.target, "namespace", "") == "aten":
            if _is_float(node := node.all_input_nodes[0]):
                return False
        return node.target is _OPERATORS.unpack_flags.default

    def copy_of(self, wanted: fx.Node, block: int) -> fx.Node:
        """At the graph's present place, unless it has been made already."""
        copies, pending = self._copies, [wanted]
        while pending:
            node = pending[-1]
            other = self.stand_ins.get((block, node))
            is_replayed = other is None and self.is_replayed(node, block)
            needed = [other] if other else node.all_input_nodes if is_replayed else []
            if (block, node) in copies:
                pending.pop()
            elif missing := [each for each in needed if (block, each) not in copies]:
                pending += missing
            elif other:
                copies[block, node] = copies[block, other]
            elif is_replayed:
                copies[block, node] = self._graph.node_copy(node, lambda x: copies[block, x])
                compiler.move_to_backward(copies[block, node])
            else:
                copies[block, node] = self._late(node)
        return copies[block, wanted]

    def _late(self, node: fx.Node) -> fx.Node:
        if not isinstance(value := node.meta.get("val"), Tensor):
            return node
        arguments = node, self._after, next(self._numbers)
        late = self._graph.call_function(_OPERATORS.again.default, arguments)
        late.meta["val"] = value
        compiler.move_to_backward(late)
        return late


def _is_random(node: fx.Node) -> bool:
    target: Any = node.target
    if "scaled_dot_product" in str(target):  # its only numbers that are floats by position
        return any(isinstance(x, float) and x > 0 for x in node.args)
    is_inductors = "inductor_" in str(target)
    return is_inductors or torch.Tag.nondeterministic_seeded in target.tags


def recompute_blocks(joint: fx.GraphModule) -> None:
    graph = joint.graph
    notes = graph.find_nodes(op="call_function", target=_OPERATORS.stands_for.default)
    stand_ins = {(_block_of(each), each.args[0]): each.args[1] for each in notes}
    for each in notes:
        graph.erase_node(each)
    if (after := compiler.gradient_input(graph)) is not None:
        replays = _Replays(graph, after)
        replays.stand_ins = stand_ins
        for node in [each for each in graph.nodes if compiler.is_in_backward(each)]:
            for x in node.all_input_nodes:
                # A block's own nodes may read its input too, and they say whose they are.
                own = node.meta.get("custom", {}).get(_BLOCK)
                block = own if (own, x) in stand_ins else _block_of(x)
                if block is not None and ((block, x) in stand_ins or replays.is_replayed(x, block)):
                    with graph.inserting_before(node):
                        node.replace_input_with(x, replays.copy_of(x, block))
    graph.eliminate_dead_code()
    joint.recompile()
