"""The record of what one training step keeps for backward."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(slots=True)
class Row:
    module: str
    operator: str
    shape: tuple[int, ...]
    kept: str  # "packed", "mask", "positions", "derived", "shared", "nothing" or "exact"
    bits: int
    bytes_before: int
    bytes_after: int
    reason: str = ""


@dataclass
class Ledger:
    rows: list[Row] = field(default_factory=list)
    openers: set[int] = field(default_factory=set)  # ids of what has opened a scope for it
    backward_has_run: bool = False
