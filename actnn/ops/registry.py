"""The table from torch's functions to their rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.torch_internals import run_while_tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    # Called as function(call, *args, **kwargs). It returns None to leave the call to PyTorch.
    function: Callable[..., Any]
    takes_sparse: bool


RULES: dict[Any, Rule] = {}
# For torch's own autograd.Functions, which a mode never sees: function(call, node).
NODE_RULES: dict[type | None, Callable[..., bool]] = {}
# Often they return their input or a view, and then need no rule. The mode runs them first.
MOSTLY_VIEWS: set[Any] = set()
# Written in Python, and worth running with the mode on, for the operators inside.
COMPOSITES: set[Any] = set()
# Users' own rules, which come first.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {}
# What steps in before the back end, when torch.compile traces code under a mode of ours.
ON_COMPILE: list[Callable[[], None]] = []


@run_while_tracing
def notice_compilation() -> None:
    for each in ON_COMPILE:
        each()


def traced_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What a mode of ours does while torch.compile traces it."""
    notice_compilation()
    # From a mode, torch 2.11 cannot trace the `super()` in this method.
    return (torch.unflatten if function is Tensor.unflatten else function)(*args, **kwargs)


def spellings(*names: str) -> list[Any]:
    """Each name as a function of `torch`, of `torch.nn.functional` and as a tensor method."""
    found = [getattr(home, name, None) for name in names for home in (torch, F, Tensor)]
    return [each for each in found if callable(each)]


# Most calls that a mode sees are of these two kinds, so it passes them on at once.
QUERIES: set[Any] = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *spellings("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point"),
}
VIEWS: set[Any] = set(spellings("view", "transpose", "permute", "squeeze", "unsqueeze", "expand"))


def rule(*operators: Any, takes_sparse: bool = False) -> Callable[[_Function], _Function]:
    """Registers a rule for functions, or for names in all their spellings."""

    def register(function: _Function) -> _Function:
        for operator in operators:
            for each in spellings(operator) if isinstance(operator, str) else [operator]:
                RULES[each] = Rule(function, takes_sparse)
        return function

    return register
