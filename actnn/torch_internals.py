"""Every use of a private torch API. A missing one is found at import, and named."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction


def _feature(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise ImportError(
            f"actnn needs torch.{path}, which torch {torch.__version__} lacks; it is tested with "
            "torch 2.11 to 2.16"
        ) from None


next_node_number: Callable[[], int] = _feature("_C._autograd._get_sequence_nr")
_top_hooks = _feature("_C._autograd._top_saved_tensors_default_hooks")
_pop_hooks = _feature("_C._autograd._pop_saved_tensors_default_hooks")
_push_hooks = _feature("_C._autograd._push_saved_tensors_default_hooks")
_without_dispatch_modes = _feature("utils._python_dispatch._disable_current_modes")
_dispatch_modes: Callable[[], int] = _feature("_C._len_torch_dispatch_stack")
_is_outside_functions: Callable[[], bool] = _feature("_C._is_fwd_grad_enabled")
backward_pass_id: Callable[[], int] = _feature("_C._current_graph_task_id")
after_backward_pass: Callable[[Callable[[], None]], None] = _feature(
    "autograd.Variable._execution_engine.queue_callback"
)
running_node: Callable[[], Node] = _feature("_C._current_autograd_node")
_untracked_view = _feature("ops.aten._unsafe_view.default")
_transforms_active = _feature("_C._are_functorch_transforms_active")
_is_tracing = _feature("_C._is_tracing")
_is_batched = _feature("_C._functorch.is_legacy_batchedtensor")
_function_modes = _feature("overrides._get_current_function_mode_stack")
_function_mode_is_on = _feature("_C._is_torch_function_mode_enabled")
_pop_mode, _push_mode = _feature("overrides._pop_mode"), _feature("overrides._push_mode")
_MODULE_CALL: types.CodeType = _feature("nn.Module._call_impl.__code__")
_FORWARD_AD = _feature("autograd.forward_ad")
_feature("autograd.forward_ad._current_level")
_feature("_C._autograd.SavedTensor.data")
_TRACED = _feature("_subclasses.functional_tensor.FunctionalTensor")
_FAKE = _feature("_subclasses.fake_tensor.FakeTensor")
_ORDINARY_TYPES = Tensor, nn.Parameter, _TRACED
_infrastructure_mode = _feature("_C._get_dispatch_mode")
_MODE_KEYS = _feature("_C._TorchDispatchModeKey")
_EVAL_FRAME = _feature("_C._dynamo.eval_frame")
_SAVED_TENSOR = _feature("_C._autograd.SavedTensor")
_REENTRANT: types.CodeType = CheckpointFunction.forward.__code__

DATA_ACCESSORS = _feature("_C.TensorBase.data.__get__"), _feature("_C.TensorBase.data.__set__")
GROUPED_MM = _feature("_grouped_mm")  # what F.grouped_mm calls, and a mode sees
SYNC_BATCH_NORM = _feature("nn.modules._functions.SyncBatchNorm")
SCOPED_FORWARD = "_scoped_forward"  # the code name of the forward that `compress` swaps in

_saved_names: dict[type, tuple[str, ...]] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function, with_callees: bool = True) -> _Function:
    """Or Dynamo would compile it whenever it runs between two graphs. It may still inline it."""
    actions = _EVAL_FRAME._FrameAction
    strategy = actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT
    _EVAL_FRAME.set_code_exec_strategy(function.__code__, _EVAL_FRAME._FrameExecStrategy(*strategy))
    return function


version_of: Callable[[Tensor], int] = attrgetter("_version")
# Counts up within a thread, in the order in which nodes were made.
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")
# A dictionary that lives as long as the node does.
notes_on: Callable[[Node], dict[Any, Any]] = attrgetter("metadata")


def base_of(x: Tensor) -> Tensor:
    return x if (base := x._base) is None else base


def with_history_of(x: Tensor, values: Tensor) -> Tensor:
    """A tensor that passes its gradient on to `x`, and does not keep the memory of `x` alive."""
    alias: Tensor = _untracked_view(x, x.shape)
    alias.data = values
    return alias


def gradient_shapes(node: Node) -> list[Sequence[int] | None]:
    """For each input of a node, the shape to which autograd sums its gradient."""
    edges = node.next_functions
    return [None if each is None else each._input_metadata[at].shape for each, at in edges]


def saved_by(node: Node) -> list[Tensor]:
    """What a node holds for backward, but for what hooks have taken: reading that could rerun."""
    names = _saved_names.get(type(node))
    if names is None:
        names = _saved_names[type(node)] = tuple(
            n for n in dir(node) if n.startswith("_raw_saved_")
        )
    found = []
    for name in names:
        try:
            slots = getattr(node, name)
        except RuntimeError:  # its backward has run already
            continue
        for slot in slots if isinstance(slots, tuple) else (slots,):
            if slot is not None and (x := slot.data) is not None and slot.unpack_hook is None:
                found.append(x)
    return found


def replace_first_saved(node: Any, kept: object, unpack: Callable[[Any], Tensor]) -> None:
    """Makes a Function's node hold `kept` in place of the first tensor that it saved."""
    replace_saved(node._raw_saved_tensors[0], kept, unpack)


