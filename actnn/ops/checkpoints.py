"""`torch.utils.checkpoint`. Its inside is left to PyTorch; its inputs are counted, or packed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError, checkpoint

from actnn import torch_internals as internals
from actnn.codec.layout import is_dense
from actnn.control.entry import Kind
from actnn.control.step import Step
from actnn.ops.call import Call
from actnn.ops.registry import traced_call
from actnn.ops.witness import Witness
from actnn.store.saved import Held, Kept, entries_in

NewCall = Callable[[Any, Sequence[Any], dict[str, Any]], tuple[Call, bool]]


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

    def __init__(self) -> None:
        self._waiting: list[tuple[Any, dict[int, Held]]] = []

    def notice(self, holder: Any, new_call: NewCall) -> Witness | None:
        """Before each operator of a running checkpoint. Packed inputs call for a witness."""
        if not hasattr(holder, "actnn_witness"):
            self.settle()
            with internals.unobserved() as stack, torch.enable_grad():
                # An inner checkpoint keeps nothing, since the outer one takes what it saves.
                outermost = next(filter(None, reversed(stack)), holder)
                if not hasattr(outermost, "actnn_witness"):
                    is_hooked = bool(stack) and stack[-1] is None
                    outermost.keeps_own_account, outermost.actnn_witness = True, None
                    if not is_hooked and (found := internals.checkpointed_call(outermost)):
                        self._keep_inputs(outermost, found, *new_call(checkpoint, (), {}))
                holder.actnn_witness = outermost.actnn_witness
            self.settle()
        witness: Witness | None = holder.actnn_witness
        return witness

    def settle(self) -> None:
        """A reentrant checkpoint saves its inputs only as it returns."""
        while self._waiting and (saved := internals.saved_inputs(self._waiting[-1][0])):
            for position, held in self._waiting.pop()[1].items():
                internals.replace_saved(saved[position], held, Held.load)

    def _keep_inputs(
        self, holder: Any, found: internals.Checkpointed, call: Call, is_excluded: bool
    ) -> None:
        function, tensors, keywords = found
        bound = function.keywords if type(function) is partial else {}
        named = {key: x for key, x in (bound | keywords).items() if isinstance(x, Tensor)}
        packs = call.step.form.pack_checkpoints and not is_excluded
        inputs = {id(x): x for x in (*tensors.values(), *named.values())}
        kept = {key: each for key, x in inputs.items() if (each := _keep(call, x, packs))}
        if not kept:
            return
        held = {key: Held.of(each, call.keep.tensors) for key, each in kept.items()}
        # Attention asks whether its queries are its keys, so what was one object must be one again.
        first = {id(x): at for at, x in reversed(tensors.items())}
        places = {
            at: first.get(id(x), held[id(x)])
            for at, x in (tensors | named).items()
            if id(x) in kept
        }
        if bound.keys() & places.keys():
            assert isinstance(function, partial)
            others = {name: value for name, value in bound.items() if name not in places}
            function = partial(function.func, *function.args, **others)
        for name in [name for name in keywords if name in places]:
            del keywords[name]
        packed, entries = (inputs[key] for key in kept), entries_in(call.keep.tensors)
        holder.actnn_witness = Witness(packed, call.step.expects_trials, entries)
        call.step.has_opaque_readers = True
        rerun = _Rerun(function, places, holder.actnn_witness, call.step)
        internals.replace_checkpointed(holder, rerun, _rerouted)
        if positional := {
            at: held[id(x)].without_history() for at, x in tensors.items() if id(x) in kept
        }:
            self._waiting.append((holder, positional))


def _keep(call: Call, x: Tensor, packs: bool) -> Kept | None:
    """None if `x` stays as it is. One that needs no gradient may be a mask or a table."""
    first_row, kept = len(call.keep.rows), None
    is_activation = x.requires_grad and internals.is_ordinary(x) and is_dense(x)
    if packs and is_activation and call.may_be_lossy(x):
        call.keep.kind = Kind.EXPONENTIAL
        kept = call.keep.lossy(x)
    elif internals.is_ordinary(x) and not x.is_inference():
        call.keep.note_exact(x, "a checkpoint's input")
    for row in call.keep.rows[first_row:]:
        row.bytes_before = call.watcher.plain_bytes(x)
    return kept


@dataclass(frozen=True)
class _Rerun:
    """Takes the place of the checkpointed function in backward."""

    function: Callable[..., Any]
    places: dict[int | str, int | Held]  # each packed input, or the position where it came first
    first_run: Witness
    step: Step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with internals.unobserved():
            held = {id(each): each for each in self.places.values() if isinstance(each, Held)}
            loaded = {key: each.load() for key, each in held.items()}
        inputs = {
            at: args[each] if isinstance(each, int) else loaded[id(each)]
            for at, each in self.places.items()
        }
        args = tuple(inputs.get(at, x) for at, x in enumerate(args))
        kwargs |= {name: x for name, x in inputs.items() if isinstance(name, str)}
        self.step.ledger.backward_has_run = True
        probe = self.step.probe(next(iter(inputs.values())).device)
        if probe is not None:
            probe.watch(internals.running_node())
        compares = bool(probe and probe.measures_noise and self.first_run.samples)
        second_run, outer = Witness(inputs.values(), compares), watcher_of_graphs()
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
    def __init__(self, witness: Witness, expected: list[object]) -> None:
        super().__init__()
        self._witness, self._expected = witness, expected

    @internals.never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return traced_call(func, args, kwargs)
        decisions = self._witness.decisions
        result, count = func(*args, **kwargs), len(decisions)
        self._witness.see(func, args, kwargs, result)
        if count < len(decisions) and self._expected[count : count + 1] != decisions[count:]:
            raise _rerouted(f"a tensor's {func.__name__} gave another result")
        return result
