"""`PeakBudget`: a compressor's limit, and the plans that keep to it."""

from __future__ import annotations

import math
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from actnn._torch.autograd import OwnHook, notes_on, retains_graph
from actnn.codec.columns import spent_bits
from actnn.codec.format import EXACT
from actnn.plan import peak
from actnn.plan.footprints import Footprint
from actnn.plan.peak import Option
from actnn.run.controller import Controller
from actnn.run.peak.blocks import blocks_in
from actnn.run.peak.forecasts import Forecasts, Profile
from actnn.run.weights import ADAM_STATES, local_bytes
from actnn.saved.entry import Size

AUTO = "auto"
USABLE = 0.97  # the rest is for the allocator's rounding, and for errors of the model
_UNFRAGMENTED = 0.9
_LEEWAY = 1.05  # another budget is traced in other ways, which tells slightly other figures
_MOST_PLANS = 64
_RANGE_BITS = 8 * Size(1, 4).bytes_at(0)  # which a footprint adds


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu" or "SC_AVPHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        raise ValueError(f'peak_budget="auto" cannot tell what is free on {device}; give a size')
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _automatic_limit(model: nn.Module, device: torch.device) -> int:
    trained = [x for x in model.parameters() if x.requires_grad]
    to_come = ADAM_STATES * local_bytes(trained) + local_bytes(x for x in trained if x.grad is None)
    return max(1, round(_UNFRAGMENTED * (free_bytes(device) - to_come)))


class Plan(NamedTuple):
    options: dict[str, Option]  # by the name of the stretch
    peaks: dict[str, int]  # likewise, above what earlier passes hold
    peak: int
    peak_at: str
    held: int


class Waiting:
    """A pass whose graph holds memory. The graph holds this too, and nothing else does."""

    def __init__(self, kind: str, held: int, least_held: int) -> None:
        self.kind, self.held, self.least_held = kind, held, least_held


