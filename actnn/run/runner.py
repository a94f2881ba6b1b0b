"""The TorchFunctionMode that sends each operator its way while a scope is open."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from actnn import rules  # noqa: F401  (registers them)
from actnn._torch import checkpoints
from actnn._torch.autograd import (
    backward_pass_id,
    base_of,
    next_node_number,
    top_saved_tensor_hooks,
    version_of,
    viewed_by,
)
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import (
    ORDINARY_TYPES,
    awaits_subclass,
    body_of,
    is_any_autocast_on,
    is_ordinary,
    is_transformed,
    torch_functions_off,
    without_mode,
)
from actnn._torch.modules import forward_modules
from actnn.plan.hardware import PRESETS
from actnn.rules.hazards import has_outliers
from actnn.rules.registry import COMPOSITES, MOSTLY_VIEWS, REPLACEMENTS, RULES
from actnn.rules.rule import Operand, Rule, Setting
from actnn.rules.smooth import NO_RULE, SMOOTH, is_torch_operator
from actnn.run.calls import (
    BACKWARD_CALLS,
    GRADIENT,
    QUERIES,
    SHARES_MEMORY,
    SPECIAL,
    VIEWS,
    WATCHES,
    WRITES,
)
from actnn.run.checkpoint_runs import LAYERS
from actnn.run.checkpoints import Checkpoints
from actnn.run.derivatives import reads_reported
from actnn.run.exact import kind_of
from actnn.run.executor import Executor, Views
from actnn.run.fills import STOPS, TAKES_A_NUMBER, may_add_fills
from actnn.run.logits.finding import READERS
from actnn.run.nodes import replaced, tensors_in
from actnn.run.other_nodes import OtherNodes
from actnn.run.readers import release
from actnn.run.signatures import facts_of, flattened, pattern_of, rule_for_call
from actnn.run.step import Scope
from actnn.run.tapes import Recorded
from actnn.run.tracing import traced_call
from actnn.run.weights import may_overwrite
from actnn.saved.entry import Entry
from actnn.saved.sources import Codes
from actnn.tape import LEAST_ELEMENTS

_NO_KEYWORDS: dict[str, Any] = {}
Aliases = dict[int, tuple[Tensor, Tensor]]  # a subclass's tensor and its plain alias, by id


class Runner(TorchFunctionMode):
    """One for each thread, however many scopes nest, so that they share what is stored."""

    def __init__(self, is_tracing: bool = False) -> None:
        super().__init__()
        self.is_tracing = is_tracing
        self.is_idle = False  # a peak budget leaves the running stretch to PyTorch
        self._backward_pass = backward_pass_id()  # a hook may run a forward pass of its own
        self._lossy_read: Entry | None = None  # by a backward pass inside the forward pass
        self.scopes: list[Scope] = []
        self.executor = Executor()
        self.nodes, self.fills = self.executor.nodes, self.executor.fills
        self.free_values = self.executor.free_values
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
        if func in QUERIES:
            return func(*args, **kwargs) if kwargs else func(*args)
        if types and is_grad_enabled() and awaits_subclass(types):
            return NotImplemented  # the subclass does its part, and then the call comes here again
        kwargs = kwargs or _NO_KEYWORDS
        if (func in WRITES or "out" in kwargs) and args and not self.is_tracing:
            self.executor.memories.note_write(written := kwargs.get("out", args[0]))
            if self.free_values:
                self.free_values.note_write(written)
        hooks, nodes = top_saved_tensor_hooks(False), self.nodes
        if hooks or not is_grad_enabled() or func in SPECIAL:
            if self._is_compiler_at_work():
                return func(*args, **kwargs)
            if func in SPECIAL:
                return self._special(func, args, kwargs)
            if not self.is_tracing and (checkpoint := checkpoints.running_checkpoint()):
                return self._in_checkpoint(checkpoint, func, args, kwargs)
            if not is_grad_enabled():
                out = func(*args, **kwargs)
                if not checkpoints.is_outside_functions():
                    self.others.curves.see(func, args, kwargs, out)
                return out
        if self.is_idle:
            out = func(*args, **kwargs)
            nodes.next = next_node_number()
            return out
        if (first := next_node_number()) != nodes.next or nodes.unseen:
            if self._is_compiler_at_work():
                return func(*args, **kwargs)
            self.others.add_unseen([*args, *kwargs.values()], self.scopes[-1])
        if REPLACEMENTS and func in REPLACEMENTS:
            out = self._replaced(func, args, kwargs)
        elif func in VIEWS:
            out = func(*args, **kwargs)
        elif (
            args
            and (
                self.free_values
                or type(x := args[0]) is nn.Parameter
                or (type(x) is Tensor and type(viewed_by(x)) is nn.Parameter)
            )
            and (free := self._as_free_value(func, args, kwargs, False))
        ):
            out = free[0]
        elif func in RULES:
            if func not in MOSTLY_VIEWS or not args:
                out = self._with_rule(func, args, kwargs, hooks, None)
            elif (out := func(*args, **kwargs)) is not args[0] and _is_copy_of(out, args[0]):
                self._with_rule(func, args, kwargs, hooks, out)
        elif func in COMPOSITES and all(map(is_ordinary, tensors_in(args))):
            with self:
                return body_of(func)(*args, **kwargs)
        elif (
            args and ORDINARY_TYPES.issuperset((type(args[0]), *types)) and is_torch_operator(func)
        ):
            out = self._with_rule(func, args, kwargs, hooks, None)
        else:
            out = self._leave(func, args, kwargs, None, NO_RULE)
        nodes.next = end = next_node_number()
        if end != first and (self.executor.unwatched.is_wanted or func in MOSTLY_VIEWS):
            self.executor.unwatched.note(args, out, first, end)
        return out

    def _is_compiler_at_work(self) -> bool:
        """Then the operators are its own, on its stand-ins."""
        return torch.compiler.is_compiling() and not self.is_tracing

    def _with_rule(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], hooks: Any, out: Any
    ) -> Any:
        """`out` is the result, if the operator has run already."""
        scope, registered = self.scopes[-1], RULES.get(func, SMOOTH)
        flat = (*args, *kwargs.values()) if kwargs else args
        pattern = pattern_of(*map(type, flat))
        if pattern.has_lists or registered.takes_sequences:
            flat = flattened(flat)
            pattern = pattern_of(*map(type, flat))
        if pattern.has_stand_ins and (pattern.has_subclass or self._is_compiler_at_work()):
            if pattern.has_subclass and all(map(is_ordinary, pattern.tensors(flat))):
                return self._with_plain_tensors(func, args, kwargs, hooks, out)
            return self._leave(func, args, kwargs, out, _why_unusual(args, kwargs))
        if scope.counts_layers and func in LAYERS:
            scope.step.usage.layers += 1
        head = scope.heads and func in READERS and scope.heads.head_in(func, args, kwargs)
        for at in pattern.activations:
            if flat[at].numel() >= LEAST_ELEMENTS:
                break
        else:
            if pattern.activations and not head:
                return self._small(func, args, kwargs, out, scope, pattern.tensors(flat))
        if (
            is_transformed()
            or (hooks and checkpoints.are_checkpoints(hooks))
            or backward_pass_id() != self._backward_pass
            # A Function that builds a graph in its forward is about to take a derivative.
            or not (checkpoints.is_outside_functions() or self.is_tracing)
        ):
            return func(*args, **kwargs) if out is None else out
        if scope.may_exclude and (excluded := scope.locate()[1]):
            return self._leave(func, args, kwargs, out, excluded)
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
        if rule is None:
            hardware = scope.tapes.hardware(tensors[0].device) if tensors else PRESETS["cpu"]
            setting = Setting(
                is_any_autocast_on(),
                hooks is not None,
                self.is_tracing,
                hardware.slice_bytes,
                scope.tapes.group_size,
                hardware.launch_seconds > 0,
            )
            rule = self._new_rule(func, args, kwargs, tensors, setting, signature)
        executor = self.executor
        deferrals, released = executor.deferrals, None
        if deferrals.behind and (rule.released or rule.reduced is not None):
            for each in (released := deferrals.released_by(rule, tensors)):
                release(executor, each, rule.reduced or ())
        if head:
            return scope.heads.stand_in(head, scope.step, scope.locate()[0])
        if rule.is_free and (free := self._as_free_value(func, args, kwargs, True)):
            return free[0]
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

    def _as_free_value(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], is_start: bool
    ) -> Any:
        """Runs a call that backward will run again, and gives its result in a tuple. Else None."""
        free, scope = self.free_values, self.scopes[-1]
        if not (is_start or free.may_follow(args)) or func in WRITES or "out" in kwargs:
            return None
        tensors = tensors_in([args, kwargs])
        if (
            torch.compiler.is_compiling()
            or self.is_tracing
            or not (lineage := free.lineage(tensors, is_start))
            or top_saved_tensor_hooks(False)
            or backward_pass_id() != self._backward_pass
            or not checkpoints.is_outside_functions()
            or not (func in RULES or is_torch_operator(func))
            or (scope.heads and func in READERS and scope.heads.head_in(func, args, kwargs))
        ):
            return None
        module, excluded = scope.locate()
        if excluded:
            return None
        call = func, args, kwargs
        return (self.executor.run_free(call, tensors, lineage, scope.step, module),)

    def _with_plain_tensors(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], hooks: Any, out: Any
    ) -> Any:
        """In place of a plain subclass's, or its own code would run in our backward."""
        aliases: Aliases = {}
        args, kwargs = replaced(Tensor, partial(_plain, aliases), ((*args,), kwargs))
        if not aliases:  # they are in a container of another kind
            return self._leave(func, args, kwargs, out, "not covered by the rule")
        self.nodes.next = next_node_number()
        out = self._with_rule(func, args, kwargs, hooks, out)
        return next((x for x, alias in aliases.values() if alias is out), out)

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
        if (
            rule.hazard
            and _is_at_risk(rule, recorded, views)
            and step.meets_hazard(rule, tensors, scope)
        ):
            if rule.careful is None:
                setting = replace(rule.setting, is_careful=True)
                rule.careful = self._new_rule(*call, tensors, setting, None)
            step.hazard_bytes += _held_for_care(rule, rule.careful, tensors)
            if rule.careful.operator is not None:
                executor.cursor.start()
                return self._planned(rule.careful, scope, tensors, call, out)
            if not step.has_budget:  # which could not narrow what PyTorch keeps
                executor.cursor.start()
                return self._leave(*call, out, rule.careful.left_because)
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
        setting: Setting,
        signature: Any,
    ) -> Rule:
        rule = rule_for_call(RULES.get(func, SMOOTH), func, args, kwargs, tensors, setting)
        if rule is None:
            rule, signature = Rule(func, [Operand(0, x) for x in tensors[:1]], setting), None
        rule.may_add_fills = may_add_fills(func, args, kwargs)
        rule.passes_fills = func not in STOPS
        self.scopes[-1].tapes.add_rule(signature, rule)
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

    @never_compiled
    def note_weights(self, tensors: Sequence[Tensor]) -> None:
        with torch_functions_off():
            self.executor.note_weights(tensors)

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
        watched = self.checkpoints.notice(checkpoint, scope)
        result = func(*args, **kwargs)
        if watched is not None:
            watched.see(func, args, kwargs, result)
            self.fills.follow(func, args, kwargs, result, watched.is_active)
        return result

    def _special(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in BACKWARD_CALLS:
            return self._backward(func, args, kwargs)
        if func in WATCHES:
            self.executor.unwatched.watch(args[0])
            return func(*args, **kwargs)
        if func == GRADIENT:
            is_input = self._lossy_read and not isinstance(args[0], nn.Parameter)
            if self._lossy_read and is_input and (taker := _in_forward()) is not None:
                raise self.scopes[-1].refusal(self._lossy_read, taker)
            return func(*args)
        for x in tensors_in(args):
            if is_ordinary(x) and not x.is_inference():
                self.executor.memories.of(x).lend(version_of(x), for_good=func in SHARES_MEMORY)
                self.free_values.lend(x)
        return func(*args, **kwargs)

    def _backward(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.others.add_unseen(args, self.scopes[-1])
        self.executor.close()
        # Found here, because a GPU's backward runs in another thread.
        taker, self._lossy_read = _in_forward(), None
        for scope in self.scopes:  # one around a whole loop must not grow with it
            scope.end_step()
        entries = (entry for scope in self.scopes for entry in scope.entries())

        def report(entry: Entry) -> None:
            if func is torch.autograd.grad and taker is not None:
                raise self.scopes[-1].refusal(entry, taker)
            # It is mere training, unless an input's gradient is read.
            self._lossy_read = self._lossy_read or entry

        outer, thread.runner = thread.runner, None  # the mode is off until this call returns
        try:
            with nullcontext() if taker is None else reads_reported(entries, report):
                return func(*args, **kwargs)
        finally:
            thread.runner = outer
            self.nodes.next, self.nodes.unseen = next_node_number(), set()

    @contextmanager
    def within(self, scope: Any) -> Iterator[None]:
        """For one operator of a graph, whose scope has only a step and a location."""
        try:
            self.scopes.append(scope)
            with self:
                yield
        finally:
            self.scopes.pop()


class _Thread(threading.local):
    runner: Runner | None = None
    is_inferring = False  # a compressed module is running with no backward to come


thread = _Thread()


def _plain(aliases: Aliases, x: Tensor) -> Tensor:
    if type(x) in ORDINARY_TYPES:
        return x
    return aliases.setdefault(id(x), (x, x.as_subclass(Tensor)))[1]


def _in_forward() -> nn.Module | None:
    return next(forward_modules(), None)


def _held_for_care(rule: Rule, careful: Rule, tensors: Sequence[Tensor]) -> int:
    """At most. PyTorch keeps the operands and the result; a clamped input is packed as before."""
    if careful.operator is None:
        # `nbytes` raises on the symbolic sizes of a compiler's trace.
        return sum(x.numel() * x.itemsize for x in (tensors[0], *tensors))
    return 0 if rule.hazard is has_outliers else tensors[0].numel()


def _is_at_risk(rule: Rule, recorded: Recorded, views: Views) -> bool:
    """Outliers do no harm in a value that is derived from a tamer one, as in GELU by hand."""
    if not recorded.is_lossy or rule.hazard is not has_outliers:
        return recorded.is_lossy
    source = views[0][0].source
    return source is None or isinstance(source, Codes)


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
