"""The ways to save memory that the experiments compare."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import actnn

_PRODUCTS = (
    "mm",
    "addmm",
    "bmm",
    "convolution",
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
    "_scaled_dot_product_flash_attention_for_cpu",
)
# Selective checkpointing keeps the results of these, and computes all else again.
_KEPT = [getattr(torch.ops.aten, name).default for name in _PRODUCTS]
_SELECTIVE = {"context_fn": partial(create_selective_checkpoint_contexts, _KEPT)}
_FOUR_BITS = {"bits": 4, "adaptive": False}


class Method(NamedTuple):
    label: str
    compress: dict[str, Any] | None = None
    checkpoint: dict[str, Any] | None = None
    compile_budget: float | None = None

    @property
    def steps_to_settle(self) -> int:
        """Until the controller's first measurements are over."""
        if self.compress is None:
            return 0
        return 16 if self.compress.get("adaptive", True) else 2


METHODS = {
    "plain": Method("plain"),
    "checkpoint": Method("checkpointing", checkpoint={}),
    "selective": Method("selective checkpointing", checkpoint=_SELECTIVE),
    "compile": Method("compile", compile_budget=1.0),
    "compile-budget": Method("compile, budget 0.2", compile_budget=0.2),
    "actnn": Method("actnn", {}),
    "actnn-4": Method("actnn, 4 bits", _FOUR_BITS),
    "actnn-2": Method("actnn, 2 bits", {"bits": 2, "adaptive": False}),
    "packed": Method("pack_checkpoints", {"pack_checkpoints": True}, {}),
    "packed-4": Method("pack_checkpoints, 4 bits", {"pack_checkpoints": True, **_FOUR_BITS}, {}),
    "compile-actnn": Method("compile and actnn", {}, compile_budget=1.0),
}


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """Where one would put checkpoints: the outermost composite members of a list of layers."""
    lists = nn.Sequential, nn.ModuleList
    for child in module.children():
        if isinstance(module, lists) and type(child) not in lists and list(child.children()):
            yield child
        else:
            yield from blocks_of(child)


def _inductor(budget: float) -> Callable[..., Any]:
    """A back end of its own, or Dynamo would reuse the code of another budget."""

    def backend(*job: Any) -> Any:
        with torch._functorch.config.patch(activation_memory_budget=budget):
            return torch._dynamo.lookup_backend("inductor")(*job)

    return backend


def applied(name: str, original: nn.Module) -> nn.Module:
    """A copy that shares the weights, so that all methods fit at once."""
    method = METHODS[name]
    model = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
    blocks = list(blocks_of(model))
    if not blocks and (method.checkpoint, method.compile_budget) != (None, None):
        raise SystemExit(f"{name} needs a list of blocks, and this model has none")
    if method.checkpoint is not None:
        for block in blocks:
            block.forward = partial(
                checkpoint, block.forward, use_reentrant=False, **method.checkpoint
            )
    if method.compress is not None:
        warnings.filterwarnings("ignore", "at bits=")
        actnn.compress(model, **method.compress)
    if method.compile_budget is not None:
        torch.compiler.config.recompile_limit = 64  # each shape of block has a graph
        backend = _inductor(method.compile_budget)
        for block in blocks:
            block.compile(backend=backend, dynamic=False)
    return model
