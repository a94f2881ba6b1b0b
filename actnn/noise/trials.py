"""Repeats one node's backward with more noise in each tensor that it reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.autograd import gradient_shapes, run_backward
from actnn.noise.listening import Gradients
from actnn.noise.probe import Probe, is_readable
from actnn.noise.recording import Edge
from actnn.noise.sketch import sketch
from actnn.plan.entry import Entry

# A node's packed tensors, each with the positions of the results that it affects, if known.
Reach = Mapping[Entry, Collection[int] | None]


def _in_groups(entries: Reach, results: list[int]) -> list[tuple[list[Entry], dict[int, Entry]]]:
    """Return groups that can share a trial, because no two of a group affect the same result.

    Each comes with the cause of each result's error. An adapter's small activation reaches only
    one weight, so those of a whole block take one trial.
    """
    groups: list[tuple[list[Entry], dict[int, Entry]]] = []
    for entry, reached in entries.items():
        causes = dict.fromkeys(results if reached is None else reached, entry)
        if (group := next((x for x in groups if x[1].keys().isdisjoint(causes)), None)) is None:
            groups.append(group := ([], {}))
        group[0].append(entry)
        group[1].update(causes)
    return groups


class Trials:
    """The trials of one node, just before it runs.

    An error is no white noise. A norm's lies along its own input, and the layer before may magnify
    that hundreds of times more than it does the gradient. So the sum of all errors so far travels
    down the graph as a tensor of its own, and shows how each node treats an error.

    Args:
        probe: where the findings go.
        node: the node that is about to run.
        trying: tells the node's saved tensors whether this is a trial, and which ones to disturb.
        room: the most bytes that an error may have in order to travel on.
    """

    def __init__(
        self,
        probe: Probe,
        node: Node,
        trying: Callable[[bool, Collection[Entry]], None],
        room: float,
    ) -> None:
        self._probe, self._node, self._trying, self._room = probe, node, trying, room
        self._shapes = gradient_shapes(node)

    def run(self, gradients: Gradients, entries: Reach) -> None:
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
            self._trying(False, ())

    def _backward(
        self, gradients: Gradients, disturbed: Collection[Entry] = ()
    ) -> dict[int, Tensor]:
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

    def _measure(self, gradients: Gradients, entries: Reach, incoming: dict[int, Tensor]) -> None:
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
        probe.trial_variances |= {entry: entry.trial_variance for entry in entries}
        for group, causes in _in_groups(entries, [*sketches]):
            found = self._backward(gradients, group)
            while found:
                index, x = found.popitem()
                if (entry := causes.get(index)) is None:
                    continue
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
