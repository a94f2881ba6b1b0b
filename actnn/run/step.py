"""One open scope: names the tensors that it packs, and gives each its width and its seed."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.autograd import (
    backward_pass_id,
    node_number,
    retains_graph,
    running_node,
    top_saved_tensor_hooks,
)
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_fake
from actnn.codec.format import NO_VECTORS, Format, Vectors, format_for
from actnn.codec.layout import GroupSize, Rounding
from actnn.codec.noise import is_capturing, scramble
from actnn.noise.observer import Watched
from actnn.noise.probe import Probe
from actnn.noise.sampling import SAMPLED_POSITIONS, level_of
from actnn.rules.rule import Rule
from actnn.rules.styles import Packing
from actnn.run import derivatives
from actnn.run.controller import Controller
from actnn.run.tapes import Tapes
from actnn.run.usage import Row, Usage
from actnn.saved import offloading
from actnn.saved.buffers import Saved
from actnn.saved.entry import Entry, Size
from actnn.saved.sources import Codes

_COUNTS_IN_A_PASS = 256  # of the live bytes, each of which looks at every buffer
_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, and it changes both halves, which the kernels hash apart
READ_FREELY = ("cpu",)  # devices that no one has to wait for
_MOST_OCCURRENCES = 256  # in one module; later ones, as of a long loop, share a name


def _is_real(x: Tensor) -> bool:
    return not (is_fake(x) or is_capturing(x.device))


class Form(NamedTuple):
    """The user's choice of how tensors are kept."""

    group_size: GroupSize | None = None
    rounding: Rounding | None = None
    project: float | None = None
    pack_checkpoints: bool = False
    offload: bool = False
    plan_for: str | None = None
    lazy_logits: bool | None = None
    peak_budget: int | str | None = None

    @property
    def wants_lazy_logits(self) -> bool:
        return self.peak_budget is not None if self.lazy_logits is None else self.lazy_logits


class Scope(Protocol):
    """What the runner needs of the innermost open compressor."""

    may_exclude: bool
    counts_layers: bool
    tapes: Tapes
    heads: Any  # a `HeadFinder`, with lazy_logits

    @property
    def step(self) -> Step:
        """It begins when it is first asked for."""

    def locate(self, skipped: int = 0) -> tuple[str, str]:
        """The name of the running module, and why it stays exact, if it does.

        The search for it skips so many frames, the caller's first.
        """

    def end_step(self, has_failed: bool = False) -> None: ...

    def entries(self) -> list[Entry]:
        """Of all its compressor's steps that may still have a backward."""

    def refusal(self, entry: Entry, taker: torch.nn.Module) -> Exception:
        """For a derivative that the running forward pass takes through `entry`."""

    def mark(self) -> Any:
        """What tells a compiled graph which module it runs for."""