def replace_saved(saved: Any, kept: object, unpack: Callable[[Any], Tensor]) -> None:
    handed_over = [kept]  # a node holds on to the hooks after backward
    saved.register_hooks(lambda _: handed_over.pop(), unpack)


def function_of(node: Node) -> type | None:
    """The autograd.Function behind a node."""
    return getattr(node, "_forward_cls", None)


def norm_statistics(output: Tensor) -> tuple[Tensor, Tensor] | None:
    """The mean and inverse deviation that the norm which made `output` has saved."""
    node: Any = output.grad_fn
    if node is not None and "View" in node.name():
        node = node.next_functions[0][0]
    try:
        return node._saved_result1.detach(), node._saved_result2.detach()
    except AttributeError:
        return None


def has_saved_tensor_hooks() -> bool:
    return _top_hooks(False) is not None


def must_stand_down() -> bool:
    """Whether operators run in a setting that needs PyTorch's own graph, node for node."""
    hooks = _top_hooks(False)
    return bool(hooks and _is_checkpoints(hooks[0])) or is_transformed()


def is_transformed() -> bool:
    return bool(
        backward_pass_id() != -1  # a checkpoint's recomputation
        or _transforms_active()
        or _FORWARD_AD._current_level >= 0
        or _is_tracing()
    )


def is_ordinary(x: Tensor) -> bool:
    """Whether `x` is plain memory that a kernel may read through a pointer."""
    return (
        type(x) in _ORDINARY_TYPES
        and x.layout == torch.strided
        and not (x.is_nested or x.is_meta or x.is_neg() or x._is_zerotensor() or _is_batched(x))
        and not _transforms_active()
    )


def parts_of(x: Tensor) -> tuple[Tensor, ...]:
    """The indices and values of a sparse tensor; any other tensor itself."""
    x = x.detach()
    if x.layout == torch.sparse_coo:
        return x._indices(), x._values()
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        return x.crow_indices(), x.col_indices(), x.values()
    if x.layout in (torch.sparse_csc, torch.sparse_bsc):
        return x.ccol_indices(), x.row_indices(), x.values()
    return (x,)


def running_modules() -> Iterator[nn.Module]:
    """The modules whose forward is running in this thread, innermost first.

    Read from the call stack: hooks would have to sit on every layer, and they outlive Ctrl-C.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _MODULE_CALL or frame.f_code.co_name == SCOPED_FORWARD:
            yield frame.f_locals["self"]
        frame = frame.f_back


@contextmanager
def without_mode(kind: type[TorchFunctionMode]) -> Iterator[None]:
    modes = _function_modes()
    others = [each for each in modes if not isinstance(each, kind)]
    try:
        _set_modes(modes, others)
        yield
    finally:
        _set_modes(others, modes)


def _set_modes(old: list[TorchFunctionMode], new: list[TorchFunctionMode]) -> None:
    if len(old) != len(new):
        for _ in old:
            _pop_mode()
        for each in new:
            _push_mode(each)


@functools.cache
def body_of(function: Any) -> Callable[..., Any]:
    """A Python function of torch's, without the check that hands the whole of it to a mode."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)


