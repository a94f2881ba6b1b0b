"""Moves payloads to the host and back. The current stream orders both copies."""

from __future__ import annotations

import torch
from torch import Tensor

from actnn._torch.autograd import top_saved_tensor_hooks


def is_worthwhile(x: Tensor) -> bool:
    return not x.is_cpu


def to_host(x: Tensor) -> Tensor:
    host = torch.empty_like(x, device="cpu", pin_memory=x.is_cuda)
    # Only pinned memory is known to outlive a queued copy, and a hook may read it at once.
    return host.copy_(x, non_blocking=x.is_cuda and top_saved_tensor_hooks(False) is None)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, non_blocking=device.type == "cuda")
