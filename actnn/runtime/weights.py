"""Tells weights, which are never lossy, from activations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from actnn._torch.autograd import base_of, function_of

ADAM_STATES = 2  # each as large as the gradients
_MOST_NODES = 256  # beside the leaves, of which one node may broadcast thousands
# What comes out of these depends on the batch, even if no input but the weight needs a gradient.
_READS_DATA = ("Embedding", "Convolution", "Addmm", "ScaledDotProduct", "Rnn")
_PICKS = "Index", "Gather"
_LEAF, _DATA, _PRODUCT, _FUNCTION, _OTHER = range(5)
_sorts: dict[type, int] = {}  # of nodes, by their type


def initialized(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Without those of a lazy module that has yet to run, which have no shape."""
    return [x for x in parameters if not nn.parameter.is_lazy(x)]


def local_bytes(parameters: Iterable[Tensor]) -> int:
    """Of a sharded weight, only this process's part."""
    parts = (x.to_local() if hasattr(x, "to_local") else x for x in initialized(parameters))
    return sum(x.numel() * x.element_size() for x in parts)


def _sort_of(node: Node) -> int:
    if hasattr(node, "variable"):
        return _LEAF
    name = type(node).__name__
    makes_activations = getattr(function_of(node), "makes_activations", False)
    if makes_activations or any(part in name for part in _READS_DATA):
        return _DATA
    if function_of(node) is not None:
        return _FUNCTION
    return _PRODUCT if name.startswith(("Mm", "Bmm")) else _OTHER


def is_parameter(x: Tensor) -> bool:
    base = base_of(x)
    return type(base) is not Tensor and isinstance(base, nn.Parameter)


def is_weight(x: Tensor) -> bool:
    """Whether it is a parameter, or is made of nothing else."""
    base = base_of(x)
    if base.is_leaf:
        return is_parameter(x)
    return _sorts.get(type(base.grad_fn)) != _DATA and _is_made_of_parameters(base)


def is_held_anyway(x: Tensor) -> bool:
    """A parameter, or a leaf that the graph holds on to in order to give it its gradient."""
    base = base_of(x)
    return is_parameter(x) or (base.requires_grad and base.is_leaf)


def _is_made_of_parameters(x: Tensor) -> bool:
    """A cast, a weight norm, a merged adapter: no larger than they are, or their product.

    So is what a Function makes of nothing else, as by gathering their shards.
    """
    pending: list[Any] = [(x.grad_fn, 0)]
    elements, is_product, visits, seen = 0, False, 0, set()
    while pending:
        if (node := pending.pop()[0]) is None:
            continue
        if (sort := _sorts.get(type(node))) is None:
            sort = _sorts[type(node)] = _sort_of(node)
        if sort == _DATA:
            return False
        if node in seen:
            continue
        seen.add(node)
        if sort == _LEAF:
            if not is_parameter(node.variable):
                return False
            elements += node.variable.numel()
            continue
        if (visits := visits + 1) >= _MOST_NODES:
            return False
        inputs = node.next_functions
        is_product |= type(node).__name__.startswith(_PICKS)  # as `experts[chosen]` may repeat some
        if sort != _OTHER:  # its result may be larger than what it is made of
            is_whole = all(each is not None for each, _ in inputs)
            if sort == _PRODUCT and not is_whole:
                return False
            is_product |= sort == _PRODUCT or (is_whole and node is x.grad_fn)
        pending += inputs
    return elements > 0 and (is_product or x.numel() <= elements)
