"""`torch.compile`: stepping in between Dynamo and the back end, and symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from actnn._torch import checkpoints, features
from actnn._torch.features import COMPILE, private

_Function = TypeVar("_Function", bound=Callable[..., Any])
Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]

_ACTIONS = private("_C._dynamo.eval_frame._FrameAction", COMPILE)
_STRATEGY = private("_C._dynamo.eval_frame._FrameExecStrategy", COMPILE)
_set_strategy = private("_C._dynamo.eval_frame.set_code_exec_strategy", COMPILE)
_HIGHER_ORDER = private("_ops.HigherOrderOperator", COMPILE)


def never_compiled(function: _Function, with_callees: bool = True) -> _Function:
    """Or Dynamo would compile it whenever it runs between two graphs. It may still inline it."""
    if _ACTIONS and _STRATEGY and _set_strategy:
        callees = _ACTIONS.SKIP if with_callees else _ACTIONS.DEFAULT
        _set_strategy(function.__code__, _STRATEGY(_ACTIONS.SKIP, callees))
    return function


never_compiled(checkpoints.running_checkpoint)


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether it is what `torch.compile` returns for a module."""
    return "_orig_mod" in module._modules


def uncompiled_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def wrap_backend(
    wrap: Callable[[Backend, dict[int, nn.Module], CodeType], Backend], state: Callable[[], object]
) -> bool:
    """For the graph that Dynamo is tracing, and no other. False if this torch offers no way to.

    `wrap` also gets its modules, by id, and its frame's code. The graph will serve only calls at
    which `state` returns what it does now.
    """
    if not features.is_on(COMPILE):
        return False
    try:
        from torch._dynamo.source import GlobalStateSource
        from torch._dynamo.symbolic_convert import InstructionTranslator

        output: Any = InstructionTranslator.current_tx().output
        backend, tracked, code = output.compiler_fn, output.side_effects, output.root_tx.f_code
    except (ImportError, AttributeError):
        return False

    def wrapped(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        output.guards.add(GlobalStateSource().make_guard(functools.partial(_guard, state, state())))
        modules = {id(each): each for each in tracked.keepalive if isinstance(each, nn.Module)}
        return wrap(functools.partial(backend, **options), modules, code)(graph, inputs)

    if not (output.export or hasattr(output, "actnn_has_wrapped")):
        wrapped.__name__ = getattr(backend, "__name__", "actnn")
        output.compiler_fn, output.actnn_has_wrapped = wrapped, True
    return True


def _guard(state: Callable[[], object], expected: object, builder: Any, guard: Any) -> None:
    builder.guard_manager.root.add_lambda_guard(
        lambda _: state() == expected, [f"actnn's state == {expected}"], guard.user_stack
    )


def compilations_left(code: CodeType) -> int:
    """Before Dynamo gives up on a frame."""
    from torch._dynamo import config, eval_frame

    return config.recompile_limit - len(eval_frame._debug_get_cache_entry_list(code))


def copy_of(module: torch.fx.GraphModule) -> tuple[torch.fx.GraphModule, dict[Any, Any]]:
    """With all that Dynamo has noted on it for the back end, and the copy of each node."""
    graph, nodes = torch.fx.Graph(), dict[Any, Any]()
    outputs = graph.graph_copy(module.graph, nodes)
    nodes[module.graph.output_node()] = graph.output(outputs)
    copied = torch.fx.GraphModule(module, graph)
    copied.meta |= module.meta
    for old, new in ((module, copied), *nodes.items()):
        vars(new).update({key: x for key, x in vars(old).items() if key not in vars(new)})
    return copied, nodes


def add_input(graph: torch.fx.Graph, name: str, example: Tensor) -> tuple[torch.fx.Node, Tensor]:
    """After Dynamo's own, with fixed sizes. Returns its node, and the example for the back end."""
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        node = graph.placeholder(name)
    fakes: Any = torch._guards.TracingContext.get().fake_mode
    node.meta["example_value"] = fakes.from_tensor(example, static_shapes=True)
    vars(node)["_dynamo_source"] = None
    return node, node.meta["example_value"]


def sets_state(target: object) -> bool:
    """Whether a node of Dynamo's turns autocast or gradients on or off."""
    names = "_enter_autocast", "_exit_autocast", "_set_grad_enabled"
    return getattr(target, "__name__", "") in names


def with_joint_pass(rewrite: Callable[[torch.fx.GraphModule], None]) -> AbstractContextManager[Any]:
    """In here, AOTAutograd hands over each joint graph before it is cut into two."""
    from torch._functorch import config

    theirs = config.joint_custom_pass

    def both(joint: torch.fx.GraphModule, inputs: Any) -> Any:
        rewrite(joint)
        return joint if theirs is None else theirs(joint, inputs)

    patched: AbstractContextManager[Any] = config.patch(joint_custom_pass=both)
    return patched


def is_in_backward(node: torch.fx.Node) -> bool:
    """Of a joint graph."""
    return "backward" in node.meta.get("partitioner_tag", "")


def move_to_backward(node: torch.fx.Node) -> None:
    node.meta["partitioner_tag"] = "is_backward"


def gradient_input(joint: torch.fx.Graph) -> torch.fx.Node | None:
    inputs = joint.find_nodes(op="placeholder")
    return next((x for x in inputs if "tangents" in x.name and x.users), None)


def is_data_getter(target: object) -> bool:
    """Whether it is what Dynamo makes of `x.data`."""
    return getattr(target, "__name__", "") == "_get_data_attr"


def module_ids(node: torch.fx.Node) -> list[int | None]:
    """Of the modules in which Dynamo found the node, innermost first."""
    keys = [key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack", {}))]
    return [int(key) if key.isdigit() else None for key in keys]


def is_higher_order(target: object) -> bool:
    return isinstance(target, _HIGHER_ORDER)


def has_size_from_data(example: object) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    return isinstance(example, (Tensor, torch.SymInt)) and has_free_unbacked_symbols(example)


def formula_of(size: Any) -> Any:
    """Of a size that may vary, in the symbols of a graph's inputs."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def hint(size: Any) -> int:
    """A size as it is in the example that is being compiled, without tying the graph to that."""
    return int(size.node.hint or 1) if isinstance(size, torch.SymInt) else int(size)
