"""Tensors that stay exact: counts them, and lets them serve in place of what was packed of them."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from actnn._torch.autograd import saved_by
from actnn._torch.dispatch import is_ordinary, parts_of
from actnn.codec.layout import DTYPES
from actnn.rules.rule import Operand, Plain
from actnn.run.activations import Activation, Memories, Memory
from actnn.run.deferred import Deferrals
from actnn.run.step import Step
from actnn.run.usage import Row
from actnn.run.weights import is_held_anyway
from actnn.saved.sources import Original

FLAGS = "indices or flags"


@functools.cache
def plain_name(node_name: str) -> str:
    return re.sub(r"Backward\d*$", "", node_name)


def kind_of(x: Tensor) -> str:
    """Names a tensor of a kind that is never packed."""
    if not is_ordinary(x):
        return "nested" if x.is_nested else "a subclass" if x.layout == torch.strided else "sparse"
    if x.dtype not in DTYPES:
        is_number = x.is_floating_point() or x.is_complex()
        return str(x.dtype).removeprefix("torch.") if is_number else FLAGS
    return ""


def plain_of(
    nodes: Sequence[Any], operands: Sequence[Operand], tensors: Sequence[Tensor], result: Tensor
) -> Plain:
    """What PyTorch's own nodes keep of a call."""
    given = [x.untyped_storage() if is_ordinary(x) else None for x in tensors]
    kept: set[int] = set()
    others: dict[Any, int] = {}
    for x in (x for node in nodes for x in saved_by(node, with_hooked=True)):
        if not is_ordinary(x):
            others[id(x)] = _unusual_bytes(x)
        elif (storage := x.untyped_storage()) in given:
            kept.update(at for at, each in enumerate(given) if each is storage)
        elif x.dim():
            others[storage] = storage.nbytes()
    has_result = others.pop(result.untyped_storage(), None) is not None
    return Plain.of([operands[at] for at in kept], has_result, sum(others.values()))


def _unusual_bytes(x: Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in parts_of(x))


class ExactTensors:
    def __init__(
        self, memories: Memories, deferrals: Deferrals, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when a value that was stored is so no longer."""
        self._memories, self._deferrals, self._on_change = memories, deferrals, on_change
        self._unusual: set[int] = set()

    def add(
        self, step: Step, module: str, operator: str, x: Tensor, reason: str, as_plain: bool = True
    ) -> Row | None:
        """A row for a node that holds `x` as it is. With `as_plain`, plain PyTorch would too."""
        if is_held_anyway(x):
            return None
        shape = () if x.is_nested else x.shape
        row = step.usage.add_row(module, operator, shape, "exact", 8 * x.element_size(), reason)
        if is_ordinary(x) and not x.is_inference():
            memory = self.count(step, row, x)
            row.plain_storages = [memory.storage] * as_plain
        elif id(x) not in self._unusual:
            self._unusual.add(id(x))
            row.plain_bytes = (size := _unusual_bytes(x)) * as_plain
            step.count(step.usage, size, row)
        return row

    def count(self, step: Step, row: Row, x: Tensor) -> Memory:
        """Notes that a node holds `x`, and with it all of its storage."""
        memory = self._memories.of(x)
        if not memory.is_kept():
            memory.kept = weakref.ref(x)
        if self._deferrals.behind:
            self._deferrals.restore_behind(x)
        for each in (*memory.lent, *memory.activations):
            if (each.packed or each.maker) and each.dtype is x.dtype and each.placement.can_view(x):
                reason = f"kept exact elsewhere: {row.reason}"
                self._serve(step, each, x, reason, each not in memory.lent)
        if not memory.is_counted:
            memory.is_counted = True
            step.count(x.untyped_storage(), memory.storage[1], row)
        return memory

    def _serve(
        self, step: Step, activation: Activation, x: Tensor, reason: str, is_unchanged: bool
    ) -> None:
        """Drops what was packed of the value, and what its maker keeps if the value will do."""
        original, rows = activation.placement.of(x.detach()), []
        if activation.packed is not None and not activation.packed[0].entries[0].is_pinned:
            (codes, row), activation.packed = activation.packed, None
            step.drop(entry := codes.entries[0])
            for memory in list(self._memories.values()):
                for each in memory.activations:
                    if each.source is not None and entry in each.source.entries:
                        each.source = each.stored = None
            codes.give_way_to(original)
            rows.append(row)
        if is_unchanged and activation.maker and (holdings := activation.maker[0]()):
            holdings.replace_by(Original.of(original))
            row = activation.maker[1]
            activation.maker = activation.source = activation.stored = activation.zeros = None
            rows.append(row)
        for row in rows:
            row.kept, row.bits, row.reason = "shared", 0, reason
        if rows:
            self._on_change()
