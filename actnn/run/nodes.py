"""Finds the autograd nodes that a scope has made, in order to see what they keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.autograd import next_node_number, node_number

_PLAIN = {int, float, bool, str, type(None), torch.Size}  # asking a Mapping about them is slow


def tensors_in(things: Iterable[object]) -> list[Tensor]:
    found = []
    for thing in things:
        if type(thing) in _PLAIN:
            continue
        if isinstance(thing, Tensor):
            found.append(thing)
        elif isinstance(thing, (tuple, list)):
            found += tensors_in(thing)
        elif isinstance(thing, Mapping):
            found += tensors_in(thing.values())
    return found


def replaced(kind: type, function: Callable[[Any], Any], thing: Any) -> Any:
    """Within tuples, lists and dictionaries. torch's own tree_map leaves cycles that hold them."""
    if isinstance(thing, kind):
        return function(thing)
    if type(thing) in (tuple, list):
        return type(thing)([replaced(kind, function, each) for each in thing])
    if type(thing) is dict:
        return {key: replaced(kind, function, each) for key, each in thing.items()}
    return thing


def _take(things: Iterable[object], numbers: set[int]) -> list[Node]:
    """The nodes behind `things` that have these numbers, which are removed."""
    pending, found = [(x.grad_fn, 0) for x in tensors_in(things)], []
    while pending and numbers:
        node = pending.pop()[0]
        if node is not None and (number := node_number(node)) in numbers:
            numbers.remove(number)
            found.append(node)
            if numbers:
                pending += node.next_functions
    return found


class Nodes:
    """Nodes are numbered as they are made, which tells when a search could find a new one."""

    def __init__(self) -> None:
        self.next = next_node_number()  # the runner sets it after each operator
        self.unseen: set[int] = set()  # made between operators, as by other people's Functions

    def catch_up(self) -> None:
        if (end := next_node_number()) > self.next:
            self.unseen.update(range(self.next, end))
            self.next = end

    def unseen_behind(self, things: Iterable[object]) -> list[Node]:
        self.catch_up()
        return _take(things, self.unseen) if self.unseen else []

    def of_operator(self, result: object) -> list[Node]:
        """Those that the running operator has made."""
        if next_node_number() == self.next:
            return []
        # A view's node may be made only when it is asked for.
        return _take([result], set(range(self.next, next_node_number() + 1)))
