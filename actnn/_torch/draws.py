"""Two forms of `bernoulli_` that a traced graph needs in order to draw just as PyTorch does."""

from __future__ import annotations

import torch

_LIBRARY = torch.library.Library("actnn", "FRAGMENT")
# Its rate is an input of the graph. See rates.py.
_LIBRARY.define(
    "bernoulli(Tensor like, Tensor p) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
_LIBRARY.impl(
    "bernoulli",
    lambda like, p: torch.empty_like(like).bernoulli_(p.item()),
    "CompositeExplicitAutograd",
)
torch.library.register_fake("actnn::bernoulli", lambda x, _: torch.empty_like(x), lib=_LIBRARY)
# A CPU's dropout draws in the memory order of its input. Tracing gives it contiguous noise.
_LIBRARY.define(
    "bernoulli.in_order(Tensor like, float p) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
_LIBRARY.impl(
    "bernoulli.in_order",
    lambda like, p: torch.empty_like(like).bernoulli_(p).contiguous(),
    "CompositeImplicitAutograd",
)

AT_ANY_RATE, IN_MEMORY_ORDER = torch.ops.actnn.bernoulli.default, torch.ops.actnn.bernoulli.in_order
