"""The column format, which a compiler can fuse: a matrix whose codes keep their columns.

A word holds the codes of a few adjacent rows, and a range serves some rows of one column. So each
element follows from three loads at its own column. docs/format.md describes it. The operators here
are its definition, and lowering.py says the same to Inductor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from actnn.codec.layout import GROUP, ceil_div
from actnn.codec.operators import operator

WORD = 32
LEAST_RANGE = 1e-30  # so that its reciprocal is finite
# The table of noise has a part for rows, one for runs of rows, and one for columns.
_ROWS, _COLUMNS = 1024, 2048
# Each packed tensor has a window on it, which begins at a multiple of the alignment.
_WINDOW, _SITES, _ALIGNMENT = 2 * _ROWS + _COLUMNS, 256, 4
_ELEMENTS_AT_ONCE, _MOST_STRIPS = 2**15, 16


def codes_in_a_word(bits: int) -> int:
    return WORD // bits


def top_code(bits: int) -> int:
    """Four codes of 7 bits leave room for an eighth each."""
    return (1 << WORD // codes_in_a_word(bits)) - 1


def spent_bits(bits: int) -> float:
    """For each element, with its share of the word's spare bits and of the range."""
    return WORD / codes_in_a_word(bits) + 2 * WORD / GROUP


def rows_in_a_group(rows: Any) -> int:
    """As even as they can be, unless their number varies."""
    return ceil_div(int(rows), ceil_div(int(rows), GROUP)) if _is_fixed(rows) else GROUP


def _is_fixed(size: Any) -> bool:
    return isinstance(size, int) or getattr(size, "is_number", False)


def noise_table(seed: int, device: torch.device) -> Tensor:
    """All the noise of one call of a graph. It draws from no random stream of the user's."""
    generator = torch.Generator(device).manual_seed(seed)
    size = _WINDOW + _SITES * _ALIGNMENT
    return torch.rand(size, generator=generator, device=device, dtype=torch.float32)


def window_of(site: int) -> tuple[int, int]:
    start = site % _SITES * _ALIGNMENT
    return start, start + _WINDOW


def places_of_noise(row: Any, column: Any) -> tuple[Any, ...]:
    """An element's noise is the fraction of the sum of these, so that of any two is independent."""
    return row % _ROWS, _ROWS + row // _ROWS % _ROWS, 2 * _ROWS + column % _COLUMNS


def _indices(rows: int, size: int, device: torch.device) -> Tensor:
    """Of the rows, `size` at a time. The last one fills up."""
    count = ceil_div(rows, size) * size
    return torch.arange(count, device=device).clamp_max(rows - 1).view(-1, size)


def _strips(rows: int, columns: int) -> list[slice]:
    """Of the columns, so that temporaries stay small where no compiler fuses these operators."""
    width = max(ceil_div(columns, _MOST_STRIPS), ceil_div(_ELEMENTS_AT_ONCE, rows))
    return [slice(at, min(at + width, columns)) for at in range(0, columns, width)]


def _fractions(noise: Tensor, site: int, rows: int, strip: slice) -> Tensor:
    row, column = (
        torch.arange(*x, device=noise.device) for x in ([rows], [strip.start, strip.stop])
    )
    window = noise[slice(*window_of(site))]
    first, second, third = (window[at] for at in places_of_noise(row[:, None], column))
    return (first + second + third).frac_()


