"""What a probe has seen of one backward pass. Sizes are indices into its `lengths`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actnn.plan.entry import Entry

Join = Callable[[list[Tensor]], Tensor]


@dataclass
class Edge:
    """A gradient that a node hands to another node, or to a leaf."""

    target: int = -1
    size: int = -1
    errors: dict[Entry, int] = field(default_factory=dict)  # what a trial of each changes in it
    # The error that came into the node as a tensor, and what the node has made of it here.
    response: tuple[list[int], int] | None = None


class Visit(NamedTuple):
    node: int
    inflow: list[int]
    edges: list[Edge]


def stacked(tensors: Sequence[Tensor], join: Join = torch.stack) -> Tensor:
    """On an accelerator if any is on one: a copy to the host would have to be waited for."""
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    return join([x if x.device == device else x.to(device, non_blocking=True) for x in tensors])


class Transfer:
    """Numbers on their way to the host. Only `read` waits for them."""

    def __init__(self, tensors: Sequence[Tensor], join: Join = torch.stack) -> None:
        values = stacked(tensors, join)
        device = values.device
        self._values, self._arrival = values.tolist() if values.is_cpu else values, None
        if device.type == "cuda":
            self._values = values.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def read(self) -> NDArray[np.float64]:
        if self._arrival is not None:
            self._arrival.synchronize()
        values = self._values
        return np.array(values.tolist() if isinstance(values, Tensor) else values, np.float64)


class Recording(NamedTuple):
    sketch: Transfer  # of the whole gradient
    parameters: dict[int, int]  # the elements of each, by the number of its node
    visits: list[Visit]  # in the order in which they ran; none if only the sketch was taken
    lengths: Transfer | None
    energies: dict[int, int]  # the length of each parameter's gradient
    trial_variances: dict[Entry, float]
