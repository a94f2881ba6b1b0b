"""`Footprint`: the bytes and seconds of one stretch, and from them its options at given widths."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from actnn.codec.format import EXACT
from actnn.plan.peak import Option, Way
from actnn.saved.entry import Size

Width = Callable[[str], int]  # of the tensor with that key
INPUT = "recompute"  # the operator in the key of a block's packed input
_SLOWER_FROM_PACKED = 1.02  # and noisier, so it is chosen only for its memory
_MARGIN = 0.12  # a rule may have temporaries of its own, and so may a measurement
_TABLES = 1.02  # a format's vectors for rows and columns


class Replaying(NamedTuple):
    peak: int
    seconds: float


@dataclass(frozen=True)
class Footprint:
    name: str
    kind: str
    input_bytes: int
    is_checkpointed: bool
    has_logits: bool
    keep_held: int
    keep_output: int
    keep_peak: int
    packed: dict[str, Size] | None  # None if it has not been seen packed
    pack_other: int  # masks, statistics and all that stays exact
    pack_elements: int  # at most
    pack_work: int
    pack_seconds: float
    recompute_held: int
    full_replay: Replaying
    lean_replay: Replaying
    may_recompute: bool
    input_sizes: dict[str, Size]  # of those that may be packed, by their keys
    plain_seconds: float

    def pack_held(self, width: Width) -> int:
        if self.packed is None:
            most = Size(self.pack_elements, 4).bytes_at(width(""))
            return round(min(most + self.recompute_held, self.keep_held))
        return self.pack_other + round(sum(x.bytes_at(width(k)) for k, x in self.packed.items()))

    def options(self, width: Width, may_keep: bool = True) -> list[Option]:
        held = self.pack_held(width)
        if self.is_checkpointed:
            held = self.recompute_held if self.packed is None else held
            peak = self.full_replay.peak + max(0, held - self.recompute_held)
            return [Option(Way.PACK, held, peak, self.full_replay.seconds)]
        margin = 0 if self.has_logits else round(_MARGIN * self.pack_work)
        peak = held + self.pack_work + margin
        # Even where packing is free, PyTorch's own way has no noise.
        found = [Option(Way.PACK, held, peak, self.pack_seconds + 1e-9, margin=margin)]
        if may_keep:
            found.append(Option(Way.KEEP, self.keep_held, self.keep_peak, 0.0, self.keep_output))
        if self.may_recompute:
            found += self._replays(width, is_lean=False) + self._replays(width, is_lean=True)
        return found

    def _replays(self, width: Width, is_lean: bool) -> list[Option]:
        held, (peak, seconds) = (
            self.recompute_held,
            self.lean_replay if is_lean else self.full_replay,
        )
        found = [Option(Way.RECOMPUTE, held, peak, seconds + 1e-9, 0, is_lean)]
        widths = [*map(width, self.input_sizes)]
        if widths and EXACT not in widths:
            pairs = zip(self.input_sizes.values(), widths, strict=True)
            packed = round(_TABLES * sum(size.bytes_at(bits) for size, bits in pairs))
            held += packed - sum(x.elements * x.itemsize for x in self.input_sizes.values())
            seconds = _SLOWER_FROM_PACKED * seconds + 2e-9
            found.append(Option(Way.RECOMPUTE_PACKED, held, peak + packed, seconds, 0, is_lean))
        return found


def refined(new: Footprint, old: Footprint | None) -> Footprint:
    """A trace tells best of the way in which it ran."""
    if old is None:
        return new
    packed, other = (new, old) if new.packed is not None else (old, new)
    return replace(
        other, packed=packed.packed, pack_other=packed.pack_other, pack_work=packed.pack_work
    )


def completed(footprints: Sequence[Footprint]) -> list[Footprint]:
    """A block that has not been seen packed would pack what one like it has packed."""
    models = {x.kind: x for x in footprints if x.kind and x.packed is not None}
    found = []
    for each in footprints:
        if each.packed is None and (model := models.get(each.kind)) and model.packed is not None:
            old, new = (x.name.partition("#")[0] for x in (model, each))
            packed = {new + key.removeprefix(old): size for key, size in model.packed.items()}
            # The first block's input is often one that the model holds on to in any case.
            work = max(each.pack_work, model.pack_work + each.input_bytes)
            each = replace(each, packed=packed, pack_other=model.pack_other, pack_work=work)
        found.append(each)
    return found
