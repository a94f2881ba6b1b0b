"""The public ways to add a rule, and to save compressed from one's own autograd.Function."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from actnn._torch.checkpoints import must_stand_down
from actnn._torch.dispatch import is_seen_by_modes
from actnn.eager.mode import REPLACEMENTS
from actnn.scope import thread


def register_rule(operator: Callable[..., Any], replacement: Callable[..., Any] | None) -> None:
    """Call `replacement` instead of `operator` wherever a scope is open and gradients are needed.

    A block that calls the operator takes the eager path.

    Args:
        operator: a torch function, a tensor method or a `torch.ops` operator.
        replacement: takes the same arguments, and may return None to leave a call to PyTorch.
            None in its place removes the rule.
    """
    if not callable(operator) or not (replacement is None or callable(replacement)):
        raise TypeError("register_rule takes an operator and the function that replaces it")
    if replacement is None:
        REPLACEMENTS.pop(operator, None)
        return
    if not is_seen_by_modes(operator):
        warnings.warn(
            f"actnn never sees a call of {getattr(operator, '__qualname__', operator)}, so this "
            "rule will be ignored. Register it for the torch function, tensor method or torch.ops "
            "operator that does the work, or use actnn.save_for_backward in an autograd.Function.",
            stacklevel=2,
        )
    REPLACEMENTS[operator] = replacement


def save_for_backward(ctx: Any, *tensors: Tensor | None, lossy: Iterable[Tensor] = ()) -> None:
    """Do as `ctx.save_for_backward(*tensors)` does, but let some of the tensors be compressed.

    Args:
        ctx: the Function's context.
        tensors: all that backward needs. Read them back with `actnn.saved_tensors(ctx)`.
        lossy: those of them that may be packed. Outside a scope they stay exact.
    """
    ctx.save_for_backward(*tensors)
    if torch.compiler.is_compiling():  # the traced backward is cut like any other
        return
    chosen = {id(x) for x in lossy}
    if not chosen <= set(map(id, tensors)):
        raise ValueError("every tensor in `lossy` must also be among the tensors to save")
    if thread.scope is not None and any(ctx.needs_input_grad) and not must_stand_down():
        ctx.actnn_saved = ["lossy" if id(x) in chosen else "exact" for x in tensors]
        thread.scope.mode.waiting.append(ctx)


def saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    """Return the tensors given to `actnn.save_for_backward`, rebuilt, in the same order."""
    return tuple(ctx.saved_tensors)
