"""`Estimate`: the modelled peak and time of each way to train a model, as a table and a picture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from actnn.codec.format import EXACT
from actnn.plan import peak
from actnn.plan.footprints import Footprint
from actnn.plan.peak import Option, Way
from actnn.reporting import plotting, tables
from actnn.reporting.report import File
from actnn.reporting.tables import size
from actnn.runtime.weights import ADAM_STATES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BITS = 4
_BUDGETS = 6  # on each curve
_LEEWAY = 1.05  # a budget is not used up


def _row(method: str, plan: Sequence[Option], plain_seconds: float) -> dict[str, Any]:
    most = max(peak.likely_peaks_of(plan), default=0)
    budget = round(_LEEWAY * max(peak.peaks_of(plan))) if method.startswith("actnn") else None
    seconds = plain_seconds + sum(each.seconds for each in plan)
    return {"method": method, "peak": most, "peak_budget": budget, "seconds": seconds}


def _fixed(choices: peak.Choices, *ways: Way) -> list[Option]:
    """Each stretch in the first of these ways that it has."""
    return [next(x for way in (*ways, Way.PACK) for x in each if x.way is way) for each in choices]


def _curve(choices: peak.Choices, most: int, rival: int) -> list[list[Option]]:
    """From the least peak up to `most`, with a plan just below checkpointing's among them."""
    least = max(1, peak.least_peak(choices))
    budgets = [least * (most / least) ** (nth / _BUDGETS) for nth in range(_BUDGETS)]
    plans = (peak.quickest(choices, budget) for budget in sorted([*budgets, rival - 1])[::-1])
    return [*{max(peak.peaks_of(plan)): plan for plan in plans if plan}.values()]


class Estimate:
    """`print` it, `plot` it, or read `rows`: `method`, `peak`, `peak_budget` and `seconds`."""

    def __init__(
        self,
        packed: Sequence[Footprint],
        exact: Sequence[Footprint],
        hardware: str,
        bytes_weights: int,
        bytes_gradients: int,
    ) -> None:
        """The footprints are of a pass at `BITS` bits, and of one at full width."""
        self.hardware, self.bytes_weights = hardware, bytes_weights
        self.bytes_gradients, self.bytes_optimizer = bytes_gradients, ADAM_STATES * bytes_gradients
        lossy = [each.options(lambda _: BITS) for each in packed]
        lossless = [each.options(lambda _: EXACT) for each in exact]
        seconds = sum(each.plain_seconds for each in packed)
        self.rows = [
            _row("plain", _fixed(lossless, Way.KEEP), seconds),
            _row("checkpointing", _fixed(lossless, Way.RECOMPUTE, Way.KEEP), seconds),
        ]
        peaks = [row["peak"] for row in self.rows]
        for method, choices in ((f"actnn, {BITS} bits", lossy), ("actnn, exact", lossless)):
            self.rows += (_row(method, x, seconds) for x in _curve(choices, *peaks))

    def __repr__(self) -> str:
        others = self.bytes_weights + self.bytes_gradients + self.bytes_optimizer
        table = [("method", "peak", "with the rest", "time", "over plain", "peak_budget")]
        table += (
            (
                row["method"],
                size(row["peak"]),
                size(row["peak"] + others),
                f"{1e3 * row['seconds']:.4g} ms",
                f"{row['seconds'] / self.rows[0]['seconds']:.2f}",
                size(row["peak_budget"]) if row["peak_budget"] else "-",
            )
            for row in self.rows
        )
        notes = (
            f"The rest: {size(self.bytes_weights)} of weights, {size(self.bytes_gradients)} of "
            f"gradients and {size(self.bytes_optimizer)} of Adam's state.",
            f"Modelled for {self.hardware}, without the host's time; nothing has run.",
        )
        return "\n".join([*tables.aligned(table, table[0][1:]), "", *tables.wrapped(notes)])

    def plot(self, path: File | None = None) -> Figure:
        """Peak against time. Needs matplotlib."""
        figure = plotting.new_figure((6.5, 4), is_shown=path is None)
        axes = figure.subplots()
        for method in dict.fromkeys(row["method"] for row in self.rows):
            rows = [row for row in self.rows if row["method"] == method]
            peaks, times = [x["peak"] / 2**30 for x in rows], [1e3 * x["seconds"] for x in rows]
            axes.plot(peaks, times, "o-" if len(rows) > 1 else "s", label=method)
        axes.set(xlabel="peak, GiB", ylabel=f"step on {self.hardware}, ms (modelled)", xlim=0)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure
