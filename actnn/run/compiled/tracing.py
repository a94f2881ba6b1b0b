"""Runs the rules on the compiler's stand-in tensors, so that its backward reads packed tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn._torch.autograd import next_node_number
from actnn._torch.compiler import formula_of, hint
from actnn._torch.dispatch import is_ordinary
from actnn.codec.format import EXACT, NO_VECTORS, Format, Vectors
from actnn.codec.matrices import reading_order
from actnn.plan.footprints import INPUT
from actnn.plan.peak import Way
from actnn.plan.widths import Goal
from actnn.rules.rule import Rule
from actnn.rules.styles import Packing
from actnn.run.checkpoints import read_for_recomputing
from actnn.run.compiled.codes import ColumnCodes, NativeCodes, TracedCodes, fits_columns
from actnn.run.compiled.program import Place, Program, Root
from actnn.run.compiled.recomputing import in_block, stands_for
from actnn.run.controller import Controller
from actnn.run.executor import Executor
from actnn.run.nodes import tensors_in
from actnn.run.readers import keep_for_others
from actnn.run.runner import Runner
from actnn.run.step import Form, Scope, Step
from actnn.run.tapes import Tapes
from actnn.run.usage import Row
from actnn.run.weights import mark_input
from actnn.saved import offloading
from actnn.saved.buffers import Saved
from actnn.saved.entry import Entry, Size
from actnn.saved.sources import Codes, Context
from actnn.tape import Fills

Ways = tuple[tuple[Way, bool], ...]  # of each stretch, and whether it offloads


class Setting(NamedTuple):
    """What a graph is traced with."""

    forms: dict[Root, Form]
    needs_eager_sizes: Collection[Root]  # for an activation budget, which is exact to the byte
    ways: Ways
    hazards: Collection[int]  # the ranks of the operations that have met one
    # For the nth tensor of an operator there: its width, and the width that the noise asks for.
    widths: Callable[[Place, str, int], tuple[int, int]]
    packs_inputs: Collection[int]  # blocks, by their root


class Site(NamedTuple):
    """A tensor that the compiled forward pass packs."""

    place: Place
    operator: str
    shape: tuple[Any, ...]  # these three may be formulas
    elements: Any
    nbytes: Any
    size: Size  # in the example that was compiled
    bits: int
    wanted_bits: int
    is_stored: bool
    plain_bytes: int  # what PyTorch would keep for it, and for all up to the next site


class PlacedScope:
    """The scope of one operator of a graph."""

    counts_layers = True

    def __init__(self, step: Step, name: str, excluded: str, heads: Any = None) -> None:
        self.step, self._location, self.heads = step, (name, excluded), heads
        self.may_exclude, self.tapes = bool(excluded), step.tapes

    def locate(self, skipped: int = 0) -> tuple[str, str]:
        return self._location


class _TracedStep(Step):
    noise: Tensor
    place: Place
    is_careful = _has_gradient = False

    def __init__(self, executor: Executor, form: Form, setting: Setting) -> None:
        super().__init__(Controller(Goal()), 0, form, Tapes(form.plan_for, False, form.group_size))
        self.is_traced, self._executor, self._setting = True, executor, setting
        self._sites: dict[Entry, tuple[Row, Place]] = {}
        self._bytes: dict[Entry, Any] = {}

    def entry(self, row: Row, size: Size) -> Entry:
        key = self.name(str(self.place[:3]), row.operator)
        bits, wanted = self._setting.widths(self.place, row.operator, int(key.rpartition(":")[2]))
        entry = Entry(key, size, bits)
        entry.wanted_bits, row.kept, row.entries = wanted, "packed", (*row.entries, entry)
        self._sites[entry] = row, self.place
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
        offloads = self.offloads and offloading.is_worthwhile(dense)
        arguments = dense, packing, entry, (*axis, *affine)
        codes: TracedCodes
        if entry.bits == EXACT and not offloads:
            codes = TracedCodes(*arguments)
        elif fits_columns(packing.scheme) and not (
            offloads or self.place.root in self._setting.needs_eager_sizes
        ):
            (codes := ColumnCodes(*arguments)).pack(self.noise, len(self._sites))
        else:
            (codes := NativeCodes(*arguments)).pack(offloads)
        self._bytes[entry] = self._bytes.get(entry, 0) + codes.nbytes
        return codes

    def meets_hazard(self, rule: Rule, tensors: Sequence[Tensor], scope: Scope) -> bool:
        return self.is_careful

    def hold(self, saved: Saved, row: Row | None, offloads: bool = False) -> bool:
        return True  # the compiler decides what its graph holds

    def count(self, holder: object, nbytes: int, row: Row) -> None:
        return None

    def notice(self, node: object) -> None:
        return None

    def note_gradient(self, grad: Tensor) -> None:
        if not self._has_gradient:
            self._has_gradient = True
            self._executor.close()  # backward has begun, so the forward pass is whole
            reading_order.begin(grad[(0,) * grad.dim()].isnan())

    def probe(self, x: Tensor, node: object = None) -> None:
        return None

    def sites(self) -> dict[str, Site]:
        stored = {row: entry for entry, (row, _) in self._sites.items() if entry.is_stored}
        plain, latest = dict.fromkeys(self._sites, 0), next(iter(stored.values()), None)
        for row, count in self.usage.plain_bytes().items():
            latest = stored.get(row, latest)
            if latest is not None and row.kept != "exact":
                plain[latest] += count
        return {
            x.key: Site(
                place,
                row.operator,
                tuple(map(formula_of, row.shape)),
                formula_of(x.size.elements),
                formula_of(self._bytes.get(x, 0)),
                x.size._replace(elements=hint(x.size.elements)),
                x.bits,
                x.wanted_bits,
                x.is_stored,
                plain[x],
            )
            for x, (row, place) in self._sites.items()
        }


class Tracer:
    """For one compilation of a program."""

    def __init__(self, program: Program, setting: Setting) -> None:
        self._program, self._setting = program, setting
        self.fills: dict[int | None, Fills] = {}  # in the results of operations
        self.has_traced = False
        self._sites: dict[str, Site] = {}
        self._pass: tuple[Runner, _TracedStep] | None = None
        self._latest = -1.0

    def sites(self) -> list[Site]:
        if self._pass is not None:
            self._sites, self._pass = self._sites | self._pass[1].sites(), None
            reading_order.begin(None)
        return [*self._sites.values()]

    def _begin(self, number: float, place: Place, noise: Tensor) -> tuple[Runner, _TracedStep]:
        form, self.has_traced = self._setting.forms[place.root], True
        if self._pass is None or number <= self._latest:  # the compiler runs a graph several times
            self.sites()
            runner = Runner(is_tracing=True)
            self._pass = runner, _TracedStep(runner.executor, form, self._setting)
        step, self._latest = self._pass[1], number
        step.form, step.place, step.noise = form, place, noise
        step.offloads = self._setting.ways[self._program.stretch_of(round(number))][1]
        return self._pass

    def trace(self, number: int, noise: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        function, place, inputs = self._program.operations[number]
        (runner, step), stretch = (
            self._begin(number, place, noise),
            self._program.stretch_of(number),
        )
        fills, way = runner.fills, self._setting.ways[stretch][0]
        for at, x in enumerate(tensors_in([args, kwargs])):
            if at in inputs and is_ordinary(x):
                mark_input(x, inputs[at].is_weight)
                if inputs[at].fills:
                    fills.mark(x, inputs[at].fills)
        if way is Way.PACK:
            step.is_careful = self._program.ranks[number] in self._setting.hazards
            with runner.within(PlacedScope(step, place.name, place.excluded)):
                result = function(*args, **kwargs)
        else:
            with nullcontext() if way is Way.KEEP else in_block(stretch):
                result = function(*args, **kwargs)
            fills.follow(function, args, kwargs, result)
            runner.nodes.next = next_node_number()
        if isinstance(result, Tensor) and is_ordinary(result) and fills.of(result):
            self.fills[number] = fills.of(result)
        return result

    def pack_inputs(self, nth: int, noise: Tensor, inputs: Sequence[Tensor]) -> None:
        """Of the nth block, which is about to begin."""
        block, context = self._program.blocks[nth], Context()
        runner, step = self._begin(block.nodes.start - 0.25, Place(block.root, "", True, ""), noise)
        context.is_traced = True
        for x in inputs:
            if not (x.requires_grad and is_ordinary(x)):
                continue
            kept, _ = keep_for_others(runner.executor, step, "", INPUT, x, read_for_recomputing)
            if kept is not None:
                with torch.no_grad(), in_block(2 * nth + 1):
                    reading_order.begin(noise)
                    stands_for(x, kept.load(context))
        runner.nodes.next = next_node_number()
