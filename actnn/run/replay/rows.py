"""`RowWise`: recorded calls that treat each row of one input alone, and can run on a few rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from actnn._torch.autograd import base_of
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import DispatchMode, kernel_name
from actnn.run.nodes import replaced, tensors_in
from actnn.run.replay.values import Call, Value, View

_PRODUCTS = "mm", "addmm"


class NotRowWiseError(Exception):
    """Some call mixes rows, or reads what a slice cannot be given."""


def _require(condition: object) -> None:
    if not condition:
        raise NotRowWiseError


def _calls_behind(result: Value, source: Value) -> list[Call]:
    calls, pending = dict[int, Call](), [result]
    while pending:
        value = pending.pop()
        if value is not source and value.maker and value.maker.number not in calls:
            calls[value.maker.number] = value.maker
            pending += value.maker.inputs
    return [calls[number] for number in sorted(calls)]


def _views_in(call: Call) -> list[View]:
    found: list[View] = []
    replaced(View, found.append, call.arguments)
    return found


class _Unread(DispatchMode):
    """For a product whose result no backward reads. Autograd records it, and it does not run."""

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kernel_name(func) not in _PRODUCTS:  # a subclass may dispatch even a query
            return func(*args, **kwargs or {})
        return args[-2].new_zeros(len(args[-2]), args[-1].shape[1])


class RowWise:
    """Each value that depends on the input is a matrix, with one row for each of the input's."""

    def __init__(self, source: View, result: View, first_call: int) -> None:
        """Raises `NotRowWiseError` unless it is so, and all began after `first_call`."""
        self.rows, self._source, self._result = math.prod(source.geometry[0][:-1]), source, result
        self.calls = _calls_behind(result.value, source.value)
        self.values = {source.value}  # those that have rows
        self.weights: dict[Value, Tensor] = {}
        _require(self.calls and self.calls[0].number > first_call)
        for call in self.calls:
            self._add(call)
        for each in (source, result):
            _require(each.value in self.values and self._columns(each) == (0, self._width(each)))
        self._read = {x for call in self.calls for x in self._outputs(call) if x.saves}
        for call in reversed(self.calls):
            if not self._read.isdisjoint(self._outputs(call)):
                self._read.update(call.inputs)

    @staticmethod
    def _outputs(call: Call) -> list[Value]:
        return [value for each in call.outputs if (value := each()) is not None]

    def _width(self, view: View) -> int:
        return view.value.elements // self.rows

    def _columns(self, view: View) -> tuple[int, int]:
        (shape, strides, offset), step = view.geometry, self._width(view)
        _require(shape and math.prod(shape[:-1]) == self.rows and offset + shape[-1] <= step)
        _require(shape[-1] == 1 or strides[-1] == 1)
        for size, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
            _require(size == 1 or stride == step)
            step *= size
        return int(offset), int(offset + shape[-1])

    def _add(self, call: Call) -> None:
        views, name, args = _views_in(call), kernel_name(call.function), call.arguments[0]
        varying = [each for each in views if each.value in self.values]
        _require(not (call.written or call.random_state))
        for each in views:
            if each in varying:
                self._columns(each)
                _require(each.geometry[0][:-1] == varying[0].geometry[0][:-1])
            elif each.value.maker is None:
                self._add_weight(each)
        if not varying:  # such as autocast's copy of a weight
            return
        if name in _PRODUCTS:
            _require(varying == [args[-2]] and (name == "mm" or len(args[0].geometry[0]) == 1))
        elif name == "native_layer_norm":
            _require(varying == [args[0]] and len(args[1]) == 1)
        elif name in ("mean", "sum"):
            _require([*args[1:]] == [[-1], True])
        else:
            _require(torch.Tag.pointwise in call.function.tags or name == "to_copy")
            _require(all(each in varying or len(each.geometry[0]) <= 1 for each in views))
        self.values.update(self._outputs(call))

    def _add_weight(self, view: View) -> None:
        root = view.value.tensor
        if root is None:
            raise NotRowWiseError
        weight = self.weights.setdefault(view.value, base_of(root))
        is_parameter = isinstance(weight, nn.Parameter) and weight.dtype is root.dtype
        _require(is_parameter or not view.needs_gradient)
        _require(view.value.elements < 2 * weight.numel())  # a view into a flat one of many

    def run(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """On some rows, with autograd. Only the history of the result is right."""
        found = {self._source.value: x, **dict(zip(self.weights, weights, strict=True))}
        last = {value: call for call in self.calls for value in call.inputs}

        def tensor(view: View) -> Tensor:
            whole = found[view.value] if view.needs_gradient else found[view.value].detach()
            if view.value not in self.values:
                return _viewed(whole, view)
            start, stop = self._columns(view)
            return whole if stop - start == whole.shape[1] else whole[:, start:stop]

        for call in self.calls:
            is_product = kernel_name(call.function) in _PRODUCTS
            is_unread = is_product and self._read.isdisjoint(self._outputs(call))
            with torch.enable_grad():
                args, kwargs = replaced(View, tensor, call.arguments)
            skipping = _Unread() if is_unread else nullcontext()
            with torch.set_grad_enabled(call.has_gradients), skipping:
                results = tensors_in([call.function(*args, **kwargs)])
            found = {value: x for value, x in found.items() if last.get(value) is not call}
            pairs = zip(call.outputs, results, strict=True)
            found |= {value: x for each, x in pairs if (value := each()) is not None}
            del args, kwargs, results, pairs
        return found[self._result.value]


def _viewed(x: Tensor, view: View) -> Tensor:
    """The backward of `as_strided` takes two more passes, so it comes last."""
    for each in (x, x.t()) if x.dim() == 2 else (x,):
        if (each.shape, each.stride(), each.storage_offset()) == view.geometry:
            return each
    return x.as_strided(*view.geometry)
