"""Fused attention. It keeps queries, keys and values, and runs again from them in backward.

Its output and log-sum-exp must not be kept: they belong to the exact inputs, and beside lossy
ones the probabilities that backward forms from them are wrong by orders of magnitude.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from actnn.codec.noise import is_capturing
from actnn.rules import hazards, styles
from actnn.rules.attention_dropout import replace_by_operators
from actnn.rules.attention_kernels import as_before, backend_behind
from actnn.rules.registry import COMPOSITES, rule_for
from actnn.rules.rerun import (
    autocast_type,
    default_generator,
    gradients_of,
    under_autocast,
)
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.saved.reading import Reading
from actnn.tape import Kind

COMPOSITES.add(F.multi_head_attention_forward)

_KNOWN_DEVICES = "cpu", "cuda"


def _forward(
    device: torch.device, has_dropout: bool, run: Callable[[], Tensor], _: object
) -> tuple[Tensor, Sequence[Any] | None]:
    if has_dropout and is_capturing(device):
        return run(), None
    state = default_generator(device).get_state() if has_dropout else None
    out = run()
    backend = backend_behind(out) if device.type in _KNOWN_DEVICES else None
    # Another kernel would draw another dropout, and only the plain one has a second derivative.
    # Otherwise any fused kernel will do.
    is_bound = has_dropout or backend is SDPBackend.MATH
    return out, (state, backend if is_bound else None, autocast_type(device))


def _backward(attend: Callable[..., Tensor], grad: Tensor, saved: Reading) -> Gradients:
    state, backend, dtype = saved.holdings.extras
    if backend is not None:
        attend = partial(as_before, attend, state and state.get(), backend)
    inputs = [saved.load(read) for read in range(len(saved.needs))]
    return gradients_of(partial(under_autocast, dtype, attend), inputs, saved.needs, grad)


@rule_for(F.scaled_dot_product_attention)
def attention(
    rule: Rule,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> None:
    device, inputs = query.device, [query, key, value]
    can_redraw = device.type in _KNOWN_DEVICES
    if not (query.is_packable or key.is_packable) or (dropout_p and not can_redraw):
        return
    if rule.setting.is_careful:
        rule.left_because = hazards.LARGE_SCORES
        return
    rule.kind = Kind.EXPONENTIAL
    rule.hazard = partial(
        hazards.has_large_scores, query.position, key.position, options.get("scale")
    )
    for x in inputs:
        rule.lossy(x, styles.heads(x.shape[0] if x.ndim > 3 else 1, x.shape[-2]))
    if attn_mask is not None:
        rule.exact(attn_mask, "an attention mask")
        inputs.append(attn_mask)
    if dropout_p and rule.setting.is_traced:
        return replace_by_operators(rule, inputs, dropout_p, is_causal, **options)
    attend = partial(rule.function, dropout_p=dropout_p, is_causal=is_causal, **options)
    forward = partial(_forward, device, bool(dropout_p))
    rule.replace(partial(_backward, attend), *inputs, forward=forward)
