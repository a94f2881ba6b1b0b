"""The ways to save memory that the experiments compare."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from measuring import step_memory
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import actnn
from actnn.runtime.offloading import Parcel, Sender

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
FOUR_BITS = {"bits": 4, "adaptive": False}
STEPS_TO_SETTLE = 18  # until the controller has the results of its first measurements


class Method(NamedTuple):
    label: str
    compress: dict[str, Any] | None = None
    checkpoint: dict[str, Any] | None = None
    compile_budget: float | None = None
    has_peak_budget: bool = False  # which is the peak with a checkpoint on every block

    @property
    def steps_to_settle(self) -> int:
        """Until the controller's first measurements are over."""
        if self.compress is None:
            return 0
        is_adaptive = self.compress.get("adaptive", True) and self.compress.get("max_noise") != 0
        return (STEPS_TO_SETTLE if is_adaptive else 2) + 3 * (self.compile_budget is not None)


METHODS = {
    "plain": Method("plain"),
    "checkpoint": Method("checkpointing", checkpoint={}),
    "selective": Method("selective checkpointing", checkpoint=_SELECTIVE),
    "compile": Method("compile", compile_budget=1.0),
    "compile-budget": Method("compile, budget 0.2", compile_budget=0.2),
    "actnn": Method("actnn", {}),
    "actnn-4": Method("actnn, 4 bits", FOUR_BITS),
    "actnn-2": Method("actnn, 2 bits", {"bits": 2, "adaptive": False}),
    "budget": Method("peak_budget", {}, has_peak_budget=True),
    "budget-exact": Method("peak_budget, exact", {"max_noise": 0}, has_peak_budget=True),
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


def checkpoint_blocks(model: nn.Module, **options: Any) -> None:
    for block in blocks_of(model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)


def offload_checkpoints(model: nn.Module) -> None:
    """Let each checkpoint's input wait on the host, as transformers and TRL can.

    This is that method at its best: every copy has a block's time to hide in.
    """
    senders: list[Sender] = []

    def run(forward: Callable[..., Tensor], hidden: Tensor, *args: Any) -> Tensor:
        shape = hidden.shape

        def send(x: Tensor) -> Tensor | Parcel:
            if x.shape != shape:
                return x
            senders[0].line_up([parcel := senders[0].send(x, window=x.nbytes)])
            return parcel

        def fetch(x: Tensor | Parcel) -> Tensor:
            return x.fetch(looks_ahead=True) if isinstance(x, Parcel) else x

        with torch.autograd.graph.saved_tensors_hooks(send, fetch):
            return checkpoint(forward, hidden, *args, use_reentrant=False)

    for block in blocks_of(model):
        block.forward = partial(run, block.forward)
    model.register_forward_pre_hook(lambda *_: senders.append(Sender(sys.maxsize)))
    model.register_forward_hook(lambda *_: senders.pop().close())


def sharing_weights(model: nn.Module) -> nn.Module:
    """Return a copy that shares the weights, so that all methods fit at once."""
    buffers = {id(x): x.clone() for x in model.buffers()}  # deepcopy fails on a fake one
    return copy.deepcopy(model, buffers | {id(x): x for x in model.parameters()})


def checkpointed_peak(model: nn.Module, loss: Callable[[nn.Module], Tensor]) -> int:
    step = partial(loss, applied("checkpoint", model))
    (first := step()).backward()  # the weights' gradients are no part of the peak
    return step_memory(step, first.device).peak


def applied(name: str, original: nn.Module, peak_budget: int | None = None) -> nn.Module:
    """Return a copy of the model that trains by this method."""
    method, model = METHODS[name], sharing_weights(original)
    blocks = list(blocks_of(model))
    if not blocks and (method.checkpoint, method.compile_budget) != (None, None):
        raise SystemExit(f"{name} needs a list of blocks, and this model has none")
    if method.checkpoint is not None:
        checkpoint_blocks(model, **method.checkpoint)
    if method.compress is not None:
        warnings.filterwarnings("ignore", "at bits=")
        # Its weights also get gradients from the other copies.
        warnings.filterwarnings("ignore", ".*the model gets gradients, but its forward has not run")
        budget = {"peak_budget": peak_budget} if method.has_peak_budget else {}
        actnn.compress(model, **method.compress, **budget)
    if method.compile_budget is not None:
        torch.compiler.config.recompile_limit = 64  # each shape of block has a graph
        backend = _inductor(method.compile_budget)
        for block in blocks:
            block.compile(backend=backend, dynamic=False)
    return model
