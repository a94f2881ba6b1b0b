"""CUDA's streams on a CPU, with copies that are really deferred, and that go wrong if they can.

A late copy runs only when the device waits for it, and moves rubbish if its memory on the device
has been freed by then. An early one runs before all that its stream has not waited for, and so
moves rubbish if its source was written since.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from actnn.runtime import bus
from actnn.runtime.tensors import tensors_in

RUBBISH = 0x7B


class _Side:
    def __init__(self, stand_in):
        self.stand_in, self.waited_until = stand_in, 0

    def wait_stream(self, _):
        if self.stand_in.ignored != "for the source":
            self.waited_until = self.stand_in.clock

    def record_event(self):
        return len(self.stand_in.copies), self.stand_in.copies[-1][0]


class StandIn(TorchDispatchMode):
    """It is both `torch.cuda` and the device's own stream. `ignored` names a wait to leave out."""

    def __init__(self, is_late, ignored):
        super().__init__()
        self.is_late, self.ignored = is_late, ignored
        self.clock = self.done = self.pinned = self.fetches = self.unawaited_fetches = 0
        self.copies, self._side, self._is_on_side = [], _Side(self), False
        self._written, self._host = weakref.WeakKeyDictionary(), weakref.WeakSet()

    def installed(self, monkeypatch):
        monkeypatch.setattr(bus, "streams_of", lambda _: self)
        monkeypatch.setattr(bus, "pinned", self._pin)
        monkeypatch.setattr(bus, "CHUNK", 1 << 16)
        return self

    def _pin(self, nbytes):
        with torch._C._DisableTorchDispatch():  # so that it does not count as the device's
            chunk = torch.full((nbytes,), RUBBISH, dtype=torch.uint8)
        self._host.add(chunk.untyped_storage())
        self.pinned += nbytes
        return chunk

    def Stream(self, _):
        return self._side

    def current_stream(self, _):
        return self

    @contextmanager
    def stream(self, _):
        self._is_on_side = True
        try:
            yield
        finally:
            self._is_on_side = False

    def wait_event(self, event):
        count, is_leaving = event
        if not is_leaving:
            self.fetches += 1
            self.unawaited_fetches += self.copies[count - 1][1] < self.clock
        if self.ignored != ("before freeing" if is_leaving else "before reading"):
            self._run_until(count)

    def _run_until(self, count):
        with torch._C._DisableTorchDispatch():
            for is_leaving, _, host, storage, offset, is_stale in self.copies[self.done : count]:
                if is_stale or storage() is None:
                    host.fill_(RUBBISH)
                else:
                    device = torch.empty(0, dtype=torch.uint8).set_(storage(), offset, host.shape)
                    host.copy_(device) if is_leaving else device.copy_(host)
        self.done = max(self.done, count)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self._is_on_side and func is torch.ops.aten.copy_.default:
            is_leaving = args[0].untyped_storage() in self._host
            host, device = args[:2] if is_leaving else args[1::-1]
            storage = device.untyped_storage()
            is_stale = not self.is_late and self._written.get(storage, 0) > self._side.waited_until
            if not is_leaving:
                device.fill_(RUBBISH)
            self.copies.append(
                (
                    is_leaving,
                    self.clock,
                    host,
                    weakref.ref(storage),
                    device.storage_offset(),
                    is_stale,
                )
            )
            if not self.is_late:
                self._run_until(len(self.copies))
            return args[0]
        out = func(*args, **(kwargs or {}))
        if not (func.is_view or "empty" in func.__name__):
            self.clock += 1
            for x in tensors_in([out, args]):  # actnn's kernels write to their arguments
                self._written[x.untyped_storage()] = self.clock
        return out
