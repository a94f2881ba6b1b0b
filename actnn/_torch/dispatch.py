"""Modes, transforms and kinds of tensor: all that stands between an operator and its kernel."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from actnn._torch.features import (
    CAPTURE,
    COMPILE,
    COMPRESSION,
    PEAK_BUDGET,
    SPEED,
    private,
)


def _never(*_: object) -> bool:
    return False


dispatch_modes: Callable[[], int] = private("_C._len_torch_dispatch_stack", SPEED, lambda: 1)
_transforms_active = private("_C._are_functorch_transforms_active", COMPRESSION, _never)
_is_batched = private("_C._functorch.is_legacy_batchedtensor", COMPRESSION, _never)
_is_tracing = private("_C._is_tracing", COMPRESSION, _never)
_function_modes = private("overrides._get_current_function_mode_stack", COMPRESSION, list)
_pop_mode = private("overrides._pop_mode", COMPRESSION)
_push_mode = private("overrides._push_mode", COMPRESSION)
_without_dispatch_modes = private(
    "utils._python_dispatch._disable_current_modes", CAPTURE, nullcontext
)
torch_functions_off = private("_C.DisableTorchFunction", COMPRESSION, nullcontext)
subclasses_are_asked: Callable[[], bool] = private("_C._is_torch_function_enabled", COMPRESSION)
_infrastructure_mode = private("_C._get_dispatch_mode", COMPRESSION)
_MODE_KEYS = private("_C._TorchDispatchModeKey", COMPRESSION)
_TRACED = private("_subclasses.functional_tensor.FunctionalTensor", COMPILE)
_FAKE = private("_subclasses.fake_tensor.FakeTensor", COMPILE)
_FAKE_MODE = private("_subclasses.fake_tensor.FakeTensorMode", PEAK_BUDGET)
DATA_DEPENDENT_ERRORS = tuple(
    private(f"_subclasses.fake_tensor.{name}Exception", PEAK_BUDGET, NotImplementedError)
    for name in ("DataDependentOutput", "DynamicOutputShape")
)
_is_zero = private("Tensor._is_zerotensor", COMPRESSION, _never)
private("autograd.forward_ad._current_level", COMPRESSION)
_FORWARD_AD: Any = torch.autograd.forward_ad

_OPERATORS = tuple(
    private(f"_ops.{name}", COMPRESSION, type(None)) for name in ("OpOverload", "OpOverloadPacket")
)
_STRIDED = torch.strided
ORDINARY_TYPES = frozenset({Tensor, nn.Parameter, _TRACED, _FAKE})


_push_dispatch_mode = private("_C._push_on_torch_dispatch_stack", PEAK_BUDGET)
_pop_dispatch_mode = private("_C._pop_torch_dispatch_stack", PEAK_BUDGET)
dispatch_stack: Callable[[], list[Any]] = private(
    "utils._python_dispatch._get_current_dispatch_mode_stack", PEAK_BUDGET, list
)
_Mode: Any = private("utils._python_dispatch.TorchDispatchMode", PEAK_BUDGET, object)


class DispatchMode(_Mode):  # type: ignore[misc]
    """Sees each kernel, below autograd and autocast."""

    supports_higher_order_operators = True

    def push(self) -> None:
        """Turn it on. After a pre-hook, autograd restores the stack when the node has run."""
        if self not in dispatch_stack():
            _push_dispatch_mode(self)

    def withdraw(self) -> None:
        """Turn it off, also if other modes have been entered since."""
        modes = dispatch_stack()
        if self in modes:
            later = [_pop_dispatch_mode(None) for _ in modes[modes.index(self) :]][:-1]
            for each in reversed(later):
                _push_dispatch_mode(each)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import Dynamo, which takes seconds, to wrap the handler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would give up for good on any frame that first runs under one


def _public_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


# The handle of a device's current stream. Only CUDA builds have the short way.
cuda_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)


def stream_of(x: Tensor) -> int | None:
    """Names the current stream of its device."""
    if x.is_cuda:
        return cuda_stream(x.get_device())
    return None if x.is_cpu else torch.accelerator.current_stream(x.device).stream_id


def is_transformed() -> bool:
    """Whether operators run in a setting that needs PyTorch's own graph, node for node."""
    return bool(_transforms_active() or _FORWARD_AD._current_level >= 0 or _is_tracing())


