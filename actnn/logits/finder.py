"""Tells a head from a hidden layer, and defers its product."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from actnn._torch import features, subclasses
from actnn._torch.autograd import base_of
from actnn._torch.dispatch import subclasses_are_asked, torch_functions_off
from actnn._torch.modules import running_modules
from actnn._torch.subclasses import is_plain
from actnn.logits.formulas import Formula
from actnn.logits.head import DeferredLinear, Product, working_bytes
from actnn.logits.host import Host
from actnn.logits.sweeps import computing
from actnn.logits.tensor import FUNCTIONS, KEPT, LazyLogits

READERS = frozenset({F.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm})

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_LEAST_CLASSES, _LEAST_LOGITS = 256, 2**15
_LEAST_TOKENS_WITHOUT_GRAD = 64
_MOST_NODES = 64  # between a layer that was taken for a head and the next layer
_WIDTH = "actnn.logits.width"  # marks a head's node in its metadata


def widest_hidden_layer(model: nn.Module) -> int:
    """Estimate it from the weights: what one of them takes in, another layer has made."""
    weights = [x for x in model.parameters() if not nn.parameter.is_lazy(x)]
    shapes = [x.shape[:2] for x in weights if x.dim() >= 2 and x.is_floating_point()]
    most_outputs, made, widest = max((n for n, _ in shapes), default=0), set(), 0
    for outputs, inputs in shapes:
        # An autoencoder takes in its widest size before it makes it, so that one is not hidden.
        if inputs < most_outputs or inputs in made:
            widest = max(widest, inputs)
        made.add(outputs)
    return widest


def _operands(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the input, weight and bias of a call that is a linear layer, or else None."""
    if func is F.linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | dict(kwargs)
        return given["input"], given["weight"], given.get("bias")
    if len(args) != 2 or kwargs or not isinstance(args[1], Tensor) or args[1].dim() != 2:
        return None
    return (args[0], args[1].t(), None) if isinstance(base_of(args[1]), nn.Parameter) else None


def _result_type(x: Tensor, parameters: list[Tensor]) -> torch.dtype | None:
    """Return None if a tensor is quantized, or sharded by FSDP1, ZeRO-3 or tensor parallelism."""
    for each in x, *parameters:
        is_usual = is_plain(each) and is_plain(base_of(each)) and not hasattr(each, "ds_id")
        if not is_usual or each.dtype not in _DTYPES or each.device != x.device or each.is_meta:
            return None
    kind = x.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype if all(each.dtype is x.dtype for each in parameters) else None


def _may_be_freed() -> bool:
    """FSDP2 frees a module's weights when it returns, and the loss may come after that."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(x, fsdp.FSDPModule) for x in running_modules())


def _is_generating(x: Tensor) -> bool:
    """A decoding step has one token for each sequence, or few tokens in all."""
    is_one_step = x.dim() > 2 and x.shape[-2] == 1
    return is_one_step or x.numel() < _LEAST_TOKENS_WITHOUT_GRAD * x.shape[-1]


def _products_in(x: LazyLogits) -> list[Product]:
    content = x.memory.content
    formulas = content.walk() if isinstance(content, Formula) else ()
    return [each for each in formulas if isinstance(each, Product)]


def _fed_to_a_layer(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A result that another layer takes in was hidden, unless a softmax came first."""
    x = args[0] if args else None
    if isinstance(x, LazyLogits) and getattr(x.memory.content, "is_separable", False):
        for product in _products_in(x):
            product.on_hidden()
    return NotImplemented


FUNCTIONS.update(dict.fromkeys(READERS, _fed_to_a_layer))


class HeadFinder:
    """Takes a linear layer for a head if it is wider than every hidden layer.

    A wrong guess costs one pass some time, and raises `widest_hidden` so that it is not repeated.
    """

    def __init__(self, widest_hidden: int) -> None:
        self.widest_hidden = widest_hidden
        self._products: weakref.WeakSet[Product] = weakref.WeakSet()
        self._has_deferred = False

    def __reduce__(self) -> tuple[Any, ...]:
        return HeadFinder, (self.widest_hidden,)

    def begin_pass(self) -> None:
        """Free what earlier logits hold. See Note [Reading logits late] in head.py."""
        self._has_deferred = False
        if spent := [each for each in self._products if each.is_spent]:
            kept = {product for x in [*KEPT.values()] for product in _products_in(x)}
            for product in spent:
                with computing(product.device):
                    if product in kept:
                        product.keep()
                    else:
                        product.expire()
                self._products.discard(product)

    def defer(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], host: Host
    ) -> Tensor | None:
        """Return lazy logits for a call of one of `READERS`, or None if it is not a head's."""
        # Inside a subclass's own handler, the result would be converted to that subclass.
        if not (features.is_on(features.LAZY_LOGITS) and subclasses_are_asked()):
            return None
        with torch_functions_off():
            if (operands := _operands(func, args, kwargs)) is None:
                return None
            x, weight, bias = operands
            if self._has_deferred:
                self._learn_from(x)
            if not self._has_shape_of_head(x, weight, bias):
                return None
            parameters = [weight] if bias is None else [weight, bias]
            has_grad = torch.is_grad_enabled() and any(y.requires_grad for y in (x, *parameters))
            if not has_grad and _is_generating(x):
                return None
            # A Function's forward may hand the result to a kernel of its own.
            if subclasses.is_inside_function() or subclasses.needs_plain_graph():
                return None
            dtype = _result_type(x, parameters)
            return None if dtype is None else self._deferred(x, weight, bias, dtype, host)

    def _has_shape_of_head(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        if weight.dim() != 2 or x.dim() < 2 or x.is_nested:
            return False
        classes, depth = weight.shape
        return (
            classes > max(depth, self.widest_hidden, _LEAST_CLASSES - 1)
            and x.shape[-1] == depth
            and x.numel() * classes >= _LEAST_LOGITS * depth > 0
            and (bias is None or bias.shape == (classes,))
        )

    def _deferred(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, host: Host
    ) -> Tensor:
        # These are copies, since the model may overwrite its tensors before the logits are read.
        x = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
        bias = None if bias is None else bias.to(dtype, copy=True)
        if is_copied := _may_be_freed():
            weight = weight.clone()
        product = Product(x, weight, bias, host)
        product.on_hidden = functools.partial(self._widen, product.width)
        logits = cast(Tensor, DeferredLinear.apply(x, weight, bias, product, host))
        has_grad = logits.grad_fn is not None
        needs = has_grad and x.requires_grad, has_grad and weight.requires_grad
        held = x.nbytes + is_copied * weight.nbytes
        working = working_bytes(product, needs, host)
        if logits.grad_fn is not None:
            cast(Any, logits.grad_fn.metadata)[_WIDTH] = product.width
            self._products.add(product)
            self._has_deferred = True
        elif product.is_at_risk:  # no backward pass will tell when the weight is about to change
            held += min(x.shape[-1], product.height) * product.width * dtype.itemsize
            with computing(x.device):
                product.keep()
        host.note_head(tuple(logits.shape), held, *working)
        return logits

    def _widen(self, width: int) -> None:
        self.widest_hidden = max(self.widest_hidden, width)

    def _learn_from(self, x: Tensor) -> None:
        """Look for a supposed head behind a layer's input, which something has made whole."""
        pending: deque[Any] = deque([x.grad_fn])
        for _ in range(_MOST_NODES):
            node = pending.popleft() if pending else None
            if node is not None and "Softmax" not in node.name():
                self._widen(node.metadata.get(_WIDTH, 0))
                pending += (each for each, _ in node.next_functions if each is not None)
