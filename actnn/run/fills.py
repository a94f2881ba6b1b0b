"""Follows the fills of masks, such as -1e9 and -inf, from operator to operator.

One of them would swamp the range of its group, and values cannot be read without waiting for the
device. So they are inferred from the calls that put them in.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any
from weakref import ref

from torch import Tensor, nn

from actnn._torch.dispatch import is_ordinary
from actnn.rules.registry import spellings
from actnn.rules.rule import is_number
from actnn.run.activations import ByStorage
from actnn.run.nodes import tensors_in
from actnn.run.weights import is_parameter
from actnn.tape import Fills

_LEAST_FILL = 1000


def _functions(names: str) -> set[Any]:
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    return set(spellings(*(form.format(name) for name in names.split() for form in forms)))


_SUMS = _functions("add sub rsub baddbmm")
# They write one of their arguments into the result. A constant tensor there may be a mask.
_WRITES = _SUMS | _functions("where masked_fill setitem fill fill_diagonal index_fill")
TAKES_A_NUMBER = _WRITES | _functions("mul pad full full_like new_full")
# Their results are bounded, or mix so many elements that a fill would have ruined them anyway.
STOPS = _functions(
    "linear matmul mm bmm addmm einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d batch_norm group_norm instance_norm layer_norm rms_norm softmax sigmoid tanh "
    "exp sin cos scaled_dot_product_attention cross_entropy embedding"
)


def _written(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    return args[-1:] if function is Tensor.__setitem__ else [*args, *kwargs.values()]


def _has_large_number(written: Sequence[Any]) -> bool:
    return any(is_number(each) and abs(each) >= _LEAST_FILL for each in written)


def may_add_fills(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """For any call with this signature."""
    if function not in TAKES_A_NUMBER:
        return False
    written = _written(function, args, kwargs)
    constants = (x for x in tensors_in(written) if not (x.requires_grad or type(x) is nn.Parameter))
    has_constant = function in _WRITES and any(x.is_floating_point() for x in constants)
    return has_constant or _has_large_number(written)


def _is_constant(x: object, is_active: Callable[[Tensor], bool]) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and not (is_active(x) or is_parameter(x))


class FillTracker(ByStorage):
    """The storages that may hold fills."""

    def of(self, x: Tensor) -> Fills:
        level: Fills = self.get(ref(x.untyped_storage()), Fills.NO)
        return level

    def among(self, tensors: Sequence[Tensor]) -> bool:
        try:
            return not self.keys().isdisjoint(map(ref, map(Tensor.untyped_storage, tensors)))
        except RuntimeError:  # one has no storage
            return True

    def mark(self, x: Tensor, level: Fills) -> None:
        self.put(x.untyped_storage(), max(level, self.of(x)))

    def follow(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        is_active: Callable[[Tensor], bool] = attrgetter("requires_grad"),
    ) -> None:
        """Marks the result of a call that has just run. An active tensor will get a gradient."""
        if function in STOPS:
            return
        written = _written(function, args, kwargs) if function in TAKES_A_NUMBER else ()
        has_large_number = _has_large_number(written)
        has_constant = function in _WRITES and any(_is_constant(x, is_active) for x in written)
        if not (has_large_number or has_constant or self):
            return
        given = tensors_in([*args, *kwargs.values()])
        inputs = [x for x in given if x.is_floating_point() and is_ordinary(x)]
        level = max(map(self.of, inputs), default=Fills.NO)
        if not (level or has_large_number or has_constant):
            return
        if not (results := tensors_in([args[0] if function is Tensor.__setitem__ else result])):
            return
        if level == Fills.PERHAPS and function in _SUMS:
            size = results[0].numel()
            if sum(is_active(x) and x.numel() == size for x in inputs) > 1:
                level = Fills.NO  # a residual stream: or a position table would mark all of it
        if has_large_number:
            level = Fills.YES
        elif has_constant and is_active(results[0]):
            level = max(level, Fills.PERHAPS)
        for x in results if level else ():
            if x.is_floating_point() and is_ordinary(x):
                self.mark(x, level)