@functools.lru_cache(maxsize=256)
def is_plain_subclass(kind: type) -> bool:
    """Whether its tensors are plain memory with some Python around it, as MONAI's are."""
    return (
        issubclass(kind, Tensor)
        and kind not in ORDINARY_TYPES
        and not issubclass(kind, nn.Parameter)
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def has_own_operators(kind: Any) -> bool:
    """Whether a type of tensor implements `__torch_dispatch__`, as DTensor does."""
    return kind not in ORDINARY_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def awaits_subclass(kinds: Iterable[type]) -> bool:
    """Whether a plain subclass's `__torch_function__` has yet to see the running call."""
    return any(map(is_plain_subclass, kinds)) and subclasses_are_asked()


def _is_past_its_subclass(x: Tensor) -> bool:
    kind: Any = type(x)
    is_asked = kind.__torch_function__ is not nn.Parameter.__torch_function__
    return is_plain_subclass(kind) and not (is_asked and subclasses_are_asked())


def is_ordinary(x: Tensor) -> bool:
    """Whether `x` is plain memory that a kernel may read through a pointer, or stands for such."""
    return (
        (type(x) in ORDINARY_TYPES or _is_past_its_subclass(x))
        and x.layout is _STRIDED
        and not (x.is_nested or x.is_meta or x.is_neg() or _is_zero(x) or _is_batched(x))
        and not _transforms_active()
    )


def is_plain_gradient(x: Tensor) -> bool:
    """`is_ordinary`, for a gradient of a tensor that was."""
    return (
        type(x) in ORDINARY_TYPES
        and x.layout is _STRIDED
        and not (x.is_neg() or _is_zero(x) or _is_batched(x) or _transforms_active())
    )


def is_lazy(x: Tensor) -> bool:
    """Whether its memory does not hold its values: it is negated on reading, or all zeros."""
    return x.is_neg() or _is_zero(x)


def is_fake(x: object) -> bool:
    """Whether it is a stand-in with no memory."""
    return type(x) is _FAKE


def fake_tensors() -> AbstractContextManager[Any]:
    """In here, every new tensor is one with no memory."""
    mode: AbstractContextManager[Any] = _FAKE_MODE(allow_non_fake_inputs=True)
    return mode


def is_functionalizing() -> bool:
    return _infrastructure_mode(_MODE_KEYS.FUNCTIONAL) is not None


def is_faking() -> bool:
    return _infrastructure_mode(_MODE_KEYS.FAKE) is not None


def is_dispatch_watched(args: Sequence[object]) -> bool:
    """Whether a mode, a subclass or a transform has to see an operator call."""
    if dispatch_modes() or _transforms_active() or _is_tracing():
        return True
    for x in args:
        if isinstance(x, Tensor) and (type(x) is not Tensor or x.is_meta or x.requires_grad):
            return True
    return False


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _without_dispatch_modes() if dispatch_modes() else nullcontext()


def parts_of(x: Tensor) -> tuple[Tensor, ...]:
    """Return the indices and values of a sparse or nested tensor, and any other tensor itself."""
    x = x.detach()
    if x.is_nested:
        return (x.values(),)
    if x.layout == torch.sparse_coo:
        return x._indices(), x._values()
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        return x.crow_indices(), x.col_indices(), x.values()
    if x.layout in (torch.sparse_csc, torch.sparse_bsc):
        return x.ccol_indices(), x.row_indices(), x.values()
    return (x,)


@contextmanager
def without_mode(kind: type[TorchFunctionMode]) -> Iterator[None]:
    modes = _function_modes()
    others = [each for each in modes if not isinstance(each, kind)]
    try:
        _set_modes(modes, others)
        yield
    finally:
        _set_modes(others, modes)


def _set_modes(old: list[TorchFunctionMode], new: list[TorchFunctionMode]) -> None:
    if len(old) != len(new):
        for _ in old:
            _pop_mode()
        for each in new:
            _push_mode(each)


class _Noting(TorchFunctionMode):
    def __torch_function__(self, func: Any, *_: Any, **__: Any) -> Any:
        return func


def is_seen_by_modes(function: Any) -> bool:
    """Whether a mode is given this very object when it is called."""
    name = getattr(function, "__name__", "")
    if isinstance(function, _OPERATORS):
        return True
    method: Any = getattr(Tensor, name, None)
    if name.startswith("__") and name != "__setitem__" and function is method:
        x = torch.empty(0)
        with _Noting(), suppress(TypeError):  # `*` comes as `mul`
            return function(x, x) is function
    if isinstance(function, types.FunctionType):
        # torch's dispatcher of a flag, as for max_pool2d, stands for the functions that it picks.
        return "handle_torch_function" in function.__code__.co_names or bool(
            resolve_name(function) and function.__closure__
        )
    return resolve_name(function) is not None or str(
        getattr(function, "__module__", "")
    ).startswith("torch._C")
