"""One open scope: names the tensors that it packs, and gives each its width and its seed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.autograd import backward_pass_id, running_node, top_saved_tensor_hooks
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_fake
from actnn.codec.format import NO_VECTORS, Format, Vectors, format_for
from actnn.codec.layout import GroupSize, Rounding
from actnn.codec.noise import is_capturing, scramble
from actnn.noise.probe import Probe
from actnn.rules.styles import Packing
from actnn.run.controller import Controller
from actnn.run.tapes import Tapes
from actnn.run.usage import Row
from actnn.saved import offloading
from actnn.saved.buffers import Saved
from actnn.saved.entry import Entry, Size
from actnn.saved.sources import Codes

_COUNTS_IN_A_PASS = 256  # of the live bytes, each of which looks at every buffer
_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, and it changes both halves, which the kernels hash apart
_MOST_OCCURRENCES = 256  # in one module; later ones, as of a long loop, share a name


class Form(NamedTuple):
    """The user's choice of how tensors are kept."""

    group_size: GroupSize | None = None
    rounding: Rounding | None = None
    project: float | None = None
    pack_checkpoints: bool = False
    offload: bool = False
    plan_for: str | None = None


class Scope(Protocol):
    """What the runner needs of the innermost open compressor."""

    may_exclude: bool
    counts_layers: bool
    tapes: Tapes

    @property
    def step(self) -> Step:
        """It begins when it is first asked for."""

    def locate(self, skipped: int = 0) -> tuple[str, bool]:
        """The name of the running module, and whether it is excluded.

        The search for it skips so many frames, the caller's first.
        """

    def end_step(self, has_failed: bool = False) -> None: ...

    def mark(self) -> Any:
        """What tells a compiled graph which module it runs for."""


