"""One call of a compiled graph: opens its scopes, and packs what the graph hands over."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from actnn import torch_internals as internals
from actnn.codec.packed import Packed
from actnn.compiling.marks import Mark
from actnn.compiling.tracing import Operation, PlacedScope, Tracer
from actnn.control.entry import EXACT, Kind, Size
from actnn.control.ledger import Row
from actnn.control.step import Step
from actnn.ops import checkpoints
from actnn.ops.mode import Mode, current_mode
from actnn.store import compiled, offloading, payloads

Steps = dict[int | None, tuple[Step, Mark]]
_thread = threading.local()


def running() -> Run | None:
    return getattr(_thread, "run", None)


class _Piece:
    """The compiled backward checks a payload's size, so it can be neither repacked nor tried."""

    def __init__(self, payload: Tensor) -> None:
        self._storage = weakref.ref(payload.untyped_storage())

    def is_alive(self) -> bool:
        return self._storage() is not None


class Run:
    def __init__(self, tracer: Tracer, steps: Steps, inputs: Sequence[Any]) -> None:
        """`steps` lacks the roots at which nothing is to be compressed now."""
        self._tracer, self._steps, self._mode = tracer, steps, current_mode()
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
            or (steps and self._has_new_sentinels(inputs))
        )
        # All at once, because the compiler may reorder them, or drop some.
        self._names: dict[int, tuple[str, str]] = {}
        for number, site in tracer.sites().items() if self.may_be_compiled else ():
            if site.place.root in steps:
                step, mark = steps[site.place.root]
                module = site.place.under(mark.name)
                self._names[number] = module, step.name(module, site.operator)
                step.has_opaque_readers = True

    @classmethod
    @contextmanager
    def opened(cls, tracer: Tracer, inputs: Sequence[Any]) -> Iterator[Run]:
        with ExitStack() as stack:
            steps = _open_scopes(tracer, inputs, stack)
            stack.enter_context(internals.without_mode(Mode))
            run = cls(tracer, steps, inputs)
            if run._watcher is not None:  # some versions of torch leave it on, and some do not
                stack.enter_context(internals.without_mode(type(run._watcher)))
                stack.enter_context(run._watcher)
            stack.enter_context(compiled.packing_by(run))
            stack.callback(setattr, _thread, "run", running())
            _thread.run = run
            yield run

    def call(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Of an operator on real tensors."""
        function, place, _ = operation
        if self._mode is None or place.root not in self._steps:
            return function(*args, **kwargs)
        step, mark = self._steps[place.root]
        with self._mode.within(PlacedScope(step, place.under(mark.name), place.is_excluded)):
            return function(*args, **kwargs)

    def pack(self, site: int, values: Packed, offloads: bool) -> Tensor | None:
        if self._mode is None or site not in self._names:
            return None
        known, (module, key), x = self._tracer.sites()[site], self._names[site], values.payload
        step, before = (
            self._steps[known.place.root][0],
            known.plain_bytes * len(x) // known.elements,
        )
        shape = known.shape if len(x) == known.elements else tuple(x.shape)
        step.ledger.rows.append(row := Row(module, known.operator, shape, "packed", 0, before))
        entry = step.entry(row, Size(len(x), x.element_size(), known.kind), key)
        per_group = known.kind == Kind.UNEVEN
        payload = payloads.encoded(x, values, entry.bits, step.next_seed(), per_group).payload
        if payload.nbytes == x.nbytes and entry.bits != EXACT:  # that size must mean exact
            payload = x.clone()
        payload = offloading.to_host(payload) if offloads else payload
        entry.pieces.append(_Piece(payload))  # type: ignore[arg-type]
        entry.can_repack = False
        step.ledger.charge(row, payload.untyped_storage(), payload.nbytes, is_own=True)
        step.keep_within_budget()
        self._mode.watcher.compiled_payloads.add(payload.untyped_storage())
        return payload

    def finish(self, outputs: Sequence[Any]) -> None:
        if self._mode is None:
            return
        values, known = self._mode.watcher.values, self._tracer.sentinels
        with internals.without_mode(Mode) if self._watcher else nullcontext():
            for x, operation in zip(outputs, self._tracer.outputs, strict=True):
                if operation is None or not (isinstance(x, Tensor) and internals.is_ordinary(x)):
                    continue
                if self._watcher:  # no rule has been traced that could tell
                    known[operation] = values.sentinels(x)
                elif level := known.get(operation):
                    values.mark_sentinels(x, level)
        if self._steps:
            self._mode.account(outputs, "kept by compiled code" if self._names else "no rule")

    def _has_new_sentinels(self, inputs: Sequence[Any]) -> bool:
        """A mask in an input that had none when the graph was compiled, and may be packed."""
        if self._mode is None or not (values := self._mode.watcher.values).has_sentinels():
            return False
        return any(
            isinstance(x, Tensor) and internals.is_ordinary(x) and values.sentinels(x) > then
            for x, (_, then) in zip(inputs, self._tracer.inputs, strict=False)
        )


def _watcher_of_checkpoint() -> TorchFunctionMode | None:
    """If a checkpoint is being measured, both its runs must show their operators to this."""
    mode, holder = current_mode(), internals.running_checkpoint()
    if mode is None or holder is None or internals.is_transformed():
        return checkpoints.watcher_of_graphs()
    witness = mode.checkpoints.notice(holder, mode.call)
    if witness is None or not witness.takes_samples:
        return None
    witness.has_seen_graphs = True
    return mode


def _open_scopes(tracer: Tracer, inputs: Sequence[Any], stack: ExitStack) -> Steps:
    mode = current_mode()
    steps: Steps = {}
    if internals.running_checkpoint() is not None:
        return steps
    if mode is not None and None in tracer.roots and not internals.must_stand_down():
        steps[None] = mode.scopes[-1].step, mode.scopes[-1].mark()
    by_owner: dict[int, Step | None] = {}
    for root in (each for each in tracer.roots if each is not None):
        mark = Mark.of(inputs[root])
        if id(mark.owner) not in by_owner:
            mode = stack.enter_context(mark.owner._scope(opener=mark, is_whole=not mark.name))
            by_owner[id(mark.owner)] = mode and mode.scopes[-1].step
        if step := by_owner[id(mark.owner)]:
            steps[root] = step, mark
    return steps
