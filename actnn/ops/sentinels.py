"""Follows the stand-ins of masks, such as -1e9 and -inf, from operator to operator.

One of them would swamp the range of its group, and values cannot be read without waiting for the
device. So they are inferred from the calls that put them in.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from actnn.ops.call import is_number
from actnn.ops.registry import spellings
from actnn.ops.watcher import tensors_in
from actnn.store.values import Sentinels, Values
from actnn.store.weights import is_parameter
from actnn.torch_internals import is_ordinary

_LEAST_SENTINEL = 1000


def _functions(names: str) -> set[Any]:
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    return set(spellings(*(form.format(name) for name in names.split() for form in forms)))


_SUMS = _functions("add sub rsub baddbmm")
# They write one of their arguments into the result. A constant tensor there may be a mask.
_WRITES = _SUMS | _functions("where masked_fill setitem fill fill_diagonal index_fill")
_TAKES_A_NUMBER = _WRITES | _functions("mul pad full full_like new_full")
# Their results are bounded, or mix so many elements that a sentinel would have ruined them anyway.
_STOPS = _functions(
    "linear matmul mm bmm addmm einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d batch_norm group_norm instance_norm layer_norm rms_norm softmax sigmoid tanh "
    "exp sin cos scaled_dot_product_attention cross_entropy embedding"
)


def _written(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    return args[-1:] if function is Tensor.__setitem__ else [*args, *kwargs.values()]


def follow(
    values: Values,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
    is_active: Callable[[Tensor], bool] = attrgetter("requires_grad"),
) -> None:
    """Marks the result of a call that has just run. An active tensor will get a gradient."""
    takes_a_number = function in _TAKES_A_NUMBER
    if function in _STOPS or not (takes_a_number or values.has_sentinels()):
        return
    has_large_number = has_constant = False
    for each in _written(function, args, kwargs) if takes_a_number else ():
        if is_number(each):
            has_large_number |= bool(abs(each) >= _LEAST_SENTINEL)
        elif function in _WRITES:
            has_constant = has_constant or _is_constant(each, is_active)
    if not (has_large_number or has_constant or values.has_sentinels()):
        return
    given = tensors_in([*args, *kwargs.values()])
    inputs = [x for x in given if x.is_floating_point() and is_ordinary(x)]
    level = max(map(values.sentinels, inputs), default=Sentinels.NO)
    if not (level or has_large_number or has_constant):
        return
    if not (results := tensors_in([args[0] if function is Tensor.__setitem__ else result])):
        return
    if level == Sentinels.PERHAPS and function in _SUMS:
        size = results[0].numel()
        if sum(is_active(x) and x.numel() == size for x in inputs) > 1:
            level = Sentinels.NO  # a residual stream: or a position table would mark all of it
    if has_large_number:
        level = Sentinels.YES
    elif has_constant and is_active(results[0]):
        level = max(level, Sentinels.PERHAPS)
    if level != Sentinels.NO:
        for x in results:
            if x.is_floating_point() and is_ordinary(x):
                values.mark_sentinels(x, level)


def _is_constant(x: object, is_active: Callable[[Tensor], bool]) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and not (is_active(x) or is_parameter(x))