class Step:
    def __init__(self, controller: Controller, opener: int, form: Form, tapes: Tapes) -> None:
        self.is_traced = False
        self.form, self.tapes = form, tapes
        self.usage = controller.usage_for(opener)
        self.usage.open_scopes += 1
        self._controller = controller
        self._entries: list[Entry] = []
        self._occurrences: dict[str, int] = {}
        self._number: int | None = None  # among the steps that have packed something
        self._seed = self._trials = 0
        self._latest_pass: tuple[int, Probe | None] = (-1, None)
        self.unprobed_pass: int | None = None  # a backward pass that is known to have no probe
        schedule = controller.observer.schedule
        is_watched = controller.is_learning and not controller.is_idle
        # A probe must meet PyTorch's nodes too, such as a small head's.
        self.watches_nodes = is_watched and schedule.is_sketch_next(controller.goal.adaptive)
        self.expects_trials = is_watched and schedule.passes >= schedule.due
        self.has_budget = controller.budget is not None
        self.itemizes = self.watches_nodes or self.has_budget or controller.small_share is None
        self._small_before = self.usage.small_results
        self.is_rehearsal = controller.is_rehearsal
        self._has_opaque_readers = False

    def note_opaque_readers(self) -> None:
        """Compiled code and checkpoints can be measured only if their forward pass expected it."""
        self._has_opaque_readers = self.watches_nodes = True

    def name(self, module: str, operator: str) -> str:
        """For the next tensor there. It depends on no shape, and on nothing that others do."""
        key = f"{module}:{operator}:"
        count = self._occurrences[key] = self._occurrences.get(key, 0) + 1
        return f"{key}{count if count < _MOST_OCCURRENCES else _MOST_OCCURRENCES}"

    def entry(self, row: Row, size: Size, key: str = "") -> Entry:
        controller, key = self._controller, key or self.name(row.module, row.operator)
        entry = Entry(key, size, controller.width_for(key, size))
        row.kept = "packed"
        row.entries += (entry,)
        self._entries.append(entry)
        if self.has_budget:
            with controller.lock:
                controller.budget.admit(entry, self.next_seed)  # type: ignore[union-attr]
        return entry

    def pack(
        self,
        dense: Tensor,
        packing: Packing,
        formats: dict[int, Format],
        entry: Entry,
        row: Row,
        axis: Vectors = NO_VECTORS,
        affine: Vectors = NO_VECTORS,
    ) -> Codes:
        """`formats` has those of this packing that were needed before."""
        if (format := formats.get(entry.bits)) is None:
            format = formats[entry.bits] = format_for(packing.scheme, entry.bits, dense.device)
        buffer = format.pack(dense, self.next_seed(), axis, affine)
        codes = Codes(buffer, format, packing.layout, packing.isolates, entry)
        if not self.hold(codes, row, self.form.offload and offloading.is_worthwhile(dense)):
            entry.can_repack = False
        return codes

    def hold(self, saved: Saved, row: Row | None, offloads: bool = False) -> bool:
        """Counts a new buffer, and sends it where it is to wait. False if hooks have taken it."""
        buffer, hooks = saved.buffer, top_saved_tensor_hooks(False)
        # What hooks copy away is live no longer.
        saved.counted = self.usage.hold(buffer if hooks else saved, buffer.nbytes, row)
        if offloads:
            saved.offload()
        elif buffer.is_cuda:
            saved.note_stream()
        if hooks:
            saved.hand_to(hooks)
        return not hooks

    def count(self, holder: object, nbytes: int, row: Row) -> None:
        """For memory that is not our own."""
        self.usage.hold(holder, nbytes, row, is_own=False)

    def keep_within_budget(self) -> None:
        if (budget := self._controller.budget) is not None:
            with self._controller.lock:
                budget.enforce(self.next_seed)

    def next_seed(self) -> int:
        if self._number is None:  # late, so that a pass which packs nothing changes no later noise
            seed, self._number = self._controller.take_stream()
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            rank = torch.distributed.get_rank() if distributed else 0
            self._seed = scramble(seed, rank, self._number)
        seed = self._seed = (self._seed + _SEED_STRIDE) & 0x7FFFFFFFFFFFFFFF
        return seed

    def close(self, has_failed: bool) -> None:
        usage = self.usage
        self._count_small_tensors()
        if not has_failed:
            self.keep_within_budget()
        usage.entries += self._entries
        usage.end_scope()
        for entry in self._entries:
            if entry.is_spare and not entry.is_alive():
                entry.is_stored = False
        if not has_failed:
            self._controller.close_scope(self._entries, self.next_seed)

    def _count_small_tensors(self) -> None:
        """At the share of their results that the latest itemized step has kept."""
        usage, controller = self.usage, self._controller
        if self.itemizes:
            controller.small_share = usage.small_held / (usage.small_results or 1)
        elif results := usage.small_results - self._small_before:
            row = usage.add_row("", "several", (), "exact", 0, "small, estimated")
            row.plain_bytes = round(results * (controller.small_share or 1.0))
            self.count(usage, row.plain_bytes, row)

    def notice(self, node: Node) -> None:
        """A node of PyTorch's, such as a small head's, may run before the first of ours."""
        if self.watches_nodes:
            node.register_prehook(self._before_node)

    @never_compiled
    def _before_node(self, gradients: Sequence[Tensor | None]) -> None:
        self.usage.backward_has_run |= self._has_opaque_readers
        grad = next((x for x in gradients if x is not None), None)
        if grad is not None and not torch.is_grad_enabled() and (probe := self.probe(grad)):
            probe.watch(running_node())

    def probe(self, x: Tensor) -> Probe | None:
        """The probe of the running backward pass, which has come to `x`, if it has one."""
        task, probe = self._latest_pass
        if task != backward_pass_id():
            controller, probe = self._controller, None
            is_real = not (is_fake(x) or is_capturing(x.device))
            if controller.is_learning and self._number is not None and is_real:
                can_measure = self.expects_trials or not self._has_opaque_readers
                probe = controller.observer.probe_for(
                    self._number, self._entries, controller.goal.adaptive, can_measure
                )
            self._latest_pass = backward_pass_id(), probe
            self.unprobed_pass = backward_pass_id() if probe is None else None
        return probe if probe is not None and probe.is_open else None

    def room_for_trials(self) -> float:
        """What backward has freed so far, and a fifth of what the step's peak is at least."""
        usage, self._trials = self.usage, self._trials + 1
        if self._trials % (1 + len(usage.own) // _COUNTS_IN_A_PASS) == 0:
            usage.meter.count()
        return usage.peak - usage.meter.most + (usage.peak + 3 * self._largest) / 5

    @functools.cached_property
    def _largest(self) -> int:
        return max((each.size.elements * each.size.itemsize for each in self._entries), default=0)
