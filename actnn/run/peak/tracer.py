"""Takes the trace of a forward pass, in whichever ways its stretches run."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from actnn._torch.checkpoints import is_outside_functions, running_checkpoint
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import DispatchMode, is_ordinary, kernel_name
from actnn.plan.hardware import Hardware
from actnn.plan.kernels import PRODUCTS
from actnn.plan.peak import Way
from actnn.plan.trace import Buffer, Kernel, Stretch, Trace
from actnn.run.nodes import tensors_in
from actnn.run.replay.calls import is_opaque, written_by


class _Thread(threading.local):
    tracer: Tracer | None = None
    is_hidden = False


thread = _Thread()


@contextmanager
def hidden() -> Iterator[None]:
    """For kernels that take memory, but through which no gradient goes back."""
    was_hidden = thread.is_hidden
    try:
        thread.is_hidden = True
        yield
    finally:
        thread.is_hidden = was_hidden


def _flops(name: str, inputs: Sequence[Tensor], result: Tensor) -> int:
    if name in PRODUCTS:
        return 2 * result.numel() * inputs[-1].shape[-2]
    if name == "convolution":
        return 2 * result.numel() * math.prod(inputs[1].shape[1:])
    if name.startswith("scaled_dot_product"):
        return 4 * inputs[0].numel() * inputs[1].shape[-2]
    return 0


def _nbytes(x: Tensor) -> int:
    return min(x.nbytes, x.untyped_storage().nbytes())


class Tracer(DispatchMode):
    def __init__(self, hardware: Hardware, device: torch.device) -> None:
        super().__init__()
        self.trace, self._hardware, self._device = Trace(), hardware, device
        self.live = self.allocated = 0  # bytes that the pass has made: now, and in all
        self._buffers: dict[weakref.ref[torch.UntypedStorage], Buffer] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        outer = thread.tracer
        try:
            thread.tracer = self
            with self:
                yield
        finally:
            thread.tracer = outer

    def finish(self, results: Sequence[Tensor]) -> Trace:
        self.trace.results = [self._buffer(x) for x in results if is_ordinary(x)]
        self._buffers.clear()
        return self.trace

    def begin(self, stretch: Stretch) -> None:
        stretch.first = len(self.trace.kernels)
        self.trace.stretches.append(stretch)

    def note_batch(self, arguments: Sequence[Tensor]) -> None:
        for each in {self._buffer(x) for x in arguments if not isinstance(x, nn.Parameter)}:
            if each.born is None or not each.needs_gradient:
                each.born = None  # an estimate's trace includes the making of its batch
                self.trace.batch.add(each)

    def note_saved(self, x: Tensor) -> None:
        self.trace.stretches[-1].saved.add(self._buffer(x))

    def note_row_wise(self, first: int) -> None:
        """The kernels from `first` on are, unless they merely enclose some that are."""
        parts = self.trace.stretches[-1].row_wise
        if not parts or parts[-1].start < first:
            parts.append(range(first, len(self.trace.kernels)))

    def note_head(self, inputs: Sequence[Tensor], logits: int, backward_bytes: int) -> None:
        stretch, number = self.trace.stretches[-1], len(self.trace.kernels) - 1
        stretch.logits = max(stretch.logits, logits)
        stretch.head_bytes = max(stretch.head_bytes, backward_bytes)
        stretch.head_seconds += 2 * logits * inputs[0].shape[-1] / self._hardware.product_rate
        stretch.head_products = 1 + sum(x.requires_grad for x in inputs[:2])
        self.trace.head_inputs += [(number, self._buffer(x)) for x in inputs]

    def _freed(self, key: weakref.ref[torch.UntypedStorage]) -> None:
        if (buffer := self._buffers.pop(key, None)) is not None and buffer.born is not None:
            buffer.freed = len(self.trace.kernels)
            self.live -= buffer.nbytes

    def _buffer(self, x: Tensor, born: int | None = None) -> Buffer:
        storage = x.untyped_storage()
        if (buffer := self._buffers.get(weakref.ref(storage))) is None:
            nbytes = storage.nbytes() if x.device.type == self._device.type else 0
            itemsize = x.element_size() if x.is_floating_point() else 0
            buffer = Buffer(nbytes if born is not None else min(nbytes, x.nbytes), itemsize, born)
            self._buffers[weakref.ref(storage, self._freed)] = buffer
            self.trace.buffers.append(buffer)
            if born is not None:
                self.live, self.allocated = self.live + nbytes, self.allocated + nbytes
        buffer.needs_gradient |= x.requires_grad and bool(buffer.itemsize)
        return buffer

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        tensors = [*filter(is_ordinary, tensors_in([args, kwargs]))]
        inputs = [(self._buffer(x), _nbytes(x)) for x in tensors]
        out, name, hardware = func(*args, **kwargs), kernel_name(func), self._hardware
        given = {x.untyped_storage() for x in tensors}
        results = [*filter(is_ordinary, tensors_in([out]))]
        results = [x for x in results if x.untyped_storage() not in given]
        results += filter(is_ordinary, written_by(func, args, kwargs))
        if not results:
            return out
        outputs = [self._buffer(x, len(self.trace.kernels)) for x in results]
        is_blank = name.startswith(("empty", "new_")) or name.endswith("_like")
        if thread.is_hidden or is_blank:
            inputs = []
        for each in outputs:
            each.needs_gradient |= bool(each.itemsize) and any(x.needs_gradient for x, _ in inputs)
        moved = sum(size for _, size in inputs) + sum(map(_nbytes, results))
        seconds = max(
            moved / hardware.bandwidth,
            _flops(name, tensors, results[0]) / hardware.product_rate,
            hardware.launch_seconds,
        )
        stretch = self.trace.stretches[-1]
        stretch.is_checkpointed |= running_checkpoint() is not None
        is_ours = func.namespace == "actnn"
        is_work = bool(inputs) and (not is_ours or any(x.itemsize for x in outputs))
        is_recorded = torch.is_grad_enabled() or not is_outside_functions()
        has_node = is_recorded and any(x.requires_grad for x in tensors)
        # Where the rules run, most Functions are ours.
        is_known = is_ours or (stretch.way is Way.PACK and not is_outside_functions())
        flags = is_opaque(func) and not is_known, has_node and bool(inputs), is_ours
        self.trace.kernels.append(Kernel(name, inputs, outputs, seconds * is_work, *flags))
        return out
