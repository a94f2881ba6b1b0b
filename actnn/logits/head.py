"""A head's deferred product: its formula, its backward, and how long it can be read.

Note [Reading logits late]
    Logits are computed from the weight when they are read, and the optimizer overwrites that. So
    logits that are still referenced get a copy of a trainable weight, when a backward pass through
    them has ended or an optimizer is about to step. The activations are gone by then, so the copy
    does not add to the peak. It would in the next step of a loop that merely holds `outputs`, so
    the next forward pass drops it, unless the user has detached, cloned or moved the logits.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from actnn._torch.autograd import after_backward_pass, base_of, retains_graph
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_fake, torch_functions_off
from actnn._torch.subclasses import version_of
from actnn.logits.formulas import Formula, Tile, as_index
from actnn.logits.host import Host
from actnn.logits.layout import Frame
from actnn.logits.log_probs import BACKWARD_BYTES
from actnn.logits.sweeps import Sweep, computing
from actnn.logits.tensor import LazyLogits, formula_of, materialize

_BYTES_PER_TOKEN = 96  # for labels, statistics and the like
_MOST_NARROW_TERMS = 4
_LIVE: weakref.WeakSet[Product] = weakref.WeakSet()


class Product(Formula):
    """`F.linear(x, weight, bias)`, where `x` and `bias` are private copies in the result's type."""

    makes_new_memory = True

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, host: Host) -> None:
        self.x = x.detach().view(-1, x.shape[-1])
        super().__init__((len(self.x), len(weight)), x.dtype, x.device)
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.parameter: Tensor | None = base_of(weight)  # None once nobody else can write to it
        self.is_spent = self.is_expired = False  # its graph is freed; its tensors are too
        self.is_finite = bias is None
        self.on_hidden: Callable[[], None] = lambda: None
        self._version, self._values = version_of(weight), cast(Tensor | None, None)
        # A write through `.data` leaves the version alone. Looking for one would stall a GPU.
        is_free = x.is_cpu and not host.hardware(x.device).launch_seconds
        self._sample = self._bits().clone() if is_free and not is_fake(x) else None
        _LIVE.add(self)
        _watch_optimizers()

    def _bits(self) -> Tensor:
        return self.weight[:, :1].clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def columns_of_weight(self, tile: Tile) -> Tensor:
        if self not in tile.weights or tile.weights[self][0] != tile.columns:
            tile.weights[self] = tile.columns, self.weight[tile.columns].to(self.dtype)
        return tile.weights[self][1]

    def compute(self, tile: Tile) -> Tensor:
        rows = as_index(tile.rows, self.device)
        if self._values is not None:
            return self._values[rows, tile.columns].clone()
        bias = None if self.bias is None else self.bias[tile.columns]
        return F.linear(self.x[rows], self.columns_of_weight(tile), bias)

    def pick(self, rows: Tensor, columns: Tensor) -> Tensor | None:
        if self._values is not None or len(rows) > self.height:
            return None
        found = []
        step = max(self.height // 4, 64)  # so the gathered rows take half the bytes of the input
        for some, classes in zip(rows.split(step), columns.split(step), strict=True):
            x, weight = self.x[some, None], self.weight[classes, :, None].to(self.dtype)
            bias = None if self.bias is None else self.bias[classes, None, None]
            found.append(x.bmm(weight) if bias is None else bias.baddbmm(x, weight))
        return torch.cat(found).view(-1)

    def fixed_bytes(self, columns: int) -> int:
        is_cast = self.weight.dtype is not self.dtype
        return is_cast * columns * self.weight.shape[-1] * self.dtype.itemsize

    def _has_changed(self) -> bool:
        return self.parameter is not None and (
            version_of(self.weight) != self._version
            or not self.weight.untyped_storage().nbytes()
            or (self._sample is not None and not torch.equal(self._bits(), self._sample))
        )

    def check(self) -> None:
        if self.is_expired or self._has_changed():
            cause = "the model has run again" if self.is_expired else "the head's weight changed"
            raise RuntimeError(
                f"actnn computes these logits only when they are read, to save memory, and {cause} "
                "before they were. Keep actnn.logits.materialize(logits) instead, or pass "
                "lazy_logits=False."
            )

    @property
    def is_at_risk(self) -> bool:
        """Whether it reads a weight that an optimizer may overwrite."""
        weight = self.parameter
        return weight is not None and weight.requires_grad and weight.is_leaf

    def copy_weight(self, copies: dict[Any, Tensor]) -> None:
        """Read a copy from now on. Products with the same weight share it through `copies`."""
        if self.is_at_risk and not self._has_changed():
            key = id(self.parameter), self.weight.storage_offset(), self.weight.stride(), self.width
            if (key, self.dtype) not in copies:
                copies[key, self.dtype] = self.weight.to(self.dtype, copy=True)
            self.weight, self.parameter = copies[key, self.dtype], None

    def keep(self) -> None:
        """Stay readable for good, in no more memory than the logits themselves would take."""
        is_own = self.is_at_risk or self.parameter is None
        if is_own and self._values is None and self.height <= self.weight.shape[1]:
            self._values = self.compute(Tile(np.arange(self.height), slice(0, self.width), {}, {}))
            self._drop_operands()
        self.copy_weight({})

    def expire(self) -> None:
        self.is_expired = True
        self._drop_operands()

    def _drop_operands(self) -> None:
        self.x = self.weight = self.x.new_empty(0, 0)
        self.parameter = self.bias = self._sample = None


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@never_compiled
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if at_risk := [product for product in _LIVE if product.is_at_risk]:
        copies: dict[Any, Tensor] = {}
        for product in at_risk:
            with computing(product.device):
                product.copy_weight(copies)


def _after_backward(reference: weakref.ref[Product]) -> None:
    if (product := reference()) is not None:
        with computing(product.device):
            product.copy_weight({})


def _gradient_bytes(product: Product, needs: tuple[bool, ...], rows: int, columns: int) -> int:
    """Count the gradients of input and weight, and the sums in float32 that lead to them."""
    depth, size = product.x.shape[1], product.dtype.itemsize
    is_narrow, is_cast = size < 4, product.weight.dtype is not product.dtype
    # On a CPU, adding to a sum in float32 converts the terms first.
    of_input = product.height * size + (is_narrow and columns < product.width) * 4 * (
        product.height + rows
    )
    sums = is_cast * size + (is_narrow and _MOST_NARROW_TERMS * rows < product.height) * 8
    of_weight = product.width * product.weight.element_size() + columns * sums
    return depth * (needs[0] * of_input + needs[1] * of_weight) + _BYTES_PER_TOKEN * product.height


def working_bytes(product: Product, needs: tuple[bool, ...], host: Host) -> tuple[int, int]:
    """Return what the backward of a cross-entropy takes with the least and the usual tiles."""
    fixed = functools.partial(_gradient_bytes, product, needs)
    sweep = Sweep(product, host, BACKWARD_BYTES[product.dtype.itemsize], fixed)
    return sweep.working_bytes(sweep.least), sweep.working_bytes(sweep.usual)


class _SumOfProducts:
    """Adds up `count` products in `out`.

    In 16 bits the later terms of a long sum would vanish, so only a few are added there, by the
    product's own kernel and for free, before they are moved to a sum in float32.
    """

    def __init__(self, out: Tensor, dtype: torch.dtype, count: int) -> None:
        self._out, self._count, self._done = out, count, 0
        self._recent = out if out.dtype is dtype else torch.empty_like(out, dtype=dtype)
        self._run = count if dtype is torch.float32 else _MOST_NARROW_TERMS
        self._total = out if out.dtype is torch.float32 or count <= self._run else None

    def add(self, a: Tensor, b: Tensor) -> None:
        if self._done % self._run:
            self._recent.addmm_(a, b)
        else:
            torch.mm(a, b, out=self._recent)
        self._done += 1
        is_last = self._done == self._count
        if (is_last or self._done % self._run == 0) and self._total is not self._recent:
            if self._total is None:
                self._total = self._recent.float()
            elif self._done <= self._run:
                self._total.copy_(self._recent)
            else:
                self._total.add_(self._recent)
            if is_last and self._total is not self._out:
                self._out.copy_(self._total)


def _gradients(
    product: Product, grad: Formula, needs: tuple[bool, ...], host: Host
) -> tuple[Tensor | None, ...]:
    """Make each tile of the gradient, use it for both products, and drop it."""
    product.check()
    x, weight = product.x, product.weight
    sweep = Sweep(grad, host, fixed=functools.partial(_gradient_bytes, product, needs))
    down, across = (math.ceil(n / step) for n, step in zip(grad.shape, sweep.shape, strict=True))
    of_x = torch.empty_like(x) if needs[0] else None
    of_weight = weight.new_empty(weight.shape) if needs[1] else None
    of_bias = x.new_zeros(product.width, dtype=torch.float32) if needs[2] else None
    by_rows: dict[int, _SumOfProducts] = {}
    for rows, tile in sweep.tiles():
        part, columns = tile.of(grad), tile.columns
        if of_x is not None:
            if columns.start == 0:
                by_rows[rows.start] = _SumOfProducts(of_x[rows], x.dtype, across)
            by_rows[rows.start].add(part, product.columns_of_weight(tile))
        if of_weight is not None:
            if rows.start == 0:
                by_columns = _SumOfProducts(of_weight[columns], x.dtype, down)
            by_columns.add(part.t(), x[rows])
        if of_bias is not None:
            of_bias[columns].add_(part.sum(0))
        del part
    return of_x, of_weight, of_bias


class DeferredLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product, host: Host
    ) -> Tensor:
        ctx.frame = Frame.of((*x.shape[:-1], len(weight)), x.dim() - 1)
        ctx.product, ctx.host = product, host
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return LazyLogits.of(product, ctx.frame, host)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        # Unpacking raises PyTorch's own errors, for a freed graph and for a changed weight.
        (x, weight), product, needs = ctx.saved_tensors, ctx.product, ctx.needs_input_grad
        if not retains_graph():
            ctx.product, product.is_spent = None, True
        after_backward_pass(functools.partial(_after_backward, weakref.ref(product)))
        if grad is None:
            return (None,) * 5
        with torch_functions_off():
            if not isinstance(grad, LazyLogits):
                ctx.host.note_whole("the gradient of the logits", grad.numel() * x.element_size())
            elif not torch.is_grad_enabled() and (formula := formula_of(grad, ctx.frame)):
                with computing(x.device):
                    of_x, of_weight, of_bias = _gradients(product, formula, needs, ctx.host)
                return None if of_x is None else of_x.view(x.shape), of_weight, of_bias, None, None
            grad = materialize(grad, "the gradient of the logits").reshape(product.shape)
            return (
                grad.mm(weight.to(grad.dtype)).view(x.shape) if needs[0] else None,
                grad.t().mm(x.view(product.height, -1)) if needs[1] else None,
                grad.sum(0) if needs[2] else None,
                None,
                None,
            )
