"""One intercepted operator call, as a rule sees it, and the Function that takes its place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from actnn.codec.autocast import autocast_off
from actnn.codec.layout import bytes_of
from actnn.control.entry import Entry
from actnn.control.probe import Probe
from actnn.control.step import Step
from actnn.control.trials import Trials
from actnn.ops.watcher import Watcher
from actnn.store import compiled
from actnn.store.recipes import Recipes
from actnn.store.saved import Saved, entries_in
from actnn.store.saver import Saver
from actnn.store.values import Sentinels
from actnn.store.weights import is_graph_input
from actnn.torch_internals import (
    base_of,
    has_saved_tensor_hooks,
    is_ordinary,
    never_compiled,
    saved_by,
)

Gradients = Sequence[Tensor | None]
# It must hold no tensor of the forward pass: bind Kept objects to a module-level function.
Backward = Callable[[Tensor, Saved], Gradients]


class Compressed(torch.autograd.Function):
    """Gives an output that PyTorch has computed a backward that reads from the store."""

    makes_activations = True

    @staticmethod
    def forward(ctx: Any, job: tuple[Tensor, Backward, Call], *inputs: Tensor | None) -> Tensor:
        output, ctx.compute, call = job
        ctx.keeps_own_account = True
        ctx.slots, ctx.step = tuple(call.keep.tensors), call.step
        ctx.is_tensor = [x is not None for x in inputs]
        ctx.save_for_backward(*call.keep.tensors.values())
        if output is inputs[0]:
            ctx.mark_dirty(output)
            return output
        return output.detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(ctx.slots, ctx.saved_tensors, strict=True))
        if ctx.step.is_traced:
            tensors[compiled.AFTER] = compiled.sign_of_arrival(grad)
        simple = not torch.is_grad_enabled() and is_ordinary(grad)
        saved = Saved(tensors, ctx.needs_input_grad[1:], simple)
        device = grad.device
        probe = ctx.step.probe(device) if simple else None
        ctx.step.ledger.backward_has_run = True
        with autocast_off(device):
            return None, *(_probed(probe, ctx, grad, saved) if probe else ctx.compute(grad, saved))


def _probed(probe: Probe, node: Any, grad: Tensor, saved: Saved) -> Gradients:
    def backward(
        grad: Tensor, disturbed: Entry | None = None, needs: tuple[bool, ...] | None = None
    ) -> Gradients:
        view = saved.disturbed(disturbed) if disturbed else saved
        if needs is not None:  # the node has no edge for an input that is None
            edges = iter(needs)
            needs = tuple(is_tensor and next(edges) for is_tensor in node.is_tensor)
            view = Saved(view.tensors, needs, view.simple)
        results = node.compute(grad, view)
        return [each for each, is_tensor in zip(results, node.is_tensor, strict=True) if is_tensor]

    probe.watch(node)
    if probe.measures_noise:
        try:
            trials = Trials(probe, node, backward, node.step.room_for_trials())
            found = iter(trials.run(grad, entries_in(saved.tensors)))
            return [next(found) if is_tensor else None for is_tensor in node.is_tensor]
        except torch.OutOfMemoryError:
            probe.is_open = False  # the step itself may still fit
    gradients: Gradients = node.compute(grad, saved)
    return gradients


def is_number(x: object) -> TypeGuard[float]:
    return isinstance(x, (int, float))


@functools.cache
def _named(name: str) -> tuple[str, bool]:
    """An operator's plain name, and whether this spelling works in place."""
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return name.removeprefix("__i").strip("_"), in_place


class Call:
    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        watcher: Watcher,
        step: Step,
        locate: Callable[[], tuple[str, bool]],
    ) -> None:
        self.function, self.args, self.kwargs, self.step = function, args, kwargs, step
        self.name, self.in_place = _named(getattr(function, "__name__", ""))
        self.watcher, self.values, self.recipes = watcher, watcher.values, Recipes(watcher.values)
        self.output: Any = None
        self.native_nodes: list[Node] = []
        self.is_finished = False
        self._locate, self._plain_bytes = locate, 0

    @functools.cached_property
    def keep(self) -> Saver:
        return Saver(self.values, self.step, self._locate()[0], self.name)

    def run(self) -> Any:
        """PyTorch's own call, gradient mode included, so that it picks its usual kernel."""
        if self.output is None:
            self.output = self.function(*self.args, **self.kwargs)
        return self.output

    def run_to_replace(self) -> Any:
        """As `run`, for a rule that will call `finish`, which drops the graph made here."""
        if is_hooked := has_saved_tensor_hooks():  # they would offload what is about to be dropped
            with saved_tensors_hooks(Tensor.detach, Tensor.detach):
                self.run()
        self.native_nodes = self.watcher.new_nodes([self.run()])
        saved = [x for node in self.native_nodes for x in saved_by(node)]
        self._plain_bytes += sum(map(self.watcher.plain_bytes, saved))
        if not is_hooked:
            self.keep.plain_storages = {x.untyped_storage() for x in saved if is_ordinary(x)}
        return self.output

    @staticmethod
    def may_overwrite(x: Tensor) -> bool:
        """False where PyTorch may refuse an in-place operator, so that it is left to say so."""
        return base_of(x).grad_fn is not None and not is_graph_input(x)

    def may_be_lossy(self, x: Tensor) -> bool:
        """For an elementwise operator, where one extreme value must not spoil its neighbours."""
        if self.keep.reason_to_keep_exact(x):
            return False
        is_statistic = x.dim() > 1 and x.shape[-1] == 1
        is_doubtful = is_statistic or self.values.sentinels(x) != Sentinels.NO
        return not is_doubtful or self.recipes.is_stored(x)

    def release(self, x: Tensor) -> None:
        """For an operator whose backward does not divide by `x`."""
        for deferred in self.values.deferred_behind(x) if self.values.deferred else ():
            self.keep.release(deferred)

    def run_in_place(self, x: Tensor, plain_keeps_it: bool = True) -> Tensor:
        """Runs an in-place operator on `x` without a graph, for a rule that will call `finish`."""
        with torch.no_grad():
            self.run()
        if plain_keeps_it:
            self.plain_keeps(bytes_of(x))
        return x

    def plain_keeps(self, x: Tensor | int) -> None:
        """What PyTorch would have kept, for a rule that does not run its operator."""
        self._plain_bytes += self.watcher.plain_bytes(x) if isinstance(x, Tensor) else x

    def finish(self, output: Tensor, backward: Backward, *inputs: Tensor | None) -> Tensor:
        """Ties `output` to `inputs`. For an in-place operator it is the first of them."""
        rows = self.keep.rows or [self.keep.row(output, "nothing", 0)]
        rows[0].bytes_before += self._plain_bytes
        self.native_nodes, self.output, self.is_finished = [], None, True
        result: Tensor = Compressed.apply((output, backward, self), *inputs)
        return result
