"""Keeps all that is held for backward under a cap."""

from __future__ import annotations

import math
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from actnn._torch.autograd import top_saved_tensor_hooks
from actnn.codec.format import EXACT
from actnn.plan import widths as planning
from actnn.plan.estimates import Estimates
from actnn.run.squeezing import cheapest_cuts, narrower, price_of_narrowing
from actnn.run.usage import Meter
from actnn.saved.entry import Entry, Size, sizes_of

# The rest is for what is not counted, such as the allocator's rounding.
_USABLE = 0.97
# A plan leaves a little more, so that a small misjudgement does not cost a repacking.
_PLANNED = 0.96


@dataclass
class Forecast:
    """What was held at once the last time, and the widths that were planned for it."""

    sizes: dict[str, Size] = field(default_factory=dict)
    first_elements: int = 0
    other_bytes: int = 0  # masks, statistics, and all that is exact
    widths: dict[str, int] = field(default_factory=dict)


class Budget:
    """A round is all the forward passes from one backward to the next."""

    def __init__(self, limit: int, meter: Meter, forecast: Forecast) -> None:
        self.limit, self.forecast, self._meter = limit, forecast, meter
        self._live: list[Entry] = []
        self._round: list[Entry] = []
        self._price = 0.0
        self._harms: dict[str, float] = {}
        self._guess = 1.0
        self._planned_for: object = None
        self._warned_of: set[str] = set()

    def end_round(self) -> None:
        self._live = [entry for entry in self._live if entry.is_alive()]
        self._round, self._price = [], 0.0

    def end_round_if_dropped(self) -> None:
        if not any(entry.is_alive() for entry in self._round):
            self.end_round()

    def width_for(
        self, key: str, size: Size, estimates: Estimates, most: Callable[[str], int]
    ) -> int:
        if not self._round:
            self._plan(key, size.elements, estimates, most)
        planned = self.forecast.widths
        bits = planned.get(key) or statistics.median_high(planned.values() or [EXACT])
        bits = min(bits, most(key))
        while bits > 1 and price_of_narrowing(self._harm(key), size, bits) <= self._price:
            bits = narrower(bits)
        return bits

    def admit(self, entry: Entry, next_seed: Callable[[], int]) -> None:
        """Makes room for a tensor that is about to be packed, perhaps by narrowing it."""
        if top_saved_tensor_hooks(False):
            self._warn(
                "hooks",
                "saved-tensor hooks take the packed tensors away, so activation_budget cannot "
                "repack them. Give bits or max_noise instead.",
            )
        self._live.append(entry)
        self._round.append(entry)
        self.enforce(next_seed, entry)

    def enforce(self, next_seed: Callable[[], int], coming: Entry | None = None) -> None:
        room = _USABLE * self.limit - _bytes(coming)
        if self._meter.most <= room:
            return
        while (excess := self._meter.count() + _bytes(coming) - _USABLE * self.limit) > 0:
            live = [entry for entry in self._live if entry is coming or entry.is_alive()]
            cuts, price = cheapest_cuts(live, self._harm, excess)
            if not cuts:
                return
            self._price = max(self._price, price)
            for entry, bits in cuts.items():
                entry.repack(bits, next_seed())

    def close_scope(self, is_first_step: bool) -> None:
        stored = [entry for entry in self._round if entry.is_alive()]
        live = self._meter.count()
        if stored:
            self.forecast.sizes, self.forecast.first_elements = (
                sizes_of(stored),
                self._round[0].size.elements,
            )
            self.forecast.other_bytes = max(0, live - round(sum(map(_bytes, stored))))
        if live <= _USABLE * self.limit:
            return
        least = math.ceil(live / _USABLE)
        problem = (
            f"activation_budget={self.limit} bytes cannot be met: with every tensor at 1 bit this "
            f"step needs activation_budget={least} ({least / 2**20:.1f} MiB). Raise the budget, "
            "use a smaller batch, or see in actnn.report what stays exact"
        )
        if is_first_step:
            raise RuntimeError(problem)
        self._warn("size", f"{problem}. Training goes on at 1 bit, with very noisy gradients.")

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            warnings.warn(text, stacklevel=2)

    def _harm(self, key: str) -> float:
        return self._harms.get(key, self._guess)

    def _plan(
        self, key: str, elements: int, estimates: Estimates, most: Callable[[str], int]
    ) -> None:
        """The first tensor of a round shows how much larger than the last one it will be."""
        last = self.forecast
        scale = elements / last.first_elements if next(iter(last.sizes), None) == key else 1.0
        sizes = {name: size.scaled(scale) for name, size in last.sizes.items()}
        room = _PLANNED * self.limit - last.other_bytes * scale
        inputs = sizes, room, estimates.previous
        if inputs != self._planned_for:
            widths = planning.within_bytes(
                estimates, sizes, room, list(map(most, sizes)), last.widths
            )
            self._harms, self._guess = planning.harm_per_element(estimates, sizes)
            last.widths, self._planned_for = widths, inputs


def _bytes(entry: Entry | None) -> float:
    return entry.size.bytes_at(entry.bits) if entry else 0.0
