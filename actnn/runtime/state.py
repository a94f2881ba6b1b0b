"""A controller as plain data, and back. docs/format.md describes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict
from typing import Any

from actnn.codec.format import WIDTHS
from actnn.noise import sketch
from actnn.noise.drift import Drift, Series
from actnn.noise.observer import Result
from actnn.noise.sampling import StepSample
from actnn.noise.schedule import LONGEST_GAP, MeasuringSchedule
from actnn.noise.tracker import Tracker
from actnn.plan.entry import Size
from actnn.plan.estimates import BatchKind, Estimates, Known, Measurement, Sensitivity
from actnn.plan.profiles import Profile, Slot, Strategy
from actnn.plan.widths import DEFAULT_NOISE, Goal
from actnn.rules.table import Kind
from actnn.runtime.budget import Budget
from actnn.runtime.controller import Controller
from actnn.runtime.schema import Items, Maybe, Number, Where, check
from actnn.runtime.step import Settings

VERSION = 2

_COUNT, _PASS = Number(int), Number(int, -64)
_AMOUNT, _REAL = Number(float, 0, 1e100), Number(float, -1e100, 1e100)
_SCHEDULE = dict.fromkeys(("passes", "due", "latest", "measurements", "failures"), _COUNT)
_SCHEDULE["measurements"] = Number(int, -(2**62))  # failures could once take it below 0
_TENSORS = Items((_AMOUNT, _AMOUNT, _AMOUNT, _COUNT, _COUNT), is_dict=True)
_SIZE = Number(int, 1), Where(_COUNT, (2, 4).__contains__), Number(int, 0, max(Kind))
SIZES, _LEVELS = Items(_SIZE, is_dict=True), Items(Number(float, -2000, 2000), is_dict=True)
_WIDTHS = Items(Where(_COUNT, WIDTHS.__contains__), is_dict=True)
_MEASUREMENT = {
    "backward_pass": _COUNT,
    "step": _COUNT,
    "sketch": Where(
        Items(_REAL), lambda x: not x or (len(x) == sketch.SIZE and math.hypot(*x) > 1e-60)
    ),
    "variances": Items(_AMOUNT, is_dict=True),
    "sensitivities": Maybe(Items((_AMOUNT,) * 3, is_dict=True)),
}
_BYTES, _SECONDS = Number(int, -(2**62), 2**62), Number(float, 0, 1e15)
_STRATEGY = (
    str,
    _COUNT,
    *[_BYTES] * 3,
    _SECONDS,
    _SECONDS,
    SIZES,
    SIZES,
    _COUNT,
    bool,
    _COUNT,
    Number(float, 1, 1e15),
    _COUNT,
)
_SLOT = {
    "block": str,
    "turn": _COUNT,
    "signature": _COUNT,
    "input_bytes": _COUNT,
    "choice": _COUNT,
    "strategies": Where(Items(_STRATEGY), bool),
}
_SLOT |= dict.fromkeys(("before", "in_forward", "in_backward", "in_trials"), _BYTES)
_PROFILE = {"kind": str, "extent": Items(_BYTES), "signature": _COUNT, "slots": Items(_SLOT)}
_PROFILE |= {
    "head": (_BYTES, _BYTES),
    "has_retained": bool,
    **dict.fromkeys(("after", "reserve", "margin", "watches"), _BYTES),
}
_SERIES = {"count": _COUNT, "mean": _REAL, "deviation": _AMOUNT, "latest": _REAL, "anchor": _REAL}
_TRACKING = {
    "schedule": {"extra": _COUNT, "aim": _PASS, "debt": _COUNT, "sketches_until": _COUNT},
    "kinds": Items(
        {
            "number": _COUNT,
            "levels": _LEVELS,
            "tensors": _TENSORS,
            "latest_pass": _COUNT,
            "gap": _PASS,
        }
    ),
    "expected": Items(_COUNT),
    "jumped_at": _PASS,
    "drift": dict.fromkeys(("elements", "gradient_size", "spread"), _SERIES)
    | {"scale": _REAL, "gradients": Items(_REAL)},
    "samples": Items(((_COUNT, _REAL, _LEVELS, _REAL, Items(_REAL), Items(str)), bool)),
    "odd_levels": _LEVELS,
    "odd_pass": _COUNT,
    "is_unsettled": bool,
    "lacks_memory": bool,
    "hazards": Items(_COUNT, is_dict=True),
}
_FLAT = "odd_levels", "odd_pass", "is_unsettled", "lacks_memory", "hazards"
_STATE = {
    "version": _COUNT,
    "goal": {
        "bits": Maybe(Number(float, 1, 8)),
        "adaptive": bool,
        "max_noise": Maybe(Number(float, 0, math.inf)),
    },
    "seed": Maybe(Number(int, -(2**63), 2**64)),
    "steps": _COUNT,
    "schedule": _SCHEDULE,
    "waiting": Items(_MEASUREMENT),
    "tensors": _TENSORS,
    "spread": (Number(float, -1e-6, 2.000001), _AMOUNT, _COUNT),
    "recent": Items(Where(_MEASUREMENT, lambda x: x["sketch"])),
    "turn": _COUNT,
    "sizes": SIZES,
    "widths": _WIDTHS,
    "is_plan_stale": bool,
    "rounds": _COUNT,
    "profiles": Items(_PROFILE),
}
# States of earlier releases lack these.
_OPTIONAL = {
    "is_frozen": bool,
    "widest_hidden": _COUNT,
    "usual_length": _AMOUNT,
    "tracking": _TRACKING,
}


def plain_sizes(sizes: dict[str, Size]) -> dict[str, list[int]]:
    return {key: list(map(int, size)) for key, size in sizes.items()}


def sizes_from(plain: dict[str, list[int]]) -> dict[str, Size]:
    return {key: Size(n, each, Kind(kind)) for key, (n, each, kind) in plain.items()}


def _plain_tensors(tensors: dict[str, Known]) -> dict[str, list[float]]:
    return {key: [*each[0], *each[1:]] for key, each in tensors.items()}


def _tensors(plain: dict[str, list[Any]]) -> dict[str, Known]:
    return {key: Known(Sensitivity(*x[:3]), *x[3:]) for key, x in plain.items()}


def _tracking(tracker: Tracker) -> dict[str, Any]:
    estimates, schedule = tracker.estimates, asdict(tracker.observer.schedule)
    return {
        "schedule": {name: x for name, x in schedule.items() if name not in _SCHEDULE},
        "kinds": [vars(x) | {"tensors": _plain_tensors(x.tensors)} for x in estimates.kinds],
        "expected": estimates.expected,
        "jumped_at": estimates.jumped_at,
        "drift": asdict(tracker.drift),
        "samples": [
            [[*x.sample], x.ran_out_of_memory] for x in tracker.observer.waiting() if x.sample
        ],
        **{name: getattr(tracker, name) for name in _FLAT},
    }


def _with_sizes(convert: Callable[[Any], Any], strategy: Iterable[Any]) -> list[Any]:
    return [convert(x) if isinstance(x, dict) else x for x in strategy]


def _plain_profile(profile: Profile) -> dict[str, Any]:
    slots = [
        vars(slot) | {"strategies": [_with_sizes(plain_sizes, x) for x in slot.strategies]}
        for slot in profile.slots
    ]
    return vars(profile) | {"slots": slots, "head": [*profile.head]}


def _profile(plain: dict[str, Any]) -> Profile:
    slots = [
        Slot(
            **slot
            | {"strategies": [Strategy(*_with_sizes(sizes_from, x)) for x in slot["strategies"]]}
        )
        for slot in plain["slots"]
    ]
    fields: dict[str, Any] = plain | {"slots": slots, "head": tuple(plain["head"])}
    return Profile(**fields)


def load_budget(budget: Budget, state: Mapping[str, Any], goal: Goal) -> None:
    """Under another goal a block has other strategies, so the profiles do not carry over."""
    is_alike = Goal(**state["goal"]) == goal and budget.is_on
    budget.restore(
        [*map(_profile, deepcopy(state["profiles"]))] if is_alike else [], state["rounds"]
    )


def state_of(controller: Controller, budget: Budget) -> dict[str, Any]:
    estimates, observer = controller.estimates, controller.observer
    state = {
        "version": VERSION,
        "goal": controller.goal._asdict(),
        "seed": controller.seed,
        "steps": controller.steps,
        "schedule": {name: getattr(observer.schedule, name) for name in _SCHEDULE},
        "waiting": [x.measurement._asdict() for x in observer.waiting() if x.measurement],
        "tensors": _plain_tensors(estimates.tensors),
        "spread": [estimates.spread, estimates.noise_in_spread, estimates.pairs],
        "recent": [x._asdict() for x in estimates.recent],
        "turn": estimates.turn,
        "sizes": plain_sizes(controller.sizes),
        "widths": controller.widths,
        "is_plan_stale": controller.is_plan_stale,
        "rounds": budget.rounds,
        "profiles": [*map(_plain_profile, budget.profiles)],
    }
    tracking = _tracking(controller.tracker)
    optional = {
        "is_frozen": controller.is_frozen,
        "widest_hidden": controller.widest_hidden,
        "usual_length": estimates.usual_length,
        "tracking": tracking != _tracking(Tracker()) and tracking,
    }
    return deepcopy(state | {name: value for name, value in optional.items() if value})


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Its plans were for another planner, and are made anew. A cap on held bytes is gone."""
    goal, previous = dict(state["goal"]), state["previous"]
    if goal.pop("budget") is not None and goal["max_noise"] is None:
        goal["max_noise"] = DEFAULT_NOISE
    new = {
        "goal": goal,
        "recent": [previous] if previous else [],
        "turn": 0,
        "rounds": state["steps"],
        "profiles": [],
    }
    if tracking := state.get("tracking"):  # its samples name no hazards
        samples: Any = [[[*sample, []], *rest] for sample, *rest in tracking["samples"]]
        new["tracking"] = {**tracking, "samples": samples}
    return {**state, **new, "version": VERSION}


