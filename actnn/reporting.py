"""`Report`: the ledger of a step, as a table and as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from actnn.control.controller import Controller
from actnn.control.entry import average_bits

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
_HEADINGS = ("module", "operator", "shape", "kept", "bits", "before", "after", "noise", "why exact")
_EMPTY = (
    "Nothing has been kept for backward yet. Run a forward pass with gradients enabled, outside "
    "torch.func and tracing."
)


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def aligned(table: Sequence[Sequence[str]], right: Collection[str]) -> list[str]:
    """Lines of a table whose first row has the headings."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if heading in right else cell.ljust(width)
            for cell, width, heading in zip(line, widths, table[0], strict=True)
        ).rstrip()
        for line in table
    ]


class Report:
    """What one step kept for backward. `print` it, or read `rows` and the totals."""

    def __init__(self, controller: Controller, is_projected: bool) -> None:
        self._is_projected = is_projected
        ledger, estimates = controller.ledger, controller.estimates
        stored = [entry for entry in ledger.entries if entry.is_stored]
        repeats = Counter(entry.key for entry in stored)
        errors = {
            entry.row: estimates.error_of([entry]) / repeats[entry.key]
            for entry in stored
            if estimates.sensitivity(entry.key)
        }
        whole = sum(errors.values()) or 1.0
        self.rows: list[dict[str, Any]] = [
            {name: getattr(row, name) for name in _FIELDS}
            | {"noise_share": errors[row] / whole if row in errors else None}
            for row in ledger.rows
        ]
        self.bytes_before: int = sum(row.bytes_before for row in ledger.rows)
        self.bytes_after: int = sum(row.bytes_after for row in ledger.rows)
        self.bytes_live: int = ledger.total.live
        self.bytes_peak: int = ledger.peak
        self.noise: float | None = controller.noise_of(stored)
        packed = [entry for entry in stored if entry.row.kept == "packed"]
        self.average_bits: float | None = average_bits(packed) or None
        self.layers: dict[str, dict[str, int]] = {}
        for row in ledger.rows:
            layer = self.layers.setdefault(row.module, {})
            for name in ("bytes_before", "bytes_after", "bytes_live", "bytes_peak"):
                layer[name] = layer.get(name, 0) + getattr(row, name)

    def __repr__(self) -> str:
        return "\n".join([*self._table(), "", *self._totals()]) if self.rows else _EMPTY

    def _table(self) -> list[str]:
        table = [_HEADINGS] + [
            (
                printable(row["module"]) or "(top level)",
                printable(row["operator"]),
                "x".join(map(str, row["shape"])),
                row["kept"],
                str(row["bits"] or "-"),
                _size(row["bytes_before"]),
                _size(row["bytes_after"]),
                "-" if row["noise_share"] is None else f"{row['noise_share']:.1%}",
                row["reason"],
            )
            for row in self.rows
        ]
        return aligned(table, right=("bits", "before", "after", "noise"))

    def _totals(self) -> list[str]:
        total = f"Total: {_size(self.bytes_before)} before, {_size(self.bytes_after)} after"
        if self.bytes_after:
            total += f" ({self.bytes_before / self.bytes_after:.1f}x less)"
        if self.average_bits:
            total += f", {self.average_bits:.2f} bits on average"
        noise = (
            "Noise: not known before a few training steps"
            if self.noise is None
            else f"Noise: about {self.noise:.2g} of the gradient's own variance"
            + ", without the projection's" * self._is_projected
        )
        exact = [f"Exact: {_size(size)} in {what}" for what, size in self._exact().most_common(8)]
        return [total, noise, *exact]

    def _exact(self) -> Counter[str]:
        exact: Counter[str] = Counter()
        for row in self.rows:
            if row["kept"] == "exact" and row["bytes_after"]:
                exact[f"{printable(row['operator'])} ({row['reason']})"] += row["bytes_after"]
        return exact

    def _why_nothing_is_compressed(self) -> str:
        """Empty if something is."""
        if any(row["kept"] not in ("exact", "shared") for row in self.rows):
            return ""
        if not self.rows:
            return "nothing was kept, as when no tensor requires a gradient or all is checkpointed"
        reasons = ", ".join(what for what, _ in self._exact().most_common(3))
        return f"all stayed exact, most of it in {reasons}" if reasons else "nothing was held"
