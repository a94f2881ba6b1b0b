"""The calls that the runner treats alike whatever the rules say."""

from __future__ import annotations

import torch
from torch import Tensor

from actnn.rules.registry import spellings
from actnn.rules.rule import is_in_place

# Most calls that a mode sees are of these two kinds, so it passes them on at once.
_ATTRIBUTES = "shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "layout", "is_nested"
QUERIES = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES}
QUERIES |= {*spellings("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")}
VIEWS = {*spellings("view", "transpose", "permute", "squeeze", "unsqueeze", "expand", "unbind")}
VIEWS |= {*spellings("chunk", "split", "narrow", "t"), Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]

BACKWARD_CALLS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# Ways to write to a tensor that leave its version as it was: at once, or at any later time.
_LENDS_MEMORY = {Tensor.data_ptr}
SHARES_MEMORY = {Tensor.data.__get__, Tensor.data.__set__, Tensor.numpy, Tensor.__array__}  # type: ignore[attr-defined]
SHARES_MEMORY |= {Tensor.storage, Tensor.untyped_storage, Tensor.__dlpack__}
SHARES_MEMORY |= set(spellings("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"))
SHARES_MEMORY |= set(spellings("detach"))  # `set_`, which no mode sees, can make an alias of it
GRADIENT = Tensor.grad.__get__  # type: ignore[union-attr]
WATCHES = {Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__}  # type: ignore[union-attr]
SPECIAL = BACKWARD_CALLS | WATCHES | _LENDS_MEMORY | SHARES_MEMORY | {GRADIENT}
NEVER_REPLACED = QUERIES | SPECIAL
# Through an alias that `set_` has made, these leave the original's version as it was.
WRITES = {Tensor.__setitem__, *spellings(*filter(is_in_place, dir(Tensor)))}
WRITES |= {getattr(torch, x) for x in dir(torch) if x.startswith("_foreach_") and x.endswith("_")}
