"""A packed tensor of a step, as the controller sees it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from actnn.codec.format_terms import EXACT
from actnn.rules.table import Kind

TRIAL_BITS = 8  # at which the sensitivity of an exact tensor is measured

# True errors over the linear forecast, at one and two bits. Measured on pretrained transformers.
_EXCESS = {
    Kind.PLAIN: (1.0, 1.0),
    Kind.UNEVEN: (30.0, 1.0),
    Kind.PRODUCT: (30.0, 1.0),
    Kind.CURVED: (500.0, 1.5),
    Kind.EXPONENTIAL: (1e5, 4.0),
    Kind.RECTIFIED: (1e5, 4.0),
}


class Size(NamedTuple):
    elements: int
    itemsize: int
    kind: Kind = Kind.PLAIN

    def variance_at(self, bits: int) -> float:
        """Of the rounding noise, in effect, relative to that of one bit."""
        if bits == EXACT:
            return 0.0
        power = -1 if self.kind == Kind.RECTIFIED else -2
        return (2.0**bits - 1) ** power * (_EXCESS[self.kind][bits - 1] if bits <= 2 else 1.0)

    def bytes_at(self, bits: int) -> float:
        """With the ranges of its groups."""
        return self.elements * (self.itemsize if bits == EXACT else bits / 8 + 6 / 256)

    def bits_at(self, bits: int) -> float:
        return self.elements * bits

    def scaled(self, factor: float) -> Size:
        return Size(max(1, round(self.elements * factor)), *self[1:])


class Entry(NamedTuple):
    """A packed tensor's name, size and width. It holds no tensor."""

    key: str
    size: Size
    bits: int

    @property
    def variance(self) -> float:
        return self.size.variance_at(self.bits)

    @property
    def trial_bits(self) -> int:
        """The width at which a measurement rounds it once more."""
        return min(self.bits, TRIAL_BITS)

    @property
    def trial_variance(self) -> float:
        """The variance of the noise that a measurement adds."""
        size = self.size if self.size.kind == Kind.UNEVEN else Size(*self.size[:2])
        return size.variance_at(self.trial_bits)


def sizes_of(entries: Iterable[Entry]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for entry in entries:
        earlier = sizes[entry.key].elements if entry.key in sizes else 0
        sizes[entry.key] = Size(earlier + entry.size.elements, *entry.size[1:])
    return sizes


def average_bits(entries: Collection[Entry]) -> float:
    total = sum(entry.size.bits_at(entry.bits) for entry in entries)
    return total / max(1, sum(entry.size.elements for entry in entries))
