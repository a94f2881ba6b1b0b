"""`Head`: one call of a linear layer whose product has been put off."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.autograd import version_of
from actnn._torch.dispatch import is_fake
from actnn.plan.heads import tile_shape
from actnn.run.step import Step
from actnn.run.usage import SLICED, WHOLE, Row

_INTEGERS = {2: torch.int16, 4: torch.int32}


def _checksums(x: Tensor) -> Tensor:
    """Fused optimizers, and writes through `data`, leave the version as it was."""
    x, kind = x.detach(), _INTEGERS[x.element_size()]
    # The sum of the bits shows the least change, but overflows where all signs have changed.
    return torch.stack([x.view(kind).sum(-1, dtype=kind), x.sum(-1).view(kind)])


class Head:
    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, step: Step, module: str
    ) -> None:
        """`x` is a copy of the input, in the type of the result."""
        self.x, self.weight, self.bias, self.step, self.module = x, weight, bias, step, module
        self.inputs = x.reshape(-1, x.shape[-1])
        self.height, self.width = len(self.inputs), len(weight)
        self.hardware = step.tapes.hardware(x.device)
        self.reads_freely = x.is_cpu and not self.hardware.launch_seconds  # with no waiting
        self.tile_shape = tile_shape(self.height, self.width, self.hardware)
        self.results: dict[Hashable, Any] = {}  # of reductions, a few numbers for each row
        self.kept_whole: Tensor | None = None
        self._visits, self.has_softmax = step.visits, False
        self.whole_rows: list[Row] = []
        self.row = step.usage.add_row(module, "linear", (*x.shape[:-1], self.width), SLICED, 0, "")
        step.usage.heads.append(self.row)
        step.usage.hold(self, x.nbytes, self.row)
        self._parameters = [
            (each, version_of(each), _checksums(each))
            for each in (weight, bias)
            if each is not None
        ]

    @property
    def may_be_stale(self) -> bool:
        """A backward pass has run since, and so an optimizer may have."""
        return self.step.visits != self._visits

    def check(self, compares: bool = False) -> None:
        """`compares` the checksums too, which takes a synchronisation."""
        for x, version, checksums in self._parameters:
            if (
                version_of(x) != version
                or not x.untyped_storage().nbytes()
                or (x.device != checksums.device or x.element_size() != checksums.element_size())
                or (compares and not is_fake(x) and not torch.equal(_checksums(x), checksums))
            ):
                raise RuntimeError(
                    f"the weight of {self.module or 'the head'} has changed since the forward "
                    "pass, and lazy_logits=True has not kept its logits. Use them before the "
                    "optimizer's step."
                )

    def note_whole(self, operator: str, values: Tensor) -> None:
        usage, bits = self.step.usage, 8 * values.element_size()
        row = usage.add_row(self.module, operator, values.shape, "exact", bits, WHOLE)
        usage.hold(values, values.nbytes, row, is_own=False)
        self.whole_rows.append(row)

    def product(self, x: Tensor, columns: slice) -> Tensor:
        weight, bias = self.weight, self.bias
        if columns != slice(0, self.width):
            weight, bias = weight[columns], None if bias is None else bias[columns]
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    def whole(self, is_kept: bool = False) -> Tensor:
        """By the very call that the model made, so that it has PyTorch's bits."""
        whole = self.kept_whole
        if whole is None:
            whole = self.product(self.x, slice(0, self.width)).reshape(self.height, self.width)
        if is_kept:
            self.kept_whole = whole
        return whole

    def at(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Single logits, by dot products."""
        found, dtype = [], self.x.dtype
        count = max(1, self.tile_shape[0] * self.tile_shape[1] // self.x.shape[-1])
        for some_rows, classes in zip(rows.split(count), columns.split(count), strict=True):
            x = self.inputs.index_select(0, some_rows)[:, None]
            weight = self.weight.index_select(0, classes).to(dtype)[:, :, None]
            if self.bias is None:
                found.append(x.bmm(weight))
            else:
                found.append(self.bias[classes].to(dtype)[:, None, None].baddbmm(x, weight))
        return torch.cat(found).view(-1)
