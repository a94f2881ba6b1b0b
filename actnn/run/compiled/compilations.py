"""What uncompiled steps have shown of a compressor's graphs, and when these are compiled again."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from actnn._torch.compiler import compilations_left

_AT_FIRST, _STEPS_FOR_ANOTHER = 2, 1000  # once when the plan settles, and once if it turns unsafe
_generations = itertools.count(1)


@dataclass
class Findings:
    """Of all calls of graphs that are alike."""

    # The tensors that each place has packed, by its key without the name of the outermost module.
    keys: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    bits: dict[str, int] = field(default_factory=dict)  # that each of those tensors had last
    hazards: set[int] = field(default_factory=set)  # the operations that have met one
    stretches: set[tuple[str, ...]] = field(default_factory=set)  # of a peak budget's passes
    sizes: tuple[int, ...] = ()  # of the latest call's inputs


class Compilations:
    def __init__(self) -> None:
        self.generation = ""  # until it asks for graphs of its own
        self.marks: weakref.WeakSet[Any] = weakref.WeakSet()
        self.findings: defaultdict[Hashable, Findings] = defaultdict(Findings)
        self.frames: set[CodeType] = set()
        self._count, self._has_warned = 0, False

    def may_renew(self, steps: int) -> bool:
        """One compilation is left to the user's own changes, such as of a size."""
        is_due = self._count < _AT_FIRST + steps // _STEPS_FOR_ANOTHER
        return is_due and all(compilations_left(each) > 1 for each in self.frames)

    def renew(self) -> None:
        """Makes Dynamo trace every graph again."""
        self._count, self.generation = self._count + 1, f" {next(_generations)}"
        for mark in self.marks:
            mark.signature = mark.basis + self.generation

    def warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "actnn runs a graph uncompiled: its plan no longer keeps to the noise bound or the "
                "budget, and it has been compiled too often to try again now. Begin with the "
                "largest batch, or give bits=... with adaptive=False.",
                stacklevel=2,
            )
