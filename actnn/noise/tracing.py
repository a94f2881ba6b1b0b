"""Follows each tensor's noise from the operator that reads it to the parameters.

A trial shows exactly what the noise does to that operator's results. From there on, an error is
taken to keep its size relative to the gradient that carries it.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actnn.noise.recording import Drift, Recording
from actnn.plan.estimates import Sensitivity

Vector = NDArray[np.float64]  # a squared error for each key, at a noise variance of 1

# A parameter is taken to have no true gradient, like a bias before a norm, if what it gets is this
# much noise and this small beside the median parameter's.
_MOSTLY_NOISE, _NEGLIGIBLE = 0.25, 0.03
# The gradient's relative error over that of what a checkpoint recomputes. Fitted to three
# pretrained transformers of 6 to 30 layers, and to a ResNet.
_HARM_TO_OWN_LAYERS, _HARM_TO_EARLIER_LAYERS, _HARM_OF_A_FLIP = 0.6, 0.05, 0.5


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
        relative = _merged(arriving.pop(visit.node, []), energies[visit.inflow].sum(), nothing)
        for edge in visit.edges:
            energy, inherited = energies[edge.size], relative
            if edge.incoherent is not None and energy > 0:
                # Over the rows of a batch, an error adds up less than the gradient does but more
                # than white noise. What cancels in the gradient cancels in the error too.
                inherited = relative * np.sqrt(min(1.0, energies[edge.incoherent] / energy))
            added = nothing.copy() if edge.errors or edge.carried else nothing
            for entry, size in [*edge.errors.items(), *edge.carried.items()]:
                added[columns[entry.key]] += energies[size] / recording.trial_variances[entry]
            if edge.carried:
                inherited = inherited.copy()
                inherited[[columns[entry.key] for entry in edge.carried]] = 0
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
    found = {key: Sensitivity(*row) for key, row in zip(columns, table, strict=True)}
    for key, harm in _harm_of_drifts(recording.drifts, energies):
        found[key] = Sensitivity(*(each + harm for each in found.get(key, (0.0, 0.0, 0.0))))
    return found


def _harm_of_drifts(drifts: list[Drift], energies: Vector) -> Iterator[tuple[str, float]]:
    """A forecast, as a trial would run the user's code, and its collectives, once more."""

    def relative(samples: list[tuple[int, int]]) -> list[float]:
        return [min(1.0, energies[a] / energies[b]) for a, b in samples if energies[b] > 0]

    share = _HARM_TO_OWN_LAYERS / max(1, len(drifts)) + _HARM_TO_EARLIER_LAYERS
    for variances, operands, signs in drifts:
        harm = share * statistics.fmean(relative(operands) or [0])
        harm += _HARM_OF_A_FLIP * sum(relative(signs))
        for entry, variance in variances.items() if harm else ():
            yield entry.key, harm / variance / len(variances)
