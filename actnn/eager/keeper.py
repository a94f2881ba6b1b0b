"""Finds each new autograd node of the eager path, and has its saved tensors replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.autograd import next_node_number, node_number
from actnn._torch.modules import forward_modules
from actnn.codec.projection import Projection
from actnn.eager.nodes import MAGNIFIED, Origin
from actnn.eager.replacing import NodeKeeper
from actnn.rules.conditioning import KEEPS_RANGE
from actnn.runtime.derivatives import Taker
from actnn.runtime.offers import Offer
from actnn.runtime.step import Step
from actnn.runtime.storages import elements_key, notes_of

_MOST_TURNS = 256  # in one module; later ones, as of a long loop, share a name


class Keeper:
    """Serves one step. `locate` returns the running module's name, and why it stays exact."""

    def __init__(self, step: Step, locate: Callable[[], tuple[str, str]]) -> None:
        self.step, self.locate = step, locate
        self.unseen = next_node_number()  # nodes from this number on have not been looked into
        self._turns: dict[str, int] = {}
        self._projected: tuple[object, Projection, Tensor] | None = None
        self.offers: list[Offer] = []  # they last until the forward pass ends
        self._exponentials = set[int]()  # the numbers of the nodes that have such a factor
        self._square: NodeKeeper | None = None  # the latest node, if it waits to see its reader

    def key_for(self, module: str, label: str) -> str:
        """Return the name of the next tensor there. It depends on no shape."""
        key = f"{module}:{label}:"
        turn = self._turns[key] = self._turns.get(key, 0) + 1
        return f"{key}{min(turn, _MOST_TURNS)}"

    def catch_up(
        self, nodes: Iterable[Node | None], origin: Origin = Origin(), first: int = 0
    ) -> None:
        """Look into these nodes and unseen ones behind. `origin` made those from `first` on."""
        found: dict[Node, None] = {}
        pending, stop = [*nodes], next_node_number()
        while pending:
            node = pending.pop()
            if node is not None and node not in found and self.unseen <= node_number(node) < stop:
                found[node] = None
                pending += (each for each, _ in node.next_functions)
        self.unseen = stop
        for node in sorted(found, key=node_number):
            self.settle(node)
            keeper = NodeKeeper(self, node, origin if node_number(node) >= first else Origin())
            if keeper.operator == "exp" or (
                self._exponentials
                and keeper.operator in KEEPS_RANGE
                and any(self.has_exponential(x) for x, _ in node.next_functions)
            ):
                self._exponentials.add(node_number(node))
            if keeper.is_square():
                self._square = keeper
            else:
                keeper.run()

    def has_exponential(self, node: Node | None) -> bool:
        return node is not None and node_number(node) in self._exponentials

    def projected(self, x: Tensor, share: float) -> tuple[Projection, Tensor]:
        """Return a random projection and its result, which consecutive readers of `x` share."""
        key = notes_of(x), elements_key(x), x.shape, x.stride()
        if self._projected is None or self._projected[0] != key:
            projection = Projection.of(x.shape[-1], share, self.step.next_seed())
            self._projected = key, projection, projection.down(x).contiguous()
        return self._projected[1:]

    def before_reading_gradient(self, x: Tensor) -> None:
        """Refuse if a forward pass reads a derivative that its own `backward()` has made lossy."""
        key, is_weight = self.step.lossy_read, isinstance(x, torch.nn.Parameter)
        if key and not is_weight and (module := next(forward_modules(), None)) is not None:
            raise Taker.of(module).refusal(key)

    def settle(self, reader: Node | None = None) -> None:
        """A square's operand is packed only if long rows of it are summed. See conditioning.py."""
        square, self._square = self._square, None
        if square is not None:
            square.run("" if reader and square.is_summed_by(reader) else MAGNIFIED)
