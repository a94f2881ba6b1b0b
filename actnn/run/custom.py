"""The public ways to add a rule, and to save compressed from one's own autograd.Function."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actnn._torch.autograd import function_of, next_node_number, retains_graph
from actnn._torch.checkpoints import must_stand_down
from actnn._torch.dispatch import is_ordinary, is_seen_by_modes
from actnn.rules.registry import REPLACEMENTS
from actnn.rules.rule import Operand, Rule
from actnn.run import scopes
from actnn.run.calls import NEVER_REPLACED
from actnn.run.readers import keep_for_others
from actnn.run.runner import thread
from actnn.saved.reading import Kept


def register_rule(operator: Callable[..., Any], replacement: Callable[..., Any] | None) -> None:
    """Calls `replacement` instead of `operator` wherever a scope is open and gradients are needed.

    `operator` is a torch function, a tensor method or a `torch.ops` operator. The replacement
    takes the same arguments, and may return None to leave a call to PyTorch. A replacement of
    None removes the rule.
    """
    if not callable(operator) or not (replacement is None or callable(replacement)):
        raise TypeError("register_rule takes an operator and the function that replaces it")
    if replacement is None:
        REPLACEMENTS.pop(operator, None)
        return
    if operator in NEVER_REPLACED or not is_seen_by_modes(operator):
        warnings.warn(
            f"actnn never sees a call of {getattr(operator, '__qualname__', operator)}, so this "
            "rule will be ignored. Register it for the torch function, tensor method or torch.ops "
            "operator that does the work, or use actnn.save_for_backward in an autograd.Function.",
            stacklevel=2,
        )
    REPLACEMENTS[operator] = replacement


def save_for_backward(ctx: Any, *tensors: Tensor | None, lossy: Iterable[Tensor] = ()) -> None:
    """`ctx.save_for_backward(*tensors)`, except that those named in `lossy` may be compressed.

    Read them back with `actnn.saved_tensors(ctx)`. Outside a scope all stay exact.
    """
    chosen = {id(x) for x in lossy}
    if not chosen <= set(map(id, tensors)):
        raise ValueError("every tensor in `lossy` must also be among the tensors to save")
    current = None if torch.compiler.is_compiling() else thread.runner
    ctx.actnn_kept = [None] * len(tensors)
    if current is None or must_stand_down() or not any(ctx.needs_input_grad):
        ctx.save_for_backward(*tensors)
        return
    scope, executor, name = current.scopes[-1], current.executor, function_of(ctx).__name__  # type: ignore[union-attr]
    current.nodes.catch_up()
    with scopes.suspended(), torch.enable_grad():
        step, (module, is_excluded) = scope.step, scope.locate()
        for index, x in enumerate(tensors):
            kept, reason = None, "saved exact by its Function"
            if x is not None and id(x) in chosen and not is_excluded and is_ordinary(x):
                kept, reason = keep_for_others(executor, step, module, name, x, _read)
            if kept is not None:
                kept.forbid_trials()
                ctx.actnn_kept[index] = kept
            elif x is not None:
                executor.exact.add(step, module, name, x, reason)
        if step.has_budget:
            step.keep_within_budget()
    current.nodes.next, ctx.keeps_own_account = next_node_number(), True
    ctx.save_for_backward(*(None if k else x for k, x in zip(ctx.actnn_kept, tensors, strict=True)))
    ctx.register_hook(partial(_free, ctx.actnn_kept))


def _read(rule: Rule, x: Operand) -> None:
    rule.plain_keeps(x)
    rule.lossy(x)


def _free(kept: list[Kept | None], *_: object) -> None:
    if not retains_graph():
        kept.clear()


def saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    """The tensors given to `actnn.save_for_backward`, rebuilt, in the same order."""
    if not hasattr(ctx, "actnn_kept"):
        raise RuntimeError(
            "actnn.saved_tensors needs a forward that called actnn.save_for_backward"
        )
    exact, kept = ctx.saved_tensors, ctx.actnn_kept
    if torch.is_grad_enabled() and any(each and each.history is None for each in kept):
        raise RuntimeError(
            "create_graph=True needs every lossy tensor to be an input of the Function that "
            "requires a gradient; save the others exact"
        )
    return tuple(x if each is None else each.load() for x, each in zip(exact, kept, strict=True))