def _ends(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    groups = x[_indices(len(x), group, x.device)]
    return groups.amin(1), groups.amax(1)


def _squeezed(codes: Tensor, count: int) -> Tensor:
    shifts = torch.arange(count, dtype=torch.int32, device=codes.device) * (WORD // count)
    words = codes[_indices(len(codes), count, codes.device)] << shifts[:, None]
    return words.sum(1, dtype=torch.int32)


def _spread(words: Tensor, count: int, rows: int) -> Tensor:
    row, bits = torch.arange(rows, dtype=torch.int32, device=words.device), WORD // count
    codes: Tensor = (words[row // count] >> (row % count * bits)[:, None]) & (2**bits - 1)
    return codes


def _new_words(x: Tensor, count: int) -> Tensor:
    return x.new_empty(ceil_div(x.shape[0], count), x.shape[1], dtype=torch.int32)


def _new_codes(x: Tensor, noise: Tensor, site: int, bits: int, group: int) -> tuple[Tensor, ...]:
    ends = (x.new_empty(ceil_div(x.shape[0], group), x.shape[1]) for _ in range(2))
    return _new_words(x, codes_in_a_word(bits)), *ends


@operator(
    "(Tensor x, Tensor noise, int site, int bits, int group) -> (Tensor, Tensor, Tensor)",
    _new_codes,
)
def pack_columns(x: Tensor, noise: Tensor, site: int, bits: int, group: int) -> tuple[Tensor, ...]:
    """The words of a float32 matrix, and the least and the largest value of each group."""
    (words, lows, highs), top = _new_codes(x, noise, site, bits, group), top_code(bits)
    at = torch.arange(len(x), device=x.device) // group
    for strip in _strips(*x.shape):
        lows[:, strip], highs[:, strip] = low, high = _ends(x[:, strip], group)
        level = (x[:, strip] - low[at]).mul_((top / (high - low).clamp_min(LEAST_RANGE))[at])
        level.add_(_fractions(noise, site, len(x), strip)).nan_to_num_(0).clamp_(0, top)
        words[:, strip] = _squeezed(level.int(), codes_in_a_word(bits))
    return words, lows, highs


@operator(
    "(Tensor words, Tensor low, Tensor high, Tensor noise, int site, int bits, int group,"
    " SymInt rows, Tensor after, int reader) -> Tensor",
    lambda words, low, *rest: low.new_empty(rest[-3], low.shape[1]),
)
def unpack_columns(words: Tensor, low: Tensor, high: Tensor, *rest: Any) -> Tensor:
    """The last two arguments are a `ReadingOrder`."""
    noise, site, bits, group, rows, *_ = rest
    at = torch.arange(rows, device=words.device) // group
    out, step = low.new_empty(rows, low.shape[1]), (high - low) * (1 / top_code(bits))
    for strip in _strips(*out.shape):
        level = _spread(words[:, strip], codes_in_a_word(bits), rows) + 0.5
        level -= _fractions(noise, site, rows, strip)
        out[:, strip] = level.mul_(step[at, strip]).add_(low[at, strip])
    return out


def error_like(x: Tensor, noise: Tensor, site: int, bits: int) -> Tensor:
    """Noise of the size that packing would give the matrix, in its place."""
    group = rows_in_a_group(len(x))
    at = torch.arange(len(x), device=x.device) // group
    for strip in _strips(*x.shape):
        low, high = _ends(x[:, strip], group)
        fractions = _fractions(noise, site, len(x), strip)
        x[:, strip] = fractions.sub_(0.5).mul_(((high - low) / top_code(bits))[at])
    return x


@operator("(Tensor flags) -> Tensor", lambda flags: _new_words(flags, WORD))
def pack_flags(flags: Tensor) -> Tensor:
    return _squeezed(flags.int(), WORD).contiguous()


@operator(
    "(Tensor words, SymInt rows, Tensor after, int reader) -> Tensor",
    lambda words, rows, *_: words.new_empty(rows, words.shape[1], dtype=torch.bool),
)
def unpack_flags(words: Tensor, rows: int, *turn: object) -> Tensor:
    return _spread(words, WORD, rows).bool()


@operator("(Tensor x, Tensor after, int reader) -> Tensor", lambda x, *_: torch.empty_like(x))
def again(x: Tensor, *turn: object) -> Tensor:
    """`x` for backward to compute from. A compiler cannot take the results for the forward's."""
    return x.clone()
