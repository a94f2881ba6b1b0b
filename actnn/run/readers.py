"""Stores a tensor for a backward that is no operator's of ours, or no longer has it in hand."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from actnn._torch.autograd import top_saved_tensor_hooks
from actnn.plan.actions import LOSSY
from actnn.rules import styles
from actnn.rules.rule import Operand, Rule, Setting
from actnn.run.deferred import Deferred
from actnn.run.executor import Executor
from actnn.run.signatures import facts_of
from actnn.run.step import Step
from actnn.run.usage import Row
from actnn.saved.reading import Kept


def _keep(
    executor: Executor,
    step: Step,
    row: Row,
    x: Tensor,
    declared: tuple[Any, ...],
    extras: Sequence[Any] = (),
) -> tuple[Kept | None, str]:
    """`declared` is a function that fills in a rule of one read, and its further arguments."""
    has_hooks = top_saved_tensor_hooks(False) is not None
    signature: Hashable = None if step.is_traced else (declared, has_hooks, facts_of(x), x.stride())
    if (rule := step.tapes.rules.get(signature)) is None:
        rule = Rule(
            None,
            [operand := Operand(0, x)],
            Setting(False, has_hooks, step.is_traced, 0, step.tapes.group_size),
        )
        declared[0](rule, operand, *declared[1:])
        rule.replace(lambda *_: (), operand)
        rule.finish()
        step.tapes.add_rule(signature, rule)
    views, recorded = executor.advance(rule, (x,), step)
    if recorded.left_because or (keep := recorded.action.keeps[0]).how is not LOSSY:
        return None, recorded.left_because or keep.reason
    return executor.read(rule, 0, 0, keep, step, row, views, (x,), extras), ""


def keep_for_others(
    executor: Executor,
    step: Step,
    module: str,
    name: str,
    x: Tensor,
    fill_in: Callable[[Rule, Operand], None],
    extras: Sequence[Any] = (),
) -> tuple[Kept | None, str]:
    """For the one read that `fill_in` declares. If `x` must stay exact, a reason instead."""
    row = Row(module, name, x.shape, "shared")
    kept, reason = _keep(executor, step, row, x, (fill_in,), extras)
    if kept is not None:
        row.plain_storages = [executor.memories.of(x).storage]
        step.usage.rows.append(row)
    return kept, reason


def _read_released(rule: Rule, x: Operand, style: styles.Style, dims: Sequence[int]) -> None:
    rule.plain_keeps()
    rule.lossy(x, styles.normalized_rows(x.geometry, dims) if dims else style)


def release(executor: Executor, deferred: Deferred, dims: Sequence[int]) -> None:
    """Packs a tensor that was deferred, with its rows over `dims` apart if there are any."""
    if not deferred.is_unsafe and (x := deferred.exact()) is not None:
        declared = _read_released, deferred.style, dims
        if kept := _keep(executor, deferred.step, deferred.row, x, declared)[0]:
            deferred.release(kept)
