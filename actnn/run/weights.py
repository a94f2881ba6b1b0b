"""Tells weights, which are never lossy, from activations."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from actnn._torch.autograd import base_of, function_of
from actnn._torch.dispatch import is_traced
from actnn.tape import Role

_MOST_NODES = 24
_ACTIVATION = "actnn_activation"
_INPUT = "actnn_input_is_weight"
# What comes out of these depends on the batch, even if no input but the weight needs a gradient.
_READS_DATA = ("Embedding", "Convolution", "Addmm", "Index", "Gather")
_PRODUCTS = ("Mm", "Bmm")


@functools.cache
def _reads_data(name: str) -> bool:
    return any(part in name for part in _READS_DATA)


def mark_input(x: Tensor, is_weight: bool) -> None:
    """In a graph that is being compiled, weights and activations alike come in as plain leaves."""
    vars(x.untyped_storage())[_INPUT] = is_weight


def is_graph_input(x: Tensor) -> bool:
    return is_traced(x) and hasattr(x.untyped_storage(), _INPUT)


def is_parameter(x: Tensor) -> bool:
    if is_traced(x):
        return x.layout == torch.strided and getattr(x.untyped_storage(), _INPUT, False)
    base = base_of(x)
    return type(base) is not Tensor and isinstance(base, nn.Parameter)


def role_of(x: Tensor) -> Role:
    if is_parameter(x):
        return Role.PARAMETER
    if is_held_anyway(x):
        return Role.LEAF
    return Role.COMPUTED_WEIGHT if is_computed_weight(x) else Role.ACTIVATION


def may_overwrite(x: Tensor) -> bool:
    """False where PyTorch may refuse an in-place operator."""
    return not (is_graph_input(x) or (x.requires_grad and base_of(x).grad_fn is None))


def is_weight(x: Tensor) -> bool:
    return is_parameter(x) or is_computed_weight(x)


def is_held_anyway(x: Tensor) -> bool:
    """A parameter, or a leaf that the graph holds on to in order to give it its gradient."""
    base = base_of(x)
    return is_parameter(x) or (base.requires_grad and base.grad_fn is None and not is_traced(x))


def is_computed_weight(x: Tensor) -> bool:
    """A cast, a weight norm, a merged adapter: made of parameters, and no larger than they are."""
    if (first := x.grad_fn) is None or _ACTIVATION in first.metadata:
        return False
    made_of = _parameters_behind(first)
    if made_of is None:  # the walks from later nodes can stop here
        first.metadata[_ACTIVATION] = True
        return False
    elements, is_product = made_of
    return elements > 0 and (is_product or base_of(x).numel() <= elements)


def _parameters_behind(first: Node) -> tuple[int, bool] | None:
    """Their elements, and whether a matrix product combines them. None if data goes in too."""
    pending, elements, is_product = [first], 0, False
    for _ in range(_MOST_NODES):
        if not pending:
            return elements, is_product
        node = pending.pop()
        if (leaf := getattr(node, "variable", None)) is not None:
            if not is_parameter(leaf):
                return None
            elements += leaf.numel()
            continue
        if getattr(function_of(node), "makes_activations", False) or _ACTIVATION in node.metadata:
            return None
        name, inputs = node.name(), [each for each, _ in node.next_functions]
        if _reads_data(name):
            return None
        if name.startswith(_PRODUCTS):
            if None in inputs:
                return None
            is_product = True
        pending.extend(filter(None, inputs))
    return None
