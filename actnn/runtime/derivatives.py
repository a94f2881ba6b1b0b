"""Derivatives that a forward pass takes, as of forces from an energy. They must read nothing lossy.

By the time that one is taken, the exact tensors are gone. So a module whose code shows the call is
kept exact from the start, and any other such derivative raises when it comes to a packed tensor.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import functional

from actnn.entry_points import MEMBER

REASON = "a derivative in the forward pass may read it"
_TAKERS: list[object] = [torch.autograd.grad, functional.jacobian, functional.hessian]
_TAKERS += [functional.vjp, functional.jvp, functional.vhp, functional.hvp]
_DEEPEST_CALL = 3


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _named_by(function: FunctionType, cls: type) -> Iterator[object]:
    """The globals, their modules' attributes, and the methods that its code could mean."""
    names, seen = _names_in(function.__code__), set()
    homes: list[Any] = [function.__globals__, *map(vars, cls.__mro__)]
    while homes:
        home = homes.pop()
        for found in (home[name] for name in names if name in home):
            if not issubclass(type(found), ModuleType):
                yield found.__func__ if type(found) in (staticmethod, classmethod) else found
            elif id(found) not in seen:
                seen.add(id(found))
                homes.append(vars(found))


@functools.lru_cache(maxsize=1024)
def takes_derivative(cls: type) -> bool:
    """Whether the class's forward, or a function that it names, names `torch.autograd.grad`."""
    level, seen = [inspect.getattr_static(cls, "forward", None)], set[object]()
    for _ in range(_DEEPEST_CALL + 1):
        functions = {inspect.unwrap(x) for x in level if type(x) is FunctionType} - seen
        seen |= functions
        own = (x for x in functions if type(x) is FunctionType and not _is_torchs(x))
        level = [each for function in own for each in _named_by(function, cls)]
        if any(each is taker for each in level for taker in _TAKERS):
            return True
    return False


def _is_torchs(function: FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] == "torch"


class Taker(NamedTuple):
    """A module whose forward pass is taking a derivative."""

    kind: str
    name: str | None  # within a compressed model

    @classmethod
    def of(cls, module: nn.Module) -> Taker:
        return cls(type(module).__name__, getattr(vars(module).get(MEMBER), "name", None))

    def refusal(self, key: str) -> RuntimeError:
        """Return the error for a derivative that meets the packed tensor with this key."""
        keeper = re.sub(r"\[.*?\]", "", key.rsplit(":", 2)[0])
        is_inside = self.name and f"{keeper}.".startswith(f"{self.name}.")
        return RuntimeError(
            f"the forward pass of {self.kind}{f' ({self.name!r})' * bool(self.name)} takes a "
            f"derivative through {keeper or 'the top-level module'!r}, whose activations actnn has "
            "compressed, so the model's output would be wrong. Exclude all modules that the "
            "derivative passes through, beginning with "
            f"exclude=[{self.name if is_inside else keeper!r}], or do not compress this model."
        )
