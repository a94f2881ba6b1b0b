"""An open scope: one forward pass of a compressed model, or one `with` block of a Compressor."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from actnn._torch.autograd import backward_pass_id, next_node_number
from actnn._torch.checkpoints import must_stand_down
from actnn._torch.compiler import Backend
from actnn._torch.dispatch import ORDINARY_TYPES, without_mode
from actnn.capture import caches
from actnn.capture.traces import NOT_YET_BUILT, BlockTracer, Trace
from actnn.eager.keeper import Keeper
from actnn.eager.mode import REPLACEMENTS, BetweenBlocks, EagerMode
from actnn.eager.recompute import checkpointed
from actnn.graph import Graph
from actnn.plan.hardware import Hardware, hardware_for
from actnn.runtime.blocks import input_bytes, run_graph
from actnn.runtime.rounds import Round, untraced_strategies
from actnn.runtime.step import Step
from actnn.runtime.tensors import tensors_in
from actnn.runtime.usage import Row

if TYPE_CHECKING:
    from actnn.compressor import Compressor

_TENSORS_OF_A_WHOLE_USE = 3  # the logits, a result like them, and a gradient


class _Thread(threading.local):
    scope: Scope | None = None


thread = _Thread()


class Block:
    """What a compressor knows of one block of its model."""

    def __init__(
        self, name: str, module: nn.Module, excluded: frozenset[str], failures: Any
    ) -> None:
        self.name, self.excluded, self.tracer = name, excluded, BlockTracer(failures)
        self.layer_number = caches.layer_number(module)


def _is_frozen(module: nn.Module) -> bool:
    """DataParallel's replicas have no parameters, but train all the same."""
    flags = [x.requires_grad for x in module.parameters()]
    return bool(flags) and not any(flags)


