"""Recognises another's Function whose forward is a gentle curve, such as a GELU written by hand.

Its backward is unknown, but the derivative of such a curve bears noise in the input as GELU's does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import ref

from torch import Tensor

from actnn._torch import autograd
from actnn._torch.checkpoints import must_stand_down
from actnn._torch.dispatch import is_ordinary
from actnn.rules.hazards import has_outliers
from actnn.rules.registry import spellings
from actnn.rules.rule import Operand, Rule, Setting, is_number
from actnn.run.activations import Unchanged
from actnn.run.executor import Executor
from actnn.run.readers import keep_for_others
from actnn.run.step import Scope
from actnn.saved.reading import Kept
from actnn.tape import Kind

_BENDS = {*spellings("tanh", "sigmoid", "erf", "gelu", "silu", "mish", "softplus")}
_ARITHMETIC = {*spellings("add", "__add__", "__radd__", "mul", "__mul__", "__rmul__", "neg")}
_ARITHMETIC |= {*spellings("sub", "__sub__", "__rsub__", "__neg__")}
_QUOTIENTS, _POWERS = {*spellings("div", "__truediv__")}, {*spellings("pow", "__pow__")}
_STEEPEST = 4.0  # no trial can measure the noise, so a curve must not be nearly a step


def _is_gentle(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if kwargs.keys() - {"approximate"} or not (args and isinstance(args[0], Tensor)):
        return False
    if func in _QUOTIENTS:
        return is_number(args[1]) and _STEEPEST * abs(args[1]) >= 1
    if func in _POWERS:
        return is_number(args[1]) and args[1] in (2, 3)
    are_small = all(abs(x) <= _STEEPEST for x in args if is_number(x))
    return are_small and (func in _BENDS or func in _ARITHMETIC)


class Curves:
    """Follows the calls in the forward of the latest Function."""

    def __init__(self) -> None:
        self._node = -1
        self._input: Unchanged | None = None  # None once it is known to be no curve
        self._made: list[ref[Tensor]] = []
        self._bends = False

    def see(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> None:
        if (node := autograd.next_node_number() - 1) != self._node:
            is_plain = args and type(args[0]) is Tensor and not args[0].is_inference()
            self._node, self._made, self._bends = node, [], False
            self._input = Unchanged(args[0]) if is_plain else None
        if self._input is None:
            return
        own = {id(self._input()), *(id(each()) for each in self._made)}
        reads_others = any(isinstance(x, Tensor) and id(x) not in own for x in args)
        if reads_others or not _is_gentle(func, args, kwargs):
            self._input = None
        else:
            self._made.append(ref(out))
            self._bends |= func in _BENDS

    def pack_input(
        self, executor: Executor, scope: Scope, module: str, node: Any, saved: Sequence[Tensor]
    ) -> bool:
        """Whether the node is a curve's that has saved only its input, and now holds it packed."""
        function = autograd.function_of(node)
        if function is None or autograd.node_number(node) != self._node or not self._bends:
            return False
        x, slots, step = self._input and self._input(), autograd.saved_slots(node), scope.step
        if len(slots) != 1 or saved[0] is not x or not is_ordinary(x) or must_stand_down():
            return False
        is_accelerated = step.tapes.hardware(x.device).launch_seconds > 0
        check = Rule(function, (), Setting(False, False, False, 0, None, is_accelerated))
        check.hazard = has_outliers
        if autograd.top_saved_tensor_hooks(False) or step.meets_hazard(check, [x], scope):
            return False
        kept, _ = keep_for_others(executor, step, module, function.__name__, x, _read)
        if kept is not None:
            kept.forbid_trials()
            autograd.replace_saved(slots[0], kept.without_history(), Kept.load)
        return kept is not None


def _read(rule: Rule, x: Operand) -> None:
    rule.kind = Kind.CURVED
    rule.plain_keeps(x)
    rule.lossy(x, is_elementwise=True)
