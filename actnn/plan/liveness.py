"""Works out from a trace what each stretch would hold and need, in each way."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

from actnn.plan import kernels
from actnn.plan.footprints import INPUT, Footprint, Replaying
from actnn.plan.hardware import Hardware
from actnn.plan.kernels import SLICES
from actnn.plan.peak import Way
from actnn.plan.trace import Buffer, Kernel, Stretch, Trace
from actnn.saved.entry import Size

_PASSES_OF_PACKING = 1.5  # over what PyTorch would keep
_SCORES_AT_ONCE, _HEADS_AT_ONCE = 4, 6  # queries, keys and values, and their gradients
# For each logit that a loss reads: a copy in float32, its logarithms, and two gradients.
_HELD_BY_A_LOSS, _NEEDED_BY_A_LOSS, _MOVED_BY_A_LOSS = 4, 12, 36


def _bytes(buffers: Iterable[Buffer]) -> int:
    return sum(each.nbytes for each in buffers)


def _alive(spans: Iterable[tuple[int, int, int]], kernels: range) -> list[int]:
    """At each kernel. A span is its first kernel, its last, and its bytes."""
    changes = [0] * (len(kernels) + 1)
    for first, last, nbytes in spans:
        start, stop = max(first, kernels.start), min(last + 1, kernels.stop)
        if start < stop:
            changes[start - kernels.start] += nbytes
            changes[stop - kernels.start] -= nbytes
    return [*accumulate(changes[:-1])]


class Liveness:
    def __init__(self, trace: Trace, hardware: Hardware) -> None:
        self._trace, self._hardware = trace, hardware
        self._firsts = [each.first for each in trace.stretches]
        self._readers: defaultdict[Buffer, list[int]] = defaultdict(list)
        self._overwritten: set[Buffer] = set()
        for number, kernel in enumerate(trace.kernels):
            self._overwritten.update(each for each in kernel.outputs if each.born != number)
            for each, _ in kernel.inputs:
                self._readers[each].append(number)
        for number, each in trace.head_inputs:
            self._readers[each].append(number)
        self._follow_gradients()
        self._owned: defaultdict[int, set[Buffer]] = defaultdict(set)
        self._shared: set[Buffer] = set()  # read by several later stretches, as a mask is
        for each in trace.buffers:
            if each.born is not None:
                birth = self._stretch_at(each.born)
                later = {self._stretch_at(at) for at in self._readers[each]} - {birth}
                self._owned[min(later) if len(later) == 1 else birth].add(each)
                if len(later) > 1:
                    self._shared.add(each)
        self._in_forward = _alive(map(self._span, self._made()), range(len(trace.kernels)))

    def _made(self) -> Iterable[Buffer]:
        return (each for each in self._trace.buffers if each.born is not None)

    def _stretch_at(self, kernel: int) -> int:
        return bisect.bisect_right(self._firsts, kernel) - 1

    def _span(self, x: Buffer) -> tuple[int, int, int]:
        """For as long as the program itself has it."""
        assert x.born is not None
        last = max(self._readers[x], default=x.born) if x.freed is None else x.freed - 1
        return x.born, last, x.nbytes

    def _follow_gradients(self) -> None:
        """Finds the kernels that have a backward, and the gradients that wait while it runs."""
        trace = self._trace
        waiting = {each for each in trace.results if each.needs_gradient}
        heads, total = [*trace.head_inputs], _bytes(waiting)
        self._gradients = [0] * len(trace.kernels)
        self._has_backward = [False] * len(trace.kernels)
        for number, kernel in reversed([*enumerate(trace.kernels)]):
            self._gradients[number] = total
            found, done = list[Buffer](), list[Buffer]()
            while heads and heads[-1][0] >= number:
                found.append(heads.pop()[1])
            # The chain may be broken, by a kernel that no dispatcher sees.
            if kernel.has_node or not waiting.isdisjoint(kernel.outputs):
                self._has_backward[number] = True
                if waiting.isdisjoint(kernel.outputs):
                    self._gradients[number] += kernel.outputs[0].nbytes
                found += (each for each, _ in kernel.inputs)
                done += (each for each in kernel.outputs if each.born == number)
            done += (x for x in found if x.born is None and min(self._readers[x]) >= number)
            for each in found:
                if each.needs_gradient and each not in waiting:
                    waiting.add(each)
                    total += each.nbytes
            for each in waiting.intersection(done):
                waiting.remove(each)
                total -= each.nbytes

    def footprints(self) -> list[Footprint]:
        stops = [*self._firsts[1:], len(self._trace.kernels)]
        return [
            self._footprint(nth, stretch, range(stretch.first, stop))
            for nth, (stretch, stop) in enumerate(zip(self._trace.stretches, stops, strict=True))
            if stop > stretch.first
        ]

    def _saved_in(self, stretch: Stretch, numbers: range) -> dict[Buffer, int]:
        """What PyTorch keeps, with the first kernel that does."""
        saved: dict[Buffer, int] = {}
        is_seen = stretch.way is not Way.PACK and not stretch.is_checkpointed
        for number in numbers:
            kernel = self._trace.kernels[number]
            likely = kernels.saved_by(kernel) if self._has_backward[number] else []
            if is_seen:  # the table then only tells which kernel it was
                likely = [x for x in likely if x in stretch.saved or x.freed is None]
            saved |= {x: number for x in likely if x.born is not None and x not in saved}
        others = (x for x in stretch.saved if x.born is not None and x not in saved)
        return saved | {x: max(x.born or 0, numbers.start) for x in others}

    def _cheap(self, saved: dict[Buffer, int], numbers: range) -> dict[Buffer, float]:
        """What a lean replay makes again for each reader, and the seconds that this takes."""

        def seconds(x: Buffer, reader: int, depth: int) -> float:
            if x.born is None or x.born not in numbers or not depth:
                return math.inf
            kernel = self._trace.kernels[x.born]
            if kernel.name not in kernels.CHEAP or kernel.is_opaque or x in self._overwritten:
                return math.inf
            inputs = (each for each, _ in kernel.inputs if each.born in numbers)
            missing = (each for each in inputs if saved.get(each, math.inf) > reader)
            return kernel.seconds + sum(seconds(each, reader, depth - 1) for each in missing)

        found = {x: seconds(x, reader, kernels.LONGEST_CHEAP_CHAIN) for x, reader in saved.items()}
        return {x: each for x, each in found.items() if each < math.inf}

    def _backward_peak(
        self,
        held: dict[Buffer, int],
        numbers: range,
        rebuilt: Collection[Buffer] = (),
        but: Sequence[range] = (),
    ) -> int:
        """`held` has the first kernel that saves each. One that is `rebuilt` serves one kernel."""
        spans = ((at, numbers.stop, x.nbytes) for x, at in held.items() if x not in rebuilt)
        peak = self._gradients[numbers[-1]]
        for number, alive in zip(numbers, _alive(spans, numbers), strict=True):
            if self._has_backward[number] and not any(number in part for part in but):
                kernel = self._trace.kernels[number]
                own = _bytes({x for x in kernels.saved_by(kernel) if x in rebuilt})
                peak = max(peak, self._gradients[number] + alive + own + self._made_by(kernel))
        return peak

    def _packed_backward_peak(self, numbers: range, input_bytes: int) -> int:
        """Most rules read codes, or drop what they have rebuilt before they make a gradient."""
        peak = self._gradients[numbers[-1]]
        for number in filter(self._has_backward.__getitem__, numbers):
            kernel = self._trace.kernels[number]
            made = self._made_by(kernel)
            rebuilt = _bytes(x for x in kernels.saved_by(kernel) if x.born is not None)
            is_whole = kernels.is_attention(kernel) or kernel.name == "convolution"
            needed = made + rebuilt if is_whole else max(made, rebuilt)
            if kernel.name == "safe_softmax":  # unfused attention, which its rule runs again whole
                needed = _SCORES_AT_ONCE * rebuilt + _HEADS_AT_ONCE * input_bytes
            peak = max(peak, self._gradients[number] + needed)
        return peak

    def _made_by(self, kernel: Kernel) -> int:
        return kernels.backward_bytes(kernel, copies_operands=not self._hardware.launch_seconds)

    def _replayed(self, saved: Iterable[Buffer], numbers: range) -> list[int]:
        needed, found = set(saved), []
        for number in reversed(numbers):
            kernel = self._trace.kernels[number]
            if not (kernel.is_opaque or needed.isdisjoint(kernel.outputs)):
                needed.update(each for each, _ in kernel.inputs)
                found.append(number)
        return found

    def _footprint(self, nth: int, stretch: Stretch, numbers: range) -> Footprint:
        trace, owned, hardware = self._trace, self._owned[nth], self._hardware
        own = [trace.kernels[number] for number in numbers]
        saved, way = self._saved_in(stretch, numbers), stretch.way
        inputs = {each for each in owned if each.born not in numbers}
        shared = owned & self._shared
        survivors = {each for each in owned if each.freed is None} | shared
        ours = {x for kernel in own if kernel.is_ours for x in kernel.outputs}
        theirs = {x for x in survivors - ours if x.itemsize}
        kept = (owned & saved.keys()) | (survivors if way is Way.KEEP else theirs) | shared
        outputs = {x for x in saved if x.born in numbers} - owned
        if way in (Way.KEEP, Way.PACK):
            opaque = {x for kernel in own if kernel.is_opaque for x in kernel.outputs}
            flags = {x for each in own if kernels.replays_flags(each.name) for x in each.outputs}
            unmade = opaque | {x for x in kept if not x.itemsize and x not in flags}
            roots = {x for x in kept if x not in saved or x in unmade}
            other_roots = _bytes(roots - inputs)
        else:
            other_roots = _bytes(survivors - inputs) - stretch.packed_bytes

        forward = self._in_forward[numbers.start : numbers.stop]
        ends = ((self._span(x)[1] + 1, numbers.stop, x.nbytes) for x in kept | outputs)
        keep_forward = max(map(sum, zip(forward, _alive(ends, numbers), strict=True)))
        # The rules know better than the table what PyTorch would have kept.
        unlisted = max(0, stretch.plain_bytes - _bytes(kept | outputs) - stretch.input_bytes)
        held = {x: saved.get(x, 0) for x in kept | outputs}
        keep_backward = self._backward_peak(held, numbers)

        replays = self._replays(stretch, numbers, saved, held | dict.fromkeys(inputs, 0), inputs)
        least = max(forward) + other_roots

        plain, floats = _bytes(kept), [x for x in kept if x.itemsize]
        is_last = nth == len(trace.stretches) - 1
        returned = [x.nbytes // x.itemsize for x in trace.results if is_last and x.needs_gradient]
        logits = stretch.logits or max(returned, default=0)
        unseen = _NEEDED_BY_A_LOSS * logits  # the loss may lie outside the model
        pack_work = self._packed_backward_peak(numbers, stretch.input_bytes)
        lazy = _HELD_BY_A_LOSS * stretch.logits
        packable = [x for x in inputs if x.itemsize and x.needs_gradient]
        packable.sort(key=lambda x: (x.born, x.nbytes))
        is_smooth = not any(
            x.is_opaque or x.name in kernels.KINKS or (x.is_ours and self._has_backward[number])
            for number, x in zip(numbers, own, strict=True)
        )
        return Footprint(
            name=stretch.name,
            kind=stretch.kind,
            input_bytes=stretch.input_bytes,
            batch_bytes=0 if numbers.start else trace.batch_bytes,
            is_checkpointed=stretch.is_checkpointed,
            has_logits=stretch.logits > 0,
            keep_held=plain + lazy + unlisted,
            keep_output=_bytes(outputs),
            keep_peak=unlisted
            + max(keep_forward, keep_backward, plain + max(unseen, lazy + stretch.head_bytes)),
            packed=stretch.packed if way is Way.PACK else None,
            pack_other=_bytes(survivors) - stretch.packed_bytes if way is Way.PACK else 0,
            hazard_bytes=stretch.hazard_bytes,
            pack_elements=sum(x.nbytes // x.itemsize for x in floats),
            pack_work=max(*forward, pack_work, stretch.head_bytes or unseen),
            pack_seconds=_PASSES_OF_PACKING * plain / hardware.bandwidth
            + stretch.head_seconds
            + hardware.launch_seconds * len(floats),
            recompute_held=_bytes(inputs) + other_roots,
            replays=[x._replace(peak=max(x.peak, least) + unlisted) for x in replays],
            may_recompute=stretch.may_recompute,
            input_sizes={
                f"{stretch.name}:{INPUT}:{nth}": Size(x.nbytes // x.itemsize, x.itemsize)
                for nth, x in enumerate(packable, 1)
                if stretch.may_pack_inputs and is_smooth
            },
            plain_seconds=sum(x.seconds for x in own)
            + sum(
                kernels.backward_seconds(trace.kernels[x]) for x in numbers if self._has_backward[x]
            )
            + stretch.head_products * stretch.head_seconds
            + _MOVED_BY_A_LOSS * stretch.logits / hardware.bandwidth,
            bus_seconds=stretch.may_offload / hardware.bus_rate,
        )

    def _replays(
        self,
        stretch: Stretch,
        numbers: range,
        saved: dict[Buffer, int],
        held: dict[Buffer, int],
        inputs: set[Buffer],
    ) -> list[Replaying]:
        """The backward at each `Thrift`. `held` has what is saved and all else that stays."""

        def replaying(cheap: dict[Buffer, float], parts: Sequence[range] = ()) -> Replaying:
            inside = {x for x, at in saved.items() if any(at in part for part in parts)}
            inside = {x for x in inside if any(x.born in part for part in parts)}
            sources = {self._source_of(part): part.start for part in parts}
            wanted = (saved.keys() - inside) | sources.keys()
            outside = sources | {x: at for x, at in held.items() if x not in inside}
            replayed = self._replayed(wanted, numbers)
            replay = self._replay_bytes(replayed, wanted - cheap.keys(), numbers)
            peak = max(
                replay + _bytes(inputs) + self._gradients[numbers[-1]],
                self._backward_peak(outside, numbers, cheap.keys() - sources.keys(), parts),
                *(self._sliced_peak(part, saved, outside) for part in parts),
            )
            seconds = sum(self._trace.kernels[number].seconds for number in replayed)
            seconds += sum(each for x, each in cheap.items() if x not in inside)
            return Replaying(peak, seconds + sum(self._sliced_seconds(x, saved) for x in parts))

        cheap = self._cheap(saved, numbers)
        sliced = [replaying(cheap, stretch.row_wise)] if stretch.row_wise else []
        return [replaying({}), replaying(cheap), *sliced]

    def _read_from_outside(self, part: range) -> set[Buffer]:
        read = (x for number in part for x, _ in self._trace.kernels[number].inputs)
        return {x for x in read if x.born not in part}

    def _source_of(self, part: range) -> Buffer:
        return max(self._read_from_outside(part), key=lambda x: -1 if x.born is None else x.born)

    def _sliced_peak(self, part: range, saved: dict[Buffer, int], held: dict[Buffer, int]) -> int:
        inside = {x: at for x, at in saved.items() if x.born in part}
        waiting, source = self._gradients[part[-1]], self._source_of(part)
        trained = _bytes(x for x in self._read_from_outside(part) if x.needs_gradient)
        beside = _bytes(x for x, at in held.items() if at <= part.start) + waiting + trained
        # The slices of the input's gradient are joined at the end.
        return beside + max(source.nbytes, (self._backward_peak(inside, part) - waiting) // SLICES)

    def _sliced_seconds(self, part: range, saved: Iterable[Buffer]) -> float:
        """Each slice reads the weights and adds to their gradients."""
        weights = [x for x in self._read_from_outside(part) if x.born is None]
        moved = 2 * _bytes(weights) + 4 * _bytes(x for x in weights if x.needs_gradient)
        each = moved / self._hardware.bandwidth + 2 * len(part) * self._hardware.launch_seconds
        replayed = self._replayed((x for x in saved if x.born in part), part)
        return sum(self._trace.kernels[number].seconds for number in replayed) + SLICES * each

    def _replay_bytes(self, replayed: list[int], saved: set[Buffer], numbers: range) -> int:
        """A replay frees each value after its last reader, unless backward wants it."""
        last = dict.fromkeys(saved, numbers.stop)
        for number in replayed:
            kernel = self._trace.kernels[number]
            for each in (*kernel.outputs, *(x for x, _ in kernel.inputs)):
                last.setdefault(each, number)
        spans = (
            (x.born, at, x.nbytes)
            for x, at in last.items()
            if x.born is not None and x.born in numbers
        )
        return max(_alive(spans, numbers))
