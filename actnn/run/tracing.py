"""What a mode of ours does while torch.compile traces it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from actnn._torch.compiler import run_while_tracing

# What steps in before the back end.
ON_COMPILE: list[Callable[[], None]] = []


@run_while_tracing
def notice_compilation() -> None:
    for each in ON_COMPILE:
        each()


def traced_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    notice_compilation()
    # From a mode, torch 2.11 cannot trace the `super()` in this method.
    return (torch.unflatten if function is Tensor.unflatten else function)(*args, **kwargs)
