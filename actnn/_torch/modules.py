"""Which modules are running, read from the call stack.

Hooks would have to sit on every layer, and they outlive Ctrl-C.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Iterator
from itertools import dropwhile, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from actnn._torch.features import COMPRESSION, private

SCOPED_FORWARD = "_scoped_forward"  # the code name of the forward that `compress` sets
_MODULE_CALL: types.CodeType = private("nn.Module._call_impl.__code__", COMPRESSION)
REPLICATE = "_replicate_for_data_parallel"  # the method with which DataParallel copies a module


def frames() -> Iterator[types.FrameType]:
    """This thread's call stack, innermost first."""
    return _outwards_from(sys._getframe(1))


def _outwards_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _modules_in(stack: Iterable[types.FrameType]) -> Iterator[nn.Module]:
    for frame in stack:
        if frame.f_code is _MODULE_CALL or frame.f_code.co_name == SCOPED_FORWARD:
            yield frame.f_locals["self"]


def running_modules() -> Iterator[nn.Module]:
    """Those whose forward is running in this thread, innermost first."""
    return _modules_in(frames())


def forward_modules() -> Iterator[nn.Module]:
    """Those of `running_modules` that lie inside a training step, if Lightning is running one."""
    return _modules_in(_within_training_step(frames()))


def _within_training_step(stack: Iterable[types.FrameType]) -> Iterator[types.FrameType]:
    return takewhile(lambda frame: frame.f_code.co_name != "training_step", stack)


def module_taking_derivative(thread: int) -> nn.Module | None:
    """The one whose forward is waiting for `torch.autograd.grad` in that thread."""
    stack = _outwards_from(sys._current_frames().get(thread))
    inside = takewhile(lambda frame: frame.f_code is not torch.autograd.backward.__code__, stack)
    callers = dropwhile(lambda frame: frame.f_code is not torch.autograd.grad.__code__, inside)
    return next(_modules_in(_within_training_step(callers)), None)


def running_weights() -> Iterable[Tensor | None]:
    """Return the innermost module's parameters, also in a replica or a functional call."""
    attributes = vars(module) if (module := next(running_modules(), None)) is not None else {}
    weights: dict[str, Any] = attributes.get("_former_parameters") or attributes.get(
        "_parameters", {}
    )
    return weights.values()


def forward_hooks_of(module: nn.Module) -> list[Any]:
    tables = (vars(module).get(x, {}) for x in ("_forward_pre_hooks", "_forward_hooks"))
    return [hook for table in tables for hook in table.values()]
