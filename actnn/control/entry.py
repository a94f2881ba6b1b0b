"""A quantized tensor of a step, as the controller sees it."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, Protocol

from actnn.codec.noise import scramble
from actnn.control.ledger import Row

EXACT = 32  # the width of a tensor that is kept as it is, whatever its type
WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, EXACT)
TRIAL_BITS = 8  # at which the sensitivity of an exact tensor is measured


class Kind(enum.IntEnum):
    """How a tensor's harm grows at the lowest widths, where trials do not show it."""

    PLAIN = 0
    UNEVEN = 1  # each group has a width of its own, but one bit leaves nothing to share out
    PRODUCT = 2  # it is multiplied by itself, as in a norm over rows, or by another lossy tensor
    CURVED = 3  # a smooth activation reads it, and the errors of its layers compound
    EXPONENTIAL = 4  # attention's scores are made of it
    RECTIFIED = 5  # ReLUs are recomputed from it; the share that flips follows the noise's root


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


class Piece(Protocol):
    def is_alive(self) -> bool: ...

    def repack(self, bits: int, seed: int, per_group: bool) -> None: ...

    def disturbed(self, tensors: Any) -> Any: ...


class Entry:
    """It holds no tensor. A large one may be packed in several pieces."""

    def __init__(self, row: Row, size: Size, bits: int) -> None:
        self.row, self.key, self.size = row, row.key, size
        self.pieces: list[Piece] = []
        self.is_measurable = True  # no backward that must not be repeated reads it
        self.can_repack = True
        self._earlier: list[int] = []  # each rounding adds its own noise
        self._set_bits(bits)

    @property
    def is_stored(self) -> bool:
        """False once an exact original has taken its place."""
        return bool(self.row.key)

    @property
    def variance(self) -> float:
        return sum(map(self.size.variance_at, [*self._earlier, self.bits]))

    @property
    def trial_variance(self) -> float:
        """Of the noise that a measurement adds."""
        size = self.size if self.size.kind == Kind.UNEVEN else Size(*self.size[:2])
        return size.variance_at(min(self.bits, TRIAL_BITS))

    def note_reader(self, kind: Kind) -> None:
        if kind > self.size.kind:
            self.size = Size(*self.size[:2], kind)

    def is_alive(self) -> bool:
        return any(piece.is_alive() for piece in self.pieces)

    def repack(self, bits: int, seed: int) -> None:
        for index, piece in enumerate(self.pieces):
            piece.repack(bits, scramble(seed, index), self.size.kind == Kind.UNEVEN)
        if self.pieces:
            self._earlier.append(self.bits)
        self._set_bits(bits)

    def _set_bits(self, bits: int) -> None:
        self.bits = bits
        self.row.kept, self.row.bits, self.row.reason = (
            ("exact", 8 * self.size.itemsize, "the controller's choice")
            if bits == EXACT
            else ("packed", bits, "")
        )


def sizes_of(entries: Iterable[Entry]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for entry in entries:
        earlier = sizes[entry.key].elements if entry.key in sizes else 0
        sizes[entry.key] = Size(earlier + entry.size.elements, *entry.size[1:])
    return sizes


def average_bits(entries: Collection[Entry]) -> float:
    total = sum(entry.size.bits_at(entry.bits) for entry in entries)
    return total / max(1, sum(entry.size.elements for entry in entries))
