"""Moves saved tensors to the host and back, beside the device's work where that is possible."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actnn._torch.autograd import top_saved_tensor_hooks
from actnn.codec.noise import is_capturing
from actnn.codec.operators import operator


def is_worthwhile(x: Tensor) -> bool:
    return not x.is_cpu


@operator("(Tensor x) -> Tensor", lambda x: torch.empty_like(x, device="cpu"))
def to_host(x: Tensor) -> Tensor:
    host = torch.empty_like(x, device="cpu", pin_memory=x.is_cuda)
    # Only pinned memory is known to outlive a queued copy, and a hook may read it at once.
    return host.copy_(x, non_blocking=x.is_cuda and top_saved_tensor_hooks(False) is None)


@operator("(Tensor x, Device device) -> Tensor", lambda x, device: torch.empty_like(x, device=device))
def to_device(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, non_blocking=device.type == "cuda", copy=True)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One serves both directions, so that a tensor has arrived before it is fetched."""
    return torch.cuda.Stream(device)


class _Copies:
    """Copies that run after all that the current stream has been given so far.

    This object keeps their memory on the device, which belongs to that stream, until they end.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device, is_leaving: bool) -> None:
        self._done: Any = None
        if device.type != "cuda" or top_saved_tensor_hooks(False) or is_capturing(device):
            self.results = [to_host(x) if is_leaving else to_device(x, device) for x in tensors]
            self._on_device = tensors if is_leaving else self.results
            return
        side, self._owner = _copy_stream(device), torch.cuda.current_stream(device)
        self._on_device = tensors if is_leaving else [torch.empty_like(x, device=device) for x in tensors]
        side.wait_stream(self._owner)
        with torch.cuda.stream(side):
            self.results = [
                to_host(x) if is_leaving else target.copy_(x, non_blocking=True)
                for x, target in zip(tensors, self._on_device, strict=True)
            ]
        self._done = side.record_event()

    def __del__(self) -> None:
        if self._done is not None:  # the stream that owns the memory may reuse it from now on
            self._owner.wait_event(self._done)

    def arrived(self) -> list[Tensor]:
        """Return the results, for the current stream to read."""
        if self._done is not None:
            reader = torch.cuda.current_stream(self._owner.device)
            reader.wait_event(self._done)
            for x in self.results if reader != self._owner else ():
                x.record_stream(reader)
        return self.results


class Parcel:
    """The saved tensors of one node, on the host."""

    def __init__(self, on_host: list[Tensor], device: torch.device, earlier: Parcel | None) -> None:
        self._on_host, self._device = on_host, device
        self._earlier = earlier and weakref.ref(earlier)
        self._coming: _Copies | None = None

    def start(self) -> _Copies:
        self._coming = self._coming or _Copies(self._on_host, self._device, is_leaving=False)
        return self._coming

    def fetch(self, is_last: bool) -> list[Tensor]:
        """Return the tensors. Backward runs in reverse, so the earlier parcel starts on its way."""
        copies, self._coming = self.start(), None
        if is_last and self._earlier and (earlier := self._earlier()):
            earlier.start()
        return copies.arrived()


class Sender:
    """Sends the parcels of one step. Each has until the next one to leave the device."""

    def __init__(self) -> None:
        self._leaving: _Copies | None = None
        self._latest: weakref.ref[Parcel] | None = None

    def send(self, tensors: Sequence[Tensor], device: torch.device) -> Parcel:
        self._leaving = _Copies([x.detach() for x in tensors], device, is_leaving=True)
        parcel = Parcel(self._leaving.results, device, self._latest and self._latest())
        self._latest = weakref.ref(parcel)
        return parcel

    def close(self) -> None:
        self._leaving = None
