"""The TorchFunctionMode that sends each operator its way while a scope is open."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from actnn import rules  # noqa: F401  (registers them)
from actnn._torch import checkpoints
from actnn._torch.autograd import (
    base_of,
    next_node_number,
    top_saved_tensor_hooks,
    version_of,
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
from actnn.rules.rule import Operand, Rule, Setting
from actnn.run.checkpoints import Checkpoints
from actnn.run.exact import kind_of
from actnn.run.executor import Executor
from actnn.run.fills import STOPS, TAKES_A_NUMBER, may_add_fills
from actnn.run.nodes import tensors_in
from actnn.run.other_nodes import OtherNodes
from actnn.run.readers import release
from actnn.run.signatures import facts_of, flattened, pattern_of, rule_for_call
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
_NO_KEYWORDS: dict[str, Any] = {}


class Runner(TorchFunctionMode):
    """One for each thread, however many scopes nest, so that they share what is stored."""

    def __init__(self, is_tracing: bool = False) -> None:
        super().__init__()
        self.is_tracing = is_tracing
        self.scopes: list[Scope] = []
        self.executor = Executor()
        self.nodes, self.fills = self.executor.nodes, self.executor.fills
        self.checkpoints = Checkpoints(self.executor)
        self.others = OtherNodes(self.executor, self.checkpoints)

    @never_compiled
    def __torch_function__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_dynamo_compiling():
            return traced_call(func, args, kwargs or {})
        if func in _QUERIES:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or _NO_KEYWORDS
        hooks, nodes = top_saved_tensor_hooks(False), self.nodes
        if hooks or not is_grad_enabled() or func in _SPECIAL:
            if self._is_compiler_at_work():
                return func(*args, **kwargs)
            if func in _SPECIAL:
                return self._special(func, args, kwargs)
            if not self.is_tracing and (checkpoint := checkpoints.running_checkpoint()):
                return self._in_checkpoint(checkpoint, func, args, kwargs)
            if not is_grad_enabled():
                return func(*args, **kwargs)
        if next_node_number() != nodes.next or nodes.unseen:
            if self._is_compiler_at_work():
                return func(*args, **kwargs)
            self.others.add_unseen([*args, *kwargs.values()], self.scopes[-1])
        if REPLACEMENTS and func in REPLACEMENTS:
            out = self._replaced(func, args, kwargs)
        elif func in _VIEWS:
            out = func(*args, **kwargs)
        elif func in RULES:
            if func not in MOSTLY_VIEWS or not args:
                out = self._with_rule(func, args, kwargs, hooks, None)
            elif (out := func(*args, **kwargs)) is not args[0] and _is_copy_of(out, args[0]):
                self._with_rule(func, args, kwargs, hooks, out)
        elif func in COMPOSITES and all(map(is_ordinary, tensors_in(args))):
            with self:
                return body_of(func)(*args, **kwargs)
        else:
            out = self._leave(func, args, kwargs, None, "no rule")
        nodes.next = next_node_number()
        return out

    def _is_compiler_at_work(self) -> bool:
        """Then the operators are its own, on its stand-ins."""
        return torch.compiler.is_compiling() and not self.is_tracing

    def _with_rule(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], hooks: Any, out: Any
    ) -> Any:
        """`out` is the result, if the operator has run already."""
        scope, registered = self.scopes[-1], RULES[func]
        flat = (*args, *kwargs.values()) if kwargs else args
        pattern = pattern_of(*map(type, flat))
        if pattern.has_lists or registered.takes_sequences:
            flat = flattened(flat)
            pattern = pattern_of(*map(type, flat))
        if pattern.has_stand_ins and (pattern.has_subclass or self._is_compiler_at_work()):
            return self._leave(func, args, kwargs, out, _why_unusual(args, kwargs))
        if scope.counts_layers and func in LAYERS:
            scope.step.usage.layers += 1
        for at in pattern.activations:
            if flat[at].numel() >= LEAST_ELEMENTS:
                break
        else:
            if pattern.activations:
                return self._small(func, args, kwargs, out, scope, pattern.tensors(flat))
        if is_transformed() or (hooks and checkpoints.are_checkpoints(hooks)):
            return func(*args, **kwargs) if out is None else out
        if scope.may_exclude and scope.locate()[1]:
            return self._leave(func, args, kwargs, out, "excluded")
        tensors, signature, rule = pattern.tensors(flat), None, None
        try:
            if not self.is_tracing:  # symbolic sizes have no hash
                signature = (
                    (func, pattern, not hooks, is_any_autocast_on(), tensors[0] is tensors[-1]),
                    pattern.others(flat),
                    *kwargs,
                    *map(facts_of, tensors),
                    *map(_any_stride if registered.takes_sparse else Tensor.stride, tensors),
                )
                rule = scope.tapes.rules.get(signature)
        except (RuntimeError, TypeError, IndexError):  # sparse or nested, or with no hash
            return self._leave(func, args, kwargs, out, _why_unusual(args, kwargs))
        rule = rule or self._new_rule(func, args, kwargs, tensors, hooks, signature)
        executor = self.executor
        deferrals, released = executor.deferrals, None
        if deferrals.behind and (rule.released or rule.reduced is not None):
            for each in (released := deferrals.released_by(rule, tensors)):
                release(executor, each, rule.reduced or ())
        if rule.operator and (
            rule.needs_stored is None or executor.memories.is_known(tensors[rule.needs_stored])
        ):
            out = self._planned(rule, scope, tensors, (func, args, kwargs), out)
            if deferrals.behind and rule.is_elementwise:
                deferrals.pass_on(tensors, out)
        else:
            out = func(*args, **kwargs) if out is None else out
            if rule.operands:  # it has none if no gradient is needed
                if deferrals.behind and not released:
                    deferrals.pass_on(tensors, out)
                self.others.add_left(rule, rule.left_because, out, tensors, scope)
        if rule.may_add_fills or (self.fills and rule.passes_fills and self.fills.among(tensors)):
            self.fills.follow(func, args, kwargs, out)
        return out

    def _planned(
        self,
        rule: Rule,
        scope: Scope,
        tensors: tuple[Tensor, ...],
        call: tuple[Any, Sequence[Any], dict[str, Any]],
        out: Any,
    ) -> Any:
        executor, step = self.executor, scope.step
        if rule.in_place and (reason := _why_not_in_place(rule, tensors)):
            return self._leave(*call, out, reason)
        try:
            views, recorded = executor.advance(rule, tensors, step)
        except RuntimeError:  # an unusual tensor, such as one of inference mode, with no version
            executor.cursor.start()
            return self._leave(*call, out, _why_unusual(*call[1:]))
        try:
            if recorded.left_because:
                out = call[0](*call[1], **call[2]) if out is None else out
                if recorded.result and (
                    result := executor.derive(rule, recorded.result, step, views, tensors, out)
                ):
                    executor.attach(result, out)
                self.others.add_left(rule, recorded.left_because, out, tensors, scope)
            else:
                out, is_replaced = executor.replace(rule, recorded, scope, views, tensors, call)
                if not is_replaced:
                    self.others.add_result(out, rule.left_because, scope)
        except BaseException:
            executor.cursor.start()  # the action is half done
            raise
        if step.has_budget:
            step.keep_within_budget()
        return out

    def _new_rule(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: Sequence[Tensor],
        hooks: Any,
        signature: Any,
    ) -> Rule:
        tapes = self.scopes[-1].tapes
        slice_bytes = tapes.hardware(tensors[0].device).slice_bytes if tensors else 0
        setting = Setting(is_any_autocast_on(), hooks is not None, self.is_tracing, slice_bytes)
        rule = rule_for_call(RULES[func], func, args, kwargs, tensors, setting)
        if rule is None:
            rule, signature = Rule(func, [Operand(0, x) for x in tensors[:1]], setting), None
        rule.may_add_fills = may_add_fills(func, args, kwargs)
        rule.passes_fills = func not in STOPS
        tapes.add_rule(signature, rule)
        return rule

    def _small(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        out: Any,
        scope: Scope,
        tensors: Sequence[Tensor],
    ) -> Any:
        out = func(*args, **kwargs) if out is None else out
        if next_node_number() != self.nodes.next:
            if (deferrals := self.executor.deferrals).behind:
                deferrals.pass_on([*filter(is_ordinary, tensors)], out)
            self.others.add_small(out, scope)
        if func in TAKES_A_NUMBER or (
            self.fills and func not in STOPS and self.fills.among(tensors)
        ):
            self.fills.follow(func, args, kwargs, out)
        return out

    # ---- Operators that keep PyTorch's node

    def _leave(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Any, reason: str
    ) -> Any:
        out = func(*args, **kwargs) if out is None else out
        if self._is_compiler_at_work():
            return out
        if next_node_number() != self.nodes.next:
            written = args[0] if func is Tensor.__setitem__ else out
            if (deferrals := self.executor.deferrals).behind:
                deferrals.pass_on([*filter(is_ordinary, tensors_in([args, kwargs]))], written)
            self.others.add_result(written, reason, self.scopes[-1])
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
            self.others.add_unseen([out], scope, "kept by a registered rule")
        return self._leave(func, args, kwargs, out, "kept by a registered rule")

    @never_compiled
    def account_outside(self, things: Iterable[object]) -> None:
        """Looks into the new nodes behind `things`, from code that runs with the mode on."""
        self.checkpoints.settle()
        if self.nodes.unseen or next_node_number() != self.nodes.next:
            with without_mode(Runner):
                self.others.add_unseen(things, self.scopes[-1])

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
            self.others.add_unseen(args, self.scopes[-1])
            self.executor.close()
            for scope in self.scopes:
                scope.end_step()
            try:
                return func(*args, **kwargs)
            finally:
                self.nodes.next, self.nodes.unseen = next_node_number(), set()
        for x in tensors_in(args):
            if is_ordinary(x) and not x.is_inference():
                self.executor.memories.of(x).lend(version_of(x), for_good=func in _SHARES_MEMORY)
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


def _is_copy_of(out: object, x: Tensor) -> bool:
    return isinstance(out, Tensor) and base_of(out) is not base_of(x)


def _any_stride(x: Tensor) -> tuple[int, ...] | None:
    return x.stride() if x.layout is torch.strided else None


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
        if x is not target and x.untyped_storage() is target.untyped_storage():
            return "overwrites its own operand"
    return ""
