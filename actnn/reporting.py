"""`Report`: the ledger of a step, as a table and as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from actnn.control.ledger import Row

_HEADINGS = ("module", "operator", "shape", "kept", "bits", "before", "after", "why exact")
_RIGHT_ALIGNED = ("bits", "before", "after")
_EMPTY = (
    "Nothing has been kept for backward yet. Run a forward pass with gradients enabled, outside "
    "torch.compile and torch.utils.checkpoint."
)


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


class Report:
    """What one step kept for backward. `print` it, or read `rows` and the totals."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows: list[dict[str, Any]] = [asdict(row) for row in rows]
        self.bytes_before: int = sum(row["bytes_before"] for row in self.rows)
        self.bytes_after: int = sum(row["bytes_after"] for row in self.rows)

    def __repr__(self) -> str:
        return "\n".join([*self._table(), "", *self._totals()]) if self.rows else _EMPTY

    def _table(self) -> list[str]:
        table = [_HEADINGS] + [
            (
                _printable(row["module"]) or "(top level)",
                _printable(row["operator"]),
                "x".join(map(str, row["shape"])),
                row["kept"],
                str(row["bits"] or "-"),
                _size(row["bytes_before"]),
                _size(row["bytes_after"]),
                row["reason"],
            )
            for row in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return [
            "  ".join(
                cell.rjust(width) if heading in _RIGHT_ALIGNED else cell.ljust(width)
                for cell, width, heading in zip(line, widths, _HEADINGS, strict=True)
            ).rstrip()
            for line in table
        ]

    def _totals(self) -> list[str]:
        total = f"Total: {_size(self.bytes_before)} before, {_size(self.bytes_after)} after"
        if self.bytes_after:
            total += f" ({self.bytes_before / self.bytes_after:.1f}x less)"
        exact: Counter[str] = Counter()
        for row in self.rows:
            if row["kept"] == "exact" and row["bytes_after"]:
                exact[f"{_printable(row['operator'])} ({row['reason']})"] += row["bytes_after"]
        return [total, *(f"Exact: {_size(size)} in {what}" for what, size in exact.most_common(8))]
