"""Stands between Dynamo and the user's back end, and runs a graph stretch by stretch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from actnn import entry_points
from actnn._torch import compiler
from actnn._torch.checkpoints import must_stand_down
from actnn._torch.compiler import Backend, never_compiled
from actnn._torch.dispatch import without_mode
from actnn._torch.tracing import joint_graph, origin_of
from actnn.capture.convert import to_graph
from actnn.compiled.markers import Marker
from actnn.compiled.splitting import Stretch, extract
from actnn.eager.mode import REPLACEMENTS, EagerMode
from actnn.entry_points import MEMBER
from actnn.graph import Graph, Role
from actnn.runtime.tensors import tensors_in
from actnn.scope import Scope, thread

_ENTER, _LEAVE = torch.ops.actnn.enter_module.default, torch.ops.actnn.leave_module.default
_LEAST_CLASSES = 256


def _module_of(marker: Marker) -> nn.Module | None:
    """A member holds no module, since a copy of the model has another."""
    if marker.module is None or marker.module() is None:
        for module in [*entry_points.ATTACHED.values()]:
            if (member := vars(module).get(MEMBER)) is not None and member.mark is marker:
                member.compressor._follow_changes(module, member)
    return marker.module() if marker.module else None


@dataclass
class _Part:
    """A stretch of the graph, and how it runs: from a graph of ours, or as a plain function."""

    stretch: Stretch
    function: Callable[..., Any]
    tag: fx.Node | None = None  # of the module that it lies in
    suffix: str = ""  # tells it from the module's other stretches
    graph: Graph | None = None
    excluded: frozenset[str] = frozenset()
    is_eager: bool = False


@dataclass
class _Builder:
    """Walks through the graph once, at compile time."""

    whole: fx.GraphModule
    examples: dict[fx.Node, Any]
    backend: Backend
    steps: list[_Part | fx.Node] = field(default_factory=list)
    _graphs: dict[Hashable, Graph | None] = field(default_factory=dict)
    _tags: list[fx.Node] = field(default_factory=list)
    _nodes: list[fx.Node] = field(default_factory=list)
    _depth_in_block: int = 0
    _segment: object = None
    _is_at_head: bool = False

    def build(self) -> None:
        states: dict[fx.Node, Any] = {}
        for node in self.whole.graph.nodes:
            if node.op in ("placeholder", "output", "get_attr"):
                continue
            if node.target in (_ENTER, _LEAVE):
                self._on_marker(node)
            elif compiler.sets_state(node.target) and not self._depth_in_block:
                self._close()
                self.steps.append(node)
                # The stretches that follow must be traced in that state. It is balanced by the end.
                states[node] = node.target(*fx.node.map_arg(node.args, states.__getitem__))
            else:
                if not self._depth_in_block:
                    self._before_operator(node)
                self._nodes.append(node)
        self._close()

    def _member(self) -> tuple[Any, nn.Module | None]:
        module = _module_of(Marker.of(self.examples[self._tags[-1]])) if self._tags else None
        return module and vars(module)[MEMBER], module

    def _on_marker(self, node: fx.Node) -> None:
        is_entering = node.target is _ENTER
        if self._depth_in_block:
            self._depth_in_block += 1 if is_entering else -1
            if self._depth_in_block:
                return
        self._close()
        self.steps.append(node)
        self._tags = [*self._tags, node.args[0]] if is_entering else self._tags[:-1]  # type: ignore[list-item]
        member = self._member()[0]
        self._depth_in_block = int(is_entering and member is not None and member.block is not None)

    def _before_operator(self, node: fx.Node) -> None:
        """Start a new stretch at each segment of a Sequential, and at a head or a loss."""
        member, modules = self._member()[0], origin_of(node)[0]
        segments = (
            x
            for x, *_ in (member and member.segments) or ()
            if {id(x), *map(id, x.children())} & {*modules}
        )
        segment = next(segments, self._segment)
        result = node.meta.get("example_value")
        is_wide = (
            node.target is F.linear
            and isinstance(result, Tensor)
            and compiler.hint(result.shape[-1]) >= _LEAST_CLASSES
        )
        heads = member and member.compressor._heads
        is_head = node.target is F.cross_entropy or bool(
            is_wide and heads and result is not None and result.shape[-1] > heads.widest_hidden
        )
        if segment is not self._segment or (is_head and not self._is_at_head):
            self._close()
        self._segment, self._is_at_head = segment, self._is_at_head or is_head

    def _close(self) -> None:
        nodes, self._nodes = self._nodes, []
        if not nodes:
            return
        stretch, (member, module) = extract(self.whole, nodes), self._member()
        part = _Part(stretch, stretch.module.forward, self._tags[-1] if self._tags else None)
        is_in_scope = bool(self._tags) or thread.scope is not None
        # Logits may be lazy from a head on, and a compiler would make them whole.
        part.is_eager = self._is_at_head or (
            is_in_scope and any(x.target in REPLACEMENTS for x in nodes)
        )
        if is_in_scope and not part.is_eager and not (member and member.excluded):
            inside = [*module.named_modules()] if module else []
            members = ((path, vars(x).get(MEMBER)) for path, x in inside)
            part.excluded = frozenset(path for path, x in members if x and x.excluded)
            part.graph = self._graph_of(stretch, {id(x): path for path, x in inside})
            part.suffix = "" if member and member.block else f"[{len(self.steps)}]"
        if any(compiler.is_control_flow(x.target) for x in nodes) and not part.is_eager:
            # Dynamo cannot trace its own form of a checkpoint again.
            examples = [x.meta.get("example_value") for x in stretch.inputs]
            part.function = self.backend(stretch.module, examples)
        elif not part.is_eager:  # it is compiled only if it is ever called
            part.function = torch.compile(stretch.module, backend=self.backend)
        self.steps.append(part)

    def _graph_of(self, stretch: Stretch, paths: dict[int, str]) -> Graph | None:
        examples = [x.meta.get("example_value") for x in stretch.inputs]
        nodes = stretch.module.graph.nodes
        if not torch.is_grad_enabled() or any(compiler.is_control_flow(x.target) for x in nodes):
            return None
        roles = [
            Role.PARAMETER if isinstance(self.examples.get(x), nn.Parameter)
            else Role.BUFFER if compiler.is_module_state(x) else Role.ARGUMENT
            for x in stretch.inputs
        ]  # fmt: skip
        layouts = [
            (x.shape, x.stride(), x.dtype, x.requires_grad) if isinstance(x, Tensor) else x
            for x in examples
        ]
        key = (
            stretch.module.code,
            repr(layouts),
            *roles,
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_enabled("cuda"),
        )
        if key not in self._graphs:
            try:
                self._graphs[key] = to_graph(
                    joint_graph(stretch.module, examples), roles, paths, may_nest=True
                )
            except Exception:  # the user's back end takes it, and reports any fault of the model's
                self._graphs[key] = None
        return self._graphs[key]


class _Program:
    def __init__(
        self, whole: fx.GraphModule, steps: Sequence[_Part | fx.Node], backend: Backend | None
    ) -> None:
        self._inputs, self._result = (
            whole.graph.find_nodes(op="placeholder", sort=True),
            whole.graph.output_node(),
        )
        self._steps, self._backend = steps, backend
        reads = [x.all_input_nodes if isinstance(x, fx.Node) else x.stretch.inputs for x in steps]
        last = {
            x: at for at, each in enumerate([*reads, self._result.all_input_nodes]) for x in each
        }
        self._dying = [
            [x for x in each if last[x] == at and x.op != "placeholder"]
            for at, each in enumerate(reads)
        ]

    @never_compiled
    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        with ExitStack() as stack:
            opened: list[tuple[ExitStack, list[Any] | None]] = []
            for step, dying in zip(self._steps, self._dying, strict=True):
                if isinstance(step, _Part):
                    results = self._run(step, values)
                    values.update(zip(step.stretch.outputs, results, strict=True))
                    del results
                elif step.target is _ENTER:
                    inner = stack.enter_context(ExitStack())
                    opened.append((inner, _enter(Marker.of(values[step.args[0]]), inputs, inner)))
                elif step.target is _LEAVE:
                    inner, outputs = opened.pop()
                    if outputs is not None:
                        outputs += [x for node, x in values.items() if node.op != "placeholder"]
                    inner.close()
                else:
                    values[step] = step.target(*fx.node.map_arg(step.args, values.__getitem__))  # type: ignore[operator]
                for node in dying:
                    del values[node]
        return fx.node.map_arg(self._result.args[0], values.__getitem__)

    def _run(self, part: _Part, values: dict[fx.Node, Any]) -> Any:
        scope, inputs = thread.scope, [values[x] for x in part.stretch.inputs]
        if scope is None or not scope.has_gradients or must_stand_down():
            return part.function(*inputs)
        name, excluded = (
            (Marker.of(values[part.tag]).name, "") if part.tag else scope.keeper.locate()
        )
        if part.is_eager:
            outer, scope.location = scope.location, (name, excluded)
            try:
                return part.function(*inputs)
            finally:
                scope.location = outer
        with without_mode(EagerMode):
            if part.graph is None or excluded:
                return part.function(*inputs)
            scope.keeper.catch_up(x.grad_fn for x in tensors_in(inputs))
            name = name + part.suffix if part.tag else scope.keeper.key_for(f"{name}[compiled]", "")
            return scope.run_graph(part.graph, name, part.excluded, inputs, self._backend)


def _enter(marker: Marker, inputs: Sequence[Any], stack: ExitStack) -> list[Any] | None:
    """Open the marker's scope and its pass unless they are open. Return the list for outputs."""
    if (compressor := marker.compressor()) is None:
        return None
    scope, outputs = thread.scope, None
    module = None if marker is compressor._mark else _module_of(marker)
    if scope is None or scope.compressor is not compressor:
        if not compressor._may_open(is_whole=not marker.name):
            return None
        outputs = stack.enter_context((scope := Scope(compressor, module or compressor)).opened())
    if module is None or not scope.awaits_pass():
        return outputs
    given = [x for x in inputs if type(x) is Tensor and x.numel()]
    return stack.enter_context(scope.forward_pass(module, given, {}))


def _compile(backend: Backend, whole: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    inputs = whole.graph.find_nodes(op="placeholder", sort=True)
    builder = _Builder(whole, dict(zip(inputs, examples, strict=True)), backend)
    with without_mode(EagerMode):
        builder.build()
    if not any(isinstance(x, _Part) and (x.graph or x.is_eager) for x in builder.steps):
        for node in [x for x in whole.graph.nodes if x.target in (_ENTER, _LEAVE)]:
            whole.graph.erase_node(node)
        whole.recompile()
        return backend(whole, examples)
    # A CUDA graph's outputs are overwritten by its next replay, and alike blocks share one.
    return _Program(
        whole, builder.steps, None if compiler.replays_cuda_graphs(backend) else backend
    )


def take_over_compilation() -> None:
    """Step in for the graph that Dynamo is tracing now."""
    compiler.wrap_backend(lambda backend: functools.partial(_compile, backend))
