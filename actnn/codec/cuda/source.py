"""Writes the CUDA kernel of a program.

The text depends on the kinds of its sizes, never on the sizes or the widths of its codes. Those
are constants among the kernel's arguments, so a few kernels serve all layers and all batches.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from actnn.codec.layout import BLOCK, GROUP, sections_of
from actnn.codec.programs import tiling
from actnn.codec.programs.program import ALL, EACH, Line, Program
from actnn.codec.programs.terms import FUNCTIONS, RESULTS, Instruction
from actnn.cpp_extension.nvrtc import MAY_FUSE

_TYPES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
_UNITS = {GROUP: "Group", tiling.HALF_GROUP: "Half", 8: "Octet", 4: "Quad", 1: "Split"}
_LONGEST_SHORT_INDEX = 2**31 - 2**24  # all threads of a grid can step beyond it
_KERNEL = """{fusing}#include "cuda/coding.cuh"
#include "cuda/sums.cuh"

typedef Tile<{index}, {ending}> Here;
typedef DeviceFunctions F;

struct Job {{
  uint64_t seed;
  const uint64_t* salt;  // never null
  char* places[{places}];
  int64_t constants[{constants}];
}};

static ACTNN_INLINE void body(const Job& job, {parameters}) {{
  const int64_t* k = job.constants;
  [[maybe_unused]] const Eight ones = {{1, 1, 1, 1, 1, 1, 1, 1}};
  [[maybe_unused]] ACTNN_SHARED(memory);
  const Here at(k);
  {statements}
}}

extern "C" __global__ void __launch_bounds__({bounds}) program(const Job job) {{
  body(job, {arguments});
}}
"""
Getter = Callable[[Program, Instruction], Sequence[int]]


class Source(NamedTuple):
    """A kernel's text, and how to make its argument. That works for a miniature too."""

    text: str
    getters: list[tuple[Getter, int]]  # of the constants, each with its line
    pointers: list[int]  # the lines that have any

    def constants(self, program: Program) -> bytes:
        numbers = [x for get, at in self.getters for x in get(program, program.lines[at].step)]
        return struct.pack(f"{len(numbers)}Q", *(x % 2**64 for x in numbers))

    def places(self, program: Program) -> list[tuple[int, int]]:
        """Return each pointer's slot and offset. The host adds them up once for all threads."""
        return [each for at in self.pointers for each in _places(program, program.lines[at].step)]


def _places(program: Program, step: Instruction) -> list[tuple[int, int]]:
    assert step.place is not None
    slot, at, dtype = step.place
    if (coding := step.coding) is None:
        return [(slot, at - program.first * dtype.itemsize * (step.op == "store"))]
    parts = [(slot, at + part) for part in (0, *sections_of(coding.elements, coding.bits)[:3])]
    return parts if coding.starts is None else [*parts, (coding.starts, 0)]


def _stretch(program: Program, _: Instruction) -> Sequence[int]:
    return program.first, program.stop, tiling.gpu_tile(program.width)


def _number(_: Program, step: Instruction) -> Sequence[int]:
    return [int.from_bytes(ctypes.c_float(step.number), "little")]


def _payload(_: Program, step: Instruction) -> Sequence[int]:
    assert step.coding is not None
    return step.coding.bits, step.coding.elements


def _reach(program: Program, _: Instruction) -> Sequence[int]:
    return [max(each or 0 for each in program.reaches())]


