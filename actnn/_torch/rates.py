"""Makes a drop rate an input of Dynamo's graph, so that blocks which differ in it share one trace.

Dynamo can pass a float that has changed as a float64 tensor, and guards on what the code asks of
it. But AOTAutograd cannot follow its `item()`, so the arithmetic moves onto the tensor. PyTorch
wraps a Python number in just such a tensor, so the results keep their bits.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from actnn._torch.draws import AT_ANY_RATE

_COMMUTATIVE = "add", "mul"
_ARITHMETIC = *_COMMUTATIVE, "sub", "truediv", "div", "mul_", "div_", "imul", "itruediv"
_FRESH = "empty", "new_empty", "empty_like"


@contextmanager
def drawing_at_any_rate() -> Iterator[None]:
    """Keep `bernoulli_` from reading its rate while Dynamo traces, which would add a guard."""
    from torch._subclasses import FakeTensor

    def draw(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_varying = bool(args) and isinstance(args[0], torch.SymFloat)
        return Tensor.bernoulli_(x, *args[is_varying:], **kwargs)

    FakeTensor.bernoulli_ = draw  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        del FakeTensor.bernoulli_


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_wide(thing: Any) -> bool:
    """Whether it is a tensor whose type a float64 scalar leaves as it is."""
    x = thing.meta.get("example_value") if isinstance(thing, fx.Node) else None
    return isinstance(x, Tensor) and x.dim() > 0 and x.is_floating_point()


def _take_rate(node: fx.Node, rates: set[fx.Node]) -> bool:
    """Let a node read a tensor in place of a float. Return False if its result could differ."""
    if len(node.args) != 2 or node.kwargs:
        return False
    first, name = node.args[0], _name(node)
    if name == "bernoulli_" and isinstance(first, fx.Node):
        node.op, node.target = "call_function", AT_ANY_RATE
        return _name(first) in _FRESH and len(first.users) == 1
    if name in _ARITHMETIC and rates.issuperset(node.all_input_nodes):
        rates.add(node)
        return first in rates or node.target is not operator.truediv  # that takes a reciprocal
    if name in _COMMUTATIVE and first in rates:
        node.args = node.args[::-1]
    return name in _ARITHMETIC and _is_wide(node.args[0])


def pass_rates_as_tensors(module: fx.GraphModule) -> None:
    """Rewrite the graph in place.

    Raises:
        NotImplementedError: if it does anything else with a float that varies.
    """
    graph, rates = module.graph, set[fx.Node]()
    for node in reversed(graph.nodes):
        is_number = isinstance(node.meta.get("example_value"), (torch.SymFloat, torch.SymBool))
        if is_number and node.op != "placeholder" and not node.users:  # it served a guard
            graph.erase_node(node)
    for node in [*graph.nodes]:
        given = node.all_input_nodes
        if _name(node) == "item" and given[0].op == "placeholder":
            rates.add(given[0])
            node.replace_all_uses_with(given[0])
            graph.erase_node(node)
            is_possible = given[0].meta["example_value"].is_cpu
        else:
            is_possible = rates.isdisjoint(given) or _take_rate(node, rates)
        if not is_possible:
            raise NotImplementedError(f"{_name(node)} needs the value of a float")
    module.recompile()
