"""`torch.compile`: stepping in between Dynamo and the back end, and symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from actnn._torch import features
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


def has_size_from_data(example: object) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    return isinstance(example, (Tensor, torch.SymInt)) and has_free_unbacked_symbols(example)


def formula_of(size: Any) -> Any:
    """Of a size that may vary, in the symbols of a graph's inputs."""
    if not isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return size
    import sympy

    formula = size.node.expr
    if not formula.free_symbols:
        return size.node.pytype(formula)
    # Dynamo has ruled out sizes of 0 and 1, so the usual max(1, size) in a stride is the size.
    return formula.replace(
        lambda x: type(x).__name__ == "Max" and len(x.args) == 2 and sympy.S.One in x.args and all(map(_is_product, x.args)),
        lambda x: x.args[0] * x.args[1],
    )


def _is_product(formula: Any) -> bool:
    return bool(formula.is_positive and formula.is_integer)


def hint(size: Any) -> int:
    """A size as it is in the example that is being compiled, without tying the graph to that."""
    return int(size.node.hint or 1) if isinstance(size, torch.SymInt) else int(size)