# ---- torch.utils.checkpoint


def _is_checkpoints(hook: object) -> bool:
    return getattr(hook, "__module__", "") == "torch.utils.checkpoint"


def _cell(function: Any, name: str) -> types.CellType | None:
    names = function.__code__.co_freevars
    return function.__closure__[names.index(name)] if name in names else None


def _frame_behind(hooks: Any) -> Any:
    cell = _cell(hooks[0], "frame") if hooks and _is_checkpoints(hooks[0]) else None
    return cell and cell.cell_contents


@never_compiled
def running_checkpoint() -> Any:
    """What stands for the checkpoint whose forward is running: its frame, or else its node."""
    if (hooks := _top_hooks(False)) and (frame := _frame_behind(hooks)):
        return frame
    return None if _is_outside_functions() or not (call := _reentrant_call()) else call["ctx"]


def _reentrant_call() -> dict[str, Any] | None:
    outermost, frame = None, sys._getframe().f_back
    while frame is not None:
        outermost, frame = frame if frame.f_code is _REENTRANT else outermost, frame.f_back
    call = None if outermost is None else outermost.f_locals
    return call if call and call["ctx"].to_save is not None else None  # else it is still setting up


def is_checkpointed() -> bool:
    """In a checkpoint's first run, or in its second."""
    return backward_pass_id() != -1 or running_checkpoint() is not None


@contextmanager
def unobserved() -> Iterator[list[Any]]:
    """Hides work from saved-tensor hooks and dispatch modes: from checkpoints and compilers.

    Gives the checkpoints' frames, innermost first, with None in place of other hooks.
    """
    stack = []
    try:
        while (hooks := _top_hooks(False)) is not None:
            _pop_hooks()
            stack.append(hooks)
        with _without_dispatch_modes() if _dispatch_modes() else nullcontext():
            yield list(map(_frame_behind, stack))
    finally:
        for hooks in reversed(stack):
            _push_hooks(*hooks)


class Checkpointed(NamedTuple):
    """The call that a running checkpoint will repeat in backward."""

    function: Callable[..., Any]
    tensors: dict[int, Tensor]  # the positional ones, unless hooks have taken them
    keywords: dict[str, Any]  # the checkpoint's own dictionary


def checkpointed_call(holder: Any) -> Checkpointed | None:
    """None if nothing is kept for it, or this torch keeps it in a way that is not known here."""
    if isinstance(holder, Node):
        args = (_reentrant_call() or {}).get("args", ())
        tensors = {at: x for at, x in enumerate(args) if isinstance(x, Tensor)}
        function = cast(Any, holder).run_function
        return (
            Checkpointed(function, tensors, {})
            if any(x.requires_grad for x in tensors.values())
            else None
        )
    cell, (keywords, saved) = _cell(holder.recompute_fn, "fn"), _saved_inputs(holder)
    if cell is None or keywords is None:
        return None
    tensors = {at: each.data for at, each in saved.items() if each.unpack_hook is None}
    return Checkpointed(cell.cell_contents, tensors, keywords)


def _saved_inputs(holder: Any) -> tuple[dict[str, Any] | None, dict[int, Any]]:
    if isinstance(holder, Node):
        node: Any = holder
        return {}, dict(zip(node.tensor_indices, node._raw_saved_tensors, strict=False))
    if hasattr(holder, "saved_args"):
        cell, args = _cell(holder.recompute_fn, "kwargs"), holder.saved_args
        keywords = cell and cell.cell_contents
    elif node := getattr(getattr(holder, "input_saver", None), "grad_fn", None):  # torch 2.11
        keywords, *args = node.get_args(node._raw_saved_tensors)
    else:
        return None, {}
    return keywords, {at: x for at, x in enumerate(args) if isinstance(x, _SAVED_TENSOR)}


