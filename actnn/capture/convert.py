"""Converts AOTAutograd's joint graph into actnn's own, or says why a block must not run from it."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from actnn._torch.compiler import formula_of, has_size_from_data, hint
from actnn._torch.dispatch import is_fake
from actnn._torch.draws import IN_MEMORY_ORDER
from actnn._torch.operators import describe, is_operator
from actnn._torch.tracing import description_of, has_checkpoints, is_in_backward, origin_of
from actnn.capture.branches import with_switches
from actnn.graph import Graph, Node, Role, SizeSource, Spec, ancestors, is_symbolic, nodes_in
from actnn.rules.norms import BATCH_NORMS, ROW_NORMS, RUNNING_STATISTICS
from actnn.rules.values import is_random

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class UnsuitableError(Exception):
    """The block is traceable, but running it from its graph could change what it does."""


class _Constant:
    """A tensor that the block's code makes from Python numbers."""

    __name__ = "constant"

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def __call__(self) -> Tensor:
        return self._value


def _spec_of(example: object) -> Spec | None:
    if not isinstance(example, Tensor):
        return None
    if not is_fake(example) or example.layout is not torch.strided or example.is_nested:
        raise UnsuitableError("it uses a sparse tensor or a tensor subclass")
    if example.is_conj() or example.is_neg() or has_size_from_data(example):
        raise UnsuitableError("it uses a lazy view, or a size that depends on data")
    shape, strides = (tuple(map(formula_of, x)) for x in (example.shape, example.stride()))
    return Spec(shape, strides, example.dtype, example.device)


def _plain(thing: Any) -> Any:
    """Return arguments with Python's own containers in place of fx's."""
    if isinstance(thing, (list, tuple)):
        return [_plain(each) for each in thing]
    return thing


def _feeds_forward(node: fx.Node) -> bool:
    return any(
        _feeds_forward(x) if describe(x.target).name in ("detach", "alias") else x.op != "output"
        for x in node.users
        if not is_in_backward(x)
    )


def _convert(node: fx.Node, values: Mapping[fx.Node, Any], paths: Mapping[int, str]) -> Any:
    example, op = node.meta.get("val"), node.target
    if isinstance(example, _SYMBOLIC):
        if has_size_from_data(example):
            raise UnsuitableError("it has a size that depends on data")
        return formula_of(example)
    if not (is_operator(op) or op is operator.getitem):
        if isinstance(example, (int, float)):
            return example
        raise UnsuitableError(f"it calls {getattr(op, '__name__', op)}")
    info = describe(op)
    if info.is_mutable or "c10d" in info.namespace or info.namespace == "profiler":
        raise UnsuitableError(f"{op} has side effects")
    given: Any = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    args, kwargs = given
    # Autograd detaches what it saves. The model's own `detach` stays, for a double backward.
    if info.name == "alias" or (info.name == "detach" and not _feeds_forward(node)):
        return args[0]
    rest = [kwargs.get(x, info.defaults.get(x)) for x in info.names[len(args) : info.positional]]
    kwargs = {
        key: _plain(x) for key, x in kwargs.items() if key not in info.names[: info.positional]
    }
    modules, label = origin_of(node)
    module = next((paths[each] for each in modules if each in paths), "")
    if info.name in ROW_NORMS and not (x := args[0]).tensor.is_contiguous:
        # The kernel would make this copy itself. As a value of the graph, it can be packed by rows.
        layout = {"memory_format": torch.contiguous_format}
        args = (
            Node(
                torch.ops.aten.clone.default,
                (x,),
                layout,
                x.tensor.contiguous(x.tensor.shape),
                None,
                module,
                label,
            ),
            *args[1:],
        )
    if info.name.startswith("unsafe_"):
        raise UnsuitableError(f"{op} hides that its results are views")
    found = Node(op, (*_plain([*args, *rest]),), kwargs, _spec_of(example), None, module, label)
    is_dropout = op is torch.ops.aten.bernoulli.p and args[0].name == "empty_like"
    if is_dropout and args[0].spec != found.spec:
        found = replace(found, op=IN_MEMORY_ORDER, args=found.args[:2], kwargs={})
    if is_in_backward(node) and is_random(found):  # it must draw in backward, and only once
        return Node(op, found.args, kwargs, found.spec, Role.GRADIENT, module, label)
    return found


