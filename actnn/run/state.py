"""A controller as plain data, and back. docs/format.md describes it."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from typing import Any

from actnn.codec.format import WIDTHS
from actnn.noise.schedule import Schedule
from actnn.plan.estimates import Estimates, Known, Measurement, Sensitivity
from actnn.plan.widths import Goal
from actnn.run.budget import Forecast
from actnn.run.controller import Controller
from actnn.saved.entry import Size
from actnn.tape import Kind

VERSION = 1


def _plain(sizes: dict[str, Size]) -> dict[str, list[int]]:
    return {key: list(map(int, size)) for key, size in sizes.items()}


def _sizes(plain: dict[str, list[int]]) -> dict[str, Size]:
    return {key: Size(int(n), int(each), Kind(kind)) for key, (n, each, kind) in plain.items()}


def state_of(controller: Controller) -> dict[str, Any]:
    estimates, budget = controller.estimates, controller.budget
    state = {
        "version": VERSION,
        "goal": controller.goal._asdict(),
        "seed": controller.seed,
        "steps": controller.steps,
        "schedule": asdict(controller.observer.schedule),
        "waiting": [each._asdict() for each in controller.observer.waiting()],
        "tensors": {key: [*each[0], *each[1:]] for key, each in estimates.tensors.items()},
        "spread": [estimates.spread, estimates.noise_in_spread, estimates.pairs],
        "previous": estimates.previous and estimates.previous._asdict(),
        "sizes": _plain(controller.sizes),
        "widths": controller.widths,
        "is_plan_stale": controller.is_plan_stale,
        "forecast": budget and vars(budget.forecast) | {"sizes": _plain(budget.forecast.sizes)},
    }
    return deepcopy(state | {"is_frozen": True} if controller.is_frozen else state)


def controller_from(state: Mapping[str, Any], goal: Goal) -> Controller:
    """What was learnt of the model carries over to another goal; the widths do not."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if version != VERSION:
        raise ValueError(
            f"this actnn reads Compressor states of version {VERSION}, not {version!r}"
        )
    try:
        return _read(deepcopy(dict(state)), goal)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"this Compressor state is damaged: {error!r}") from None


def _read(state: dict[str, Any], goal: Goal) -> Controller:
    controller = Controller(goal)
    controller.seed = None if state["seed"] is None else int(state["seed"])
    controller.steps, controller.is_frozen = int(state["steps"]), bool(state.get("is_frozen"))
    controller.observer.schedule = Schedule(**{k: int(v) for k, v in state["schedule"].items()})
    controller.observer.restore([Measurement(**each) for each in state["waiting"]])
    tensors = {
        key: Known(Sensitivity(*map(float, numbers)), int(count), int(latest))
        for key, (*numbers, count, latest) in state["tensors"].items()
    }
    spread, noise, pairs = state["spread"]
    previous = state["previous"] and Measurement(**state["previous"])
    controller.estimates = Estimates(tensors, float(spread), float(noise), int(pairs), previous)
    controller.sizes = _sizes(state["sizes"])
    if not set(state["widths"].values()) <= set(WIDTHS):
        raise ValueError("a width that does not exist")
    if Goal(**state["goal"]) == goal:
        controller.widths, controller.is_plan_stale = state["widths"], state["is_plan_stale"]
        if controller.budget is not None:
            forecast = state["forecast"]
            controller.budget.forecast = Forecast(**forecast | {"sizes": _sizes(forecast["sizes"])})
    return controller
