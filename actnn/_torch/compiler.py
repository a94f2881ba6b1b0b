"""`torch.compile`: stepping in between Dynamo and the back end, and symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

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


def wrap_backend(wrap: Callable[[Backend, dict[int, nn.Module]], Backend]) -> bool:
    """For the graph that Dynamo is tracing, and no other. `wrap` also gets its modules, by id.

    Checkpointed calls and others will not share it. False if this torch offers no way to.
    """
    if not features.is_on(COMPILE):
        return False
    try:
        from torch._dynamo.source import GlobalStateSource
        from torch._dynamo.symbolic_convert import InstructionTranslator
        from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size  # noqa: F401

        output: Any = InstructionTranslator.current_tx().output
        backend, tracked = output.compiler_fn, output.side_effects
    except (ImportError, AttributeError):
        return False

    def wrapped(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        guard = functools.partial(_guard_checkpointing, checkpoints.is_checkpointed())
        output.guards.add(GlobalStateSource().make_guard(guard))
        modules = {id(each): each for each in tracked.keepalive if isinstance(each, nn.Module)}
        return wrap(functools.partial(backend, **options), modules)(graph, inputs)

    if not (output.export or hasattr(output, "actnn_has_wrapped")):
        wrapped.__name__ = getattr(backend, "__name__", "actnn")
        output.compiler_fn, output.actnn_has_wrapped = wrapped, True
    return True


def _guard_checkpointing(expected: bool, builder: Any, guard: Any) -> None:
    builder.guard_manager.root.add_lambda_guard(
        lambda _: checkpoints.is_checkpointed() == expected,
        [f"checkpointed == {expected}"],
        guard.user_stack,
    )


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


def size_from_data() -> Any:
    """In the fake kernel of an operator whose output has a size that only running it shows."""
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    size = cast(Any, torch.library.get_ctx())._shape_env.create_unbacked_symint()
    _constrain_range_for_size(size, min=2)
    return size


def hint(size: Any) -> int:
    """A size as it is in the example that is being compiled, without tying the graph to that."""
    return int(size.node.hint or 1) if isinstance(size, torch.SymInt) else int(size)
