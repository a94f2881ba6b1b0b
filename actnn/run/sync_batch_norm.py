"""SyncBatchNorm across processes is a Function of torch's. Only its saving is replaced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from actnn._torch import autograd
from actnn._torch.dispatch import is_ordinary
from actnn.rules import styles
from actnn.rules.rule import Operand, Rule
from actnn.run.executor import Executor
from actnn.run.readers import keep_for_others
from actnn.run.step import Step
from actnn.saved.reading import Kept


def _read(rule: Rule, x: Operand) -> None:
    rule.plain_keeps(x)
    rule.lossy(x, styles.normalized_channels(x.shape, 0))


def pack_input(
    executor: Executor, step: Step, module: str, node: Any, saved: Sequence[Tensor]
) -> bool:
    """Whether the node is such a one, and now holds the first of what it has saved packed."""
    function = autograd.function_of(node)
    if function is None or function is not autograd.SYNC_BATCH_NORM:
        return False
    if not is_ordinary(x := saved[0]) or autograd.top_saved_tensor_hooks(False):
        return False
    kept, _ = keep_for_others(executor, step, module, "SyncBatchNorm", x, _read, saved[-3:-1])
    if kept is not None:
        kept.forbid_trials()
        autograd.replace_saved(autograd.saved_slots(node)[0], kept.without_history(), Kept.load)
    return kept is not None
