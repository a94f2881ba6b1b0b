"""Attention with dropout under a compiler, which cannot trace drawing the same again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn._torch.autograd import next_node_number
from actnn._torch.dispatch import with_autograd, without_dispatch_modes
from actnn.codec.layout import with_strides
from actnn.codec.operators import operator
from actnn.rules.attention_kernels import BACKENDS, as_before, backend_behind
from actnn.rules.rerun import default_generator, gradients_of
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.saved.reading import Reading

_OPTIONS = "float dropout_p, bool is_causal, float? scale, bool enable_gqa"


def _attend(options: Sequence[Any], *tensors: Tensor) -> Tensor:
    names = "dropout_p", "is_causal", "scale", "enable_gqa"
    attend: Callable[..., Tensor] = F.scaled_dot_product_attention
    return attend(*tensors, **dict(zip(names, options, strict=True)))


def _new_result(tensors: list[Tensor], needs: object, state_bytes: int, *_: object) -> Any:
    query, value = tensors[0], tensors[2]
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors[:3]))
    out = query.new_empty(*batch, *query.shape[-3:-1], value.shape[-1])
    return out, torch.empty(state_bytes + 1, dtype=torch.uint8, device="cpu")


@operator(
    f"(Tensor[] tensors, bool[] needs, int state_bytes, int call, {_OPTIONS}) -> (Tensor, Tensor)",
    _new_result,
    torch.Tag.cudagraph_unsafe,
    torch.Tag.nondeterministic_seeded,
)
def attend_with_dropout(tensors: list[Tensor], needs: list[bool], *rest: Any) -> Any:
    """The result, and the random state with the number of the back end after it."""
    state = default_generator(tensors[0].device).get_state()
    with with_autograd():
        inputs = (x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=True))
        out = _attend(rest[2:], *inputs)
    backend = state.new_tensor([BACKENDS.index(backend_behind(out))])
    return out.detach().contiguous(), torch.cat([state, backend])


@operator(
    f"(Tensor[] tensors, bool[] needs, Tensor grad, Tensor state, {_OPTIONS}) -> Tensor[]",
    lambda tensors, needs, *_: [x.new_empty(x.shape) for x in compress(tensors, needs)],
    torch.Tag.cudagraph_unsafe,
)
def attend_again(tensors: list[Tensor], needs: list[bool], *rest: Any) -> list[Tensor]:
    """The gradients that are needed."""
    grad, state, *options = rest
    backend = BACKENDS[int(state[-1])]
    attend = partial(as_before, partial(_attend, options), state[:-1].clone(), backend)
    with with_autograd(), torch.no_grad():
        found = gradients_of(attend, tensors, needs, grad)
    return [x.contiguous() for x in compress(found, needs) if x is not None]


def replace_by_operators(
    rule: Rule,
    inputs: Sequence[Operand],
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> None:
    options, needs = (dropout_p, is_causal, scale, enable_gqa), [x.requires_grad for x in inputs]
    with without_dispatch_modes():
        state_bytes = len(default_generator(inputs[0].device).get_state())

    def cast(tensors: Iterable[Tensor], dtype: torch.dtype) -> list[Tensor]:
        return [x.detach().to(dtype if x.is_floating_point() else x.dtype) for x in tensors]

    def forward(run: Callable[[], Tensor], tensors: Sequence[Tensor]) -> Any:
        like = run()  # only for its type and strides, so the compiler drops it
        given = cast((tensors[x.position] for x in inputs), like.dtype)
        # Its node's number keeps two calls on the same tensors apart.
        out, state = attend_with_dropout(given, needs, state_bytes, next_node_number(), *options)
        return with_strides(out, like.stride()), (state,)

    def backward(grad: Tensor, saved: Reading) -> Gradients:
        given = cast(map(saved.load, range(len(inputs))), grad.dtype)
        found = iter(attend_again(given, needs, grad, saved.extra(0), *options))
        return [next(found) if need else None for need in needs]

    rule.plain_keeps(*inputs[:3], result=True)
    rule.replace(backward, *inputs, forward=forward)
