"""Drops the views that a traced graph makes for nothing.

Tracing spells out a Linear as a transpose, a product and two reshapes, so half of a block's lines
are views. They cost the device nothing, but the host as much as a launch.
"""

from __future__ import annotations

from collections.abc import Hashable

from actnn.graph import Node, ancestors, nodes_in
from actnn.plan.functions import Function

_RESHAPES = "view", "_unsafe_view"
_PERMUTATIONS = "t", "transpose", "permute"


def _is_among(node: Node, names: tuple[str, ...]) -> bool:
    """`view` can also change the type, which is no reshape."""
    return node.name in names and node.tensor.dtype is node.args[0].tensor.dtype


def _shortened(view: Node) -> Node:
    """Return an earlier value that equals the view, or else a view of an earlier one."""
    for kind in (_RESHAPES, _PERMUTATIONS):
        base: Node = view
        while _is_among(base, kind):
            base = base.inputs[0]
            if base.spec == view.spec:
                return base
    base = view.args[0]
    if _is_among(view, _RESHAPES) and _is_among(base, _RESHAPES):
        # Other strides in dimensions of size 1 could make PyTorch pick another kernel.
        specs = view.tensor, base.args[0].tensor
        if all(x == x.contiguous(x.shape) for x in specs):
            return view.with_inputs(lambda _: base.args[0])
    return view


def with_fewer_views(function: Function) -> Function:
    """Return the same function with each view made once, and none that another undoes."""
    new: dict[Node, Node] = {}
    known: dict[Hashable, Node] = {}
    lines: dict[Node, None] = {}
    for old in function.lines:
        line = old.with_inputs(lambda x: new.get(x, x))
        if line.info.is_view and line.spec and line.args[0].spec:
            if (shorter := _shortened(line)).args[:1] and shorter.info.is_view:
                key = shorter.op, shorter.args[0], repr((shorter.args[1:], shorter.kwargs))
                shorter = known.setdefault(key, shorter) if len(shorter.inputs) == 1 else shorter
            line = shorter
        new[old] = line
        lines[line] = None
    results = [new.get(x, x) if isinstance(x, Node) else x for x in function.results]
    used = set(ancestors([*nodes_in(results), *(x for x in lines if not x.info.is_view)]))
    used -= set(function.parameters)
    return Function(function.parameters, [x for x in lines if x in used], results)
