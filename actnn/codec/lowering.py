"""The operators of columns.py for Inductor, which fuses them with their makers and readers.

Inductor's cache knows only the graph, so a change of the format needs new names for the operators.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import float32, int32

from actnn._torch.inductor import Loops, find_loops
from actnn.codec.columns import (
    LEAST_RANGE,
    WORD,
    codes_in_a_word,
    places_of_noise,
    top_code,
    window_of,
)


class _Lowerings:
    def __init__(self, loops: Loops) -> None:
        self._loops, self._ops = loops, loops.ops

    def _window(self, noise: Any, site: int) -> Any:
        view = self._loops.late(torch.ops.aten.slice.Tensor, noise, 0, *window_of(site))
        return view.make_loader()

    def _fraction(self, noise: Any, row: Any, column: Any) -> Any:
        places = places_of_noise(self._loops.index(row), self._loops.index(column))
        first, second, third = (noise([at.expression]) for at in places)
        total = first + second + third
        return total - self._ops.floor(total)

    def _squeezed(self, x: Any, count: int, code: Any) -> Any:
        def shifted(row: Any, column: Any, place: Any) -> Any:
            shift = self._ops.index_expr(place * (WORD // count), int32)
            return self._ops.bitwise_left_shift(code(row, column), shift)

        return self._loops.over_rows(x, int32, "xor_sum", count, shifted)

    def _code(self, words: Any, count: int, row: Any, column: Any) -> Any:
        ops, loops, bits = self._ops, self._loops, WORD // count
        shift = ops.index_expr((loops.index(row) % count).expression * bits, int32)
        word = loops.load_word(words, loops.quotient(row, count), column)
        return ops.bitwise_and(
            ops.bitwise_right_shift(word, shift), ops.constant(2**bits - 1, int32)
        )

    def pack_columns(self, x: Any, noise: Any, site: int, bits: int, group: int) -> Any:
        ops, loops, value = self._ops, self._loops, x.make_loader()
        table = self._window(noise, site)
        ends = [
            loops.over_rows(x, float32, how, group, lambda row, column, _: value([row, column]))
            for how in ("min", "max")
        ]
        loaders = [each.make_loader() for each in ends]

        def code(row: Any, column: Any) -> Any:
            low, high = (each([loops.quotient(row, group), column]) for each in loaders)
            span = ops.maximum(high - low, ops.constant(LEAST_RANGE, float32))
            level = (value([row, column]) - low) * (ops.constant(top_code(bits), float32) / span)
            whole = ops.to_dtype(level + self._fraction(table, row, column), int32)
            # A NaN's code must not reach those beside it.
            top = ops.constant(top_code(bits), int32)
            return ops.bitwise_and(ops.minimum(whole, top), top)

        return self._squeezed(x, codes_in_a_word(bits), code), *ends

    def unpack_columns(self, *args: Any) -> Any:
        ops, loops, (site, bits, group, rows) = self._ops, self._loops, args[4:8]
        words, (lows, highs) = args[0], (each.make_loader() for each in args[1:3])
        table = self._window(args[3], site)

        def value(row: Any, column: Any) -> Any:
            low, high = (each([loops.quotient(row, group), column]) for each in (lows, highs))
            code = ops.to_dtype(self._code(words, codes_in_a_word(bits), row, column), float32)
            level = code + ops.constant(0.5, float32) - self._fraction(table, row, column)
            return level * ((high - low) * ops.constant(1 / top_code(bits), float32)) + low

        return loops.each(args[0], float32, [rows, args[0].get_size()[1]], value)

    def pack_flags(self, flags: Any) -> Any:
        flag = flags.make_loader()
        return self._squeezed(flags, WORD, lambda *at: self._ops.to_dtype(flag([*at]), int32))

    def unpack_flags(self, words: Any, rows: Any, *turn: object) -> Any:
        ops = self._ops

        def flag(*at: Any) -> Any:
            return ops.ne(self._code(words, WORD, *at), ops.constant(0, int32))

        return self._loops.each(words, torch.bool, [rows, words.get_size()[1]], flag)

    def again(self, x: Any, *turn: object) -> Any:
        return self._loops.unchanged(x)


@functools.cache
def register() -> None:
    """It concerns only these operators, and so no other model."""
    if (loops := find_loops()) is None:
        return
    lowerings = _Lowerings(loops)
    for name in ("pack_columns", "unpack_columns", "pack_flags", "unpack_flags", "again"):
        loops.lower(getattr(torch.ops.actnn, name).default, getattr(lowerings, name))
