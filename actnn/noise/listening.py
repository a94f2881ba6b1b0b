"""Shows a listener the gradients that enter a node and those that leave it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch.compiler import never_compiled

Gradients = Sequence[Tensor | None]
# It is given the node's incoming gradients, and returns what is then given its results.
Listener = Callable[[Gradients], Callable[[Gradients], None]]


def listen(node: Node, listener: Listener) -> None:
    """A hook makes autograd keep the incoming gradients alive, so a block calls its own."""
    if (listeners := getattr(node, "actnn_listeners", None)) is not None:
        listeners.append(listener)
    else:
        node.register_hook(never_compiled(lambda results, inflow: listener(inflow)(results)))
