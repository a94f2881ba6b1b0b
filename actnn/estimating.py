"""`estimate`: runs a step on tensors that have no memory, and plans from what it shows."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actnn import entry_points
from actnn._torch.dispatch import (
    DATA_DEPENDENT_ERRORS,
    ORDINARY_TYPES,
    DispatchMode,
    fake_tensors,
    is_fake,
    torch_functions_off,
)
from actnn._torch.operators import is_operator
from actnn._torch.subclasses import tree_map_only
from actnn.compressor import compress, compressor_of
from actnn.eager.mode import BetweenBlocks
from actnn.entry_points import MEMBER
from actnn.graph import Node, Spec
from actnn.options import bytes_in, checked_hardware
from actnn.plan.cost import seconds_of
from actnn.plan.hardware import PRESETS, Hardware, preset_for
from actnn.plan.profiles import Profile
from actnn.reporting.estimate import BITS, Estimate
from actnn.runtime.tensors import tensors_in
from actnn.runtime.weights import local_bytes

_AMPLE = 2**58  # bytes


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


class _OffMeta(BetweenBlocks):
    """PyTorch chooses its kernels by the device, and has none for this one."""

    def __init__(self) -> None:
        super().__init__()
        self._fakes: dict[Tensor, Tensor] = {}

    def _moved(self, is_batch: bool, x: Tensor) -> Tensor:
        if is_fake(x) or type(x) not in ORDINARY_TYPES or not (x.is_meta or is_batch):
            return x
        if x not in self._fakes:
            self._fakes[x] = _fake_of(x)
        return self._fakes[x]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = self.moved(func, args, kwargs or {})
        return func(*args, **kwargs)

    def moved(self, callee: object, args: Any, kwargs: Any) -> Any:
        with torch_functions_off():
            return tree_map_only(
                Tensor, partial(self._moved, isinstance(callee, nn.Module)), (args, kwargs)
            )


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


class _Clock(DispatchMode):
    """Adds up the modelled time of the operators that run, on the device and on the host."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self._hardware, self._device, self._host = hardware, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return max(self._device, self._host)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_operator(func) and (results := tensors_in([result])):
            args, kwargs = tree_map_only(
                Tensor, lambda x: Node(spec=Spec.of(x)), (args, kwargs or {})
            )
            node = Node(func, args, kwargs, Spec.of(results[0]))
            seconds = seconds_of(
                node, sum(Spec.of(x).nbytes({}) for x in results), {}, self._hardware
            )
            self._device += seconds
            self._host += self._hardware.host_seconds * bool(seconds)
        return result


@contextmanager
def _on_fakes(step: _Step) -> Iterator[Callable[[], None]]:
    """Yield a function that runs one step, with fake tensors in place of the model's."""
    with _left_as_it_was(step), fake_tensors(), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fakes: dict[Tensor, Tensor] = {}
        for module in step.modules():
            for kind in ("_parameters", "_buffers"):
                tensors = vars(module)[kind].items()
                vars(module)[kind] = {
                    key: x if x is None else fakes.setdefault(x, _fake_of(x)) for key, x in tensors
                }

        def run() -> None:
            with (
                _OffMeta() as mode,
                step.model.register_forward_pre_hook(mode.moved, with_kwargs=True),
            ):
                loss = step()
            loss.backward()

        yield run


def _profile(step: _Step, plan_for: str, **options: Any) -> Profile:
    with _on_fakes(step) as run:
        compressor = compressor_of(compress(step, peak_budget=_AMPLE, plan_for=plan_for, **options))
        compressor.freeze()
        compressor._advice.remove_hooks()
        run()
        return compressor._budget.profiles[-1]


def _plain_seconds(step: _Step, plan_for: str) -> float:
    with _on_fakes(step) as run, _Clock(PRESETS[plan_for]) as clock:
        for module in step.modules():
            vars(module).pop(MEMBER, None)
        run()
        return clock.seconds  # type: ignore[no-any-return]


def estimate(
    model: nn.Module,
    loss_fn: Callable[..., Tensor],
    *,
    plan_for: str | None = None,
    memory: int | str | None = None,
) -> Estimate:
    """Return the modelled peak and time of plain training, of checkpointing, and of actnn's plans.

    Args:
        model: it may be on the meta device, and is left as it was.
        loss_fn: `loss_fn()`, or `loss_fn(model)`, returns the loss of one batch. It runs on
            tensors that have no memory.
        plan_for: the hardware to model, such as "h100". By default it is that of the model.
        memory: the device's, such as "80GiB". Each row then says how much larger a batch would fit.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"estimate takes a torch.nn.Module, not {type(model).__name__}")
    weights, step = [*model.parameters()], _Step(model, bound_loss(model, loss_fn))
    if not any(x.requires_grad for x in weights):
        raise ValueError("no parameter of this model requires a gradient")
    room = None if memory is None else bytes_in(memory, "memory")
    hardware = checked_hardware(plan_for) or preset_for(weights[0].device)
    try:
        seconds = _plain_seconds(step, hardware)
        plain = _profile(step, hardware, max_noise=0, lazy_logits=False)
        exact = _profile(step, hardware, max_noise=0)
        packed = _profile(step, hardware, bits=BITS, adaptive=False)
    except DATA_DEPENDENT_ERRORS as error:
        raise ValueError(
            "estimate cannot follow this model, because its path or its sizes depend on values, "
            "as in a mixture of experts. Run one step with a peak_budget, and read actnn.report"
        ) from error
    gradients = local_bytes(x for x in weights if x.requires_grad)
    return Estimate(plain, exact, packed, seconds, hardware, local_bytes(weights), gradients, room)
