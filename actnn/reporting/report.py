"""`Report`: what a step has kept, as a table, a picture and plain data."""

from __future__ import annotations

import codecs
import json
import math
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from actnn.codec.format import EXACT
from actnn.reporting import plotting, tables
from actnn.reporting.tables import printable, size
from actnn.run.controller import Controller
from actnn.run.step import Form
from actnn.run.usage import WHOLE, Row, Usage
from actnn.run.weights import ADAM_STATES, local_bytes
from actnn.saved.entry import Entry, average_bits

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


def _bytes_by_row(usage: Usage) -> dict[Row | None, Counter[str]]:
    found: dict[Row | None, Counter[str]] = defaultdict(Counter)
    for row, count in usage.plain_bytes().items():
        found[row]["bytes_before"] = count
    for holding in (*usage.own, *usage.shared):
        most = max(holding.nbytes, holding.first_bytes)
        found[usage.row_of(holding)].update(bytes_after=holding.nbytes, bytes_peak=most)
        for row, count in holding.parts:
            found[row].update(bytes_after=count, bytes_peak=count)
            found[usage.row_of(holding)].update(bytes_after=-count, bytes_peak=-count)
    for holding in usage.alive():
        found[usage.row_of(holding)]["bytes_live"] += holding.nbytes
        for row, count in holding.parts:
            found[row]["bytes_live"] += count
            found[usage.row_of(holding)]["bytes_live"] -= count
    return found


def _described(row: Row, counts: Counter[str], shares: dict[Entry, float]) -> dict[str, Any]:
    kept, bits, reason = row.kept, row.bits, row.reason
    if kept == "packed":
        entry = row.entries[-1]
        bits = entry.bits
        if bits == EXACT:
            kept, bits, reason = "exact", 8 * entry.size.itemsize, "the controller's choice"
    known = [shares[entry] for entry in row.entries if entry in shares]
    fields = (
        row.module,
        row.operator,
        tuple(row.shape),
        kept,
        bits,
        *map(counts.__getitem__, _BYTES[:3]),
        reason,
    )
    return dict(zip(_FIELDS, fields, strict=True)) | {"noise_share": sum(known) if known else None}


def rows_of(usage: Usage, shares: dict[Entry, float]) -> list[dict[str, Any]]:
    counts = _bytes_by_row(usage)
    return [_described(row, counts[row], shares) for row in usage.rows]


def exact_bytes(rows: tables.Rows) -> Counter[str]:
    """By operator and reason."""
    exact: Counter[str] = Counter()
    for row in rows:
        if row["kept"] == "exact" and row["bytes_after"]:
            exact[f"{printable(row['operator'])} ({row['reason']})"] += row["bytes_after"]
    return exact


def _logits(usage: Usage) -> str:
    if readers := {printable(row.operator): None for row in usage.rows if row.reason == WHOLE}:
        return f"Logits: computed whole, for {', '.join(readers)}"
    if heads := {printable(row.module): None for row in usage.heads}:
        return f"Logits: in slices, at {', '.join(each or 'the top level' for each in heads)}"
    return "Logits: no head was found, so lazy_logits saves nothing"


def _written(text: str, path: File | None) -> str:
    if path is not None:
        Path(path).write_bytes(text.encode(errors="backslashreplace"))
    return text


class Report:
    """What one step kept for backward. `print` it, or read `rows` and the totals."""

    def __init__(self, controller: Controller, form: Form, model: nn.Module | None = None) -> None:
        self._is_projected = form.project is not None
        usage, estimates = controller.reported, controller.estimates
        self._logits = [_logits(usage)] if form.lazy_logits else []
        self.bytes_live: int = controller.meter.count()
        stored = [entry for entry in usage.entries if entry.is_stored]
        repeats = Counter(entry.key for entry in stored)
        errors = {
            entry: estimates.error_of([entry]) / repeats[entry.key]
            for entry in stored
            if estimates.sensitivity(entry.key)
        }
        counts = _bytes_by_row(usage)
        whole = sum(errors.values()) or 1.0
        shares = {entry: error / whole for entry, error in errors.items()}
        self.rows: list[dict[str, Any]] = rows_of(usage, shares)
        self.bytes_before: int = sum(row["bytes_before"] for row in self.rows)
        self.bytes_after: int = sum(row["bytes_after"] for row in self.rows)
        self.bytes_peak: int = max(usage.peak, self.bytes_after)
        self.step_peak: int | None = usage.step_peak or None
        self.step_peak_at: str = usage.step_peak_at
        self.noise: float | None = controller.noise_of(stored)
        self.noise_doubt: str = controller.doubt()
        packed = [entry for entry in stored if entry.bits != EXACT]
        self.average_bits: float | None = average_bits(packed) or None
        self.layers: dict[str, dict[str, int]] = {}
        for row in usage.rows:
            layer = self.layers.setdefault(row.module, {})
            for name in _BYTES:
                layer[name] = layer.get(name, 0) + counts[row][name]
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
        table = tables.fitted(tables.cells_of(self.rows))
        return "\n".join([*table, "", *tables.wrapped(self._summary())])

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
            "bytes_weights",
            "bytes_gradients",
            "activation_share",
            "layers",
            "rows",
        )
        data = self.totals() | {name: getattr(self, name) for name in names}
        return _written(json.dumps(data, indent=1) + "\n", path)

    def plot(self, path: File | None = None) -> Figure:
        """Memory by layer, before and after, and the bits. Needs matplotlib."""
        if not self.rows:
            raise ValueError(_EMPTY)
        figure = plotting.plot(self.rows, is_shown=path is None)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def _share(self) -> list[str]:
        if self.activation_share is None:
            return []
        share = (
            f"Share: activations are {self.activation_share:.0%} of a plain step's memory, beside "
            f"{size(self.bytes_weights)} of weights and "
            f"{size((1 + ADAM_STATES) * self.bytes_gradients)} of gradients and Adam's state"
        )
        advice = "At this batch size compression cannot help much: it shrinks only activations"
        return [share, advice] if self.activation_share < _SHARE_WORTH_COMPRESSING else [share]

    def _summary(self) -> list[str]:
        total = f"Total: {size(self.bytes_before)} before, {size(self.bytes_after)} after"
        if self.bytes_after:
            total += f" ({self.bytes_before / self.bytes_after:.1f}x less)"
        if self.average_bits:
            total += f", {self.average_bits:.2f} bits on average"
        noise = (
            f"Noise: not known: {self.noise_doubt or 'nothing is packed'}"
            if self.noise is None
            else f"Noise: about {self.noise:.2g} of the gradient's own variance"
            + ", without the projection's" * self._is_projected
            + f", but that is stale: {self.noise_doubt}" * bool(self.noise_doubt)
        )
        exact = [
            f"Exact: {size(count)} in {what}"
            for what, count in exact_bytes(self.rows).most_common(8)
        ]
        peak = f"Peak: about {size(self.step_peak or 0)}, at {printable(self.step_peak_at)}"
        return [total, *[peak] * bool(self.step_peak), noise, *self._logits, *self._share(), *exact]
