"""Finds the nodes whose incoming gradient nobody can ask for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import ref

from torch import Tensor

from actnn._torch.autograd import node_number


class Unwatched:
    """A gradient can be had by a hook, through the node, or for as long as its tensor lives.

    One that two operators add to is left alone as well, since its sum is rounded.
    """

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.is_wanted = False  # until a node is made that a shortcut may lead to
        self.numbers: set[int] = set()  # of nodes; empty until the forward pass is over
        self._results: dict[int, Callable[[], Tensor | None]] = {}
        self._used: set[int] = set()
        self._watched: set[int] = set()

    def note(self, args: Sequence[object], out: object, first: int, end: int) -> None:
        """A call has made the nodes `first` to `end`."""
        for x in args[0] if args and type(args[0]) in (list, tuple) else args:  # type: ignore[attr-defined]
            if type(x) is Tensor and (node := x.grad_fn) and (number := node_number(node)) < first:
                (self._watched if number in self._used else self._used).add(number)
        if type(out) is Tensor:
            self._results[end - 1] = ref(out)

    def watch(self, x: Tensor) -> None:
        if (node := x.grad_fn) is not None:
            self._watched.add(node_number(node))

    def settle(self) -> None:
        for result in self._results.values():
            if (x := result()) is not None:
                self.watch(x)
        self.numbers |= self._results.keys() - self._watched
