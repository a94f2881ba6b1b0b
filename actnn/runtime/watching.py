"""Counts the memory that a step really allocates, also in code that is not ours."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import ORDINARY_TYPES, DispatchMode, has_own_operators
from actnn._torch.operators import describe
from actnn.runtime.tensors import tensors_in
from actnn.runtime.workspaces import workspace_of


class Watcher(DispatchMode):
    """Follows every storage that an operator creates on one device, until it is freed.

    This costs Python for each operator, so only a few steps are watched. What a kernel allocates
    for its own use is not seen. CUDA's allocator tells of that, and a CPU's does not.

    Args:
        device: whose memory counts.
        counts_workspaces: whether to work out what a CPU's kernels allocate for themselves.
    """

    def __init__(self, device: torch.device, counts_workspaces: bool) -> None:
        super().__init__()
        self.device, self.live, self._peak, self._allowed = device, 0, 0, 0
        self._counts_workspaces = counts_workspaces
        self._storages: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._handles: list[RemovableHandle] = []

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(has_own_operators, types)):
            return NotImplemented  # a subclass goes first, and its own operators then come here
        result, info = func(*args, **(kwargs or {})), describe(func)
        if not (info.is_view or info.name == "to_host"):
            given = {id(x.untyped_storage()) for x in _plain(tensors_in([args, kwargs]))}
            self.count(
                x for x in _plain(tensors_in([result])) if id(x.untyped_storage()) not in given
            )
        if self._counts_workspaces:
            least, most = workspace_of(info.name, args, result)
            self._peak = max(self._peak, self.live + least)
            self._allowed = max(self._allowed, self.live + most)
        return result

    def count(self, tensors: Iterable[Tensor]) -> None:
        for x in _plain(tensors):
            storage = x.untyped_storage()
            if x.device == self.device and id(storage) not in self._storages:
                reference = weakref.ref(storage, partial(self._forget, id(storage)))
                self._storages[id(storage)] = reference, storage.nbytes()
                self.live += storage.nbytes()
        self._peak = max(self._peak, self.live)

    def _forget(self, key: int, _: object = None) -> None:
        self.live -= self._storages.pop(key, (None, 0))[1]

    def mark(self) -> tuple[int, int]:
        """Return the peak since the last mark: as it was seen, and as a plan must allow for."""
        peaks = self._peak, max(self._peak, self._allowed)
        self._peak, self._allowed = self.live, 0
        return peaks

    def follow_backward(self, outputs: Iterable[Tensor], seen: set[Node]) -> None:
        """Watch each node behind these tensors while it runs, unless it is among `seen`."""
        pending = [x.grad_fn for x in outputs]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += (each for each, _ in node.next_functions)
                if (leaf := getattr(node, "variable", None)) is None:
                    node.register_prehook(self._before_node)
                elif isinstance(leaf, torch.nn.Parameter):  # its node may outlive the graph
                    self._handles.append(node.register_prehook(partial(self._before_weight, leaf)))

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __del__(self) -> None:
        self.close()

    @never_compiled
    def _before_node(self, gradients: Sequence[Tensor | None]) -> None:
        self.count(tensors_in(gradients))  # a loss outside the model has made the first
        self.push_for_this_node()

    @never_compiled
    def _before_weight(self, weight: Tensor, gradients: Sequence[Tensor | None]) -> None:
        for x in _plain(tensors_in(gradients)) if weight.grad is None else ():
            self._forget(id(x.untyped_storage()))  # it becomes `.grad`, which no budget counts


def _plain(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    return (x for x in tensors if type(x) in ORDINARY_TYPES and x.layout is torch.strided)
