"""One forward pass and its backward: gives each packed tensor its width and its seed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.autograd import backward_pass_id, retains_graph, running_node
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_fake
from actnn._torch.modules import module_taking_derivative
from actnn.codec import standardize
from actnn.codec.format import NO_VECTORS, Format, Scheme, Vectors, format_for
from actnn.codec.format_terms import EXACT, NO_AXIS, SCALES
from actnn.codec.layout import GroupSize, Rounding
from actnn.codec.noise import is_capturing, scramble
from actnn.noise.observer import Watched
from actnn.noise.sampling import SAMPLED_POSITIONS, level_of
from actnn.noise.trials import Reach, Trials
from actnn.plan.entry import Entry, Size
from actnn.rules.hazards import Suspicion
from actnn.runtime import derivatives
from actnn.runtime.controller import Controller
from actnn.runtime.offloading import Sender
from actnn.runtime.storages import elements_key, notes_of

_Unpacked = TypeVar("_Unpacked")
_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, and it changes both halves, which the kernels hash apart
_WAITING_STEPS = "forward passes"  # a level that tells apart the passes of a GAN, say


class Settings(NamedTuple):
    """The user's choice of how tensors are kept."""

    group_size: GroupSize | None = None
    rounding: Rounding | None = None
    project: float | None = None
    offload: Any = None  # a flag or None, once the options have been checked
    plan_for: str | None = None
    lazy_logits: bool | None = None
    peak_budget: int | str | None = None
    host_limit: int | None = None  # a size that was given as `offload`

    @property
    def wants_lazy_logits(self) -> bool:
        return self.peak_budget is not None if self.lazy_logits is None else self.lazy_logits

    def is_accelerated(self, device: torch.device) -> bool:
        """Whether to run as on an accelerator, where reading a number means waiting for it."""
        return device.type != "cpu" or self.plan_for not in (None, "cpu")


class PackedCodes(NamedTuple):
    """A tensor's codes."""

    buffer: Tensor
    format: Format
    entry: Entry
    is_shared: bool = False  # an earlier reader of the same elements has packed them


