"""The torch function mode that is on while a scope is open and no traced block is running."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from actnn import logits
from actnn._torch.autograd import (
    next_node_number,
    top_saved_tensor_hooks,
    without_saved_tensor_hooks,
)
from actnn._torch.checkpoints import must_stand_down
from actnn._torch.compiler import is_users_compilation, never_compiled, notice_compilation
from actnn._torch.dispatch import awaits_subclass, is_ordinary
from actnn.eager.cross_entropy import cross_entropy
from actnn.eager.functions import WRAPPERS
from actnn.eager.keeper import Keeper
from actnn.eager.nodes import Origin
from actnn.runtime import storages
from actnn.runtime.offers import Offer
from actnn.runtime.tensors import tensors_in

REPLACEMENTS: dict[Any, Callable[..., Any]] = {}  # what `register_rule` has added
_GRAD = vars(Tensor.__base__)["grad"].__get__
_DROPOUTS = F.dropout, torch.dropout
_WRITERS = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__set__"


@functools.lru_cache(maxsize=4096)
def _described(func: Any) -> tuple[str, bool]:
    """Return a function's name for the report, and whether it overwrites its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
    return name.strip("_"), is_in_place and name != "requires_grad_"


def before_writes(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Tell those who rely on memory that a call is about to overwrite. Return whether it writes."""
    if not (
        _described(func)[1] or (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None))
    ):
        return False
    for x in tensors_in([kwargs["out"]] if kwargs.get("out") is not None else args[:1]):
        if is_ordinary(x):
            storages.before_write(x)
    return True


class BetweenBlocks(TorchFunctionMode):
    """A mode of ours, which is off while a block is traced or runs from its graph."""


class EagerMode(BetweenBlocks):
    """Runs the wrappers, and shows the keeper every node.

    Args:
        keeper: returns the step's keeper, or None in a pass without gradients.
        defer_head: returns lazy logits for a call that is a head's, and otherwise None.
    """

    def __init__(
        self, keeper: Callable[[], Keeper | None], defer_head: Callable[..., Tensor | None] | None
    ) -> None:
        super().__init__()
        self._keeper, self._defer_head = keeper, defer_head
        self.waiting: list[Any] = []  # the nodes of Functions that have asked for packing

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if is_users_compilation():
                notice_compilation()
            # In torch 2.11, Dynamo cannot follow this method's call of `super()`.
            return (torch.unflatten if func is Tensor.unflatten else func)(*args, **kwargs)
        label = _described(func)[0]
        if label == "get" and func == _GRAD and (keeper := self._keeper()):
            keeper.before_reading_gradient(args[0])
        if label == "get":
            return func(*args, **kwargs)
        if types and awaits_subclass(types):
            return NotImplemented
        self.flush()
        is_masking = (label == "relu" or func in _DROPOUTS) and args and is_ordinary(args[0])
        offer = Offer.of(args[0]) if is_masking else None  # before a write in place voids it
        is_in_place = before_writes(func, args, kwargs)
        if (
            self._defer_head
            and func in logits.READERS
            and (lazy := self._defer_head(func, args, kwargs)) is not None
        ):
            return lazy
        if not torch.is_grad_enabled() or must_stand_down() or (keeper := self._keeper()) is None:
            return func(*args, **kwargs)
        first, hooks = next_node_number(), top_saved_tensor_hooks(False)
        with without_saved_tensor_hooks(hooks):
            result = self._replacement(keeper, func, args, kwargs)
            result = func(*args, **kwargs) if result is None else result
            if next_node_number() != first:
                operands = () if is_in_place else tuple(tensors_in(args))
                rate = (
                    kwargs.get("p", args[1] if len(args) > 1 else None)
                    if func in _DROPOUTS
                    else None
                )
                ends = tensors_in([args[0] if result is None and args else result])
                origin = Origin(label, operands, rate, hooks, ends[0] if ends else None, offer)
                keeper.catch_up([x.grad_fn for x in ends], origin, first)
        return result

    def _replacement(self, keeper: Keeper, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if (
            not (func in WRAPPERS or func is F.cross_entropy or func in REPLACEMENTS)
            or keeper.locate()[1]
        ):
            return None
        is_ruled = func in REPLACEMENTS and any(x.requires_grad for x in tensors_in([args, kwargs]))
        if is_ruled and (result := REPLACEMENTS[func](*args, **kwargs)) is not None:
            return result
        if func is F.cross_entropy:
            return cross_entropy(keeper, *args, **kwargs)
        # If nothing is packed, the next layer keeps a ReLU's result, and a mask would come on top.
        is_useless = keeper.step.controller.is_exact and "relu" in _described(func)[0]
        return WRAPPERS[func](*args, **kwargs) if func in WRAPPERS and not is_useless else None

    def flush(self) -> None:
        """Pack for the Functions that have returned. Until then their nodes have saved nothing."""
        if self.waiting and torch.is_grad_enabled() and (keeper := self._keeper()):
            nodes, self.waiting = self.waiting, []
            keeper.catch_up(nodes)