def settings_from(state: Mapping[str, Any]) -> Settings:
    """Return the options of a pickled Compressor. In version 1, not offloading was the default."""
    settings = {name: x for name, x in state["form"].items() if name in Settings._fields}
    return Settings(
        **settings | ({"offload": settings.get("offload") or None} if state["version"] == 1 else {})
    )


def checked(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a stored state in the present version, or raise ValueError if it is damaged."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ValueError(
            f"this actnn reads Compressor states of versions 1 to {VERSION}, not {version!r}"
        )
    try:
        state = _from_version_1(state) if version == 1 else state
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"this Compressor state is damaged: it lacks {error}") from None
    known = _STATE | {name: each for name, each in _OPTIONAL.items() if name in state}
    try:
        check({name: state[name] for name in known if name in state}, known, "state")
        _check_agreement(state)
    except ValueError as error:
        raise ValueError(f"this Compressor state is damaged: {error}") from None
    return state


def controller_from(state: Mapping[str, Any], goal: Goal | None = None) -> Controller:
    """What was learnt of the model carries over to another `goal`; the widths do not."""
    return _read(deepcopy(dict(state)), goal or Goal(**state["goal"]))


def _check_agreement(state: Mapping[str, Any]) -> None:
    goal, passes = Goal(**state["goal"]), state["schedule"]["passes"]
    if goal.bits is not None and any(bits > 8 for bits in state["widths"].values()):
        raise ValueError("with bits, no width can be above 8")
    if any(each["backward_pass"] >= passes for each in state["waiting"]):
        raise ValueError("a measurement is of a backward pass that is yet to come")
    if state["schedule"]["due"] > passes + LONGEST_GAP:
        raise ValueError("the next measurement would never come")


