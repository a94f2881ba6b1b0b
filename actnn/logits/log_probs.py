"""The tuned path: the log-probabilities of chosen classes, and their gradient.

A softmax needs whole rows, but slices of tokens make a head's backward read and write the weight's
whole gradient once for each slice: for 128,000 classes by 2,048 inputs, 2 GB against 0.07 GB of
logits. With two statistics of each row from the forward pass, the gradient can be computed for a
slice of the classes instead, which writes its part of the weight's gradient once.
"""

from __future__ import annotations

import math
from typing import Any, cast

import torch
from torch import Tensor

from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import torch_functions_off
from actnn._torch.subclasses import is_plain
from actnn.logits.formulas import Formula, Rowwise, Tile, as_index
from actnn.logits.host import Host
from actnn.logits.layout import Frame
from actnn.logits.sweeps import Sweep, computing
from actnn.logits.tensor import LazyLogits, formula_of, materialize

# What `SoftmaxGradient` takes for each element beyond the logits, by the size of their type.
BACKWARD_BYTES = {2: 10, 4: 4}


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _merged(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Combine the largest logit and the largest probability of several tiles of the same rows."""
    largests, likeliests = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    largest = largests.amax(1, keepdim=True)
    totals = (largests.to(likeliests.dtype) - largest).exp() / likeliests
    return largest, 1 / totals.masked_fill(largests == -math.inf, 0).sum(1, keepdim=True)


def statistics(logits: Formula, host: Host) -> tuple[Tensor, Tensor]:
    """Return each row's largest logit, and the sum of exp(logit - largest), as columns."""
    logits = logits.narrowest()
    if logits.statistics is None:
        dtype, bands = wide(logits.dtype), dict[int, list[tuple[Tensor, Tensor]]]()
        scratch = dtype.itemsize * (1 if logits.dtype is dtype else 2)
        for rows, tile in Sweep(logits, host, scratch).tiles():
            x, band = tile.of(logits), bands.setdefault(rows.start, [])
            largest, where = x.max(1, keepdim=True)
            # The largest probability is 1 / sum, for which one kernel reads the tile, not three.
            band.append((largest, x.softmax(1, dtype=dtype).gather(1, where)))
            del x
            if 16 * len(band) * logits.height > math.prod(tile.shape):  # they would outgrow a tile
                band[:] = [_merged(band)]
        largest, likeliest = map(torch.cat, zip(*map(_merged, bands.values()), strict=True))
        logits.statistics = largest.to(dtype), 1 / likeliest
    return logits.statistics


def _locate(
    tile: Tile, height: int, rows: Tensor, columns: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the row and column in `tile` of each point, and whether the point is really there.

    Those outside are moved to the edge, since leaving them out would wait for the device.
    """
    columns = columns - tile.columns.start
    column = columns.clamp(0, tile.shape[1] - 1)
    if len(tile.rows) == height:
        return rows, column, column == columns
    index = as_index(tile.rows, rows.device)
    if isinstance(index, slice):
        index = torch.arange(index.start, index.stop, device=rows.device)
    row = torch.searchsorted(index, rows).clamp_(max=len(index) - 1)
    return row, column, (column == columns).logical_and_(index[row] == rows)


def _rows_of(rows: Tensor | None, columns: Tensor) -> Tensor:
    return torch.arange(len(columns), device=columns.device) if rows is None else rows


def pick(formula: Formula, rows: Tensor, columns: Tensor, host: Host) -> Tensor:
    """Return the elements of `formula` at these points."""
    for each in formula.walk():
        each.check()
    if (found := formula.pick(rows, columns)) is None:
        found = rows.new_zeros(rows.shape, dtype=formula.dtype)
        for _, tile in Sweep(formula, host).tiles():
            row, column, is_inside = _locate(tile, formula.height, rows, columns)
            found = tile.of(formula)[row, column].where(is_inside, found)
    return found


def log_probs(logits: Formula, rows: Tensor, columns: Tensor, host: Host) -> Tensor:
    largest, total = statistics(logits, host)
    return pick(logits.narrowest(), rows, columns, host) - largest[rows, 0] - total.log()[rows, 0]


class LogSoftmax(Rowwise):
    def __init__(self, source: Formula, dtype: torch.dtype, host: Host) -> None:
        super().__init__(lambda x: x.log_softmax(1, dtype=dtype), [source], source.width, dtype)
        self._host = host

    def pick(self, rows: Tensor, columns: Tensor) -> Tensor | None:
        return log_probs(self.sources[0], rows, columns, self._host).to(self.dtype)


class Points(Formula):
    """Zero but at some points, which add up where they repeat: the gradient of `pick`."""

    def __init__(
        self, frame: Frame, dtype: torch.dtype, rows: Tensor | None, columns: Tensor, values: Tensor
    ) -> None:
        super().__init__(frame.matrix, dtype, values.device)
        self.are_labels = rows is None  # one in each row
        self.rows, self.columns, self.values = _rows_of(rows, columns), columns, values

    def compute(self, tile: Tile) -> Tensor:
        row, column, is_inside = _locate(tile, self.height, self.rows, self.columns)
        out = self.values.new_zeros(tile.shape, dtype=self.dtype)
        values = self.values.where(is_inside, 0).to(self.dtype)
        out.view(-1).scatter_add_(0, column.add(row, alpha=tile.shape[1]), values)
        return out


class SoftmaxGradient(Formula):
    """`sums * (one_hot(labels) - softmax(logits))`, for logits whose statistics are known.

    `sums` and `labels` are columns. Without labels, only the second term is left.
    """

    def __init__(
        self, logits: Formula, sums: Tensor, labels: Tensor | None, dtype: torch.dtype
    ) -> None:
        logits = logits.narrowest()
        super().__init__(logits.shape, dtype, logits.device, [logits])
        assert logits.statistics is not None
        self._largest, self._factor = logits.statistics[0], -sums / logits.statistics[1]
        self._sums, self._labels = sums, labels
        # bfloat16 has the range of float32, so a tile's own softmax can be rounded and then scaled,
        # which moves half the bytes. That would be NaN if all its classes were banned with -inf.
        self._is_narrow = logits.is_finite and logits.dtype is dtype is torch.bfloat16
        # A CPU converts operands of mixed types whole, before the kernel runs.
        self.scratch = 0 if logits.dtype is dtype is wide(dtype) else 8

    def cast(self, dtype: torch.dtype) -> Formula:
        if dtype is not self.sources[0].dtype or self.dtype is not wide(dtype):
            return super().cast(dtype)
        return SoftmaxGradient(self.sources[0], self._sums, self._labels, dtype)

    def compute(self, tile: Tile) -> Tensor:
        rows, x = as_index(tile.rows, self.device), tile.of(self.sources[0])
        largest, factor = self._largest[rows], self._factor[rows]

        def exactly(logits: Tensor) -> Tensor:
            return (logits - largest).exp_().mul_(factor)

        if self._is_narrow:
            (top, where), out = x.max(1, keepdim=True), x.softmax(1)
            out.mul_(exactly(top).div_(out.gather(1, where)))
        else:
            out = exactly(x).to(self.dtype)
        if self._labels is not None:
            # A label's term nearly cancels a confident prediction, so they are added in float32.
            labels = self._labels[rows] - tile.columns.start
            nearest = labels.clamp(0, tile.shape[1] - 1)
            values = exactly(x.gather(1, nearest)).addcmul_(self._sums[rows], nearest == labels)
            out.scatter_(1, nearest, values.to(self.dtype))
        return out


class Pick(torch.autograd.Function):
    """Elements of lazy `x`, or of its log-softmax, at points of its matrix in `frame`.

    Without `rows` there is one point in each row, as there must be for a log-softmax. It saves
    `x`, which must be a private copy that lies in memory as `frame` says.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: LazyLogits,
        frame: Frame,
        rows: Tensor | None,
        columns: Tensor,
        normalizes: bool,
    ) -> Tensor:
        ctx.frame, ctx.host, ctx.dtype = frame, x.memory.host, x.dtype
        ctx.save_for_backward(rows, columns, x if normalizes else None)
        with computing(x.device):
            read = log_probs if normalizes else pick
            return read(
                cast(Formula, x.memory.content), _rows_of(rows, columns), columns, ctx.host
            ).clone()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        (rows, columns, x), frame = ctx.saved_tensors, ctx.frame
        with torch_functions_off():
            if torch.is_grad_enabled() or not is_plain(grad):  # for a second derivative, or vmap
                points = _rows_of(rows, columns), columns
                whole = grad.new_zeros(frame.matrix).index_put(points, grad, True)
                out = frame.unflatten(whole)
                if x is not None:
                    softmax = materialize(x, "create_graph").softmax(frame.axis, dtype=out.dtype)
                    out = out - softmax * out.sum(frame.axis, keepdim=True)
                return out, None, None, None, None
            values = grad.to(wide(ctx.dtype), copy=True)
            if x is None:
                formula: Formula = Points(frame, ctx.dtype, rows, columns, values)
            else:
                logits = cast(Formula, formula_of(x, frame))
                with computing(x.device):
                    statistics(logits, ctx.host)  # known, unless a saved-tensor hook replaced `x`
                formula = SoftmaxGradient(logits, values[:, None], columns[:, None], ctx.dtype)
            return LazyLogits.of(formula, frame, ctx.host), None, None, None, None
