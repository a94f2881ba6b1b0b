"""How a head's logits are cut into tiles, and whether its probabilities are kept."""

from __future__ import annotations

import math

from actnn.codec.layout import ceil_div
from actnn.plan.hardware import Hardware

_LEAST_TILES = 16  # a tile and its temporaries then take about a quarter of the logits' bytes
_ALIGNMENT = 64  # products are quickest on multiples of it
# Packing and reading take about five passes, and a third of what a transformer holds otherwise.
_PASSES_WORTH_KEEPING = 16
_LEAST_SAVING = 4


def _even_length(length: int, most: int) -> int:
    even = ceil_div(length, ceil_div(length, max(most, _ALIGNMENT)))
    return ceil_div(even, _ALIGNMENT) * _ALIGNMENT


def tile_shape(rows: int, classes: int, hardware: Hardware) -> tuple[int, int]:
    """As square as it can be, which reads the weight and the input least.

    With few rows that is a slice of the vocabulary, and with few classes a slice of the rows.
    """
    elements = min(hardware.slice_bytes // 2, rows * classes // _LEAST_TILES)
    side = 2 * math.isqrt(elements)  # one cut fewer is worth a tile that is not quite square
    if rows <= classes:
        height = _even_length(rows, side)
        return height, _even_length(classes, elements // min(height, rows))
    width = _even_length(classes, side)
    return _even_length(rows, elements // min(width, classes)), width


def keeps_probabilities(depth: int, itemsize: int, bits: int, hardware: Hardware) -> bool:
    """If not, backward computes the product again. `depth` is the head's number of inputs."""
    is_slow = hardware.passes_of_product(2 * depth / itemsize) > _PASSES_WORTH_KEEPING
    return is_slow and _LEAST_SAVING * bits <= 8 * itemsize
