"""A norm's result, derived from its lossy input and its exact statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from actnn.graph import Dim, Graph, Node
from actnn.rules.operators import affine, standardize

_VIEW = torch.ops.aten.view.default
ROW_NORMS = "native_layer_norm", "_fused_rms_norm"
BATCH_NORMS = "native_batch_norm", "cudnn_batch_norm"
RUNNING_STATISTICS = "running_mean", "running_var"


class Norm(NamedTuple):
    """One call of a norm. Element i of its input has the statistics `i // inner % count`."""

    call: Node
    mean: Node | None
    inverse: Node
    count: Dim
    inner: Dim

    @property
    def is_by_row(self) -> bool:
        return self.call.name in ROW_NORMS

    @property
    def input(self) -> Node:
        return self.call.inputs[0]


def norms_in(graph: Graph) -> dict[Node, Norm]:
    """Return the norms that compute their own statistics, on an input whose layout suits them."""
    found = {}
    for call in graph.forward:
        if call.name not in (*ROW_NORMS, *BATCH_NORMS, "native_group_norm"):
            continue
        items, spec = {x.args[1]: x for x in graph.users[call]}, call.inputs[0].tensor
        mean, inverse = (None, items.get(1)) if "rms" in call.name else (items.get(1), items.get(2))
        if inverse is None or (mean is None and "rms" not in call.name):
            continue
        count = inverse.tensor.numel
        if call.name in BATCH_NORMS:
            if call.arguments["training"] and spec.is_dense and spec.shape[1] != 1:
                found[call] = Norm(call, mean, inverse, count, spec.strides[1])
        elif spec.is_contiguous:
            inner = spec.numel / count if type(count) is not int else spec.numel // count
            inner = int(inner) if getattr(inner, "is_Integer", False) else inner
            found[call] = Norm(call, mean, inverse, count, inner)
    return found


def _viewed(x: Node | None, shape: tuple[Dim, ...]) -> Node | None:
    return x and Node(_VIEW, (x, list(shape)), spec=x.tensor.contiguous(shape))


def derive_result(norm: Norm, result: Node, x: Node, exact: Callable[[Node], Node]) -> Node:
    """Return a node for `result`, given one for the norm's input and a way to get exact values."""
    given, spec = norm.call.arguments, x.tensor
    mean, inverse, weight, bias = (
        each and exact(each)
        for each in (norm.mean, norm.inverse, given["weight"], given.get("bias"))
    )
    wide = spec._replace(dtype=torch.float32)
    by_channel = (spec.shape[1], *[1] * (len(spec.shape) - 2)) if len(spec.shape) > 1 else ()
    if norm.call.name in BATCH_NORMS:
        operands = x, _viewed(mean, by_channel), _viewed(inverse, by_channel)
        normalized: Node | None = Node(standardize, operands, spec=wide)
    else:
        rows, column = (norm.count, norm.inner), (norm.count, 1)
        in_rows = _viewed(x, rows), _viewed(mean, column), _viewed(inverse, column)
        normalized = _viewed(Node(standardize, in_rows, spec=wide.contiguous(rows)), spec.shape)
    if not norm.is_by_row:
        weight, bias = _viewed(weight, by_channel), _viewed(bias, by_channel)
    return Node(affine, (normalized, weight, bias), spec=result.spec)
