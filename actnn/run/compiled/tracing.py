"""Runs the rules on the compiler's stand-in tensors, so that its backward reads packed tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from actnn._torch.compiler import hint
from actnn._torch.dispatch import is_ordinary
from actnn.codec.format import NO_VECTORS, Format, Vectors
from actnn.plan.widths import FIRST_BITS, Goal
from actnn.rules.styles import Packing
from actnn.run.compiled.operators import TracedCodes
from actnn.run.controller import Controller
from actnn.run.executor import Executor
from actnn.run.nodes import tensors_in
from actnn.run.runner import Runner
from actnn.run.step import Form, Step
from actnn.run.tapes import Tapes
from actnn.run.usage import Row
from actnn.run.weights import mark_input
from actnn.saved import offloading
from actnn.saved.buffers import Saved
from actnn.saved.entry import Entry, Size
from actnn.saved.sources import Codes
from actnn.tape import Fills, Kind

_MOST_SITES_IN_AN_OPERATION = 1000


class Place(NamedTuple):
    """Where in the model an operator runs."""

    root: int | None  # the input that tags its module; None for the scope around the graph
    name: str
    is_relative: bool  # to the name of the root
    excluded: str

    @classmethod
    def within(cls, root: int | None, root_name: str, name: str, excluded: str) -> Place:
        if f"{name}.".startswith(f"{root_name}.") or not root_name:
            return cls(root, name[len(root_name) :].lstrip("."), True, excluded)
        return cls(root, name, False, excluded)

    def under(self, root_name: str) -> str:
        return ".".join(filter(None, [root_name * self.is_relative, self.name]))


class Input(NamedTuple):
    is_weight: bool
    fills: Fills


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

    counts_layers, can_change_rules, heads = True, False, None

    def __init__(self, step: Step, name: str, excluded: str) -> None:
        self.step, self._location = step, (name, excluded)
        self.may_exclude, self.tapes = bool(excluded), step.tapes

    def locate(self, skipped: int = 0) -> tuple[str, str]:
        return self._location


class _TracedStep(Step):
    """It has no widths, and its seeds number the sites."""

    def __init__(self, executor: Executor, form: Form) -> None:
        super().__init__(Controller(Goal()), 0, form, Tapes(form.plan_for, False, form.group_size))
        self.is_traced, self._executor = True, executor
        self.sites: dict[int, tuple[Entry, Row, Place]] = {}
        self.place, self.next_site = Place(None, "", True, ""), 0

    def entry(self, row: Row, size: Size, key: str = "") -> Entry:
        self.next_site += 1
        entry = Entry("traced", size, FIRST_BITS)
        row.kept, row.entries = "packed", (*row.entries, entry)
        self.sites[self.next_site] = entry, row, self.place
        return entry

    def pack(
        self,
        dense: Tensor,
        packing: Packing,
        formats: dict[int, Format],
        entry: Entry,
        row: Row,
        axis: Vectors = NO_VECTORS,
        affine: Vectors = NO_VECTORS,
    ) -> Codes:
        offloads = self.form.offload and offloading.is_worthwhile(dense)
        return TracedCodes(dense, packing, entry, self.next_site, offloads, (*axis, *affine))

    def hold(self, saved: Saved, row: Row | None, offloads: bool = False) -> bool:
        return True  # the compiler decides what its graph holds

    def count(self, holder: object, nbytes: int, row: Row) -> None:
        return None

    def next_seed(self) -> int:
        return self.next_site

    def notice(self, node: object) -> None:
        return None

    def probe(self, x: Tensor, node: object = None) -> None:
        self._executor.close()  # backward has begun, so the forward pass is whole

    def finished_sites(self) -> dict[int, Site]:
        sites = {row: number for number, (entry, row, _) in self.sites.items() if entry.is_stored}
        plain, latest = dict.fromkeys(self.sites, 0), next(iter(sites.values()), None)
        for row, count in self.usage.plain_bytes().items():
            latest = sites.get(row, latest)
            if latest is not None and row.kept != "exact":
                plain[latest] += count
        return {
            number: Site(
                place,
                row.operator,
                tuple(map(hint, row.shape)),
                hint(entry.size.elements),
                entry.size.kind,
                plain[number],
            )
            for number, (entry, row, place) in self.sites.items()
        }


class Tracer:
    """What is known of one graph."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.roots: dict[int | None, tuple[str, Form]] = {}  # with their signatures
        self.inputs: list[Input] = []  # as in the example that was compiled
        self.outputs: list[int | None] = []  # the operation behind each
        self.fills: dict[int | None, Fills] = {}  # in the results of operations
        self.is_plain = False
        self._sites: dict[int, Site] = {}
        self._pass: tuple[Runner, _TracedStep] | None = None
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
            mode = Runner(is_tracing=True)
            self._pass = mode, _TracedStep(mode.executor, self.roots[place.root][1])
        (mode, step), self._latest = self._pass, index
        step.form, step.place = self.roots[place.root][1], place
        step.next_site = index * _MOST_SITES_IN_AN_OPERATION
        fills = mode.fills
        for at, x in enumerate(tensors_in([args, kwargs])):
            if at in inputs and is_ordinary(x):
                mark_input(x, inputs[at].is_weight)
                if inputs[at].fills:
                    fills.mark(x, inputs[at].fills)
        with mode.within(PlacedScope(step, place.name, place.excluded)):
            result = function(*args, **kwargs)
        if isinstance(result, Tensor) and is_ordinary(result) and fills.of(result):
            self.fills[index] = fills.of(result)
        return result
