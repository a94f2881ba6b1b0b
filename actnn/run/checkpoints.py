"""`torch.utils.checkpoint`. Its inside is left to PyTorch; its inputs are counted, or packed."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError

from actnn._torch import checkpoints as internals
from actnn._torch import features
from actnn._torch.autograd import next_node_number, replace_saved, running_node
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_ordinary
from actnn.rules.rule import Operand, Rule
from actnn.run.checkpoint_runs import CheckpointRun
from actnn.run.executor import Executor
from actnn.run.readers import keep_for_others
from actnn.run.step import Scope, Step
from actnn.run.tracing import traced_call
from actnn.saved.reading import Kept
from actnn.tape import Kind

_INPUT = "a checkpoint's input"
_thread = threading.local()


def watcher_of_graphs() -> TorchFunctionMode | None:
    """While a checkpoint is recomputed whose compiled code first ran without its back end."""
    return getattr(_thread, "watcher", None)


def _rerouted(detail: object) -> CheckpointError:
    return CheckpointError(
        "actnn's pack_checkpoints=True has recomputed a checkpoint from lossy inputs, and "
        "data-dependent routing, such as a choice of experts, went another way than in the forward "
        f"pass. Turn pack_checkpoints off, or exclude the checkpointed module. ({detail})"
    )


class Checkpoints:
    """Those that start while a mode is on."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._waiting: list[tuple[Any, dict[int, Kept]]] = []

    def notice(self, holder: Any, scope: Scope) -> CheckpointRun | None:
        """Before each operator of a running checkpoint. With packed inputs, its run is noted."""
        if not features.is_on(features.CHECKPOINTS):
            return None
        if not hasattr(holder, "actnn_first_run"):
            self.settle()
            with internals.unobserved() as stack, torch.enable_grad():
                # An inner checkpoint keeps nothing, since the outer one takes what it saves.
                outermost = next(filter(None, reversed(stack)), holder)
                if not hasattr(outermost, "actnn_first_run"):
                    is_hooked = bool(stack) and stack[-1] is None
                    outermost.keeps_own_account, outermost.actnn_first_run = True, None
                    if not is_hooked and (found := internals.checkpointed_call(outermost)):
                        self._keep_inputs(outermost, found, scope)
                holder.actnn_first_run = outermost.actnn_first_run
            self.settle()
        watched: CheckpointRun | None = holder.actnn_first_run
        return watched

    def settle(self) -> None:
        """A reentrant checkpoint saves its inputs only as it returns."""
        while self._waiting and (saved := internals.saved_inputs(self._waiting[-1][0])):
            for position, held in self._waiting.pop()[1].items():
                replace_saved(saved[position], held, Kept.load)

    def _keep_inputs(self, holder: Any, found: internals.Checkpointed, scope: Scope) -> None:
        function, tensors, keywords = found
        bound = function.keywords if type(function) is partial else {}
        named = {key: x for key, x in (bound | keywords).items() if isinstance(x, Tensor)}
        inputs = {id(x): x for x in (*tensors.values(), *named.values())}
        nodes, step = self._executor.nodes, scope.step
        nodes.catch_up()
        kept = {key: each for key, x in inputs.items() if (each := self._keep(scope, x))}
        nodes.next = next_node_number()
        if not kept:
            return
        # Attention asks whether its queries are its keys, so what was one object must be one again.
        first = {id(x): at for at, x in reversed(tensors.items())}
        places = {
            at: first.get(id(x), kept[id(x)])
            for at, x in (tensors | named).items()
            if id(x) in kept
        }
        if bound.keys() & places.keys():
            assert isinstance(function, partial)
            others = {name: value for name, value in bound.items() if name not in places}
            function = partial(function.func, *function.args, **others)
        for name in [name for name in keywords if name in places]:
            del keywords[name]
        packed = (inputs[key] for key in kept)
        entries = list(dict.fromkeys(entry for each in kept.values() for entry in each.entries))
        holder.actnn_first_run = CheckpointRun(packed, step.expects_trials, entries)
        step.note_opaque_readers()
        rerun = _Rerun(function, places, holder.actnn_first_run, step)
        internals.replace_checkpointed(holder, rerun, _rerouted)
        if positional := {
            at: kept[id(x)].without_history() for at, x in tensors.items() if id(x) in kept
        }:
            self._waiting.append((holder, positional))

    def _keep(self, scope: Scope, x: Tensor) -> Kept | None:
        """None if `x` stays as it is. One that needs no gradient may be a mask or a table."""
        if not is_ordinary(x) or x.is_inference():
            return None
        step, (module, is_excluded), kept = scope.step, scope.locate(), None
        if step.form.pack_checkpoints and x.requires_grad and not is_excluded:
            kept, _ = keep_for_others(
                self._executor, step, module, "checkpoint", x, read_for_recomputing
            )
        if kept is None:
            self._executor.exact.add(step, module, "checkpoint", x, _INPUT)
        step.keep_within_budget()
        return kept


def read_for_recomputing(rule: Rule, x: Operand) -> None:
    rule.kind = Kind.EXPONENTIAL
    rule.plain_keeps(x)
    if x.geometry.is_dense:
        rule.lossy(x, is_elementwise=True)
    else:
        rule.exact(x, _INPUT)


@dataclass(frozen=True)
class _Rerun:
    """Takes the place of the checkpointed function in backward."""

    function: Callable[..., Any]
    places: dict[int | str, int | Kept]  # each packed input, or the position where it came first
    first_run: CheckpointRun
    step: Step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with internals.unobserved():
            held = {id(each): each for each in self.places.values() if isinstance(each, Kept)}
            loaded = {key: each.load() for key, each in held.items()}
        inputs = {
            at: args[each] if isinstance(each, int) else loaded[id(each)]
            for at, each in self.places.items()
        }
        args = tuple(inputs.get(at, x) for at, x in enumerate(args))
        kwargs |= {name: x for name, x in inputs.items() if isinstance(name, str)}
        self.step.usage.backward_has_run = True
        probe = self.step.probe(next(iter(inputs.values())), None)
        if probe is not None:
            probe.watch(running_node())
        compares = bool(probe and probe.measures_noise and self.first_run.samples)
        second_run, outer = CheckpointRun(inputs.values(), compares), watcher_of_graphs()
        is_watched = compares or self.first_run.decisions or self.first_run.has_seen_graphs
        watcher = _Watching(second_run, self.first_run.decisions)
        try:
            _thread.watcher = watcher if self.first_run.has_seen_graphs else None
            with watcher if is_watched else nullcontext():
                return self.function(*args, **kwargs)
        finally:  # a recomputation stops early by an exception
            _thread.watcher = outer
            if probe is not None and compares:
                with internals.unobserved():
                    probe.drifts.append(self.first_run.drift_in(second_run, probe.note))


class _Watching(TorchFunctionMode):
    def __init__(self, watched: CheckpointRun, expected: list[object]) -> None:
        super().__init__()
        self._own_run, self._expected = watched, expected

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return traced_call(func, args, kwargs)
        decisions = self._own_run.decisions
        result, count = func(*args, **kwargs), len(decisions)
        self._own_run.see(func, args, kwargs, result)
        if count < len(decisions) and self._expected[count : count + 1] != decisions[count:]:
            raise _rerouted(f"a tensor's {func.__name__} gave another result")
        return result