def _symbols_in(inputs: Sequence[fx.Node]) -> tuple[dict[str, SizeSource], dict[str, int]]:
    sources, examples = dict[str, SizeSource](), dict[str, int]()
    for position, node in enumerate(inputs):
        example = node.meta.get("val")
        sizes = [*enumerate(example.shape)] if isinstance(example, Tensor) else [(None, example)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and getattr(formula_of(size), "is_Symbol", False):
                sources.setdefault(str(formula_of(size)), SizeSource(position, dim))
                examples[str(formula_of(size))] = hint(size)
    return sources, examples


def _check_symbols(values: Sequence[Any], known: Mapping[str, SizeSource]) -> None:
    specs = [x.spec for x in values if isinstance(x, Node) and x.spec]
    sizes = {
        *(x for x in values if is_symbolic(x)),
        *(x for s in specs for x in (*s.shape, *s.strides)),
    }
    if any(str(each) not in known for x in sizes if is_symbolic(x) for each in x.free_symbols):
        raise UnsuitableError("it has a size that its inputs do not tell")


def _check_statistics(graph: Graph) -> None:
    """A batch norm updates its running statistics, though its schema does not say so."""
    updating = {x for x in graph.forward if x.name in BATCH_NORMS and x.arguments["training"]}
    running = {
        x.root
        for node in updating
        for x in nodes_in(node.arguments[name] for name in RUNNING_STATISTICS)
    }
    if any(
        x.root in running for node in graph.forward if node not in updating for x in node.inputs
    ):
        raise UnsuitableError("it reads running statistics that it also updates")


def _check_outputs(graph: Graph, may_nest: bool) -> None:
    tensors = [x for x in graph.outputs if isinstance(x, Node)]
    roots = [x.root for x in tensors]
    if len(set(roots)) < len(roots) or any(x.op is None for x in roots):
        raise UnsuitableError("it returns a view of an input, or of another output")
    ends = [x for x, grad in zip(graph.outputs, graph.output_gradients, strict=True) if grad]
    if not ends:
        raise UnsuitableError("no output needs a gradient")
    trained = {x for x, grad in zip(graph.inputs, graph.input_gradients, strict=True) if grad}
    reached = [trained.intersection(ancestors([x], lambda y: y.name == "detach")) for x in ends]
    # It could have a backward pass of its own, but one node frees all that it has saved at once.
    if len(ends) > 1 and any(all(a is b or a.isdisjoint(b) for b in reached) for a in reached):
        raise UnsuitableError("one of its outputs is trained apart from the others, as a probe is")
    inner = set(ancestors(each for x in ends for each in x.root.inputs))
    # A hook on such an output, as Grad-CAM sets, would miss the gradient from inside the block.
    if not may_nest and any(x.root in inner for x in ends[len(graph.mutated) :] or ends):
        raise UnsuitableError("one of its intermediate values is used outside it")


def to_graph(
    joint: fx.GraphModule, roles: Sequence[Role], paths: Mapping[int, str], may_nest: bool = False
) -> Graph:
    """Return the graph of a block.

    Args:
        joint: what AOTAutograd has made of it.
        roles: one for each of Dynamo's inputs.
        paths: the name within the block of each module, by its id.
        may_nest: whether one output may be computed from another.

    Raises:
        UnsuitableError: if the block must run eagerly.
    """
    values: dict[fx.Node, Any] = {}
    given, inputs, tangents = list[fx.Node](), list[Node](), dict[Any, Node]()
    forward, backward = dict[Node, None](), dict[Node, None]()
    copies: dict[Node, Node] = {}  # the contiguous input of each norm
    for node in joint.graph.nodes:
        example = node.meta.get("val")
        if node.op == "placeholder":
            description = description_of(node)
            if (kind := type(description).__name__) == "TangentAOTInput":
                values[node] = Node(spec=_spec_of(example), role=Role.GRADIENT)
                tangents[description.output] = values[node]
            elif kind == "PlainAOTInput" and description.idx == len(inputs):
                given.append(node)
                inputs.append(Node(spec=_spec_of(example), role=roles[len(inputs)]))
                values[node] = inputs[-1] if inputs[-1].spec else formula_of(example)
            else:
                raise UnsuitableError(f"it has an input of the kind {kind}")
        elif node.op == "get_attr":
            if not isinstance(constant := getattr(joint, node.target), Tensor) or is_fake(constant):
                raise UnsuitableError("it has control flow of its own, such as torch.cond")
            forward[values.setdefault(node, Node(_Constant(constant), spec=Spec.of(constant)))] = (
                None
            )
        elif node.op == "call_function" and "_assert_tensor_metadata" not in str(node.target):
            found = values[node] = _convert(node, values, paths)
            if isinstance(found, Node) and found.name in ROW_NORMS and found.args[0].op:
                forward.setdefault(copies.setdefault(values[node.args[0]], found.args[0]))
            elif isinstance(found, Node) and found.name.removesuffix("_backward") in ROW_NORMS:
                x = found.arguments["input"]
                found = values[node] = found.with_arguments({"input": copies.get(x, x)})
            if isinstance(found, Node) and found.op and found not in forward:
                (backward if is_in_backward(node) or found.is_gradient else forward)[found] = None
    end = joint.graph.output_node()
    results: Any = fx.node.map_arg(end.args[0], values.__getitem__)
    outputs, output_gradients, mutated = [], [], []
    input_gradients: list[Node | None] = [None] * len(inputs)
    for description, result in zip(description_of(end), results, strict=True):
        kind = type(description).__name__
        if kind == "GradAOTOutput":
            input_gradients[description.grad_of.idx] = result
        elif kind in ("PlainAOTOutput", "InputMutationAOTOutput"):
            mutated += [description.mutated_input.idx] if kind != "PlainAOTOutput" else []
            outputs.append(result)
            output_gradients.append(tangents.get(description))
        elif description is not None:
            raise UnsuitableError(f"it has an output of the kind {kind}")
    effects = [
        x for x in forward if is_random(x) or (x.name in BATCH_NORMS and x.arguments["training"])
    ]
    used = set(ancestors([*nodes_in([outputs, input_gradients]), *effects]))
    used |= {x for x in (*forward, *backward) if x.is_item and x.args[0] in used}
    forward, backward = ({x: None for x in each if x in used} for each in (forward, backward))
    symbols, examples = _symbols_in(given)
    _check_symbols([*values.values()], symbols)
    graph = Graph(
        inputs,
        [*forward],
        outputs,
        output_gradients,
        [*backward],
        input_gradients,
        mutated,
        symbols,
        examples,
        has_checkpoints(joint),
    )
    if any(inputs[at].role is Role.PARAMETER and input_gradients[at] for at in mutated):
        raise UnsuitableError("it writes to a weight that it trains")
    _check_statistics(graph)
    _check_outputs(graph, may_nest)
    return with_switches(graph)
