"""The record of what training steps keep for backward, and of how much of it is still alive."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from actnn.control.entry import Entry


@dataclass(slots=True, eq=False)
class Row:
    module: str
    operator: str
    shape: tuple[int, ...]
    kept: str  # "packed", "mask", "positions", "derived", "shared", "nothing" or "exact"
    bits: int
    bytes_before: int = 0
    bytes_after: int = 0
    reason: str = ""
    bytes_live: int = 0
    bytes_peak: int = 0
    key: str = ""  # names a packed tensor from step to step


class Total:
    """The live bytes of all steps of one compressor."""

    def __init__(self) -> None:
        self.live = 0
        self.charges: set[Charge] = set()  # a weak reference must be held for its callback to run


class Small:
    """The operators of a step whose tensors are all too small to pack."""

    def __init__(self) -> None:
        self.results = 0  # bytes
        self.held = 0  # for backward; known only if the step has looked into each node

    def learn(self, result: int, rows: list[Row]) -> None:
        self.results += result
        self.held += sum(row.bytes_after for row in rows)


class Ledger:
    """One step."""

    def __init__(self, total: Total) -> None:
        self.rows: list[Row] = []
        self.openers: set[int] = set()  # ids of what has opened a scope for it
        self.backward_has_run = False
        self.open_scopes = 0
        self.small = Small()
        self.layers = self.checkpointed_layers = 0
        self.entries: list[Entry] = []
        self.total, self.peak = total, 0
        self._own = 0
        self._shared: list[Charge] = []

    def charge(self, row: Row, holder: object, nbytes: int, is_own: bool) -> Charge:
        """Counts `nbytes` for as long as `holder` lives.

        Only the graph holds what is our own. The program may hold on to all else, so that counts
        only until the last of our own has gone.
        """
        charge = Charge(self, row, holder, is_own)
        charge.resize(nbytes)
        if is_own:
            self._own += 1
        else:
            self._shared.append(charge)
        return charge

    def note_peak(self) -> None:
        self.peak = max(self.peak, self.total.live)

    def release_if_done(self) -> None:
        if not (self._own or self.open_scopes):
            while self._shared:
                self._shared.pop().release()


class Charge:
    __slots__ = ("_holder", "_is_own", "_ledger", "_row", "nbytes")

    def __init__(self, ledger: Ledger, row: Row, holder: object, is_own: bool) -> None:
        self._ledger: Ledger | None = ledger
        self._row, self._is_own, self.nbytes = row, is_own, 0
        self._holder: object = weakref.ref(holder, self.release)
        ledger.total.charges.add(self)

    def resize(self, nbytes: int) -> None:
        change, self.nbytes = nbytes - self.nbytes, nbytes
        self._row.bytes_after += change
        self._count(change)
        self._row.bytes_peak = max(self._row.bytes_peak, self._row.bytes_live)

    def release(self, _: object = None) -> None:
        if self._ledger is not None:
            self._count(-self.nbytes)
            ledger, self._ledger, self._holder = self._ledger, None, None  # or they form cycles
            ledger.total.charges.discard(self)
            if self._is_own:
                ledger._own -= 1
                ledger.release_if_done()

    def _count(self, change: int) -> None:
        if self._ledger is not None:
            self._row.bytes_live += change
            self._ledger.total.live += change
