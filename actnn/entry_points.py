"""Gives a module a forward that runs inside a `with` block, and keeps it so in every copy.

It is set on the instance. Forward hooks would leave the scope open after Ctrl-C and miss a direct
call of `forward`, and a subclass would break all that is keyed by the module's type.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from actnn._torch.compiler import active_dynamo, is_compiled_wrapper, never_compiled
from actnn._torch.modules import REPLICATE

_Module = TypeVar("_Module", bound=nn.Module)
Function = Callable[..., Any]

MEMBER = "_actnn_member"  # the attribute that marks each module of a compressed model
# Lightning calls the second in place of the first, and the loss is computed there.
_ENTRY_POINTS = "forward", "training_step"
_PREPARE_SCRIPT = "__prepare_scriptable__"
# Dynamo caches by code object, and would hit its recompile limit on one shared by all classes.
_codes: weakref.WeakKeyDictionary[type, dict[str, Any]] = weakref.WeakKeyDictionary()
ATTACHED: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by id


class Handle:
    """What a method of ours is bound to, in place of its module.

    Bound to the module itself it would make a cycle, and `del model` would no longer free the
    weights. So this holds the module weakly, and its attributes strongly, for whoever keeps
    `model.forward` and drops the model.
    """

    def __init__(self, module: nn.Module, name: str, hidden: str = "") -> None:
        """`hidden` is the attribute that has what others had set there, as Accelerate does."""
        self._name, self._hidden, self._type, self._state = name, hidden, type(module), vars(module)
        self._module = weakref.ref(module, functools.partial(_break_cycle, weakref.ref(self)))

    def _get(self) -> nn.Module:
        module = self._module()
        if module is None:
            module = object.__new__(self._type)
            module.__dict__ = self._state
        return module

    def _method(self) -> MethodType:
        """A true method, since Dynamo compiles again for each callable of any other kind."""
        function = _COPIERS.get(self._name) or _in_scope(self._get(), self._name, self._hidden)
        return MethodType(function, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # Pickle finds a method again by its name.
        return self._method() if name == self._name else getattr(self._get(), name)

    def __reduce__(self) -> Any:
        return Handle, (self._get(), self._name, self._hidden)


def _break_cycle(reference: Callable[[], Handle | None], _: object) -> None:
    if (handle := reference()) is not None:
        handle._state.pop(handle._name, None)


def _handle_of(module: nn.Module, name: str) -> Handle | None:
    bound_to = getattr(vars(module).get(name), "__self__", None)
    return bound_to if type(bound_to) is Handle else None


@functools.cache
def _caller_of(hidden: str) -> Function:
    """Return one function for all modules, so that their blocks can share a trace."""
    return lambda module, /, *args, **kwargs: getattr(module, hidden)(*args, **kwargs)


def is_attached(module: nn.Module) -> bool:
    """Whether its forward is ours, or wraps ours."""
    forward = vars(module).get("forward")
    return type(getattr(forward, "__self__", None)) is Handle or forward is None


def _in_scope(module: nn.Module, name: str, hidden: str) -> Function:
    calls_hidden = _caller_of(hidden)

    def _scoped_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        self = self._get() if type(self) is Handle else self  # Accelerate binds it anew
        method = getattr(type(self), name)
        if hidden and hidden in self.__dict__:
            method = calls_hidden
        member = self.__dict__.get(MEMBER)
        if member is None:  # removed, from under another library's wrapper
            return method(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            return member.run(self, method, args, kwargs, active_dynamo())
        member.mark.enter()
        try:  # on a graph break in here, Dynamo runs this frame eagerly, which opens the scope
            return method(self, *args, **kwargs)
        finally:
            member.mark.leave()

    codes = _codes.setdefault(type(module), {})
    _scoped_forward.__code__ = codes.setdefault(name, _scoped_forward.__code__.replace())
    function = _looking_like(_unbound_function(module, name, hidden), _scoped_forward)
    function.__name__ = name
    return function


def _unbound_function(module: nn.Module, name: str, hidden: str) -> Function:
    """The class's, unless a method on the instance hides it."""
    function: Function = getattr(vars(module).get(hidden), "__func__", getattr(type(module), name))
    return function


