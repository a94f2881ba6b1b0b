"""Values that backward computes again, by replaying the kernels that made them."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn._torch.autograd import after_backward_pass, backward_pass_id, retains_graph, version_of
from actnn._torch.dispatch import kernel_name, torch_functions_off
from actnn.codec.autocast import autocast_off
from actnn.plan.kernels import CHEAP, LONGEST_CHEAP_CHAIN
from actnn.rules.rerun import drawing_again
from actnn.run.nodes import replaced, tensors_in


def whole_storage(x: Tensor) -> Tensor:
    return x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


class Value:
    """The contents of a storage at one time. It refers only to what it was made of."""

    maker: Call | None = None
    tensor: Tensor | None = None  # some view of it: for good without a maker, else once replayed
    load: Callable[[], Tensor] | None = None  # gives it back, if it has been packed
    on_replay: Callable[[Tensor], None] | None = None
    is_parameter = False
    is_blank = False  # nothing that was seen has written to it
    saves = 0  # by autograd's nodes
    saved_at = math.inf  # the number of calls before the first of those
    _unread: tuple[int, int] = -2, 0  # a backward pass, and the saves that it has yet to read

    def __init__(self, x: Tensor, version: int) -> None:
        self.dtype, self.version = x.dtype, version
        self.elements = x.untyped_storage().nbytes() // x.element_size()
        self.versions: dict[int, int] = {}  # by the id of each base, which counts on its own

    @property
    def is_root(self) -> bool:
        return self.maker is None and self.load is None

    @property
    def unread(self) -> int:
        return self._unread[1] if self._unread[0] == backward_pass_id() else self.saves

    def is_cheap(self, reader: float, depth: int = LONGEST_CHEAP_CHAIN) -> bool:
        """To make from what is still held when the node of that call runs."""
        call = self.maker
        if call is None or not depth or call.written or kernel_name(call.function) not in CHEAP:
            return False
        missing = (x for x in call.inputs if x.maker is not None and x.saved_at > reader)
        return all(each.is_cheap(reader, depth - 1) for each in missing)

    def note_read(self) -> None:
        self._unread = backward_pass_id(), self.unread - 1
        if self.unread <= 0 and not self.is_root:
            self.tensor = None


class View:
    """Stands for a tensor, in a call or in a node."""

    __slots__ = "geometry", "needs_gradient", "value"

    def __init__(self, value: Value, x: Tensor) -> None:
        self.value, self.geometry = value, (x.shape, x.stride(), x.storage_offset())
        self.needs_gradient = x.requires_grad


class Call(NamedTuple):
    number: int
    function: Any
    arguments: Any  # positional and named, with views for tensors
    inputs: list[Value]
    written: list[Value]  # those inputs that it overwrites
    outputs: list[Callable[[], Value | None]]  # for each result, then for each of `written`
    random_state: tuple[torch.Generator, Tensor] | None = None
    has_gradients: bool = False  # some kernels make what their backward needs only then


class Replay:
    """Of one block."""

    before: Callable[[], None] | None = None

    def __init__(self, name: str, device: torch.device, is_lean: bool) -> None:
        self._name, self._device, self._is_lean = name, device, is_lean

    def unpack(self, view: View) -> Tensor:
        value = view.value
        with torch_functions_off(), torch.no_grad(), autocast_off(self._device):
            if self.before is not None:
                self.before()
            x = self._compute(value) if value.tensor is None else self._at_hand(value)
            value.note_read()
            return x.as_strided(*view.geometry)

    def _at_hand(self, value: Value) -> Tensor:
        x = value.tensor
        assert x is not None
        if value.is_root and version_of(x) != value.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: actnn recomputes {self._name} from a tensor of shape "
                f"{tuple(x.shape)}. Do not overwrite it, or exclude that module."
            )
        return x

    def _compute(self, wanted: Value) -> Tensor:
        """And on the way all that other nodes of this backward pass are going to read."""
        found: dict[Value, Tensor] = {}
        calls: dict[int, Call] = {}
        pending, readers, kept = [wanted], Counter([wanted]), list[weakref.ref[Value]]()

        def note(value: Value, x: Tensor) -> None:
            if readers[value]:
                found[value] = x
            is_cheap = self._is_lean and value.saves and value.is_cheap(value.saved_at)
            if value.unread > 0 and value.tensor is None and not is_cheap:
                value.tensor = x
                kept.append(weakref.ref(value))
            if value.on_replay is not None:
                value.on_replay(x)

        while pending:
            if (value := pending.pop()) in found:
                continue
            if value.tensor is not None:
                found[value] = self._at_hand(value)
            elif value.load is not None:
                note(value, value.load())
            elif value.maker is not None and value.maker.number not in calls:
                calls[value.maker.number] = value.maker
                readers.update(value.maker.inputs)
                pending += value.maker.inputs
        for number in sorted(calls):
            _run(calls[number], found, readers, note)
        if backward_pass_id() == -1:
            _forget(kept)
        elif retains_graph():  # nodes that do not run would hold these for good
            after_backward_pass(lambda: _forget(kept))
        return found[wanted]


def _forget(values: list[weakref.ref[Value]]) -> None:
    for value in filter(None, (each() for each in values)):
        value.tensor = None


def _run(
    call: Call,
    found: dict[Value, Tensor],
    readers: Counter[Value],
    note: Callable[[Value, Tensor], None],
) -> None:
    readers.subtract(call.inputs)
    own = {each: found[each] if readers[each] else found.pop(each) for each in {*call.inputs}}
    for each in call.written:
        if readers[each] or each.tensor is not None:
            own[each] = whole_storage(own[each]).clone()
    args, kwargs = replaced(
        View, lambda x: own[x.value].detach().as_strided(*x.geometry), call.arguments
    )
    with (
        drawing_again(*call.random_state) if call.random_state else nullcontext(),
        torch.set_grad_enabled(call.has_gradients),
    ):
        results = tensors_in([call.function(*args, **kwargs)])
    results += (own[each] for each in call.written)
    for output, x in zip(call.outputs, results, strict=True):
        if (value := output()) is not None:
            note(value, x)
