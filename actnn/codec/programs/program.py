"""`Program`: terms put in order, each once, with all that the back ends need to know of them."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import lt
from typing import Any, NamedTuple

from torch import Tensor

from actnn.codec.layout import DTYPES, GROUP, ceil_div, is_dense, sections_of
from actnn.codec.programs import tiling
from actnn.codec.programs.terms import (
    FUNCTIONS,
    RESULTS,
    Coding,
    Formula,
    Instruction,
    Place,
    Term,
    Varying,
    evaluate,
)

ALL, EACH = 0, 1  # beside the length of a run: the elements that share a value
_numbers = itertools.count()
BY_NUMBER: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()


class Line(NamedTuple):
    """A step of a program."""

    step: Instruction
    operands: tuple[int, ...]  # earlier lines
    run: int


def run_of(inner: int) -> int:
    return inner if inner >= tiling.SHORTEST_RUN else EACH


class Outline:
    """What the programs share that differ only in their varying sizes."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines, steps = lines, [line.step for line in lines]
        self.placed = [at for at, x in enumerate(steps) if x.place]  # only these have such sizes
        self.width = max((x.inner for x in steps if x.op == "row_sum"), default=1)
        self.packs = any(x.op == "pack" for x in steps)
        # A fused multiply-add rounds differently, and saves a GPU an instruction.
        self.may_fuse = not any(x.coding and x.coding.is_stored for x in steps)
        self.must_start_at_0 = any(x.op in ("row_sum", "table", "pack") for x in steps)
        self.prepared: dict[object, Any] = {}  # by each back end

    def filled(self, sizes: dict[Any, int]) -> list[Line]:
        """Return the lines with a size in place of each blank."""
        lines, size = [*self.lines], sizes.get
        for at in self.placed:
            (op, place, channels, inner, number, coding), operands, run = lines[at]
            assert place is not None
            place = Place(place.slot, size(place.at, place.at), place.dtype)
            coding = coding and Coding(size(coding.elements, coding.elements), *coding[1:])
            step = Instruction(op, place, size(channels, channels), inner, number, coding)
            lines[at] = Line(step, operands, run)
        return lines


class Program:
    """For the elements `first` to `stop`, of `tensors` tensors: the inputs, then the outputs."""

    def __init__(
        self, outline: Outline, sizes: dict[Any, int], tensors: int, first: int, stop: int
    ) -> None:
        self.outline, self.lines, self.first, self.stop = (
            outline,
            outline.filled(sizes),
            first,
            stop,
        )
        self.width, self.packs, self.may_fuse = outline.width, outline.packs, outline.may_fuse
        if (
            first % GROUP
            or not 0 <= first < stop
            or stop % self.width
            or (first and outline.must_start_at_0)
        ):
            raise ValueError(f"this program cannot run on the elements {first} to {stop}")
        self.sizes = [0] * tensors
        for at in outline.placed:
            for slot, size in self._needs(self.lines[at].step):
                self.sizes[slot] = max(self.sizes[slot], size)
        self.prepared: dict[object, Any] = {}  # by each back end
        self.number = next(_numbers)
        BY_NUMBER[self.number] = self

    def extent(self, step: Instruction) -> int:
        """Return the bytes from its place on that a step may touch."""
        assert step.place is not None
        if step.coding:
            return sections_of(step.coding.elements, step.coding.bits).end
        if step.op == "masked":
            return ceil_div(self.stop, 8)
        count = self.stop - self.first * (step.op == "store")
        return (
            count if step.op in ("dense", "store") else step.channels
        ) * step.place.dtype.itemsize

    def _needs(self, step: Instruction) -> Iterator[tuple[int, int]]:
        place = step.place
        assert place is not None
        yield place.slot, place.at + self.extent(step)
        skipped = self.first * place.dtype.itemsize if step.op == "dense" else 0
        if place.at + skipped < 0 or not (
            step.coding or step.op == "masked" or place.dtype in DTYPES
        ):
            raise ValueError(f"a program cannot reach {place}")
        if coding := step.coding:
            is_whole = self.stop == coding.elements or step.op == "codes"
            if not (1 <= coding.bits <= 8 and self.stop <= coding.elements and is_whole):
                raise ValueError(f"there are no {self.stop} elements in {coding}")
            if coding.starts is not None:
                yield coding.starts, 8 * (ceil_div(coding.elements, GROUP) + 1)

    def refusal(self, tensors: Sequence[Tensor]) -> ValueError | None:
        """Return an error if the tensors do not fit, which a raw pointer cannot show."""
        sizes, devices = [x.nbytes for x in tensors], {str(x.device) for x in tensors}
        if len(sizes) != len(self.sizes) or any(map(lt, sizes, self.sizes)):
            return ValueError(f"a buffer is truncated: there are {sizes} bytes, not {self.sizes}")
        if len(devices) > 1 or not all(map(is_dense, tensors)):
            return ValueError(
                f"a kernel needs dense tensors on one device, not on {sorted(devices)}"
            )
        return None

    def reaches(self) -> list[int | None]:
        """Return, for each line that only tables need, the element from which they do not."""
        steps = (self.lines[at].step for at in self.outline.placed)
        if not any(x.op == "table" and x.inner * x.channels < self.stop for x in steps):
            return [None] * len(self.lines)
        reaches: list[int | None] = [0] * len(self.lines)
        for at, (step, operands, _) in reversed([*enumerate(self.lines)]):
            if step.op == "table" and step.inner * step.channels < self.stop:
                reaches[at] = step.inner * step.channels
            elif step.op not in (*FUNCTIONS, "vector"):
                reaches[at] = None
            for each in operands:
                own, other = reaches[at], reaches[each]
                reaches[each] = None if own is None or other is None else max(own, other)
        return reaches


