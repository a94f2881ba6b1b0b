"""The autograd graph: its nodes, what they have saved, and the running backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch import features
from actnn._torch.features import COMPRESSION, EARLY_RELEASE, MEASURING, SPEED, private

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

next_node_number: Callable[[], int] = private("_C._autograd._get_sequence_nr", COMPRESSION)
# It takes one flag, whether to look even while a compiler traces.
top_saved_tensor_hooks: Callable[[bool], Hooks | None] = private(
    "_C._autograd._top_saved_tensors_default_hooks", COMPRESSION, lambda _: None
)
backward_pass_id: Callable[[], int] = private("_C._current_graph_task_id", COMPRESSION, lambda: -1)
retains_graph: Callable[[], bool] = private(
    "_C._autograd._get_current_graph_task_keep_graph", EARLY_RELEASE, lambda: True
)
after_backward_pass: Callable[[Callable[[], None]], None] = private(
    "autograd.Variable._execution_engine.queue_callback", MEASURING
)
running_node: Callable[[], Node] = private("_C._current_autograd_node", MEASURING)
_untracked_view = private("ops.aten._unsafe_view.default._op", COMPRESSION)
# Twice as quick where it exists, from torch 2.14 on.
_saved_tensor = getattr(torch._C._autograd, "_make_saved_tensor", None)
_described = attrgetter("shape", "dtype", "device")
_FUNCTION_BASE = private("_C._FunctionBase", SPEED)
for _path in "_C._autograd.SavedTensor.data", "Tensor._version", "Tensor._base":
    private(_path, COMPRESSION)
private("_C._FunctionBase._sequence_nr", COMPRESSION)
private("_C._FunctionBase._input_metadata", MEASURING)

SYNC_BATCH_NORM = private("nn.modules._functions.SyncBatchNorm", features.SYNC_BATCH_NORM)

version_of: Callable[[Tensor], int] = attrgetter("_version")
viewed_by: Callable[[Tensor], Tensor | None] = attrgetter("_base")
# Counts up within a thread, in the order in which nodes were made.
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")

# A dictionary that lives as long as the node does.
notes_on: Callable[[Node], dict[Any, Any]] = attrgetter("metadata")

_saved_names: dict[type, tuple[str, ...]] = {}


def base_of(x: Tensor) -> Tensor:
    return x if (base := x._base) is None else base


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the preparations for `torch.func` that double its cost."""
    apply: Callable[..., Any] = function.apply
    if _FUNCTION_BASE is not None:
        apply = vars(_FUNCTION_BASE)["apply"].__get__(None, function)
    return apply


class OwnHook(functools.partial[Any]):
    """One of actnn's, which changes no gradient and bears a missing one."""


def call_when_hooked(
    function: type[torch.autograd.Function], callback: Callable[[Any], None]
) -> None:
    """With any node of the Function on which someone else registers a hook."""
    nodes = function._backward_cls

    def noting(register: Callable[..., Any]) -> Callable[..., Any]:
        def register_and_note(node: Any, hook: Any) -> Any:
            if type(hook) is not OwnHook:
                callback(node)
            return register(node, hook)

        return register_and_note

    for name in ("register_hook", "register_prehook"):
        setattr(nodes, name, noting(getattr(nodes, name)))


def _zeros(described: tuple[torch.Size, torch.dtype, torch.device]) -> Tensor:
    shape, dtype, device = described
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def lazy_zeros_behind(x: Tensor) -> Callable[[], Tensor]:
    """Gives zeros that pass their gradient on to `x`. It does not keep the memory of `x` alive."""
    if _saved_tensor is not None and top_saved_tensor_hooks(False) is None:
        saved = _saved_tensor(x, False)
        saved.register_hooks(_described, _zeros)
        unpack: Callable[[], Tensor] = saved.unpack
        return unpack
    alias: Tensor = _untracked_view(x, x.shape)
    alias.data = _shared_zeros(_described(x)) if type(x) is Tensor else _zeros(_described(x))
    return lambda: alias


_shared_zeros = functools.lru_cache(maxsize=1024)(_zeros)


def gradient_shapes(node: Node) -> list[Sequence[int] | None]:
    """For each input of a node, the shape to which autograd sums its gradient."""
    edges = node.next_functions
    return [None if each is None else each._input_metadata[at].shape for each, at in edges]


def saved_by(node: Node, with_hooked: bool = False) -> list[Tensor]:
    """What a node holds for backward. What hooks have taken is not unpacked: that could rerun."""
    names = _saved_names.get(type(node))
    if names is None:
        names = _saved_names[type(node)] = tuple(
            n for n in dir(node) if n.startswith("_raw_saved_")
        )
    found = []
    for name in names:
        try:
            slots = getattr(node, name)
        except RuntimeError:  # its backward has run already
            continue
        for slot in slots if isinstance(slots, tuple) else (slots,):
            x = None if slot is None else slot.data
            if isinstance(x, Tensor) and (with_hooked or slot.unpack_hook is None):
                found.append(x)
    return found


def saved_slots(node: Any) -> Sequence[Any]:
    """Of a Function's node, for `replace_saved`."""
    slots: Sequence[Any] = node._raw_saved_tensors
    return slots


def replace_saved(slot: Any, kept: object, unpack: Callable[[Any], Tensor]) -> None:
    handed_over = [kept]  # a node holds on to the hooks after backward
    slot.register_hooks(lambda _: handed_over.pop(), unpack)


def function_of(node: Node) -> type | None:
    """The autograd.Function behind a node."""
    return getattr(node, "_forward_cls", None)


def averages_rows(node: Any, shape: tuple[int, ...]) -> bool:
    """Whether it is that of `x.mean(-1, keepdim=True)`, for an x of this shape."""
    if node.name() != "MeanBackward1" or not getattr(node, "_saved_keepdim", False):
        return False
    dims = [dim % 2**64 for dim in getattr(node, "_saved_dim", None) or ()]
    return (
        dims in ([2**64 - 1], [len(shape) - 1])
        and getattr(node, "_saved_self_sym_sizes", None) == shape
    )


def norm_statistics(output: Tensor) -> tuple[Tensor, Tensor] | None:
    """The mean and inverse deviation that the norm which made `output` has saved."""
    node: Any = output.grad_fn
    if not hasattr(type(node), "_saved_result2") and "View" in node.name():
        node = node.next_functions[0][0]
    try:
        mean, inverse = node._saved_result1, node._saved_result2
    except AttributeError:
        return None
    return (mean.detach(), inverse.detach()) if mean.requires_grad else (mean, inverse)
