"""Keeps steps within `peak_budget`, and measures their peak with or without one."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actnn._torch.dispatch import is_faking
from actnn.codec.autocast import has_autocast
from actnn.codec.noise import is_capturing
from actnn.plan.profiles import (
    AIM,
    Plan,
    Profile,
    Strategy,
    Widths,
    cost_of,
    plan_for,
    safest_strategy,
)
from actnn.runtime.controller import Controller
from actnn.runtime.free_memory import host_room_for, room_on
from actnn.runtime.rounds import Round
from actnn.runtime.step import Settings
from actnn.runtime.tensors import tensors_in
from actnn.runtime.watching import Watcher, withdraw_idle_watchers
from actnn.runtime.weights import local_bytes

PROMISE = 1.02  # a step may pass the budget by so much
_MUCH_WORSE = 1.25
_TRIALS_MODELLED = 1.05  # a peak with trials that have not run may be too high by so much
_FIRST_AIM = 0.9  # of the budget, for a plan that no measured step has confirmed
_WATCH_PERIOD, _FIRST_WATCHES = 128, (2, 18)  # in rounds; the first is inflated by measuring noise
_MOST_PROFILES = 24
_ALERT_ROUNDS = 20  # are watched after a surprise, which may come again only now and then
_MOST_PLANS_WATCHED = 4  # in a row, since two plans can each be the best by the other's residuals
_AFTER_RUNNING_OUT, _NOTABLE_CHANGE = 0.8, 0.05


def in_units(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.3g} MiB"


def _described(module: nn.Module, args: Any, kwargs: Any) -> tuple[str, list[int]]:
    """Return what tells one path through a model from another, and what tells its size."""
    given = [*args, *kwargs.values()]
    # A batch may be an object, such as a dataclass.
    fields = [getattr(x, "__dict__", None) for x in given if not isinstance(x, (Tensor, nn.Module))]
    tensors = [x for x in tensors_in([given, fields]) if not x.is_nested]
    flags = [x for x in given if x is None or type(x) is bool]
    ranks = [x.dim() for x in tensors]
    kind = f"{type(module).__name__} {module.training} {[*kwargs]} {flags} {ranks}"
    return kind, [
        *(size for x in tensors for size in x.shape),
        *(x for x in given if type(x) is int),
    ]


class Budget:
    """One compressor's profiles and plans."""

    def __init__(self, settings: Settings, controller: Controller) -> None:
        self._settings, self.controller = settings, controller
        self.is_on = settings.peak_budget is not None
        self.limit: float = (
            settings.peak_budget if isinstance(settings.peak_budget, int) else math.inf
        )
        self.profiles: list[Profile] = []
        self.rounds = 0
        self.has_compiled_blocks = False
        self.blocks: dict[str, str] = {}  # the class of each block of the model
        self.peak: int | None = None  # of the latest watched round
        self.plain_peak: int | None = None  # modelled from that round
        self.timeline: list[tuple[str, int]] = []
        self._plans: dict[int, tuple[object, Plan]] = {}
        self._round: Callable[[], Round | None] = lambda: None
        self._cause, self._caution, self._worst_warned = "", 1.0, 0.0
        self._is_in_backward = False
        self._alert_until = self._safest_until = 0  # in rounds
        self._host_limit = math.inf
        self._allocator_start: tuple[int, int] | None = None

    def widths(self) -> Widths:
        return self.controller.width_for

    def restore(self, profiles: list[Profile], rounds: int) -> None:
        self.profiles, self.rounds, self._plans = profiles, rounds, {}

    def open_round(self) -> Round | None:
        found = self._round()
        return None if found is None or found.has_backward_begun else found

    def round_for(self, module: nn.Module, args: Any, kwargs: Any, is_measured: bool) -> Round:
        """Return the round of a forward pass: that of earlier ones, if they await backward."""
        if found := self.open_round():
            return found
        if (last := self._round()) and last.watcher:
            last.watcher.is_waiting = False
        withdraw_idle_watchers()
        kind, extent = _described(module, args, kwargs)
        weights = (
            [] if isinstance(self._settings.peak_budget, int | None) else [*module.parameters()]
        )
        devices = (x.device for x in (*tensors_in([args, kwargs]), *weights))
        device = next((x for x in devices if x.type not in ("cpu", "meta")), torch.device("cpu"))
        kind += " under autocast" * has_autocast(device)
        if self._is_in_backward:  # the last one has never ended
            self.note_failure()
        if isinstance(self._settings.peak_budget, str) and not is_capturing(device):
            # FSDP2's CPU offload keeps the gradients on the host, with the weights.
            trained = (x for x in weights if x.requires_grad and x.device == device)
            missing = local_bytes(x for x in trained if x.grad is None)
            self._follow(*room_on(device, self._settings.peak_budget, missing))
        self._host_limit = self._settings.host_limit or host_room_for(device)
        found = Round(self, kind, extent, device)
        self._round, found.is_measured = weakref.ref(found), is_measured
        if self._is_watched(kind, extent) and not is_capturing(device):
            found.watcher = Watcher(device, not self._settings.is_accelerated(device))
        self._allocator_start = _allocator_counts(device) if self.is_on or found.watcher else None
        return found

    def _is_watched(self, kind: str, extent: list[int]) -> bool:
        if self.controller.is_rehearsal:
            return False
        if not self.is_on:
            return self.rounds in _FIRST_WATCHES or (self.rounds + 1) % _WATCH_PERIOD == 0
        profile = next(iter(self._candidates(kind, extent)), None)
        if profile is None or self.rounds < self._alert_until or self.rounds % _WATCH_PERIOD == 0:
            return True
        if profile.watches >= _MOST_PLANS_WATCHED or not profile.is_filled_by(extent):
            return False
        return not profile.watches or self._plan(profile).is_new

    def _candidates(self, kind: str, extent: list[int]) -> list[Profile]:
        found = [x for x in self.profiles if x.serves(kind, extent)]
        return sorted(found, key=lambda x: math.prod(x.extent))

    def _follow(self, room: int, cause: str) -> None:
        room, self._cause = round(room * self._caution), f" (it follows from {cause})"
        if not (1 - _NOTABLE_CHANGE) * room <= self.limit <= room:
            self.limit = round((1 - _NOTABLE_CHANGE / 2) * room)

    def note_failure(self) -> None:
        """A step has run out of memory, or its backward pass has raised."""
        self._caution *= _AFTER_RUNNING_OUT
        self._is_in_backward = False

    def begin_backward(self) -> None:
        self._is_in_backward = True

    def plan_for(self, current: Round, signature: int) -> tuple[Profile | None, Plan | None]:
        """Return the profile for a round whose first block has this signature, and its plan."""
        candidates = self._candidates(current.kind, current.extent) if self.is_on else []
        profile = next((x for x in candidates if x.signature == signature), None)
        is_trusted = self.rounds >= self._safest_until
        return profile, self._plan(profile) if profile and is_trusted else None

    def _plan(self, profile: Profile) -> Plan:
        controller = self.controller
        key = self.limit, controller.revision, controller.is_learning or controller.is_rehearsal
        known = self._plans.get(id(profile))
        if known is None or not (known[0] == key or controller.is_rehearsal):
            costs = profile.costs(controller.width_for, key[2])
            within = partial(
                plan_for,
                profile,
                costs,
                offload=self._settings.offload,
                host_limit=self._host_limit,
            )
            plan = within(AIM * self.limit)
            # Trials have been seen only under the safest strategies, and compiled code never is.
            if self.has_compiled_blocks or (controller.is_learning and not profile.watches):
                cautious = within(_FIRST_AIM * self.limit, offload=self._settings.offload or False)
                is_sliced = any(x.slices_forward for _, x, _ in cautious.strategies.values())
                plan = plan if cautious.least_peak or is_sliced else cautious
            known = self._plans[id(profile)] = key, plan
        return known[1]

    def safest(self, block: str, strategies: Sequence[Strategy], position: int) -> Strategy:
        """Return the strategy for a block that no plan covers."""
        costs = [
            cost_of(strategy, block, self.widths(), self.controller.is_learning)
            for strategy in strategies
        ]
        blocks = max(2, len(self.blocks)), max(1, len(self.blocks) - position)
        return safest_strategy(
            strategies, costs, blocks, self.limit, self._settings.offload, self._host_limit
        )

    def end_round(self, current: Round, goes_on: bool) -> None:
        """Take in what a round has measured. It goes on if backward has retained its graph."""
        self._is_in_backward = False
        if self.controller.is_rehearsal:
            return
        self.rounds += not goes_on
        by_allocator = self._allocator_peak(current.device)
        if current.watcher is None:
            if self.is_on:
                self._check_unwatched(current, by_allocator)
            return
        self.timeline = current.timeline
        stretch, watched = max(current.timeline, key=lambda each: each[1])
        self.peak = max(watched, by_allocator)
        before, after = self.controller.usage.before_and_after()
        self.plain_peak = max(self.peak, current.after + current.held + before - after)
        if not self.is_on:
            return
        profile = self._update_profile(current, self.peak - watched)
        is_over = self.peak > PROMISE * self.limit
        least = self._plan(profile).least_peak + profile.margin * bool(
            self._plan(profile).least_peak
        )
        is_first = self.rounds == 1 and not goes_on and isinstance(self._settings.peak_budget, int)
        will_be_over = bool(current.untried) and least > _TRIALS_MODELLED * PROMISE * self.limit
        if is_first and least and (is_over or will_be_over):  # `least` is 0 if a plan fits
            raise RuntimeError(
                f"peak_budget={in_units(self.limit)} cannot be kept: the least peak of this step "
                f"is {in_units(max(least, self.peak))}, at {stretch}. Raise peak_budget to that, "
                "or use a smaller batch."
            )
        if is_over:
            self._warn(self.peak, stretch, current, least)

    def _check_unwatched(self, current: Round, by_allocator: int) -> None:
        """If a round has left its plan, its blocks are known, and on CUDA perhaps its peak."""
        peaks = [x.below + max(x.cost.forward_peak, x.cost.backward_peak) for x in current.visits]
        is_over = max([by_allocator, *peaks]) > PROMISE * self.limit
        profile = current.profile if current.is_planned else None
        if is_over or profile is None or (current.has_retained and not profile.has_retained):
            self._alert_until = self.rounds + _ALERT_ROUNDS
        if by_allocator > PROMISE * self.limit:
            self._warn(by_allocator, "a step that was not watched closely", current, 0)
        elif is_over:
            self._warn(max(peaks), "its blocks alone, in a pass that was not foreseen", current, 0)
        if is_over:
            self._safest_until = self._alert_until

    def _update_profile(self, current: Round, unseen: int) -> Profile:
        slots = [x.slot for x in current.visits]
        if (profile := current.profile) is None:
            profile = current.profile = Profile(
                current.kind, current.extent, slots[0].signature if slots else 0
            )
            self.profiles = [*self.profiles[1 - _MOST_PROFILES :], profile]
        is_whole = current.extent == profile.extent and len(slots) >= len(profile.slots)
        size = profile.size
        profile.merge(slots)
        profile.has_retained |= current.has_retained
        profile.after = (
            current.after
            if is_whole and not profile.watches and current.is_measured
            else max(profile.after, current.after)
        )
        profile.head = max(profile.head[0], current.head[0]), max(profile.head[1], current.head[1])
        profile.margin = max(profile.margin, unseen)
        if profile.size > size or (self.peak or 0) > self.limit:  # the surprise has come again
            self._alert_until = self._safest_until = 0
        is_over = (
            (self.peak or 0) > self.limit
            and current.plan is not None
            and not current.plan.least_peak
        )
        if is_over and profile.size == size and current.extent != profile.extent:
            # A smaller batch leaves the slots as they are, so nothing else would learn of it.
            profile.margin += round((self.peak or 0) - AIM * self.limit)
        profile.watches = profile.watches + 1 if current.is_planned and not is_over else 0
        # A layer that was dropped this time may run the next time, with its safest strategy.
        least = {
            self.blocks.get(x.block): min(
                strategy.held for strategy in x.strategies if not strategy.sent
            )
            for x in profile.slots
        }
        absent = self.blocks.keys() - {x.block for x in profile.slots}
        profile.reserve = sum(least.get(self.blocks[name], 0) for name in absent)
        self._plans = {
            key: x
            for key, x in self._plans.items()
            if key in map(id, self.profiles) and key != id(profile)
        }
        return profile

    def _allocator_peak(self, device: torch.device) -> int:
        """Return the round's peak if it has set a record of CUDA's allocator, and otherwise 0.

        Resetting that record would spoil the user's own statistics. Gradients that the round has
        left behind are taken off.
        """
        if self._allocator_start is None or (now := _allocator_counts(device)) is None:
            return 0
        (start, record), (end, new_record) = self._allocator_start, now
        return new_record - max(start, end) if new_record > record else 0

    def _warn(self, peak: float, stretch: str, current: Round, least: int) -> None:
        if peak / self.limit > _MUCH_WORSE * self._worst_warned:
            self._worst_warned = peak / self.limit
            remedy = (
                f"The least that such a batch needs is {in_units(least)}: raise peak_budget, or "
                "use smaller batches."
                if least > self.limit
                else "The next steps are planned for it."
            )
            warnings.warn(
                f"a step took {in_units(peak)}, at {stretch}, which passes peak_budget="
                f"{in_units(self.limit)}{self._cause}. {remedy}",
                stacklevel=2,
            )

    def warn_of_whole_logits(self, operator: str, nbytes: int, held: int) -> None:
        if (
            held + nbytes > PROMISE * self.limit
            and nbytes / self.limit > _MUCH_WORSE * self._worst_warned
        ):
            self._worst_warned = nbytes / self.limit
            warnings.warn(
                f"{operator} needs the logits whole, which takes about {in_units(nbytes)} and "
                f"passes peak_budget={in_units(self.limit)}. Apply it to fewer tokens, or raise "
                "peak_budget.",
                stacklevel=2,
            )


def _allocator_counts(device: torch.device) -> tuple[int, int] | None:
    """Return the bytes in use and their record. The host keeps both, so nothing waits."""
    if device.type != "cuda" or is_faking():
        return None
    counts = torch.cuda.memory_stats_as_nested_dict(device).get("allocated_bytes", {}).get("all")
    return counts and (counts["current"], counts["peak"])