def _read_tracker(state: dict[str, Any]) -> Tracker:
    tracking = state.get("tracking") or _tracking(Tracker())
    estimates = Estimates(_tensors(state["tensors"]), *state["spread"])
    estimates.recent, estimates.turn = [Measurement(**x) for x in state["recent"]], state["turn"]
    estimates.usual_length = state.get("usual_length", 0.0)
    estimates.kinds = [
        BatchKind(**x | {"tensors": _tensors(x["tensors"])}) for x in tracking["kinds"]
    ]
    estimates.expected, estimates.jumped_at = tracking["expected"], tracking["jumped_at"]
    parts: dict[str, Any] = {
        k: Series(**x) if isinstance(x, Mapping) else x for k, x in tracking["drift"].items()
    }
    tracker = Tracker(estimates, drift=Drift(**parts), **{name: tracking[name] for name in _FLAT})
    tracker.observer.schedule = MeasuringSchedule(**state["schedule"], **tracking["schedule"])
    measurements = {each["backward_pass"]: Measurement(**each) for each in state["waiting"]}
    results = {number: Result(number, None, each) for number, each in measurements.items()}
    for sample, lacked_memory in tracking["samples"]:
        results[sample[0]] = Result(
            sample[0], StepSample(*sample), measurements.get(sample[0]), lacked_memory
        )
    tracker.observer.restore([results[number] for number in sorted(results)])
    return tracker


def _read(state: dict[str, Any], goal: Goal) -> Controller:
    controller = Controller(goal)
    controller.seed, controller.steps = state["seed"], state["steps"]
    controller.is_frozen, controller.tracker = state.get("is_frozen", False), _read_tracker(state)
    controller.sizes, controller.widest_hidden = (
        sizes_from(state["sizes"]),
        state.get("widest_hidden", 0),
    )
    if Goal(**state["goal"]) == goal:
        controller.widths, controller.is_plan_stale = state["widths"], state["is_plan_stale"]
    return controller
