"""Chooses ways as a pass goes, when its sizes are new and so nothing can be planned."""

from __future__ import annotations

from actnn.plan.peak import Way
from actnn.plan.trace import Stretch
from actnn.run.peak.blocks import Block

# Bytes for each of its input's, in a block that has not been seen yet.
_MADE_OF_AN_INPUT, _SAVED_OF_AN_INPUT = 64, 24
# The end of the pass is unknown, and so is whether another one follows before backward.
_SHARE_FOR_BLOCKS = 1 / 3
_PACKED_OF_EXACT, _PEAK_OF_SAVED = 1 / 5, 1.5
_PEAK_OF_SAVED_IN_SLICES = 0.9
_BYTES_OF_A_LOGIT = 20
_LAST_FEW = 3


class FirstPassChooser:
    """It takes the way that holds least, unless there is plenty of room."""

    def __init__(self, blocks: int, classes: int, is_exact: bool) -> None:
        """`classes` is the most that a head may have."""
        self._remaining, self._classes, self._is_exact = blocks, classes, is_exact
        self._made: float = _MADE_OF_AN_INPUT
        self._saved: float = _SAVED_OF_AN_INPUT
        self._ways: set[Way] = set()
        self._has_slices = False

    def note_block(self, stretch: Stretch, made: int) -> None:
        self._remaining, size = max(1, self._remaining - 1), max(1, stretch.input_bytes)
        self._made = made / size
        self._saved = sum(x.nbytes for x in stretch.saved if x.born) / size or self._saved
        self._ways.add(stretch.way)
        self._has_slices |= bool(stretch.row_wise)

    def _has_room(self, room: float, each: float) -> bool:
        return (self._remaining + 1) * each <= _SHARE_FOR_BLOCKS * room

    def between_blocks(self, room: float, input_bytes: int, rows: int) -> Way:
        room -= _BYTES_OF_A_LOGIT * rows * self._classes / _SHARE_FOR_BLOCKS
        return Way.KEEP if self._has_room(room, _MADE_OF_AN_INPUT * input_bytes) else Way.PACK

    def of_block(self, block: Block, room: float, input_bytes: int) -> Way:
        if self._has_room(room, self._made * input_bytes):
            return Way.KEEP
        if not block.may_recompute:
            return Way.PACK
        if self._is_exact:
            return Way.RECOMPUTE
        saved = self._saved * input_bytes
        # What a convolutional block packs is no larger than its input.
        if block.has_convolutions or self._has_room(room, _PACKED_OF_EXACT * saved):
            return Way.PACK
        # In the last few blocks the backward that needs less counts for more than what is held.
        peak = saved * (_PEAK_OF_SAVED_IN_SLICES if self._has_slices else _PEAK_OF_SAVED)
        if self._remaining <= _LAST_FEW and peak > room and not self._has_slices:
            return Way.PACK
        spare = room - peak - self._remaining * _PACKED_OF_EXACT * input_bytes
        # One packed block tells the planner what all like it would hold.
        if self._ways and Way.PACK not in self._ways and 2 * _PACKED_OF_EXACT * saved <= spare:
            return Way.PACK
        return Way.RECOMPUTE if self._has_room(spare, input_bytes) else Way.RECOMPUTE_PACKED
