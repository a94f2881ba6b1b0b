"""A program as the CPU library's interpreter takes it: the structures of cpu/actnn.h."""

from __future__ import annotations

import math
import struct

from actnn.codec.layout import DTYPES, GROUP
from actnn.codec.programs.program import Line, Outline, Program
from actnn.codec.programs.terms import OPS, RESULTS, Coding

_PROGRAM, _STEP = struct.Struct("3q2i"), struct.Struct("6q11if")
_ALWAYS = 2**62  # the reach of a step that all elements need
_OP_CODES = {op: code for code, op in enumerate(OPS)}
_TYPE_CODES: dict[object, int] = {dtype: code for code, dtype in enumerate(DTYPES)}
_NO_CODING = Coding(0, 0, False, False)
_LEAST_TILE, _CACHED_FLOATS = 1024, 6144  # three quarters of a first-level cache


def _registers(outline: Outline) -> list[int]:
    """Return each line's register. It is never an operand's, since steps write past a run's end."""
    last_uses = {each: at for at, line in enumerate(outline.lines) for each in line.operands}
    rooms: list[int] = []
    taken: set[int] = set()
    for at, (step, operands, _) in enumerate(outline.lines):
        needs_one = step.op != "number" and step.op not in RESULTS
        rooms.append(min({*range(len(taken) + 1)} - taken) if needs_one else -1)
        taken |= {rooms[at]} - {-1}
        taken -= {rooms[each] for each in operands if last_uses[each] == at}
    return rooms


def _step(line: Line, room: int, reach: int | None) -> bytes:
    (op, place, channels, inner, number, coding), operands, run = line
    slot, at, dtype = place or (0, 0, None)
    count, bits, dither, rotate, starts, _ = coding or _NO_CODING
    sizes = at, channels, inner, run, reach or _ALWAYS, count
    kinds = _OP_CODES[op], _TYPE_CODES.get(dtype, 0), slot, -1 if starts is None else starts
    links = max(room, 0), *(*operands, -1, -1, -1)[:3]
    return _STEP.pack(*sizes, *kinds, bits, dither, rotate, *links, number)


def _shared_parts(outline: Outline) -> tuple[list[int], list[bytes], tuple[int, int, int]]:
    """Return the registers, the steps that have no sizes, and the end of the program's header."""
    rooms, least = _registers(outline), math.lcm(outline.width, GROUP)
    registers = max(0, *rooms) + 1
    tile = least * max(1, max(_LEAST_TILE, _CACHED_FLOATS // registers) // least)
    steps = [
        b"" if line.step.place else _step(line, room, None)
        for line, room in zip(outline.lines, rooms, strict=True)
    ]
    return rooms, steps, (tile, len(rooms), registers)


def described(program: Program) -> bytes:
    outline = program.outline
    if (shared := outline.prepared.get(described)) is None:
        shared = outline.prepared[described] = _shared_parts(outline)
    rooms, steps, header = shared
    pieces = [
        _step(line, room, reach) if reach or not step else step
        for line, room, step, reach in zip(
            program.lines, rooms, steps, program.reaches(), strict=True
        )
    ]
    return b"".join([_PROGRAM.pack(program.first, program.stop, *header), *pieces])
