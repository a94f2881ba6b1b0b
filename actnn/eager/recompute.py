"""Checkpoints a block that cannot be traced, so that its second run is the same as its first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from actnn._torch.dispatch import is_ordinary
from actnn.runtime import fingerprints
from actnn.runtime.step import Step

_LARGEST_COPY = 1 << 20  # bytes; larger buffers are fingerprinted


class _Generators(TorchFunctionMode):
    """Notes each generator that a call is given, with the state that it had at first."""

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[torch.Generator, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in (*args, *(kwargs or {}).values()):
            if type(x) is torch.Generator and x not in self.states:
                self.states[x] = x.get_state()
        return func(*args, **(kwargs or {}))


class _Replay:
    """What `checkpoint` does not put back: attributes, buffers, and generators of the block's own."""

    def __init__(self, step: Step, name: str, block: nn.Module) -> None:
        self._step, self._name, self._block, self._generators = step, name, block, _Generators()
        self._attributes = {x: dict(vars(x)) for x in block.modules()}
        self._buffers = {
            (module, key): x.detach().clone()
            for module in block.modules()
            for key, x in module._buffers.items()
            if x is not None and is_ordinary(x) and not x.requires_grad and x.nbytes <= _LARGEST_COPY
        }

    def _fingerprint(self) -> Tensor | None:
        large = (x for x in self._block.buffers() if is_ordinary(x) and x.nbytes > _LARGEST_COPY)
        tensors = [x for x in (*self._block.parameters(), *large) if is_ordinary(x) and x.untyped_storage().nbytes()]
        if not tensors or len({x.device for x in tensors}) > 1:
            return None
        with torch.no_grad():
            return fingerprints.take(tensors, [isinstance(x, nn.Parameter) for x in tensors])

    @contextmanager
    def first_run(self) -> Iterator[None]:
        with self._generators:
            yield
        self._first = self._fingerprint()

    @contextmanager
    def second_run(self) -> Iterator[None]:
        attributes = {x: dict(vars(x)) for x in self._attributes}
        buffers = {(module, key): module._buffers[key] for module, key in self._buffers}
        states = {x: x.get_state() for x in self._generators.states}
        copies = {place: x.clone() for place, x in self._buffers.items()}
        _put(self._attributes, copies, self._generators.states)
        try:
            yield
        finally:  # a checkpoint stops its second run early, by an exception
            now = self._fingerprint()
            _put(attributes, buffers, states)
            if now is not None and self._first is not None and now.shape == self._first.shape:
                self._step.controller.weight_checks.compare(self._first, now, self._name)


def _put(attributes: dict[nn.Module, Any], buffers: dict[Any, Any], states: dict[torch.Generator, Tensor]) -> None:
    for module, values in attributes.items():
        vars(module).update(values)
    for (module, key), x in buffers.items():
        module._buffers[key] = x
    for generator, state in states.items():
        generator.set_state(state)


def checkpointed(step: Step, name: str, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return `forward(block, *args, **kwargs)`, which backward will run again."""
    replay, has_run = _Replay(step, name, block), False

    def run(*args: Any) -> Any:
        nonlocal has_run
        context, has_run = replay.second_run() if has_run else replay.first_run(), True
        with context:
            return forward(block, *args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
