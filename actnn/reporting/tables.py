"""Rows of a report as text, HTML and CSV. A module's name is never markup or a formula."""

from __future__ import annotations

import csv
import html
import io
import re
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import Any

Rows = Sequence[dict[str, Any]]
Table = list[tuple[str, ...]]

_HEADINGS = ("module", "operator", "shape", "kept", "bits", "before", "after", "noise", "why exact")
_NUMBERS = ("bits", "before", "after", "noise")
WIDTH = 100
_MOST_ROWS = 80  # beyond that, the same row of each numbered layer is shown once
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def module_name(name: str) -> str:
    return printable(name) or "(top level)"


def cells_of(rows: Rows) -> Table:
    """With the headings first, and then those that hold the most."""
    groups: dict[object, list[dict[str, Any]]] = {}
    for index, row in enumerate(rows):
        alike = _unnumbered(row["module"]), row["operator"], row["kept"], row["reason"]
        groups.setdefault(alike if len(rows) > _MOST_ROWS else index, []).append(row)
    return [_HEADINGS, *map(_cells, sorted(groups.values(), key=_bytes, reverse=True))]


def _bytes(rows: Rows) -> tuple[int, int]:
    return sum(row["bytes_after"] for row in rows), sum(row["bytes_before"] for row in rows)


def _unnumbered(name: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def _cells(rows: Rows) -> tuple[str, ...]:
    first, widths = rows[0], sorted({row["bits"] for row in rows})
    is_one_module = len({row["module"] for row in rows}) == 1
    shares = [row["noise_share"] for row in rows if row["noise_share"] is not None]
    return (
        module_name(first["module"] if is_one_module else _unnumbered(first["module"])),
        printable(first["operator"]) + (f" ({len(rows)})" if len(rows) > 1 else ""),
        "x".join(map(str, first["shape"])) if len({r["shape"] for r in rows}) == 1 else "various",
        first["kept"],
        f"{widths[0]}-{widths[-1]}" if len(widths) > 1 else str(widths[0] or "-"),
        size(sum(row["bytes_before"] for row in rows)),
        size(sum(row["bytes_after"] for row in rows)),
        f"{sum(shares):.1%}" if shares else "-",
        first["reason"],
    )


def aligned(table: Sequence[Sequence[str]], right: Collection[str] = _NUMBERS) -> list[str]:
    """Lines of a table whose first row has the headings."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if heading in right else cell.ljust(width)
            for cell, width, heading in zip(line, widths, table[0], strict=True)
        ).rstrip()
        for line in table
    ]


def shortened(text: str, width: int) -> str:
    """Without its middle: a name's beginning has the layer's number, and its end the layer."""
    head = (width - 2) // 3
    return text if len(text) <= width else f"{text[:head]}..{text[head + 2 - width :]}"


def fitted(table: Table) -> list[str]:
    """The lines of a report's table for a terminal. A reason goes into a numbered note below."""
    notes = {reason: "" for *_, reason in table[1:] if reason}
    notes = {reason: f"[{number}]" for number, reason in enumerate(notes, 1)}
    kept = _HEADINGS.index("kept")
    lines = [
        [*line[:kept], line[kept] + notes.get(line[-1], ""), *line[kept + 1 : -1]] for line in table
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    while sum(widths) + 2 * (len(widths) - 1) > WIDTH:
        # The module's name has most to say, so it may be twice as long as the others.
        widths[max(range(kept), key=lambda at: widths[at] / (1 if at else 2))] -= 1
    lines = [list(map(shortened, line, widths)) for line in lines]
    return [*aligned(lines), *wrapped(f"{mark} {reason}" for reason, mark in notes.items())]


def wrapped(paragraphs: Iterable[str]) -> list[str]:
    return [
        line for each in paragraphs for line in textwrap.wrap(each, WIDTH, subsequent_indent="  ")
    ]


def as_html(table: Table, summary: Iterable[str]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        sides = ("right" if heading in _NUMBERS else "left" for heading in table[0])
        return "".join(
            f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )

    body = "".join(f"<tr>{line(cells, 'td')}</tr>" for cells in table[1:])
    # Notebooks would typeset what stands between dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p>{'<br>'.join(map(html.escape, summary))}</p>"
        f"<table><thead><tr>{line(table[0], 'th')}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def as_csv(lines: Iterable[Iterable[object]]) -> str:
    def cell(value: object) -> object:
        if isinstance(value, tuple):
            return "x".join(map(str, value))
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    text = io.StringIO()
    # Quoted, or a spreadsheet that splits at semicolons would find a new cell inside a name.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, line) for line in lines)
    return text.getvalue()
