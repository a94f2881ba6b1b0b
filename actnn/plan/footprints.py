"""`Footprint`: the bytes and seconds of one stretch, and from them its options at given widths."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from actnn.codec.format import EXACT
from actnn.plan.peak import Option, Thrift, Way
from actnn.saved.entry import Size
from actnn.saved.offloading import UNDER_WAY

Width = Callable[[str], int]  # of the tensor with that key
INPUT = "recompute"  # the operator in the key of a block's packed input
_SLOWER_FROM_PACKED = 1.02  # and noisier, so it is chosen only for its memory
_MARGIN = 0.12  # a rule may have temporaries of its own, and so may a measurement
_FORWARD_SHARE = 1 / 3  # of a plain step
_TABLES = 1.02  # a format's vectors for rows and columns


class Replaying(NamedTuple):
    peak: int
    seconds: float


@dataclass(frozen=True)
class Footprint:
    name: str
    kind: str
    input_bytes: int
    batch_bytes: int  # which the first stretch counts for the whole pass, in any way
    is_checkpointed: bool
    has_logits: bool
    keep_held: int
    keep_output: int
    keep_peak: int
    packed: dict[str, Size] | None  # None if it has not been seen packed
    pack_other: int  # masks, statistics and all that stays exact
    hazard_bytes: int  # what it allows for extreme values
    pack_elements: int  # at most
    pack_work: int
    pack_seconds: float
    recompute_held: int
    replays: list[Replaying]  # at each `Thrift` that is known to be possible
    may_recompute: bool
    input_sizes: dict[str, Size]  # of those that may be packed, by their keys
    plain_seconds: float
    bus_seconds: float  # for each byte that it may offload; 0 if it may not

    def pack_held(self, width: Width) -> int:
        if self.packed is None:
            most = Size(self.pack_elements, 4).bytes_at(width(""))
            return round(min(most + self.recompute_held, self.keep_held))
        return self.pack_other + round(sum(x.bytes_at(width(k)) for k, x in self.packed.items()))

    def allowing_for(self, hazard_bytes: int) -> Footprint:
        other = self.pack_other + hazard_bytes - self.hazard_bytes
        return replace(self, pack_other=other, hazard_bytes=hazard_bytes)

    def options(self, width: Width, may_keep: bool = True) -> list[Option]:
        batch, own = self.batch_bytes, self._own_options(width, may_keep)
        return [x._replace(held=x.held + batch, peak=x.peak + batch) for x in own] if batch else own

    def _own_options(self, width: Width, may_keep: bool) -> list[Option]:
        held = self.pack_held(width)
        if self.is_checkpointed:
            held, replay = self.recompute_held if self.packed is None else held, self.replays[0]
            peak = replay.peak + max(0, held - self.recompute_held)
            return [Option(Way.PACK, held, peak, replay.seconds)]
        margin = 0 if self.has_logits else round(_MARGIN * self.pack_work)
        peak = held + self.pack_work + margin
        # Even where packing is free, PyTorch's own way has no noise.
        found = [Option(Way.PACK, held, peak, self.pack_seconds + 1e-9, margin=margin)]
        found += self._offloaded(found[0], self.packed or {}, width)
        if may_keep:
            found.append(Option(Way.KEEP, self.keep_held, self.keep_peak, 0.0, self.keep_output))
        for thrift, replay in zip(Thrift, self.replays if self.may_recompute else (), strict=False):
            found += self._recomputed(thrift, replay, width)
        return found

    def _recomputed(self, thrift: Thrift, replay: Replaying, width: Width) -> list[Option]:
        held, (peak, seconds) = self.recompute_held, replay
        found = [Option(Way.RECOMPUTE, held, peak, seconds + 1e-9, 0, thrift)]
        widths = [*map(width, self.input_sizes)]
        if widths and EXACT not in widths:
            pairs = zip(self.input_sizes.values(), widths, strict=True)
            packed = round(_TABLES * sum(size.bytes_at(bits) for size, bits in pairs))
            held += packed - sum(x.elements * x.itemsize for x in self.input_sizes.values())
            seconds = _SLOWER_FROM_PACKED * seconds + 2e-9
            found.append(Option(Way.RECOMPUTE_PACKED, held, peak + packed, seconds, 0, thrift))
            found += self._offloaded(found[-1], self.input_sizes, width)
        return found

    def _offloaded(self, option: Option, sizes: dict[str, Size], width: Width) -> list[Option]:
        """The copies cost what the stretch's forward and its backward are too short to hide."""
        if not (self.bus_seconds and sizes):
            return []
        sent = [round(size.bytes_at(width(key))) for key, size in sizes.items()]
        forward = _FORWARD_SHARE * self.plain_seconds
        beside = forward, self.plain_seconds - forward + option.seconds
        waits = sum(max(0.0, sum(sent) * self.bus_seconds - each) for each in beside)
        held, peak = option.held - sum(sent), option.peak + UNDER_WAY * max(sent)
        seconds = option.seconds + waits + 1e-9
        return [option._replace(held=held, peak=peak, seconds=seconds, offloads=True)]


def _with_slices(own: Footprint, model: Footprint) -> Footprint:
    """Only a trace of a replayed block shows what can be sliced."""
    if len(own.replays) >= len(model.replays):
        return own
    lean, (theirs, sliced) = own.replays[-1], model.replays[-2:]
    peak = sliced.peak + max(0, lean.peak - theirs.peak)
    return replace(own, replays=[*own.replays, Replaying(peak, sliced.seconds)])


def _packing_like(
    own: Footprint, model: Footprint, packed: dict[str, Size] | None, work: int
) -> Footprint:
    other, hazard_bytes = model.pack_other, model.hazard_bytes
    return replace(own, packed=packed, pack_other=other, hazard_bytes=hazard_bytes, pack_work=work)


def refined(new: Footprint, old: Footprint | None) -> Footprint:
    """A trace tells best of the way in which it ran."""
    if old is None:
        return new
    packed, other = (new, old) if new.packed is not None else (old, new)
    return _packing_like(_with_slices(other, packed), packed, packed.packed, packed.pack_work)


def completed(footprints: Sequence[Footprint]) -> list[Footprint]:
    """A block that has not been seen packed or sliced would do as one like it has."""
    models = {x.kind: x for x in footprints if x.kind and x.packed is not None}
    sliced = {x.kind: x for x in footprints if len(x.replays) == len(Thrift)}
    found = []
    for each in footprints:
        each = _with_slices(each, sliced.get(each.kind, each))
        if each.packed is None and (model := models.get(each.kind)) and model.packed is not None:
            old, new = (x.name.partition("#")[0] for x in (model, each))
            packed = {new + key.removeprefix(old): size for key, size in model.packed.items()}
            # The first block's input is often one that the model holds on to in any case.
            work = max(each.pack_work, model.pack_work + each.input_bytes)
            each = _packing_like(each, model, packed, work)
        found.append(each)
    return found
