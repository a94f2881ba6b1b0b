"""`Pass`: one call of a model under a peak budget. It runs each stretch in its way."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from actnn._torch.autograd import next_node_number, version_of
from actnn._torch.checkpoints import must_stand_down
from actnn._torch.dispatch import torch_functions_off
from actnn.plan.footprints import completed, refined
from actnn.plan.liveness import Liveness
from actnn.plan.peak import Option, Thrift, Way, nearest
from actnn.plan.trace import Stretch
from actnn.run import scopes
from actnn.run.controller import Controller
from actnn.run.nodes import tensors_in
from actnn.run.peak.arguments import inputs_in, largest_bytes, signature_of, tensors_of
from actnn.run.peak.blocks import described
from actnn.run.peak.budget import PeakBudget, Plan, Waiting, free_bytes
from actnn.run.peak.first_pass import FirstPassChooser
from actnn.run.peak.forecasts import Profile
from actnn.run.peak.inputs import PackedInputs
from actnn.run.peak.tracer import Tracer
from actnn.run.replay.recording import Recording
from actnn.run.replay.slicing import Slicer
from actnn.run.replay.values import Replay
from actnn.run.runner import Runner
from actnn.run.step import Step
from actnn.run.weights import initialized
from actnn.saved.entry import Entry, sizes_of

_RECOMPUTED = Way.RECOMPUTE, Way.RECOMPUTE_PACKED
START = "the start"


class Place(Protocol):
    """Of a block in its model."""

    @property
    def name(self) -> str: ...

    @property
    def excluded(self) -> str:
        """Why, if it is."""

    @property
    def pattern(self) -> str:
        """Empty unless some of it is excluded."""


class _Thread(threading.local):
    current: Pass | None = None


thread = _Thread()


def _next_key(calls: Counter[str], block: str) -> str:
    calls[block] += 1
    return block if calls[block] == 1 else f"{block}#{calls[block]}"


class Pass:
    def __init__(self, budget: PeakBudget, controller: Controller, runner: Runner) -> None:
        self.budget, self._controller, self._runner = budget, controller, runner
        self._step: Step = runner.scopes[-1].step
        self._ways: dict[str, Option] = {}  # as they have run, with no figures
        self._first_nodes: dict[str, int] = {}
        self._slicer: Slicer | None = None
        self._calls: Counter[str] = Counter()
        self._compiled: set[str] = set()  # stretches whose bytes a graph counts itself
        self._firsts: list[tuple[Stretch, int, int]] = []  # with its first entry and its first row
        self._tracer: Tracer | None = None
        self._chooser: FirstPassChooser | None = None
        self._is_in_block = self._has_strayed = False
        self.is_plain = False  # the rules are off, so a module inside needs no scope

    def run(self, name: str, model: nn.Module, forward: Callable[[], Any], *call: Any) -> Any:
        """`call` is the arguments of `forward`, positional and named."""
        with torch_functions_off():
            self._prepare(name, model, *call)
            inputs = inputs_in(*call)
            self._begin_gap(START, inputs)
        runner, outer = self._runner, thread.current
        with ExitStack() as stack:
            stack.callback(setattr, thread, "current", outer)
            stack.callback(setattr, runner, "is_idle", False)
            thread.current = self
            if self._tracer:
                stack.enter_context(self._tracer.running())
            elif self._plan and all(x.way is Way.KEEP for x in self._plan.options.values()):
                stack.enter_context(scopes.suspended(is_inferring=True))
                stack.callback(self._skip_nodes)
                self.is_plain = True
            return forward()

    def _prepare(self, name: str, model: nn.Module, args: Any, kwargs: Any) -> None:
        budget, self._model = self.budget, model
        first = next(model.parameters(), None)
        self._device = torch.device("cpu") if first is None else first.device
        self._hardware = self._step.tapes.hardware(self._device)
        budget.settle_limit(model, self._device)
        self._signature = signature_of(name, model, args, kwargs)
        self._profile = profile = budget.forecasts.covering(self._signature, budget.is_compiled)
        self._plan: Plan | None = budget.plan_for(profile, self._controller) if profile else None
        self._room = budget.room()
        self._blocks = budget.blocks_of(model)
        is_known = bool(
            profile and (budget.is_compiled or profile.signature.is_near(self._signature))
        )
        if profile and profile.signature == self._signature:
            is_known = profile.is_final
        if not (self._plan and is_known):
            self._tracer = Tracer(self._hardware, self._device)
            self._tracer.note_batch(inputs_in(args, kwargs))
        self._was_planned = self._plan is not None
        if self._plan is None:
            self._go_on_unplanned()
        self._step.spare_bytes = []  # until the pass is over

    def _go_on_unplanned(self) -> None:
        weights = initialized(self._model.parameters())
        classes = max((len(x) for x in weights if x.dim() == 2), default=0)
        self._plan = None
        self._chooser = FirstPassChooser(
            len(self._blocks) or len(weights), classes, self._controller.is_exact
        )

    def _free(self) -> float:
        """Untraced, what is held is not known, so nothing counts as free."""
        tracer = self._tracer
        return self._room - tracer.trace.batch_bytes - tracer.live if tracer else 0.0

    # ---- Stretches

    def _allow_for_hazards(self) -> None:
        """Extreme values come at any step, and the rules then hold more than was planned."""
        nbytes, self._step.hazard_bytes = self._step.hazard_bytes, 0
        if not nbytes:
            return
        if self._tracer:
            self._tracer.trace.stretches[-1].hazard_bytes = nbytes
        known = self._profile and self._profile.by_name.get(self._stretch)
        if self._profile and known and nbytes > known.hazard_bytes:
            self._profile = self.budget.forecasts.allow_for(self._profile, self._stretch, nbytes)
            if self._plan:
                self._plan = self.budget.plan_for(self._profile, self._controller, self._ways)

    def _begin(self, stretch: Stretch) -> None:
        stretch.may_offload = self._step.form.offload and self._device.type != "cpu"
        thriftiest = Option(stretch.way, 0, 0, 0, 0, Thrift.SLICED, stretch.may_offload)
        option = self._plan.options.get(stretch.name, thriftiest) if self._plan else thriftiest
        self._ways[stretch.name], self._stretch = option._replace(way=stretch.way), stretch.name
        self._step.offloads = option.offloads
        self._first_nodes[stretch.name] = next_node_number()
        if self._tracer:
            self._tracer.begin(stretch)
            self._firsts.append((stretch, len(self._step.entries), len(self._step.usage.rows)))

    def _begin_gap(self, name: str, inputs: Sequence[Tensor]) -> None:
        if self._plan is not None:
            way = option.way if (option := self._plan.options.get(name)) else Way.PACK
        else:
            assert self._chooser is not None
            # Tokens come as numbers or as vectors.
            sizes = (
                x.numel() // (x.shape[-1] if x.is_floating_point() else 1)
                for x in inputs
                if x.numel() > 1
            )
            way = self._chooser.between_blocks(
                self._free(), largest_bytes(inputs), max(sizes, default=0)
            )
            way = way if self.budget.may_keep_logits else Way.PACK
        way = self.budget.only_traces or way
        self._runner.is_idle = way is Way.KEEP
        self._begin(Stretch(name, 0, way, input_bytes=largest_bytes(inputs)))

    def is_block(self, module: nn.Module) -> bool:
        return module in self._blocks and not self._is_in_block

    def _way_of(self, name: str, module: nn.Module, input_bytes: int) -> Way:
        if self.budget.only_traces:
            return self.budget.only_traces
        if self._plan is not None and self._profile is not None:
            known = self._profile.by_name.get(name)
            if known is not None and input_bytes <= known.input_bytes:
                return self._plan.options[name].way
            self._has_strayed = True
            self._go_on_unplanned()
        assert self._chooser is not None
        return self._chooser.of_block(described(module), self._free(), input_bytes)

    def run_block(
        self, place: Place, module: nn.Module, forward: Callable[[], Any], *call: Any
    ) -> Any:
        name, is_exact = place.name, bool(place.pattern)
        key = _next_key(self._calls, name)
        self._allow_for_hazards()
        with torch_functions_off():
            inputs = inputs_in(*call)
            stretch = Stretch(key, 0, self._way_of(key, module, largest_bytes(inputs)))
            stretch.input_bytes = largest_bytes(inputs)
        if must_stand_down() or not torch.is_grad_enabled():
            stretch.way = Way.PACK  # it is inside a checkpoint, or has no backward
        elif self.is_plain and stretch.way is not Way.KEEP:
            stretch.way = Way.RECOMPUTE if described(module).may_recompute else Way.KEEP
        elif place.excluded and stretch.way in _RECOMPUTED:
            stretch.way = Way.KEEP
        elif is_exact and stretch.way is Way.RECOMPUTE_PACKED:
            stretch.way = Way.RECOMPUTE
        if tracer := self._tracer:
            block, allocated = described(module), tracer.allocated
            stretch.kind = f"{block.kind} {stretch.input_bytes}"
            stretch.may_recompute = block.may_recompute and not place.excluded
            stretch.may_pack_inputs = not is_exact
        self._begin(stretch)
        try:
            self._is_in_block, self._runner.is_idle = True, False
            is_direct = stretch.way is Way.PACK or (self.is_plain and stretch.way is Way.KEEP)
            output = (
                forward()
                if is_direct
                else self._without_rules(stretch.way, key, name, forward, inputs)
            )
        finally:
            self._is_in_block = False
        with torch_functions_off():
            if tracer and self._chooser:
                self._chooser.note_block(stretch, tracer.allocated - allocated)
                self._check_memory(tracer.allocated - allocated)
            self._allow_for_hazards()
            self._begin_gap(f"after {key}", inputs_in([output], {}))
        return output

    def _without_rules(
        self, way: Way, key: str, name: str, forward: Callable[[], Any], inputs: Sequence[Tensor]
    ) -> Any:
        executor, was_plain = self._runner.executor, self.is_plain
        thrift = self._ways[key].thrift
        self._runner.account_outside(inputs)
        with scopes.suspended(is_inferring=True):
            with torch_functions_off():
                replay = Replay(
                    name, inputs[0].device if inputs else self._device, thrift >= Thrift.LEAN
                )
                recording = Recording(replay, inputs) if way in _RECOMPUTED else None
                for x in inputs:  # hooks and writes in there would not be seen
                    executor.unwatched.watch(x)
            is_lossy = recording and way is Way.RECOMPUTE_PACKED
            packer = PackedInputs(recording, self._step) if recording and is_lossy else None
            with ExitStack() as stack:
                stack.callback(setattr, self, "is_plain", was_plain)
                self.is_plain = True
                if recording:
                    recording.on_save = self._tracer.note_saved if self._tracer else None
                    stack.enter_context(recording.running())
                    if thrift is Thrift.SLICED or self._tracer:
                        stack.callback(setattr, self, "_slicer", None)
                        self._slicer = Slicer(recording, is_on=thrift is Thrift.SLICED)
                output = forward()
            with torch_functions_off():
                if packer and recording:
                    packer.pack(recording, executor, name, inputs)
                for x in inputs:
                    if not x.is_inference() and executor.memories.is_known(x):
                        executor.memories.of(x).lend(version_of(x), for_good=False)
        self._skip_nodes()
        return output

    def run_inside(self, forward: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """For a module that is no block."""
        slicer, tracer = self._slicer, self._tracer
        if slicer is None or len(tensors := tensors_in([args, kwargs])) != 1:
            return forward()
        found, first = slicer.found, len(tracer.trace.kernels) if tracer else 0
        output = slicer.run(forward, tensors[0])
        if tracer and slicer.found > found:
            tracer.note_row_wise(first)
        return output

    def _skip_nodes(self) -> None:
        """The plan accounts for what they keep."""
        self._runner.nodes.next = next_node_number()

    def _check_memory(self, made: int) -> None:
        """A pass that is over its budget goes on while it can, to learn the least."""
        if self._free() < 0 and self._device.type == "cuda" and free_bytes(self._device) < made:
            raise RuntimeError(
                f"peak_budget={self.budget.limit} bytes cannot be met: {len(self._calls)} of "
                f"{len(self._blocks)} blocks hold {round(self._room - self._free())} bytes, and "
                "the device has no room for the next. Use a smaller batch"
            )

    # ---- For compiled code, which runs several stretches at once

    def stretches_through(self, blocks: Sequence[str]) -> tuple[str, ...]:
        """The running one, then each of these blocks and what follows it."""
        calls = self._calls.copy()
        keys = [] if self._is_in_block else [_next_key(calls, each) for each in blocks]
        return self._stretch, *(name for key in keys for name in (key, f"after {key}"))

    @property
    def settled_plan(self) -> Plan | None:
        """None while something has to see each kernel."""
        is_replayed = self._is_in_block and self._ways[self._stretch].way in _RECOMPUTED
        return None if self._tracer or is_replayed else self._plan

    def skip(self, blocks: Sequence[str], with_operations: Iterable[int]) -> None:
        """Of `stretches_through` these blocks, a graph runs those with operations in it."""
        if blocks and not self._is_in_block:
            stretches = self.stretches_through(blocks)
            self._compiled.update(map(stretches.__getitem__, with_operations))
            keys = [_next_key(self._calls, each) for each in blocks]
            self._begin_gap(f"after {keys[-1]}", ())

    # ---- The end

    def finish(self, output: Any) -> None:
        """After the scope, which holds a few tensors until it closes."""
        self._allow_for_hazards()
        budget, profile, controller = self.budget, self._profile, self._controller
        with torch_functions_off():
            results = [x for x in tensors_of([output]) if x.requires_grad]
            if self._tracer:
                profile = self._traced(self._tracer, results)
                if budget.only_traces:
                    return
                budget.check(profile, controller, may_raise=not self._was_planned)
            elif profile and self._has_strayed:
                budget.forecasts.forget(profile)
            assert profile is not None
            plan = self._plan if self._plan and not self._tracer else self._as_run(profile)
            waiting = budget.waiting_of(profile, plan, controller)
            self._report(profile, plan, waiting)
            self._step.spare_bytes = [
                (first, self._room - plan.peaks[name])
                for name, first in self._first_nodes.items()
                if name in plan.peaks
            ]
            budget.await_backward(results, waiting)

    def _traced(self, tracer: Tracer, results: Sequence[Tensor]) -> Profile:
        entries: list[Entry] = self._step.entries
        usage = self._step.usage
        plain = usage.plain_bytes() | dict.fromkeys(usage.heads, 0)
        stops = [*(each[1:] for each in self._firsts[1:]), (len(entries), len(usage.rows))]
        for (stretch, first, row), (stop, last_row) in zip(self._firsts, stops, strict=True):
            stretch.plain_bytes = sum(plain[each] for each in usage.rows[row:last_row])
            own = [x for x in entries[first:stop] if x.is_stored and x.is_alive()]
            stretch.packed = sizes_of(own)
            if not self._ways[stretch.name].offloads:
                stretch.packed_bytes = sum(round(x.size.bytes_at(x.bits)) for x in own)
        footprints = Liveness(tracer.finish(results), self._hardware).footprints()
        forecasts = self.budget.forecasts
        if old := next((x for x in forecasts.profiles if x.signature == self._signature), None):
            forecasts.forget(old)
            is_alike = [*old.by_name] == [x.name for x in footprints] and not self._has_strayed
            footprints = [refined(x, old.by_name[x.name] if is_alike else None) for x in footprints]
        is_final = self._plan is not None or {x.way for x in self._ways.values()} == {Way.KEEP}
        profile = Profile(self._signature, completed(footprints), is_final)
        forecasts.profiles.append(profile)
        return profile

    def _as_run(self, profile: Profile) -> Plan:
        packed, widths = Option(Way.PACK, 0, 0, 0), self._controller.planned
        chosen = [
            nearest(each.options(widths), self._ways.get(each.name, packed))
            for each in profile.footprints
        ]
        return self.budget.described(profile, chosen)

    def _report(self, profile: Profile, plan: Plan, waiting: Waiting) -> None:
        usage = self._step.usage
        if plan.peak >= usage.step_peak:
            usage.step_peak, usage.step_peak_at = plan.peak, plan.peak_at
        for name, option in plan.options.items():
            if option.way is not Way.PACK and (plain := profile.by_name[name].keep_held):
                is_kept = option.way is Way.KEEP
                kept, reason = (
                    ("exact", "it fits the peak budget") if is_kept else ("recomputed", "")
                )
                row = usage.add_row(name, "all", (), kept, 0, reason)
                row.plain_bytes = plain
                if option.way is Way.RECOMPUTE_PACKED:
                    continue
                held = option.held - profile.by_name[name].batch_bytes
                if name in self._compiled:
                    row.plain_bytes = max(0, plain - held)
                else:
                    usage.hold(waiting, held, row, is_own=False)
