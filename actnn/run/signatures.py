"""The signature of a call, which is all that its rule may depend on, and the rule for one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor, nn

from actnn._torch.dispatch import ORDINARY_TYPES
from actnn.codec.layout import DTYPES
from actnn.rules.registry import Registered
from actnn.rules.rule import Operand, Rule, Setting
from actnn.run.nodes import tensors_in
from actnn.tape import LEAST_ELEMENTS

# With the strides, what a signature has of a tensor.
facts_of = attrgetter("shape", "dtype", "requires_grad", "device", "layout")
Getter = Callable[[Sequence[Any]], Any]
# NumPy's keywords, which PyTorch's parser takes for its own.
ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input"}
ALIASES["x2"] = "other"


def getter(positions: Sequence[int]) -> Getter:
    """Gives those items of a tuple, as a tuple, and runs no Python for it."""
    if len(positions) > 1:
        return itemgetter(*positions)
    first = positions[0] if positions else 0
    return itemgetter(slice(first, first + len(positions) or None) if positions else slice(0))


class Pattern:
    """The types of a call's arguments."""

    def __init__(self, *types: type) -> None:
        places = [at for at, kind in enumerate(types) if issubclass(kind, Tensor)]
        kinds = [types[at] for at in places]
        self.tensors = getter(places)
        self.others = getter([at for at in range(len(types)) if at not in places])
        self.has_lists = any(issubclass(kind, list) for kind in types)
        self.has_subclass = not set(kinds) <= ORDINARY_TYPES
        self.has_stand_ins = not set(kinds) <= {Tensor, nn.Parameter}
        # Those that decide whether the call is small; none if it never counts as such.
        plain = [at for at in places if types[at] is Tensor]
        self.activations = () if self.has_stand_ins else tuple(plain)


pattern_of = functools.lru_cache(maxsize=1024)(Pattern)


def flattened(things: Iterable[Any]) -> tuple[Any, ...]:
    """With each list or tuple spread out behind its length."""
    flat: list[Any] = []
    for each in things:
        flat += (f"{len(each)} of", *flattened(each)) if isinstance(each, (list, tuple)) else [each]
    return tuple(flat)


def _described(x: Any, operands: Iterator[Operand]) -> Any:
    if isinstance(x, Tensor):
        return next(operands)
    if isinstance(x, (list, tuple)):  # as a tuple, since the caller may reuse a list
        return tuple(_described(each, operands) for each in x)
    return x


def _why_no_rule_applies(operands: Sequence[Operand], takes_sparse: bool) -> str:
    for x in operands:
        if x.is_sparse and not takes_sparse:
            return "beside a tensor that is sparse"
        if x.dtype not in DTYPES and (x.dtype.is_complex or (x.dtype.is_floating_point and x.ndim)):
            return f"beside {str(x.dtype).removeprefix('torch.')}"
        if x.device.type == "meta":
            return "on the meta device"
    is_small = all(x.numel < LEAST_ELEMENTS for x in operands)
    return "small" if is_small or any(x.numel == 0 for x in operands) else ""


def _takes_tensor_for_number(
    registered: Registered, rule: Rule, args: Sequence[Any], options: dict[str, Any]
) -> bool:
    """As in `eps=torch.tensor(1e-5)`. Its value is no part of the signature."""
    declared = registered.parameters
    return any(
        "Operand" not in declared.parameters[name].annotation and _has_operand(value)
        for name, value in declared.bind(rule, *args, **options).arguments.items()
    )


def _has_operand(x: Any) -> bool:
    if isinstance(x, (tuple, dict)):
        return any(map(_has_operand, x.values() if isinstance(x, dict) else x))
    return isinstance(x, Operand)


def rule_for_call(
    registered: Registered,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Sequence[Tensor],
    setting: Setting,
) -> Rule | None:
    """None if tensors stand where the signature has not looked for any, as in a tuple of sizes."""
    if len(tensors_in([*args, *kwargs.values()])) != len(tensors):
        return None
    if not any(x.requires_grad for x in tensors):
        return Rule(function, (), setting)
    operands = [Operand(position, x) for position, x in enumerate(tensors)]
    rule = Rule(function, operands, setting)
    if reason := _why_no_rule_applies(operands, registered.takes_sparse):
        rule.left_because = reason
        return rule
    # As in x * x. The signature tells whether the first and the last are one tensor.
    each = iter([*operands[:-1], operands[0] if tensors[0] is tensors[-1] else operands[-1]])
    given, named = _described(args, each), _described([*kwargs.values()], each)
    options = {ALIASES.get(name, name): x for name, x in zip(kwargs, named, strict=True)}
    if options.get("out") is None:
        options.pop("out", None)
    try:
        if "out" in options or _takes_tensor_for_number(registered, rule, given, options):
            return rule
        registered.function(rule, *given, **options)
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RuntimeError):
        # Arguments that the rule lacks, or that PyTorch is about to refuse.
        return Rule(function, operands, setting)
    rule.finish()
    return rule
