"""The table from torch's functions to the functions that fill in their rules."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., None])


class Registered(NamedTuple):
    # Called as function(rule, *args, **kwargs), with an Operand in place of each tensor.
    function: Callable[..., None]
    takes_sparse: bool
    takes_sequences: bool  # of tensors
    parameters: inspect.Signature  # only those whose annotation names `Operand` take tensors


RULES: dict[Any, Registered] = {}
# Often they return their input or a view, and then need no rule. The runner runs them first.
MOSTLY_VIEWS: set[Any] = set()
# Written in Python, and worth running with the mode on, for the operators inside.
COMPOSITES: set[Any] = set()
# Users' own rules, which come first.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {}


def spellings(*names: str) -> list[Any]:
    """Each name as a function of `torch`, of `torch.nn.functional` and as a tensor method."""
    found = [getattr(home, name, None) for name in names for home in (torch, F, Tensor)]
    return [each for each in found if callable(each)]


def rule_for(
    *operators: Any, takes_sparse: bool = False, takes_sequences: bool = False
) -> Callable[[_Function], _Function]:
    """Registers a function for torch's functions, or for names in all their spellings."""

    def register(function: _Function) -> _Function:
        registered = Registered(
            function, takes_sparse, takes_sequences, inspect.signature(function)
        )
        for operator in filter(None, operators):
            for each in spellings(operator) if isinstance(operator, str) else [operator]:
                RULES[each] = registered
        return function

    return register
