"""The tensors that actnn makes for backward. Only the graph holds them, and so frees them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from actnn._torch.autograd import Hooks, retains_graph
from actnn._torch.dispatch import cuda_stream
from actnn.saved import offloading


class Counted(Protocol):
    is_spare: bool

    def resize(self, nbytes: int) -> None: ...


class Saved:
    """A buffer, wherever it waits: on its device, on the host, or with the user's hooks."""

    counted: Counted | None = None
    _fetched: Callable[[], Tensor | None] | None = None

    def __init__(self, buffer: Tensor) -> None:
        self.buffer: Any = buffer
        self.fetch: Callable[[Any], Tensor] | None = None
        self._stream: int | None = None

    def get(self) -> Tensor:
        if self.fetch is not None:
            return self._fetch(self.fetch)
        buffer: Tensor = self.buffer
        if self._stream is not None and self._stream != cuda_stream(buffer.device.index):
            buffer.record_stream(torch.cuda.current_stream(buffer.device))
        return buffer

    def note_stream(self) -> None:
        """A reader on another stream must keep the allocator from reusing the buffer early."""
        self._stream = cuda_stream(self.buffer.device.index)

    def offload(self, sender: offloading.Sender | None = None) -> None:
        """Without a `sender` the copies are on the current stream."""
        device = self.buffer.device
        if sender is not None and offloading.can_overlap(self.buffer):
            self.buffer, self.fetch, self._stream = (
                sender.send(self.buffer),
                offloading.Away.fetch,
                None,
            )
            return
        self.fetch = lambda away: offloading.to_device(away, device)
        self.buffer, self._stream = offloading.to_host(self.buffer), None

    def hand_to(self, hooks: Hooks) -> None:
        pack, unpack = hooks
        later = self.fetch
        self.fetch = unpack if later is None else lambda packed: later(unpack(packed))
        self.buffer, self._stream = pack(self.buffer), None

    def _fetch(self, fetch: Callable[[Any], Tensor]) -> Tensor:
        """Once for all readers, unless the graph is retained: then it must not stay."""
        buffer = self._fetched() if self._fetched else None
        if buffer is None:
            buffer = fetch(self.buffer)
        if retains_graph():
            self._fetched = weakref.ref(buffer)
        else:
            self.buffer, self.fetch = buffer, None
            if buffer.is_cuda:
                self.note_stream()
        return buffer
