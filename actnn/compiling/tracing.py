"""Runs the rules on the compiler's stand-in tensors, so that its backward reads the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn.control.controller import Controller
from actnn.control.entry import Entry, Kind, Size
from actnn.control.ledger import Row
from actnn.control.planning import FIRST_BITS, Goal
from actnn.control.step import Form, Step
from actnn.ops.mode import Mode
from actnn.ops.watcher import tensors_in
from actnn.store.saver import settle_deferred
from actnn.store.values import Sentinels, Values
from actnn.store.weights import mark_input
from actnn.torch_internals import hint, is_ordinary

_MOST_SITES_IN_AN_OPERATION = 1000


class Place(NamedTuple):
    """Where in the model an operator runs."""

    root: int | None  # the input that tags its module; None for the scope around the graph
    name: str
    is_relative: bool  # to the name of the root
    is_excluded: bool

    @classmethod
    def within(cls, root: int | None, root_name: str, name: str, is_excluded: bool) -> Place:
        if f"{name}.".startswith(f"{root_name}.") or not root_name:
            return cls(root, name[len(root_name) :].lstrip("."), True, is_excluded)
        return cls(root, name, False, is_excluded)

    def under(self, root_name: str) -> str:
        return ".".join(filter(None, [root_name * self.is_relative, self.name]))


class Input(NamedTuple):
    is_weight: bool
    sentinels: Sentinels


class Operation(NamedTuple):
    function: Callable[..., Any]
    place: Place
    inputs: dict[int, Input]  # which of its tensors come from outside the graph


class Site(NamedTuple):
    """A tensor that the compiled forward pass packs."""

    place: Place
    operator: str
    shape: tuple[int, ...]  # in the example that was compiled
    elements: int
    kind: Kind
    plain_bytes: int  # what PyTorch would keep for it, and for all up to the next site


class PlacedScope:
    """The scope of one operator of a graph."""

    def __init__(self, step: Step, name: str, is_excluded: bool) -> None:
        self.step, self._location = step, (name, is_excluded)
        self.may_exclude = is_excluded

    def locate(self) -> tuple[str, bool]:
        return self._location


class _TracedStep(Step):
    """It has no widths, and its seeds number the sites."""

    is_traced = True

    def __init__(self, values: Values) -> None:
        super().__init__(Controller(Goal()), 0, Form())
        self._values = values
        self.sites: dict[int, tuple[Entry, Place]] = {}
        self.place, self.next_site = Place(None, "", True, False), 0

    def entry(self, row: Row, size: Size, key: str = "") -> Entry:
        row.key, self.next_site = "traced", self.next_site + 1
        self.sites[self.next_site] = Entry(row, size, FIRST_BITS), self.place
        return self.sites[self.next_site][0]

    def next_seed(self) -> int:
        return self.next_site

    def notice(self, node: object) -> None:
        return None

    def probe(self, device: torch.device) -> None:
        settle_deferred(self._values)  # backward has begun, so the forward pass is whole

    def finished_sites(self) -> dict[int, Site]:
        sites = {entry.row: number for number, (entry, _) in self.sites.items() if entry.is_stored}
        plain, latest = dict.fromkeys(self.sites, 0), next(iter(sites.values()), None)
        for row in self.ledger.rows:
            latest = sites.get(row, latest)
            if latest is not None and row.kept != "exact":
                plain[latest] += hint(row.bytes_before)
        return {
            number: Site(
                place,
                entry.row.operator,
                tuple(map(hint, entry.row.shape)),
                hint(entry.size.elements),
                entry.size.kind,
                plain[number],
            )
            for number, (entry, place) in self.sites.items()
        }


class Tracer:
    """What is known of one graph."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.roots: dict[int | None, tuple[str, Form]] = {}  # with their signatures
        self.inputs: list[Input] = []  # as in the example that was compiled
        self.outputs: list[int | None] = []  # the operation behind each
        self.sentinels: dict[int | None, Sentinels] = {}  # in the results of operations
        self.is_plain = False
        self._sites: dict[int, Site] = {}
        self._pass: tuple[Mode, _TracedStep] | None = None
        self._latest = -1

    def sites(self) -> dict[int, Site]:
        if self._pass is not None:
            self._sites = dict(sorted((self._sites | self._pass[1].finished_sites()).items()))
            self._pass = None
        return self._sites

    def trace(self, index: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function, place, inputs = self.operations[index]
        if self.is_plain:
            return function(*args, **kwargs)
        if self._pass is None or index <= self._latest:  # the compiler runs a graph several times
            self.sites()
            mode = Mode(is_tracing=True)
            self._pass = mode, _TracedStep(mode.watcher.values)
        (mode, step), self._latest = self._pass, index
        step.form, step.place = self.roots[place.root][1], place
        step.next_site = index * _MOST_SITES_IN_AN_OPERATION
        values = mode.watcher.values
        for at, x in enumerate(tensors_in([args, kwargs])):
            if at in inputs and is_ordinary(x):
                mark_input(x, inputs[at].is_weight)
                if inputs[at].sentinels:
                    values.mark_sentinels(x, inputs[at].sentinels)
        with mode.within(PlacedScope(step, place.name, place.is_excluded)):
            result = function(*args, **kwargs)
        if isinstance(result, Tensor) and is_ordinary(result) and values.sentinels(result):
            self.sentinels[index] = values.sentinels(result)
        return result
