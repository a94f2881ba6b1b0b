"""Which of PyTorch's attention kernels has run, and running the same one again."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from actnn.rules.rerun import default_generator, drawing_again

_FUSED = {
    "Flash": SDPBackend.FLASH_ATTENTION,
    "Efficient": SDPBackend.EFFICIENT_ATTENTION,
    "Cudnn": SDPBackend.CUDNN_ATTENTION,
}
BACKENDS = (SDPBackend.MATH, *_FUSED.values())
# The choice of back end is process-wide, and autograd runs a thread for each device.
_backend_lock = threading.Lock()


@functools.cache
def _backend_named(node_name: str) -> SDPBackend | None:
    return next((each for key, each in _FUSED.items() if key in node_name), None)


def backend_behind(out: Tensor) -> SDPBackend:
    node: Any = out.grad_fn
    if "Slice" in node.name():  # heads that were padded
        node = node.next_functions[0][0]
    return _backend_named(node.name()) or SDPBackend.MATH


def as_before(
    attend: Callable[..., Tensor], state: Tensor | None, backend: SDPBackend, *tensors: Tensor
) -> Tensor:
    with _backend_lock, sdpa_kernel(backend):
        if state is None:
            return attend(*tensors)
        with drawing_again(default_generator(tensors[0].device), state.cpu()):
            return attend(*tensors)
