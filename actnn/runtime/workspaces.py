"""The memory that a CPU's kernels take for their own use, of which its allocator keeps no record.

oneDNN copies a convolution's operands and results to a blocked layout and back. The formulas are
fitted to the profiler's counts on x86.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from actnn._torch.operators import convolves_by_onednn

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
    most, is_grouped = out.nbytes + x.nbytes + weight.nbytes, geometry[-1] > 1
    is_blocked = x.is_contiguous() and not x.is_contiguous(memory_format=_channels_last(x.dim()))
    if not convolves_by_onednn(x, weight, geometry):
        return Workspace(0, most)
    if not is_blocked:
        is_wide = not is_forward and args[-1][1] and weight.shape[1] == 1 and weight.shape[-1] > 3
        scratch = _DEPTHWISE_SCRATCH * weight.nbytes if is_grouped and is_wide else 0
        return Workspace(scratch, most + scratch)
    if is_forward:
        return Workspace(max(x.nbytes + weight.nbytes, out.nbytes), most)
    if args[-1][1] and not is_grouped:  # the weight's gradient reads both at once
        return Workspace(max(x.nbytes + out.nbytes, weight.nbytes), most)
    return Workspace(max(x.nbytes, out.nbytes) * args[-1][0], most)


def _channels_last(rank: int) -> torch.memory_format:
    return torch.channels_last_3d if rank == 5 else torch.channels_last
