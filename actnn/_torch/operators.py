"""ATen operators: what their schemas say, and the quickest way to call them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn._torch.features import CAPTURE, WORKSPACES, private

_OVERLOAD = private("_ops.OpOverload", CAPTURE, type(None))
_KEY_SET = private("_C.DispatchKeySet", CAPTURE)
_KEY = private("_C.DispatchKey", CAPTURE)
_exclude_keys = private("_C._ExcludeDispatchKeyGuard", CAPTURE)
_convolution_backend = private("_C._select_conv_backend", WORKSPACES, lambda *_: None)
# Their Python bindings take the schema's arguments, and cost half of a call through `torch.ops`.
_METHODS = frozenset(
    [
        "t.default",
        "transpose.int",
        "permute.default",
        "unsqueeze.default",
        "squeeze.dim",
        "select.int",
        "mm.default",
        "bmm.default",
        "addmm.default",
        "add.Tensor",
        "add_.Tensor",
        "mul.Tensor",
        "mul_.Tensor",
        "sub.Tensor",
        "neg.default",
        "rsqrt.default",
        "relu.default",
        "relu_.default",
        "copy_.default",
        "pow.Tensor_Scalar",
        "mean.dim",
        "sum.dim_IntList",
        "unbind.int",
        "expand.default",
    ]
)


class OperatorInfo(NamedTuple):
    """What a schema says. For a Python function, only the name is known."""

    name: str = ""
    names: tuple[str, ...] = ()  # of the arguments
    defaults: dict[str, Any] = {}  # noqa: RUF012
    positional: int = 0
    is_view: bool = False
    is_mutable: bool = False
    is_seeded: bool = False  # it may draw from a random stream
    is_pointwise: bool = False
    namespace: str = ""


@functools.cache
def _describe_overload(op: Any) -> OperatorInfo:
    schema, name = op._schema, op.overloadpacket.__name__
    if op.namespace not in ("aten", "prims", "actnn"):  # someone's `relu` must not get ATen's rule
        name = f"{op.namespace}::{name}"
    return OperatorInfo(
        name,
        tuple(x.name for x in schema.arguments),
        {x.name: x.default_value for x in schema.arguments if x.has_default_value()},
        sum(not x.kwarg_only for x in schema.arguments),
        op.is_view or name == "_unsafe_view",
        schema.is_mutable,
        torch.Tag.nondeterministic_seeded in op.tags,
        torch.Tag.pointwise in op.tags,
        op.namespace,
    )


def is_operator(op: object) -> bool:
    return isinstance(op, _OVERLOAD)


def describe(op: Any) -> OperatorInfo:
    return _describe_overload(op) if is_operator(op) else OperatorInfo(getattr(op, "__name__", ""))


def in_place_form(op: Any) -> Any:
    """Return the overload that writes its result over the first argument, or None."""
    info = describe(op)
    packet = getattr(torch.ops.aten, f"{info.name}_", None) if info.namespace == "aten" else None
    found = getattr(packet, op._overloadname, None) if packet else None
    return found if found and describe(found).names == info.names else None


def quickest_call(op: Any, starts_with_tensor: bool) -> Callable[..., Any]:
    if not is_operator(op):
        return op  # type: ignore[no-any-return]
    name = op.__name__.replace("_unsafe_view", "view")
    if name == "view.default" and op.namespace == "aten":
        return (
            Tensor.reshape
        )  # a kernel may lay out its result otherwise than tracing has predicted
    if starts_with_tensor and op.namespace == "aten" and name in _METHODS:
        return getattr(Tensor, name.partition(".")[0])  # type: ignore[no-any-return]
    return op._op  # type: ignore[no-any-return]


@functools.cache
def _autograd_and_autocast() -> Any:
    names = [name for name in _KEY.__members__ if name.startswith("Autocast")]
    names += ["AutogradFunctionality", "AutogradOther", "ADInplaceOrView"]
    return functools.reduce(
        _KEY_SET.add, (getattr(_KEY, x) for x in names), _KEY_SET(_KEY.Undefined)
    )


def below_autograd() -> AbstractContextManager[Any]:
    """In here, operators go straight to their kernels, with no autograd and no autocast."""
    return _exclude_keys(_autograd_and_autocast())  # type: ignore[no-any-return]


def convolves_by_onednn(x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> bool:
    """`geometry` has the arguments of `aten.convolution` from the stride on."""
    return str(_convolution_backend(x, weight, None, *geometry)).endswith(".Mkldnn")


def python_source(size: Any) -> str:
    """Return a symbolic size as a Python expression."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(size))
