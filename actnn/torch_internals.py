"""Every use of a private torch API. A missing one is found at import, and named."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode


def _feature(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise ImportError(
            f"actnn needs torch.{path}, which torch {torch.__version__} lacks; it is tested with "
            "torch 2.11 to 2.14"
        ) from None


next_node_number: Callable[[], int] = _feature("_C._autograd._get_sequence_nr")
_top_hooks = _feature("_C._autograd._top_saved_tensors_default_hooks")
backward_pass_id: Callable[[], int] = _feature("_C._current_graph_task_id")
after_backward_pass: Callable[[Callable[[], None]], None] = _feature(
    "autograd.Variable._execution_engine.queue_callback"
)
running_node: Callable[[], Node] = _feature("_C._current_autograd_node")
_transforms_active = _feature("_C._are_functorch_transforms_active")
_is_tracing = _feature("_C._is_tracing")
_is_batched = _feature("_C._functorch.is_legacy_batchedtensor")
_current_mode = _feature("overrides._get_current_function_mode")
_pop_mode = _feature("overrides._pop_mode_temporarily")
_MODULE_CALL: types.CodeType = _feature("nn.Module._call_impl.__code__")
_FORWARD_AD = _feature("autograd.forward_ad")
_feature("autograd.forward_ad._current_level")
_feature("_C._autograd.SavedTensor.data")

DATA_GETTER = _feature("_C.TensorBase.data.__get__")
GROUPED_MM = _feature("_grouped_mm")  # what F.grouped_mm calls, and a mode sees
SYNC_BATCH_NORM = _feature("nn.modules._functions.SyncBatchNorm")
SCOPED_FORWARD = "_scoped_forward"  # the code name of the forward that `compress` swaps in

_saved_names: dict[type, tuple[str, ...]] = {}


def version_of(x: Tensor) -> int:
    return int(x._version)


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def node_number(node: Node) -> int:
    """Counts up within a thread, in the order in which nodes were made."""
    return node._sequence_nr()


def notes_on(node: Node) -> dict[Any, Any]:
    """A dictionary that lives as long as the node does."""
    return cast(dict[Any, Any], node.metadata)


def gradient_shapes(node: Node) -> list[Sequence[int] | None]:
    """For each input of a node, the shape to which autograd sums its gradient."""
    edges = node.next_functions
    return [None if each is None else each._input_metadata[at].shape for each, at in edges]


def saved_by(node: Node) -> list[Tensor]:
    """What a node holds for backward, but for what hooks have taken: reading that could rerun."""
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
            if slot is not None and slot.unpack_hook is None and slot.data is not None:
                found.append(slot.data)
    return found


def replace_first_saved(node: Any, kept: object, unpack: Callable[[Any], Tensor]) -> None:
    """Makes a Function's node hold `kept` in place of the first tensor that it saved."""
    handed_over = [kept]  # the node holds on to the hooks after backward
    node._raw_saved_tensors[0].register_hooks(lambda _: handed_over.pop(), unpack)


def function_of(node: Node) -> type | None:
    """The autograd.Function behind a node."""
    return getattr(node, "_forward_cls", None)


def norm_statistics(output: Tensor) -> tuple[Tensor, Tensor] | None:
    """The mean and inverse deviation that the norm which made `output` has saved."""
    node: Any = output.grad_fn
    if node is not None and "View" in node.name():
        node = node.next_functions[0][0]
    try:
        return node._saved_result1.detach(), node._saved_result2.detach()
    except AttributeError:
        return None


def has_saved_tensor_hooks() -> bool:
    return _top_hooks(False) is not None


def must_stand_down() -> bool:
    """Whether operators run in a setting that needs PyTorch's own graph, node for node."""
    hooks = _top_hooks(False)
    return bool(
        (hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint")
        or backward_pass_id() != -1  # a checkpoint's recomputation
        or _transforms_active()
        or _FORWARD_AD._current_level >= 0
        or _is_tracing()
    )


def is_ordinary(x: Tensor) -> bool:
    """Whether `x` is plain memory that a kernel may read through a pointer."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.layout == torch.strided
        and not (x.is_nested or x.is_meta or x.is_neg() or x._is_zerotensor() or _is_batched(x))
        and not _transforms_active()
    )


def parts_of(x: Tensor) -> tuple[Tensor, ...]:
    """The indices and values of a sparse tensor; any other tensor itself."""
    x = x.detach()
    if x.layout == torch.sparse_coo:
        return x._indices(), x._values()
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        return x.crow_indices(), x.col_indices(), x.values()
    if x.layout in (torch.sparse_csc, torch.sparse_bsc):
        return x.ccol_indices(), x.row_indices(), x.values()
    return (x,)


def running_modules() -> Iterator[nn.Module]:
    """The modules whose forward is running in this thread, innermost first.

    Read from the call stack: hooks would have to sit on every layer, and they outlive Ctrl-C.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _MODULE_CALL or frame.f_code.co_name == SCOPED_FORWARD:
            yield frame.f_locals["self"]
        frame = frame.f_back


@contextmanager
def without_mode(kind: type[TorchFunctionMode]) -> Iterator[None]:
    if isinstance(_current_mode(), kind):
        with _pop_mode():
            yield
    else:
        yield


@functools.cache
def body_of(function: Any) -> Callable[..., Any]:
    """A Python function of torch's, without the check that hands the whole of it to a mode."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)
