"""Looks into the nodes that are not ours, to count what they keep and to let it serve others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from actnn._torch.autograd import base_of, function_of, saved_by
from actnn._torch.checkpoints import is_input_saver
from actnn.rules.rule import Rule
from actnn.run import sync_batch_norm
from actnn.run.checkpoints import Checkpoints
from actnn.run.curves import Curves
from actnn.run.exact import kind_of, plain_name
from actnn.run.executor import Executor
from actnn.run.function import Compressed
from actnn.run.step import Scope
from actnn.tape import LEAST_ELEMENTS


class OtherNodes:
    def __init__(self, executor: Executor, checkpoints: Checkpoints) -> None:
        self._executor, self._nodes, self._checkpoints = executor, executor.nodes, checkpoints
        self.curves = Curves()

    def add_left(
        self, rule: Rule, reason: str, out: Any, tensors: Sequence[Tensor], scope: Scope
    ) -> None:
        """What PyTorch's nodes keep follows from the signature, so one look into them will do."""
        step = scope.step
        if rule.left_keeps is not None and not step.watches_nodes:
            for name, at in rule.left_keeps:
                x = tensors[at]
                self._executor.exact.add(step, scope.locate()[0], name, x, kind_of(x) or reason)
                step.keep_within_budget()
            return
        nodes = self._nodes.of_operator(out)
        self._add(nodes, reason, scope)
        if rule.left_keeps is None and not (rule.setting.has_hooks or rule.in_place):
            rule.left_keeps = _operands_kept_by(nodes, tensors)

    def add_small(self, out: Any, scope: Scope) -> None:
        """Looking into each such node would cost more than the operator, so few steps do."""
        step = scope.step
        is_small = (
            type(out) is Tensor and out.numel() < LEAST_ELEMENTS and out.layout is torch.strided
        )
        if is_small and not (step.itemizes or self._executor.deferrals.behind):
            step.usage.small_results += out.nbytes
            return
        usage, first = step.usage, len(step.usage.shared)
        self.add_result(out, "small", scope)
        if step.itemizes and is_small:
            usage.small_results += out.nbytes
            usage.small_held += sum(each.nbytes for each in usage.shared[first:])

    def add_result(self, out: object, reason: str, scope: Scope) -> None:
        """Those that the running operator has made."""
        self._add(self._nodes.of_operator(out), reason, scope)

    def _add(self, nodes: Iterable[Node], reason: str, scope: Scope) -> None:
        self._checkpoints.settle()
        exact = self._executor.exact
        for node in nodes:
            if function_of(node) is Compressed or hasattr(node, "keeps_own_account"):
                continue
            saved = [x for x in saved_by(node) if x.dim()]
            if not saved or is_input_saver(node):
                continue
            step = scope.step
            step.notice(node)
            module, excluded = scope.locate()
            if not excluded and sync_batch_norm.pack_input(
                self._executor, step, module, node, saved
            ):
                del saved[0]
            elif not excluded and self.curves.pack_input(
                self._executor, scope, module, node, saved
            ):
                continue
            for x in saved:
                why = excluded or _workspace(node, x) or kind_of(x) or reason
                exact.add(step, module, plain_name(node.name()), x, why)
            if step.has_budget:
                step.keep_within_budget()

    def add_unseen(self, things: Iterable[object], scope: Scope, reason: str = "no rule") -> None:
        """Those made between operators, such as those of other people's Functions."""
        self._add(self._nodes.unseen_behind(things), reason, scope)


def _workspace(node: Node, x: Tensor) -> str:
    is_recurrent = x.dtype is torch.uint8 and "Rnn" in node.name()
    return "a fused recurrent kernel's workspace" if is_recurrent else ""


def _operands_kept_by(
    nodes: Sequence[Node], tensors: Sequence[Tensor]
) -> tuple[tuple[str, int], ...] | None:
    """Each node's name and operand's position. None if they keep more, parameters apart."""
    found, positions = [], {id(x): at for at, x in enumerate(tensors)}
    for node in nodes:
        for x in saved_by(node):
            base = base_of(x)
            if not x.dim() or (type(base) is nn.Parameter and id(base) in positions):
                continue
            if id(x) not in positions:
                return None
            found.append((plain_name(node.name()), positions[id(x)]))
    return tuple(found)
