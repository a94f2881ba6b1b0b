"""What a tensor subclass with no memory needs of PyTorch's private API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from actnn._torch.autograd import backward_pass_id
from actnn._torch.checkpoints import is_in_checkpoint
from actnn._torch.dispatch import is_fake, is_transformed, torch_functions_off
from actnn._torch.features import LAZY_LOGITS, private

subclasses_off = private("_C.DisableTorchFunctionSubclass", LAZY_LOGITS, nullcontext)
dispatch_off = private("_C._DisableTorchDispatch", LAZY_LOGITS, nullcontext)
tree_leaves = private("utils._pytree.tree_leaves", LAZY_LOGITS)
tree_map_only = private("utils._pytree.tree_map_only", LAZY_LOGITS)
_make_wrapper = private("Tensor._make_wrapper_subclass", LAZY_LOGITS)
_forbid_pointers = private("_C._set_storage_data_ptr_access_error_msg", LAZY_LOGITS)
_is_forward_ad_enabled: Callable[[], bool] = private("_C._is_fwd_grad_enabled", LAZY_LOGITS)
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
    with torch_functions_off():  # C++ that goes round the dispatcher would read a null pointer
        _forbid_pointers(x.untyped_storage()._cdata, why_no_pointer)
    return x


def version_of(x: Tensor) -> int | None:
    """Count the writes to `x`. An inference tensor has no counter."""
    return None if x.is_inference() else x._version


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_plain(x: Tensor) -> bool:
    """Whether `x` is a strided tensor of no subclass, or a fake one that stands for such."""
    is_known = type(x) in (Tensor, nn.Parameter) or is_fake(x)
    return is_known and x.layout is torch.strided and not x.is_nested


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def is_inside_function() -> bool:
    """Whether the forward of an `autograd.Function` is running, which turns forward AD off."""
    return not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def needs_plain_graph() -> bool:
    """Whether a transform, a tracer or a checkpoint relies on seeing PyTorch's own operators."""
    return is_transformed() or torch.compiler.is_compiling() or is_in_checkpoint()
