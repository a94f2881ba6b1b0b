"""Moves payloads to the host and back: on the current stream, or beside it on one of their own."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque

import torch
from torch import Tensor

from actnn._torch.autograd import backward_pass_id, retains_graph, top_saved_tensor_hooks
from actnn.codec.noise import is_capturing

UNDER_WAY = 2  # payloads in each direction, whose memory on the device is not free meanwhile


def is_worthwhile(x: Tensor) -> bool:
    return not x.is_cpu


def to_host(x: Tensor) -> Tensor:
    host = torch.empty_like(x, device="cpu", pin_memory=x.is_cuda)
    # Only pinned memory is known to outlive a queued copy, and a hook may read it at once.
    return host.copy_(x, non_blocking=x.is_cuda and top_saved_tensor_hooks(False) is None)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, non_blocking=device.type == "cuda")


def can_overlap(x: Tensor) -> bool:
    return x.is_cuda and top_saved_tensor_hooks(False) is None and not is_capturing(x.device)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for both directions, so that a payload has arrived before it is fetched."""
    return torch.cuda.Stream(device)


class _Copy:
    """It runs after all that the current stream has been given, and keeps `on_device` meanwhile."""

    def __init__(self, on_device: Tensor, from_host: Tensor | None = None) -> None:
        side = _copy_stream(on_device.device)
        self.on_device, self._owner = on_device, torch.cuda.current_stream(on_device.device)
        side.wait_stream(self._owner)
        with torch.cuda.stream(side):
            if from_host is None:
                self.on_host = to_host(on_device)  # torch reuses pinned memory, once it is idle
            else:
                on_device.copy_(from_host, non_blocking=True)
        self._done = side.record_event()

    def __del__(self) -> None:
        """The stream that owns the memory may reuse it from now on."""
        if hasattr(self, "_done"):
            self._owner.wait_event(self._done)

    def result(self) -> Tensor:
        reader = torch.cuda.current_stream(self.on_device.device)
        reader.wait_event(self._done)
        if reader != self._owner:
            self.on_device.record_stream(reader)
        return self.on_device


class Away:
    """A payload on the host."""

    def __init__(
        self, on_host: Tensor, device: torch.device, earlier: list[weakref.ref[Away]]
    ) -> None:
        self._on_host, self._device = on_host, device
        self._earlier, self._number = earlier, len(earlier)
        self._coming: _Copy | None = None

    def _start(self) -> _Copy:
        if self._coming is None:
            self._coming = _Copy(
                torch.empty_like(self._on_host, device=self._device), self._on_host
            )
        return self._coming

    def fetch(self) -> Tensor:
        """Backward reads in about the reverse order, so the next ones start on their way."""
        copy, self._coming = self._start(), None
        if backward_pass_id() != -1 and not retains_graph():
            earlier = (self._earlier[at]() for at in reversed(range(self._number)))
            for each in itertools.islice(filter(None, earlier), UNDER_WAY):
                each._start()
        return copy.result()


class Sender:
    """Of one step."""

    def __init__(self) -> None:
        self._leaving: deque[_Copy] = deque(maxlen=UNDER_WAY)
        self._sent: list[weakref.ref[Away]] = []

    def send(self, x: Tensor) -> Away:
        self._leaving.append(copy := _Copy(x))
        away = Away(copy.on_host, x.device, self._sent)
        self._sent.append(weakref.ref(away))
        return away

    def close(self) -> None:
        self._leaving.clear()
