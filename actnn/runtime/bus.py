"""Copies between a device and the host, on a stream of their own where the device has streams.

Note [Order of the streams]
A copy starts after all that the device's stream has been given so far, which has written its source
or has finished with its target's memory. The device's stream waits for the copy before it reads the
target, and before it may reuse either side's memory. The host never waits.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from actnn.codec.layout import flat
from actnn.codec.noise import is_capturing
from actnn.codec.operators import operator

CHUNK = 64 << 20  # bytes; PyTorch rounds each pinned allocation up to a power of two
_ALIGNMENT = 512


@operator("(Tensor x) -> Tensor", lambda x: torch.empty_like(x, device="cpu"))
def to_host(x: Tensor) -> Tensor:
    return x.to("cpu", copy=True)


@operator(
    "(Tensor x, Device device) -> Tensor", lambda x, device: torch.empty_like(x, device=device)
)
def to_device(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, copy=True)


def streams_of(device: torch.device) -> Any:
    """Return the module with the device's streams, or None if copies must run in line."""
    return torch.cuda if device.type == "cuda" and not is_capturing(device) else None


def pinned(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


@functools.cache
def _copy_stream(streams: Any, device: torch.device) -> Any:
    """One serves both directions, so that a tensor has arrived before it is fetched."""
    return streams.Stream(device)


class Arena:
    """Hands out pinned memory from chunks of one size, so that none is lost to rounding.

    A chunk goes back to PyTorch's pool when its last piece dies, and serves a later step.
    """

    def __init__(self) -> None:
        self._rest: Tensor | None = None

    def take(self, nbytes: int) -> list[Tensor]:
        """Return pieces with so many bytes in all."""
        pieces = []
        while nbytes:
            rest = self._rest if self._rest is not None and len(self._rest) else pinned(CHUNK)
            pieces.append(piece := rest[:nbytes])
            nbytes, self._rest = (
                nbytes - len(piece),
                rest[-(-len(piece) // _ALIGNMENT) * _ALIGNMENT :],
            )
        return pieces


class Copy:
    """A copy that may still be under way. See Note [Order of the streams].

    Args:
        x: the dense tensor on the device, which this object keeps alive until `finish`.
        pieces: its bytes on the host.
        is_leaving: whether `x` is the source.
    """

    def __init__(
        self, x: Tensor, pieces: list[Tensor] | None = None, is_leaving: bool = True
    ) -> None:
        self.tensor, self._done = x, None
        if pieces is None:  # it has been copied in line
            return
        self._streams = streams = streams_of(x.device)
        side, self._owner = _copy_stream(streams, x.device), streams.current_stream(x.device)
        parts = flat(x).view(torch.uint8).split([*map(len, pieces)])
        side.wait_stream(self._owner)
        with streams.stream(side):
            for here, there in zip(parts, pieces, strict=True):
                target, source = (there, here) if is_leaving else (here, there)
                target.copy_(source, non_blocking=True)
        self._done = side.record_event()

    def finish(self) -> Tensor:
        """Return the tensor, which the current stream may read, overwrite or free from now on."""
        done, self._done = self._done, None
        if done is not None:
            self._owner.wait_event(done)
            if (reader := self._streams.current_stream(self.tensor.device)) != self._owner:
                reader.wait_event(done)
                self.tensor.record_stream(reader)
        return self.tensor

    def __del__(self) -> None:
        self.finish()