class _Ordering:
    """Gives each term a line, behind those of its operands."""

    def __init__(self, tensors: int, outputs: int) -> None:
        self.lines: list[Line] = []
        self._tensors, self._outputs = tensors, outputs
        self._known: dict[Line, int] = {}
        self._seen: dict[Term, int] = {}

    def add(self, term: Term) -> int:
        if term not in self._seen:
            # The deepest first, so that the others' values are not held while it is worked out.
            for each in sorted(term.operands, key=lambda x: -x.depth):
                self.add(each)
            self._seen[term] = self._add(term.step, [self._seen[each] for each in term.operands])
        return self._seen[term]

    def _add(self, step: Instruction, operands: list[int]) -> int:
        if (place := step.place) and place.slot < 0:
            step = step._replace(
                place=place._replace(slot=self._tensors - self._outputs - 1 - place.slot)
            )
        runs = [self.lines[each].run for each in operands]
        if step.op in FUNCTIONS:
            # Beside values of each element, an interpreter follows the runs of one length.
            run, longest = (EACH if len({*runs} - {ALL}) > 1 else max(runs)), max(runs)
            wanted = [each if each in (ALL, longest) else EACH for each in runs]
        else:
            run = ALL if step.op == "number" else run_of(step.inner)
            is_tabled = step.op == "table" and runs[0] in (ALL, run)
            wanted = [run if is_tabled else EACH] * len(runs)
        spread = (
            each if has == wants else self._line(Line(Instruction("copy"), (each,), wants))
            for each, has, wants in zip(operands, runs, wanted, strict=True)
        )
        return self._line(Line(step, tuple(spread), run))

    def _line(self, line: Line) -> int:
        if line not in self._known:
            self._known[line] = len(self.lines)
            self.lines.append(line)
        return self._known[line]


@dataclass(frozen=True, eq=False)
class _Blank:
    """Stands for a varying size in an outline. Computing with it raises."""


_blank = functools.cache(lambda number: _Blank())


def _with_blanks(formula: tuple[Any, ...], blanks: dict[int, _Blank]) -> Any:
    """Return the formula without its varying sizes, which go to `blanks`."""
    parts = [*formula]
    for at, part in enumerate(parts):
        if type(part) is Varying:
            parts[at] = blanks.get(part) or blanks.setdefault(int(part), _blank(len(blanks)))
        elif isinstance(part, tuple):
            parts[at] = _with_blanks(part, blanks)
    return tuple.__new__(type(formula), parts)


@functools.lru_cache(maxsize=2048)
def _outline_for(formula: Formula, tensors: int, outputs: int) -> Outline:
    results, ordering = evaluate(formula), _Ordering(tensors, outputs)
    for term in results if isinstance(results, list) else [results]:
        assert term.step.op in RESULTS
        ordering.add(term)
    return Outline(ordering.lines)


@functools.lru_cache(maxsize=4096)
def program_for(formula: Formula, tensors: int, outputs: int, first: int, stop: int) -> Program:
    """Return the program of a formula, which gives one result or a list of them."""
    blanks: dict[int, _Blank] = {}
    outline = _outline_for(_with_blanks(formula, blanks), tensors, outputs)
    return Program(outline, {x: size for size, x in blanks.items()}, tensors, first, stop)
