"""`Estimate`: the modelled peak and time of each way to train a model, as a table and a picture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from actnn.plan import budget
from actnn.plan.profiles import AIM, Profile, host_bytes
from actnn.reporting import plotting, tables
from actnn.reporting.report import File
from actnn.reporting.tables import size
from actnn.runtime.weights import ADAM_STATES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BITS = 4
_BUDGETS = 6  # on each curve
_RIVAL = "offloaded checkpoints"  # with a loss in chunks, as transformers and TRL offer them


class _Plans:
    """The plans of one profile, whose plain step takes `seconds`."""

    def __init__(self, profile: Profile, seconds: float, offloads: bool) -> None:
        self._slots, self._seconds = profile.slots, seconds
        self._costs = profile.costs(lambda _: BITS, is_measured=False)
        self._stages = profile.stages(
            self._costs, lambda strategy: offloads or not strategy.sent, profile.head[1]
        )
        self._outside = seconds - sum(options[0].seconds for options in self._stages)

    def row(self, method: str, plan: Sequence[int]) -> dict[str, Any]:
        peak = max(budget.peaks_of(self._stages, plan))
        seconds = self._outside + sum(
            x[at].seconds for x, at in zip(self._stages, plan, strict=True)
        )
        limit = math.ceil(peak / AIM) + 1 if method.startswith("actnn") else None
        return {
            "method": method,
            "peak": peak,
            "peak_budget": limit,
            "seconds": seconds,
            "host_bytes": host_bytes(self._costs, plan),
        }

    def fixed(self, method: str, *strategies: str) -> dict[str, Any]:
        """Return the row in which each block takes the first of these strategies that it has."""
        names = [[x.name for x in slot.strategies] for slot in self._slots]
        plan = [
            next((x.index(strategy) for strategy in strategies if strategy in x), 0) for x in names
        ]
        # Others recompute with PyTorch's own operators, and pay for a whole second forward pass.
        again = sum(
            slot.strategies[0].forward_seconds
            for slot, at in zip(self._slots, plan, strict=True)
            if at
        )
        return self.row(method, [*plan, 0]) | {"seconds": self._seconds + again}

    def curve(self, method: str, most: int, *rivals: int) -> list[dict[str, Any]]:
        """Return rows from `most` down to the least peak, with one just below each rival's."""
        least = max(1, budget.least_peak(self._stages))
        limits = [least * (most / least) ** (nth / _BUDGETS) for nth in range(_BUDGETS)]
        plans = (
            budget.quickest_plan(self._stages, x) for x in sorted([*limits, *rivals], reverse=True)
        )
        rows = (self.row(method, plan) for plan in plans if plan)
        return [*{row["peak"]: row for row in rows}.values()]


class Estimate:
    """The modelled figures. `print` it, `plot` it, or read its `rows`.

    Each has `method`, `peak`, `peak_budget`, `seconds` and `host_bytes`.
    Given the device's memory, each row also has `scale`: how many times this batch would fit.
    """

    def __init__(
        self,
        plain: Profile,
        exact: Profile,
        packed: Profile,
        seconds: float,
        hardware: str,
        bytes_weights: int,
        bytes_gradients: int,
        memory: int | None,
    ) -> None:
        """`plain` has whole logits, `packed` has `BITS` bits, and a plain step takes `seconds`."""
        self.hardware, self.bytes_weights = hardware, bytes_weights
        self.bytes_gradients, self.bytes_optimizer = bytes_gradients, ADAM_STATES * bytes_gradients
        usual = _Plans(plain, seconds, offloads=False)
        self.rows = [
            usual.fixed("plain", "kept", "eager"),
            usual.fixed("checkpointing", "recomputed", "checkpointed"),
        ]
        if any(strategy.sent for slot in exact.slots for strategy in slot.strategies):
            self.rows.append(
                _Plans(exact, seconds, True).fixed(_RIVAL, "recomputed, offloaded", "checkpointed")
            )
        peaks = [row["peak"] for row in self.rows]
        for method, profile in ((f"actnn, {BITS} bits", packed), ("actnn, exact", exact)):
            self.rows += _Plans(profile, seconds, offloads=False).curve(method, *peaks[:2])
            if len(peaks) > 2:
                rows = _Plans(profile, seconds, True).curve(
                    f"{method}, offloaded", peaks[2], peaks[2]
                )
                self.rows += rows[:: max(1, len(rows) - 1)]  # at the rival's peak, and at the least
        self._rest = bytes_weights + bytes_gradients + self.bytes_optimizer
        for row in self.rows if memory else ():  # a peak grows no faster than the tokens do
            row["scale"] = max(0, (memory or 0) - self._rest) / row["peak"]

    def __repr__(self) -> str:
        table = [
            (
                "method",
                "peak",
                "in all",
                "time",
                "ratio",
                "peak_budget",
                "host",
                *["fits"] * ("scale" in self.rows[0]),
            )
        ]
        table += (
            (
                row["method"],
                size(row["peak"]),
                size(row["peak"] + self._rest),
                f"{1e3 * row['seconds']:.4g} ms",
                f"{row['seconds'] / self.rows[0]['seconds']:.2f}",
                size(row["peak_budget"]) if row["peak_budget"] else "-",
                size(row["host_bytes"]) if row["host_bytes"] else "-",
                *([f"{row['scale']:.3g}x"] if "scale" in row else []),
            )
            for row in self.rows
        )
        notes = (
            f"The rest: {size(self.bytes_weights)} of weights, {size(self.bytes_gradients)} of "
            f"gradients and {size(self.bytes_optimizer)} of Adam's state.",
            f"Modelled for {self.hardware}; nothing has run."
            + " Fits: how many times this batch, in sequences or in their length, fits the memory."
            * ("scale" in self.rows[0]),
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
