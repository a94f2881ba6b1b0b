"""How a program's elements are shared out. A tile holds whole groups, and whole rows of any sum.

The limits are a GPU's, and hold on every device, so that all run the same programs.
"""

from __future__ import annotations

import functools
import math

from actnn.codec.layout import GROUP, ceil_div

SHORTEST_RUN = 8  # of elements that share a value which is worked out once
ELEMENTS_A_THREAD, WARP = 32, 32
USUAL_TILE, LARGEST_TILE = 4096, 16384
SHARED_BYTES = 48 << 10  # what a kernel gets without asking
_MOST_PARTS = 512


def gpu_tile(width: int) -> int:
    least = math.lcm(width, GROUP)
    return least * max(1, USUAL_TILE // least)


def threads_for(tile: int) -> int:
    return ceil_div(tile, ELEMENTS_A_THREAD * WARP) * WARP


def row_sum_bytes(width: int) -> int:
    """Of shared memory for each thread, as sums.cuh takes it."""
    return 48 if width % GROUP else 1


COLUMN_SUMS_BYTES = 4 * ELEMENTS_A_THREAD


@functools.lru_cache(maxsize=1024)
def can_sum(width: int, row_sums: int, column_sums: int = 0) -> bool:
    """Whether one program can have so many sums over a matrix of this width."""
    tile, each = gpu_tile(width), row_sums * row_sum_bytes(width) + column_sums * COLUMN_SUMS_BYTES
    is_long_enough = width >= SHORTEST_RUN or not row_sums
    return is_long_enough and tile <= LARGEST_TILE and threads_for(tile) * each <= SHARED_BYTES


def parts_of(elements: int, width: int) -> int:
    """How many stretches have column sums of their own: enough to fill a GPU, if they are cheap."""
    return max(1, min(elements // max(2**15, 8 * width), _MOST_PARTS))
