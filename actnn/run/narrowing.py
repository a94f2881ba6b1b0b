"""Narrows tensors that are stored already, when a step has outgrown its plan."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable

from actnn.codec.format import WIDTHS
from actnn.saved.entry import Entry, Size

Load = Callable[[Size, int], float]


def narrower(bits: int) -> int:
    return WIDTHS[WIDTHS.index(bits) - 1]


def price_of_narrowing(harm: float, size: Size, bits: int, load: Load = Size.bytes_at) -> float:
    """The noise that it adds for each unit of load that it saves. `harm` is for one element."""
    less = narrower(bits)
    added = harm * (size.variance_at(less) - size.variance_at(bits))
    one = Size(1, *size[1:])
    return added / (load(one, bits) - load(one, less))


def cheapest_cuts(
    entries: Iterable[Entry],
    harm: Callable[[str], float],
    excess: float,
    load: Load = Size.bytes_at,
) -> tuple[dict[Entry, int], float]:
    """New widths that save `excess` if any can, and the price of the dearest cut."""
    cuts: dict[Entry, int] = {}
    queue: list[tuple[float, int, Entry]] = []

    def offer(order: int, entry: Entry) -> None:
        if (bits := cuts.get(entry, entry.bits)) > 1:
            price = price_of_narrowing(harm(entry.key), entry.size, bits, load)
            heapq.heappush(queue, (price, order, entry))

    for order, entry in enumerate(entries):
        if entry.can_repack:
            offer(order, entry)
    price = 0.0
    while excess > 0 and queue:
        price, order, entry = heapq.heappop(queue)
        bits = cuts.get(entry, entry.bits)
        cuts[entry] = narrower(bits)
        excess -= load(entry.size, bits) - load(entry.size, cuts[entry])
        offer(order, entry)
    return cuts, price
