"""A controller as plain data, and back. docs/format.md describes it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from typing import Any

from actnn.codec.format import WIDTHS
from actnn.noise import sketch
from actnn.noise.drift import Drift, Series
from actnn.noise.observer import Result
from actnn.noise.sampling import Sample
from actnn.noise.schedule import LONGEST_GAP, Schedule
from actnn.noise.tracker import Tracker
from actnn.plan.estimates import BatchKind, Estimates, Known, Measurement, Sensitivity
from actnn.plan.widths import Goal
from actnn.run.budget import Forecast
from actnn.run.controller import Controller
from actnn.run.schema import Items, Maybe, Number, Where, check
from actnn.saved.entry import Size
from actnn.tape import Kind

VERSION = 1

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
_FORECAST = {"sizes": SIZES, "first_elements": _COUNT, "other_bytes": _COUNT, "widths": _WIDTHS}
_FORECAST_WITH_SIZE = Where(_FORECAST, lambda x: x["first_elements"] or not x["sizes"])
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
    "samples": Items(((_COUNT, _REAL, _LEVELS, _REAL, Items(_REAL)), bool)),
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
        "budget": Maybe(Number(int, 1, math.inf)),
    },
    "seed": Maybe(Number(int, -(2**63), 2**64)),
    "steps": _COUNT,
    "schedule": _SCHEDULE,
    "waiting": Items(_MEASUREMENT),
    "tensors": _TENSORS,
    "spread": (Number(float, -1e-6, 2.000001), _AMOUNT, _COUNT),
    "previous": Maybe(Where(_MEASUREMENT, lambda x: x["sketch"])),
    "sizes": SIZES,
    "widths": _WIDTHS,
    "is_plan_stale": bool,
    "forecast": Maybe(_FORECAST_WITH_SIZE),
}
# States of earlier releases lack these.
_OPTIONAL = {
    "is_frozen": bool,
    "widest_hidden": _COUNT,
    "usual_length": _AMOUNT,
    "tracking": _TRACKING,
    "other_forecasts": Items(_FORECAST_WITH_SIZE),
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


def state_of(controller: Controller) -> dict[str, Any]:
    estimates, observer, budget = controller.estimates, controller.observer, controller.budget
    forecasts = (
        [vars(x) | {"sizes": plain_sizes(x.sizes)} for x in budget.forecasts] if budget else []
    )
    state = {
        "version": VERSION,
        "goal": controller.goal._asdict(),
        "seed": controller.seed,
        "steps": controller.steps,
        "schedule": {name: getattr(observer.schedule, name) for name in _SCHEDULE},
        "waiting": [x.measurement._asdict() for x in observer.waiting() if x.measurement],
        "tensors": _plain_tensors(estimates.tensors),
        "spread": [estimates.spread, estimates.noise_in_spread, estimates.pairs],
        "previous": estimates.previous and estimates.previous._asdict(),
        "sizes": plain_sizes(controller.sizes),
        "widths": controller.widths,
        "is_plan_stale": controller.is_plan_stale,
        "forecast": forecasts[-1] if forecasts else None,
    }
    tracking = _tracking(controller.tracker)
    optional = {
        "is_frozen": controller.is_frozen,
        "widest_hidden": controller.widest_hidden,
        "usual_length": estimates.usual_length,
        "tracking": tracking != _tracking(Tracker()) and tracking,
        "other_forecasts": forecasts[:-1],
    }
    return deepcopy(state | {name: value for name, value in optional.items() if value})


def controller_from(state: Mapping[str, Any], goal: Goal | None = None) -> Controller:
    """What was learnt of the model carries over to another `goal`; the widths do not."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"this actnn reads Compressor states of version {VERSION}, not {version!r}"
        )
    known = _STATE | {name: each for name, each in _OPTIONAL.items() if name in state}
    try:
        check({name: state[name] for name in known if name in state}, known, "state")
        _check_agreement(state)
    except ValueError as error:
        raise ValueError(f"this Compressor state is damaged: {error}") from None
    return _read(deepcopy(dict(state)), goal or Goal(**state["goal"]))


def _check_agreement(state: Mapping[str, Any]) -> None:
    goal, passes = Goal(**state["goal"]), state["schedule"]["passes"]
    if (goal.budget is None) != (state["forecast"] is None):
        raise ValueError("it must have a forecast if it has a budget, and only then")
    if goal.bits is not None and any(bits > 8 for bits in state["widths"].values()):
        raise ValueError("with bits, no width can be above 8")
    if any(each["backward_pass"] >= passes for each in state["waiting"]):
        raise ValueError("a measurement is of a backward pass that is yet to come")
    if state["schedule"]["due"] > passes + LONGEST_GAP:
        raise ValueError("the next measurement would never come")


def _read_tracker(state: dict[str, Any]) -> Tracker:
    tracking, previous = state.get("tracking") or _tracking(Tracker()), state["previous"]
    estimates = Estimates(_tensors(state["tensors"]), *state["spread"])
    estimates.previous = previous and Measurement(**previous)
    estimates.usual_length = state.get("usual_length", 0.0)
    estimates.kinds = [
        BatchKind(**x | {"tensors": _tensors(x["tensors"])}) for x in tracking["kinds"]
    ]
    estimates.expected, estimates.jumped_at = tracking["expected"], tracking["jumped_at"]
    parts: dict[str, Any] = {
        k: Series(**x) if isinstance(x, Mapping) else x for k, x in tracking["drift"].items()
    }
    tracker = Tracker(estimates, drift=Drift(**parts), **{name: tracking[name] for name in _FLAT})
    tracker.observer.schedule = Schedule(**state["schedule"], **tracking["schedule"])
    measurements = {each["backward_pass"]: Measurement(**each) for each in state["waiting"]}
    results = {number: Result(number, None, each) for number, each in measurements.items()}
    for sample, lacked_memory in tracking["samples"]:
        results[sample[0]] = Result(
            sample[0], Sample(*sample), measurements.get(sample[0]), lacked_memory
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
        if controller.budget is not None:
            forecasts = [*state.get("other_forecasts", ()), state["forecast"]]
            controller.budget.forecasts = [
                Forecast(**x | {"sizes": sizes_from(x["sizes"])}) for x in forecasts
            ]
    return controller
