"""The memory that a CPU's kernels take for their own use, of which its allocator keeps no record.

oneDNN copies a convolution's operands and results to a blocked layout and back, and PyTorch's own
kernel unfolds the input. The formulas are fitted to the profiler's counts on x86.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn._torch.operators import convolves_by_onednn

Wanted = Sequence[bool] | None  # the gradients of the input and of the weight; None in forward
_DEPTHWISE_SCRATCH = 256  # times the weight, for its gradient, if it is wide and channels come last


class Workspace(NamedTuple):
    """Bytes beyond the operator's results."""

    least: int = 0  # it counts as measured
    most: int = 0  # a plan leaves room for it


def workspace_of(name: str, args: Sequence[Any], result: Any) -> Workspace:
    """Return the workspace of an ATen operator that has just run on a CPU."""
    if name == "native_batch_norm_backward":  # it allocates its input's gradient twice
        nbytes = 0 if result[0] is None else result[0].nbytes
        return Workspace(nbytes, nbytes)
    if name not in ("convolution", "convolution_backward"):
        return Workspace()
    is_forward = name == "convolution"
    out, x, weight, _, *geometry = (result, *args) if is_forward else args[:-1]
    wanted = None if is_forward else args[-1][:2]
    kernel = _onednn if convolves_by_onednn(x, weight, geometry) else _unfolding
    least = kernel(x, weight, out, geometry, wanted)
    return Workspace(least, max(least, x.nbytes + weight.nbytes + out.nbytes))


def _unfolding(
    x: Tensor, weight: Tensor, out: Tensor, geometry: Sequence[Any], wanted: Wanted
) -> int:
    is_transposed, is_pointwise = geometry[3], weight.shape[2:].numel() == 1
    if is_transposed or is_pointwise or (wanted and not wanted[1]):
        return 0
    return out.nbytes // out.shape[1] * weight.shape[1:].numel()


def _onednn(x: Tensor, weight: Tensor, out: Tensor, geometry: Sequence[Any], wanted: Wanted) -> int:
    is_strided, is_grouped = max(geometry[0]) > 1, geometry[-1] > 1
    if not x.is_contiguous() or x.is_contiguous(memory_format=_channels_last(x.dim())):
        is_wide = is_grouped and weight.shape[1] == 1 and weight.shape[-1] > 3
        return _DEPTHWISE_SCRATCH * weight.nbytes if is_wide and wanted and wanted[1] else 0
    if wanted is None:
        return max(x.nbytes + weight.nbytes, out.nbytes)
    of_input = max(x.nbytes * (2 if is_strided and not is_grouped else 1), out.nbytes)
    of_weight = 0 if is_grouped else max(x.nbytes + out.nbytes, weight.nbytes)
    return max(of_input * wanted[0] - weight.nbytes * wanted[1], of_weight * wanted[1])


def _channels_last(rank: int) -> torch.memory_format:
    return torch.channels_last_3d if rank == 5 else torch.channels_last