def is_input_saver(node: Node) -> bool:
    """Whether it holds a checkpoint's inputs, as in torch 2.11."""
    return getattr(function_of(node), "__name__", "") == "_NoopSaveInputs"


def saved_inputs(holder: Any) -> dict[int, Any]:
    """For `replace_saved`, by position. A node has none until its forward has returned."""
    return _saved_inputs(holder)[1]


def replace_checkpointed(
    holder: Any, function: Callable[..., Any], explain: Callable[[Exception], Exception]
) -> None:
    """`function` runs in backward. If it saves other tensors, `explain` rewords the error."""
    if isinstance(holder, Node):
        cast(Any, holder).run_function = function
        return
    cast(types.CellType, _cell(holder.recompute_fn, "fn")).cell_contents = function
    check, frame = type(holder).check_recomputed_tensors_match, weakref.ref(holder)

    def explained_check(*args: Any) -> None:
        try:
            check(frame(), *args)
        except torch.utils.checkpoint.CheckpointError as error:
            raise explain(error) from error

    holder.check_recomputed_tensors_match = explained_check


# ---- torch.compile

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]


def is_traced(x: object) -> bool:
    """Whether it stands for a tensor while the compiler derives a backward graph."""
    return type(x) is _TRACED


def is_fake(x: object) -> bool:
    """Whether it is a stand-in with no memory. Dynamo handles those under the caller's modes."""
    return type(x) is _FAKE


def is_functionalizing() -> bool:
    return _infrastructure_mode(_MODE_KEYS.FUNCTIONAL) is not None


def is_dispatch_watched(args: Sequence[object]) -> bool:
    """Whether a mode, a subclass or a transform has to see an operator call."""
    if _dispatch_modes() or _function_mode_is_on() or _transforms_active() or _is_tracing():
        return True
    for x in args:
        if isinstance(x, Tensor) and (type(x) is not Tensor or x.is_meta or x.requires_grad):
            return True
    return False


def is_faking() -> bool:
    return _infrastructure_mode(_MODE_KEYS.FAKE) is not None


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def uncompiled_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def wrap_backend(wrap: Callable[[Backend, dict[int, nn.Module]], Backend]) -> bool:
    """For the graph that Dynamo is tracing, and no other. `wrap` also gets its modules, by id.

    Checkpointed calls and others will not share it. False if this torch offers no way to.
    """
    try:
        from torch._dynamo.source import GlobalStateSource
        from torch._dynamo.symbolic_convert import InstructionTranslator

        output: Any = InstructionTranslator.current_tx().output
        backend, tracked = output.compiler_fn, output.side_effects
    except (ImportError, AttributeError):
        return False

    def wrapped(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        guard = functools.partial(_guard_checkpointing, is_checkpointed())
        output.guards.add(GlobalStateSource().make_guard(guard))
        modules = {id(each): each for each in tracked.keepalive if isinstance(each, nn.Module)}
        return wrap(functools.partial(backend, **options), modules)(graph, inputs)

    if not (output.export or hasattr(output, "actnn_has_wrapped")):
        wrapped.__name__ = getattr(backend, "__name__", "actnn")
        output.compiler_fn, output.actnn_has_wrapped = wrapped, True
    return True


def _guard_checkpointing(expected: bool, builder: Any, guard: Any) -> None:
    builder.guard_manager.root.add_lambda_guard(
        lambda _: is_checkpointed() == expected, [f"checkpointed == {expected}"], guard.user_stack
    )


def is_data_getter(target: object) -> bool:
    """Whether it is what Dynamo makes of `x.data`."""
    return getattr(target, "__name__", "") == "_get_data_attr"


def module_ids(node: torch.fx.Node) -> list[int | None]:
    """Of the modules in which Dynamo found the node, innermost first."""
    keys = [key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack", {}))]
    return [int(key) if key.isdigit() else None for key in keys]


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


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
