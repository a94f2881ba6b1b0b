"""`Report`: what a step has kept, as a table, a picture and plain data."""

from __future__ import annotations

import codecs
import json
import math
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from actnn.codec.format_terms import EXACT
from actnn.plan.entry import average_bits
from actnn.plan.widths import DEFAULT_NOISE
from actnn.reporting import plotting, tables
from actnn.reporting.tables import printable, size
from actnn.runtime.budget import PROMISE, Budget
from actnn.runtime.controller import Controller
from actnn.runtime.step import Settings
from actnn.runtime.usage import Row, Usage
from actnn.runtime.weights import ADAM_STATES, local_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

File = str | os.PathLike[str]

_FIELDS = (
    "module",
    "operator",
    "shape",
    "kept",
    "bits",
    "bytes_before",
    "bytes_after",
    "bytes_live",
    "reason",
)
_BYTES = "bytes_before", "bytes_after", "bytes_live", "bytes_peak"
_TOTALS = "step", "average_bits", "bytes_before", "bytes_after", "bytes_peak", "noise"
_EMPTY = "Nothing has been kept for backward yet. Run a forward pass with gradients enabled."
_SHARE_WORTH_COMPRESSING = 0.25
_LEEWAY = 1.25  # for the scatter of the estimates


def _described(
    row: Row, is_live: bool, shares: dict[str, float], hazards: Collection[str]
) -> dict[str, Any]:
    kept, bits, reason, entry = row.kept, row.bits, row.reason, row.entry
    if entry and kept == "packed" and entry.bits == EXACT:
        kept, bits, reason = (
            "exact",
            8 * entry.size.itemsize,
            "extreme values" if entry.key in hazards else "the controller's choice",
        )
    fields = (
        row.module,
        row.operator,
        row.shape,
        kept,
        bits,
        row.before,
        row.after,
        row.after * is_live,
        reason,
    )
    share = shares.get(entry.key) if entry and kept != "shared" else None
    return dict(zip(_FIELDS, fields, strict=True)) | {"noise_share": share}


def rows_of(usage: Usage, shares: dict[str, float]) -> list[dict[str, Any]]:
    return [_described(row, is_live, shares, usage.hazards) for row, is_live in usage.rows()]


def exact_bytes(rows: tables.Rows) -> Counter[str]:
    """By operator and reason."""
    exact: Counter[str] = Counter()
    for row in rows:
        if row["kept"] == "exact" and row["bytes_after"]:
            exact[f"{printable(row['operator'])} ({row['reason']})"] += row["bytes_after"]
    return exact


def _written(text: str, path: File | None) -> str:
    if path is not None:
        Path(path).write_bytes(text.encode(errors="backslashreplace"))
    return text


