"""`Program`: a graph of Dynamo's, with the place in the model of each of its operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from actnn._torch import compiler, dispatch
from actnn._torch.modules import running_modules
from actnn.run.compiled.markers import ModuleMarker
from actnn.run.runner import thread
from actnn.run.weights import is_weight
from actnn.tape import Fills

Root = int | None  # the input that tags a module; None for the scope around the graph


class Place(NamedTuple):
    root: Root
    name: str
    is_relative: bool  # to the name of the root
    excluded: str

    @classmethod
    def within(cls, root: Root, root_name: str, name: str, excluded: str) -> Place:
        if f"{name}.".startswith(f"{root_name}.") or not root_name:
            return cls(root, name[len(root_name) :].lstrip("."), True, excluded)
        return cls(root, name, False, excluded)

    def under(self, root_name: str) -> str:
        return ".".join(filter(None, [root_name * self.is_relative, self.name]))


class Input(NamedTuple):
    is_weight: bool
    fills: Fills


class Operation(NamedTuple):
    """A call that the rules may take."""

    function: Callable[..., Any]
    place: Place
    inputs: dict[int, Input]  # which of its tensors come from outside the graph


class Block(NamedTuple):
    """Of a peak budget."""

    root: int
    nodes: range
    inputs: list[fx.Node]  # its activations


def function_of(node: fx.Node) -> Callable[..., Any]:
    if compiler.is_data_getter(node.target):  # which no mode would see
        return attrgetter("data")
    if callable(target := node.target):
        return target
    if node.op == "call_module":
        return node.graph.owning_module.get_submodule(target)  # type: ignore[union-attr]
    if node.op == "get_attr":
        return lambda: attrgetter(target)(node.graph.owning_module)
    return lambda self, *args, **kwargs: getattr(self, target)(*args, **kwargs)


def tensors_read_by(node: fx.Node) -> list[fx.Node]:
    arguments: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), arguments.append)
    return [each for each in arguments if isinstance(each.meta.get("example_value"), Tensor)]


def _examples(nodes: Sequence[fx.Node]) -> Iterator[object]:
    for node in nodes:
        example = node.meta.get("example_value")
        yield from example if isinstance(example, (tuple, list)) else [example]


def _suits(node: fx.Node) -> bool:
    """Rules cannot see into a higher-order operator, nor decide by sizes that depend on data."""
    if node.op not in ("call_function", "call_method") or compiler.is_higher_order(node.target):
        return False
    makes_tensors = any(isinstance(each, Tensor) for each in _examples([node]))
    writes = getattr(node.target, "__name__", node.target) in ("setitem", "__setitem__")
    examples = _examples([node, *node.all_input_nodes])
    return (makes_tensors or writes) and not any(map(compiler.has_size_from_data, examples))


def _described(x: object) -> Input:
    if not (isinstance(x, Tensor) and dispatch.is_ordinary(x)):
        return Input(isinstance(x, nn.Parameter), Fills.NO)
    runner = thread.runner
    return Input(is_weight(x), runner.fills.of(x) if runner else Fills.NO)


class Program:
    """It takes the marks out of the graph. Nodes are known by their number in `nodes`."""

    def __init__(
        self, module: fx.GraphModule, modules: dict[int, nn.Module], inputs: Sequence[Any]
    ) -> None:
        self.module, self.placeholders = module, module.graph.find_nodes(op="placeholder")
        self.inputs = [*map(_described, inputs)]  # as in the example
        self.nodes: list[fx.Node] = []
        self.operations: dict[int, Operation] = {}
        self.blocks: list[Block] = []
        self.roots: list[Root] = []  # in the order in which they begin
        self._read(modules, inputs)
        module.recompile()
        self.activations = [
            at
            for at, x in enumerate(inputs)
            if isinstance(x, Tensor) and not (self.inputs[at].is_weight or at in self.roots)
        ]
        examples = enumerate(x.meta.get("example_value") for x in self.placeholders)
        self.symbols = {at: compiler.formula_of(x) for at, x in examples if type(x) is torch.SymInt}
        devices = [x.device for x in inputs if isinstance(x, Tensor) and not x.is_cpu]
        self.device = devices[0] if devices else torch.device("cpu")
        # Sizes may add nodes, so operations have numbers of their own that stay the same.
        self.ranks = {number: rank for rank, number in enumerate(self.operations)}
        names = ((str(self.nodes[at].target), x.place.name) for at, x in self.operations.items())
        self.kind = hash(tuple(names))
        self.last_read_by: defaultdict[int, list[fx.Node]] = defaultdict(list)
        numbers = {node: number for number, node in enumerate(self.nodes)}
        for node, own in numbers.items():
            self.last_read_by[max(map(numbers.__getitem__, node.users), default=own)].append(node)
        self.outputs = [numbers.get(each) for each in self.nodes[-1].args[0]]  # type: ignore[arg-type,union-attr]

    def _read(self, modules: dict[int, nn.Module], inputs: Sequence[Any]) -> None:
        graph, runner, outer = self.module.graph, thread.runner, list(running_modules())
        positions = {node: at for at, node in enumerate(self.placeholders)}
        opened: list[tuple[Root, ModuleMarker, int]] = []
        if runner is not None:
            opened.append((None, runner.scopes[-1].mark(), 0))
            self.roots.append(None)
        for node in list(graph.nodes):
            if node.target is torch.ops.actnn.enter_module.default:
                self.roots += [at] if (at := positions[node.args[0]]) not in self.roots else []
                opened.append((at, ModuleMarker.of(inputs[at]), len(self.nodes)))
                graph.erase_node(node)
            elif node.target is torch.ops.actnn.leave_module.default:
                self._close(*opened.pop(), [mark for _, mark, _ in opened], positions)
                graph.erase_node(node)
            else:
                if opened and _suits(node):
                    root, mark, _ = opened[-1]
                    inner = [modules.get(each or 0) for each in compiler.module_ids(node)]
                    name, excluded = mark.owner._locate([*filter(None, inner), *outer])
                    # One that Dynamo does not show may be among the excluded.
                    if None in inner and mark.owner._may_exclude:
                        excluded = excluded or "excluded"
                    read = enumerate(tensors_read_by(node))
                    self.operations[len(self.nodes)] = Operation(
                        function_of(node),
                        Place.within(root, mark.name, name, excluded),
                        {at: self.inputs[positions[x]] for at, x in read if x in positions},
                    )
                self.nodes.append(node)

    def _close(
        self,
        root: Root,
        mark: ModuleMarker,
        first: int,
        outer: list[ModuleMarker],
        positions: dict[fx.Node, int],
    ) -> None:
        if (budget := mark.owner._peak) is None or root is None:
            return
        if outer and (model := outer[0].module_and_member()[0]) is not None:
            budget.blocks_of(model)
        if not (outer and first < len(self.nodes) and budget.is_block(mark.module_and_member()[0])):
            return
        inside = self.nodes[first:]
        read = dict.fromkeys(x for node in inside for x in tensors_read_by(node))
        skipped = {*inside, *(x for x, at in positions.items() if self.inputs[at].is_weight)}
        block = Block(root, range(first, len(self.nodes)), [x for x in read if x not in skipped])
        self.blocks = [*(each for each in self.blocks if each.nodes.start < first), block]

    def stretch_of(self, number: int) -> int:
        """0 before the first block, 1 in it, 2 after it, and so on."""
        return sum((number >= x.nodes.start) + (number >= x.nodes.stop) for x in self.blocks)

    @cached_property
    def stretches(self) -> set[int]:
        """Those that have an operation."""
        return {*map(self.stretch_of, self.operations)}

    @cached_property
    def gradient_bytes(self) -> list[int]:
        """That wait during each stretch's backward, since a graph returns them all at its end."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        found = [0] * (2 * len(self.blocks) + 1)
        for node, described in zip(self.placeholders, self.inputs, strict=True):
            if described.is_weight and (x := node.meta["example_value"]).requires_grad:
                last = max(map(numbers.__getitem__, node.users), default=0)
                for stretch in range(self.stretch_of(last) + 1):
                    found[stretch] += compiler.hint(x.numel()) * x.element_size()
        return found

    def weights_among(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [x for x, described in zip(inputs, self.inputs, strict=True) if described.is_weight]

    def sizes_of(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(size for at in self.activations for size in inputs[at].shape)
