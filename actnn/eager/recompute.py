"""Checkpoints a block that cannot be traced, so that its second run is the same as its first."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from actnn._torch.autograd import version_of
from actnn._torch.dispatch import is_ordinary
from actnn._torch.subclasses import tree_map_only
from actnn.eager.mode import before_writes
from actnn.runtime import fingerprints
from actnn.runtime.step import Step
from actnn.runtime.storages import notes_of
from actnn.runtime.tensors import tensors_in

_LARGEST_COPY = 1 << 20  # bytes; larger buffers are fingerprinted


class _Watching(TorchFunctionMode):
    """Notes writes, and each generator that a call is given with the state that it had at first."""

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[torch.Generator, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in (*args, *(kwargs or {}).values()):
            if type(x) is torch.Generator and x not in self.states:
                self.states[x] = x.get_state()
        before_writes(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class _Input:
    """A block's argument as it was, also if the model overwrites it afterwards."""

    def __init__(self, x: Tensor) -> None:
        self._values, self._requires_grad = x.detach(), x.requires_grad
        self._version, self._is_copy = version_of(x), False
        notes_of(x).copies.append(weakref.ref(self))

    def finish(self) -> None:
        """Take a copy, since its memory is about to change."""
        self._values, self._is_copy = self._values.clone(), True

    def again(self) -> Tensor:
        if not self._is_copy and version_of(self._values) != self._version:
            raise RuntimeError(
                "the input of a block that actnn recomputes was modified by an inplace operation"
            )
        x = self._values.detach().requires_grad_(self._requires_grad)
        return x.clone() if self._is_copy else x  # the block may overwrite it once more


class _Replay:
    """What `checkpoint` does not put back: attributes, buffers, and the block's generators."""

    def __init__(self, step: Step, name: str, block: nn.Module) -> None:
        self._step, self._name, self._block, self._watching = step, name, block, _Watching()
        self._first: Tensor | None = None
        self._attributes = {x: dict(vars(x)) for x in block.modules()}
        self._buffers = {
            (module, key): x.detach().clone()
            for module in block.modules()
            for key, x in module._buffers.items()
            if x is not None
            and is_ordinary(x)
            and not x.requires_grad
            and x.nbytes <= _LARGEST_COPY
        }

    def _fingerprint(self) -> Tensor | None:
        large = (x for x in self._block.buffers() if is_ordinary(x) and x.nbytes > _LARGEST_COPY)
        tensors = [
            x
            for x in (*self._block.parameters(), *large)
            if is_ordinary(x) and x.untyped_storage().nbytes()
        ]
        if not tensors or len({x.device for x in tensors}) > 1:
            return None
        with torch.no_grad():
            return fingerprints.take(tensors, [isinstance(x, nn.Parameter) for x in tensors])

    @contextmanager
    def first_run(self) -> Iterator[None]:
        with self._watching:
            yield
        self._first = self._fingerprint()

    @contextmanager
    def second_run(self) -> Iterator[None]:
        attributes = {x: dict(vars(x)) for x in self._attributes}
        buffers = {(module, key): module._buffers[key] for module, key in self._buffers}
        states = {x: x.get_state() for x in self._watching.states}
        copies = {place: x.clone() for place, x in self._buffers.items()}
        _put(self._attributes, copies, self._watching.states)
        try:
            yield
        finally:  # a checkpoint stops its second run early, by an exception
            now = self._fingerprint()
            _put(attributes, buffers, states)
            if now is not None and self._first is not None and now.shape == self._first.shape:
                self._step.controller.weight_checks.compare(self._first, now, self._name)


def _put(
    attributes: dict[nn.Module, Any], buffers: dict[Any, Any], states: dict[torch.Generator, Tensor]
) -> None:
    for module, values in attributes.items():
        vars(module).update(values)
    for (module, key), x in buffers.items():
        module._buffers[key] = x
    for generator, state in states.items():
        generator.set_state(state)


def checkpointed(
    step: Step, name: str, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Return `forward(block, *args, **kwargs)`, which backward will run again."""
    replay, first = _Replay(step, name, block), [(args, kwargs)]
    kept = tree_map_only(Tensor, lambda x: _Input(x) if is_ordinary(x) else x, (args, kwargs))

    def run(_: Tensor) -> Any:
        with replay.first_run() if first else replay.second_run():
            args, kwargs = first.pop() if first else tree_map_only(_Input, _Input.again, kept)
            return forward(block, *args, **kwargs)

    # The empty tensor tells it whose random stream and whose autocast to put back.
    devices = [x.device for x in tensors_in([args, kwargs]) if not x.is_cpu]
    return checkpoint(
        run, torch.empty(0, device=devices[0] if devices else "cpu"), use_reentrant=False
    )