class Report:
    """What one step kept for backward. `print` it, or read `rows` and the totals."""

    def __init__(
        self,
        controller: Controller,
        settings: Settings,
        budget: Budget,
        model: nn.Module | None = None,
    ) -> None:
        usage, estimates = controller.reported_usage, controller.estimates
        self._settings, self._usage, self._max_noise = settings, usage, controller.goal.max_noise
        repeats = Counter(entry.key for entry in usage.entries)
        errors = {
            x.key: estimates.error_of([x]) for x in usage.entries if estimates.sensitivity(x.key)
        }
        whole = sum(errors.values()) or 1.0
        self.rows: list[dict[str, Any]] = rows_of(
            usage, {key: x / whole / repeats[key] for key, x in errors.items()}
        )
        self.bytes_before: int = sum(row["bytes_before"] for row in self.rows)
        self.bytes_after: int = sum(row["bytes_after"] for row in self.rows)
        self.bytes_live: int = controller.meter.count()
        self.bytes_peak: int = max(usage.peak, self.bytes_after)
        self.bytes_on_host: int = usage.sent
        self.timeline: list[tuple[str, int]] = budget.timeline
        self.step_peak: int | None = budget.peak
        self.step_peak_at: str = max(self.timeline, key=lambda each: each[1], default=("", 0))[0]
        self.peak_budget: int | None = None if math.isinf(budget.limit) else round(budget.limit)
        self.plain_peak: int | None = budget.plain_peak
        self.noise: float | None = controller.noise_of(usage.entries)
        self.noise_doubt: str = controller.doubt()
        self.average_bits: float | None = (
            average_bits([x for x in usage.entries if x.bits != EXACT]) or None
        )
        self.layers: dict[str, dict[str, int]] = {}
        for row in self.rows:
            layer = self.layers.setdefault(row["module"], dict.fromkeys(_BYTES, 0))
            for name in _BYTES:
                layer[name] += row.get(name, row["bytes_after"])
        self.step: int = controller.steps
        weights = [] if model is None else list(model.parameters())
        self.bytes_weights = local_bytes(weights)
        self.bytes_gradients = local_bytes(each for each in weights if each.requires_grad)
        # Of a plain step's memory, if the optimizer is Adam. None without a model.
        others = self.bytes_weights + (1 + ADAM_STATES) * self.bytes_gradients
        self.activation_share = self.bytes_before / (self.bytes_before + others) if others else None

    def __repr__(self) -> str:
        if not self.rows:
            return _EMPTY
        return "\n".join(tables.wrapped(self._summary()))

    def table(self) -> str:
        """Return the rows as text, with alike layers gathered."""
        return "\n".join(tables.fitted(tables.cells_of(self.rows))) if self.rows else _EMPTY

    def _repr_html_(self) -> str | None:
        return tables.as_html(tables.cells_of(self.rows), self._summary()) if self.rows else None

    def totals(self) -> dict[str, float | None]:
        """The step's number, bits, bytes and noise, for a logger."""
        found = {name: getattr(self, name) for name in _TOTALS}
        found["noise"] = None if self.noise_doubt else self.noise
        return {
            name: x if x is not None and math.isfinite(x) else None for name, x in found.items()
        }

    def log(self, path: File) -> None:
        """Appends `totals()` to a CSV file, which it begins with the headings."""
        line = tables.as_csv([self.totals().values()])
        with open(path, "a+b") as file:
            file.seek(0)
            first = file.readline().removeprefix(codecs.BOM_UTF8)
            if not first:
                line = tables.as_csv([_TOTALS]) + line
            elif first.replace(b'"', b"").strip() != ",".join(_TOTALS).encode():
                raise ValueError(f"{path} is not a log of actnn's: it begins with {first[:80]!r}")
            elif file.seek(-1, os.SEEK_END) and file.read(1) != b"\n":
                line = "\r\n" + line
            file.write(line.encode())

    def to_csv(self, path: File | None = None) -> str:
        """Every row. Text that a spreadsheet would take for a formula gets a leading apostrophe."""
        headings = *_FIELDS, "noise_share"
        return _written(tables.as_csv([headings, *(row.values() for row in self.rows)]), path)

    def to_json(self, path: File | None = None) -> str:
        """The totals, the layers and every row."""
        names = (
            "noise_doubt",
            "step_peak",
            "step_peak_at",
            "peak_budget",
            "plain_peak",
            "bytes_on_host",
            "bytes_weights",
            "bytes_gradients",
            "activation_share",
            "layers",
            "rows",
        )
        data = self.totals() | {name: getattr(self, name) for name in names}
        return _written(json.dumps(data, indent=1) + "\n", path)

    def plot(self, path: File | None = None) -> Figure:
        """Draw memory by layer, the bits, and memory over a step. It needs matplotlib."""
        if not self.rows:
            raise ValueError(_EMPTY)
        figure = plotting.plot(self.rows, self.timeline, self.peak_budget, is_shown=path is None)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def _summary(self) -> list[str]:
        before, after = size(self.bytes_before), size(self.bytes_after)
        held = f"Held for backward: {after}, where PyTorch holds {before}"
        bits = f", at {self.average_bits:.1f} bits on average" if self.average_bits else ""
        bits += f"; {size(self.bytes_on_host)} of it on the host" * bool(self.bytes_on_host)
        lines = [*self._peak(), held + bits, self._plan(), self._noise(), self._next_step()]
        return [*filter(None, lines)]

    def _peak(self) -> list[str]:
        if self.step_peak is None:
            return ["Peak: not measured yet; that takes a compressed model and a few steps"]
        line = f"Peak: {size(self.step_peak)}, measured"
        if self.peak_budget:
            share = self.step_peak / self.peak_budget
            line += f"; {share:.0%} of the budget of {size(self.peak_budget)}"
        if self.plain_peak:
            line += f"; plain training would take about {size(self.plain_peak)}"
        return [line, f"Set by: {printable(self.step_peak_at)}"]

    def _plan(self) -> str:
        usage = self._usage
        parts = [
            f"{count} {'block' if count == 1 else 'blocks'} {strategy}"
            for strategy, count in Counter(usage.strategies.values()).most_common()
        ]
        if usage.whole_logits:
            operators = map(printable, dict.fromkeys(usage.whole_logits))
            parts.append(f"logits computed whole, for {', '.join(operators)}")
        elif usage.heads:
            parts.append("logits in slices")
        elif self._settings.lazy_logits:
            parts.append("no head was found, so lazy_logits saves nothing")
        return f"Plan: {'; '.join(parts) or 'no blocks, so each operator is packed on its own'}"

    def _noise(self) -> str:
        if self._max_noise == 0:
            return "Noise: none, since nothing is lossy"
        if self.noise is None:
            cause = self.noise_doubt if self._usage.entries else "nothing is packed"
            return f"Noise: not known: {cause}"
        bound = self._max_noise or DEFAULT_NOISE
        verdict = "fine" if self.noise <= _LEEWAY * bound else f"above the bound of {bound:g}"
        return (
            f"Noise: about {self.noise:.2g} of the gradient's own variance"
            + ", without the projection's" * (self._settings.project is not None)
            + (f", but that is stale: {self.noise_doubt}" if self.noise_doubt else f": {verdict}")
        )

    def _next_step(self) -> str:
        exact = exact_bytes(self.rows).most_common(1)
        if self.peak_budget and (self.step_peak or 0) > PROMISE * self.peak_budget:
            return "Next: raise peak_budget, or use a smaller batch"
        if self._usage.untraced:
            block, reason = next(iter(self._usage.untraced.items()))
            return (
                f"Next: {printable(block)} takes the slower eager path, because {printable(reason)}"
            )
        if self.activation_share is not None and self.activation_share < _SHARE_WORTH_COMPRESSING:
            return (
                f"Next: activations are only {self.activation_share:.0%} of a plain step's memory, "
                "so at this batch size compression cannot help much"
            )
        if (
            exact
            and not self.peak_budget
            and self._max_noise != 0
            and 4 * exact[0][1] > self.bytes_after
        ):
            return (
                f"Next: {size(exact[0][1])} stays exact in {exact[0][0]}; `table()` lists the rest"
            )
        return ""
