"""`torch.compile`: stepping in between Dynamo and the back end, and symbolic sizes."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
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
_set_dynamo = private("_C._dynamo.eval_frame.set_eval_frame", COMPILE)
# It returns None unless the running code was called from within a `torch.compile`.
active_dynamo: Callable[[], object] = private(
    "_C._dynamo.eval_frame.get_eval_frame_callback", COMPILE, lambda: None
)
_HIGHER_ORDER = private("_ops.HigherOrderOperator", COMPILE)


def never_compiled(function: _Function, with_callees: bool = True) -> _Function:
    """Or Dynamo would compile it whenever it runs between two graphs. It may still inline it."""
    if _ACTIONS and _STRATEGY and _set_strategy:
        callees = _ACTIONS.SKIP if with_callees else _ACTIONS.DEFAULT
        _set_strategy(function.__code__, _STRATEGY(_ACTIONS.SKIP, callees))
    return function


def call_compiled(dynamo: object, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with Dynamo as `active_dynamo` found it, from uncompiled code."""
    before = _set_dynamo(dynamo)
    try:
        return function(*args, **kwargs)
    finally:
        _set_dynamo(before)


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether it is what `torch.compile` returns for a module."""
    return "_orig_mod" in module._modules


def uncompiled_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


ON_COMPILE: list[Callable[[], None]] = []  # called while Dynamo traces code that is in a scope
own_tracing = threading.local()


@run_while_tracing
def notice_compilation() -> None:
    for each in ON_COMPILE:
        each()


@run_while_tracing  # traced, `is_exporting` would always be true in torch 2.11
def _is_for_the_user() -> bool:
    return not (torch.compiler.is_exporting() or getattr(own_tracing, "is_on", False))


def is_users_compilation() -> bool:
    """Whether Dynamo is tracing for `torch.compile`, and not for an export or for us."""
    return torch.compiler.is_dynamo_compiling() and _is_for_the_user()


def wrap_backend(wrap: Callable[[Backend], Backend]) -> None:
    """Wrap the back end of the graph that Dynamo is tracing, and of no other."""
    try:
        from torch._dynamo import config
        from torch._dynamo.symbolic_convert import InstructionTranslator

        output: Any = InstructionTranslator.current_tx().output
        backend = output.compiler_fn
    except (ImportError, AttributeError):
        return features.switch_off(COMPILE, "InstructionTranslator.current_tx")

    def wrapped(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        return wrap(functools.partial(backend, **options) if options else backend)(graph, inputs)

    if not (output.export or hasattr(output, "actnn_has_wrapped")):
        wrapped.__name__ = getattr(backend, "__name__", "actnn")
        output.compiler_fn, output.actnn_has_wrapped = wrapped, True
        # Under `dynamic=True` a norm's epsilon would be read from a tensor, which no block can do.
        output.add_cleanup_hook(
            functools.partial(setattr, config, "specialize_float", config.specialize_float)
        )
        config.specialize_float = True


def replays_cuda_graphs(backend: Any) -> bool:
    inner = getattr(backend, "_torchdynamo_orig_backend", backend)
    return bool(getattr(inner, "config", {}).get("triton.cudagraphs")) or "cudagraphs" in str(
        getattr(inner, "compiler_name", "")
    )


def sets_state(target: object) -> bool:
    """Whether a node of Dynamo's turns autocast or gradients on or off."""
    names = "_enter_autocast", "_exit_autocast", "_set_grad_enabled"
    return getattr(target, "__name__", "") in names


def is_control_flow(target: Any) -> bool:
    """Whether a node of Dynamo's runs a graph of its own, other than an autograd.Function's."""
    return isinstance(target, _HIGHER_ORDER) and target.name() != "autograd_function_apply"


def is_module_state(node: torch.fx.Node) -> bool:
    """Whether an input of Dynamo's graph is a tensor that some module holds."""
    source = getattr(node, "_dynamo_source", None)
    return source is not None and any(x in repr(source) for x in ("NNModuleSource", "_buffers"))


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
        lambda x: (
            type(x).__name__ == "Max"
            and len(x.args) == 2
            and sympy.S.One in x.args
            and all(map(_is_product, x.args))
        ),
        lambda x: x.args[0] * x.args[1],
    )


def _is_product(formula: Any) -> bool:
    return bool(formula.is_positive and formula.is_integer)


def hint(size: Any) -> int:
    """A size as it is in the example that is being compiled, without tying the graph to that."""
    return int(size.node.hint or 1) if isinstance(size, torch.SymInt) else int(size)
