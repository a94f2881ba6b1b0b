"""How a program's elements are shared out. A tile holds whole groups, and whole rows of any sum.

The limits are a GPU's, and hold on every device, so that all run the same programs.
"""

from __future__ import annotations

import functools
import math

from actnn.codec.layout import GROUP, ceil_div

SHORTEST_RUN = 8  # of elements that share a value which is worked out once
HALF_GROUP = GROUP // 2
ELEMENTS_A_THREAD, WARP = 32, 32
USUAL_TILE, LARGEST_TILE = 4096, 16384
SHARED_BYTES = 48 << 10  # what a kernel gets without asking


def gpu_tile(width: int) -> int:
    least = math.lcm(width, GROUP)
    return least * max(1, USUAL_TILE // least)


def threads_for(tile: int) -> int:
    return ceil_div(tile, ELEMENTS_A_THREAD * WARP) * WARP


def row_sum_bytes(width: int) -> int:
    """Return the shared memory that sums.cuh takes for each thread."""
    return 48 if width % HALF_GROUP else 1


@functools.lru_cache(maxsize=1024)
def can_sum(width: int, row_sums: int) -> bool:
    """Return whether one program can have so many sums over rows of this width."""
    tile = gpu_tile(width)
    fits = threads_for(tile) * row_sums * row_sum_bytes(width) <= SHARED_BYTES
    return width >= SHORTEST_RUN and tile <= LARGEST_TILE and fits
