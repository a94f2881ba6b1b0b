"""Operators that do nothing but show, in Dynamo's graph, where a compressed module runs."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from actnn._torch.compiler import is_users_compilation, notice_compilation
from actnn.codec.operators import operator


@operator("(Tensor tag, str exclusions) -> ()", lambda *_: None)
def enter_module(tag: Tensor, exclusions: str) -> None:
    """Mark the start. Dynamo compiles again for a module with other exclusions inside it."""


@operator("(Tensor tag) -> ()", lambda *_: None)
def leave_module(tag: Tensor) -> None:
    """Mark the end."""


class Marker:
    """Stands for a module, or for a bare Compressor's `with` block, in a graph.

    Its tag is an input of the graph, so blocks that share one graph are still told apart.
    """

    def __init__(self, compressor: Any, name: str, exclusions: str = "") -> None:
        self.compressor, self.name, self._exclusions = weakref.ref(compressor), name, exclusions
        self.module: weakref.ref[nn.Module] | None = None
        self.tag = torch.empty(0, device="cpu")
        vars(self.tag)["actnn_marker"] = weakref.ref(self)

    @staticmethod
    def of(tag: Tensor) -> Marker:
        return vars(tag)["actnn_marker"]()  # type: ignore[no-any-return]

    def enter(self) -> None:
        if torch.is_grad_enabled() and is_users_compilation():
            notice_compilation()
            enter_module(self.tag, self._exclusions)

    def leave(self) -> None:
        if torch.is_grad_enabled() and is_users_compilation():
            leave_module(self.tag)
