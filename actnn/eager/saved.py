"""What stands in a node for a tensor that it has saved, and how the tensor is made again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actnn._torch.autograd import Hooks, retains_graph
from actnn._torch.dispatch import torch_functions_off
from actnn.codec.autocast import autocast_off
from actnn.codec.format import Format
from actnn.graph import Spec
from actnn.plan.entry import Entry
from actnn.runtime.step import Step


class Held:
    """A buffer of ours, wherever it waits: on the device, on the host, or with the user's hooks."""

    def __init__(self, buffer: Tensor, step: Step, hooks: Hooks | None) -> None:
        self.get: Callable[[], Tensor]
        if hooks is not None:
            self.get = step.repeatable(partial(hooks[1], hooks[0](buffer)))
        elif (
            step.settings.offload
            and step.settings.peak_budget is None
            and step.settings.is_accelerated(buffer.device)
        ):
            step.sender.line_up([parcel := step.sender.send(buffer, 2 * buffer.nbytes)])
            self.get = lambda: parcel.fetch(looks_ahead=not (step.is_trial or retains_graph()))
        else:
            self.get = lambda: buffer


class SavedTensor:
    """Autograd calls `load` whenever the node reads the tensor, and gives it its history."""

    def __init__(self, make: Callable[[], Tensor], device: torch.device) -> None:
        self._make, self._device = make, device

    def load(self) -> Tensor:
        with torch.no_grad(), torch_functions_off(), autocast_off(self._device):
            return self._make()


def decoded(
    step: Step, held: Held, format: Format, entry: Entry, layout: Spec, view: Spec
) -> Tensor:
    """Return packed values. They are dense in `layout`, and `view` may repeat some of them."""
    format, buffer = step.disturb(format, held.get(), entry)
    out = torch.empty_strided(
        layout.shape, layout.strides, dtype=layout.dtype, device=layout.device
    )
    format.unpack(buffer, out)
    return out if view.shape == layout.shape else out.expand(view.shape)


class AttentionAgain:
    """Attention's results, from its lossy operands. Its backward needs all five to agree."""

    def __init__(
        self, op: Any, operands: Sequence[Callable[[], Tensor]], options: dict[str, Any]
    ) -> None:
        self._op, self._operands, self._options = op, operands, options
        self._ready: dict[int, Tensor] = {}

    def take(self, index: int) -> Tensor:
        """Return the query, the key, the value, the output or the log-sum-exp, by its number."""
        if index not in self._ready:
            operands = [load() for load in self._operands]
            self._ready = dict(enumerate([*operands, *self._op(*operands, **self._options)[:2]]))
        return self._ready.pop(index)
