"""bfloat16 on a CPU that has no instructions for it.

There PyTorch's products run up to 200 times slower than in float32, which would hide any other
cost. So each product widens its operands, runs in float32 and rounds its result.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from measuring import SCRATCH
from torch import Tensor
from torch.profiler import record_function

_PRODUCTS = (
    *(name + kind for name in ("mm", "addmm", "bmm") for kind in ("", ".out")),
    "convolution",
    "convolution_backward",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)


def _cast(x: object, old: torch.dtype, new: torch.dtype) -> object:
    return x.to(new) if isinstance(x, Tensor) and x.dtype == old else x


def _through_float32(name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *args, **kwargs)
    narrow = functools.partial(_cast, old=torch.float32, new=torch.bfloat16)
    wide = functools.partial(_cast, old=torch.bfloat16, new=torch.float32)
    with record_function(SCRATCH):
        out, function = kwargs.pop("out", None), getattr(torch.ops.aten, name.removesuffix(".out"))
        result = function(*map(wide, args), **{key: wide(x) for key, x in kwargs.items()})
        if out is not None:
            result = out.copy_(result)
        elif name.endswith("for_cpu"):  # its log-sum-exp is float32 anyway
            result = narrow(result[0]), result[1]
        else:
            result = tuple(map(narrow, result)) if isinstance(result, tuple) else narrow(result)
    return result


@functools.cache
def _registered() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in _PRODUCTS:
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        replacement = functools.partial(_through_float32, name, kernel)
        library.impl(name, replacement, "CPU", with_keyset=True, allow_override=True)
    return library


def emulate_if_needed(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it is emulated from now on. Measure float32 first: it too goes through Python."""
    is_needed = (device.type, dtype) == ("cpu", torch.bfloat16)
    # With plain AVX-512, oneDNN takes bfloat16 too, but is several times slower than in float32.
    is_slow = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    if is_needed := is_needed and (is_slow or not torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        _registered()
    return is_needed
