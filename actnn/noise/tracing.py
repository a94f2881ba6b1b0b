"""Follows each tensor's noise from the operator that reads it to the parameters.

A trial shows just what the noise does to that node's results. From there on, each node changes an
error's size, relative to the gradient that carries it, as it changes that of the sum of all errors.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actnn.noise.recording import Recording
from actnn.plan.estimates import Sensitivity

Vector = NDArray[np.float64]  # a squared error for each key, at a noise variance of 1

# A parameter is taken to have no true gradient, like a bias before a norm, if what it gets is this
# much noise and this small beside the median parameter's.
_MOSTLY_NOISE, _NEGLIGIBLE = 0.25, 0.03


class _Flow(NamedTuple):
    energy: float
    inherited: Vector  # relative to `energy`
    added: Vector


def _merged(flows: list[_Flow], energy: float, nothing: Vector) -> Vector:
    """The relative error of a sum of gradients."""
    flows = [flow for flow in flows if flow.energy > 0 or flow.added.any()]
    if not flows or energy <= 0:
        return nothing
    # An error that all branches share adds up, or cancels, as the gradients do.
    shared = np.min([flow.inherited for flow in flows], 0) if len(flows) > 1 else nothing
    own = sum((flow.inherited - shared) * flow.energy + flow.added for flow in flows)
    merged: Vector = shared + own / energy
    return merged


def _errors(recording: Recording, energies: Vector, columns: dict[str, int]) -> dict[int, Vector]:
    """The error of each parameter's gradient."""
    nothing = np.zeros(len(columns))
    arriving: defaultdict[int, list[_Flow]] = defaultdict(list)
    for visit in recording.visits:
        inflow = energies[visit.inflow].sum()
        relative = _merged(arriving.pop(visit.node, []), inflow, nothing)
        for edge in visit.edges:
            energy, inherited = energies[edge.size], relative
            if edge.response and energy > 0 and (error := energies[edge.response[0]].sum()) > 0:
                inherited = relative * (energies[edge.response[1]] / energy) / (error / inflow)
            added = nothing.copy() if edge.errors else nothing
            for entry, size in edge.errors.items():
                added[columns[entry.key]] += energies[size] / recording.trial_variances[entry]
            arriving[edge.target].append(_Flow(energy, inherited, added))
    return {
        number: sum(
            (flow.inherited * flow.energy + flow.added for flow in arriving[number]), nothing
        )
        for number in recording.parameters
    }


def sensitivities_in(recording: Recording) -> dict[str, Sensitivity] | None:
    """None if the gradient was zero or not finite."""
    assert recording.lengths is not None
    energies = recording.lengths.read() ** 2
    if not np.isfinite(energies).all():
        return None
    moving = {n: energies[size] for n, size in recording.energies.items() if energies[size] > 0}
    if not moving:
        return None
    variances = {entry.key: entry.variance for entry in recording.trial_variances}
    columns = {key: index for index, key in enumerate(variances)}
    present = np.array(list(variances.values()))
    errors = _errors(recording, energies, columns)
    typical = statistics.median([energy / recording.parameters[n] for n, energy in moving.items()])
    total, summed, worst = np.zeros((3, len(columns)))
    counted = 0
    for number, energy in moving.items():
        relative = errors[number] / energy
        noise = float(relative @ present)
        relative /= max(1.0, noise / 2)  # the gradient holds its own noise, so cannot be far less
        total += relative * energy
        if noise < _MOSTLY_NOISE or energy / recording.parameters[number] > _NEGLIGIBLE * typical:
            summed, worst, counted = summed + relative, np.maximum(worst, relative), counted + 1
    table = np.stack([total / sum(moving.values()), summed / max(1, counted), worst], 1).tolist()
    return {key: Sensitivity(*row) for key, row in zip(columns, table, strict=True)}
