"""Keeps all that is held for backward under a cap."""

from __future__ import annotations

import math
import statistics
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from actnn._torch.autograd import top_saved_tensor_hooks
from actnn.codec.format import EXACT
from actnn.plan import widths as planning
from actnn.plan.estimates import Estimates
from actnn.run.narrowing import cheapest_cuts, narrower, price_of_narrowing
from actnn.run.usage import Meter
from actnn.saved.entry import Entry, Size, sizes_of

# The rest is for what is not counted, such as the allocator's rounding.
_USABLE = 0.97
# A plan leaves a little more, so that a small misjudgement does not cost a repacking.
_PLANNED = 0.96
_NEAR = 1.25  # sizes within this factor count as alike
_MOST_FORECASTS, _MOST_PLANS = 8, 4
_WINDOW = 6  # so many tensors together show a new size, which one expert's share would not


@dataclass
class Forecast:
    """What was held at once in an earlier round, and the widths that were planned for it."""

    sizes: dict[str, Size] = field(default_factory=dict)
    first_elements: int = 0
    other_bytes: int = 0  # masks, statistics, and all that is exact
    widths: dict[str, int] = field(default_factory=dict)

    @property
    def elements(self) -> int:
        return sum(size.elements for size in self.sizes.values())

    @property
    def passes(self) -> float:
        """`sizes` has the sums over so many forward passes."""
        first = next(iter(self.sizes.values()), None)
        return first.elements / self.first_elements if first else 1.0

    def scale_to(self, found: Mapping[str, int]) -> float | None:
        """How much larger these tensors are than they were then. None if it had none of them."""
        both = [key for key in found if key in self.sizes]
        then = sum(self.sizes[key].elements for key in both) / self.passes
        return sum(found[key] for key in both) / then if both else None


def _is_near(scale: float) -> bool:
    return 1 / _NEAR <= scale <= _NEAR


class Budget:
    """A round is all the forward passes from one backward to the next."""

    def __init__(self, limit: int, meter: Meter) -> None:
        self.limit, self._meter = limit, meter
        self.forecasts = [Forecast()]  # of rounds of different sizes, the latest last
        self._widths: dict[str, int] = {}
        self._expected: dict[str, float] = {}  # elements
        self._latest: deque[tuple[int, float]] = deque(maxlen=_WINDOW)  # found and expected
        self._plans = 0  # in this round
        self._first_key, self._is_first_pass = "", True  # a later one tells nothing of the others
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
            self._plans, self._first_key, self._is_first_pass = 0, key, True
        elif key == self._first_key:
            self._is_first_pass = False
            self._latest.clear()
        elif self._is_first_pass and key in self._expected:
            self._latest.append((size.elements, self._expected[key]))
        if not self._round or (self._plans < _MOST_PLANS and self._has_strayed()):
            self._plan(key, size, estimates, most)
        planned = self._widths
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
            other_bytes = max(0, live - round(sum(map(_bytes, stored))))
            sizes = sizes_of(stored)
            new = Forecast(sizes, stored[0].size.elements, other_bytes, self._widths)
            others = [
                x
                for x in self.forecasts
                if x.sizes and not _is_near(x.elements / x.passes / (new.elements / new.passes))
            ]
            self.forecasts = [*others[1 - _MOST_FORECASTS :], new]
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

    def _has_strayed(self) -> bool:
        """As where the images of every batch are alike, and its texts are not."""
        if len(self._latest) < _WINDOW:
            return False
        found, expected = map(sum, zip(*self._latest, strict=True))
        return not _is_near(found / expected)

    def _plan(self, key: str, size: Size, estimates: Estimates, most: Callable[[str], int]) -> None:
        """From the earlier round that is most like this one, scaled as its latest tensors are."""
        so_far = {each.key: each.size.elements for each in self._round}
        found = dict([*so_far.items()][1 - _WINDOW :]) | {key: size.elements}
        scales = [(x, scale) for x in self.forecasts[::-1] if (scale := x.scale_to(found))]
        last, scale = min(
            scales, key=lambda x: abs(math.log(x[1])), default=(self.forecasts[-1], 1.0)
        )
        passes = self.forecasts[-1].passes
        if (longer := self.forecasts[-1].scale_to(found) or 1) > _NEAR:
            passes = max(1, passes / longer)  # the other passes need not have grown with the first
        self._expected = {
            k: so_far.get(k, x.elements * scale / last.passes) for k, x in last.sizes.items()
        }
        sizes = {
            k: x.scaled(passes * self._expected[k] / x.elements) for k, x in last.sizes.items()
        }
        growth = sum(self._expected.values()) * last.passes / (last.elements or 1)
        # Much that is exact in a small step is packed in a large one, or does not grow. Too wide a
        # plan is mended by repacking, but one that is too narrow leaves the budget unused.
        growth = min(growth, _NEAR)
        room = _PLANNED * self.limit - last.other_bytes * growth * passes / last.passes
        self._plans += 1
        self._latest.clear()
        inputs = sizes, room, estimates.tensors, list(map(most, sizes)), last.widths
        if inputs != self._planned_for:
            self._widths = planning.within_bytes(estimates, sizes, room, inputs[3], last.widths)
            self._harms, self._guess = planning.harm_per_element(estimates, sizes)
            self._planned_for = inputs


def _bytes(entry: Entry | None) -> float:
    return entry.size.bytes_at(entry.bits) if entry else 0.0
