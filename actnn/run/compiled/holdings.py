"""`CallHoldings`: what a call of a variant holds, worked out once and entered in each step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.autograd import OwnHook, notes_on, retains_graph, saved_by
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_ordinary
from actnn.run.compiled.tracing import Site
from actnn.run.step import Step
from actnn.run.usage import Row
from actnn.saved.entry import Entry


class _Holder:
    """Lives for as long as a compiled node holds its tensors."""


class CallHoldings:
    def __init__(
        self, sites: Sequence[tuple[Site, str]], step: Step, symbols: Mapping[Any, int]
    ) -> None:
        """Each site comes with the name of its module. `symbols` has the sizes of this call."""
        self.entries: list[Entry] = []
        self._parts: list[tuple[Row, int]] = []
        self._rest: tuple[Row, int] | None = None  # and the bytes in all
        before, value = dict(step.occurrences), functools.cache(_evaluator(symbols))
        for site, module in sites:
            key = step.name(module, site.operator)
            if site.is_stored:
                size = site.size._replace(elements=value(site.elements))
                self.entries.append(entry := Entry(key, size, site.bits))
                entry.wanted_bits, entry.can_repack = site.wanted_bits, False
                row = Row(module, site.operator, tuple(map(value, site.shape)), "packed")
                row.entries = (entry,)
                row.plain_bytes = site.plain_bytes * size.elements // site.size.elements
                self._parts.append((row, value(site.nbytes)))
        self._occurrences = dict(step.occurrences.items() - before.items())
        step.occurrences, self._rows = before, [row for row, _ in self._parts]
        self.checked_for: object = None  # the widths that these were found to keep to

    def enter(self, step: Step, module: str, nodes: Sequence[Node], weights: Any) -> None:
        """`nodes` are the compiled ones, and `weights` gives the graph's."""
        step.occurrences |= self._occurrences
        step.entries += self.entries
        if not nodes:
            return
        row, nbytes = self._rest = self._rest or self._count(module, nodes, weights())
        step.usage.rows += [*self._rows, row]
        step.usage.hold(holder := _Holder(), nbytes, row).parts = self._parts
        notes_on(nodes[-1])[_Holder] = holder
        nodes[-1].register_prehook(OwnHook(_release, notes_on(nodes[-1])))
        if self.entries:
            self.entries[0].on_read = None
            step.note_opaque_readers()
            for node in nodes:
                step.notice(node)
                node.register_prehook(OwnHook(_note_read, self.entries[0]))

    def _count(self, module: str, nodes: Sequence[Node], weights: list[Tensor]) -> tuple[Row, int]:
        saved = (x for node in nodes for x in saved_by(node))
        storages = {x.untyped_storage() for x in saved if is_ordinary(x)}
        storages -= {x.untyped_storage() for x in weights if is_ordinary(x)}
        packed, row = (
            sum(size for _, size in self._parts),
            Row(module, "CompiledFunction", (), "exact"),
        )
        row.plain_bytes = max(0, sum(each.nbytes() for each in storages) - packed)
        row.reason = "kept by compiled code"
        return row, packed + row.plain_bytes


def _evaluator(symbols: Mapping[Any, int]) -> Callable[[Any], int]:
    return lambda size: size if isinstance(size, int) else int(size.subs(symbols))


@never_compiled
def _release(notes: dict[Any, Any], _: object) -> None:
    if not retains_graph():
        notes.pop(_Holder, None)


@never_compiled
def _note_read(entry: Entry, _: object) -> None:
    """A derivative in the forward pass must not go through these."""
    if entry.on_read:
        entry.on_read(entry)
