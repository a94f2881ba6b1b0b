"""The public ways to add a rule, and to use the store from one's own autograd.Function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from actnn import torch_internals as internals
from actnn.ops import mode
from actnn.ops.registry import REPLACEMENTS
from actnn.store.saved import Kept, Saved
from actnn.store.sources import Window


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
    else:
        REPLACEMENTS[operator] = replacement


def save_for_backward(ctx: Any, *tensors: Tensor | None, lossy: Iterable[Tensor] = ()) -> None:
    """`ctx.save_for_backward(*tensors)`, except that those named in `lossy` may be compressed.

    Read them back with `actnn.saved_tensors(ctx)`. Outside a scope all stay exact.
    """
    chosen = {id(x) for x in lossy}
    if not chosen <= set(map(id, tensors)):
        raise ValueError("every tensor in `lossy` must also be among the tensors to save")
    current = None if torch.compiler.is_compiling() else mode.current_mode()
    ctx.actnn_kept = None
    if current is None or internals.must_stand_down() or not any(ctx.needs_input_grad):
        ctx.save_for_backward(*tensors)
        return
    with mode.suspended(), torch.enable_grad():
        call, excluded = current.call(internals.function_of(ctx), (), {})
        kept: list[Kept | None] = []
        for x in tensors:
            may_pack = (
                x is not None and id(x) in chosen and not excluded and internals.is_ordinary(x)
            )
            first_row = len(call.keep.rows)
            if x is None:
                kept.append(None)
                continue
            kept.append(
                call.keep.lossy(x)
                if may_pack
                else call.keep.exact(x, "saved exact by its Function")
            )
            for row in call.keep.rows[first_row:]:
                row.bytes_before = current.watcher.plain_bytes(x)
    call.keep.forbid_trials()
    ctx.keeps_own_account, ctx.actnn_kept = True, (kept, tuple(call.keep.tensors))
    ctx.save_for_backward(*call.keep.tensors.values())


def saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    """The tensors given to `actnn.save_for_backward`, rebuilt, in the same order."""
    if not hasattr(ctx, "actnn_kept"):
        raise RuntimeError(
            "actnn.saved_tensors needs a forward that called actnn.save_for_backward"
        )
    if ctx.actnn_kept is None:
        return tuple(ctx.saved_tensors)
    kept, slots = ctx.actnn_kept
    if torch.is_grad_enabled() and any(
        k and isinstance(k.place, Window) and k.token is None for k in kept
    ):
        raise RuntimeError(
            "create_graph=True needs every lossy tensor to be an input of the Function that "
            "requires a gradient; save the others exact"
        )
    saved = Saved(dict(zip(slots, ctx.saved_tensors, strict=True)))
    return tuple(None if each is None else saved.load(each) for each in kept)
