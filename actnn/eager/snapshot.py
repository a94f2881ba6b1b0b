"""The Python state that a block's code can read, as it was when the block was called.

That is its modules' attributes and hooks, the objects among its arguments, and the globals,
closures and class attributes that its code names. A second run gets copies of their containers, so
what it appends, such as an auxiliary loss, is not left behind twice.
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from actnn._torch.dispatch import is_ordinary
from actnn._torch.modules import forward_hooks_of
from actnn.runtime.randomness import GENERATORS

_LARGEST_COPY = 1 << 20  # bytes; larger state is fingerprinted
_LONGEST, _DEEPEST = 1024, 3  # of the containers that are copied
_MAPPINGS, _SEQUENCES = (dict, OrderedDict, defaultdict), (list, tuple, deque)
_SCALARS = frozenset({int, float, bool, str, type(None)})
# A forward pass does not read these tables of a module.
_UNREAD = {x for x in vars(nn.Module()) if "state_dict" in x or "backward" in x}
_lock = threading.RLock()  # DataParallel's threads share globals and settings


class _Variable(NamedTuple):
    """A global, a closure's cell or an attribute of a class."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


@functools.lru_cache(maxsize=1024)
def _globals_named_in(code: CodeType) -> frozenset[str]:
    own = (x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL"))
    inner = (_globals_named_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(own).union(*inner)


def _is_theirs(thing: Any) -> bool:
    """Whether a class or a function is the model's, and no part of Python, PyTorch or actnn."""
    package = (thing.__module__ or "").partition(".")[0]
    return package not in ("torch", "actnn") and package not in sys.stdlib_module_names


def _is_data(x: object) -> bool:
    return not (callable(x) or isinstance(x, ModuleType) or hasattr(type(x), "__get__"))


def _variables_of(code: Iterable[Any]) -> Iterator[_Variable]:
    """Yield what these functions and classes name, also through helpers in their own files."""
    pending, seen = [*code], set[Any]()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, type) and _is_theirs(each):
            pending += *each.__bases__, *vars(each).values()
            for name in (key for key, x in vars(each).items() if key[:2] != "__" and _is_data(x)):
                yield _Variable(partial(getattr, each, name), partial(setattr, each, name))
        elif isinstance(each, FunctionType) and _is_theirs(each):
            table = each.__globals__
            for name in _globals_named_in(each.__code__) & table.keys():
                if _is_data(table[name]):
                    yield _Variable(partial(table.get, name), partial(table.__setitem__, name))
                elif getattr(table[name], "__globals__", None) is table:
                    pending.append(table[name])
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # the cell is empty
                    if _is_data(cell.cell_contents):
                        where = cell, "cell_contents"
                        yield _Variable(partial(getattr, *where), partial(setattr, *where))
                    elif isinstance(cell.cell_contents, FunctionType):
                        pending.append(cell.cell_contents)


@functools.lru_cache(maxsize=256)
def _variables_of_classes(classes: frozenset[type]) -> list[_Variable]:
    return [*_variables_of(classes)]


def _is_small_state(x: object) -> bool:
    is_state = isinstance(x, Tensor) and is_ordinary(x) and not x.requires_grad
    return is_state and x.nbytes <= _LARGEST_COPY  # type: ignore[attr-defined]


class _Copier:
    """Copies containers, and notes what else it meets. `known` has replacements, by their ids."""

    def __init__(self, known: dict[int, Any]) -> None:
        self.objects: dict[int, Any] = {}
        self.generators: list[Any] = []
        self._known = known

    def copy(self, x: Any, depth: int = 0, may_enter: bool = True) -> Any:
        if (kind := type(x)) in _SCALARS:
            return x
        if id(x) in self._known:
            return self._known[id(x)]
        if kind in _MAPPINGS or kind in _SEQUENCES or kind is set:
            if len(x) > _LONGEST or depth > _DEEPEST:
                return x
            return self._known.setdefault(id(x), self._container(x, depth + 1, may_enter))
        if isinstance(x, Tensor):  # its history would keep all earlier steps alive
            return x.detach().requires_grad_() if x.grad_fn and is_ordinary(x) else x
        if isinstance(x, GENERATORS):
            self.generators.append(x)
        elif may_enter and _is_data(x) and hasattr(x, "__dict__"):
            self.objects |= {id(x): x} if kind is SimpleNamespace or _is_theirs(kind) else {}
        return x

    def _container(self, x: Any, depth: int, may_enter: bool) -> Any:
        if type(x) is tuple:
            return tuple([self.copy(each, depth, may_enter) for each in x])
        found = x.copy()
        if x and type(x) is not set:
            for key, each in x.items() if type(x) in _MAPPINGS else enumerate(x):
                found[key] = self.copy(each, depth, may_enter)
        return found

    def attributes(self, table: dict[str, Any]) -> dict[str, Any]:
        """Libraries keep their machinery in private objects, which must go on as they are."""
        return {
            key: x if key in _UNREAD else self.copy(x, may_enter=key[0] != "_")
            for key, x in table.items()
        }

    def of_module(self, table: dict[str, Any]) -> dict[str, Any]:
        """Small tensors are copied too, since a forward pass may update them in place."""
        for x in (*table.values(), *table["_buffers"].values()):
            if _is_small_state(x) and id(x) not in self._known:
                self._known[id(x)] = x.clone()
        weights = table["_parameters"]
        if not all(x is None or is_ordinary(x) for x in weights.values()):
            self._known[id(weights)] = weights  # FSDP2 swaps its shards when it sees fit
        return self.attributes(table)


class Snapshot:
    """Takes the state of a block, and of the objects among its `arguments`."""

    def __init__(self, block: nn.Module, arguments: Iterable[Any]) -> None:
        known: dict[int, Any] = {}
        modules, copier = [*block.modules()], _Copier(known)
        self._tables = [*map(vars, modules)]
        self._of_modules = [*map(copier.of_module, self._tables)]
        self.copied = {*known}  # the ids of what has been copied
        hooks = [x for each in modules for x in forward_hooks_of(each)]
        hooks += (x for each in self._tables for x in each.values() if type(x) is FunctionType)
        self._variables = [
            *_variables_of_classes(frozenset(map(type, modules))),
            *_variables_of(getattr(x, "__func__", x) for x in hooks),
        ]
        self._values = [copier.copy(x.get()) for x in self._variables]
        for x in (*arguments, *(getattr(x, "__self__", None) for x in hooks)):
            copier.copy(x)
        objects: list[Any] = [*map(vars, copier.objects.values())]
        self._tables += objects
        self._of_objects = [*map(copier.attributes, objects)]
        self.generators = copier.generators

    @contextmanager
    def put_back(self, replacements: dict[int, Any]) -> Iterator[None]:
        """Put the state back for a while, with these tensors in place of those with their ids."""
        copier = _Copier({**replacements})
        tables = [
            *map(copier.of_module, self._of_modules),
            *map(copier.attributes, self._of_objects),
        ]
        values = [*map(copier.copy, self._values)]
        with _lock:
            present = [x.copy() for x in self._tables], [x.get() for x in self._variables]
            self._put(tables, values)
            try:
                yield
            finally:
                self._put(*present)

    def _put(self, tables: list[dict[str, Any]], values: list[Any]) -> None:
        for table, contents in zip(self._tables, tables, strict=True):
            table.update(contents)
            for key in table.keys() - contents.keys():
                del table[key]
        for variable, value in zip(self._variables, values, strict=True):
            if variable.get() is not value:
                variable.set(value)
