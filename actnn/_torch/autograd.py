"""The autograd graph: its nodes, what they have saved, and the running backward pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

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
running_node: Callable[[], Node] = private("_C._current_autograd_node", MEASURING, lambda: None)
_untracked_view = private("ops.aten._unsafe_view.default._op", COMPRESSION)
# Twice as quick where it exists, from torch 2.14 on.
_saved_tensor = getattr(torch._C._autograd, "_make_saved_tensor", None)
_described = attrgetter("shape", "dtype", "device")
_FUNCTION_BASE = private("_C._FunctionBase", SPEED)
for _path in "_C._autograd.SavedTensor.data", "Tensor._version", "Tensor._base":
    private(_path, COMPRESSION)
private("_C._FunctionBase._sequence_nr", COMPRESSION)
private("_C._FunctionBase._input_metadata", MEASURING)

version_of: Callable[[Tensor], int] = attrgetter("_version")
# Counts up within a thread, in the order in which nodes were made.
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")

# A dictionary that lives as long as the node does.
notes_on: Callable[[Node], dict[Any, Any]] = attrgetter("metadata")

_pop_hooks = private("_C._autograd._pop_saved_tensors_default_hooks", COMPRESSION)
_push_hooks = private("_C._autograd._push_saved_tensors_default_hooks", COMPRESSION)
_NOTHING = nullcontext()
_RAW = "_raw_saved_"
_saved_names: dict[type, tuple[str, ...]] = {}


def base_of(x: Tensor) -> Tensor:
    return x if (base := x._base) is None else base


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the preparations for `torch.func` that double its cost."""
    apply: Callable[..., Any] = function.apply
    if _FUNCTION_BASE is not None:
        apply = vars(_FUNCTION_BASE)["apply"].__get__(None, function)
    return apply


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


def saved_slots(node: Any) -> list[tuple[str, Any]]:
    """Return the name and the slot of each tensor that a node has saved, for `replace_saved`."""
    if (names := _saved_names.get(type(node))) is None:
        names = _saved_names[type(node)] = tuple(x for x in dir(node) if x.startswith(_RAW))
    found = []
    for name in names:
        try:
            slots = getattr(node, name)
        except RuntimeError:  # its backward has run already
            continue
        found += [(name[len(_RAW) :], x) for x in (slots if type(slots) is tuple else (slots,))]
    return found


def is_hooked(slot: Any) -> bool:
    return slot is not None and slot.unpack_hook is not None


def tensor_in(slot: Any) -> Tensor | None:
    """Return None if the slot is empty, or if hooks have taken its tensor."""
    x = None if slot is None or is_hooked(slot) else slot.data
    return x if isinstance(x, Tensor) else None


def result_numel(node: Any) -> int:
    return math.prod(node._input_metadata[0].shape)


@contextmanager
def _without_hooks() -> Iterator[None]:
    stack = []
    try:
        while hooks := top_saved_tensor_hooks(False):
            _pop_hooks()
            stack.append(hooks)
        yield
    finally:
        for hooks in reversed(stack):
            _push_hooks(*hooks)


def without_saved_tensor_hooks(top: Hooks | None) -> AbstractContextManager[None]:
    return _NOTHING if top is None else _without_hooks()


def saved_argument(node: Node, name: str, default: Any = None) -> Any:
    """Return an argument of a node's operator, by its name in the ATen schema."""
    return getattr(node, f"_saved_{name}", default)


def copy_saved(node: Any, index: int) -> None:
    """Let a Function's node hold a copy of one of its saved tensors in place of the original."""
    slots = saved_slots(node)
    if index < len(slots) and (x := tensor_in(slots[index][1])) is not None:
        replace_saved(slots[index][1], x.detach().clone(), lambda copy: copy)


def clear_saved(ctx: Any) -> None:
    """Drop a Function's references to its saved tensors, unless the graph is retained."""
    getattr(ctx, "maybe_clear_saved_tensors", lambda: None)()


def run_backward(node: Any, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Return what a node would pass on, with one result for each of its `next_functions`."""
    if function_of(node) is None:
        results = node(*gradients)
        return results if isinstance(results, tuple) else (results,)
    results = node.apply(*gradients)
    pairs = zip(
        results if isinstance(results, tuple) else (results,), node.needs_input_grad, strict=False
    )
    wanted = iter([x for x, is_needed in pairs if is_needed])
    return [None if target is None else next(wanted) for target, _ in node.next_functions]


def replace_saved(slot: Any, kept: object, unpack: Callable[[Any], Tensor]) -> None:
    handed_over = [kept]  # a node holds on to the hooks after backward
    slot.register_hooks(lambda _: handed_over.pop(), unpack)


def function_of(node: Node) -> type | None:
    """The autograd.Function behind a node."""
    return getattr(node, "_forward_cls", None)
