"""Shows, in the graph that Dynamo traces, where each compressed module begins and ends."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from actnn._torch import compiler as internals
from actnn.codec.operators import operator
from actnn.run.compiled.compilations import Compilations
from actnn.run.tracing import notice_compilation


class Owner(Protocol):
    """What compiled code needs of a Compressor."""

    _options: Any
    _may_exclude: bool
    _peak: Any
    _controller: Any
    _compilations: Compilations

    def _scope(self, opener: object, is_whole: bool) -> AbstractContextManager[Any]: ...

    def _locate(self, modules: Iterable[nn.Module]) -> tuple[str, str]: ...

    def _find_modules(self) -> None: ...


@operator("(Tensor tag, str signature) -> ()", lambda *_: None)
def enter_module(tag: Tensor, signature: str) -> None:
    """It does nothing but stand in the graph."""


@operator("(Tensor tag) -> ()", lambda *_: None)
def leave_module(tag: Tensor) -> None:
    """Likewise."""


class ModuleMarker:
    """Stands for a module in a graph.

    Its tag is an input of the graph, so blocks that share one graph are still told apart.
    """

    def __init__(self, owner: Owner, name: str, pattern: str) -> None:
        self._owner, self.name = weakref.ref(owner), name
        self.found: tuple[weakref.ref[nn.Module], weakref.ref[Any]] | None = None
        # All that a graph is built on. Dynamo compiles again when it changes.
        self.basis = f"{tuple(owner._options.goal)} {tuple(owner._options.form)} {pattern}"
        self.signature = self.basis + owner._compilations.generation
        owner._compilations.marks.add(self)
        self.tag = torch.empty(0, device="cpu")
        vars(self.tag)["actnn_mark"] = weakref.ref(self)

    @staticmethod
    def of(tag: Tensor) -> ModuleMarker:
        mark: ModuleMarker = vars(tag)["actnn_mark"]()
        return mark

    @property
    def owner(self) -> Owner:
        owner = self._owner()
        assert owner is not None
        return owner

    def module_and_member(self) -> tuple[Any, Any]:
        """None for those of a bare Compressor's own mark."""
        if self.found is None or self.found[0]() is None:
            self.owner._find_modules()
        return (self.found[0](), self.found[1]()) if self.found else (None, None)

    def enter(self) -> None:
        if _is_wanted():
            notice_compilation()
            enter_module(self.tag, self.signature)

    def leave(self) -> None:
        if _is_wanted():
            leave_module(self.tag)


@internals.run_while_tracing  # traced, it would always be true in torch 2.11
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _is_wanted() -> bool:
    is_compiling = torch.compiler.is_dynamo_compiling() and not _is_exporting()
    return is_compiling and torch.is_grad_enabled()
