"""The bytes that steps hold for backward. The report shows them, and a budget reads their total."""

from __future__ import annotations

import weakref

from actnn.saved.entry import Entry


class Row:
    """A tensor that an operator needs in backward."""

    entries: tuple[Entry, ...] = ()  # what was packed for it
    bytes_before = 0
    bytes_after = 0
    bytes_freed = 0  # of those, since
    bytes_cut = 0  # no longer among them, as after repacking

    def __init__(
        self, module: str, operator: str, shape: tuple[int, ...], kept: str, bits: int, reason: str
    ) -> None:
        self.module, self.operator, self.shape = module, operator, shape
        self.kept, self.bits, self.reason = kept, bits, reason


class Holding(weakref.ref[object]):
    """Counts some bytes for as long as an object lives."""

    __slots__ = ("is_own", "is_spare", "nbytes", "row", "usage")
    nbytes: int
    row: Row | None
    usage: Usage | None  # None once it counts no longer
    is_own: bool  # only the graph holds it
    is_spare: bool  # backward may turn out not to need it

    def resize(self, nbytes: int) -> None:
        if self.usage is not None:
            change, self.nbytes = nbytes - self.nbytes, nbytes
            self.usage.meter.counted += change
            if self.row is not None:
                self.row.bytes_after += change
                self.row.bytes_cut -= change


class Meter:
    """The live bytes of all steps of one compressor.

    Freeing a buffer only appends to a list, so that backward runs no Python for it.
    """

    def __init__(self) -> None:
        self.counted = 0
        self.freed: list[Holding] = []
        self.steps: set[Usage] = set()  # a weak reference must be held for its callback to run

    @property
    def live(self) -> int:
        self.settle()
        return self.counted

    def settle(self) -> None:
        while self.freed:
            holding = self.freed.pop()
            if (usage := holding.usage) is not None:
                usage.release(holding)
                if holding.is_own and not usage.own:
                    usage.release_if_done()


class Usage:
    """Of one step."""

    def __init__(self, meter: Meter) -> None:
        self.meter, self.peak = meter, 0
        self.rows: list[Row] = []
        self.entries: list[Entry] = []
        self.openers: set[int] = set()  # ids of what has opened a scope for it
        self.open_scopes = 0
        self.backward_has_run = False
        self.layers = self.checkpointed_layers = 0
        # Of operators whose tensors are all small: their results' bytes, and those that they hold,
        # which only a step that looks into each node knows.
        self.small_results = self.small_held = 0
        self.own = 0
        self._holdings: list[Holding] = []
        self._without_row: list[Holding] = []

    def add_row(
        self,
        module: str,
        operator: str,
        shape: tuple[int, ...],
        kept: str,
        bits: int = 0,
        reason: str = "",
    ) -> Row:
        row = Row(module, operator, shape, kept, bits, reason)
        self.rows.append(row)
        if self._without_row:
            self.place_rest(row)
        return row

    def place_rest(self, row: Row) -> None:
        while self._without_row:
            holding = self._without_row.pop()
            if holding.usage is not None:
                holding.row = row
                row.bytes_after += holding.nbytes

    def hold(self, holder: object, nbytes: int, row: Row | None, is_own: bool = True) -> Holding:
        """Without a row it is a recipe's constant, and counts in the next row.

        The program may hold on to what is not our own, so that counts only until the last of our
        own has gone.
        """
        meter = self.meter
        holding = Holding(holder, meter.freed.append)  # type: ignore[arg-type]
        holding.nbytes, holding.row, holding.usage = nbytes, row, self
        holding.is_own, holding.is_spare = is_own, row is None
        if not self._holdings:
            meter.steps.add(self)
        self._holdings.append(holding)
        self.own += is_own
        meter.counted += nbytes
        if row is None:
            self._without_row.append(holding)
        else:
            row.bytes_after += nbytes
        return holding

    def release(self, holding: Holding) -> None:
        holding.usage, row = None, holding.row
        self.own -= holding.is_own
        self.meter.counted -= holding.nbytes
        if row is not None and holding.is_spare and self.open_scopes:
            row.bytes_after -= holding.nbytes
        elif row is not None:
            row.bytes_freed += holding.nbytes

    def release_if_done(self) -> None:
        if not (self.own or self.open_scopes):
            for holding in self._holdings:
                if holding.usage is not None:
                    self.release(holding)
            self._holdings, self._without_row = [], []
            self.meter.steps.discard(self)

    def note_peak(self) -> None:
        self.peak = max(self.peak, self.meter.live)