def _looking_like(original: Function, function: Function) -> Function:
    """To `inspect.signature`, which looks through decorators, and to `getfullargspec`."""
    if not hasattr(original, "__wrapped__"):
        vars(function)["__signature__"] = inspect.signature(original)
    elif not inspect.getfullargspec(original).args:
        inner = function

        @functools.partial(never_compiled, with_callees=False)
        def function(*args: Any, **kwargs: Any) -> Any:
            return inner(*args, **kwargs)

    return functools.wraps(original)(function)


# ---- Copies, whose methods must not be bound to the original


def _without_methods(module: nn.Module) -> nn.Module:
    """A shallow copy. What others have bound to the original stays so, as without actnn."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    for name in (*_ENTRY_POINTS, *_COPIERS):
        if (handle := _handle_of(module, name)) and not handle._hidden:
            del vars(twin)[name]
    return twin


def _reduce(handle: Handle, protocol: int) -> Any:
    reduced: Any = _without_methods(handle._get()).__reduce_ex__(max(protocol, 2))
    make, arguments, *rest = reduced
    return (revive, (make, arguments), *rest)


def revive(make: Any, arguments: tuple[Any, ...] | None = None) -> nn.Module:
    """Makes a module for a pickle to fill. Those of version 1 give only its class."""
    module: nn.Module = make.__new__(make) if arguments is None else make(*arguments)
    return _attach(module, wraps_others=False)


def _replicate(handle: Handle) -> nn.Module:
    replica: nn.Module = getattr(_without_methods(handle._get()), REPLICATE)()
    return _attach(replica, wraps_others=False)


def _deepcopy(handle: Handle, memo: dict[int, Any]) -> nn.Module:
    """For a class that copies itself, and may leave attributes behind, as those of fx do."""
    module = handle._get()
    copied: nn.Module = type(module).__deepcopy__(module, memo)  # type: ignore[attr-defined]
    vars(copied)[MEMBER] = copy.deepcopy(vars(module)[MEMBER], memo)
    return _attach(copied, wraps_others=False)


def _scriptable(handle: Handle) -> nn.Module:
    """TorchScript would look for the names of the class's forward among the globals of ours."""

    def plain(module: Any) -> Any:
        if module is None or isinstance(module, torch.jit.ScriptModule):
            return module
        twin = _without_methods(module)
        vars(twin)["_modules"] = {name: plain(each) for name, each in module._modules.items()}
        return twin

    twin: nn.Module = plain(handle._get())
    return getattr(twin, _PREPARE_SCRIPT, lambda: twin)()


_COPIERS: dict[str, Function] = {
    _PREPARE_SCRIPT: _scriptable,
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deepcopy,
    REPLICATE: _replicate,
}


def _attach(module: _Module, wraps_others: bool) -> _Module:
    cls, attributes, ATTACHED[id(module)] = type(module), vars(module), module
    found = {name: inspect.getattr_static(cls, name, None) for name in _ENTRY_POINTS}
    names = [
        name
        for name, method in found.items()
        if inspect.isfunction(method) and (method is not nn.Module.forward or name in attributes)
    ]
    if names:
        names += [name for name in _COPIERS if hasattr(cls, name) or name == _PREPARE_SCRIPT]
    for name in names:
        if name not in attributes:
            attributes[name] = Handle(module, name)._method()
        elif wraps_others and name in _ENTRY_POINTS and not _handle_of(module, name):
            hidden = f"_actnn_{name}"
            while hidden in attributes:  # theirs wraps an earlier one of ours
                hidden += "_"
            attributes[hidden] = attributes[name]
            attributes[name] = Handle(module, name, hidden)._method()
    return module


def attach(module: nn.Module, is_root: bool) -> None:
    """A stock layer inside a model runs in its parent's scope, and is spared the call."""
    is_stock = type(module).__module__.startswith("torch.nn.") and not module._modules
    if (is_root or not (is_stock or is_parametrized(module))) and not is_compiled_wrapper(module):
        _attach(module, wraps_others=True)


def detach(module: nn.Module) -> None:
    attributes = vars(module)
    for name in (*_ENTRY_POINTS, *_COPIERS):
        if handle := _handle_of(module, name):
            del attributes[name]
            if handle._hidden:
                attributes[name] = attributes.pop(handle._hidden)
