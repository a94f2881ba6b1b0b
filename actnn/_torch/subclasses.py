"""What a tensor subclass with no memory needs of PyTorch's private API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from actnn._torch.features import LAZY_LOGITS, private

_Function = TypeVar("_Function", bound=Callable[..., Any])

functions_off = private("_C.DisableTorchFunction", LAZY_LOGITS, nullcontext)
subclasses_off = private("_C.DisableTorchFunctionSubclass", LAZY_LOGITS, nullcontext)
dispatch_off = private("_C._DisableTorchDispatch", LAZY_LOGITS, nullcontext)
are_subclasses_asked: Callable[[], bool] = private("_C._is_torch_function_enabled", LAZY_LOGITS)
after_backward: Callable[[Callable[[], None]], None] = private(
    "autograd.Variable._execution_engine.queue_callback", LAZY_LOGITS
)
retains_graph: Callable[[], bool] = private(
    "_C._autograd._get_current_graph_task_keep_graph", LAZY_LOGITS
)
tree_leaves = private("utils._pytree.tree_leaves", LAZY_LOGITS)
tree_map_only = private("utils._pytree.tree_map_only", LAZY_LOGITS)
_make_wrapper = private("Tensor._make_wrapper_subclass", LAZY_LOGITS)
_forbid_pointers = private("_C._set_storage_data_ptr_access_error_msg", LAZY_LOGITS)
_is_forward_ad_enabled = private("_C._is_fwd_grad_enabled", LAZY_LOGITS)
_transforms_active = private("_C._are_functorch_transforms_active", LAZY_LOGITS)
_saved_tensor_hooks = private("_C._autograd._top_saved_tensors_default_hooks", LAZY_LOGITS)
_backward_pass_id = private("_C._current_graph_task_id", LAZY_LOGITS)
_FAKE = private("_subclasses.fake_tensor.FakeTensor", LAZY_LOGITS)
_EVAL_FRAME = private("_C._dynamo.eval_frame", LAZY_LOGITS)
_FORWARD_AD: Any = torch.autograd.forward_ad
for _path in "Tensor._version", "Tensor._base", "autograd.forward_ad._current_level":
    private(_path, LAZY_LOGITS)
private("ops.aten.add.Tensor._schema", LAZY_LOGITS)


def wrapper(
    cls: type,
    geometry: tuple[Sequence[int], Sequence[int], Any],
    dtype: torch.dtype,
    device: torch.device,
    storage_bytes: int,
    why_no_pointer: str,
) -> Any:
    """Make a tensor of class `cls` with these sizes, strides and offset, and no memory."""
    x = _make_wrapper(cls, *geometry, dtype=dtype, device=device, storage_size=storage_bytes)
    with functions_off():  # C++ that goes round the dispatcher would read a null pointer
        _forbid_pointers(x.untyped_storage()._cdata, why_no_pointer)
    return x


def never_compiled(function: _Function) -> _Function:
    """Keep Dynamo from compiling `function`, or what it calls, when it runs between two graphs."""
    if hasattr(_EVAL_FRAME, "_FrameAction") and hasattr(_EVAL_FRAME, "set_code_exec_strategy"):
        skip = _EVAL_FRAME._FrameAction.SKIP
        strategy = _EVAL_FRAME._FrameExecStrategy(skip, skip)
        _EVAL_FRAME.set_code_exec_strategy(function.__code__, strategy)
    return function


def version_of(x: Tensor) -> int | None:
    """Count the writes to `x`. An inference tensor has no counter."""
    return None if x.is_inference() else x._version


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_fake(x: Tensor) -> bool:
    return type(x) is _FAKE


def is_plain(x: Tensor) -> bool:
    """Whether `x` is a strided tensor of no subclass, or a fake one that stands for such."""
    is_known = type(x) in (Tensor, nn.Parameter, _FAKE)
    return is_known and x.layout is torch.strided and not x.is_nested


def is_in_backward() -> bool:
    return bool(_backward_pass_id() != -1)


def is_inside_function() -> bool:
    """Whether the forward of an `autograd.Function` is running, which turns forward AD off."""
    return not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def needs_plain_graph() -> bool:
    """Whether a transform, a tracer or a checkpoint relies on seeing PyTorch's own operators."""
    hooks = _saved_tensor_hooks(True)
    return bool(
        _transforms_active()
        or _FORWARD_AD._current_level >= 0
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.compiler.is_compiling()
        or (hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint")
    )
