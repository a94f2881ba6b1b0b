"""Makes the second run of a checkpointed block see what its first run saw, or else raises.

`torch.utils.checkpoint` puts back only PyTorch's default random streams and autocast. This also
puts back attributes, small state and other generators. Of all else it compares what reaches the
operators: a fingerprint of the tensors, and the Python numbers.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from actnn._torch.autograd import version_of
from actnn._torch.dispatch import is_ordinary
from actnn.eager.mode import before_writes
from actnn.runtime import fingerprints
from actnn.runtime.fingerprints import WeightChecks
from actnn.runtime.randomness import GENERATORS, HOST_STREAMS, accessors_of
from actnn.runtime.storages import notes_of
from actnn.runtime.tensors import tensors_in

_LARGEST_COPY = 1 << 20  # bytes; larger state is fingerprinted
_LONGEST = 1024  # of a list or a dictionary that is put back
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
        return func(*args, **(kwargs or {}))


def _agree(first: _Watching, second: _Watching) -> bool:
    """Whether the calls had the same numbers, for as long as they were the same calls.

    They may part for good reasons, as when the first run has filled a cache.
    """
    pairs = takewhile(lambda x: x[0][0] == x[1][0], zip(first.calls, second.calls, strict=False))
    return all(
        a == b or a != a or math.isclose(a, b, rel_tol=_ROUND_OFF)
        for (_, before), (_, now) in pairs
        for a, b in zip(before, now, strict=False)
    )


def _containers_in(block: nn.Module) -> list[Any]:
    """Return the short lists and dictionaries that its attributes are, or keep their state in."""
    public = [x for each in block.modules() for key, x in vars(each).items() if key[0] != "_"]
    held = (x for x in public if not (callable(x) or isinstance(x, ModuleType)))
    found: Any = (x if type(x) in (dict, list) else getattr(x, "__dict__", None) for x in held)
    return [*{id(x): x for x in found if type(x) in (dict, list) and len(x) <= _LONGEST}.values()]


def _is_small_state(x: object) -> bool:
    is_state = isinstance(x, Tensor) and is_ordinary(x) and not x.requires_grad
    return is_state and x.nbytes <= _LARGEST_COPY  # type: ignore[attr-defined]


def _states_of(sources: Iterable[Any]) -> dict[Any, Any]:
    return {x: accessors_of(x)[0]() for x in sources}


def _put(tables: list[Any], contents: list[Any], states: dict[Any, Any]) -> None:
    for table, values in zip(tables, contents, strict=True):
        if type(table) is list:
            table[:] = values
        else:
            table.update(values)
    for source, state in states.items():
        accessors_of(source)[1](state)


def _with_copies(table: dict[str, Any]) -> dict[str, Any]:
    return {key: x.clone() if _is_small_state(x) else x for key, x in table.items()}


class Replay:
    """The state of one call of a block.

    Args:
        block: the module.
        name: its name in the model.
        inputs: the call's tensors, by their ids.
        checks: what compares the fingerprints.
    """

    def __init__(
        self, block: nn.Module, name: str, inputs: dict[int, Input], checks: WeightChecks
    ) -> None:
        self._block, self._name, self._checks = block, name, checks
        own: list[Any] = [x for each in block.modules() for x in (vars(each), each._buffers)]
        containers, values = _containers_in(block), [x for table in own for x in table.values()]
        self._tables, self._own = own + containers, [*map(_with_copies, own)]
        self._contents = [x.copy() for x in containers]
        self._states = _states_of(
            [*HOST_STREAMS, *(x for x in values if isinstance(x, GENERATORS))]
        )
        self._watching = _Watching(self._states)
        self._covered = {*inputs, *map(id, filter(_is_small_state, values))}
        self._others: list[weakref.ref[Tensor]] = []  # such as large buffers, and global tensors
        self._inputs = inputs
        self._first: list[Tensor] = []

    def _fingerprints(self) -> list[Tensor]:
        tensors = [*self._block.parameters(), *(each() for each in self._others)]
        found = fingerprints.by_device(x for x in tensors if x is not None)
        return found + fingerprints.by_device((x.values for x in self._inputs.values()), True)

    @contextmanager
    def first_run(self) -> Iterator[None]:
        with self._watching as watching:
            yield
        read = [*watching.read.values(), *self._block.buffers()]
        self._others = [
            *{id(x): weakref.ref(x) for x in read if id(x) not in self._covered}.values()
        ]
        self._inputs = {key: x for key, x in self._inputs.items() if key in watching.read}
        self._first = self._fingerprints()

    @contextmanager
    def second_run(self) -> Iterator[None]:
        present = [x.copy() for x in self._tables], _states_of(self._states)
        watching = _Watching({})
        _put(self._tables, [*map(_with_copies, self._own), *self._contents], self._states)
        try:
            with watching:
                yield
        finally:  # a checkpoint stops its second run early, by an exception
            now = self._fingerprints()
            _put(self._tables, *present)
            if not _agree(self._watching, watching):
                raise fingerprints.changed(self._name, "a number", "a global counter")
            if [x.shape for x in now] == [x.shape for x in self._first]:  # or some have gone
                for pair in zip(self._first, now, strict=True):
                    self._checks.compare(*pair, self._name)
