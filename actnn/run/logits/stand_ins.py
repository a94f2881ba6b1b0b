"""The tensors that stand for logits and for their gradient, and how they become whole."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from actnn._torch.checkpoints import is_outside_functions
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import Wrapper, subclasses_off, torch_functions_off
from actnn.codec.autocast import autocast_off
from actnn.codec.geometry import geometry_of
from actnn.rules.registry import spellings
from actnn.run.calls import BACKWARD_CALLS, QUERIES, WATCHES, WRITES
from actnn.run.logits.gradients import Sum
from actnn.run.logits.matrices import Matrix, Tile
from actnn.run.logits.places import Place
from actnn.run.nodes import replaced, tensors_in
from actnn.run.peak import tracer
from actnn.run.signatures import ALIASES

# Called as handler(func, *args, **kwargs). One that returns None needs the logits whole.
HANDLERS: dict[Any, Callable[..., Any]] = {}

_signature = functools.cache(inspect.signature)
_METADATA = QUERIES | WATCHES
_METADATA |= {*spellings("__len__", "__hash__", "__dir__", "requires_grad_", "element_size")}
_METADATA |= {*spellings("ndimension", "nelement", "get_device", "storage_offset", "is_complex")}
_METADATA |= {*spellings("is_inference", "is_conj", "is_neg", "is_signed", "result_type")}
_METADATA |= {*spellings("detach_")}
_ATTRIBUTES_WITH_VALUES = {"T", "mT", "H", "mH", "data", "real", "imag"}


@contextmanager
def computing(device: torch.device) -> Iterator[None]:
    """What is remembered must suit any later use, whatever the first one was under."""
    is_inferring = torch.is_inference_mode_enabled()
    with (
        torch.inference_mode(False) if is_inferring else nullcontext(),
        torch.no_grad(),
        autocast_off(device),
        tracer.hidden(),
    ):
        yield


class Memory:
    """What a stand-in and its views share: in effect, a contiguous tensor of some rows."""

    def __init__(self, matrix: Matrix, rows: Tensor | None) -> None:
        self.matrix, self.rows = matrix, rows
        self.values: Tensor | None = None
        self.aliases: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()

    @property
    def height(self) -> int:
        return self.matrix.height if self.rows is None else len(self.rows)

    def whole(self, operator: str) -> Tensor:
        if self.values is None:
            matrix, head = self.matrix, self.matrix.heads[0]
            columns, all_rows = slice(0, matrix.width), slice(0, matrix.height)
            with computing(head.x.device):
                matrix.check(may_wait=True)
                if isinstance(matrix, Sum):
                    values = matrix.masked().tile(Tile(all_rows, columns))
                    values = values if self.rows is None else values[self.rows]
                else:
                    rows = all_rows if self.rows is None else self.rows
                    values = matrix.tile(Tile(rows, columns, is_final=True))
                self.values = values.clone() if values.storage_offset() else values
                self.values = self.values.contiguous()
            head.note_whole(operator, self.values)
        return self.values


class StandIn(Wrapper):
    """It has the shape, type, device and history of the real tensor."""

    why_no_memory = (
        "lazy logits have no memory to point to; x.view(-1).view_as(x) makes an ordinary tensor"
    )
    matrix: Matrix
    place: Place
    memory: Memory
    root: StandIn | None  # of a view with a history: whose history a write to it changes
    _dense: tuple[Tensor, Any] | None  # with the history of the stand-in when it was made
    _handed_out: list[tuple[Tensor, Any]]  # of a root and its views, each with its first node

    @classmethod
    def of(cls, matrix: Matrix, place: Place, dtype: torch.dtype | None = None) -> StandIn:
        """With a memory of its own."""
        shape, strides, stride = [*place.lead], list[int](), matrix.width
        for size in reversed(shape):
            strides.insert(0, stride)
            stride *= max(size, 1)
        shape.insert(place.axis, matrix.width)
        strides.insert(place.axis, 1)
        return cls.within(Memory(matrix, place.rows), matrix, place, (shape, strides, 0), dtype)

    @classmethod
    def within(
        cls,
        memory: Memory,
        matrix: Matrix,
        place: Place,
        geometry: tuple[Sequence[int], Sequence[int], Any],
        dtype: torch.dtype | None = None,
    ) -> StandIn:
        x: StandIn = cls.empty(*geometry, dtype or matrix.dtype, matrix.heads[0].x.device)
        x.matrix, x.place, x.memory = matrix, place, memory
        x.root, x._dense, x._handed_out = None, None, []
        memory.aliases[id(x)] = x
        return x

    @property
    def is_lazy(self) -> bool:
        return self.memory.values is None

    def without_history(self, operator: str) -> Tensor:
        memory = self.memory
        if (values := memory.whole(operator)).dtype is not self.dtype:  # as a gradient's may be
            values = memory.values = values.to(self.dtype)
        return geometry_of(self).of(values)

    def dense(self, operator: str) -> Tensor:
        """The real tensor. Its gradient comes back through the stand-in, and so meets its hooks."""
        history = self.grad_fn, self.requires_grad
        if self._dense is None or self._dense[1] != history:
            with computing(self.device), torch.enable_grad():
                dense = _Whole.apply(self, operator)
            self._dense = dense, history
            root_of(self)._handed_out.append((dense, dense.grad_fn))
        return self._dense[0]

    def catch_up(self) -> None:
        """Gives it and its aliases the history of whatever has been written to their values."""
        root = root_of(self)
        written = [x for x, node in root._handed_out if x.grad_fn is not node]
        if not written:
            return
        if not (is_outside_functions() or torch.is_inference_mode_enabled()):
            raise RuntimeError(
                "lazy logits were overwritten through a view and then given to an "
                "autograd.Function, whose gradient would miss that write. Write to the logits "
                "themselves, as in logits[..., 0] = 0, or leave out lazy_logits=True."
            )
        with computing(self.device), torch.enable_grad():
            whole = root.dense("")
            for x in written:
                if x is not whole:
                    geometry_of(x).of(whole).copy_(x)
            for alias in [*self.memory.aliases.values()]:
                if root_of(alias) is root:
                    alias.take_history(geometry_of(alias).of(whole))
        root._handed_out = [(x, x.grad_fn) for x, _ in root._handed_out]

    def take_history(self, other: Tensor) -> None:
        _Overwritten.apply(self, other)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch_functions_off():
            if func in QUERIES:
                return func(*args, **kwargs)
            ours = [x for x in tensors_in([args, kwargs]) if isinstance(x, StandIn)]
            for x in ours:
                x.catch_up()
            if func in _METADATA or _is_plain_attribute(func):
                return func(*args, **kwargs)
            is_lazy = func in HANDLERS and all(type(x) is StandIn and x.is_lazy for x in ours)
            if is_lazy and (out := _handled(func, args, kwargs)) is not None:
                return out
        if func in BACKWARD_CALLS:
            with subclasses_off():
                gradients = func(*args, **kwargs)
            with torch_functions_off():
                return replaced(StandIn, lambda x: x.dense("grad"), gradients)
        return _call_whole(func, args, kwargs, ours)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """For calls from C++, below autograd."""
        with torch_functions_off():
            if func is torch.ops.aten.add.Tensor and not kwargs and (total := _sum_of(*args)):
                return LazyGradient.of(total, args[0].place, args[0].dtype)
            name = func.overloadpacket.__name__
            with enable_reentrant_dispatch():  # a gradient's formula may use autograd
                plain = replaced(StandIn, lambda x: x.without_history(name), (args, kwargs or {}))
            out = func(*plain[0], **plain[1])
        return args[0] if args and out is plain[0][0] else out


class LazyGradient(StandIn):
    """It passes through other people's nodes and hooks for as long as they do not read it."""

    matrix: Sum


