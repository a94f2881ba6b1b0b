"""A block's forward and backward passes as one graph of ATen operators, with symbolic sizes."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, NamedTuple

import torch

from actnn._torch.operators import OperatorInfo, describe, python_source

Dim = Any  # an int, or a sympy expression in the graph's symbols
Sizes = Mapping[str, int]  # a value for each symbol
SIZE_FUNCTIONS = {"math": math, "torch": torch}  # the names that a size's source may use


@functools.cache
def _compiled(size: Dim) -> CodeType:
    return compile(python_source(size), "<size>", "eval")


def evaluate(size: Dim, sizes: Sizes) -> int:
    """Return the value of a size that may be symbolic."""
    return size if type(size) is int else eval(_compiled(size), SIZE_FUNCTIONS, sizes)


def is_symbolic(thing: object) -> bool:
    return hasattr(thing, "free_symbols")


class Spec(NamedTuple):
    """What is known of a tensor before it exists."""

    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: torch.Tensor) -> Spec:
        return cls(tuple(x.shape), x.stride(), x.dtype, x.device)

    @property
    def numel(self) -> Dim:
        return math.prod(self.shape)

    @property
    def distinct(self) -> Dim:
        """The number of elements, counting those that a broadcast repeats only once."""
        return math.prod(self.shape[dim] for dim in self.moving_dims)

    @property
    def moving_dims(self) -> list[int]:
        """The dimensions along which the address changes."""
        return [d for d, size in enumerate(self.shape) if size != 1 and self.strides[d] != 0]

    @property
    def has_no_gaps(self) -> bool:
        """Whether its distinct elements provably fill one stretch of memory."""
        pending, step = self.moving_dims, 1
        while pending:
            dim = next((d for d in pending if self.strides[d] == step), None)
            if dim is None:
                return False
            pending.remove(dim)
            step *= self.shape[dim]
        return True

    @property
    def is_dense(self) -> bool:
        return self.has_no_gaps and self.distinct == self.numel

    @property
    def is_contiguous(self) -> bool:
        wanted = self.contiguous(self.shape).strides
        return all(
            size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    def contiguous(self, shape: tuple[Dim, ...]) -> Spec:
        """Return a contiguous tensor of the same type with this shape."""
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return self._replace(shape=shape, strides=strides)

    def memory_order(self, sizes: Sizes) -> list[int]:
        """Return the moving dimensions, from the outermost in memory to the innermost."""
        return sorted(self.moving_dims, key=lambda dim: -evaluate(self.strides[dim], sizes))

    def compacted(self, sizes: Sizes) -> Spec:
        """Return the layout of a dense copy that keeps the order of the dimensions."""
        if self.is_dense:
            return self
        order, strides, step = self.memory_order(sizes), [1] * len(self.shape), 1
        for dim in reversed([*(d for d in range(len(self.shape)) if d not in order), *order]):
            strides[dim], step = step, step * self.shape[dim]
        return self._replace(strides=tuple(strides))

    def at(self, sizes: Sizes) -> Spec:
        """Return the same with numbers in place of symbols."""
        shape, strides = (tuple([evaluate(x, sizes) for x in each]) for each in self[:2])
        return Spec(shape, strides, self.dtype, self.device)

    def nbytes(self, sizes: Sizes) -> int:
        count = math.prod([evaluate(self.shape[dim], sizes) for dim in self.moving_dims])
        return count * self.dtype.itemsize


class Role(enum.Enum):
    """Where an input of the graph comes from."""

    PARAMETER = enum.auto()
    BUFFER = enum.auto()  # any other tensor that a module holds
    ARGUMENT = enum.auto()
    GRADIENT = enum.auto()  # of an output


@dataclass(eq=False)
class Node:
    """One value: an input, or the result of an operator on other nodes."""

    op: Any = None  # None for an input
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    spec: Spec | None = None  # None unless it is one tensor
    role: Role | None = None
    module: str = ""  # the path within the block of the module that it belongs to
    label: str = ""  # the function that the model called, for the report

    def __post_init__(self) -> None:
        self.inputs = [*dict.fromkeys(nodes_in([self.args, *self.kwargs.values()]))]
        self.info: OperatorInfo = describe(self.op)
        self.is_gradient: bool = self.role is Role.GRADIENT or any(
            each.is_gradient for each in self.inputs
        )

    def __repr__(self) -> str:
        return f"<{self.name or self.role} {self.spec and self.spec.shape}>"

    @property
    def name(self) -> str:
        """The operator's name, without its overload."""
        return self.info.name

    @property
    def tensor(self) -> Spec:
        assert self.spec is not None
        return self.spec

    @property
    def is_item(self) -> bool:
        """Whether it picks one result of an operator that has several."""
        return self.op is operator.getitem

    @property
    def is_view(self) -> bool:
        return self.info.is_view or (self.is_item and self.args[0].info.is_view)

    @property
    def root(self) -> Node:
        """The node that owns its memory."""
        return self.args[0].root if self.is_view else self

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """All arguments by name, with their defaults."""
        return (
            self.info.defaults | dict(zip(self.info.names, self.args, strict=False)) | self.kwargs
        )

    def with_arguments(self, arguments: Mapping[str, Any]) -> Node:
        """Return a copy in which these arguments, given by name, have other values."""
        names = self.info.names or [str(at) for at in range(len(self.args))]
        args = tuple(arguments.get(name, x) for name, x in zip(names, self.args, strict=False))
        kwargs = {name: arguments.get(name, x) for name, x in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)

    def with_inputs(self, function: Callable[[Node], Any]) -> Node:
        """Return a copy that reads `function(input)` in place of each input."""
        args, kwargs = map_nodes(function, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)


