"""One call of a compiled graph: opens its scopes, and packs what the graph hands over."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from actnn._torch import dispatch
from actnn._torch.checkpoints import is_recomputing, must_stand_down, running_checkpoint
from actnn.codec.format import EXACT, Scheme, Vectors, format_for
from actnn.run import checkpoints
from actnn.run.compiled import operators
from actnn.run.compiled.marks import Mark
from actnn.run.compiled.tracing import Operation, PlacedScope, Tracer
from actnn.run.runner import Runner, thread
from actnn.run.step import Step
from actnn.saved import offloading
from actnn.saved.entry import Size

Steps = dict[int | None, tuple[Step, Mark]]
_thread = threading.local()


def running() -> Run | None:
    return getattr(_thread, "run", None)


class Run:
    def __init__(self, tracer: Tracer, steps: Steps, inputs: Sequence[Any]) -> None:
        """`steps` lacks the roots at which nothing is to be compressed now."""
        self._tracer, self._steps, self._mode = tracer, steps, thread.runner
        self._watcher = _watcher_of_checkpoint() if tracer.is_plain else None
        self.may_be_compiled = not (
            self._watcher
            or any(
                tracer.is_plain
                or step.expects_trials
                or step.is_rehearsal
                or step.form.project is not None  # its seed shapes the graph
                or mark.signature != tracer.roots[root][0]
                for root, (step, mark) in steps.items()
            )
            or (steps and self._has_new_fills(inputs))
        )
        # All at once, because the compiler may reorder them, or drop some.
        self._names: dict[int, tuple[str, str]] = {}
        for number, site in tracer.sites().items() if self.may_be_compiled else ():
            if site.place.root in steps:
                step, mark = steps[site.place.root]
                module = site.place.under(mark.name)
                self._names[number] = module, step.name(module, site.operator)
                step.note_opaque_readers()

    @classmethod
    @contextmanager
    def opened(cls, tracer: Tracer, inputs: Sequence[Any]) -> Iterator[Run]:
        with ExitStack() as stack:
            steps = _open_scopes(tracer, inputs, stack)
            stack.enter_context(dispatch.without_mode(Runner))
            run = cls(tracer, steps, inputs)
            if run._watcher is not None:  # some versions of torch leave it on, and some do not
                stack.enter_context(dispatch.without_mode(type(run._watcher)))
                stack.enter_context(run._watcher)
            stack.enter_context(operators.packing_by(run))
            stack.callback(setattr, _thread, "run", running())
            _thread.run = run
            yield run

    def call(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Of an operator on real tensors."""
        function, place, _ = operation
        if self._mode is None or place.root not in self._steps:
            return function(*args, **kwargs)
        step, mark = self._steps[place.root]
        with self._mode.within(PlacedScope(step, place.under(mark.name), place.excluded)):
            return function(*args, **kwargs)

    def pack(
        self,
        site: int,
        values: Tensor,
        scheme: Scheme,
        vectors: tuple[Vectors, Vectors],
        offloads: bool,
    ) -> Tensor | None:
        if self._mode is None or site not in self._names:
            return None
        known, (module, key), count = self._tracer.sites()[site], self._names[site], len(values)
        step = self._steps[known.place.root][0]
        shape = known.shape if count == known.elements else (count,)
        row = step.usage.add_row(module, known.operator, shape, "packed", 0, "")
        row.plain_bytes = known.plain_bytes * count // known.elements
        entry = step.entry(row, Size(count, values.element_size(), known.kind), key)
        format, exact = (format_for(scheme, bits, values.device) for bits in (entry.bits, EXACT))
        format = exact if format.nbytes == exact.nbytes else format  # its size tells its width
        step.sample(entry, values)
        buffer = format.pack(values, step.next_seed(), *vectors)
        buffer = offloading.to_host(buffer) if offloads else buffer
        storage = buffer.untyped_storage()
        # The compiled backward checks a buffer's size, so it can be neither repacked nor tried.
        entry.pieces, entry.can_repack = [weakref.ref(storage)], False
        vars(storage)[operators.ENTRY] = entry
        step.usage.hold(storage, buffer.nbytes, row)
        step.keep_within_budget()
        self._mode.others.compiled_buffers.add(storage)
        return buffer

    def finish(self, outputs: Sequence[Any]) -> None:
        if self._mode is None:
            return
        fills, known = self._mode.fills, self._tracer.fills
        with dispatch.without_mode(Runner) if self._watcher else nullcontext():
            for x, operation in zip(outputs, self._tracer.outputs, strict=True):
                if operation is None or not (isinstance(x, Tensor) and dispatch.is_ordinary(x)):
                    continue
                if self._watcher:  # no rule has been traced that could tell
                    known[operation] = fills.of(x)
                elif level := known.get(operation):
                    fills.mark(x, level)
        if self._steps:
            reason = "kept by compiled code" if self._names else "no rule"
            self._mode.others.add_unseen(outputs, self._mode.scopes[-1], reason)

    def _has_new_fills(self, inputs: Sequence[Any]) -> bool:
        """A mask in an input that had none when the graph was compiled, and may be packed."""
        if self._mode is None or not (fills := self._mode.fills):
            return False
        return any(
            isinstance(x, Tensor) and dispatch.is_ordinary(x) and fills.of(x) > then
            for x, (_, then) in zip(inputs, self._tracer.inputs, strict=False)
        )


def _watcher_of_checkpoint() -> TorchFunctionMode | None:
    """If a checkpoint is being measured, both its runs must show their operators to this."""
    mode, holder = thread.runner, running_checkpoint()
    if mode is None or holder is None or dispatch.is_transformed() or is_recomputing():
        return checkpoints.watcher_of_graphs()
    witness = mode.checkpoints.notice(holder, mode.scopes[-1])
    if witness is None or not witness.takes_samples:
        return None
    witness.has_seen_graphs = True
    return mode


_NO_PEAK_BUDGET = (
    "peak_budget does not hold under torch.compile: a compiled graph packs what it keeps, but "
    "recomputes nothing and makes its logits whole. Leave out torch.compile to keep to the budget."
)


def _open_scopes(tracer: Tracer, inputs: Sequence[Any], stack: ExitStack) -> Steps:
    mode = thread.runner
    steps: Steps = {}
    if running_checkpoint() is not None:
        return steps
    if mode is not None and None in tracer.roots and not must_stand_down():
        steps[None] = mode.scopes[-1].step, mode.scopes[-1].mark()
    by_owner: dict[int, Step | None] = {}
    for root in (each for each in tracer.roots if each is not None):
        mark = Mark.of(inputs[root])
        if id(mark.owner) not in by_owner:
            if mark.owner._peak is not None:
                mark.owner._peak.warn("compiled", _NO_PEAK_BUDGET)
            mode = stack.enter_context(mark.owner._scope(opener=mark, is_whole=not mark.name))
            by_owner[id(mark.owner)] = mode and mode.scopes[-1].step
        if step := by_owner[id(mark.owner)]:
            steps[root] = step, mark
    return steps
