"""What passes have been traced, and how many of them come before a backward."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from actnn.plan.footprints import Footprint

_MOST_PROFILES, _MOST_ROUNDS = 32, 16
_NEAR = 0.8  # a smaller pass is traced for itself


class Signature(NamedTuple):
    """Of a call of the model."""

    kind: str  # all but the sizes of its arguments
    sizes: tuple[int, ...]

    def covers(self, other: Signature) -> bool:
        pairs = zip(self.sizes, other.sizes, strict=False)
        return self.kind == other.kind and all(a >= b for a, b in pairs)

    def is_near(self, other: Signature) -> bool:
        pairs = zip(self.sizes, other.sizes, strict=True)
        return all(b >= _NEAR * a for a, b in pairs)


@dataclass(eq=False)
class Profile:
    signature: Signature
    footprints: list[Footprint]
    is_final: bool  # it has been traced under a plan, which mends what a first trace has guessed
    least_held: int | None = None
    by_name: dict[str, Footprint] = field(init=False)
    plain_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.by_name = {each.name: each for each in self.footprints}
        self.plain_bytes = sum(each.keep_held for each in self.footprints)


class Forecasts:
    def __init__(self) -> None:
        self.profiles: deque[Profile] = deque(maxlen=_MOST_PROFILES)
        # The kinds of the passes from one backward to the next.
        self.rounds: deque[list[str]] = deque(maxlen=_MOST_ROUNDS)

    def covering(self, signature: Signature, is_largest: bool) -> Profile | None:
        found = (each for each in self.profiles if each.signature.covers(signature))
        choose = max if is_largest else min
        return choose(found, key=lambda each: math.prod(each.signature.sizes), default=None)

    def forget(self, profile: Profile) -> None:
        if profile in self.profiles:
            self.profiles.remove(profile)

    def allow_for(self, profile: Profile, stretch: str, hazard_bytes: int) -> Profile:
        """One that takes the profile's place."""
        footprints = [
            x.allowing_for(hazard_bytes) if x.name == stretch else x for x in profile.footprints
        ]
        self.forget(profile)
        self.profiles.append(Profile(profile.signature, footprints, profile.is_final))
        return self.profiles[-1]

    def after(self, passes: int, present: Profile) -> Sequence[Profile] | None:
        """The largest that may follow so many passes and this one. None before any backward."""
        if not self.rounds:
            return None
        later = []
        for kind in max(self.rounds, key=len)[passes + 1 :]:
            alike = (each for each in self.profiles if each.signature.kind == kind)
            later.append(max(alike, key=lambda each: each.plain_bytes, default=present))
        return later
