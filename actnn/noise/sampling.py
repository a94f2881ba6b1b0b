"""A few numbers from every step, which show when the last measurement no longer holds.

They take about twenty tiny launches, whatever the size of the model, and nothing waits for them.
The numbers of the tests for extreme values travel with them.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn.codec.layout import is_dense
from actnn.noise.listening import Gradients, listen
from actnn.noise.probe import is_readable
from actnn.noise.recording import Transfer
from actnn.rules.hazards import Suspicion

_ACTIVATION_ELEMENTS, GRADIENT_ELEMENTS = 1024, 256
_PARAMETERS, _MOST_NODES = 3, 48
NOT_FINITE = 1000.0  # in place of a logarithm
# Of a step's packed tensors, from 1: the first few, and then ever fewer.
SAMPLED_POSITIONS = frozenset({3, *(2**power for power in range(20))})


class StepSample(NamedTuple):
    """Of one backward pass, on the host. Sizes are logarithms to base 2."""

    backward_pass: int
    elements: float  # of all that was packed
    levels: dict[str, float]  # the sizes of some activations, by key
    scale: float  # of the gradient that has come in, which a loss scale moves
    gradients: list[float]  # some elements of the last parameters' gradients, over that
    hazards: Sequence[str] = ()  # the keys of the tensors that had extreme values


def _spread_over(dense: Tensor, count: int) -> Tensor:
    stride = (dense.numel() - 1) // count
    stride = max(1, stride - 1 + stride % 2)  # odd, so that it walks through the columns
    return dense.detach().as_strided((min(count, dense.numel()),), (stride,))


def level_of(dense: Tensor) -> Tensor:
    level: Tensor = torch.linalg.vector_norm(
        _spread_over(dense, _ACTIVATION_ELEMENTS), 1, 0, True, dtype=torch.float32
    )
    return level


def _logarithm(x: float) -> float:
    return -NOT_FINITE if x == 0 else math.log2(x) if math.isfinite(x) else NOT_FINITE


class Sampler:
    """Of one backward pass."""

    def __init__(
        self,
        backward_pass: int,
        elements: int,
        levels: Mapping[str, Tensor],
        known: dict[str, float],
    ) -> None:
        """`levels` are still on the device, and those in `known` are not."""
        self._known = known
        self.backward_pass, self._elements, self._keys = backward_pass, elements, list(levels)
        self._levels, self._transfers = list(levels.values()), list[Transfer]()
        self._suspicions: list[tuple[Mapping[Suspicion, list[str]], Transfer]] = []
        self.has_begun = self._is_closed = False

    def add(self, suspicions: Mapping[Suspicion, list[str]]) -> None:
        """Send for the verdicts on some tests, each of which concerns some keys."""
        if suspicions:
            numbers = [x for each in suspicions for x in each.numbers]
            self._suspicions.append((suspicions, Transfer(numbers, torch.cat)))

    def _hazards(self) -> Iterator[str]:
        for suspicions, transfer in self._suspicions:
            numbers = iter(transfer.read().tolist())
            for each, keys in suspicions.items():
                own = islice(numbers, sum(x.numel() for x in each.numbers))
                yield from keys if each.judge([*own]) else ()

    def begin(self, node: Node, grad: Tensor) -> None:
        """Hooks the edges to the parameters that are nearest to the node, which is running."""
        self.has_begun = True
        if not (is_readable(grad) and grad.dtype is not torch.float64):
            return
        self._send(level_of(grad if is_dense(grad) else grad[(0,) * grad.dim()]))
        pending, wanted = deque([node]), _PARAMETERS
        for _ in range(_MOST_NODES):
            if not (pending and wanted):
                return
            node = pending.popleft()
            for index, (each, _) in enumerate(node.next_functions):
                if (leaf := getattr(each, "variable", None)) is None:
                    pending.extend(filter(None, [each]))
                elif wanted and isinstance(leaf, torch.nn.Parameter):
                    listen(node, partial(self._listener, index))
                    wanted -= 1

    def close(self) -> None:
        self._send()
        self._is_closed = True

    def has_arrived(self) -> bool:
        transfers = *self._transfers, *(x for _, x in self._suspicions)
        return self._is_closed and all(each.has_arrived() for each in transfers)

    def read(self) -> StepSample:
        values = np.concatenate([[], *(each.read() for each in self._transfers)])
        count = len(self._keys)
        levels = dict(zip(self._keys, map(_logarithm, values[:count].tolist()), strict=True))
        scale, gradients = float(values[count : count + 1].sum()), values[count + 1 :]
        is_usable = 0 < scale < math.inf and np.isfinite(gradients).all()
        return StepSample(
            self.backward_pass,
            _logarithm(self._elements),
            levels | self._known,
            _logarithm(scale) if is_usable else NOT_FINITE,
            (gradients / scale).tolist() if is_usable else [],
            [*self._hazards()],
        )

    def _listener(self, index: int, _: Gradients) -> Callable[[Gradients], None]:
        return partial(self._after, index)

    def _after(self, index: int, results: Gradients) -> None:
        grad = results[index]
        if not self._is_closed and grad is not None and is_readable(grad) and is_dense(grad):
            self._send(_spread_over(grad, GRADIENT_ELEMENTS))

    def _send(self, *numbers: Tensor) -> None:
        """At once, so that they add nothing to the peak. The levels go with the first."""
        found, self._levels = [*self._levels, *numbers], []
        if found:
            self._transfers.append(Transfer(found, torch.cat))
