"""A program as the CPU library's interpreter takes it: the structures of cpu/actnn.h."""

from __future__ import annotations

import math
import struct

from actnn.codec.layout import DTYPES, GROUP
from actnn.codec.programs.program import Program
from actnn.codec.programs.terms import OPS, RESULTS, Coding, Place

_PROGRAM, _STEP = struct.Struct("3q2i"), struct.Struct("6q11if")
_LEAST_TILE, _CACHED_FLOATS = 1024, 6144  # three quarters of a first-level cache


def _registers(program: Program) -> list[int]:
    """Return each line's register. It is never an operand's, since steps write past a run's end."""
    last_uses = {each: at for at, line in enumerate(program.lines) for each in line.operands}
    rooms: list[int] = []
    taken: set[int] = set()
    for at, (step, operands, _) in enumerate(program.lines):
        needs_one = step.op != "number" and step.op not in RESULTS
        rooms.append(min({*range(len(taken) + 1)} - taken) if needs_one else -1)
        taken |= {rooms[at]} - {-1}
        taken -= {rooms[each] for each in operands if last_uses[each] == at}
    return rooms


def described(program: Program) -> bytes:
    rooms, least = _registers(program), math.lcm(program.width, GROUP)
    registers = max(0, *rooms) + 1
    tile = least * max(1, max(_LEAST_TILE, _CACHED_FLOATS // registers) // least)
    pieces = [_PROGRAM.pack(program.first, program.stop, tile, len(rooms), registers)]
    for (step, operands, run), room, reach in zip(
        program.lines, rooms, program.reaches(), strict=True
    ):
        slot, at, dtype = step.place or Place(0)
        count, *style, starts, _ = step.coding or Coding(0, 0, False, False)
        sizes = at, step.channels, step.inner, run, reach or program.stop, count
        kinds = OPS.index(step.op), DTYPES.index(dtype) if dtype in DTYPES else 0
        slots, links = (slot, -1 if starts is None else starts), (*operands, -1, -1, -1)[:3]
        pieces.append(_STEP.pack(*sizes, *kinds, *slots, *style, max(room, 0), *links, step.number))
    return b"".join(pieces)
