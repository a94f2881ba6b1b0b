"""Gives a module a forward that runs inside a `with` block, by swapping in a subclass.

Forward hooks would leave the scope open after Ctrl-C, and a forward set on the instance would make
DataParallel's replicas use the original's weights.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Protocol

import torch
from torch import nn

from actnn.compiling.marks import Mark

MEMBER = "_actnn_member"  # the attribute that marks each module of a compressed model
_classes: dict[type, type] = {}


class Member(Protocol):
    mark: Mark

    def run(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any: ...


def _original_of(cls: type) -> type | None:
    return vars(cls).get("_actnn_original")


def _scoped(original: Any) -> Any:
    if original in _classes:
        return _classes[original]

    def _scoped_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        member: Member | None = self.__dict__.get(MEMBER)
        if member is None:
            return original.forward(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            return member.run(self, original.forward, args, kwargs)
        member.mark.enter()
        try:  # on a graph break in here, Dynamo runs this frame eagerly, which opens the scope
            return original.forward(self, *args, **kwargs)
        finally:
            member.mark.leave()

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        make, arguments, *state = original.__reduce_ex__(self, max(protocol, 2))
        if len(arguments) == 1 and arguments[0] is scoped:
            return (revive, (original,), *state)
        return (make, arguments, *state)

    # Dynamo caches by code object, and would hit its recompile limit on one shared by all classes.
    _scoped_forward.__code__ = _scoped_forward.__code__.replace()
    members = {
        "forward": functools.wraps(original.forward)(_scoped_forward),
        "__reduce_ex__": __reduce_ex__,
        "_actnn_original": original,
        **{name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    scoped = type(original)(original.__name__, (original,), members)
    return _classes.setdefault(original, scoped)


def revive(original: type[nn.Module]) -> Any:
    """Pickles of compressed models name this function."""
    return original.__new__(_scoped(original))


def is_stock_leaf(module: nn.Module) -> bool:
    """Such a layer keeps its class inside a model, for code that asks `type(m) is nn.Linear`."""
    cls = _original_of(type(module)) or type(module)
    if torch.nn.utils.parametrize.is_parametrized(module):
        return True  # removing a parametrization undoes a class swap of its own
    is_stock = cls.__module__.startswith("torch.nn.")
    return is_stock and next(module.children(), None) is None


def swap_in(module: nn.Module) -> None:
    forward = inspect.getattr_static(type(module), "forward")
    if (
        inspect.isfunction(forward)
        and forward is not nn.Module.forward
        and not _original_of(type(module))
    ):
        module.__class__ = _scoped(type(module))


def swap_out(module: nn.Module) -> None:
    module.__class__ = _original_of(type(module)) or type(module)