def _divisor(index_bits: int, size: int) -> Sequence[int]:
    """Return the constants for `divided` of tiles.cuh, after Granlund and Montgomery (1994)."""
    shift = (size - 1).bit_length()
    return size, -(-(2 ** (index_bits - 1 + shift)) // size), shift


def _by_size(index_bits: int, _: Program, step: Instruction) -> Sequence[int]:
    """Return constants that divide by a run, or by a row if each element has its own channel."""
    size = step.inner if step.inner > 1 else step.channels
    return *_divisor(index_bits, size), BLOCK % size, BLOCK // size


def _by_channels(index_bits: int, _: Program, step: Instruction) -> Sequence[int]:
    return *_divisor(index_bits, step.channels), BLOCK // step.inner % step.channels


def _one(index_bits: int, *_: object) -> Sequence[int]:
    return *_divisor(index_bits, 1), 0, BLOCK


def _shared_bytes(step: Instruction) -> int:
    """Return the shared memory that a step takes for each thread."""
    return tiling.row_sum_bytes(step.inner) if step.op == "row_sum" else 0


def shared_bytes(program: Program) -> int:
    threads = tiling.threads_for(tiling.gpu_tile(program.width))
    return threads * sum(_shared_bytes(line.step) for line in program.lines)


def can_be_wide(program: Program) -> bool:
    """Return whether 16-byte accesses will do, if the tensors are aligned."""
    steps = [
        x.step for x in program.lines if x.step.op in ("dense", "store") or _is_by_columns(x.step)
    ]
    return program.stop % 8 == 0 and all(
        x.place.at % 16 == 0 for x in steps if x.op != "table" and x.place
    )


def _is_by_columns(step: Instruction) -> bool:
    return step.inner == 1 and step.channels % 8 == 0 and step.op in ("vector", "position", "table")


def has_long_index(program: Program) -> bool:
    periods = (line.step.inner * line.step.channels for line in program.lines)
    return max(program.stop, *periods) > _LONGEST_SHORT_INDEX


def axis_kind(step: Instruction, is_wide: bool) -> str:
    """Return the `Kind` of tiles.cuh by which a step's elements fall into channels."""
    if step.inner >= tiling.SHORTEST_RUN:
        return next(f"k{name}Runs" for size, name in _UNITS.items() if step.inner % size == 0)
    if is_wide and _is_by_columns(step):
        return next(f"k{name}Columns" for size, name in _UNITS.items() if step.channels % size == 0)
    return "kAnyhow"


def _kinds_of_sizes(program: Program, is_wide: bool) -> Hashable:
    """Return all that `_Writer` asks of the sizes that an outline leaves open."""
    steps = [x.step for x in program.lines if x.step.channels or x.step.op == "row_sum"]
    # Which sizes are equal decides which axes and constants are shared.
    sizes, stop = [size for x in steps for size in (x.inner, x.channels)], program.stop
    axes = [(axis_kind(x, is_wide), x.inner * x.channels < stop, _is_by_columns(x)) for x in steps]
    return is_wide, has_long_index(program), stop % GROUP > 0, *map(sizes.index, sizes), *axes


def source_of(program: Program, is_wide: bool) -> Source:
    """Return the kernel. It is written once for all batches whose sizes are of the same kinds."""
    known, key = program.outline.prepared, _kinds_of_sizes(program, is_wide)
    if key not in known:
        known[key] = _Writer(program, is_wide).source()
    source: Source = known[key]
    return source


def _depths(lines: Sequence[Line]) -> list[int]:
    """Return how many row sums come before each line. Vectors come late, to spare registers."""
    depths: list[int] = []
    for _, operands, _ in lines:
        depths.append(
            max((depths[x] + (lines[x].step.op == "row_sum") for x in operands), default=0)
        )
    for at in reversed(range(len(lines))):
        if lines[at].run != ALL and lines[at].step.op in (*FUNCTIONS, "vector"):
            depths[at] = min(
                depth for depth, x in zip(depths, lines, strict=True) if at in x.operands
            )
    return depths


def early_and_usual(program: Program) -> tuple[set[int], set[int]]:
    """Return the lines with which the first tiles fill tables, and those that all tiles need.

    A line in both runs twice in the first tiles, so that no register is held for their sake.
    """
    lines, reaches = program.lines, program.reaches()
    is_plain: list[bool] = []
    for step, operands, _ in lines:
        is_own = step.op in (*FUNCTIONS, "number", "vector", "table")
        is_plain.append(is_own and all(is_plain[each] for each in operands))
    results = {at for at, line in enumerate(lines) if line.step.op in RESULTS}
    early = {at for at in results if is_plain[at] and reaches[at] is not None}
    usual = results - early
    for at in reversed(range(len(lines))):
        for needed in (early, usual):
            needed.update(lines[at].operands if at in needed else ())
    return early, usual


def _over_blocks(statements: list[str]) -> list[str]:
    return ["ACTNN_EACH(b, 4) {", *(f"  {x}" for x in statements), "}"] if statements else []


class _Writer:
    """Line n gives the value `vn`, and pointer n is `pn`."""

    def __init__(self, program: Program, is_wide: bool) -> None:
        self._program, self._lines, self._is_wide = program, program.lines, is_wide
        self._index_bits = 64 if has_long_index(program) else 32
        self._early_lines, self._usual_lines = early_and_usual(program)
        self._ending = "kOctets" if program.stop % GROUP else "kGroups"
        self._ending = self._ending if is_wide else "kElements"
        self._pointers: list[int] = []
        self._parameters: list[str] = []
        self._sizes: dict[int, int] = {}  # the first of the constants that divide by each
        self._getters: list[tuple[Getter, int]] = [(_stretch, 0)]
        self._constants, self._shared = 3, 0
        self._axes: dict[tuple[int, int], str] = {}
        # The statements for single numbers, for the tile, and in the current loop over blocks.
        self._opening: list[str] = []
        self._tile: list[str] = []
        self._loop: list[str] = []
        self._declarations: list[str] = []
        self._early: list[str] = []  # of the first tiles alone, which copy vectors to tables
        self._sums: list[int] = []

    def source(self) -> Source:
        lines, depths = self._lines, _depths(self._lines)
        for depth in range(max(depths) + 1):
            for at in (at for at, each in enumerate(depths) if each == depth):
                if lines[at].step.op == "codes":
                    self._end_loop()  # it decodes all blocks at once, which takes 32 registers
                self._write(at, lines[at])
            self._end_loop()
            self._finish_sums()
        return Source(self._text(), self._getters, self._pointers)

    def _text(self) -> str:
        program, tile = self._program, self._tile
        if self._early:
            condition = f"!ACTNN_USUALLY(at.start >= Here::Index(k[{self._constant(_reach, 0)}]))"
            tile[:0] = [f"if ({condition}) {{", *_over_blocks(self._early), "}"]
        tile[:0] = self._declarations
        for at, line in enumerate(self._lines):
            if line.step.op == "pack":
                seed = "job.seed + *job.salt"
                arguments = f"at, {self._payload(at)}, {seed}, v{line.operands[0]}"
                operand = self._lines[line.operands[0]].step.op
                is_tame = program.may_fuse and operand == "standardize"
                tile.append(f"pack{self._coding(line, is_tame)}({arguments});")
        count = len(self._parameters)
        return _KERNEL.format(
            fusing=MAY_FUSE * program.may_fuse,
            index=f"uint{self._index_bits}_t",
            ending=self._ending,
            places=count,
            constants=self._constants,
            parameters=", ".join(self._parameters),
            statements="\n  ".join([*self._opening, *tile]),
            bounds=self._bounds(),
            arguments=", ".join(f"job.places[{n}]" for n in range(count)),
        )

    def _bounds(self) -> str:
        """Return the most threads and the blocks that must fit at once, which limit registers."""
        ops = [line.step.op for line in self._lines]
        if "row_sum" in ops:
            is_light = ops.count("dense") + ops.count("codes") == 1
            if is_light and self._ending == "kGroups" and self._program.width % 8 == 0:
                return "896, 1"  # 72 registers, so that two blocks fit even for rows of 14,336
            largest = tiling.threads_for(tiling.LARGEST_TILE)
            threads = min(largest, tiling.SHARED_BYTES // self._shared // tiling.WARP * tiling.WARP)
            return f"{threads}, {max(1, 384 // threads)}"  # 168 registers at most
        held = max(1, ops.count("codes")) + (not self._is_wide or self._index_bits > 32)
        held += 2 * any("kAnyhow" in each for each in self._declarations)
        return f"{tiling.threads_for(tiling.USUAL_TILE)}, {max(2, 6 - held)}"

    def _end_loop(self) -> None:
        self._tile += _over_blocks(self._loop)
        self._loop = []

    def _finish_sums(self) -> None:
        if sums := self._sums:
            self._tile += [*(f"sum{at}.publish();" for at in sums), "__syncthreads();"]
            self._tile += [f"sum{at}.combine(at);" for at in sums]
            if self._program.width % tiling.HALF_GROUP:
                self._tile.append("__syncthreads();")
            self._loop, self._sums = [f"sum{at}.load(b, v{at}[b]);" for at in sums], []

    # ---- Names

    def _constant(self, getter: Getter, at: int) -> int:
        """Add the getter's constants, and return the number of the first."""
        first = self._constants
        self._getters.append((getter, at))
        self._constants += len(getter(self._program, self._lines[at].step))
        return first

    def _memory(self, at: int) -> str:
        """Return the names of the line's pointers."""
        step, first = self._lines[at].step, len(self._parameters)
        names = [f"p{first + n}" for n in range(len(_places(self._program, step)))]
        const = "" if step.op in RESULTS else "const "
        # No `__restrict__`, because a result may overwrite an operand.
        self._parameters += [f"{const}char* {name}" for name in names]
        self._pointers.append(at)
        return ", ".join(names)

    def _payload(self, at: int) -> str:
        coding = self._lines[at].step.coding
        assert coding is not None
        starts = ", nullptr" if coding.starts is None else ""
        return f"{{{self._memory(at)}{starts}, k + {self._constant(_payload, at)}}}"

    @staticmethod
    def _coding(line: Line, last: bool) -> str:
        coding = line.step.coding
        assert coding is not None
        return f"<{coding.rotate:d}, {coding.starts is not None:d}, {last:d}>"

    def _axis(self, at: int) -> str:
        step, bits = self._lines[at].step, self._index_bits
        if (key := (step.inner, step.channels)) in self._axes:
            return self._axes[key]
        # The rows and the columns of a matrix share constants, so the compiler divides only once.
        if (size := step.inner if step.inner > 1 else step.channels) not in self._sizes:
            self._sizes[size] = self._constant(partial(_by_size, bits), at)
        by_inner = by_channels = self._sizes[size]
        is_by_row = step.inner > 1 and step.inner * step.channels >= self._program.stop
        wraps = step.op != "row_sum" and not (is_by_row and self._ending == "kGroups")
        if step.inner == 1:
            by_inner = self._constant(partial(_one, bits), at)
        elif wraps:
            by_channels = self._constant(partial(_by_channels, bits), at)
        name = self._axes[key] = f"axis{len(self._axes)}"
        kind = f"Axis<Here, {axis_kind(step, self._is_wide)}, {wraps:d}>"
        self._declarations.append(f"const {kind} {name}(at, k + {by_inner}, k + {by_channels});")
        return name

    def _operand(self, at: int, run: int) -> str:
        """Return a line's value, as a line with runs of this length sees it."""
        own = self._lines[at].run
        if own in (ALL, run):
            return f"v{at}" if own == ALL else f"v{at}[b][i]"
        axis = next(name for (inner, _), name in self._axes.items() if inner == own)
        return f"{axis}.pick(v{at}, b, i)"

    def _shared_memory(self, step: Instruction) -> str:
        before, self._shared = self._shared, self._shared + _shared_bytes(step)
        return f"memory + {before} * blockDim.x / 16"

    # ---- Statements

    def _write(self, at: int, line: Line) -> None:
        step, operands, run = line
        if run == ALL:
            given = ", ".join(f"v{each}" for each in operands)
            value = (
                f"F::{step.op}({given})"
                if operands
                else f"number_in(k[{self._constant(_number, at)}])"
            )
            return self._opening.append(f"const float v{at} = {value};")
        if step.op not in RESULTS:
            self._declarations.append(f"{'Share' if run == EACH else 'Runs'} v{at};")
        if statement := self._statement(at, line):
            self._early += [statement] * (at in self._early_lines)
            self._loop += [statement] * (at in self._usual_lines)

    def _statement(self, at: int, line: Line) -> str:
        (op, place, *_, coding), operands, run = line
        own, given = f"v{at}[b]", [f"v{each}[b]" for each in operands]
        kind, factors = place and _TYPES.get(place.dtype), ", ".join([*given, "ones"][:2])
        if op in FUNCTIONS:
            listed = ", ".join(self._operand(each, run) for each in operands)
            return f"ACTNN_EACH(i, {8 if run == EACH else 2}) {own}[i] = F::{op}({listed});"
        match op:
            case "dense":
                return f"at.load<{kind}>({self._memory(at)}, b, {own});"
            case "vector":
                return f"{self._axis(at)}.load<{kind}>({self._memory(at)}, b, {own});"
            case "position":
                return f"{self._axis(at)}.position(b, {own});"
            case "codes":
                assert coding is not None
                kind = f"Codes{self._coding(line, coding.dither)}"
                self._tile.append(f"const {kind} codes{at}(at, {self._payload(at)});")
                return f"codes{at}.decode(b, {own});"
            case "masked":
                return f"at.mask({self._memory(at)}, b, {given[0]}, {own});"
            case "row_sum":
                axis = self._axis(at)
                self._tile.append(
                    f"RowSum<decltype({axis})> sum{at}({axis}, {self._shared_memory(line.step)});"
                )
                self._sums.append(at)
                return f"sum{at}.add(b, {factors});"
            case "store":
                is_finite = line.step.number < torch.inf
                return f"at.store<{kind}, {is_finite:d}>({self._memory(at)}, b, {given[0]});"
            case "table":
                return f"{self._axis(at)}.store<{kind}>(at, {self._memory(at)}, b, {given[0]});"
        return ""  # a pack, which needs all blocks