class Scope:
    """Owns the step and the modes. Without gradients it serves only to keep logits lazy.

    Args:
        compressor: whose scope it is.
        opener: the module that is called, or the compressor itself.
    """

    def __init__(self, compressor: Compressor, opener: object) -> None:
        self.compressor, self._opener, self.has_gradients = (
            compressor,
            opener,
            torch.is_grad_enabled(),
        )
        self.settings, heads = compressor._options.settings, compressor._heads
        self.mode = EagerMode(self._get_keeper, self._defer_head if heads else None)
        self.round: Round | None = None
        self.location: tuple[str, str] | None = None  # where no module is running to tell it
        self._is_in_model = self.is_in_block = False

    @cached_property
    def step(self) -> Step:
        return self.compressor._new_step(id(self._opener))

    @cached_property
    def keeper(self) -> Keeper:
        return Keeper(self.step, lambda: self.location or self.compressor._locate())

    def _get_keeper(self) -> Keeper | None:
        if not self.has_gradients:
            return None
        if (
            self._opener is self.compressor
            and self.step.usage.backward_has_run
            and backward_pass_id() == -1
        ):
            self.step.close(has_failed=False)  # a `with` block around a whole loop
            del self.step
            vars(self).pop("keeper", None)
        return self.keeper

    def awaits_pass(self) -> bool:
        """Whether a module that is called now begins a forward pass, as in a `with` block."""
        return not (self._is_in_model or backward_pass_id() != -1 or must_stand_down())

    @contextmanager
    def forward_pass(self, module: nn.Module, args: Any, kwargs: Any) -> Iterator[list[Any]]:
        """Run an outermost call of the model. The caller adds the outputs to the yielded list."""
        outputs, keeper = list[Any](), self._get_keeper() if torch.is_grad_enabled() else None
        self._is_in_model = True
        try:
            with ExitStack() as stack:
                if keeper:
                    current = self.round = self.step.round = self.compressor._budget.round_for(
                        module, args, kwargs, self.step.expects_trials
                    )
                    stack.enter_context(current.forward_pass(tensors_in([args, kwargs]), outputs))
                yield outputs
                self._settle(outputs)
        except torch.OutOfMemoryError:
            self.compressor._budget.note_failure()
            raise
        finally:
            self._is_in_model = False

    def _settle(self, outputs: list[Any]) -> None:
        self.mode.flush()
        if self.has_gradients:
            self.keeper.catch_up(x.grad_fn for x in tensors_in(outputs))
            self.keeper.settle()

    @contextmanager
    def opened(self) -> Iterator[list[Any]]:
        """Yield a list, to which the caller adds the outputs if it has any."""
        outer, keeper, has_failed = thread.scope, self._get_keeper(), True
        try:
            with without_mode(EagerMode), self.mode:
                thread.scope = self
                yield (outputs := list[Any]())
                self._settle(outputs)
            has_failed = False
        finally:
            thread.scope = outer
            if keeper:
                self.step.close(has_failed)
            vars(self).clear()  # the mode refers to it, and it must not keep the step alive

    # ---- Blocks

    def run_block(
        self, block: Block, module: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        """Return `forward(module, *args, **kwargs)`, from the block's graph if it has one."""
        with without_mode(BetweenBlocks):
            tensors = tensors_in([args, kwargs])
            self._get_keeper()
            self.mode.flush()
            self.keeper.catch_up([x.grad_fn for x in tensors])
            self.keeper.settle()
            self.step.usage.blocks += 1
            if not any(x.requires_grad for x in tensors) and _is_frozen(module):
                return forward(module, *args, **kwargs)
            has_cache = any(map(caches.is_cache, (*args, *kwargs.values())))
            call = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
            trace = self._trace_for(block, call, tensors, has_cache)
            if isinstance(trace, Trace):
                return trace.run(
                    call, partial(self.run_graph, trace.graph, block.name, block.excluded)
                )
        self.step.usage.untraced[block.name] = trace
        can_recompute = not (has_cache or block.excluded or trace is NOT_YET_BUILT)
        return self._run_untraced(block, module, forward, args, kwargs, can_recompute)

    def _trace_for(
        self, block: Block, call: dict[str, Any], tensors: list[Tensor], has_cache: bool
    ) -> Trace | str:
        if self.settings.project is not None:
            return "project needs the eager path"
        if not ORDINARY_TYPES.issuperset(map(type, tensors)):
            return "it is given a tensor subclass"
        if has_cache:
            narrow = partial(caches.narrowed, number=block.layer_number)
            narrowed = call | {"args": tuple(map(narrow, call["args"]))}
            narrowed["kwargs"] = {key: narrow(x) for key, x in call["kwargs"].items()}
            if isinstance(trace := block.tracer.trace_for(narrowed, "one layer of a cache"), Trace):
                call.update(narrowed)
                return trace
        trace = block.tracer.trace_for(call, "a cache" * has_cache)
        if REPLACEMENTS and isinstance(trace, Trace):
            names = {getattr(x, "__name__", "") for x in REPLACEMENTS}
            return (
                "it calls an operator with a registered rule"
                if names & trace.graph.labels
                else trace
            )
        return trace

    def run_graph(
        self,
        graph: Graph,
        name: str,
        excluded: frozenset[str],
        inputs: Sequence[Any],
        backend: Backend | None = None,
    ) -> Any:
        self.compressor._budget.has_compiled_blocks |= backend is not None
        outputs = run_graph(self.step, graph, name, excluded, inputs, backend)
        self.keeper.unseen = next_node_number()
        return outputs

    def _run_untraced(
        self,
        block: Block,
        module: nn.Module,
        forward: Any,
        args: Any,
        kwargs: Any,
        can_recompute: bool,
    ) -> Any:
        current, step, is_checkpointed = self.round, self.step, False
        nbytes = input_bytes(tensors_in(args)[:1] or tensors_in([kwargs])[:1])
        if is_planned := current is not None and (
            self.settings.peak_budget is not None or current.watcher is not None
        ):
            strategies = partial(
                untraced_strategies, nbytes, can_recompute and self.settings.peak_budget is not None
            )
            is_checkpointed = bool(current.choose(block.name, 1, nbytes, strategies, False).choice)
        step.usage.strategies[block.name] = "checkpointed" if is_checkpointed else "eager"
        self.is_in_block = True
        try:
            if is_checkpointed:
                step.sender.close()  # its plan has no room for what earlier blocks still send
                with without_mode(EagerMode):
                    output = checkpointed(step, block.name, module, forward, args, kwargs)
                self.keeper.unseen = next_node_number()
                row = Row(
                    block.name,
                    type(module).__name__,
                    (),
                    "recomputed",
                    0,
                    nbytes,
                    nbytes,
                    step.usage.untraced[block.name],
                )
                step.usage.add(step.holder, nbytes, [row].__iter__)
            else:
                output = forward(module, *args, **kwargs)
        finally:
            self.is_in_block = False
        if is_planned and current is not None:
            current.after_block(tensors_in([output]))
        return output

    # ---- Lazy logits

    def _defer_head(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        heads, (module, excluded) = (
            self.compressor._heads,
            self.location or self.compressor._locate(),
        )
        if heads is None or excluded or self.is_in_block:
            return None
        step = self.step if self.has_gradients else None
        return heads.defer(func, args, kwargs, HeadHost(self.compressor, step, self.round, module))


class HeadHost:
    """Tells lazy logits how much memory they may take, and notes what they do."""

    def __init__(
        self, compressor: Compressor, step: Step | None, current: Round | None, module: str
    ) -> None:
        self._budget, self._settings = compressor._budget, compressor._options.settings
        self._step, self._round, self._module = step, current, module

    def hardware(self, device: torch.device) -> Hardware:
        return hardware_for(device, self._settings.plan_for)

    def slice_bytes(self) -> int | None:
        if not self._budget.is_on or self._budget.limit == torch.inf:
            return None
        return self._round.head_room if self._round else round(self._budget.limit / 2)

    def note_head(
        self, shape: Sequence[int], held: int, least_working: int, usual_working: int
    ) -> None:
        if self._round is not None and self._budget.is_on:
            self._round.note_head(least_working, usual_working)
        if self._step is not None:
            before = 4 * torch.Size(shape).numel()
            row = Row(self._module, "linear", tuple(shape), "sliced", 0, before, held)
            self._step.usage.add(self._step.holder, held, [row].__iter__)
            self._step.usage.heads.append(self._module)

    def note_whole(self, operator: str, nbytes: int) -> None:
        if self._step is not None:
            self._step.usage.whole_logits.append(operator)
        tensors = _TENSORS_OF_A_WHOLE_USE if self._step and torch.is_grad_enabled() else 1
        self._budget.warn_of_whole_logits(
            operator, tensors * nbytes, self._round.held if self._round else 0
        )
