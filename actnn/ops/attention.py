"""Fused attention. It keeps queries, keys and values, and runs again from them in backward.

Its output and log-sum-exp must not be kept: they belong to the exact inputs, and beside lossy
ones the probabilities that backward forms from them are wrong by orders of magnitude.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from actnn.codec.noise import is_capturing
from actnn.control.entry import Kind
from actnn.ops.call import Call
from actnn.ops.registry import COMPOSITES, rule
from actnn.ops.rerun import Setting, finish_by_rerun
from actnn.store import styles
from actnn.store.saved import Kept
from actnn.store.saver import is_packable

COMPOSITES.add(F.multi_head_attention_forward)

_BACKENDS = {
    "Flash": SDPBackend.FLASH_ATTENTION,
    "Efficient": SDPBackend.EFFICIENT_ATTENTION,
    "Cudnn": SDPBackend.CUDNN_ATTENTION,
}


def _generator(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator


def _with_same_dropout(attend: Callable[..., Tensor], state: Tensor, *tensors: Tensor) -> Tensor:
    generator = _generator(tensors[0].device)
    present = generator.get_state()
    try:
        generator.set_state(state.cpu())
        return attend(*tensors)
    finally:
        generator.set_state(present)


def _same_backend(call: Call) -> Setting:
    """Another kernel would draw another dropout, and the user's choice is gone by backward."""
    names = " ".join(node.name() for node in call.native_nodes)
    backend = next((each for key, each in _BACKENDS.items() if key in names), SDPBackend.MATH)
    return partial(sdpa_kernel, backend)


def _style(x: Tensor) -> styles.Style:
    return styles.heads(x.shape[0] if x.dim() > 3 else 1, x.shape[-2])


@rule(F.scaled_dot_product_attention)
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    device = query.device
    is_known = device.type in ("cpu", "cuda")
    if not (is_packable(query) or is_packable(key)):
        return None
    if dropout_p and (not is_known or call.step.is_traced or is_capturing(device)):
        return None
    state = _generator(device).get_state() if dropout_p else None
    call.run_to_replace()
    call.keep.kind = Kind.EXPONENTIAL
    pairs = [(x, call.keep.lossy(x, _style(x))) for x in (query, key, value)]
    if attn_mask is not None:
        pairs.append((attn_mask, call.keep.exact(attn_mask, "an attention mask")))
    function = partial(call.function, dropout_p=dropout_p, is_causal=is_causal, **options)
    if state is not None:
        function = partial(_with_same_dropout, function)
        pairs.insert(0, (state, Kept(call.keep.own(state), None)))
    return finish_by_rerun(
        call, function, *pairs, settings=[_same_backend(call)] if is_known else []
    )
