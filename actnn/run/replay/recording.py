"""Records a block's kernels, so that autograd holds the way to each value and not the value."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from actnn._torch.autograd import base_of, version_of
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import (
    DispatchMode,
    is_ordinary,
    kernel_name,
    torch_functions_off,
    without_dispatch_modes,
)
from actnn.codec.noise import is_capturing
from actnn.plan.kernels import KINKS, PRODUCTS, is_costly, replays_flags
from actnn.rules.rerun import default_generator
from actnn.run.activations import ByStorage
from actnn.run.calls import WATCHES
from actnn.run.nodes import replaced, tensors_in
from actnn.run.replay.calls import is_opaque, written_by
from actnn.run.replay.values import Call, Replay, Value, View, whole_storage
from actnn.saved.sources import Original

_BLANKS = ("empty", "new_empty", "zeros", "new_zeros")  # which others' kernels may fill unseen
_NOISES = "dropout", "attention", "rand"  # what these draw does not depend on their operands
_MOST_STATE_BYTES = 1 << 16
_ZEROS, _EMPTY = torch.ops.aten.zeros.default, torch.ops.aten.empty.memory_format
_SWAPS_MEMORY = Tensor.data.__set__  # type: ignore[attr-defined]
_LENDS_MEMORY = {Tensor.data_ptr, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_LENDS_MEMORY |= {Tensor.storage, Tensor.untyped_storage}


def is_plain(x: Tensor) -> bool:
    return is_ordinary(x) and not (x.is_conj() or x.is_inference() or x.is_quantized)


def _is_state(x: Tensor) -> bool:
    """A small buffer, which anyone may update in ways that no version shows."""
    is_small = x.untyped_storage().nbytes() <= _MOST_STATE_BYTES
    return is_small and not (x.requires_grad or isinstance(base_of(x), nn.Parameter))


def _nothing() -> None:
    return None


@functools.cache
def _is_seeded(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _generator(kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> torch.Generator | None:
    """None if its state cannot be had."""
    device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
    if device.type not in ("cpu", "cuda") or is_capturing(device):
        return None
    return kwargs.get("generator") or default_generator(device)


class Recording(DispatchMode):
    """What it cannot replay is kept. So are indices and flags, and with them every choice."""

    on_save: Callable[[Tensor], None] | None = None
    on_factor: Callable[[Value, Tensor], None] | None = None  # of a product

    def __init__(
        self, replay: Replay, inputs: Sequence[Tensor] = (), skips_costly: bool = False
    ) -> None:
        super().__init__()
        self.replay, self._skips_costly = replay, skips_costly
        self.is_smooth = True  # so that a replay from slightly other inputs would do
        self._values, self.calls = ByStorage(), 0
        self.watches = 0  # times that someone has hooked a tensor, or taken its node
        self._roots: list[weakref.ref[Value]] = []
        self._inputs = {
            id(x): self._view(x).value for x in inputs if is_plain(x) and not _is_state(x)
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For some calls. Whoever runs others in between must tell of their writes."""
        caches = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # it would hold a copy of each weight
            with self, saved_tensors_hooks(_weakly(self._pack), _unpacker(self.replay)):
                yield
        finally:
            torch.set_autocast_cache_enabled(caches)
            with torch_functions_off():
                self.detach_roots()

    @contextmanager
    def running(self) -> Iterator[None]:
        """For all of a block."""
        try:
            with _Lending(self), self.watching():
                yield
        finally:
            with torch_functions_off():
                self.close()

    def close(self) -> None:
        self._unchanged = {x: v for x, v in self._inputs.items() if self._is_current(v)}
        self._values.clear()  # it is a cycle

    def root_of(self, x: Tensor) -> Value | None:
        """Of one of the block's inputs, if that is unchanged and all of its storage."""
        is_whole = x.nbytes == x.untyped_storage().nbytes() and x.storage_offset() == 0
        return self._unchanged.get(id(x)) if is_whole else None

    def _is_current(self, root: Value) -> bool:
        return root.tensor is not None and self.current(root.tensor) is root

    def detach_roots(self, only: Tensor | None = None) -> None:
        """A root's own node may come to hold it, and `data = ...` would swap its memory."""
        for value in filter(None, (each() for each in self._roots)):
            if value.tensor is not None and (only is None or value.tensor is only):
                value.tensor = value.tensor.detach()
        if only is None:
            self._roots.clear()

    # ---- Values

    def current(self, x: Tensor) -> Value | None:
        value: Value | None = self._values.get(weakref.ref(x.untyped_storage()))
        if value is None or value.dtype is not x.dtype:
            return None
        version = version_of(x)
        return value if value.versions.setdefault(id(base_of(x)), version) == version else None

    def has_any_of(self, values: set[Value]) -> bool:
        """Whether the program still has a tensor with one."""
        return not values.isdisjoint(self._values.values())

    def _view(self, x: Tensor, is_written: bool = False) -> View:
        value = self.current(x)
        if value is None and _is_state(x):
            # For each reader, since a batch norm updates its statistics and does not say so.
            copy = whole_storage(x).clone()
            value = Value(copy, version_of(copy))
            value.tensor = copy
        elif value is None or (value.is_blank and not is_written):
            if value is None:
                self.release(x)  # another version or type of it may be a root
            value = self._new(x, version_of(x))
            value.tensor, value.is_parameter = x, isinstance(base_of(x), nn.Parameter)
            self._roots.append(weakref.ref(value))
        return View(value, x)

    def _is_outside_state(self, x: Tensor) -> bool:
        return is_plain(x) and _is_state(x) and self.current(x) is None

    def _new(self, x: Tensor, version: int) -> Value:
        value = Value(x, version)
        value.versions[id(base_of(x))] = version
        self._values.put(x.untyped_storage(), value)
        return value

    def release(self, x: Tensor) -> None:
        """Its memory is about to change, so a root needs a copy."""
        value = self._values.pop(weakref.ref(x.untyped_storage()), None)
        if value is not None and value.is_root and version_of(value.tensor) == value.version:
            value.tensor = whole_storage(value.tensor.detach()).clone()
            value.version = version_of(value.tensor)

    def lend(self, x: Tensor) -> None:
        """Nothing can tell what is written through a pointer."""
        value = self.current(x) if is_plain(x) else None
        if value is not None and (x.grad_fn is not None or not value.is_root):
            self.is_smooth = False
            self.release(x)

    def _pack(self, x: Tensor) -> Any:
        with torch_functions_off():
            if not is_plain(x):
                return x.detach(), version_of(x)
            if self.on_save is not None:
                self.on_save(x)
            value = self.current(x)
            is_input = value in self._inputs.values()
            if value is None or value.is_blank or (value.is_root and not is_input):
                return x if x.is_leaf else x.detach(), version_of(x)
            value.saves, value.saved_at = value.saves + 1, min(value.saved_at, self.calls)
            return View(value, x)

    # ---- Kernels

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func.namespace == "prim":  # a subclass may dispatch even a query
            return func(*args, **kwargs)
        tensors, name = tensors_in([args, kwargs]), kernel_name(func)
        written = written_by(func, args, kwargs)
        generator = _generator(kwargs, tensors) if _is_seeded(func) else None
        is_counting = written and generator is None and not written[0].is_floating_point()
        # An update of a small buffer is not repeated. Its readers take copies.
        is_counting = is_counting or (written and all(map(self._is_outside_state, written)))
        if (
            is_counting
            or is_opaque(func)
            or (self._skips_costly and is_costly(name))
            or (generator is None and _is_seeded(func))
            or not all(map(is_plain, tensors))
            or torch.Tag.inplace_view in func.tags
            or any(x.numel() == 0 or x.dtype.is_complex for x in written)  # it may be resized
        ):
            self.is_smooth &= bool(is_counting)
            for x in filter(is_plain, written):
                self.release(x)
            return func(*args, **kwargs)
        if name.startswith(_BLANKS):
            return self._blank(func(*args, **kwargs), "zeros" in name)
        targets = {x.untyped_storage(): x for x in written}
        views = {id(x): self._view(x, x.untyped_storage() in targets) for x in tensors}
        if self.on_factor and name in PRODUCTS:
            for x in tensors[-2:]:
                self.on_factor(views[id(x)].value, x)
        for x in targets.values():
            self.release(x)
        is_noise = any(word in name for word in _NOISES) or len(tensors) == len(targets)
        self.is_smooth &= name not in KINKS and (generator is None or is_noise)
        self.calls += 1
        call = Call(
            self.calls,
            func,
            replaced(Tensor, lambda x: views[id(x)], (args, kwargs)),
            [each.value for each in views.values()],
            [views[id(x)].value for x in targets.values()],
            [],
            None if generator is None else (generator, generator.get_state()),
            torch.is_grad_enabled(),
        )
        out = func(*args, **kwargs)
        given = {x.untyped_storage() for x in tensors}
        for x in tensors_in([out]):
            is_new = is_plain(x) and x.untyped_storage() not in given
            is_replayed = is_new and (x.is_floating_point() or replays_flags(name))
            call.outputs.append(self._add(call, x, version_of(x)) if is_replayed else _nothing)
        for x in targets.values():  # autograd counts the version up after this
            call.outputs.append(self._add(call, x, version_of(x) + 1))
        return out

    def _add(self, call: Call, x: Tensor, version: int) -> weakref.ref[Value]:
        value = self._new(x, version)
        value.maker = call
        return weakref.ref(value)

    def _blank(self, x: Tensor, is_zero: bool) -> Tensor:
        """It reads none of its operands, which a replay therefore need not make."""
        if is_plain(x):
            self.calls += 1
            size = x.untyped_storage().nbytes() // x.element_size()
            arguments = ([size],), {"dtype": x.dtype, "device": x.device}
            call = Call(self.calls, _ZEROS if is_zero else _EMPTY, arguments, [], [], [])
            call.outputs.append(self._add(call, x, version_of(x)))
            self._values[weakref.ref(x.untyped_storage())].is_blank = True
        return x


def _weakly(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """A node holds its pack hook, which must not hold the recording and so every value."""
    reference = weakref.WeakMethod(method)
    return lambda x: reference()(x)  # type: ignore[misc]


def _unpacker(replay: Replay) -> Callable[[Any], Tensor]:
    def unpack(saved: Any) -> Tensor:
        return replay.unpack(saved) if type(saved) is View else Original(*saved).get()

    return unpack


class _Lending(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _LENDS_MEMORY:
            with without_dispatch_modes(), torch_functions_off():
                self._recording.lend(args[0])
        elif func in WATCHES:
            self._recording.watches += 1
        elif func == _SWAPS_MEMORY:
            with without_dispatch_modes(), torch_functions_off():
                self._recording.detach_roots(args[0])
        return func(*args, **kwargs or {})
