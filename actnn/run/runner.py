"""The TorchFunctionMode that sends each operator its way while a scope is open."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.autograd.graph import Node
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from actnn import rules  # noqa: F401  (registers them)
from actnn._torch import checkpoints
from actnn._torch.autograd import (
    base_of,
    function_of,
    next_node_number,
    saved_by,
    top_saved_tensor_hooks,
)
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import (
    body_of,
    is_any_autocast_on,
    is_ordinary,
    is_transformed,
    torch_functions_off,
    without_mode,
)
from actnn.rules.registry import COMPOSITES, MOSTLY_VIEWS, REPLACEMENTS, RULES, spellings
from actnn.rules.rule import Rule, Setting
from actnn.run import sync_batch_norm
from actnn.run.checkpoints import Checkpoints
from actnn.run.exact import FLAGS, kind_of, plain_name
from actnn.run.executor import Executor
from actnn.run.fills import TAKES_A_NUMBER, may_add_fills
from actnn.run.function import Compressed
from actnn.run.nodes import tensors_in
from actnn.run.signatures import UnusualTensorError, rule_for_call, signature_of
from actnn.run.step import Scope
from actnn.run.tracing import traced_call
from actnn.run.weights import may_overwrite
from actnn.run.witness import LAYERS
from actnn.tape import LEAST_ELEMENTS

# Most calls that a mode sees are of these two kinds, so it passes them on at once.
_ATTRIBUTES = "shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "layout", "is_nested"
_QUERIES = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES}
_QUERIES |= {*spellings("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")}
_VIEWS = {*spellings("view", "transpose", "permute", "squeeze", "unsqueeze", "expand", "unbind")}
_VIEWS |= {*spellings("chunk", "split", "narrow", "t"), Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]

_BACKWARD_CALLS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# Ways to write to a tensor that leave its version as it was: at once, or at any later time.
_LENDS_MEMORY = {Tensor.data_ptr}
_SHARES_MEMORY = {Tensor.data.__get__, Tensor.data.__set__, Tensor.numpy, Tensor.__array__}  # type: ignore[attr-defined]
_SHARES_MEMORY |= {Tensor.storage, Tensor.untyped_storage, Tensor.__dlpack__}
_SHARES_MEMORY |= set(spellings("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"))
_SPECIAL = _BACKWARD_CALLS | _LENDS_MEMORY | _SHARES_MEMORY
_NOT_TENSORS = frozenset({nn.Parameter, int, float, bool, str, type(None)})
_NO_KEYWORDS: dict[str, Any] = {}


class _Thread(threading.local):
    runner: Runner | None = None


thread = _Thread()


class Runner(TorchFunctionMode):
    """One for each thread, however many scopes nest, so that they share what is stored."""

    def __init__(self, is_tracing: bool = False) -> None:
        super().__init__()
        self.is_tracing = is_tracing
        self.scopes: list[Scope] = []
        self.executor = Executor()
        self.nodes, self.fills = self.executor.nodes, self.executor.fills
        self.checkpoints = Checkpoints(self.executor)
        self.compiled_buffers: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @never_compiled
    def __torch_function__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return traced_call(func, args, kwargs or {})
        kwargs = kwargs or _NO_KEYWORDS
        if func in _QUERIES or (is_compiling() and not self.is_tracing):
            return func(*args, **kwargs)
        if func in _SPECIAL:
            return self._special(func, args, kwargs)
        hooks = top_saved_tensor_hooks(False)
        if hooks is not None or not is_grad_enabled():
            if not self.is_tracing and (checkpoint := checkpoints.running_checkpoint()):
                return self._in_checkpoint(checkpoint, func, args, kwargs)
            if not is_grad_enabled():
                return func(*args, **kwargs)
        nodes = self.nodes
        if nodes.unseen or next_node_number() != nodes.next:
            self.account_unseen([*args, *kwargs.values()])
        if REPLACEMENTS and func in REPLACEMENTS:
            result = self._replaced(func, args, kwargs)
        elif func in _VIEWS:
            result = func(*args, **kwargs)
        elif func in RULES:
            result = self._with_rule(func, args, kwargs, hooks)
        elif func in COMPOSITES and all(map(is_ordinary, tensors_in(args))):
            with self:
                return body_of(func)(*args, **kwargs)
        else:
            result = self._leave(func, args, kwargs, None, "no rule")
        nodes.next = next_node_number()
        return result

    def _with_rule(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], hooks: Any) -> Any:
        x, out = args[0] if args else None, None
        if func in MOSTLY_VIEWS and args:
            out = func(*args, **kwargs)
            if out is x or not isinstance(out, Tensor) or base_of(out) is base_of(x):  # type: ignore[arg-type]
                return out
        scope = self.scopes[-1]
        if func in LAYERS:
            scope.step.usage.layers += 1
        if type(x) is Tensor and x.numel() < LEAST_ELEMENTS and _are_small(args, kwargs):
            out = func(*args, **kwargs) if out is None else out
            if next_node_number() != self.nodes.next:
                step = scope.step
                # Looking into each such node would cost more than the operator, so few steps do.
                if step.itemizes or not _is_small_result(out):
                    self._itemize(out, step)
                else:
                    step.usage.small_results += out.nbytes
            if self.fills or func in TAKES_A_NUMBER:
                self.fills.follow(func, args, kwargs, out)
            return out
        if is_transformed() or (hooks and checkpoints.are_checkpoints(hooks)):
            return func(*args, **kwargs) if out is None else out
        if scope.may_exclude and scope.locate()[1]:
            return self._leave(func, args, kwargs, out, "excluded")
        parts: list[Any] = [func, hooks is None, is_any_autocast_on()]
        tensors: list[Tensor] = []
        try:
            signature_of(args, parts, tensors)
            if kwargs:
                parts += kwargs
                signature_of(kwargs.values(), parts, tensors)  # type: ignore[arg-type]
            signature = None if self.is_tracing else tuple(parts)
            rule = scope.tapes.rules.get(signature)
        except (UnusualTensorError, RuntimeError, TypeError):  # nested, or with no hash
            return self._leave(func, args, kwargs, out, _why_unusual(args, kwargs))
        if rule is None:
            rule = self._new_rule(func, args, kwargs, tensors, hooks, signature)
        executor = self.executor
        if executor.deferred and (rule.released or rule.reduced is not None):
            executor.release_deferred(rule, tensors)
        if rule.operator is None:
            out = func(*args, **kwargs) if out is None else out
            if rule.operands:
                self._account_left(rule, rule.left_because, out, tensors, scope)
        else:
            try:
                out = self._planned(rule, scope, (func, args, kwargs), tensors, out)
            except BaseException:
                executor.cursor.start()  # the action is half done
                raise
        if executor.deferred and rule.is_elementwise:
            executor.pass_deferred_on(tensors, out)
        if self.fills or rule.may_add_fills:
            self.fills.follow(func, args, kwargs, out)
        if rule.operands and scope.step.has_budget:  # it has none if no gradient is needed
            scope.step.keep_within_budget()
        return out

    def _planned(
        self,
        rule: Rule,
        scope: Scope,
        call: tuple[Any, Sequence[Any], dict[str, Any]],
        tensors: list[Tensor],
        out: Any,
    ) -> Any:
        executor, (func, args, kwargs) = self.executor, call
        if rule.in_place and (reason := _why_not_in_place(rule, tensors)):
            return self._leave(func, args, kwargs, out, reason)
        try:
            views, action = executor.look_up(rule, tensors, scope.step)
        except (UnusualTensorError, RuntimeError):  # such as an inference tensor's version
            executor.cursor.start()
            return self._leave(func, args, kwargs, out, _why_unusual(args, kwargs))
        if action.left_because:
            out = func(*args, **kwargs) if out is None else out
            if action.result is not None:
                executor.note_result(rule, action.result, scope.step, views, out, tensors)
            self._account_left(rule, action.left_because, out, tensors, scope)
            return out
        out, is_replaced = executor.run_replaced(rule, scope, views, action, call, tensors)
        if not is_replaced:
            self.account(self.nodes.of_operator(out), rule.left_because)
        return out

    def _new_rule(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        hooks: Any,
        signature: Any,
    ) -> Rule:
        tapes = self.scopes[-1].tapes
        if any(x.requires_grad for x in tensors):
            slice_bytes = tapes.hardware(tensors[0].device).slice_bytes
            setting = Setting(is_any_autocast_on(), hooks is not None, self.is_tracing, slice_bytes)
            rule = rule_for_call(*RULES[func], func, args, kwargs, tensors, setting)
        else:
            rule = Rule(func, (), Setting(False, False, self.is_tracing, 0))
        rule.may_add_fills = may_add_fills(func, args, kwargs)
        tapes.add_rule(signature, rule)
        return rule

    # ---- Operators that keep PyTorch's node

    def _leave(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Any, reason: str
    ) -> Any:
        out = func(*args, **kwargs) if out is None else out
        if next_node_number() != self.nodes.next:
            self.account(
                self.nodes.of_operator(args[0] if func is Tensor.__setitem__ else out), reason
            )
        if self.fills or func in TAKES_A_NUMBER:
            self.fills.follow(func, args, kwargs, out)
        return out

    def _replaced(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """By the user's own rule, which may run what a compiler cannot trace."""
        scope, out = self.scopes[-1], None
        is_wanted = any(x.requires_grad for x in tensors_in([args, kwargs]))
        if is_wanted and not (
            self.is_tracing or checkpoints.must_stand_down() or scope.locate()[1]
        ):
            out = REPLACEMENTS[func](*args, **kwargs)
            self.account_unseen([out], "kept by a registered rule")
        return self._leave(func, args, kwargs, out, "kept by a registered rule")

    def _account_left(
        self, rule: Rule, reason: str, out: Any, tensors: Sequence[Tensor], scope: Scope
    ) -> None:
        """What PyTorch's nodes keep follows from the signature, so one look into them will do."""
        step = scope.step
        if rule.left_keeps is not None and not step.watches_nodes:
            for name, at in rule.left_keeps:
                x = tensors[at]
                self.executor.exact.add(step, scope.locate()[0], name, x, kind_of(x) or reason)
            return
        nodes = self.nodes.of_operator(out)
        self.account(nodes, reason)
        if rule.left_keeps is None and not (rule.setting.has_hooks or rule.in_place):
            rule.left_keeps = _operands_kept_by(nodes, tensors)

    def _itemize(self, out: Any, step: Any) -> None:
        usage, first_row = step.usage, len(step.usage.rows)
        self.account(self.nodes.of_operator(out), "small")
        if _is_small_result(out):
            usage.small_results += out.nbytes
            usage.small_held += sum(row.bytes_after for row in usage.rows[first_row:])

    def account(self, nodes: Iterable[Node], reason: str) -> None:
        """Counts what nodes that are not ours keep."""
        self.checkpoints.settle()
        scope, exact = self.scopes[-1], self.executor.exact
        for node in nodes:
            if function_of(node) is Compressed or hasattr(node, "keeps_own_account"):
                continue
            saved = [x for x in saved_by(node) if x.dim()]
            if not saved or checkpoints.is_input_saver(node):
                continue
            step = scope.step
            step.notice(node)
            if buffers := self.compiled_buffers:
                saved = [
                    x for x in saved if kind_of(x) != FLAGS or x.untyped_storage() not in buffers
                ]
            module, is_excluded = scope.locate()
            if not is_excluded and sync_batch_norm.pack_input(
                self.executor, step, module, node, saved
            ):
                del saved[0]
            for x in saved:
                why = "excluded" if is_excluded else kind_of(x) or reason
                exact.add(step, module, plain_name(node.name()), x, why)
            if step.has_budget:
                step.keep_within_budget()

    def account_unseen(self, things: Iterable[object], reason: str = "no rule") -> None:
        """For nodes that were made between operators, such as those of other people's Functions."""
        self.account(self.nodes.unseen_behind(things), reason)

    @never_compiled
    def account_outside(self, things: Iterable[object]) -> None:
        """`account_unseen`, from code that runs with the mode on."""
        self.checkpoints.settle()
        if self.nodes.unseen or next_node_number() != self.nodes.next:
            with without_mode(Runner):
                self.account_unseen(things)

    # ---- All else

    def start_block(self, inputs: Sequence[Any]) -> None:
        with torch_functions_off():
            self.executor.start_block(inputs)

    def _in_checkpoint(
        self, checkpoint: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        scope = self.scopes[-1]
        if func in LAYERS:
            scope.step.usage.layers += 1
            scope.step.usage.checkpointed_layers += 1
        witness = self.checkpoints.notice(checkpoint, scope)
        result = func(*args, **kwargs)
        if witness is not None:
            witness.see(func, args, kwargs, result)
            self.fills.follow(func, args, kwargs, result, witness.is_active)
        return result

    def _special(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in _BACKWARD_CALLS:  # a scope around a whole loop must not grow with it
            self.account_unseen(args)
            self.executor.close()
            for scope in self.scopes:
                scope.end_step()
            try:
                return func(*args, **kwargs)
            finally:
                self.nodes.next, self.nodes.unseen = next_node_number(), set()
        for x in tensors_in(args):
            if is_ordinary(x) and not x.is_inference():
                self.executor.memories.of(x).lend(for_good=func in _SHARES_MEMORY)
        return func(*args, **kwargs)

    @contextmanager
    def within(self, scope: Any) -> Iterator[None]:
        """For one operator of a graph, whose scope has only a step and a location."""
        try:
            self.scopes.append(scope)
            with self:
                yield
        finally:
            self.scopes.pop()


def _are_small(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether all tensors but parameters are too small to pack, and no views of larger ones."""
    for x in (*args, *kwargs.values()) if kwargs else args:
        kind = type(x)
        if kind is Tensor:
            if base_of(x).numel() >= LEAST_ELEMENTS:
                return False
        elif kind not in _NOT_TENSORS:
            if isinstance(x, Tensor) or (kind in (tuple, list) and not _are_small(x, _NO_KEYWORDS)):
                return False
    return True


def _is_small_result(out: Any) -> bool:
    return type(out) is Tensor and out.numel() < LEAST_ELEMENTS and out.layout is torch.strided


def _why_unusual(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    for x in tensors_in([args, kwargs]):
        if not is_ordinary(x):
            return f"beside a tensor that is {kind_of(x)}"
        if x.is_inference():
            return "beside an inference tensor"
    return "not covered by the rule"


def _why_not_in_place(rule: Rule, tensors: Sequence[Tensor]) -> str:
    target = tensors[0]
    if rule.backward is not None and not may_overwrite(target):
        return "not covered by the rule"  # PyTorch may refuse it, and is left to say so
    for x in tensors[1:]:
        if x.untyped_storage() is target.untyped_storage():
            return "overwrites its own operand"
    return ""


def _operands_kept_by(
    nodes: Sequence[Node], tensors: Sequence[Tensor]
) -> tuple[tuple[str, int], ...] | None:
    """The node's name and the operand's position. None if they keep anything else but parameters."""
    found, positions = [], {id(x): at for at, x in enumerate(tensors)}
    for node in nodes:
        for x in saved_by(node):
            base = base_of(x)
            if not x.dim() or (type(base) is nn.Parameter and id(base) in positions):
                continue
            if id(x) not in positions:
                return None
            found.append((plain_name(node.name()), positions[id(x)]))
    return tuple(found)


@contextmanager
@never_compiled
def opened(scope: Scope) -> Iterator[Runner]:
    outer = thread.runner
    runner = outer or Runner()
    try:
        thread.runner = runner
        runner.scopes.append(scope)
        with nullcontext() if outer else runner:
            yield runner
        runner.checkpoints.settle()
        with without_mode(Runner):
            if outer is None:
                runner.executor.close()
            scope.end_step()
    finally:
        if outer is None:
            runner.executor.forget()
        scope.end_step(has_failed=True)  # nothing is left to end after a success
        thread.runner = outer
        if scope in runner.scopes:
            runner.scopes.remove(scope)


@contextmanager
@never_compiled
def suspended() -> Iterator[None]:
    """Plain PyTorch, with the fast paths that it takes only when no mode is on."""
    outer = thread.runner
    try:
        thread.runner = None
        with without_mode(Runner):
            yield
    finally:
        thread.runner = outer
