"""Gives a module a forward that runs inside a `with` block, by swapping in a subclass.

Forward hooks would leave the scope open after Ctrl-C, and a forward set on the instance would make
DataParallel's replicas use the original's weights.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn

MEMBER = "_actnn_member"  # the attribute that marks each module of a compressed model
# Lightning calls the second in place of the first, and the loss is computed there.
_ENTRY_POINTS = "forward", "training_step"
_classes: dict[type, type] = {}


def _original_of(cls: type) -> type | None:
    return vars(cls).get("_actnn_original")


def _in_scope(original: type, name: str) -> Any:
    unpatched = getattr(original, name)

    def _scoped_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        method, member = getattr(original, name), self.__dict__.get(MEMBER)
        if member is None:  # such as a slice, on which torch 2.11 cannot trace the lookup
            return (unpatched if torch.compiler.is_compiling() else method)(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            return member.run(self, method, args, kwargs)
        member.mark.enter()
        try:  # on a graph break in here, Dynamo runs this frame eagerly, which opens the scope
            return method(self, *args, **kwargs)
        finally:
            member.mark.leave()

    # Dynamo caches by code object, and would hit its recompile limit on one shared by all classes.
    _scoped_forward.__code__ = _scoped_forward.__code__.replace()
    return functools.wraps(unpatched)(_scoped_forward)


def _entry_points(cls: type) -> list[str]:
    methods = {name: inspect.getattr_static(cls, name, None) for name in _ENTRY_POINTS}
    return [
        name
        for name, method in methods.items()
        if inspect.isfunction(method) and method is not nn.Module.forward
    ]


def _scoped(original: Any) -> Any:
    if original in _classes:
        return _classes[original]

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        make, arguments, *state = original.__reduce_ex__(self, max(protocol, 2))
        if len(arguments) == 1 and arguments[0] is scoped:
            return (revive, (original,), *state)
        return (make, arguments, *state)

    members = {
        **{name: _in_scope(original, name) for name in _entry_points(original)},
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
    if _entry_points(type(module)) and not _original_of(type(module)):
        module.__class__ = _scoped(type(module))


def swap_out(module: nn.Module) -> None:
    module.__class__ = _original_of(type(module)) or type(module)
