"""What the eager path can tell from an autograd node: its operator, and what is safe to pack."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch import autograd
from actnn._torch.autograd import Hooks, function_of, saved_argument
from actnn._torch.modules import running_weights
from actnn.codec.format import NO_VECTORS
from actnn.graph import Spec
from actnn.rules.conditioning import LEAST_SAMPLE, is_by_long_rows
from actnn.rules.styles import Statistics
from actnn.rules.table import (
    Rule,
    Style,
    has_smooth_slope,
    rule_for,
)
from actnn.runtime.offers import Offer
from actnn.runtime.step import Step
from actnn.runtime.storages import notes_of
from actnn.runtime.weights import is_weight

MAGNIFIED = "a later operator could magnify its noise"


class Origin(NamedTuple):
    """The call that has made some nodes."""

    label: str = ""
    operands: tuple[Tensor, ...] = ()  # none if it has overwritten the first
    drop_rate: float | None = None
    hooks: Hooks | None = None  # the user's, which were suspended so that we come first
    result: Tensor | None = None
    offer: Offer | None = None  # by which its first operand can be derived


@functools.cache
def _operator_of(kind: type) -> str:
    """Return the ATen name for one of PyTorch's node classes, such as GeluBackward0."""
    words = re.sub(r"(?<=\d)D", "d", re.sub(r"Backward\d*$", "", kind.__name__))
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", words).lower()
    is_private = hasattr(torch.ops.aten, f"_{name}") and (
        rule_for(f"_{name}") or not hasattr(torch.ops.aten, name)
    )
    return f"_{name}" if is_private else name


def dims_of(node: Node) -> list[int]:
    """Return the dimensions that a node's operator has reduced. Python gets them as unsigned."""
    dims = saved_argument(node, "dim", ())
    return [dim - 2**64 * (dim >= 2**63) for dim in ([dims] if type(dims) is int else dims or ())]


class SavingNode:
    """One new node, and the tensors that it has saved.

    Args:
        step: the running step.
        node: the node.
        origin: the call that has made it.
        module: the name of the module that is running.
    """

    def __init__(self, step: Step, node: Node, origin: Origin, module: str) -> None:
        self._step, self._node, self._origin, self._module = step, node, origin, module
        self._function: Any = function_of(node)
        self._tensors: dict[str, Tensor] = {}  # by their names in the operator's schema
        self.operator = (
            _operator_of(type(node))
            if self._function is None
            else getattr(self._function, "OPERATOR", "")
        )

    def is_square(self) -> bool:
        if self.operator == "pow":
            return bool(self._argument("exponent") == 2)
        return self.operator == "mul" and len({*self._node.next_functions}) == 1

    def _is_scaled(self) -> bool:
        """Whether it multiplies or divides by a smaller activation, such as a norm's statistic."""
        other = self._tensors.get("other")
        is_small = other is not None and 1 < other.numel() < autograd.result_numel(self._node)
        return is_small and other is not None and other.requires_grad and not is_weight(other)

    def _is_fixed_sparse_product(self) -> bool:
        """Whether it aggregates over a graph's edges, which need no gradient themselves."""
        is_product = self.operator.endswith("sparse_mm_reduce_impl")
        return is_product and self._node.next_functions[0][0] is None

    def is_summed_by(self, reader: Node) -> bool:
        if (
            _operator_of(type(reader)) not in ("mean", "sum")
            or reader.next_functions[0][0] is not self._node
        ):
            return False
        if (x := autograd.tensor_in(autograd.saved_slots(self._node)[0][1])) is None:
            return False
        dims = {dim % x.dim() for dim in dims_of(reader) or range(x.dim())}
        return is_by_long_rows(
            tuple(1 if dim in dims else size for dim, size in enumerate(x.shape)), Spec.of(x)
        )

    def _argument(self, name: str, default: Any = None) -> Any:
        return saved_argument(self._node, name, default)

    def _why_not_packed(self, name: str, x: Tensor, rule: Rule) -> str:
        if self._step.controller.is_exact:
            return "max_noise=0"
        if (
            is_weight(x)
            or ".parametrizations." in f".{self._module}."
            or (rule.is_product and self._stands_for_weight(x))
        ):
            return "a weight"
        if notes_of(x).counted_by is self._step.usage.token:
            return "another operator keeps it exact"
        if Spec.of(x).nbytes({}) > x.untyped_storage().nbytes():
            return "its windows overlap"
        if not has_smooth_slope(self.operator, self._argument):
            return "its reader needs it exact"
        if self.operator in ("mul", "div", "pow"):
            count, other = autograd.result_numel(self._node), self._tensors.get("other")
            if Spec.of(x).distinct < count:
                return "broadcast"
            if (
                other is not None
                and self._is_scaled()
                and not is_by_long_rows(other.shape, Spec.of(x))
            ):
                return MAGNIFIED
            if self.operator == "div" and other is not None and other.numel() == count:
                return MAGNIFIED
        if (
            rule.is_product
            and not x.requires_grad
            and any(y.requires_grad and not is_weight(y) for y in self._origin.operands)
        ):
            return MAGNIFIED  # as a graph's adjacency is
        if (
            rule.style is Style.NORM
            and x.numel() < LEAST_SAMPLE * self._tensors.get("result1", x[:0]).numel()
        ):
            return MAGNIFIED
        return ""

    def _stands_for_weight(self, x: Tensor) -> bool:
        is_layer = self._origin.label.startswith(("linear", "conv"))
        given = [*running_weights(), *self._origin.operands[1:] * is_layer]
        return any(y is not None and autograd.base_of(y) is autograd.base_of(x) for y in given)

    def _statistics(self, x: Tensor) -> tuple[Statistics | None, Any]:
        mean, inverse = (self._tensors.get(f"result{at}") for at in (1, 2))
        mean, inverse = (None, mean) if "rms" in self.operator else (mean, inverse)
        if inverse is None or not inverse.numel() or self._argument("training") is False:
            return None, NO_VECTORS
        if "batch" in self.operator:
            return Statistics(x.shape[1], x.stride(1), False) if x.shape[1] > 1 else None, (
                mean,
                inverse,
            )
        by_row = Statistics(
            inverse.numel(), x.numel() // inverse.numel(), "group" not in self.operator
        )
        return by_row if x.is_contiguous() else None, (mean, inverse)