def nodes_in(things: Iterable[Any]) -> Iterator[Node]:
    for thing in things:
        if isinstance(thing, Node):
            yield thing
        elif isinstance(thing, (tuple, list)):
            yield from nodes_in(thing)


def map_nodes(function: Callable[[Node], Any], thing: Any) -> Any:
    """Apply `function` to the nodes within lists, tuples and dictionaries."""
    if isinstance(thing, Node):
        return function(thing)
    if type(thing) in (tuple, list):
        return type(thing)(map_nodes(function, each) for each in thing)
    if type(thing) is dict:
        return {key: map_nodes(function, each) for key, each in thing.items()}
    return thing


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Return the nodes and all that they are made from, operands first.

    A node for which `stop` holds is listed, but not what it is made from.
    """
    found: dict[Node, None] = {}
    entered: set[Node] = set()
    pending = [*nodes][::-1]
    while pending:
        if (node := pending[-1]) in entered:
            found[pending.pop()] = None
        else:
            entered.add(node)
            pending += [] if stop(node) else [x for x in node.inputs[::-1] if x not in entered]
    return [*found]


def users_in(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        users.setdefault(node, [])
        for each in node.inputs:
            users.setdefault(each, []).append(node)
    return users


class SizeSource(NamedTuple):
    """Where a symbol's value is found: in an integer input, or in a dimension of a tensor."""

    position: int
    dim: int | None = None


@dataclass(eq=False)
class Graph:
    """A traced block. `forward` and `backward` list their operators in the order of PyTorch's."""

    inputs: Sequence[Node]
    forward: Sequence[Node]
    outputs: Sequence[Any]  # nodes, and sizes or constants that the block returns
    output_gradients: Sequence[Node | None]  # one for each output
    backward: Sequence[Node]
    input_gradients: Sequence[Node | None]  # one for each input
    # The inputs that the block overwrites, by position. Their new values are the first outputs.
    mutated: Sequence[int]
    symbols: Mapping[str, SizeSource]
    example_sizes: Sizes
    has_checkpoints: bool  # its code asks for recomputation, by `torch.utils.checkpoint`

    @functools.cached_property
    def device(self) -> torch.device:
        devices = [x.spec.device for x in self.forward if x.spec]
        return next((x for x in devices if x.type != "cpu"), torch.device("cpu"))

    @functools.cached_property
    def arguments(self) -> list[int]:
        """The positions of the tensors that the block is called with."""
        return [at for at, x in enumerate(self.inputs) if x.role is Role.ARGUMENT and x.spec]

    @functools.cached_property
    def tokens(self) -> Dim:
        """The number of rows of its first result, in which the last dimension has the features."""
        return math.prod(next(filter(None, self.output_gradients)).tensor.shape[:-1])

    @functools.cached_property
    def labels(self) -> set[str]:
        return {x.label for x in self.forward}

    @functools.cached_property
    def users(self) -> dict[Node, list[Node]]:
        """The operators of the forward pass that read each node."""
        return users_in([*self.inputs, *self.forward])
