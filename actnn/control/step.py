"""One open scope: names the tensors that it packs, and gives each its width and its seed."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn.codec.layout import GroupSize, Rounding
from actnn.codec.noise import is_capturing, scramble
from actnn.control.controller import Controller
from actnn.control.entry import Entry, Size
from actnn.control.ledger import Row
from actnn.control.probe import Probe
from actnn.torch_internals import backward_pass_id, never_compiled, running_node

_MOST_OCCURRENCES = 256  # in one module; later ones, as of a long loop, share a name


class Form(NamedTuple):
    """The user's choice of how tensors are kept."""

    group_size: GroupSize | None = None
    rounding: Rounding | None = None
    project: float | None = None
    pack_checkpoints: bool = False
    offload: bool = False


class Step:
    is_traced = False

    def __init__(self, controller: Controller, opener: int, form: Form) -> None:
        self.form = form
        self.ledger = controller.ledger_for(opener)
        self.ledger.open_scopes += 1
        self._controller = controller
        self._entries: list[Entry] = []
        self._occurrences: Counter[tuple[str, str]] = Counter()
        self._stream: tuple[int, int] | None = None
        self._seeds = itertools.count()
        self._latest_pass: tuple[int, Probe | None] = (-1, None)
        self._largest = 0
        schedule = controller.observer.schedule
        is_watched = controller.is_learning and not controller.is_idle
        self._expects_probe = is_watched and schedule.is_sketch_next(controller.goal.adaptive)
        self.expects_trials = is_watched and schedule.passes >= schedule.due
        # A probe must meet the nodes of small tensors too, such as a head's.
        self.itemizes = self._expects_probe or controller.budget is not None
        self._small_before = self.ledger.small.results
        self.is_rehearsal = not controller.is_learning
        # Compiled code and checkpoints can be measured only if their forward pass expected it.
        self.has_opaque_readers = False

    def name(self, module: str, operator: str) -> str:
        """For the next tensor there. It depends on no shape, and on nothing that others do."""
        count = self._occurrences[module, operator] = self._occurrences[module, operator] + 1
        return f"{module}:{operator}:{min(count, _MOST_OCCURRENCES)}"

    def entry(self, row: Row, size: Size, key: str = "") -> Entry:
        controller = self._controller
        row.key = key or self.name(row.module, row.operator)
        entry = Entry(row, size, controller.width_for(row.key, size))
        self._entries.append(entry)
        self.ledger.entries.append(entry)
        self._largest = max(self._largest, size.elements * size.itemsize)
        if controller.budget is not None:
            with controller.lock:
                controller.budget.admit(entry, self.next_seed)
        return entry

    def keep_within_budget(self) -> None:
        if (budget := self._controller.budget) is not None:
            with self._controller.lock:
                budget.enforce(self.next_seed)
        self.ledger.note_peak()

    def next_seed(self) -> int:
        if self._stream is None:  # late, so that a pass which packs nothing changes no later noise
            self._stream = self._controller.take_stream()
        seed, number = self._stream
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else 0
        return scramble(seed, rank, number, next(self._seeds))

    def close(self, has_failed: bool) -> None:
        self._count_small_tensors()
        self.ledger.open_scopes -= 1
        if not has_failed:
            self._controller.close_scope(self._entries, self.next_seed)

    def _count_small_tensors(self) -> None:
        """At the share of their results that the latest itemized step has kept."""
        small, controller = self.ledger.small, self._controller
        if self.itemizes and small.results:
            controller.share_of_small_results = small.held / small.results
        elif size := round(
            (small.results - self._small_before) * controller.share_of_small_results
        ):
            row = Row("", "several", (), "exact", 0, size, reason="small, estimated")
            self.ledger.rows.append(row)
            self.ledger.charge(row, self.ledger, size, is_own=False)
            self.ledger.note_peak()

    def notice(self, node: Node) -> None:
        """A node of PyTorch's, such as a small head's, may run before the first of ours."""
        if self._expects_probe or self.has_opaque_readers:
            node.register_prehook(self._before_node)

    @never_compiled
    def _before_node(self, gradients: Sequence[Tensor | None]) -> None:
        self.ledger.backward_has_run |= self.has_opaque_readers
        device = next((x.device for x in gradients if x is not None), None)
        if device and not torch.is_grad_enabled() and (probe := self.probe(device)):
            probe.watch(running_node())

    def probe(self, device: torch.device) -> Probe | None:
        """The probe of the running backward pass, if it has one."""
        task, controller = backward_pass_id(), self._controller
        if task != self._latest_pass[0]:
            probe = None
            if controller.is_learning and self._stream and not is_capturing(device):
                number, adaptive = self._stream[1], controller.goal.adaptive
                can_measure = self.expects_trials or not self.has_opaque_readers
                probe = controller.observer.probe_for(number, self._entries, adaptive, can_measure)
            self._latest_pass = task, probe
        probe = self._latest_pass[1]
        return probe if probe is not None and probe.is_open else None

    def room_for_trials(self) -> float:
        """What backward has freed so far, and a fifth of what the step's peak is at least."""
        freed = self.ledger.peak - self.ledger.total.live
        return freed + (self.ledger.peak + 3 * self._largest) / 5
