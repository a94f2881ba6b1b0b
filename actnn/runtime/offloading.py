"""Keeps a window of saved tensors on their way to the host, and later on their way back."""

from __future__ import annotations

import warnings
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from actnn.codec.layout import is_dense
from actnn.runtime import bus
from actnn.runtime.bus import Arena, Copy
from actnn.runtime.free_memory import host_room_for
from actnn.runtime.storages import notes_of


class Parcel:
    """One saved tensor, which waits on the host unless there was no room for it."""

    def __init__(self, x: Tensor, on_host: list[Tensor] | Tensor | None, window: int) -> None:
        self.nbytes, self._window, self._on_host = x.nbytes, window, on_host
        self._layout, self._dtype, self._device = (x.shape, x.stride()), x.dtype, x.device
        self._coming = Copy(x) if on_host is None else None
        self.next: weakref.ref[Parcel] | None = None  # the one that backward reads after it

    def _start(self) -> Copy:
        if self._coming is None:
            if isinstance(self._on_host, Tensor):
                self._coming = Copy(bus.to_device(self._on_host, self._device))
            else:
                x = torch.empty_strided(*self._layout, dtype=self._dtype, device=self._device)
                self._coming = Copy(x, self._on_host, is_leaving=False)
        return self._coming

    def fetch(self, looks_ahead: bool) -> Tensor:
        """Return the tensor on its device, and start those that follow it."""
        coming, room, parcel = self._start(), self._window, self
        self._coming = coming if self._on_host is None else None
        while looks_ahead and parcel.next and (following := parcel.next()):
            if following.nbytes > room:
                break
            parcel, room = following, room - following.nbytes
            parcel._start()
        return coming.finish()


class Sender:
    """Sends the parcels of one step, up to `limit` bytes or the host's safe share."""

    def __init__(self, limit: int | None) -> None:
        self.sent, self._limit, self._arena = 0, limit, Arena()
        self._leaving: deque[Copy] = deque()
        self._latest: weakref.ref[Parcel] | None = None
        self._has_failed = False

    def send(self, x: Tensor, window: int) -> Parcel:
        """Start a copy. The device waits for earlier ones until at most `window` bytes are left."""
        x, streams = x.detach(), bus.streams_of(x.device)
        if self._has_failed or self.sent + x.nbytes > (self._limit or host_room_for(x.device)):
            return Parcel(x, None, window)
        dense = x if is_dense(x) else x.contiguous()
        try:
            on_host = self._arena.take(dense.nbytes) if streams else bus.to_host(dense)
        except RuntimeError as error:
            self._has_failed = True
            warnings.warn(
                f"actnn goes on without offloading, since it cannot pin host memory: {error}",
                stacklevel=2,
            )
            return Parcel(x, None, window)
        self.sent += dense.nbytes
        self._leaving.append(copy := Copy(dense, on_host if isinstance(on_host, list) else None))
        notes_of(dense).copies.append(weakref.ref(copy))
        while len(self._leaving) > 1 and sum(each.tensor.nbytes for each in self._leaving) > window:
            self._leaving.popleft().finish()
        return Parcel(dense, on_host, window)

    def line_up(self, parcels: Sequence[Parcel]) -> None:
        """Note the order in which a node reads its parcels. Those of earlier nodes follow them."""
        for parcel in reversed(parcels):
            parcel.next, self._latest = self._latest, weakref.ref(parcel)

    def close(self) -> None:
        """Let the device wait for all copies, and free their sources. No fetch looks past this."""
        self._latest = None
        while self._leaving:
            self._leaving.popleft().finish()
