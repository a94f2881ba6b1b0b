"""A block's backward under `create_graph=True`, or for gradients that are no plain tensors.

The generated backward records nothing for autograd. So here the block's operators run again under
autograd, and PyTorch derives the backward. The inputs may be gone, and NaNs with their history
stand in. That is enough, because every value that a derivative reads is one that our own backward
reads too, and is written over the stand-in's result as soon as that is computed. If one
were missed, the gradient would be NaN, and not silently wrong. A comparison would swallow a NaN, so
what our backward reads only through masks gets numbers that agree with those.
"""

from __future__ import annotations

import math
import weakref
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from actnn._torch.dispatch import is_faking
from actnn._torch.operators import in_place_form
from actnn.codec.autocast import autocast_off
from actnn.graph import Graph, Node
from actnn.rules.backward import masked_value, slopes_of
from actnn.rules.table import rule_for
from actnn.rules.thresholds import agreeing_with, compared_in
from actnn.runtime import randomness
from actnn.runtime.rederiving import filled, is_rederivable, run_again

if TYPE_CHECKING:
    from actnn.runtime.call import Call

_rederivable = weakref.WeakSet[Graph]()


def _input(call: Call, at: int, node: Node, known: Mapping[Node, Tensor]) -> Any:
    if at in call.parameters:
        return call.parameters[at].view_as(call.parameters[at])
    if node.spec is None:
        return None
    shape, strides, dtype, device = node.spec.at(call.sizes)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    fill = torch.nan if dtype.is_floating_point else 0
    x = torch.full((max(reach, 0),), fill, dtype=dtype, device=device).as_strided(shape, strides)
    if at in call.histories:
        return _overwritten(x + call.histories[at](), known.get(node))
    return known.get(node, x)


def _overwritten(x: Tensor, value: Tensor | None) -> Tensor:
    """The write goes behind autograd's back, so that a node which has saved `x` sees it too."""
    if value is None or not x.requires_grad:
        return x if value is None else value
    if 0 not in x.stride():
        x.data.copy_(value)
    return x


def _masks_by_value(known: Mapping[Node, Tensor], graph: Graph) -> dict[Any, dict[Node, Tensor]]:
    found: dict[Any, dict[Node, Tensor]] = {}
    for node, mask in known.items():
        if mask.dtype is torch.bool and (value := compared_in(node, graph)):
            # After a write in place, backward tests a copy of what the operator was given.
            found.setdefault(masked_value(value, math.nan, math.nan), {})[node] = mask
    return found


def _check_once(call: Call) -> None:
    graph = call.binding.schedule.graph
    if graph not in _rederivable and not is_faking():
        if not is_rederivable(graph, call.sizes, call.parameters):
            raise RuntimeError(
                f"actnn cannot differentiate the backward pass of {call.name!r}, as create_graph="
                "True needs, because a Function inside it defines a gradient of its "
                f"own. Pass exclude=[{call.name!r}] to actnn.compress."
            )
        _rederivable.add(graph)


def differentiable_backward(
    call: Call, known: Mapping[Node, Tensor], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Return the inputs' gradients, given the forward values that the block's backward reads."""
    schedule, sizes, creates_graph = call.binding.schedule, call.sizes, torch.is_grad_enabled()
    graph, device = schedule.graph, schedule.graph.device
    _check_once(call)
    known = {x.args[0]: value for x, value in known.items() if x.name == "clone"} | dict(known)
    masks = {key[:2]: known[x] for key, x in schedule.mirrors.masks.items() if x in known}
    compared, state = _masks_by_value(known, graph), randomness.state_of(device)
    with torch.enable_grad(), autocast_off(device):
        values = {x: _input(call, at, x, known) for at, x in enumerate(graph.inputs)}
        for node in graph.forward:
            args = filled(node.args, values, sizes)
            first = node.args[0] if node.args and isinstance(node.args[0], Node) else None
            if first in compared and not (node.is_view or rule_for(node.name)):
                agreeing = agreeing_with(compared[first], graph, args[0].detach())
                args[0] = _overwritten(args[0].clone(), agreeing)
            slopes = slopes_of(node)
            tested = node if node.name == "relu" or not slopes else node.inputs[0]
            masked = slopes and (masked_value(tested, *slopes[:2]), slopes[0])
            if slopes and masked and (mask := masks.get(masked)) is not None:
                result = torch.where(mask, args[0], args[0] * slopes[2])
            else:
                kwargs = {key: filled(x, values, sizes) for key, x in node.kwargs.items()}
                # If the model has worked in place, backward has the result and not the operand.
                is_lost = (
                    node in known
                    and node.info.is_pointwise
                    and len(node.inputs) == 1
                    and node.inputs[0] not in known
                )
                if (
                    is_lost
                    and (in_place := in_place_form(node.op))
                    and node.inputs[0].spec == node.spec
                ):
                    result = in_place(args[0].clone(), *args[1:], **kwargs)
                else:
                    given = ChainMap({first: args[0]} if first else {}, values)
                    result = run_again(node, given, sizes)
            if node.is_item and node in known and not result.requires_grad:
                result.data.copy_(known[node])  # a norm's statistics, which its node has saved
            is_whole_view = node.is_view and node.root in known
            values[node] = (
                result if is_whole_view or not node.spec else _overwritten(result, known.get(node))
            )
    randomness.swap_state(state, device)
    ends = [
        values[x] for x, grad in zip(graph.outputs, graph.output_gradients, strict=True) if grad
    ]
    pairs = [(x, grad) for x, grad in zip(ends, gradients, strict=True) if grad is not None]
    trained = call.binding.code.trained
    found = torch.autograd.grad(
        [x for x, _ in pairs],
        [values[graph.inputs[at]] for at in trained],
        [grad for _, grad in pairs],
        create_graph=creates_graph,
        allow_unused=True,
    )
    by_position = dict(zip(trained, found, strict=True))
    return [by_position.get(at) for at in range(len(graph.inputs))]
