"""The bytes that steps hold for backward. A step only notes them; whoever asks adds them up."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from actnn._torch.compiler import hint
from actnn.saved.entry import Entry

Storage = tuple[Any, int]  # stands for a storage, by its identity, and has its bytes
SLICED = "sliced"  # what is kept of lazy logits, unless their probabilities are packed
WHOLE = "computed the logits whole"
_FEW_STEPS = 16


class Row:
    """A tensor that an operator needs in backward."""

    bits = 0
    reason = ""
    entries: tuple[Entry, ...] = ()  # what was packed for it
    # What plain PyTorch would keep. A storage counts at its first row.
    plain_storages: Sequence[Storage] = ()
    plain_bytes = 0

    def __init__(self, module: str, operator: str, shape: tuple[int, ...], kept: str) -> None:
        self.module, self.operator, self.shape, self.kept = module, operator, shape, kept


class Holding(weakref.ref[object]):
    """Counts some bytes for as long as an object lives."""

    nbytes: int
    row: Row | int  # or the place of a row that is yet to come
    is_spare = False  # if it is gone by the end of the forward pass, backward never needed it
    first_bytes = 0  # before it was repacked
    parts: Sequence[tuple[Row, int]] = ()  # of its bytes, those that belong to other rows

    def resize(self, nbytes: int) -> None:
        self.first_bytes, self.nbytes = self.first_bytes or self.nbytes, nbytes


def _alive(holdings: Iterable[Holding]) -> list[Holding]:
    return [each for each in holdings if each() is not None]


class Usage:
    """Of one step."""

    def __init__(self, meter: Meter) -> None:
        self.meter, self.peak = meter, 0
        self.rows: list[Row] = []
        self.heads: list[Row] = []  # those of lazy logits
        self.entries: list[Entry] = []
        self.own: list[Holding] = []  # only the graph holds these
        self.shared: list[Holding] = []  # the program may hold on to these too
        self.openers: set[int] = set()  # ids of what has opened a scope for it
        self.open_scopes = 0
        self.step_peak, self.step_peak_at = 0, ""  # as a peak budget predicts it
        self.backward_has_run = False
        self.layers = self.checkpointed_layers = 0
        # Of operators whose tensors are all small: their results' bytes, and those that they hold,
        # which only a step that looks into each node knows.
        self.small_results = self.small_held = 0

    def add_row(
        self, module: str, operator: str, shape: tuple[int, ...], kept: str, bits: int, reason: str
    ) -> Row:
        self.rows.append(row := Row(module, operator, shape, kept))
        row.bits, row.reason = bits, reason
        return row

    def hold(self, holder: object, nbytes: int, row: Row | None, is_own: bool = True) -> Holding:
        """Without a row it is a recipe's constant, and counts in the next row."""
        holding = Holding(holder)
        holding.nbytes, holding.row = nbytes, row  # type: ignore[assignment]
        if row is None:
            holding.row, holding.is_spare = len(self.rows), True
        (self.own if is_own else self.shared).append(holding)
        self.meter.most += nbytes
        return holding

    def end_scope(self) -> None:
        for holding in self.own:
            if holding.is_spare and holding() is None:
                holding.nbytes = 0
        self.peak = max(self.peak, self.meter.estimate())
        self.open_scopes -= 1

    def alive(self) -> list[Holding]:
        """What is not our own counts only until the last of our own has gone."""
        own = _alive(self.own)
        is_current = self.open_scopes or (not self.own and self is self.meter.latest())
        return own + _alive(self.shared) if own or is_current else []

    def row_of(self, holding: Holding) -> Row | None:
        row = holding.row
        if isinstance(row, Row):
            return row
        return self.rows[min(row, len(self.rows) - 1)] if self.rows else None

    def before_and_after(self) -> tuple[int, int]:
        """The bytes that plain PyTorch would hold in all, and those that are held."""
        storages = {id(each): each[1] for row in self.rows for each in row.plain_storages}
        before = sum([row.plain_bytes for row in self.rows]) + sum(storages.values())
        return hint(before), sum([each.nbytes for each in (*self.own, *self.shared)])

    def plain_bytes(self) -> dict[Row, int]:
        found: dict[Row, int] = {}
        seen: set[int] = set()
        for row in self.rows:
            new = {id(each): each[1] for each in row.plain_storages if id(each) not in seen}
            found[row] = hint(row.plain_bytes) + sum(map(hint, new.values()))
            seen.update(new)
        return found


class Meter:
    """The live bytes of all steps of one compressor."""

    def __init__(self) -> None:
        self.most = 0  # the latest count, and all that has come since
        self._steps: list[Usage] = []
        self._steps_counted = 0

    def new_step(self) -> Usage:
        self._steps.append(usage := Usage(weakref.proxy(self)))
        self.estimate()
        return usage

    def entries(self) -> list[Entry]:
        return [entry for usage in self._steps for entry in usage.entries]

    def latest(self) -> Usage:
        return self._steps[-1]

    def count(self) -> int:
        found = [(usage, usage.alive()) for usage in self._steps]
        self._steps = [u for u, alive in found if alive or u.open_scopes or u is found[-1][0]]
        self.most = sum([each.nbytes for _, alive in found for each in alive])
        self._steps_counted = len(self._steps)
        return self.most

    def estimate(self) -> int:
        """The count, unless so many steps await their backward that counting would add up."""
        steps = self._steps
        is_due = len(steps) <= _FEW_STEPS or len(steps) >= 2 * self._steps_counted
        return self.count() if is_due or steps[-2].backward_has_run else self.most