class Step:
    """The autograd graph keeps it alive, through the hooks that `notice` sets."""

    def __init__(self, controller: Controller, opener: int, settings: Settings) -> None:
        self.controller, self.settings = controller, settings
        self.usage = controller.usage_for(opener)
        self.entries: list[Entry] = []
        self.lossy_read = ""  # the key of a lossy tensor that a backward pass has read
        self.sender = Sender(settings.host_limit)
        self.round: Any = None  # of the budget, which lasts for as long as its steps do
        self.holder = _Holder()  # of the rows of exact tensors, until backward frees them
        # While a node's backward is being repeated: the entries to disturb.
        self.is_trial = False
        self.disturbed: Collection[Entry] = ()
        schedule = controller.observer.schedule
        is_watched = controller.is_learning and not controller.is_idle
        # A probe must meet PyTorch's own nodes too, such as a small head's.
        self.notices_all = is_watched and schedule.is_sketch_next(controller.goal.adaptive)
        self.expects_trials = is_watched and schedule.is_measurement_next()
        self._levels: dict[str, Tensor] = {}
        self._suspicions: dict[Suspicion, list[str]] = {}  # and the keys that they concern
        self._number: int | None = None  # among the steps that have packed something
        self._seed, self._thread = 0, threading.get_ident()
        self._latest_pass: tuple[int, Watched | None, derivatives.Taker | None] = -1, None, None

    def next_seed(self) -> int:
        if self._number is None:  # late, so that a pass which packs nothing changes no later noise
            seed, self._number = self.controller.take_stream()
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            rank = torch.distributed.get_rank() if distributed else 0
            self._seed = scramble(seed, rank, self._number)
        seed = self._seed = (self._seed + _SEED_STRIDE) & 0x7FFFFFFFFFFFFFFF
        return seed

    def _waits_for_checks(self, device: torch.device) -> bool:
        """Whether a verdict is read at once, which a CPU can afford, and so can a measured step."""
        return self.expects_trials or not self.settings.is_accelerated(device)

    def runs_checks(self, device: torch.device) -> bool:
        """Whether to test for hazards, as every step does whose verdicts anyone will read."""
        is_read = self.controller.is_learning or not self.settings.is_accelerated(device)
        return is_read and not is_capturing(device)

    def _is_hazard(self, key: str, dense: Tensor, suspicions: Sequence[Suspicion]) -> bool:
        """Return the verdict, or leave it to the samples of this step, which are read later."""
        if not suspicions or is_fake(dense):
            return False
        if self._waits_for_checks(dense.device):
            return any(x.is_confirmed for x in suspicions)
        for each in suspicions:
            self._suspicions.setdefault(each, []).append(key)
        return False

    def width_for(self, key: str, device: torch.device, is_hazard: bool = False) -> int:
        controller = self.controller
        if is_hazard and (self.settings.is_accelerated(device) or self.settings.peak_budget):
            if self.round and key not in controller.tracker.hazards:
                self.round.is_planned = False  # the plan has counted on fewer bytes
            controller.note_hazard(key)
        if is_hazard or key in controller.tracker.hazards:
            self.usage.hazards.add(key)
        return EXACT if is_hazard else controller.width_for(key)

    def add_entry(self, key: str, size: Size, bits: int, dense: Tensor | None) -> Entry:
        self.entries.append(entry := Entry(key, size, bits))
        is_sampled = len(self.entries) in SAMPLED_POSITIONS and self.controller.is_learning
        if is_sampled and dense is not None and not (is_fake(dense) or is_capturing(dense.device)):
            self._levels.setdefault(key, level_of(dense))
        return entry

    def pack(
        self,
        dense: Tensor,
        scheme: Scheme,
        key: str,
        size: Size,
        suspicions: Sequence[Suspicion] = (),
        statistics: Vectors = NO_VECTORS,
        may_share: bool = False,
    ) -> PackedCodes:
        """Pack a tensor at its key's width, or find the codes that it already has.

        Args:
            dense: the values.
            scheme: how they are evened out.
            key: the name under which the controller knows them.
            size: their number and kind.
            suspicions: if one of these is confirmed, they must stay exact.
            statistics: a norm's mean and inverse deviation, if the scheme needs them.
            may_share: whether others may pack the same elements.
        """
        is_hazard = self._is_hazard(key, dense, suspicions)
        bits = self.width_for(key, dense.device, is_hazard)
        if may_share:
            known, elements = notes_of(dense).packed, elements_key(dense)
            if (found := known.get(elements)) and found[0]() is self:
                buffer, format, entry = found[1](), found[2], found[3]
                is_even = statistics is NO_VECTORS or format.scheme == scheme
                is_even &= format.scheme.bounds in (None, scheme.bounds)
                if (
                    buffer is not None
                    and is_even
                    and entry.size.kind >= size.kind
                    and not is_hazard
                ):
                    return PackedCodes(buffer, format, entry, True)
        if scheme.outer == SCALES:
            statistics = standardize.channel_ranges(
                dense, scheme.channels, scheme.inner, scheme.bounds
            )
        format = format_for(scheme, bits, dense.device)
        # The user's groups may be too short to save anything.
        if scheme.group and format.nbytes > dense.nbytes:
            bare = scheme._replace(group=0, outer=NO_AXIS, has_columns=False)
            format = format_for(bare, bits := EXACT, dense.device)
        buffer = format.pack(dense, self.next_seed(), statistics)
        entry = self.add_entry(key, size, bits, dense)
        if may_share:
            known[elements] = weakref.ref(self), weakref.ref(buffer), format, entry
        return PackedCodes(buffer, format, entry)

    def disturb(self, format: Format, buffer: Tensor, entry: Entry) -> tuple[Format, Tensor]:
        """Return the codes as a backward should read them: with more noise, in their trial."""
        if entry not in self.disturbed:
            return format, buffer
        scheme, bits = format.scheme, format.bits
        if bits == EXACT:
            return format.repack(buffer, entry.trial_bits, self._seed)
        if scheme.rounding == "stochastic" and bits > 1 and not format.has_group_widths:
            # Its variance depends on the values, which by now lie on the grid. Use a coarser one.
            return format.repack(buffer, bits - 1, self._seed)
        # Subtracting the dither or not makes a difference with the very variance of the noise.
        rounding: Rounding = "stochastic" if scheme.rounding == "dither" else "dither"
        return format_for(scheme._replace(rounding=rounding), bits, format.device), buffer

    def repeatable(self, unpack: Callable[[], _Unpacked]) -> Callable[[], _Unpacked]:
        """Let trials share one call of the user's unpack hook, which may bear no second one."""
        found: list[_Unpacked] = []

        def get() -> _Unpacked:
            found.extend([] if found else [unpack()])
            return found[0] if self.is_trial else found.pop()

        return get

    def close(self, has_failed: bool) -> None:
        usage = self.usage
        self.sender.close()
        usage.entries += self.entries
        usage.sent += self.sender.sent
        usage.peak = max(usage.peak, self.controller.meter.count())
        if not has_failed:
            self.controller.close_scope(self.entries)

    # ---- Backward

    def notice(self, node: Node, entries: Reach | None, is_ours: bool = True) -> None:
        """Hook a node. `entries` has those that it reads, and is None if it must run only once."""
        node.register_prehook(partial(self._before_node, entries, is_ours))

    @never_compiled
    def _before_node(
        self, entries: Reach | None, is_ours: bool, gradients: Sequence[Tensor | None]
    ) -> None:
        grad = next((x for x in gradients if x is not None), None)
        if grad is None:
            return
        if self._latest_pass[0] != backward_pass_id():
            self._enter_pass(grad)
        _, watched, taker = self._latest_pass
        if lossy := next((x.key for x in entries or () if x.bits != EXACT), ""):
            self.lossy_read = lossy
            if taker:
                raise taker.refusal(lossy)
        if watched is None:
            return
        # PyTorch's nodes are noticed in some steps only, and samples must be alike in all.
        if is_ours and not watched.sampler.has_begun:
            watched.sampler.begin(running_node(), grad)
        if (probe := watched.probe) is not None and probe.is_open:
            probe.watch(running_node())
            if entries is None:  # an error ends here
                probe.errors.pop(probe.number_of(running_node()), None)
            elif probe.measures_noise:
                if self.round and self.round.watcher:  # whose own hook comes after this one
                    self.round.watcher.push()
                # A budget's first step holds least, so it shows the most that errors can cost.
                is_limited = self.round and self.settings.peak_budget
                room = (
                    (self.round.limit - self.round.held) / 8 if is_limited else self.usage.peak / 2
                )
                Trials(probe, running_node(), self._trying, room).run(gradients, entries)

    def _trying(self, is_trial: bool, entries: Collection[Entry]) -> None:
        self.is_trial, self.disturbed = is_trial, entries

    def _enter_pass(self, grad: Tensor) -> None:
        controller, watched = self.controller, None
        controller.visits += 1
        self.usage.backward_has_run = True
        is_real = not (is_fake(grad) or is_capturing(grad.device) or torch.is_grad_enabled())
        if controller.is_learning and self._number is not None and is_real:
            can_measure = self.expects_trials or self.settings.peak_budget is None
            how = controller.goal.adaptive, can_measure, controller.seed or 0
            known = {_WAITING_STEPS: float(min(controller.meter.waiting_steps(), 4))}
            watched = controller.observer.watch(
                self._number, self.entries, self._levels, known, *how
            )
            watched.sampler.add(self._suspicions)
        if not retains_graph():
            self._levels, self._suspicions, self.holder = {}, {}, _Holder()
        taker = module_taking_derivative(self._thread)
        self._latest_pass = (
            backward_pass_id(),
            watched,
            None if taker is None else derivatives.Taker.of(taker),
        )


class _Holder:
    pass
