"""Stands between Dynamo and the back end, for one graph, and chooses how each call of it runs.

Until the plan has settled, and in the few steps that are measured later, its nodes run one by one
as in eager mode. Then the back end gets a variant with the plan built in.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import fx, nn

from actnn._torch import checkpoints, compiler, dispatch, features
from actnn._torch.autograd import function_of, next_node_number
from actnn.codec.noise import is_capturing
from actnn.noise.drift import Drift
from actnn.plan.footprints import INPUT
from actnn.plan.peak import Way
from actnn.run.compiled import codes
from actnn.run.compiled.holdings import CallHoldings
from actnn.run.compiled.markers import ModuleMarker, Owner
from actnn.run.compiled.program import Place, Program, tensors_read_by
from actnn.run.compiled.running import CalledModules, OpenScope, Run
from actnn.run.compiled.tracing import Setting, Ways
from actnn.run.compiled.variants import Variant
from actnn.run.logits.finding import may_be_head
from actnn.run.peak import passes
from actnn.run.peak.budget import Plan
from actnn.run.runner import thread
from actnn.tape import Fills

_MOST_REMEMBERED = 1024  # of each kind of cached lookup
_TWO_BUDGETS = "peak_budget holds only for the first of the models in one compiled function."


def _outer_mark() -> ModuleMarker | None:
    return thread.runner.scopes[-1].mark() if thread.runner else None


def _ways_in(plan: Plan, stretches: Sequence[str]) -> Ways | None:
    options = [*map(plan.options.get, stretches)]
    if None in options[1::2]:
        return None
    return tuple((x.way, x.offloads) if x else (Way.PACK, False) for x in options)


class Graph:
    def __init__(
        self,
        backend: compiler.Backend,
        modules: dict[int, nn.Module],
        frame: CodeType,
        module: fx.GraphModule,
        inputs: list[Any],
    ) -> None:
        with dispatch.without_mode(torch.overrides.TorchFunctionMode):
            self._program = program = Program(module, modules, inputs)
        self._frame, self._tags = frame, [root for root in program.roots if root is not None]
        self._called: dict[Any, tuple[CalledModules, Any]] = {}
        self._accounts: dict[Any, dict[int, CallHoldings]] = {}
        self._variants: dict[Ways, Variant] = {}
        self._plain: Any = None
        self._fills: dict[int | None, Fills] = {}  # in the results of the plain graph
        called = self._modules_for(inputs)
        owners = [mark.owner for mark in called.leaders.values()]
        self._made_for = weakref.WeakSet(owners)
        # Inside a checkpoint nothing would be packed, and the plain graph is the quicker one.
        if checkpoints.is_checkpointed() or checkpoints.must_stand_down() or not owners:
            self._plain = backend(compiler.copy_of(module)[0], inputs)
            return
        if owners[0]._peak is not None:
            owners[0]._peak.note_compiled()
        if all(x._controller.is_settled and x._options.form.project is None for x in owners):
            for ways in self._wanted_ways(owners[0]):
                setting = self._setting(called, ways)
                cut = self._first_head(called, ways)
                self._variants[ways] = Variant(program, setting, cut, backend, inputs)
                self._variants[ways].sizes = owners[0]._compilations.findings[program.kind].sizes

    # ---- Compiling

    def _wanted_ways(self, owner: Owner) -> list[Ways]:
        if owner._peak is None:
            return [((Way.PACK, owner._options.form.offload),)]
        stretches = sorted(owner._compilations.findings[self._program.kind].stretches)
        found = (_ways_in(x, each) for x in owner._peak.latest_plans.values() for each in stretches)
        count = 2 * len(self._program.blocks) + 1
        return [each for each in dict.fromkeys(found) if each and len(each) == count]

    def _setting(self, called: CalledModules, ways: Ways) -> Setting:
        kind, owners = self._program.kind, {root: x.owner for root, x in called.marks.items()}

        def keys_at(place: Place, operator: str, nth: int) -> tuple[str, set[str]]:
            owner, own = owners[place.root], f"{called.module_at(place)}:{operator}:{nth}"
            return own, owner._compilations.findings[kind].keys.get(
                called.relative(owner, own), set()
            )

        def widths(place: Place, operator: str, nth: int) -> tuple[int, int]:
            owner, (own, keys) = owners[place.root], keys_at(place, operator, nth)
            controller, latest = owner._controller, owner._compilations.findings[kind].bits
            controller.is_pinned = True
            wanted = max(map(controller.planned, keys or [own]))
            affordable = (latest[key] for key in keys if controller.budget)
            return min(wanted, *affordable, wanted), wanted

        starts = (Place(each.root, "", True, "") for each in self._program.blocks)
        return Setting(
            {root: owner._options.form for root, owner in owners.items()},
            {root for root, owner in owners.items() if owner._controller.budget},
            ways,
            {x for each in {*owners.values()} for x in each._compilations.findings[kind].hazards},
            widths,
            {each.root for each in starts if each.root is not None and keys_at(each, INPUT, 1)[1]},
        )

    def _first_head(self, called: CalledModules, ways: Ways) -> int | None:
        """After the last block. From there on lazy logits may be about."""
        program = self._program
        first = program.blocks[-1].nodes.stop if program.blocks else 0
        for number, (function, place, _) in program.operations.items():
            owner = called.marks[place.root].owner
            if (
                number >= first
                and ways[-1][0] is Way.PACK
                and owner._options.form.wants_lazy_logits
            ):
                read = (x.meta["example_value"] for x in tensors_read_by(program.nodes[number]))
                shapes = [[*map(compiler.hint, x.shape)] for x in read]
                if not place.excluded and may_be_head(function, shapes, owner._controller):
                    return number
        return None

    # ---- Running

    def _modules_for(self, inputs: Sequence[Any]) -> CalledModules:
        outer = _outer_mark() if None in self._program.roots else None
        tags = [*map(inputs.__getitem__, self._tags)]
        if (found := self._called.get(key := (outer, *map(id, tags)))) is None:
            if len(self._called) > _MOST_REMEMBERED:
                self._called.clear()
            # It holds the tags, so that no other tensor gets their ids.
            found = self._called[key] = CalledModules(self._program, inputs, outer), tags
        return found[0]

    def run(self, *inputs: Any) -> Any:
        called = self._modules_for(inputs)
        with Run.of(self._program, called, inputs, self._plain is not None) as run:
            if self._plain is not None:
                is_seen = run.watcher is not None or run.opened
                outputs = run.uncompiled() if is_seen else self._plain(*inputs)
                run.pass_on_fills(outputs, self._program.outputs, self._fills)
                return outputs
            (_, leader), *others = called.leaders.items() or [(0, None)]
            for _, mark in others:
                if mark is not None and mark.owner._peak is not None:
                    mark.owner._peak.warn("compiled", _TWO_BUDGETS)
            budget, current = leader and leader.owner._peak, passes.thread.current
            if leader and budget and run.opened and not (current and current.budget is budget):
                module, member = leader.module_and_member()
                activations = [inputs[at] for at in self._program.activations]
                return member.run(module, lambda *_: self._run(run), activations, {})
            return self._run(run)

    def _run(self, run: Run) -> Sequence[Any]:
        if not run.called.leaders:
            return run.uncompiled()
        owner, current = next(iter(run.called.leaders.values())).owner, passes.thread.current
        ways: Ways | None = ((Way.PACK, owner._options.form.offload),)
        if current is not None and current.budget is owner._peak:
            stretches = current.stretches_through(run.called.blocks)
            run.findings_of(owner).stretches.add(stretches)
            if self._accumulates(run):
                current.budget.note_gradients(
                    zip(stretches, self._program.gradient_bytes, strict=False)
                )
            ways = current.settled_plan and _ways_in(current.settled_plan, stretches)
        else:
            current = None
        if not ways or not self._may_be_compiled(run, ways):
            return run.uncompiled()
        variant = self._variants.get(ways)
        if variant is not None and not variant.tracer.has_traced and self._program.operations:
            return run.uncompiled()  # the back end derives no backward, so the rules must run now
        accounts = self._accounts_for(run, variant) if variant else {}
        if variant is None or not all(
            self._is_safe(run, variant, run.opened[key], each) for key, each in accounts.items()
        ):
            self._ask_for_another(run)
            return run.uncompiled()
        if current is not None:
            current.skip(run.called.blocks, self._program.stretches)
        return self._run_compiled(run, variant, accounts)

    def _accumulates(self, run: Run) -> bool:
        """Whether the new gradients will be there beside earlier ones."""
        weights = self._program.weights_among(run.inputs)
        last = next((x for x in reversed(weights) if x.requires_grad and x.is_leaf), None)
        return last is not None and last.grad is not None

    def _may_be_compiled(self, run: Run, ways: Ways) -> bool:
        if len(run.opened) < len(run.called.leaders):  # then only a plan that does nothing applies
            return all(way is Way.KEEP for way, _ in ways)
        for owner, step, _ in run.opened.values():
            is_settled = owner._controller.is_settled
            if step.expects_trials or not is_settled or step.form.project is not None:
                return False
        # In a capture that is not the compiler's, the table of noise would stay the same.
        return not (is_capturing(self._program.device) or run.has_new_fills())

    def _accounts_for(self, run: Run, variant: Variant) -> dict[int, CallHoldings]:
        program, called = self._program, run.called
        sizes = tuple(run.inputs[at] for at in program.symbols)
        steps = [each.step for each in run.opened.values()]
        key = called, variant, sizes, *(len(step.entries) for step in steps)
        if (found := self._accounts.get(key)) is None:
            if len(self._accounts) > _MOST_REMEMBERED:
                self._accounts.clear()
            symbols = dict(zip(program.symbols.values(), sizes, strict=True))
            found = self._accounts[key] = {}
            for owner, step, _ in run.opened.values():
                own = (x for x in variant.sites if called.marks[x.place.root].owner is owner)
                sites = [(each, called.module_at(each.place)) for each in own]
                found[id(owner)] = CallHoldings(sites, step, symbols)
        return found

    def _is_safe(
        self, run: Run, variant: Variant, opened: OpenScope, account: CallHoldings
    ) -> bool:
        owner, findings = opened.owner, run.findings_of(opened.owner)
        controller = owner._controller
        if not findings.hazards.issubset(variant.setting.hazards):
            return False
        if controller.budget is not None:
            sizes = zip(self._program.sizes_of(run.inputs), variant.sizes, strict=False)
            if not variant.sizes or variant.has_overrun or any(a > b for a, b in sizes):
                return False
        if account.checked_for is not controller.widths:
            spare = [x.wanted_bits - controller.planned(x.key) for x in account.entries]
            # Another model's graph would do, but may hold more than this one needs to.
            if min(spare, default=0) < 0 or (any(spare) and owner not in self._made_for):
                return False
            account.checked_for, controller.is_pinned = controller.widths, True
        return True

    def _ask_for_another(self, run: Run) -> None:
        """When the step's forward pass is over, and has shown all that the next one needs."""
        for mark in run.called.leaders.values():
            compilations, controller = mark.owner._compilations, mark.owner._controller
            compilations.frames.add(self._frame)
            step = opened.step if (opened := run.opened.get(id(mark.owner))) else None
            if controller.is_rehearsal or (step and compilations.renew in step.at_close):
                continue
            if not compilations.may_renew(controller.steps):
                compilations.warn()
                continue
            controller.is_pinned = True
            controller.tracker.drift = Drift()  # the new graph's samples will differ
            if step is None:
                compilations.renew()
            else:
                step.at_close.append(compilations.renew)

    def _run_compiled(
        self, run: Run, variant: Variant, accounts: dict[int, CallHoldings]
    ) -> Sequence[Any]:
        program, runner = self._program, run.runner
        step = next((each.step for each in run.opened.values()), None)
        if runner is not None:
            runner.nodes.catch_up()
        first, outer = next_node_number(), codes.thread.next_seed
        try:
            codes.thread.next_seed = step.next_seed if step else None
            outputs = variant(run.inputs, step.next_seed() if step and variant.sites else 0)
        finally:
            codes.thread.next_seed = outer
        if runner is not None:
            runner.nodes.next = first
            nodes = [x for x in runner.nodes.of_operator(outputs) if function_of(x) is not None]
            runner.nodes.next = next_node_number()
            weights = partial(program.weights_among, run.inputs)
            for key, account in accounts.items():
                owner, step, _ = run.opened[key]
                account.enter(step, run.called.leaders[key].name, nodes, weights)
                if (budget := owner._controller.budget) is not None:
                    step.keep_within_budget()
                    variant.has_overrun |= step.usage.meter.count() > budget.limit
        if variant.cut is None:
            run.pass_on_fills(outputs, program.outputs, variant.tracer.fills)
            return outputs
        numbers = map(program.nodes.index, variant.handed_over)
        if variant.tracer.fills:
            run.pass_on_fills(outputs, [*numbers], variant.tracer.fills)
        values = dict(zip(variant.handed_over, outputs, strict=True))
        del outputs
        return run.finish(variant.cut, values)


def _state() -> tuple[bool, str]:
    """Checkpointed calls and others do not share a graph, nor do those of other scopes."""
    scope: Any = thread.runner.scopes[-1] if thread.runner else None
    owner = getattr(scope, "compressor", None)
    return checkpoints.is_checkpointed(), owner._mark.signature if owner else ""


def take_over_compilation() -> None:
    """Puts a `Graph` between Dynamo and the back end, for the graph that is being traced."""
    if not compiler.wrap_backend(
        lambda *context: lambda *job: Graph(*context, *job).run,
        _state,
    ):
        features.switch_off(features.COMPILE, "a part of Dynamo that actnn relies on")
        features.warn_of_missing()
