"""What steps hold for backward. A step only notes it; whoever asks adds it up."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from actnn.plan.entry import Entry


class Row(NamedTuple):
    """A tensor that an operator needs in backward."""

    module: str
    operator: str
    shape: tuple[int, ...]
    kept: str
    bits: int = 0
    before: int = 0  # the bytes that plain PyTorch would hold
    after: int = 0
    reason: str = ""
    entry: Entry | None = None
    storage: object = None  # memory that several rows name counts at the first of them


class Record(weakref.ref[object]):
    """Stands for some rows, whose bytes are live for as long as their holder is."""

    nbytes: int
    rows: Callable[[], Iterable[Row]]


class Usage:
    """The records of one step."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.entries: list[Entry] = []
        self.peak = 0  # of the bytes that all steps held while this one ran
        self.openers: set[int] = set()  # the ids of what has opened a scope for it
        self.sent = 0  # the bytes that have gone to the host
        self.hazards: set[str] = set()  # the keys of the tensors that a check has kept exact
        self.backward_has_run = False
        self.blocks = self.checkpointed_blocks = 0
        self.strategies: dict[str, str] = {}  # how each block ran
        self.untraced: dict[str, str] = {}  # why, for each block that has no graph
        self.token = object()  # stands for it where it must not be kept alive
        self.heads: list[str] = []  # the modules whose logits are lazy
        self.whole_logits: list[str] = []  # the operators that needed them whole

    def add(self, holder: object, nbytes: int, rows: Callable[[], Iterable[Row]]) -> None:
        self.records.append(record := Record(holder))
        record.nbytes, record.rows = nbytes, rows

    def live_bytes(self) -> int:
        return sum([each.nbytes for each in self.records if each() is not None])

    def before_and_after(self) -> tuple[int, int]:
        """Return the bytes that plain PyTorch would hold in all, and those that are held."""
        rows = [row for row, _ in self.rows()]
        return sum(row.before for row in rows), sum(row.after for row in rows)

    def rows(self) -> Iterator[tuple[Row, bool]]:
        """Yield each row, with shared memory counted once, and whether it is still live."""
        plain, held = set[int](), set[int]()
        for record in self.records:
            for row in record.rows():
                if row.storage is not None:
                    key, is_kept = id(row.storage), row.kept == "exact" and not row.entry
                    if key in plain:
                        row = row._replace(before=0)
                    if is_kept and key in held:
                        row = row._replace(kept="shared", after=0, reason="")
                    plain.update([key] if row.before else [])
                    held.update([key] if is_kept else [])
                yield row, record() is not None


class Meter:
    """The live bytes of all steps of one compressor."""

    def __init__(self) -> None:
        self._steps: list[Usage] = []

    def new_step(self) -> Usage:
        self._steps = [*(x for x in self._steps if x.live_bytes()), Usage()]
        return self._steps[-1]

    def count(self) -> int:
        return sum(each.live_bytes() for each in self._steps)

    def waiting_steps(self) -> int:
        """Return how many forward passes still hold something for backward."""
        return sum(bool(each.live_bytes()) for each in self._steps)
