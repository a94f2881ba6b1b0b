"""Repeats one node's backward with more noise in each tensor that it reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.autograd import gradient_shapes, run_backward
from actnn.noise.probe import Gradients, Probe, is_readable
from actnn.noise.recording import Edge
from actnn.noise.sketch import sketch
from actnn.plan.entry import Entry


class Trials:
    """The trials of one node, just before it runs.

    An error is no white noise. A norm's lies along its own input, and the layer before may magnify
    that hundreds of times more than it does the gradient. So the sum of all errors so far travels
    down the graph as a tensor of its own, and shows how each node treats an error.

    Args:
        probe: where the findings go.
        node: the node that is about to run.
        trying: tells the node's saved tensors whether this is a trial, and which one to disturb.
        room: the most bytes that an error may have in order to travel on.
    """

    def __init__(
        self, probe: Probe, node: Node, trying: Callable[[bool, Entry | None], None], room: float
    ) -> None:
        self._probe, self._node, self._trying, self._room = probe, node, trying, room
        self._shapes = gradient_shapes(node)

    def run(self, gradients: Gradients, entries: Sequence[Entry]) -> None:
        probe = self._probe
        incoming = probe.errors.pop(probe.number_of(self._node), {})
        if not (entries or incoming) or not all(x is None or is_readable(x) for x in gradients):
            return
        try:
            with torch.no_grad():
                self._measure(gradients, entries, incoming)
        except torch.OutOfMemoryError:
            probe.give_up()
        finally:
            self._trying(False, None)

    def _backward(self, gradients: Gradients, disturbed: Entry | None = None) -> dict[int, Tensor]:
        self._trying(True, disturbed)
        results = zip(run_backward(self._node, gradients), self._shapes, strict=False)
        return {
            index: x if x.shape == tuple(shape) else x.sum_to_size(shape)
            for index, (x, shape) in enumerate(results)
            if x is not None and shape is not None and is_readable(x)
        }

    def _travels(self, index: int, x: Tensor) -> bool:
        target = self._node.next_functions[index][0]
        return not hasattr(target, "variable") and x.nbytes <= self._room

    def _measure(
        self, gradients: Gradients, entries: Sequence[Entry], incoming: dict[int, Tensor]
    ) -> None:
        probe, edges, errors = self._probe, defaultdict[int, Edge](Edge), dict[int, Tensor]()
        if incoming:
            given = [
                incoming.get(at, x if x is None else x.new_zeros(()).expand_as(x))
                for at, x in enumerate(gradients)
            ]
            given = [
                x if x is None or g is None else x.to(g.dtype)
                for x, g in zip(given, gradients, strict=True)
            ]
            sizes = [probe.note(x) for x in incoming.values()]
            incoming.clear()
            for index, x in self._backward(given).items():
                edges[index].response = sizes, probe.note(x)
                errors |= {index: x} if self._travels(index, x) else {}
            given, x = [], None  # type: ignore[assignment]
        real = self._backward(gradients) if entries else {}
        sketches = {index: sketch(x) for index, x in real.items()}
        real = {index: x for index, x in real.items() if self._travels(index, x)}
        for entry in dict.fromkeys(entries):
            probe.trial_variances[entry] = entry.trial_variance
            found = self._backward(gradients, entry)
            while found:
                index, x = found.popitem()
                edges[index].errors[entry] = probe.note(sketch(x) - sketches[index])
                if index in real:
                    x = x - real[index]
                    errors[index] = x.add_(errors[index]) if index in errors else x
                del x
        probe.add_findings(self._node, edges)
        for index, error in errors.items():
            target, position = self._node.next_functions[index]
            waiting = probe.errors.setdefault(probe.number_of(target), {})  # type: ignore[arg-type]
            waiting[position] = waiting[position] + error if position in waiting else error
