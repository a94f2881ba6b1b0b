"""Repeats one operator's backward with more noise in each tensor that it reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.autograd import function_of, gradient_shapes
from actnn.codec.encoding import encode
from actnn.codec.layout import DTYPES, flat, is_dense
from actnn.noise.probe import Gradients, Probe, is_readable
from actnn.noise.recording import Edge
from actnn.noise.sketch import flip_signs_, sketch
from actnn.saved.entry import Entry

_CARRIED_BITS = 3
_LONGEST_CARRY = 8
_LONGEST_WAY_TO_A_WEIGHT = 4  # a cast, a transpose, a view
_PIECES = 16


class Backward(Protocol):
    def __call__(
        self, grad: Tensor, disturbed: Entry | None = None, needs: tuple[bool, ...] | None = None
    ) -> Gradients: ...


def _leads_to_weight(node: Node | None) -> bool:
    for _ in range(_LONGEST_WAY_TO_A_WEIGHT):
        if node is None or hasattr(node, "variable"):
            return node is not None
        if len(node.next_functions) != 1 or function_of(node) is not None:
            break
        node = node.next_functions[0][0]
    return False


def _weights_of(node: Node) -> tuple[bool, ...]:
    return tuple(_leads_to_weight(each) for each, _ in node.next_functions)


def _follower(node: Node) -> Node | None:
    """The node that gets the gradient of the first input, if it is ours too."""
    first = node.next_functions[0][0]
    return first if first is not None and function_of(first) is function_of(node) else None


def _is_near_the_input(node: Node) -> bool:
    for _ in range(_LONGEST_CARRY):
        if (follower := _follower(node)) is None:
            return node.next_functions[0][0] is None
        node = follower
    return False


class Trials:
    """A norm's error lies along its own input. The layer before it magnifies that hundreds of times
    more than it does the gradient, and so does a first layer, whose inputs are much alike. So an
    error is carried on as a tensor: one operator further, and near the input all the way.
    """

    def __init__(self, probe: Probe, node: Node, backward: Backward, room: float) -> None:
        """A trial holds an extra tensor only if that has at most `room` bytes."""
        self._probe, self._node, self._backward, self._room = probe, node, backward, room
        self._shapes, self._weights = gradient_shapes(node), _weights_of(node)
        self._follower = _follower(node)
        self._edges: defaultdict[int, Edge] = defaultdict(Edge)

    def run(self, grad: Tensor, entries: Sequence[Entry]) -> Gradients:
        """`backward(grad)`, untouched."""
        self._follow_carried(grad)
        if entries and any(self._weights) and grad.nbytes <= self._room:
            flipped = self._backward(flip_signs_(grad.clone()), needs=self._weights)
            for index, size in self._at_weights(flipped).items():
                self._edges[index].incoherent = size
            del flipped
        carries = (
            len(entries) == 1
            and self._follower is not None
            and any(_weights_of(self._follower))
            and self._shapes[0] is not None
            and tuple(self._shapes[0]) == grad.shape
            and 2 * grad.numel() <= self._room
        )
        trials, disturbed = {}, None
        for entry in entries:
            self._probe.trial_variances[entry] = entry.trial_variance
            results = self._backward(grad, entry)
            trials[entry] = self._sketches(results)
            if carries and (first := results[0]) is not None and first.dtype in DTYPES:
                # Half the memory. Its round-off is white, which nothing magnifies.
                disturbed = first.to(torch.bfloat16, copy=True)
            results, first = (), None
        gradients = self._backward(grad)
        for index, real in self._sketches(gradients).items() if trials else ():
            for entry, found in trials.items():
                self._edges[index].errors[entry] = self._probe.note(found[index] - real)
        if disturbed is not None and (first := gradients[0]) is not None:
            self._carry_difference(entries[0], disturbed, first)
        self._probe.add_findings(self._node, self._edges)
        return gradients

    def _sketches(self, gradients: Gradients, only: Sequence[bool] = ()) -> dict[int, Tensor]:
        return {
            index: sketch(x.sum_to_size(shape))
            for index, (x, shape) in enumerate(zip(gradients, self._shapes, strict=True))
            if x is not None and shape is not None and is_readable(x) and (not only or only[index])
        }

    def _at_weights(self, gradients: Gradients) -> dict[int, int]:
        found = self._sketches(gradients, self._weights)
        return {index: self._probe.note(each) for index, each in found.items()}

    def _follow_carried(self, grad: Tensor) -> None:
        carried = self._probe.carried.pop(self._probe.number_of(self._node), [])
        goes_on = bool(carried) and self._follower is not None and _is_near_the_input(self._node)
        needs = None if goes_on and grad.nbytes <= self._room else self._weights
        for entry, error in carried if needs is None or any(needs) else ():
            results = self._backward(error.dequantize().to(grad.dtype), needs=needs)
            for index, size in self._at_weights(results).items():
                self._edges[index].carried[entry] = size
            if needs is None and results[0] is not None and self._shapes[0] is not None:
                self._carry(entry, results[0].sum_to_size(self._shapes[0]))
            del results

    def _carry_difference(self, entry: Entry, disturbed: Tensor, real: Tensor) -> None:
        if is_dense(real) and real.stride() == disturbed.stride():
            for a, b in zip(flat(disturbed).chunk(_PIECES), flat(real).chunk(_PIECES), strict=True):
                a.sub_(b)  # in pieces, because mixed types take a temporary
            self._carry(entry, disturbed)

    def _carry(self, entry: Entry, error: Tensor) -> None:
        if self._follower is not None and error.dtype in DTYPES and is_dense(error):
            waiting = self._probe.carried.setdefault(self._probe.number_of(self._follower), [])
            waiting.append((entry, encode(error, _CARRIED_BITS, 0, "dither", False, ())))
