"""Values that backward computes again exactly, because what they are made of costs little to hold.

Such are a weight that is computed from parameters, and what follows from an outer product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from actnn._torch.autograd import version_of
from actnn.run.activations import ByStorage
from actnn.run.replay.recording import Recording, is_plain
from actnn.run.replay.values import Replay, Value, View
from actnn.run.weights import is_parameter, is_weight

_LEAST_ELEMENTS = 4096  # a recorded call costs about as much Python as a packed one
_SMALL_SHARE = 8  # an operand with so many times fewer elements is held as it is
_MOST_CALLS = 16


class Recomputed(NamedTuple):
    """Takes the place of a tensor that one of our nodes reads exact."""

    replay: Replay
    view: View

    def get(self) -> Tensor:
        return self.replay.unpack(self.view)


class Lineage(NamedTuple):
    calls: int
    is_weight: bool


def roots_of(value: Value) -> list[Value]:
    found, pending = {value}, [value]
    while pending:
        call = pending.pop().maker
        new = [each for each in call.inputs if each not in found] if call else []
        found.update(new)
        pending += new
    return [each for each in found if each.is_root]


def _is_there(root: Value) -> bool:
    """FSDP frees a module's weights when it returns, and a later reader would not have them."""
    x = root.tensor
    return x is not None and version_of(x) == root.version and x.untyped_storage().nbytes() > 0


def _may_go_into_weight(x: Tensor) -> bool:
    """Rows that are picked by index, or spread over a batch, are activations."""
    if not x.is_floating_point():
        return x.dtype is torch.bool or not x.dim()
    return x.nbytes <= x.untyped_storage().nbytes() and (not x.requires_grad or is_weight(x))


class FreeValues(ByStorage):
    """The `Lineage` of each storage that holds one."""

    recording: Recording | None = None

    def close(self) -> None:
        if self.recording is not None:
            self.recording.close()
        self.recording = None
        self.clear()

    def _value(self, x: Tensor) -> Value | None:
        is_known = self.recording and ref(x.untyped_storage()) in self
        value = self.recording.current(x) if self.recording and is_known else None
        return value if value and value.maker and all(map(_is_there, roots_of(value))) else None

    def may_follow(self, args: Sequence[Any]) -> bool:
        """A quick test, which most calls fail."""
        tensors = [x for x in args[:2] if type(x) in (Tensor, nn.Parameter) and is_plain(x)]
        is_known = any(ref(x.untyped_storage()) in self for x in tensors)
        return is_known or bool(tensors and tensors[0] is args[0] and is_parameter(args[0]))

    def lineage(self, tensors: Sequence[Tensor], is_start: bool) -> Lineage | None:
        """Of the result of a call on these, if it is free. With `is_start`, a rule knows so."""
        size = max(x.numel() for x in tensors) if all(map(is_plain, tensors)) else 0
        if not size or (size < _LEAST_ELEMENTS and not is_start):
            return None
        known = {id(x): self[ref(x.untyped_storage())] for x in tensors if self._value(x)}
        calls = 1 + sum(each.calls for each in known.values())
        are_weights = all(each.is_weight for each in known.values())
        are_weights = are_weights and all(map(_may_go_into_weight, tensors))
        if not (is_start or are_weights or any(not each.is_weight for each in known.values())):
            return None
        costs_little = is_start or all(
            id(x) in known or _SMALL_SHARE * x.numel() <= size or (are_weights and is_parameter(x))
            for x in tensors
        )
        return Lineage(calls, are_weights) if costs_little and calls <= _MOST_CALLS else None

    def record(
        self, call: Callable[[], Any], device: torch.device, lineage: Lineage
    ) -> tuple[Any, list[Tensor]]:
        """The result, and what PyTorch's nodes would have kept."""
        if self.recording is None:
            self.recording = Recording(Replay("a value", device, False), skips_costly=True)
        saved: list[Tensor] = []
        self.recording.on_save = saved.append
        try:
            with self.recording.watching():
                out = call()
        finally:
            self.recording.on_save = None
        for x in (*saved, out):
            if isinstance(x, Tensor) and is_plain(x):
                self.put(x.untyped_storage(), lineage)
        return out, saved

    def recomputed(self, x: Tensor) -> Recomputed | None:
        """Not for a slice, since a loop over them would compute the whole for each."""
        value = self._value(x) if is_plain(x) else None
        if value is None or 2 * x.nbytes < x.untyped_storage().nbytes():
            return None
        assert self.recording is not None
        return Recomputed(self.recording.replay, View(value, x))

    def held_for(self, x: Tensor) -> list[Tensor] | None:
        """What a node that has saved `x` holds instead. None if it holds `x`."""
        value = self._value(x) if is_plain(x) else None
        if value is None:
            return None
        return [x.tensor for x in roots_of(value) if x.tensor is not None and not x.is_parameter]

    def lend(self, x: Tensor) -> None:
        if self.recording:
            self.recording.lend(x)

    def note_write(self, x: object) -> None:
        if self.recording and isinstance(x, Tensor) and is_plain(x):
            self.recording.release(x)
        elif isinstance(x, (list, tuple)):
            for each in x:
                self.note_write(each)
