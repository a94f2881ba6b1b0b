"""Tells a head from a hidden layer, and gives a stand-in for its result."""

from __future__ import annotations

import operator
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from actnn._torch.autograd import base_of, node_number
from actnn._torch.dispatch import is_fake, is_ordinary, subclasses_are_asked, torch_functions_off
from actnn._torch.modules import running_modules
from actnn.codec.autocast import has_autocast
from actnn.codec.geometry import geometry_of
from actnn.codec.layout import DTYPES
from actnn.rules.registry import spellings
from actnn.rules.rerun import autocast_type
from actnn.run.checkpoint_runs import LAYERS
from actnn.run.controller import Controller
from actnn.run.logits import elementwise, losses  # noqa: F401  (registers the handlers)
from actnn.run.logits.backward import backward_bytes, head_backward
from actnn.run.logits.following import attached
from actnn.run.logits.head import Head
from actnn.run.logits.matrices import Product
from actnn.run.logits.places import Place
from actnn.run.logits.stand_ins import StandIn, computing
from actnn.run.peak import tracer
from actnn.run.step import Step
from actnn.run.weights import initialized, is_parameter
from actnn.saved.reading import history_of

_PRODUCTS = {*spellings("matmul", "__matmul__", "mm")}
READERS = _PRODUCTS | LAYERS  # which may be a head, or show that an earlier layer was none
_LEAST_CLASSES, _LEAST_LOGITS = 256, 2**15
_MOST_DOUBTED, _MOST_NODES = 8, 64
_HIDDEN = "a hidden layer, first taken for a head"


class Linear(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None


def widest_hidden_layer(model: nn.Module) -> int:
    """As far as its weights tell: what one of them takes in, another layer has made."""
    shapes = [
        x.shape for x in initialized(model.parameters()) if x.dim() >= 2 and x.is_floating_point()
    ]
    widest, outputs, hidden = max((x[0] for x in shapes), default=0), set(), 0
    for shape in shapes:  # an autoencoder takes in its widest before it makes it
        if shape[1] < widest or shape[1] in outputs:
            hidden = max(hidden, shape[1])
        outputs.add(shape[0])
    return hidden


def _as_linear(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Linear | None:
    if func is F.linear:
        return Linear(*args, **kwargs)
    other = args[1] if func in _PRODUCTS and len(args) == 2 and not kwargs else None
    is_weight = isinstance(other, Tensor) and other.dim() == 2 and is_parameter(other)
    return Linear(args[0], args[1].t()) if is_weight else None


def _is_known(x: Tensor) -> bool:
    """Not quantized, and not sharded by FSDP1, ZeRO-3 or tensor parallelism."""
    is_plain = is_ordinary(x) and (type(base_of(x)) in (Tensor, nn.Parameter) or is_fake(x))
    return is_plain and x.dtype in DTYPES and not (hasattr(x, "ds_id") or x.is_inference())


def _may_be_freed() -> bool:
    """FSDP2 frees a module's weights when it returns, and the loss may come after that."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(x, fsdp.FSDPModule) for x in running_modules())


def _copy_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    """With its strides, on which PyTorch's choice of kernel depends."""
    return (
        x.to(dtype) if x.dtype is not dtype else x.new_empty_strided(x.shape, x.stride()).copy_(x)
    )


def _follows(x: Tensor, number: int) -> bool:
    """Whether `x` was made of the result of that node, a few operators ago."""
    pending = deque([x.grad_fn])
    for _ in range(_MOST_NODES):
        if not pending:
            break
        if (node := pending.popleft()) is not None and not hasattr(node, "variable"):
            if node_number(node) == number:
                return True
            if node_number(node) > number:
                pending += (each for each, _ in node.next_functions)
    return False


def _is_wide(classes: int, depth: int, controller: Controller) -> bool:
    return classes > max(depth, controller.widest_hidden) and classes >= _LEAST_CLASSES


def may_be_head(func: Any, shapes: Sequence[Sequence[int]], controller: Controller) -> bool:
    """By the shapes of a call's tensors alone."""
    is_product = func in _PRODUCTS or func is operator.matmul
    if len(shapes) < 2 or len(shapes[1]) != 2 or not (func is F.linear or is_product):
        return False
    classes, depth = shapes[1][::-1] if is_product else shapes[1]
    return _is_wide(classes, depth, controller)


class HeadFinder:
    """A head is wider than every hidden layer. A wrong guess costs one step a little memory."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._latest: deque[tuple[weakref.ref[Head], int]] = deque(maxlen=_MOST_DOUBTED)

    def head_in(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Linear | None:
        if self._latest and func in LAYERS and args:
            self._learn_from(args[0])
        # Inside a subclass's own handler, the result would be converted to that subclass.
        if not subclasses_are_asked() or (call := _as_linear(func, args, kwargs)) is None:
            return None
        x, weight, bias = call
        if weight.dim() != 2 or x.dim() < 2 or x.is_nested or x.shape[-1] != weight.shape[1]:
            return None
        classes, depth = weight.shape
        if not _is_wide(classes, depth, self._controller):
            return None
        tensors = [each for each in call if each is not None]
        is_usual = (
            all(_is_known(each) and each.device == x.device for each in tensors)
            and (has_autocast(x.device) or all(each.dtype is x.dtype for each in tensors))
            and (bias is None or bias.shape == (classes,))
            and not geometry_of(x).overlaps
        )
        is_large = x.numel() * classes >= _LEAST_LOGITS * depth > 0
        return call if is_usual and is_large and any(x.requires_grad for x in tensors) else None

    def stand_in(self, call: Linear, step: Step, module: str) -> StandIn:
        x, weight, bias = call
        dtype = autocast_type(x.device) or x.dtype
        with torch_functions_off():
            with computing(x.device):
                if _may_be_freed():
                    weight, bias = weight.clone(), None if bias is None else bias.clone()
                head = Head(_copy_of(x, dtype), weight, bias, step, module)
            if weight is not call.weight:
                step.usage.hold(weight, weight.nbytes, head.row)
            place = Place(head.height, None, x.shape[:-1], x.dim() - 1)
            backward = partial(head_backward, head, place, history_of(x), call.weight)
            inputs = [each for each in call if each is not None]
            if (tracing := tracer.thread.tracer) is not None:
                tracing.note_head(inputs, head.height * head.width, backward_bytes(head, inputs))
            out = attached(StandIn.of(Product(head), place), backward, *inputs)
            assert out.grad_fn is not None
            self._latest.append((weakref.ref(head), node_number(out.grad_fn)))
        step.keep_within_budget()
        return out

    def _learn_from(self, x: Tensor) -> None:
        """A result that another layer takes in was no logits, unless a softmax came first."""
        for reference, number in [*self._latest]:
            if (head := reference()) is not None and not head.has_softmax and _follows(x, number):
                self._latest.remove((reference, number))
                self._controller.widest_hidden = max(self._controller.widest_hidden, head.width)
                head.step.usage.heads.remove(head.row)
                head.row.kept, head.row.bits = "exact", 8 * head.x.element_size()
                for row in (head.row, *head.whole_rows):
                    row.reason = _HIDDEN
