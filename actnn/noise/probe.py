"""Watches one backward pass, and records what is needed to tell each tensor's noise.

It never runs other people's Functions or the user's hooks a second time. It only repeats the
backward of our own nodes and of PyTorch's, which has no side effects, and reads what flows past.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from actnn._torch.autograd import notes_on
from actnn._torch.dispatch import is_ordinary
from actnn.noise.listening import Gradients, listen
from actnn.noise.recording import Edge, Recording, Transfer, Visit, stacked
from actnn.noise.sketch import length, sketch
from actnn.plan.entry import Entry


def is_readable(x: Tensor | None) -> bool:
    return x is not None and x.is_floating_point() and x.numel() > 0 and is_ordinary(x)


class Probe:
    def __init__(self, measures_noise: bool) -> None:
        """Without `measures_noise` it only sketches the parameters' gradients."""
        self.measures_noise = measures_noise
        self.is_open = True
        self.ran_out_of_memory = False
        self.trial_variances: dict[Entry, float] = {}
        # The errors that await a node, by its number and then by the position of the gradient.
        self.errors: dict[int, dict[int, Tensor]] = {}
        self._mark = object()
        self._lock = threading.RLock()  # autograd runs a thread for each device
        self._count = 0
        self._leaf_numbers: dict[object, int] = {}
        self._leaves: dict[int, bool] = {}  # whether each is a parameter
        self._elements: dict[int, int] = {}
        self._sketches: dict[int, Tensor] = {}
        self._lengths: list[Tensor] = []
        self._visits: list[Visit] = []
        self._findings: dict[int, Mapping[int, Edge]] = {}

    def watch(self, node: Node) -> None:
        """Hooks the node, which is running, and all that will run after it."""
        with self._lock:
            pending: list[Node] = []
            self._enlist(node, pending)
            while pending:
                node = pending.pop()
                targets = [self._enlist(each, pending) for each, _ in node.next_functions]
                if self.measures_noise or any(each in self._leaves for each in targets):
                    listen(node, partial(self._before, self.number_of(node), targets))

    def give_up(self) -> None:
        """For lack of memory. The step itself may still fit."""
        self.is_open, self.ran_out_of_memory = False, True

    def number_of(self, node: Node) -> int:
        return int(notes_on(node)[self._mark])

    def note(self, x: Tensor) -> int:
        """Records the length of `x`, and returns where."""
        with self._lock:
            self._lengths.append(length(x))
            return len(self._lengths) - 1

    def add_findings(self, node: Node, edges: Mapping[int, Edge]) -> None:
        """What trials have shown of a running node's results, by their position."""
        self._findings[self.number_of(node)] = edges

    def close(self) -> Recording | None:
        """None if no gradient has reached a parameter."""
        was_open, self.is_open = self.is_open, False
        # Without any parameter, the leaves that want a gradient are what is being trained.
        has_parameters = any(self._leaves.values())
        sketches = {
            number: each
            for number, each in sorted(self._sketches.items())
            if self._leaves[number] == has_parameters
        }
        recording = None
        if was_open and sketches:
            energies = {n: self.note(each) for n, each in sketches.items() if self.measures_noise}
            whole = stacked(list(sketches.values())).sum(0)
            recording = Recording(
                Transfer([whole]),
                {number: self._elements[number] for number in sketches},
                self._visits,
                Transfer(self._lengths) if self.measures_noise else None,
                energies,
                self.trial_variances,
            )
        # The hooks keep this object for as long as the graph lives.
        self._sketches, self._lengths, self._visits, self.errors = {}, [], [], {}
        return recording

    def _enlist(self, node: Node | None, pending: list[Node]) -> int | None:
        if node is None:
            return None
        leaf = getattr(node, "variable", None)
        # A leaf's node may outlive the graph, and must not gather marks.
        known, key = (
            (notes_on(node), self._mark) if leaf is None else (self._leaf_numbers, id(leaf))
        )
        if key not in known:
            known[key] = self._count = self._count + 1
            if leaf is None:
                pending.append(node)
            else:
                self._leaves[self._count] = isinstance(leaf, nn.Parameter)
        return int(known[key])

    def _before(
        self, number: int, targets: list[int | None], inflow: Gradients
    ) -> Callable[[Gradients], None]:
        readable = [x for x in inflow if x is not None and is_readable(x)]
        sizes = [*map(self.note, readable)] if self.is_open and self.measures_noise else []
        return partial(self._after, number, targets, sizes)

    def _after(
        self, number: int, targets: list[int | None], sizes: list[int], results: Gradients
    ) -> None:
        if not self.is_open:
            return
        with self._lock, torch.no_grad(), torch.autocast(_device_type(results), enabled=False):
            try:
                self._record(number, targets, sizes, results)
            except torch.OutOfMemoryError:
                self.give_up()

    def _record(
        self, number: int, targets: list[int | None], sizes: list[int], results: Gradients
    ) -> None:
        findings, edges = self._findings.pop(number, {}), []
        self.errors.pop(number, None)  # it ends at a node that cannot run twice
        for index, (target, grad) in enumerate(zip(targets, results, strict=False)):
            if target is None or grad is None or not is_readable(grad):
                continue
            if target in self._leaves:
                self._elements[target] = grad.numel()  # ZeRO-3 empties a parameter between uses
                self._sketches[target] = self._sketches.get(target, 0) + sketch(grad)
            if self.measures_noise:
                edges.append(findings.get(index) or Edge())
                edges[-1].target, edges[-1].size = target, self.note(grad)
        if edges:
            self._visits.append(Visit(number, sizes, edges))


def _device_type(gradients: Gradients) -> str:
    return next((x.device.type for x in gradients if x is not None), "cpu")
