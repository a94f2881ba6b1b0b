"""Tests whether autograd, given a block's forward operators, finds the block's own backward.

A double backward relies on that. It fails for a Function whose gradient is not the true
derivative, such as a straight-through estimator, since the forward operators do not show those.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from actnn.codec.autocast import autocast_off
from actnn.graph import Graph, Node, Role, Sizes, evaluate, is_symbolic
from actnn.rules.norms import BATCH_NORMS, RUNNING_STATISTICS
from actnn.runtime import randomness

_TOLERANCE, _TOLERANCE_IN_HALVES = 1e-3, 5e-2
_NEGLIGIBLE = 0.01  # of the longest gradient; that of a bias before a norm is all round-off


def filled(thing: Any, values: Mapping[Node, Any], sizes: Sizes) -> Any:
    if isinstance(thing, Node):
        return values[thing]
    if type(thing) in (list, tuple):
        return [filled(each, values, sizes) for each in thing]
    return evaluate(thing, sizes) if is_symbolic(thing) else thing


def run_again(node: Node, values: Mapping[Node, Any], sizes: Sizes) -> Any:
    """Return an operator's result, in a form that has a derivative and moves no statistics."""
    is_training = node.arguments.get("training") or node.arguments.get("train")
    if node.name.removesuffix("_backward") in BATCH_NORMS and is_training:
        node = node.with_arguments(dict.fromkeys(RUNNING_STATISTICS))
    args = filled(node.args, values, sizes)
    if node.name == "copy":
        return args[0].clone().copy_(args[1])
    op = Tensor.reshape if node.op is torch.ops.aten.view.default else node.op
    return op(*args, **{key: filled(x, values, sizes) for key, x in node.kwargs.items()})


def _made_up(node: Node, sizes: Sizes) -> Tensor:
    """Return values that most operators accept: indices of 0, open masks, positive buffers."""
    shape, strides, dtype, device = node.tensor.at(sizes)
    reach = max(0, 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)))
    if dtype.is_floating_point or dtype.is_complex:
        x = torch.rand(reach, device=device) * 0.8 + (0.1 if node.role is Role.BUFFER else -0.4)
    else:
        x = torch.full((reach,), dtype is torch.bool, device=device)
    return x.to(dtype).as_strided(shape, strides)


def _both_gradients(
    graph: Graph, sizes: Sizes, weights: Mapping[int, Tensor]
) -> list[tuple[Tensor | None, Tensor]]:
    values, trained = dict[Node, Any](), dict[Node, Node]()
    for at, (node, gradient) in enumerate(zip(graph.inputs, graph.input_gradients, strict=True)):
        if node.spec:
            x = weights[at].detach() if at in weights else _made_up(node, sizes)
            values[node] = x.requires_grad_(gradient is not None)
        trained |= {node: gradient} if gradient else {}
    ends = {x: grad for x, grad in zip(graph.outputs, graph.output_gradients, strict=True) if grad}
    values |= {grad: _made_up(grad, sizes) for grad in ends.values()}
    for lines, records in ((graph.forward, True), (graph.backward, False)):
        with torch.set_grad_enabled(records):
            for node in lines:
                values[node] = run_again(node, values, sizes)
    found = torch.autograd.grad(
        [values[x] for x in ends],
        [values[x] for x in trained],
        [values[x] for x in ends.values()],
        allow_unused=True,
    )
    return [*zip(found, (values[x] for x in trained.values()), strict=True)]


def is_rederivable(graph: Graph, sizes: Sizes, weights: Mapping[int, Tensor]) -> bool:
    """Compare the two on made-up inputs, and on the weights that are given by their positions."""
    state = randomness.state_of(graph.device)
    try:
        with autocast_off(graph.device), torch.random.fork_rng(devices=[]):
            pairs = _both_gradients(graph, sizes, weights)
    except RuntimeError as error:  # as if an operator has no derivative of its own
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return False
    finally:
        randomness.swap_state(state, graph.device)

    def length(x: Tensor) -> float:
        return float(x.detach().nan_to_num(0, 0, 0).abs().float().norm())

    has_halves = any(
        x.spec.dtype in (torch.bfloat16, torch.float16) for x in graph.forward if x.spec
    )
    tolerance = _TOLERANCE_IN_HALVES if has_halves else _TOLERANCE
    floor = _NEGLIGIBLE * max(length(own) for _, own in pairs)
    return all(
        length(own if found is None else found - own) <= tolerance * max(length(own), floor)
        for found, own in pairs
    )