def lazy_sum(grad: Tensor, place: Place) -> Sum | None:
    """None unless it is a lazy gradient for that very place."""
    is_lazy = isinstance(grad, LazyGradient) and grad.is_lazy and grad.place.is_like(place)
    return grad.matrix if is_lazy else None  # type: ignore[attr-defined]


def _sum_of(a: Any, b: Any) -> Sum | None:
    """Autograd adds the gradients of a tensor that has been read twice."""
    if not isinstance(a, LazyGradient) or a.shape != getattr(b, "shape", None):
        return None
    first, second = lazy_sum(a, a.place), lazy_sum(b, a.place)
    return first.joined(second) if first and second else None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: StandIn, operator: str) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.without_history(operator).detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor, None]:
        return grad, None


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[None, Tensor]:
        return None, grad


def root_of(x: StandIn) -> StandIn:
    return x if x.root is None else x.root


def _is_plain_attribute(func: Any) -> bool:
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
    name = getattr(getattr(func, "__self__", None), "__name__", "data")
    return is_attribute and name not in _ATTRIBUTES_WITH_VALUES


def _follow_shape(x: StandIn, dense: Tensor, operator: str) -> None:
    """After an operator such as `transpose_`."""
    if dense.untyped_storage() is not x.without_history(operator).untyped_storage():
        raise RuntimeError(f"{operator} cannot give lazy logits other memory; call it on a clone")
    if geometry_of(dense) != geometry_of(x):
        x.data = x.empty(*geometry_of(dense), x.dtype, x.device)
        x.catch_up()
        x.take_history(dense)
        x._dense = None


def _handled(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    handler = HANDLERS[func]
    kwargs = {ALIASES.get(k, k): x for k, x in kwargs.items() if k != "out" or x is not None}
    try:
        _signature(handler).bind(func, *args, **kwargs)
    except TypeError:  # a spelling that the handler lacks
        return None
    return handler(func, *args, **kwargs)


def _call_whole(func: Any, args: Sequence[Any], kwargs: Any, ours: list[StandIn]) -> Any:
    """With modes on, so that what the operator keeps is compressed as usual."""
    name = getattr(func, "__name__", str(func))
    name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
    is_write = func in WRITES or kwargs.get("inplace")
    target = args[0] if is_write and args else None
    originals: dict[int, StandIn] = {}

    def dense(x: StandIn) -> Tensor:
        if x is target and x.root is not None:  # a real view, so that autograd follows the write
            found = geometry_of(x).of(x.root.dense(name))
        else:
            found = x.dense(name)
        originals[id(found)] = x
        return found

    with torch_functions_off():
        args, kwargs = replaced(StandIn, dense, (args, kwargs))
    out = func(*args, **kwargs)
    with torch_functions_off():
        if isinstance(target, StandIn):
            _follow_shape(target, args[0], name)
        for x in ours:
            x.catch_up()
    # Later writes through the result must reach the stand-in's history too.
    return originals.get(id(out), out) if is_write else out
