"""Stands between Dynamo and the back end, for one graph.

Each operator of the graph is wrapped so that it runs under a mode: a tracing one while the back end
derives the backward graph, and the real one in the few steps that the controller measures, which
run without the back end.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from actnn._torch import checkpoints, compiler, dispatch, features
from actnn._torch.modules import running_modules
from actnn.run.compiled.marks import Mark
from actnn.run.compiled.running import Run, running
from actnn.run.compiled.tracing import Input, Operation, Place, Tracer
from actnn.run.runner import thread
from actnn.run.weights import is_weight
from actnn.tape import Fills

_graphs: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def compressed_call(graph: int, index: int, /, *args: Any, **kwargs: Any) -> Any:
    """What stands in a graph in place of an operator."""
    tracer = _graphs[graph].tracer
    operation = tracer.operations[index]
    if dispatch.is_functionalizing():
        return tracer.trace(index, args, kwargs)
    run = None if dispatch.is_faking() else running()
    return run.call(operation, args, kwargs) if run else operation.function(*args, **kwargs)


def _function_of(node: fx.Node) -> Callable[..., Any]:
    if compiler.is_data_getter(node.target):  # which no mode would see
        return attrgetter("data")
    if callable(target := node.target):
        return target
    return lambda self, *args, **kwargs: getattr(self, target)(*args, **kwargs)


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
        return Input(False, Fills.NO)
    mode = thread.runner
    return Input(is_weight(x), mode.fills.of(x) if mode else Fills.NO)


class Graph:
    def __init__(
        self,
        backend: compiler.Backend,
        modules: dict[int, nn.Module],
        module: fx.GraphModule,
        inputs: list[Any],
    ) -> None:
        _graphs[number := next(_numbers)] = self
        self.tracer = Tracer()
        with dispatch.without_mode(torch.overrides.TorchFunctionMode):
            self._wrap_operators(number, module.graph, modules, inputs)
        module.recompile()
        self._uncompiled = fx.GraphModule(module, _copy_of(module.graph))
        # Inside a checkpoint nothing would be packed, and the plain graph is the quicker one.
        self.tracer.is_plain = checkpoints.is_checkpointed() or checkpoints.must_stand_down()
        self._compiled = backend(module, inputs)

    def run(self, *inputs: Any) -> Any:
        with Run.opened(self.tracer, inputs) as run:
            outputs = (self._compiled if run.may_be_compiled else self._uncompiled)(*inputs)
            run.finish(outputs)
            return outputs

    def _wrap_operators(
        self, number: int, graph: fx.Graph, modules: dict[int, nn.Module], inputs: list[Any]
    ) -> None:
        positions = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
        described = {node: _described(inputs[at]) for node, at in positions.items()}
        self.tracer.inputs = list(described.values())
        mode, outer = thread.runner, list(running_modules())
        roots: list[tuple[int | None, Mark]] = [(None, mode.scopes[-1].mark())] if mode else []
        self.tracer.roots = {at: (mark.signature, mark.owner._options.form) for at, mark in roots}
        indices: dict[fx.Node, int] = {}
        for node in list(graph.nodes):
            if node.target is torch.ops.actnn.enter_module.default:
                position = positions[node.args[0]]
                roots.append((position, mark := Mark.of(inputs[position])))
                self.tracer.roots[position] = mark.signature, mark.owner._options.form
                graph.erase_node(node)
            elif node.target is torch.ops.actnn.leave_module.default:
                roots.pop()
                graph.erase_node(node)
            elif roots and _suits(node):
                root, mark = roots[-1]
                inner = [modules.get(each or 0) for each in compiler.module_ids(node)]
                name, excluded = mark.owner._locate([*filter(None, inner), *outer])
                # One that Dynamo does not show may be among the excluded.
                if None in inner and mark.owner._may_exclude:
                    excluded = excluded or "excluded"
                arguments: list[fx.Node] = []
                fx.node.map_arg((node.args, node.kwargs), arguments.append)
                tensors = (
                    each for each in arguments if isinstance(each.meta.get("example_value"), Tensor)
                )
                operation = Operation(
                    _function_of(node),
                    Place.within(root, mark.name, name, excluded),
                    {at: described[each] for at, each in enumerate(tensors) if each in described},
                )
                indices[node] = len(self.tracer.operations)
                self.tracer.operations.append(operation)
                node.op, node.target = "call_function", compressed_call
                node.args = number, indices[node], *node.args
        outputs: Any = graph.output_node().args[0]
        self.tracer.outputs = [indices.get(each) for each in outputs]


def _copy_of(graph: fx.Graph) -> fx.Graph:
    """The back end may change the original."""
    copied = fx.Graph()
    copied.output(copied.graph_copy(graph, {}))
    return copied


def take_over_compilation() -> None:
    """Puts a `Graph` between Dynamo and the back end, for the graph that is being traced."""
    if not compiler.wrap_backend(
        lambda backend, modules: lambda *job: Graph(backend, modules, *job).run
    ):
        features.switch_off(features.COMPILE, "a part of Dynamo that actnn relies on")
        features.warn_of_missing()
