"""For operators with no rule of their own: one whose kernels all bear noise is run again.

The call is traced once for each signature, on tensors that have no memory. So a composite such as
`F.normalize` is judged by what it is made of, and not by its name.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import resolve_name

from actnn._torch.compiler import hint, never_compiled
from actnn._torch.dispatch import DispatchMode, kernel_name, without_dispatch_modes
from actnn.rules import hazards, styles
from actnn.rules.registry import Registered
from actnn.rules.rerun import Blank, replace_by_rerun
from actnn.rules.rule import Operand, Rule, is_in_place
from actnn.rules.squares import SHORTEST_ROW
from actnn.saved.derived import Recipe
from actnn.tape import Kind, Need

NO_RULE = "no rule"
# No subtraction: the difference of two close values would be all noise.
_POLYNOMIAL = {"mul", "addcmul", "add", "neg", "clone", "to_copy", "sum", "mean"}
_CURVED = {"tanh", "sigmoid", "log_sigmoid_forward", "atan", "asinh", "erf", "erfc"}
_RESHAPING = {"sum", "mean", "view", "unsqueeze", "squeeze", "permute", "transpose", "slice"}
_FOLLOWS_A_NORM = {"clamp", "clamp_min", "div", "reciprocal", "sqrt", "rsqrt", "pow"}


class _Judge(DispatchMode):
    """Raises before any kernel whose backward noise could mislead, so none with an effect runs."""

    def __init__(self, lossy: Sequence[Tensor]) -> None:
        super().__init__()
        self._operands, self._noisy = lossy, {x.untyped_storage() for x in lossy}
        self.norm_dims: dict[int, tuple[int, ...]] = {}  # by the id of an operand
        self.names: list[str] = []

    def _is_noisy(self, x: object) -> bool:
        return isinstance(x, Tensor) and x.untyped_storage() in self._noisy

    def _takes_norm(self, x: Tensor, order: float = 2, dim: Any = None, *_: Any) -> bool:
        """Its error is small beside itself, if each row is packed to its own size."""
        dims = tuple(dim or range(x.dim()))
        is_long = math.prod(x.shape[each] for each in dims) >= SHORTEST_ROW
        is_operand = any(x is each for each in self._operands)
        return (
            order == 2 and is_long and is_operand and self.norm_dims.setdefault(id(x), dims) == dims
        )

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, noisy = kernel_name(func), [*map(self._is_noisy, args)]
        is_norm = name == "linalg_vector_norm" and self._takes_norm(*args)
        if not (
            func.is_view
            or is_norm
            or name in _POLYNOMIAL | _CURVED
            or (name in _FOLLOWS_A_NORM and not any(noisy))
            or (name == "div" and not (noisy[1] or kwargs))
        ) or (kwargs and kwargs.get("device")):
            raise NotImplementedError(name)
        if name != "detach":
            self.names.append(name)
        out = func(*args, **kwargs or {})
        if any(noisy) and not is_norm:
            results = out if isinstance(out, (tuple, list)) else [out]
            self._noisy.update(x.untyped_storage() for x in results)
        return out


def _filled(thing: Any, tensors: dict[int, Tensor]) -> Any:
    if isinstance(thing, tuple):
        return tuple(_filled(each, tensors) for each in thing)
    return tensors[thing.position] if isinstance(thing, Operand) else thing


def _call(
    function: Callable[..., Any],
    args: Any,
    options: dict[str, Any],
    order: Sequence[Operand],
    *given: Tensor,
) -> Any:
    tensors = {operand.position: x for operand, x in zip(order, given, strict=True)}
    named = {name: _filled(each, tensors) for name, each in options.items()}
    return function(*_filled(args, tensors), **named)


def _stand_in(x: Operand) -> Tensor:
    shape = [*map(hint, x.shape)]
    return torch.empty(shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)


def _smooth(rule: Rule, *args: Operand | object, **options: Operand | object) -> None:
    rule.left_because = NO_RULE
    given = (x for x in (*args, *options.values()) if isinstance(x, Operand))
    operands = sorted(dict.fromkeys(given), key=lambda x: (-hint(x.numel), not x.requires_grad))
    lossy = [
        x
        for x in operands
        if x.is_packable and x.requires_grad and hint(x.numel) == hint(operands[0].numel)
    ]
    if not lossy:
        return
    function, saved = partial(_call, rule.function, args, options, operands), list[Tensor]()
    try:
        with without_dispatch_modes():
            stand_ins = {x: _stand_in(x) for x in operands}
            judge = _Judge([stand_ins[x] for x in lossy])
            with saved_tensors_hooks(lambda x: saved.append(x), Tensor.detach), judge:
                out = function(*stand_ins.values())
    except (RuntimeError, TypeError, ValueError, LookupError):
        return
    held = {x.untyped_storage() for x in saved}
    read = [x for x in operands if stand_ins[x].untyped_storage() in held]
    if len(read) < len(held):  # it keeps something of its own making
        read = operands
    is_worth_it = sum(stand_ins[x].nbytes for x in read) <= sum(each.nbytes() for each in held)
    is_curved = not _CURVED.isdisjoint(judge.names)
    if not (isinstance(out, Tensor) and is_worth_it and {*lossy} & {*read}):
        return
    if is_curved and (len(lossy) > 1 or lossy[0].position or rule.setting.is_careful):
        rule.left_because = hazards.OUTLIERS if rule.setting.is_careful else NO_RULE
        return
    dims = {x: judge.norm_dims.get(id(stand_ins[x]), ()) for x in lossy}
    _run_again(rule, function, operands, read, dims)
    rule.kind, rule.is_elementwise = Kind.CURVED if is_curved else Kind.PRODUCT, True
    rule.hazard = hazards.has_outliers if is_curved else None
    if out.shape == stand_ins[operands[0]].shape and _RESHAPING.isdisjoint(judge.names):
        whole = {dim % x.ndim - x.ndim for x, each in dims.items() for dim in each}
        recipe = Recipe(function, False, tuple(whole), passes=len(judge.names))
        needs = (Need.STORED if x in dims and x in read else Need.SMALL for x in operands)
        rule.derive(recipe, *zip(operands, needs, strict=True))


def _run_again(
    rule: Rule,
    function: Callable[..., Tensor],
    operands: Sequence[Operand],
    read: Sequence[Operand],
    lossy: dict[Operand, tuple[int, ...]],
) -> None:
    """`lossy` has the dimensions over which a norm is taken."""
    reads: dict[Operand, int | Blank] = {}
    deciding = []
    for x in operands:
        if x not in read:
            reads[x] = Blank.like(x)
        elif x not in lossy:
            reads[x] = rule.exact(x, "a broadcast or constant factor")
        else:
            style = styles.normalized_rows(x.geometry, lossy[x]) if lossy[x] else styles.by_rank
            deciding.append(number := rule.lossy(x, style, is_elementwise=True))
            reads[x] = number
    replace_by_rerun(rule, function, *reads.items(), needs_one_of=deciding)


SMOOTH = Registered(_smooth, False, True, inspect.signature(_smooth))


@functools.lru_cache(maxsize=4096)
def is_torch_operator(function: Any) -> bool:
    """Whether it is one of torch's own operators, and leaves its operands alone."""
    name = getattr(function, "__name__", "__")
    is_special = name.startswith("__") or is_in_place(name)
    return not is_special and (resolve_name(function) or "").startswith("torch.")
