"""Gives a wide, row-wise module in a recomputed block, such as an MLP, a backward in slices."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from actnn._torch import autograd
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_plain_gradient, torch_functions_off
from actnn.codec.autocast import autocast_off
from actnn.plan.kernels import SLICES
from actnn.run.replay.recording import Recording, is_plain
from actnn.run.replay.rows import NotRowWiseError, RowWise
from actnn.run.replay.values import Value, View

_LEAST_WIDENING = 2  # of its widest value over its input and its result


class _Sliced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[RowWise, Tensor], *inputs: Tensor) -> Tensor:
        ctx.calls, out = job
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), needs, calls = ctx.saved_tensors, ctx.needs_input_grad[1:], ctx.calls
        if not autograd.retains_graph():
            ctx.calls = None  # they lead to the block's input, and a node outlives its backward
        is_simple = not torch.is_grad_enabled() and is_plain_gradient(grad)
        inputs = x.view(calls.rows, -1), *weights
        with autocast_off(grad.device):
            first, *others = (_in_slices if is_simple else _at_once)(
                calls, inputs, needs, grad.reshape(calls.rows, -1)
            )
        return None, None if first is None else first.view(x.shape), *others


def _in_slices(
    calls: RowWise, inputs: Sequence[Tensor], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    x, *weights = (each.detach() for each in inputs)
    weights = [each.requires_grad_(need) for each, need in zip(weights, needs[1:], strict=True)]
    pieces = [each.requires_grad_(needs[0]) for each in map(Tensor.detach, x.chunk(SLICES))]
    for piece, part in zip(pieces, grad.chunk(SLICES), strict=True):
        calls.run(piece, weights).backward(part)
    found = [each.grad for each in pieces if each.grad is not None]
    return [torch.cat(found) if found else None, *(each.grad for each in weights)]


def _at_once(
    calls: RowWise, inputs: Sequence[Tensor], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """For a second derivative, or under vmap. Aliases keep the weights' hooks from running."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [
            x.view_as(x) if create_graph else x.detach().requires_grad_(need)
            for x, need in zip(inputs, needs, strict=True)
        ]
        out = calls.run(aliases[0], aliases[1:])
    wanted = [x for x, need in zip(aliases, needs, strict=True) if need]
    found = iter(torch.autograd.grad(out, wanted, grad, None, create_graph, allow_unused=True))
    return [next(found) if need else None for need in needs]


def _has_only_torchs_nodes(out: Tensor, x: Tensor, first_node: int) -> bool:
    """Another's Function may have no kernel in its forward, and yet change a gradient."""
    seen, pending = set(), [(out.grad_fn, out.output_nr)]
    while pending:
        node, at = pending.pop()
        is_end = node is None or (node is x.grad_fn and at == x.output_nr)
        if node is None or is_end or node in seen or not node.next_functions:
            continue
        if autograd.function_of(node) or autograd.node_number(node) < first_node:
            return False
        seen.add(node)
        pending += node.next_functions
    return True


class Slicer:
    """For one recording. Unless it `is_on`, it only finds what could be sliced."""

    def __init__(self, recording: Recording, is_on: bool) -> None:
        self._recording, self._is_on = recording, is_on
        self._hooks = autograd.top_saved_tensor_hooks(False)  # a checkpoint would set others
        self.found = 0

    def run(self, forward: Callable[[], Any], x: Tensor) -> Any:
        """The result of a module whose only tensor is `x`."""
        recording = self._recording
        with torch_functions_off():
            source = recording.current(x) if is_plain(x) and x.dim() > 1 else None
            may_be_sliced = x.grad_fn is not None and torch.is_grad_enabled()
            may_be_sliced &= autograd.top_saved_tensor_hooks(False) == self._hooks
            version, first_node = autograd.version_of(x), autograd.next_node_number()
        if source is None or not may_be_sliced:
            return forward()
        before = recording.watches, self.found, version
        first_call, saves = recording.calls, (source.saves, source.saved_at)
        out = forward()
        with torch_functions_off():
            if (
                before != (recording.watches, self.found, autograd.version_of(x))
                or not (isinstance(out, Tensor) and is_plain(out) and out.grad_fn)
                or (calls := self._wide_calls(View(source, x), out, first_call)) is None
                or not _has_only_torchs_nodes(out, x, first_node)
            ):
                return out
            self.found += 1
            if not self._is_on:
                return out
            shape, values = out.shape, out.detach()
            holders = weakref.ref(out), weakref.ref(autograd.base_of(out))
            del out
            # Whoever has kept the result, as a hook may, can ask for its gradient.
            for kept in (each() for each in holders):
                if kept is not None:
                    return kept if kept.shape == shape else kept.view(shape)
            for each in calls.values:
                each.saves, each.saved_at = saves if each is source else (0, Value.saved_at)
            return _Sliced.apply((calls, values), x, *calls.weights.values())

    def _wide_calls(self, source: View, out: Tensor, first_call: int) -> RowWise | None:
        if (result := self._recording.current(out)) is None or not out.numel():
            return None
        try:
            calls = RowWise(source, View(result, out), first_call)
        except NotRowWiseError:
            return None
        inside = calls.values - {source.value, result}
        widest = max((each.elements for each in inside), default=0)
        # All its weights' gradients live until the last slice.
        trained = sum(each.numel() for each in calls.weights.values() if each.requires_grad)
        is_wide = widest >= max(
            _LEAST_WIDENING * max(source.value.elements, result.elements), trained
        )
        return calls if is_wide and not self._recording.has_any_of(inside) else None
