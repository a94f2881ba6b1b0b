"""The autograd.Function that takes the place of PyTorch's node, and runs a rule's backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actnn._torch.autograd import backward_pass_id, call_when_hooked, direct_apply, retains_graph
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_any_autocast_on, is_plain_gradient
from actnn.codec.autocast import autocast_off
from actnn.noise.probe import Probe
from actnn.noise.trials import Trials
from actnn.rules.rule import Gradients
from actnn.saved.entry import Entry
from actnn.saved.reading import Holdings, Reading

# The result or the call that gives it, what the node holds, and what autograd saves for it.
Job = tuple[Any, Holdings, Sequence[Tensor | None]]


class Compressed(torch.autograd.Function):
    """Gives an operator a backward that reads what was saved."""

    makes_activations = True

    @staticmethod
    def forward(ctx: Any, job: Job, *inputs: Tensor | None) -> Any:
        output, ctx.holdings, exact = job
        ctx.save_for_backward(*exact)
        ctx.set_materialize_grads(False)
        if type(output) is tuple:
            # As a view made in here, the result could not be overwritten.
            return output[0](*output[1], **output[2]).detach()
        if output is inputs[0]:
            ctx.mark_dirty(output)
            return output
        return output.detach() if output.requires_grad else output

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        holdings = ctx.holdings
        if holdings is not None and (grad is None or holdings.handed):
            return _after_shortcut(ctx, grad)
        exact = ctx.saved_tensors
        rule, step, task = holdings.rule, holdings.step, backward_pass_id()
        is_simple = not torch.is_grad_enabled() and is_plain_gradient(grad)
        needs, slice_bytes = ctx.needs_input_grad[1:], rule.setting.slice_bytes
        saved = Reading(holdings, exact, needs, is_simple, slice_bytes)
        if step.is_traced:
            saved.is_traced = True
            step.note_gradient(grad)
        elif not retains_graph():
            ctx.holdings = None
        probe = None
        if step.unprobed_pass != task:
            step.usage.backward_has_run = True
            step.enter_backward()
            probe = step.probe(grad, ctx) if is_simple else None
        if not is_simple:
            holdings.unwatched.clear()  # the graph that is being built reads these values too
        elif not (step.is_traced or holdings.is_hooked):
            # A retained graph would gather what is handed to nodes that do not run.
            saved.node, saved.may_hand_over = (
                ctx,
                step.unprobed_pass == task and ctx.holdings is None,
            )
        if probe is None and not is_any_autocast_on():
            return None, *rule.backward(grad, saved)
        with autocast_off(grad.device):
            return None, *(
                _probed(probe, ctx, grad, saved) if probe else rule.backward(grad, saved)
            )


def _after_shortcut(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    """What later nodes have worked out for this one, and its own results for any other gradient."""
    holdings = ctx.holdings
    handed, holdings.handed = holdings.handed, {}
    found = handed.pop(backward_pass_id(), [])
    if grad is not None:
        found.append(Compressed.backward(ctx, grad)[1:])
    elif not retains_graph():
        ctx.holdings = None
    holdings.handed |= handed
    if len(found) == 1:
        return None, *found[0]
    terms = (
        [each[at] for each in found if each[at] is not None]
        for at in range(len(holdings.rule.inputs))
    )
    return None, *(sum(each[1:], each[0]) if each else None for each in terms)


def _note_hook(node: Any) -> None:
    if node.holdings is not None:
        node.holdings.is_hooked = True


apply = direct_apply(Compressed)
call_when_hooked(Compressed, _note_hook)


def _probed(probe: Probe, node: Any, grad: Tensor, saved: Reading) -> Gradients:
    rule, step = saved.holdings.rule, saved.holdings.step
    compute, has_edge = rule.backward, [at is not None for at in rule.inputs]

    def backward(
        grad: Tensor, disturbed: Entry | None = None, needs: tuple[bool, ...] | None = None
    ) -> Gradients:
        edges = iter(needs or ())
        wanted = saved.needs if needs is None else tuple(has and next(edges) for has in has_edge)
        results = compute(grad, saved.for_trial(disturbed, wanted))
        return [each for each, has in zip(results, has_edge, strict=True) if has]

    probe.watch(node)
    if probe.measures_noise:
        try:
            trials = Trials(probe, node, backward, step.room_for_trials(node))
            found = iter(trials.run(grad, saved.holdings.entries()))
            return [next(found) if has else None for has in has_edge]
        except torch.OutOfMemoryError:
            probe.give_up()
    gradients: Gradients = compute(grad, saved)
    return gradients
