"""`audit`: the true error of a compressed model's gradient, by parameter."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from actnn.compressor import compressor_of
from actnn.estimating import bound_loss
from actnn.plan.estimates import LEAST_VARIANCE
from actnn.plan.widths import DEFAULT_NOISE
from actnn.reporting.tables import WIDTH, aligned, printable, shortened, wrapped

_MOST_ROWS = 20
_NEGLIGIBLE = 1e-3  # of the median parameter's gradient
_LEEWAY = 1.5  # for one batch


class Audit:
    """`print` it, or read `rows` and the totals.

    An error is the length of the difference from the exact gradient, over that gradient's length.
    The bias is the part of it that is the same in every draw of the noise.
    """

    def __init__(
        self,
        sums: dict[str, list[float]],
        variance: float | None = None,
        bound: float = DEFAULT_NOISE,
    ) -> None:
        """By parameter, the squared lengths of the exact and lossy gradients, their gap and bias.

        `variance` is the gradient's own, over its squared length, and `bound` the noise allowed.
        """
        self.rows: list[dict[str, Any]] = [
            {"parameter": name, **_compared(*each)} for name, each in sums.items()
        ]
        whole = _compared(*map(sum, zip(*sums.values(), strict=True)))
        self.error: float = whole["error"]
        self.bias: float = whole["bias"]
        self.cosine: float = whole["cosine"]
        self.noise: float | None = None if variance is None else self.error**2 / variance
        self._bound = bound

    def __repr__(self) -> str:
        # A bias before a norm has no true gradient, and so a large error that means nothing.
        least = _NEGLIGIBLE * statistics.median(row["gradient"] for row in self.rows)
        worst = sorted(
            self.rows,
            key=lambda r: (math.isnan(r["error"]), r["gradient"] > least, r["error"]),
            reverse=True,
        )
        table = [("parameter", "gradient", "error", "bias", "cosine")] + [
            (
                shortened(printable(r["parameter"]), WIDTH - 42),
                f"{r['gradient']:.3g}",
                f"{r['error']:.3g}",
                f"{r['bias']:.2g}",
                f"{r['cosine']:.5f}",
            )
            for r in worst[:_MOST_ROWS]
        ]
        total = f"Whole gradient: error {self.error:.3g}, cosine {self.cosine:.5f}"
        total += f", bias {self.bias:.2g}"
        rest = [f"and {more} more, in `rows`"] if (more := len(worst) - _MOST_ROWS) > 0 else []
        return "\n".join(
            [*wrapped([self._verdict()]), total, "", *aligned(table, table[0][1:]), *rest]
        )

    def _verdict(self) -> str:
        if not math.isfinite(self.error):
            return "Verdict: cannot tell. The exact gradient is zero, or a gradient is not finite."
        if self.noise is None:  # the variance is between these shares of the squared gradient
            least, most = self.error**2, self.error**2 / LEAST_VARIANCE
            noise = f"between {least:.2g} and {most:.2g} (audit after a few training steps to know)"
        else:
            least = most = self.noise
            noise = f"about {self.noise:.2g}"
        limit = _LEEWAY * self._bound
        verdict = "fine" if most <= limit else "too noisy" if least > limit else "cannot tell yet"
        return (
            f"Verdict: {verdict}. Noise is {noise} of the gradient's own variance; "
            f"the bound is {self._bound:g}."
        )


def _compared(exact: float, lossy: float, gap: float, bias: float = math.nan) -> dict[str, float]:
    if gap == 0:
        return {"gradient": math.sqrt(exact), "error": 0.0, "bias": 0.0, "cosine": 1.0}
    return {
        "gradient": math.sqrt(exact),
        "error": math.sqrt(gap / exact) if exact else math.inf,
        "bias": math.sqrt(max(bias, 0) / exact) if exact else math.inf,
        "cosine": (exact + lossy - gap) / (2 * math.sqrt(exact * lossy)) if exact * lossy else 0.0,
    }


def _squared(x: Tensor) -> float:
    return x.double().square().sum().item()


class _Errors:
    """Of one parameter's gradient. They are summed on the host, to spare the device's memory."""

    def __init__(self, exact: Tensor) -> None:
        self._exact, self._lossy, self._gaps, self._draws = exact.to_dense().cpu(), 0.0, 0.0, 0
        self._total = torch.zeros_like(self._exact, dtype=torch.float32)

    def add(self, lossy: Tensor) -> None:
        lossy = lossy.to_dense().cpu().double()
        gap = lossy - self._exact.double()
        self._total += gap
        self._lossy, self._gaps = self._lossy + _squared(lossy), self._gaps + _squared(gap)
        self._draws += 1

    def sums(self) -> list[float]:
        """The bias is the mean product of two draws' errors, in which their noise cancels."""
        count, products = self._draws, _squared(self._total) - self._gaps
        bias = products / (count * (count - 1)) if count > 1 else math.nan
        return [_squared(self._exact), self._lossy / count, self._gaps / count, bias]


@contextmanager
def _without_a_trace(model: nn.Module) -> Iterator[None]:
    buffers = [
        (module, name, x, x.detach().clone())
        for module in model.modules()
        for name, x in module.named_buffers(recurse=False)
    ]
    devices = {p.device for p in model.parameters() if p.device.type != "cpu"}
    kind = next((each.type for each in devices), "cuda")
    try:
        with torch.random.fork_rng(list(devices), device_type=kind), torch.enable_grad():
            yield
    finally:
        for module, name, x, before in buffers:
            # Through `data`, with no new version: a graph may be waiting for its backward.
            if x.shape != before.shape or x.layout != torch.strided:
                x.data = before
            elif not torch.equal(x, before):
                x.data.copy_(before)
            setattr(module, name, x)


def _check_same_batch(loss: Tensor, again: Tensor) -> None:
    # Not bit for bit, because kernels that use atomics differ from run to run.
    tolerance = 8 * torch.finfo(loss.dtype).eps + 1e-5
    if not torch.allclose(loss, again, rtol=tolerance, equal_nan=True):
        raise ValueError(
            f"loss_fn gave {loss.item()} and then {again.item()}; "
            "it must use the same batch each time"
        )


def audit(model: nn.Module, loss_fn: Callable[..., Tensor], *, draws: int = 8) -> Audit:
    """Compares the gradient at the present widths, in `draws` draws of noise, with the exact one.

    `loss_fn()`, or `loss_fn(model)`, returns the loss of one batch, the same each time, and small
    enough to run uncompressed. Gradients, buffers, torch's random streams and the controller are
    left as they were.
    """
    if type(draws) is not int or draws < 1:
        raise ValueError(f"draws must be a whole number from 1 on, not {draws!r}")
    compressor = compressor_of(model)
    loss_of_batch = bound_loss(model, loss_fn)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not named:
        raise ValueError("no parameter of this model requires a gradient")

    def run() -> tuple[Tensor, Sequence[Tensor]]:
        with _without_a_trace(model):
            loss = loss_of_batch()
            found = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        return loss.detach(), found

    with compressor._rehearsal(is_exact=True):
        loss, found = run()
    errors = [*map(_Errors, found)]
    with compressor._rehearsal(is_exact=False):
        for _ in range(draws):
            del found
            same_loss, found = run()
            _check_same_batch(loss, same_loss)
            for each, lossy in zip(errors, found, strict=True):
                each.add(lossy)
    sums = {name: each.sums() for name, each in zip(named, errors, strict=True)}
    controller = compressor._controller
    return Audit(sums, controller.estimates.variance, controller.goal.max_noise or DEFAULT_NOISE)
