"""`estimate`: traces a step on tensors that have no memory."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from actnn import entry_points
from actnn._torch.dispatch import DATA_DEPENDENT_ERRORS, ORDINARY_TYPES, fake_tensors, is_fake
from actnn.compressor import compress, compressor_of
from actnn.entry_points import MEMBER
from actnn.options import checked_hardware
from actnn.plan.footprints import Footprint
from actnn.plan.hardware import preset_for
from actnn.plan.peak import Way
from actnn.reporting.estimate import BITS, Estimate
from actnn.run.nodes import replaced
from actnn.run.peak import tracer
from actnn.run.peak.arguments import inputs_in
from actnn.run.weights import local_bytes


def bound_loss(model: nn.Module, loss_fn: Callable[..., Tensor]) -> Callable[[], Tensor]:
    """`loss_fn` takes the model or nothing."""
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function that returns the loss, not {loss_fn!r}")
    try:
        inspect.signature(loss_fn).bind()
        arguments = []
    except TypeError:
        arguments = [model]

    def loss() -> Tensor:
        found = loss_fn(*arguments)
        if not (isinstance(found, Tensor) and found.numel() == 1 and found.requires_grad):
            raise TypeError("loss_fn must return one number, as a tensor that has a gradient")
        return found

    return loss


class _Step(nn.Module):
    """So that the loss, and every call of the model, is inside one pass."""

    def __init__(self, model: nn.Module, loss: Callable[[], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self) -> Tensor:
        return self.loss()


def _placed(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "meta" else device


def _fake_of(x: Tensor) -> Tensor:
    fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_placed(x.device))
    if isinstance(x, nn.Parameter):
        return nn.Parameter(fake, x.requires_grad)
    return fake.requires_grad_(x.requires_grad)


class _OffMeta(TorchFunctionMode):
    """PyTorch chooses its kernels by the device, and has none for this one."""

    def __init__(self) -> None:
        super().__init__()
        self._fakes: dict[Tensor, Tensor] = {}

    def _moved(self, x: Tensor) -> Tensor:
        if is_fake(x) or type(x) not in ORDINARY_TYPES or not x.is_meta:
            return x
        if x not in self._fakes:
            self._fakes[x] = _fake_of(x)
        return self._fakes[x]

    def note_batch(self, _: nn.Module, *call: Any) -> None:
        if tracer.thread.tracer is not None:
            tracer.thread.tracer.note_batch(inputs_in(*replaced(Tensor, self._moved, call)))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = replaced(Tensor, self._moved, (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    before = {module: dict(vars(module)) for module in model.modules()}
    try:
        yield
    finally:
        for module, attributes in before.items():
            if MEMBER not in attributes:
                entry_points.detach(module)
            vars(module).clear()  # it may have cached fake tensors
            vars(module).update(attributes)


def _footprints(step: _Step, plan_for: str, **widths: Any) -> Sequence[Footprint]:
    with _left_as_it_was(step), fake_tensors(), torch.enable_grad():
        named = (*step.named_parameters(), *step.named_buffers())
        fakes = {name: _fake_of(x) for name, x in named}
        compressor = compressor_of(compress(step, peak_budget=1, plan_for=plan_for, **widths))
        compressor.freeze()
        compressor._advice.remove_hooks()
        assert compressor._peak is not None
        off_meta = _OffMeta()
        with off_meta, step.model.register_forward_pre_hook(off_meta.note_batch, with_kwargs=True):
            for way in (Way.PACK, Way.KEEP):
                compressor._peak.only_traces = way
                torch.func.functional_call(step, fakes)
        return compressor._peak.forecasts.profiles[-1].footprints


def estimate(
    model: nn.Module, loss_fn: Callable[..., Tensor], *, plan_for: str | None = None
) -> Estimate:
    """The modelled peak and time of plain training, checkpointing and actnn's plans.

    `loss_fn()`, or `loss_fn(model)`, returns the loss of one batch. It runs on tensors that have
    no memory, so the model and the batch may be on the meta device. The model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"estimate takes a torch.nn.Module, not {type(model).__name__}")
    weights, step = [*model.parameters()], _Step(model, bound_loss(model, loss_fn))
    if not any(x.requires_grad for x in weights):
        raise ValueError("no parameter of this model requires a gradient")
    hardware = checked_hardware(plan_for) or preset_for(weights[0].device)
    try:
        packed = _footprints(step, hardware, bits=BITS, adaptive=False)
        exact = _footprints(step, hardware, max_noise=0)
    except DATA_DEPENDENT_ERRORS as error:
        raise ValueError(
            "estimate cannot follow this model, because its path or its sizes depend on values, "
            "as in a mixture of experts. Run one step with a peak_budget, and read actnn.report"
        ) from error
    gradients = local_bytes(x for x in weights if x.requires_grad)
    return Estimate(packed, exact, hardware, local_bytes(weights), gradients)