class PeakBudget:
    is_compiled = False  # then one plan serves all sizes, and no replay is lean or sliced
    only_traces: peak.Way | None = None  # for an estimate: all runs that way, and need not fit

    def __init__(self, limit: int | str, may_keep_logits: bool) -> None:
        self.limit = 0 if limit == AUTO else int(limit)
        self.forecasts, self.may_keep_logits = Forecasts(), may_keep_logits
        self._blocks: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]]
        self._blocks = weakref.WeakKeyDictionary()
        self._waiting: list[weakref.ref[Waiting]] = []
        self._plans: dict[Any, Plan] = {}
        self.latest_plans: dict[tuple[str, int], Plan] = {}  # by kind, and place in the round
        self._planned_for: object = None
        self._gradients: dict[str, int] = {}  # the bytes that compiled code holds in a stretch
        self._warned_of: set[str] = set()

    def blocks_of(self, model: nn.Module) -> weakref.WeakSet[nn.Module]:
        if model not in self._blocks:
            self._blocks[model] = weakref.WeakSet(blocks_in(model))
        return self._blocks[model]

    def settle_limit(self, model: nn.Module, device: torch.device) -> None:
        """At the first pass, when the model is on its device."""
        self.limit = self.limit or _automatic_limit(model, device)

    # ---- Earlier passes

    def waiting(self) -> list[Waiting]:
        found = [each for reference in self._waiting if (each := reference())]
        self._waiting = [*map(weakref.ref, found)]
        return found

    def room(self) -> float:
        return USABLE * self.limit - sum(each.held for each in self.waiting())

    def await_backward(self, results: Sequence[Tensor], waiting: Waiting) -> None:
        self._waiting.append(weakref.ref(waiting))
        for node in {x.grad_fn for x in results if x.grad_fn is not None}:
            notes_on(node)[Waiting] = waiting
            node.register_prehook(OwnHook(_note_backward, weakref.ref(self), weakref.ref(waiting)))

    def note_backward(self, waiting: Waiting) -> None:
        if waiting in (found := self.waiting()):
            self.forecasts.rounds.append([each.kind for each in found])
            if not retains_graph():
                self._waiting.remove(weakref.ref(waiting))

    # ---- Plans

    def _choices(self, footprints: Sequence[Footprint], controller: Controller) -> peak.Choices:
        def width(key: str) -> Any:
            bits = controller.planned(key)
            return spent_bits(bits) - _RANGE_BITS if self.is_compiled and bits != EXACT else bits

        def options(footprint: Footprint) -> list[Option]:
            found = footprint.options(width, self.may_keep_logits or not footprint.has_logits)
            if not self.is_compiled:
                return found
            more = self._gradients.get(footprint.name, 0)
            return [x._replace(peak=x.peak + more) for x in found if not x.thrift]

        return [*map(options, footprints)]

    def plan_for(
        self, profile: Profile, controller: Controller, ran: Mapping[str, Option] | None = None
    ) -> Plan | None:
        """None until a backward has shown how many passes come before one.

        `ran` has the ways of the stretches that are over, if the pass is under way.
        """
        if (later := self.forecasts.after(len(self.waiting()), profile)) is None:
            return None
        if controller.widths != self._planned_for or len(self._plans) > _MOST_PLANS:
            self._plans, self._planned_for = {}, dict(controller.widths)
        if (key := (self.room(), bool(ran), profile, *later)) not in self._plans:
            footprints = [x for each in (profile, *later) for x in each.footprints]
            choices = [*self._choices(footprints, controller)]
            for nth, each in enumerate(profile.footprints):
                if ran and each.name in ran:
                    choices[nth] = [peak.nearest(choices[nth], ran[each.name])]
            if (chosen := peak.quickest(choices, self.room())) is None:
                least = peak.least_peak(choices)
                chosen = peak.quickest(choices, least)
                if not (ran or self.waiting()) and self._is_over(least):
                    self.warn("size", f"{self._problem(least)}. Training goes on at that peak.")
            assert chosen is not None
            self._plans[key] = self.described(profile, chosen[: len(profile.footprints)])
        self.latest_plans[profile.signature.kind, len(self.waiting())] = self._plans[key]
        return self._plans[key]

    def note_compiled(self) -> None:
        if not self.is_compiled:
            self.is_compiled, self._plans, self.latest_plans = True, {}, {}

    def note_gradients(self, by_stretch: Iterable[tuple[str, int]]) -> None:
        for name, nbytes in by_stretch:
            if nbytes > self._gradients.get(name, 0):
                self._gradients[name], self._plans = nbytes, {}

    def is_block(self, module: nn.Module) -> bool:
        """Of any model that has run."""
        return any(module in each for each in self._blocks.values())

    def described(self, profile: Profile, chosen: Sequence[Option]) -> Plan:
        names, peaks = [*profile.by_name], peak.likely_peaks_of(chosen) or [0]
        held = peak.peaks_of([*chosen, Option(peak.Way.PACK, 0, 0, 0)])[-1]
        before = sum(each.held for each in self.waiting())
        at = names[peaks.index(max(peaks))] if names else ""
        options = dict(zip(names, chosen, strict=True))
        return Plan(options, dict(zip(names, peaks, strict=False)), before + max(peaks), at, held)

    def check(self, profile: Profile, controller: Controller, may_raise: bool) -> None:
        """Of a pass that has just been traced."""
        choices = self._choices(profile.footprints, controller)
        # The next step's plan can make earlier passes hold less.
        spare = sum(each.held - each.least_held for each in self.waiting())
        if may_raise and self._is_over((least := peak.least_peak(choices)) - spare):
            self.forecasts.forget(profile)
            raise RuntimeError(self._problem(least - spare))
        if any(each.is_checkpointed for each in profile.footprints):
            self._advise_on_checkpoints(profile, choices, controller)

    def waiting_of(self, profile: Profile, plan: Plan, controller: Controller) -> Waiting:
        if plan.peak > _LEEWAY * self.limit and not self.waiting():
            self.warn(
                "guess",
                f"a step has needed about {plan.peak} bytes, more than peak_budget={self.limit}. "
                "Later steps of its size are planned from what it has shown.",
            )
        elif plan.peak > self.limit and self.waiting():
            self.warn(
                "passes",
                f"a step has passed peak_budget={self.limit} bytes, because it has more or larger "
                "forward passes than those before it. Later steps allow for that.",
            )
        if profile.least_held is None:
            choices = self._choices(profile.footprints, controller)
            profile.least_held = sum(min(x.held for x in each) for each in choices)
        return Waiting(profile.signature.kind, plan.held, min(plan.held, profile.least_held))

    def _is_over(self, needed: int) -> bool:
        """The plan that needs least may use up the margin."""
        return needed > self.room() + (1 - USABLE) * self.limit

    def _problem(self, least: int) -> str:
        needed = math.ceil(_LEEWAY * (self.limit + (least - self.room()) / USABLE))
        return (
            f"peak_budget={self.limit} bytes cannot be met: this step needs peak_budget={needed} "
            f"({needed / 2**20:.1f} MiB). Raise the budget or use a smaller batch"
        )

    def _advise_on_checkpoints(
        self, profile: Profile, choices: peak.Choices, controller: Controller
    ) -> None:
        without = [
            replace(x, is_checkpointed=False, packed=None, may_recompute=True)
            if x.is_checkpointed
            else x
            for x in profile.footprints
        ]
        plans = (
            peak.quickest(x, self.room()) for x in (choices, self._choices(without, controller))
        )
        plain = sum(each.plain_seconds for each in without)
        now, then = (plain + sum(x.seconds for x in each or ()) for each in plans)
        self.warn(
            "checkpoints",
            "this model has checkpoints of its own, which peak_budget leaves as they are. Without "
            f"them a step would take about {max(0, 1 - then / now):.0%} less time, by actnn's "
            "model. (TRL and PEFT's k-bit preparation turn them on unasked.)",
        )

    def warn(self, subject: str, text: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            warnings.warn(text, stacklevel=2)


def _note_backward(budget: weakref.ref[PeakBudget], waiting: weakref.ref[Waiting], _: Any) -> None:
    if (live := budget()) is not None and (each := waiting()) is not None:
        live.note_backward(each)
