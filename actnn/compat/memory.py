"""The old helpers for counting memory."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from actnn.codec.packed import Packed


def _resident_bytes() -> int:
    if (status := Path("/proc/self/statm")).exists():
        return int(status.read_text().split()[1]) * mmap.PAGESIZE
    import resource  # Windows has none, and importing actnn must work there

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def get_memory_usage(print_info: bool = False) -> int:
    """The bytes allocated on the current GPU. Without one, the process's resident memory."""
    has_gpu = torch.cuda.is_available()
    used = torch.cuda.memory_allocated() if has_gpu else _resident_bytes()
    if print_info:
        print(f"allocated: {used / 2**20:.2f} MiB")
        if has_gpu:
            print(f"reserved:  {torch.cuda.memory_reserved() / 2**20:.2f} MiB")
    return used


def compute_tensor_bytes(tensors: Tensor | Packed | Iterable[Tensor | Packed]) -> int:
    """The bytes of one tensor's elements, or of several tensors'."""
    listed = [tensors] if isinstance(tensors, (Tensor, Packed)) else tensors
    return sum(each.nbytes for each in listed)
