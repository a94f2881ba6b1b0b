"""Makes the second run of a checkpointed block see what its first run saw, or else raises.

`torch.utils.checkpoint` puts back only PyTorch's default random streams and autocast. This also
puts back other generators, and the Python state of snapshot.py. Of all else it compares what
reaches the operators: a fingerprint of the tensors, the Python numbers, and the order of the calls.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from actnn._torch.autograd import next_node_number, version_of
from actnn._torch.dispatch import is_ordinary
from actnn.eager.mode import before_writes
from actnn.eager.snapshot import Snapshot
from actnn.runtime import fingerprints
from actnn.runtime.fingerprints import WeightChecks
from actnn.runtime.randomness import HOST_STREAMS, accessors_of
from actnn.runtime.storages import notes_of
from actnn.runtime.tensors import tensors_in

_ROUND_OFF = 1e-3  # a number may come from a kernel that sums in no fixed order


class Input:
    """A block's argument as it was, also if the model overwrites it afterwards."""

    def __init__(self, x: Tensor) -> None:
        self.values, self._requires_grad = x.detach(), x.requires_grad
        self._version, self._is_copy = version_of(x), False
        notes_of(x).copies.append(weakref.ref(self))

    def finish(self) -> None:
        """Take a copy, since its memory is about to change."""
        self.values, self._is_copy = self.values.clone(), True

    def again(self) -> Tensor:
        if not self._is_copy and version_of(self.values) != self._version:
            raise RuntimeError(
                "the input of a block that actnn recomputes was modified by an inplace operation"
            )
        x = self.values.detach().requires_grad_(self._requires_grad)
        return x.clone() if self._is_copy else x  # the block may overwrite it once more


class _Watching(TorchFunctionMode):
    """Notes writes, the generators that calls are given, and what they read that has no history."""

    def __init__(self, states: dict[Any, Any]) -> None:
        super().__init__()
        self.states = states
        self.calls: list[tuple[Any, list[float]]] = []  # those that are given numbers
        self.differentiable: list[str] = []  # the names of those that autograd has recorded
        self.read = weakref.WeakValueDictionary[int, Tensor]()  # temporaries drop out

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # as for torch.cond
            return func(*args, **(kwargs or {}))
        given = (*args, *(kwargs or {}).values())
        if numbers := [x for x in given if type(x) in (int, float)]:
            self.calls.append((func, numbers))
        for x in given:
            if type(x) is torch.Generator and x not in self.states:
                self.states[x] = x.get_state()
        for x in tensors_in(given[before_writes(func, args, kwargs or {}) :]):
            if type(x) is Tensor and x.grad_fn is None:
                self.read[id(x)] = x
        number, result = next_node_number(), func(*args, **(kwargs or {}))
        if next_node_number() != number:
            self.differentiable.append(getattr(func, "__name__", ""))
        return result


def _agree(first: _Watching, second: _Watching) -> bool:
    """Whether the calls had the same numbers, for as long as they were the same calls.

    They may part for good reasons, as when the first run has filled a cache. Those that autograd
    records may not.
    """
    if first.differentiable[: len(second.differentiable)] != second.differentiable:
        return False
    pairs = takewhile(lambda x: x[0][0] == x[1][0], zip(first.calls, second.calls, strict=False))
    return all(
        a == b or a != a or math.isclose(a, b, rel_tol=_ROUND_OFF)
        for (_, before), (_, now) in pairs
        for a, b in zip(before, now, strict=False)
    )


def _states_of(sources: Iterable[Any]) -> dict[Any, Any]:
    return {x: accessors_of(x)[0]() for x in sources}


def _put(states: dict[Any, Any]) -> None:
    for source, state in states.items():
        accessors_of(source)[1](state)


class Replay:
    """The state of one call of a block.

    Args:
        block: the module.
        name: its name in the model.
        inputs: the call's tensors, by their ids.
        arguments: all that it is called with.
        checks: what compares the fingerprints.
    """

    def __init__(
        self,
        block: nn.Module,
        name: str,
        inputs: dict[int, Input],
        arguments: Iterable[Any],
        checks: WeightChecks,
    ) -> None:
        self._block, self._name, self._inputs, self._checks = block, name, inputs, checks
        self._snapshot, self._weights = Snapshot(block, arguments), [*block.parameters()]
        self._states = _states_of([*HOST_STREAMS, *self._snapshot.generators])
        self._watching = _Watching(self._states)
        self._others: list[weakref.ref[Tensor]] = []  # such as large buffers, and global tensors
        self._written: list[Tensor] = []  # the weights that it overwrites, as `max_norm` does
        self._first: list[Tensor] = []

    def _fingerprints(self) -> list[Tensor]:
        tensors = [*self._weights, *(each() for each in self._others)]
        found = fingerprints.by_device(x for x in tensors if x is not None)
        return found + fingerprints.by_device((x.values for x in self._inputs.values()), True)

    @contextmanager
    def first_run(self) -> Iterator[None]:
        versions = [(x, version_of(x)) for x in self._weights if x.is_floating_point()]
        with self._watching as watching:
            yield
        self._written = [
            x for x, version in versions if version_of(x) != version and is_ordinary(x)
        ]
        covered = {*self._inputs, *self._snapshot.copied}
        read = [*watching.read.values(), *self._block.buffers()]
        self._others = [*{id(x): weakref.ref(x) for x in read if id(x) not in covered}.values()]
        self._inputs = {key: x for key, x in self._inputs.items() if key in watching.read}
        self._first = self._fingerprints()

    @contextmanager
    def second_run(self) -> Iterator[None]:
        present, watching = _states_of(self._states), _Watching({})
        copies = {id(x): nn.Parameter(x.detach().clone(), x.requires_grad) for x in self._written}
        _put(self._states)
        try:
            with self._snapshot.put_back(copies), watching:
                yield
        finally:  # a checkpoint stops its second run early, by an exception
            _put(present)
            self._compare(watching, copies)

    def _compare(self, watching: _Watching, copies: dict[int, Any]) -> None:
        if not _agree(self._watching, watching):
            raise fingerprints.changed(self._name, "a number or a flag", "a global counter")
        now = self._fingerprints()
        if [x.shape for x in now] == [x.shape for x in self._first]:  # or some have gone
            for pair in zip(self._first, now, strict=True):
                self._checks.compare(*pair, self._name)
        for x in self._written:  # a second write must change no more than round-off does
            tolerance = max(1e-4, 4 * torch.finfo(x.dtype).eps)
            is_same = copies[id(x)].detach().isclose(x.detach(), tolerance, 0, True).all().view(1)
            self._checks.compare(torch.ones_like(is_same), is_same, self._name)