class Step:
    def __init__(
        self,
        controller: Controller,
        opener: int,
        form: Form,
        tapes: Tapes,
        before: Usage | None = None,
    ) -> None:
        """`before` is what the same call of a module kept up to a backward pass inside it."""
        self.is_traced, self.is_open = False, True
        self.form, self.tapes = form, tapes
        self.offloads = form.offload  # a peak budget chooses for each stretch
        self.usage = controller.usage_for(opener, before)
        self.usage.open_scopes += 1
        self._controller = controller
        self.entries: list[Entry] = []
        self._sender = offloading.Sender()
        self._levels: dict[str, Tensor] = {}
        self.occurrences: dict[str, int] = {}
        self.hazards = 0  # that it has met
        self.hazard_bytes = 0  # held for their sake, since a peak budget last looked
        self.at_close: list[Callable[[], None]] = []
        self.on_codes: Callable[[Codes, Packing], None] | None = None
        self._number: int | None = None  # among the steps that have packed something
        self._seed = self._trials = 0
        self._thread, self._entered_pass = threading.get_ident(), -1
        self._latest_pass: tuple[int, Watched | None] = (-1, None)
        self.unprobed_pass: int | None = None  # a backward pass that is known to have no probe
        schedule = controller.observer.schedule
        is_watched = controller.is_learning and not controller.is_idle
        # A probe must meet PyTorch's nodes too, such as a small head's.
        self.watches_nodes = is_watched and schedule.is_sketch_next(controller.goal.adaptive)
        self.expects_trials = is_watched and schedule.is_measurement_next()
        self.has_budget = controller.budget is not None
        self.itemizes = self.watches_nodes or self.has_budget or controller.small_share is None
        self._small_before = self.usage.small_results
        self.is_rehearsal = controller.is_rehearsal
        self._has_opaque_readers = False
        # Under a peak budget: the first node of each stretch, and the bytes that its plan leaves.
        self.spare_bytes: list[tuple[int, float]] | None = None

    @property
    def visits(self) -> int:
        """Of backward passes, to any step of this compressor."""
        return self._controller.visits

    def note_opaque_readers(self) -> None:
        """Compiled code and checkpoints can be measured only if their forward pass expected it."""
        self._has_opaque_readers = self.watches_nodes = True

    def name(self, module: str, operator: str) -> str:
        """For the next tensor there. It depends on no shape, and on nothing that others do."""
        key = f"{module}:{operator}:"
        count = self.occurrences[key] = self.occurrences.get(key, 0) + 1
        return f"{key}{count if count < _MOST_OCCURRENCES else _MOST_OCCURRENCES}"

    def next_width(self, module: str, operator: str) -> int:
        """That the next tensor there would get, if no budget binds."""
        key = f"{module}:{operator}:"
        return self._controller.planned(f"{key}{self.occurrences.get(key, 0) + 1}")

    def meets_hazard(self, rule: Rule, tensors: Sequence[Tensor], scope: Scope) -> bool:
        """Where reading a number means waiting, only measured steps look, and the rest recall."""
        assert rule.hazard is not None
        if is_fake(x := tensors[0]):
            return False
        if x.device.type in READ_FREELY and not rule.setting.is_accelerated:
            is_met = rule.hazard(tensors)
        else:
            is_met = self._recalls_hazard(rule.hazard, rule.name, tensors, scope)
        self.hazards += is_met
        return is_met

    def _recalls_hazard(
        self, hazard: Callable[..., bool], name: str, tensors: Sequence[Tensor], scope: Scope
    ) -> bool:
        x, controller = tensors[0], self._controller
        site = self.name(scope.locate()[0], f"{name}?")
        if self.expects_trials and not is_capturing(x.device) and hazard(tensors):
            controller.tracker.hazards[site] = controller.observer.schedule.passes
        return site in controller.tracker.hazards

    def entry(self, row: Row, size: Size) -> Entry:
        controller, key = self._controller, self.name(row.module, row.operator)
        entry = Entry(key, size, controller.width_for(key, size))
        row.kept = "packed"
        row.entries += (entry,)
        self.entries.append(entry)
        if self.has_budget:
            entry.wanted_bits = controller.planned(key)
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
        if len(self.entries) in SAMPLED_POSITIONS:
            self.sample(entry, dense)
        return self.adopt(buffer, format, packing, entry, row)

    def adopt(
        self, buffer: Tensor, format: Format, packing: Packing, entry: Entry, row: Row
    ) -> Codes:
        """Takes charge of a buffer that has just been packed."""
        codes = Codes(buffer, format, packing.layout, packing.isolates, entry)
        if self.on_codes is not None:
            self.on_codes(codes, packing)
        if not self.hold(codes, row, self.offloads and offloading.is_worthwhile(buffer)):
            entry.can_repack = False
        return codes

    def sample(self, entry: Entry, dense: Tensor) -> None:
        """Notes the size of the latest tensor, if it is one of the few."""
        is_wanted = self._controller.is_learning and len(self.entries) in SAMPLED_POSITIONS
        if is_wanted and entry.key not in self._levels and _is_real(dense):
            self._levels[entry.key] = level_of(dense)

    def drop(self, entry: Entry) -> None:
        """An exact tensor has taken its place."""
        entry.is_stored = False
        self._levels.pop(entry.key, None)

    def hold(self, saved: Saved, row: Row | None, offloads: bool = False) -> bool:
        """Counts a new buffer, and sends it where it is to wait. False if hooks have taken it."""
        buffer, hooks = saved.buffer, top_saved_tensor_hooks(False)
        # What hooks copy away is live no longer.
        saved.counted = self.usage.hold(buffer if hooks else saved, buffer.nbytes, row)
        if offloads:
            saved.offload(self._sender)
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
        usage, self.is_open = self.usage, False
        self._sender.close()
        self._count_small_tensors()
        if not has_failed:
            self.keep_within_budget()
        usage.entries += self.entries
        usage.end_scope()
        for entry in self.entries:
            if entry.is_spare and not entry.is_alive():
                entry.is_stored = False
        if not has_failed:
            self._controller.close_scope(self.entries, self.next_seed)
            for each in self.at_close:
                each()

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

    def enter_backward(self) -> None:
        """As a backward pass comes to a node of this step."""
        if self._entered_pass != backward_pass_id() and not self.is_traced:
            self._entered_pass = backward_pass_id()
            self._controller.visits += 1
            derivatives.guard(self.entries, self._thread)

    @never_compiled
    def _before_node(self, gradients: Sequence[Tensor | None]) -> None:
        self.enter_backward()
        self.usage.backward_has_run |= self._has_opaque_readers
        grad = next((x for x in gradients if x is not None), None)
        if grad is None or torch.is_grad_enabled():
            return
        # PyTorch's nodes are noticed in some steps only, and samples must be alike in all.
        if probe := self.probe(grad, running_node() if self._has_opaque_readers else None):
            probe.watch(running_node())

    def probe(self, x: Tensor, node: Node | None) -> Probe | None:
        """That of the running backward pass, if it has one. With `node`, `x` is its gradient."""
        task, watched = self._latest_pass
        if task != backward_pass_id():
            task, controller, watched = backward_pass_id(), self._controller, None
            if controller.is_learning and self._number is not None and _is_real(x):
                can_measure = self.expects_trials or not self._has_opaque_readers
                how = controller.goal.adaptive, can_measure, controller.seed or 0
                watched = controller.observer.watch(self._number, self.entries, self._levels, *how)
                if not retains_graph():
                    self._levels.clear()
            self._latest_pass = task, watched
        if watched is None:
            self.unprobed_pass = task
            return None
        if node is not None and not watched.sampler.has_begun:
            watched.sampler.begin(node, x)
        if (probe := watched.probe) is None and watched.sampler.has_begun:
            self.unprobed_pass = task
        return probe if probe is not None and probe.is_open else None

    def room_for_trials(self, node: Node) -> float:
        """What backward has freed so far, and a fifth of what the step's peak is at least."""
        if self.spare_bytes is not None:
            number = node_number(node)
            spare = (nbytes for first, nbytes in reversed(self.spare_bytes) if first <= number)
            return next(spare, 0.0) / 3  # a trial may hold several
        usage, self._trials = self.usage, self._trials + 1
        if self._trials % (1 + len(usage.own) // _COUNTS_IN_A_PASS) == 0:
            usage.meter.count()
        return usage.peak - usage.meter.most + (usage.peak + 3 * self._largest) / 5

    @functools.cached_property
    def _largest(self) -> int:
        return max((each.size.elements * each.size.itemsize for each in self.entries), default=0)
