"""Looks into the autograd graph for what operators without a rule keep."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node

from actnn.store.values import Values
from actnn.store.weights import is_held_anyway
from actnn.torch_internals import is_ordinary, next_node_number, node_number, parts_of


def tensors_in(things: Iterable[object]) -> Iterator[Tensor]:
    for thing in things:
        if isinstance(thing, Tensor):
            yield thing
        elif isinstance(thing, (tuple, list)):
            yield from tensors_in(thing)
        elif isinstance(thing, Mapping):
            yield from tensors_in(thing.values())


class Watcher:
    def __init__(self) -> None:
        self.values = Values()
        self._first = next_node_number()
        self._seen: set[int] = set()
        self._unusual: set[int] = set()
        self.compiled_payloads: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def new_nodes(self, things: Iterable[object]) -> list[Node]:
        """The nodes behind `things` that this scope has made and not yet seen."""
        pending = [x.grad_fn for x in tensors_in(things)]
        found, end = [], next_node_number()
        while pending:
            node = pending.pop()
            number = -1 if node is None else node_number(node)
            if node is not None and self._first <= number < end and number not in self._seen:
                self._seen.add(number)
                found.append(node)
                pending.extend(each for each, _ in node.next_functions)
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
