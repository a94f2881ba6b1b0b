"""Looks into the autograd graph for what operators without a rule keep."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node

from actnn.store.values import Values
from actnn.store.weights import is_held_anyway
from actnn.torch_internals import is_fake, is_ordinary, next_node_number, node_number, parts_of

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


class Watcher:
    """Nodes are numbered as they are made, which tells when a walk could find a new one."""

    def __init__(self) -> None:
        self.values = Values()
        self.compiled_payloads: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._next = next_node_number()
        self._unseen: set[int] = set()
        self._unusual: set[int] = set()

    def has_unseen_nodes(self) -> bool:
        if (end := next_node_number()) > self._next:
            self._unseen.update(range(self._next, end))
            self._next = end
        return bool(self._unseen)

    def dismiss_since(self, first: int) -> None:
        """What an operator has made besides its result's nodes: views, tokens, dropped graphs."""
        if self._unseen:
            self._unseen.difference_update(range(first, self._next))
        self._next = next_node_number()

    def new_nodes(self, things: Iterable[object]) -> list[Node]:
        """The nodes behind `things` that this scope has made and not yet seen."""
        if not self.has_unseen_nodes():
            return []
        pending = [(x.grad_fn, 0) for x in tensors_in(things) if not is_fake(x)]
        found, unseen = [], self._unseen
        while pending and unseen:
            node = pending.pop()[0]
            if node is not None and (number := node_number(node)) in unseen:
                unseen.remove(number)
                found.append(node)
                if unseen:
                    pending += node.next_functions
        return found

    def plain_bytes(self, x: Tensor) -> int:
        """The bytes that keeping `x` adds to what plain PyTorch keeps."""
        if is_held_anyway(x):
            return 0
        if not is_ordinary(x):
            is_new = id(x) not in self._unusual
            self._unusual.add(id(x))
            return sum(part.numel() * part.element_size() for part in parts_of(x)) if is_new else 0
        block = self.values.block(x)
        is_new, block.counted_before = not block.counted_before, True
        return x.untyped_storage().nbytes() if is_new else 0
