"""Packs the inputs from which a block is recomputed, and forecasts the noise of that."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from actnn._torch.autograd import backward_pass_id, running_node
from actnn._torch.dispatch import is_fake
from actnn.codec.layout import DTYPES, with_strides
from actnn.noise.probe import Probe
from actnn.noise.recording import Drift
from actnn.noise.sketch import sketch
from actnn.plan.footprints import INPUT
from actnn.run.checkpoints import read_for_recomputing
from actnn.run.executor import Executor
from actnn.run.readers import keep_for_others
from actnn.run.replay.recording import Recording
from actnn.run.replay.values import Value, whole_storage
from actnn.run.step import Step
from actnn.run.weights import is_weight
from actnn.saved.entry import Entry
from actnn.saved.reading import Kept


def _load(kept: Kept, strides: tuple[int, ...]) -> Tensor:
    return with_strides(kept.load(), strides)


class PackedInputs:
    """In a measured step it compares the factors of each product with their replay."""

    def __init__(self, recording: Recording, step: Step) -> None:
        self._step, self._entries = step, list[Entry]()
        self._pass, self._drift = -1, Drift({}, [], [])
        self._probe: Probe | None = None
        if step.expects_trials:
            recording.on_factor = self._sample

    def pack(
        self, recording: Recording, executor: Executor, name: str, inputs: Sequence[Tensor]
    ) -> None:
        """After the block, when it is known whether a replay would bear the noise."""
        for x in inputs if recording.is_smooth else ():
            if x.requires_grad and (root := recording.root_of(x)) is not None:
                kept, _ = keep_for_others(
                    executor, self._step, name, INPUT, x, read_for_recomputing
                )
                if kept is not None:
                    root.tensor, root.load = (
                        None,
                        partial(_load, kept.without_history(), x.stride()),
                    )
                    self._entries += kept.entries
                    self._example = x.new_empty(0)
        if self._entries:
            self._step.note_opaque_readers()
            recording.replay.before = self._before_replay

    def _sample(self, value: Value, x: Tensor) -> None:
        is_new = value.maker and not value.on_replay and x.dtype in DTYPES and not is_fake(x)
        if is_new and not is_weight(x):
            value.on_replay = partial(self._compare, sketch(whole_storage(x.detach())))

    def _before_replay(self) -> None:
        if self._pass == backward_pass_id() or backward_pass_id() == -1:
            return
        self._pass, step = backward_pass_id(), self._step
        step.usage.backward_has_run = True
        step.enter_backward()
        if (probe := step.probe(self._example, None)) is not None:
            probe.watch(running_node())
        self._probe = probe if probe and probe.measures_noise else None
        if self._probe:
            self._drift = Drift({x: x.variance for x in self._entries if x.variance}, [], [])
            self._probe.drifts.append(self._drift)

    def _compare(self, exact: Tensor, x: Tensor) -> None:
        if (probe := self._probe) is not None and probe.is_open:
            error = exact - sketch(whole_storage(x))
            self._drift.operands.append((probe.note(error), probe.note(exact)))
