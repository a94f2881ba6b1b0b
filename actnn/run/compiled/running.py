"""`Run`: one call of a graph, in its scopes. It can run the graph's nodes one by one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from actnn._torch import compiler, dispatch
from actnn._torch.checkpoints import is_recomputing, must_stand_down, running_checkpoint
from actnn.run import checkpoints
from actnn.run.compiled.codes import measure_as_columns
from actnn.run.compiled.compilations import Findings
from actnn.run.compiled.markers import ModuleMarker, Owner
from actnn.run.compiled.program import Block, Place, Program, Root, function_of
from actnn.run.compiled.tracing import PlacedScope
from actnn.run.peak import passes
from actnn.run.runner import Runner, thread
from actnn.run.step import Step

Values = dict[fx.Node, Any]


class CalledModules:
    """The modules that a call is for. Graphs of blocks that are alike serve several."""

    def __init__(self, program: Program, inputs: Sequence[Any], outer: ModuleMarker | None) -> None:
        self.marks: dict[Root, ModuleMarker] = {
            root: mark
            for root in program.roots
            if (mark := outer if root is None else ModuleMarker.of(inputs[root])) is not None
        }
        # The outermost mark of each compressor, by its id. A tagged one names the call better.
        self.leaders: dict[int, ModuleMarker] = {}
        for _, mark in sorted(self.marks.items(), key=lambda pair: pair[0] is None):
            self.leaders.setdefault(id(mark.owner), mark)
        self.blocks = [self.marks[each.root].name for each in program.blocks]

    def module_at(self, place: Place) -> str:
        return place.under(self.marks[place.root].name)

    def relative(self, owner: Owner, key: str) -> str:
        return key.removeprefix(self.leaders[id(owner)].name)


class OpenScope(NamedTuple):
    """A compressor whose scope is open."""

    owner: Owner
    step: Step
    heads: Any


class Run:
    def __init__(
        self,
        program: Program,
        called: CalledModules,
        inputs: Sequence[Any],
        opened: dict[int, OpenScope],
    ) -> None:
        """`opened` has the compressors that are to compress now, by their id."""
        self.program, self.called, self.inputs, self.opened = program, called, inputs, opened
        self.runner, self.watcher = thread.runner, None

    @classmethod
    @contextmanager
    def of(
        cls, program: Program, called: CalledModules, inputs: Sequence[Any], is_plain: bool
    ) -> Iterator[Run]:
        with ExitStack() as stack:
            opened = _open_scopes(called, stack)
            stack.enter_context(dispatch.without_mode(Runner))
            run = cls(program, called, inputs, opened)
            if is_plain and (watcher := _watcher_of_checkpoint()) is not None:
                run.watcher = watcher  # type: ignore[assignment]
                # Some versions of torch leave it on, and some do not.
                stack.enter_context(dispatch.without_mode(type(watcher)))
                stack.enter_context(watcher)
            yield run

    def findings_of(self, owner: Owner) -> Findings:
        return owner._compilations.findings[self.program.kind]

    def uncompiled(self) -> Sequence[Any]:
        """As in eager mode. It notes what a compilation needs to know."""
        firsts = [(each, len(each.step.entries)) for each in self.opened.values()]
        try:
            for each in self.opened.values():
                is_native = each.step.has_budget or each.step.form.offload
                each.step.on_codes = None if is_native else measure_as_columns
            outputs = self.finish(0, {})
        finally:
            for each in self.opened.values():
                each.step.on_codes = None
        for (owner, step, _), first in firsts:
            if not step.is_rehearsal:
                self._note_entries(owner, step, first)
        return outputs

    def _note_entries(self, owner: Owner, step: Step, first: int) -> None:
        findings, counts = self.findings_of(owner), Counter[str]()
        findings.sizes = self.program.sizes_of(self.inputs)
        for entry in step.entries[first:]:
            counts[place := self.called.relative(owner, entry.key).rpartition(":")[0]] += 1
            findings.bits[entry.key], keys = entry.bits, findings.keys[f"{place}:{counts[place]}"]
            if entry.key not in keys:
                keys.add(entry.key)
                owner._controller.tie(keys)

    def finish(self, first: int, values: Values) -> Sequence[Any]:
        """Runs the nodes from `first` on, given what they read of earlier ones."""
        program, nodes = self.program, self.program.nodes
        values |= zip(program.placeholders, self.inputs, strict=True)
        self._run([at for at in range(first) if compiler.sets_state(nodes[at].target)], values)
        current = passes.thread.current
        for block in program.blocks if current is not None else ():
            if block.nodes.start >= first:
                self._run(range(first, block.nodes.start), values)
                module, member = self.called.marks[block.root].module_and_member()
                inputs = [values[each] for each in block.inputs]
                member.run(module, partial(self._run_block, block, values), inputs, {})
                first, inputs = block.nodes.stop, []
        self._run(range(first, len(nodes) - 1), values)
        (outputs,) = fx.node.map_arg(nodes[-1].args, values.__getitem__)
        assert isinstance(outputs, Sequence)
        return outputs

    def _run_block(self, block: Block, values: Values, *_: Tensor) -> list[Any]:
        self._run(block.nodes, values)
        made = (self.program.nodes[at] for at in block.nodes)
        return [values[node] for node in made if node in values]

    def _run(self, numbers: Sequence[int], values: Values) -> None:
        program = self.program
        for number in numbers:
            if (node := program.nodes[number]).op == "placeholder":
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = self._call(number, args, kwargs)
            del args, kwargs
            for each in program.last_read_by.get(number, ()):
                values.pop(each, None)

    def _call(self, number: int, args: Any, kwargs: Any) -> Any:
        if (operation := self.program.operations.get(number)) is None:
            return function_of(self.program.nodes[number])(*args, **kwargs)
        (function, place, _), runner = operation, thread.runner
        mark = self.called.marks.get(place.root)
        if runner is None or mark is None or (found := self.opened.get(id(mark.owner))) is None:
            return function(*args, **kwargs)
        (owner, step, heads), hazards = found, found.step.hazards
        with runner.within(PlacedScope(step, place.under(mark.name), place.excluded, heads)):
            result = function(*args, **kwargs)
        if step.hazards > hazards:
            self.findings_of(owner).hazards.add(self.program.ranks[number])
        return result

    def pass_on_fills(self, outputs: Sequence[Any], numbers: Sequence[Any], known: Any) -> None:
        """`known` has them by the number of the node. A watched run adds to it."""
        if self.runner is None or not (known or self.watcher):
            return
        fills = self.runner.fills
        with dispatch.without_mode(Runner) if self.watcher else nullcontext():
            for x, number in zip(outputs, numbers, strict=True):
                if number is None or not (isinstance(x, Tensor) and dispatch.is_ordinary(x)):
                    continue
                if self.watcher:  # no rule has been traced that could tell
                    known[number] = fills.of(x)
                elif level := known.get(number):
                    fills.mark(x, level)

    def has_new_fills(self) -> bool:
        """A mask in an input that had none when the graph was compiled, and may be packed."""
        if self.runner is None or not (fills := self.runner.fills):
            return False
        return any(
            dispatch.is_ordinary(x := self.inputs[at])
            and fills.of(x) > self.program.inputs[at].fills
            for at in self.program.activations
        )


def _watcher_of_checkpoint() -> TorchFunctionMode | None:
    """If a checkpoint is being measured, both its runs must show their operators to this."""
    runner, holder = thread.runner, running_checkpoint()
    if runner is None or holder is None or dispatch.is_transformed() or is_recomputing():
        return checkpoints.watcher_of_graphs()
    watched = runner.checkpoints.notice(holder, runner.scopes[-1])
    if watched is None or not watched.takes_samples:
        return None
    watched.has_seen_graphs = True
    return runner


def _open_scopes(called: CalledModules, stack: ExitStack) -> dict[int, OpenScope]:
    opened: dict[int, OpenScope] = {}
    if running_checkpoint() is not None:
        return opened
    current = passes.thread.current
    for key, mark in called.leaders.items():
        if current is not None and current.is_plain and current.budget is mark.owner._peak:
            continue
        if mark is called.marks.get(None):
            runner = None if must_stand_down() else thread.runner
        else:
            runner = stack.enter_context(mark.owner._scope(opener=mark, is_whole=not mark.name))
        if runner is not None:
            opened[key] = OpenScope(mark.owner, runner.scopes[-1].step, runner.scopes[-1].heads)
    return opened
