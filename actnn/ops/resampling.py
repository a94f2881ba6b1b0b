"""Average pooling, upsampling and padding. They are linear, so backward needs no values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from actnn.ops.call import Call
from actnn.ops.registry import rule
from actnn.ops.rerun import Blank, bind_options, finish_by_rerun
from actnn.ops.watcher import tensors_in
from actnn.store.saver import is_packable
from actnn.store.sources import Recipe


def _suits(call: Call, x: Tensor) -> bool:
    return is_packable(x) and len(call.args) > 0 and len(tensors_in([call.args, call.kwargs])) == 1


def _resample(call: Call, x: Tensor, keeps_input: bool, moved_dims: range = range(0)) -> Tensor:
    """The result is derived if `moved_dims` says which dimensions the operator mixes."""
    function = bind_options(call.function, *call.args[1:], **call.kwargs)
    if keeps_input:
        call.run_to_replace()
        out = finish_by_rerun(call, function, (x, Blank.like(x)))
    else:
        out = call.run()
    if moved_dims and out.numel() >= x.numel() and out.untyped_storage() is not x.untyped_storage():
        recipe = Recipe(function, overwrites=False, whole_dims=tuple(moved_dims), cost=2)
        call.recipes.derive_later(call.recipes.result(out, x), recipe, x, pack_operand=True)
    return out


@rule("avg_pool1d", "avg_pool2d", "avg_pool3d")
def average_pool(call: Call, input: Tensor, *args: Any, **options: Any) -> Tensor | None:
    return _resample(call, input, keeps_input=True) if _suits(call, input) else None


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, input: Tensor, output_size: Any) -> Tensor | None:
    sizes = output_size if isinstance(output_size, Sequence) else [output_size]
    is_mean = all(size == 1 for size in sizes)  # PyTorch's own keeps nothing
    return _resample(call, input, keeps_input=not is_mean) if _suits(call, input) else None


@rule(F.interpolate)
def interpolate(call: Call, input: Tensor, *, mode: str, **options: Any) -> Tensor | None:
    if not _suits(call, input):
        return None
    return _resample(call, input, mode == "area", range(2, input.dim()))


@rule(F.pad)
def pad(
    call: Call,
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Tensor | None:
    if not _suits(call, input):
        return None
    return _resample(call, input, mode in ("reflect", "replicate"), range(-(len(pad) // 2), 0))
