"""The TorchFunctionMode that sends operators to their rules while a scope is open."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from actnn import torch_internals as internals
from actnn.codec.layout import DTYPES
from actnn.control.step import Step
from actnn.ops import sentinels
from actnn.ops.call import Call
from actnn.ops.checkpoints import Checkpoints
from actnn.ops.registry import (
    COMPOSITES,
    MOSTLY_VIEWS,
    NODE_RULES,
    QUERIES,
    REPLACEMENTS,
    RULES,
    VIEWS,
    spellings,
    traced_call,
)
from actnn.ops.watcher import Watcher, tensors_in
from actnn.ops.witness import LAYERS
from actnn.store.saver import LEAST_ELEMENTS, Saver, settle_deferred
from actnn.store.weights import is_held_anyway, is_weight

_BACKWARD_CALLS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# Ways to write to a tensor that leave its version as it was: at once, or at any later time.
_LENDS_MEMORY = {Tensor.data_ptr}
_SHARES_MEMORY = {*internals.DATA_ACCESSORS, Tensor.numpy, Tensor.__array__}
_SHARES_MEMORY |= {Tensor.storage, Tensor.untyped_storage, Tensor.__dlpack__}
_SHARES_MEMORY |= set(spellings("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"))
_SPECIAL = _BACKWARD_CALLS | _LENDS_MEMORY | _SHARES_MEMORY

_FLAGS = "indices or flags"

_thread = threading.local()


class Scope(Protocol):
    """What the mode needs of the innermost open compressor."""

    may_exclude: bool

    @property
    def step(self) -> Step: ...

    def locate(self) -> tuple[str, bool]:
        """The name of the running module, and whether it is excluded."""

    def end_step(self, has_failed: bool = False) -> None: ...

    def mark(self) -> Any:
        """What tells a compiled graph which module it runs for."""


class Mode(TorchFunctionMode):
    """One for each thread, however many scopes nest, so that they share what is stored."""

    def __init__(self, is_tracing: bool = False) -> None:
        super().__init__()
        self.is_tracing = is_tracing
        self.scopes: list[Scope] = []
        self.watcher = Watcher()
        self.checkpoints = Checkpoints()

    @internals.never_compiled
    def __torch_function__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return traced_call(func, args, kwargs)
        if func in QUERIES or (torch.compiler.is_compiling() and not self.is_tracing):
            return func(*args, **kwargs)
        if func in _SPECIAL:
            return self._special(func, args, kwargs)
        checkpoint = None if self.is_tracing else internals.running_checkpoint()
        if func in LAYERS and (checkpoint or torch.is_grad_enabled()):
            ledger = self.scopes[-1].step.ledger
            ledger.layers += 1
            ledger.checkpointed_layers += checkpoint is not None
        if checkpoint is not None:
            witness = self.checkpoints.notice(checkpoint, self.call)
            result = func(*args, **kwargs)
            if witness is not None:
                witness.see(func, args, kwargs, result)
                sentinels.follow(self.watcher.values, func, args, kwargs, result, witness.is_active)
            return result
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if func in COMPOSITES and all(map(internals.is_ordinary, tensors_in(args))):
            with self:
                return internals.body_of(func)(*args, **kwargs)
        watcher = self.watcher
        if watcher.has_unseen_nodes():  # such as other people's Functions
            self.account([*args, *kwargs.values()], "no rule")
        first_node = internals.next_node_number()
        result = self._run(func, args, kwargs)
        watcher.dismiss_since(first_node)
        return result

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in VIEWS and func not in REPLACEMENTS:
            return func(*args, **kwargs)
        if func in MOSTLY_VIEWS and args and func not in REPLACEMENTS:
            result = func(*args, **kwargs)
            if (
                not isinstance(result, Tensor)
                or result is args[0]
                or internals.base_of(result) is internals.base_of(args[0])
            ):
                return result
            self._apply_rule(func, args, kwargs, result)
        elif func in RULES or func in REPLACEMENTS:
            result = self._apply_rule(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
            if isinstance(result, (Tensor, tuple, list)) and not isinstance(result, torch.Size):
                if self.watcher.has_unseen_nodes():
                    self.account([result], "no rule")
            elif func is Tensor.__setitem__:
                self.account(args[:1], "no rule")
            else:
                return result
        sentinels.follow(self.watcher.values, func, args, kwargs, result)
        return result

    @contextmanager
    def within(self, scope: Any) -> Iterator[None]:
        """For one operator of a graph, whose scope has only a step and a location."""
        try:
            self.scopes.append(scope)
            with self:
                yield
        finally:
            self.scopes.pop()

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, bool]:
        """A new Call, and whether the running module is excluded."""
        scope = self.scopes[-1]
        excluded = scope.may_exclude and scope.locate()[1]
        return Call(func, args, kwargs, self.watcher, scope.step, scope.locate), excluded

    def _apply_rule(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], output: Tensor | None = None
    ) -> Any:
        tensors = tensors_in([*args, *kwargs.values()] if kwargs else args)
        needs_gradient, is_small = _glance_at(tensors)
        if not needs_gradient or internals.must_stand_down():
            return func(*args, **kwargs) if output is None else output
        if is_small and func not in REPLACEMENTS:
            result = func(*args, **kwargs) if output is None else output
            self._account_small(result)
            return result
        call, excluded = self.call(func, args, kwargs)
        call.output = output
        result = None
        if excluded:
            reason = "excluded"
        elif func in REPLACEMENTS:  # it may run what a compiler cannot trace
            result = None if self.is_tracing else REPLACEMENTS[func](*args, **kwargs)
            reason = "kept by a registered rule"
        elif not (reason := _why_no_rule_applies(tensors, RULES[func].takes_sparse, call.in_place)):
            reason = "not covered by the rule"
            try:
                result = RULES[func].function(call, *args, **kwargs)
            except TypeError as error:
                # The call itself fails if the rule lacks one of the arguments, such as `out`.
                if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                    raise
        if result is None:
            result = call.run() if call.output is None else call.output
        if not call.is_finished:
            self.account([result], reason)
        return result

    def _account_small(self, result: Any) -> None:
        """Looking into each such node would cost more than the operator, so few steps do."""
        step = self.scopes[-1].step
        is_dense = type(result) is Tensor and result.layout == torch.strided
        if not is_dense or result.numel() >= LEAST_ELEMENTS:
            self.account([result], "small")
        elif step.itemizes:
            first_row = len(step.ledger.rows)
            self.account([result], "small")
            step.ledger.small.learn(result.nbytes, step.ledger.rows[first_row:])
        else:
            step.ledger.small.results += result.nbytes

    def account(self, things: Iterable[object], reason: str) -> None:
        """Puts what the new nodes behind `things` keep into the ledger."""
        self.checkpoints.settle()
        for node in self.watcher.new_nodes(things):
            if hasattr(node, "keeps_own_account"):
                continue
            saved = [x for x in internals.saved_by(node) if x.dim()]
            if not saved or internals.is_input_saver(node):
                continue
            self.scopes[-1].step.notice(node)
            if all(map(is_held_anyway, saved)):
                continue
            if payloads := self.watcher.compiled_payloads:
                saved = [
                    x for x in saved if _kind_of(x) != _FLAGS or x.untyped_storage() not in payloads
                ]
            module, excluded = self.scopes[-1].locate()
            keep = Saver(
                self.watcher.values, self.scopes[-1].step, module, _plain_name(node.name())
            )
            node_rule = NODE_RULES.get(internals.function_of(node))
            if node_rule is not None and not excluded and node_rule(keep, node, *saved):
                keep.rows[0].bytes_before = self.watcher.plain_bytes(saved.pop(0))
            for x in saved:
                size = self.watcher.plain_bytes(x)
                why = "excluded" if excluded else _kind_of(x) or reason
                if row := keep.note_exact(x, why, size):
                    row.bytes_before = size

    @internals.never_compiled
    def account_outside(self, things: Iterable[object]) -> None:
        """`account`, from code that runs with the mode on."""
        self.checkpoints.settle()
        if self.watcher.has_unseen_nodes():
            with internals.without_mode(Mode):
                self.account(things, "no rule")

    def _special(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in _BACKWARD_CALLS:  # a scope around a whole loop must not grow with it
            self.account(args, "no rule")
            settle_deferred(self.watcher.values)
            for scope in self.scopes:
                scope.end_step()
            result = func(*args, **kwargs)
            self.watcher = Watcher()
            return result
        for x in tensors_in(args):
            if internals.is_ordinary(x) and not x.is_inference():
                self.watcher.values.block(x).lend(for_good=func in _SHARES_MEMORY)
        return func(*args, **kwargs)


@functools.cache
def _plain_name(node_name: str) -> str:
    return re.sub(r"Backward\d*$", "", node_name)


def _kind_of(x: Tensor) -> str:
    """Names a tensor of a kind that is never packed."""
    if not internals.is_ordinary(x):
        return "nested" if x.is_nested else "a subclass" if x.layout == torch.strided else "sparse"
    if x.dtype not in DTYPES:
        is_number = x.is_floating_point() or x.is_complex()
        return str(x.dtype).removeprefix("torch.") if is_number else _FLAGS
    return ""


def _glance_at(tensors: list[Tensor]) -> tuple[bool, bool]:
    """Whether any needs a gradient, and whether all are too small to pack, weights apart."""
    needs_gradient, is_small, has_activation = False, True, False
    for x in tensors:
        needs_gradient = needs_gradient or x.requires_grad
        if is_small and type(x) is not nn.Parameter:
            has_activation = True
            is_small = type(x) is Tensor and internals.base_of(x).numel() < LEAST_ELEMENTS
    return needs_gradient, is_small and has_activation


def _is_other_view(x: Tensor, of: Tensor) -> bool:
    return x is not of and x.untyped_storage() is of.untyped_storage()


def _why_no_rule_applies(tensors: list[Tensor], takes_sparse: bool, in_place: bool) -> str:
    is_small = True
    for x in tensors:
        size = x.numel()
        is_small = is_small and size < LEAST_ELEMENTS
        if not internals.is_ordinary(x):
            if not (takes_sparse and type(x) is Tensor and x.layout != torch.strided):
                return f"beside a tensor that is {_kind_of(x)}"
        elif x.is_inference():
            return "beside an inference tensor"
        elif x.dtype not in DTYPES and (x.is_complex() or (x.is_floating_point() and x.dim())):
            return f"beside {_kind_of(x)}"
        elif size == 0:
            return "small"
    if is_small:
        return "small"
    first = tensors[0]
    if in_place and any(_is_other_view(x, first) for x in tensors[1:]):
        return "overwrites its own operand"
    if (
        first.dim() > 1
        and is_weight(first)
        and all(is_weight(x) for x in tensors[1:] if x.requires_grad)
    ):
        return "computes a weight"
    return ""


def current_mode() -> Mode | None:
    return getattr(_thread, "mode", None)


@contextmanager
@internals.never_compiled
def opened(scope: Scope) -> Iterator[Mode]:
    outer = current_mode()
    mode = outer or Mode()
    try:
        _thread.mode = mode
        mode.scopes.append(scope)
        with nullcontext() if outer else mode:
            yield mode
        mode.checkpoints.settle()
        if outer is None:
            settle_deferred(mode.watcher.values)
        with internals.without_mode(Mode):
            scope.end_step()
    finally:
        scope.end_step(has_failed=True)  # nothing is left to end after a success
        _thread.mode = outer
        if scope in mode.scopes:
            mode.scopes.remove(scope)


@contextmanager
@internals.never_compiled
def suspended() -> Iterator[None]:
    """Plain PyTorch, with the fast paths that it takes only when no mode is on."""
    outer = current_mode()
    try:
        _thread.mode = None
        with internals.without_mode(Mode):
            yield
    finally:
        _thread.mode = outer
