"""Derivatives that a forward pass takes, as of forces from an energy. They must read nothing lossy.

By the time that one is taken, the exact tensors are gone. So a module whose code shows the call is
kept exact from the start, and any other such derivative raises when it comes to a packed tensor.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.autograd import functional

from actnn._torch.autograd import backward_pass_id
from actnn._torch.modules import module_taking_derivative
from actnn.saved.entry import Entry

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


@contextmanager
def reads_reported(entries: Iterable[Entry], report: Callable[[Entry], None]) -> Iterator[None]:
    """Calls `report` whenever one of these is unpacked, in whichever thread."""
    watched = list(entries)
    try:
        for entry in watched:
            entry.on_read = report
        yield
    finally:
        for entry in watched:
            entry.on_read = None


def guard(entries: Iterable[Entry], thread: int) -> None:
    """For a running backward pass, which a module outside all scopes may have started."""
    if (taker := module_taking_derivative(thread)) is None:
        return
    taker_type, derivative = type(taker), backward_pass_id()

    def refuse(entry: Entry) -> None:
        if backward_pass_id() == derivative:
            raise refusal("", taker_type, entry)

    for entry in entries:
        entry.on_read = entry.on_read or refuse


def refusal(taker: str | None, taker_type: type, entry: Entry) -> RuntimeError:
    """`taker` names the module whose forward takes the derivative, if it has a name."""
    keeper = entry.key.rsplit(":", 2)[0]
    pairs = zip((taker or "").split("."), keeper.split("."), strict=False)
    both = ".".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    if taker is None:
        remedy = f"Exclude that module and those before it: exclude=[{taker_type.__name__}]."
    elif both:
        remedy = f"Exclude the module that contains both: exclude=[{both!r}]."
    else:
        remedy = (
            f"Exclude all modules that the derivative passes through, beginning with "
            f"exclude=[{keeper!r}], or do not compress this model."
        )
    return RuntimeError(
        f"the forward pass of {taker_type.__name__}{f' ({taker!r})' if taker else ''} takes a "
        f"derivative through {keeper or 'the top-level module'!r}, whose activations actnn has "
        f"compressed, so the model's output would be wrong. {remedy}"
    )
