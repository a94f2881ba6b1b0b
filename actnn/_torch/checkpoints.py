"""`torch.utils.checkpoint`: whether one is running, what it keeps, and what it will run again."""

from __future__ import annotations

import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointError, CheckpointFunction

from actnn._torch import features
from actnn._torch.autograd import (
    Hooks,
    backward_pass_id,
    function_of,
    saved_slots,
    top_saved_tensor_hooks,
)
from actnn._torch.dispatch import is_transformed, without_dispatch_modes
from actnn._torch.features import CHECKPOINTS, COMPRESSION, private
from actnn._torch.modules import frames

_pop_hooks = private("_C._autograd._pop_saved_tensors_default_hooks", CHECKPOINTS)
_push_hooks = private("_C._autograd._push_saved_tensors_default_hooks", CHECKPOINTS)
# False in the forward of an autograd.Function.
is_outside_functions: Callable[[], bool] = private("_C._is_fwd_grad_enabled", COMPRESSION, bool)
_SAVED_TENSOR = private("_C._autograd.SavedTensor", COMPRESSION)
private("utils.checkpoint._CheckpointFrame.check_recomputed_tensors_match", CHECKPOINTS)
_REENTRANT: types.CodeType = CheckpointFunction.forward.__code__
_FUNCTION_FILE = inspect.getfile(BackwardCFunction)


def are_checkpoints(hooks: Hooks | None) -> bool:
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def must_stand_down() -> bool:
    """Whether operators must be left to PyTorch, node for node."""
    return are_checkpoints(top_saved_tensor_hooks(False)) or is_transformed() or is_recomputing()


def is_recomputing(is_whole_model: bool = True) -> bool:
    """Whether a backward pass is running a checkpoint again, and not a forward pass of its own.

    A Function's backward that runs only a part of the model is another library's checkpoint.
    """
    if backward_pass_id() == -1:
        return False
    files = {frame.f_code.co_filename for frame in frames()}
    return _REENTRANT.co_filename in files or (not is_whole_model and _FUNCTION_FILE in files)


def _closure(function: Any) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _captured(function: Any, name: str) -> Any:
    cell = _closure(function).get(name)
    if cell is None:
        features.switch_off(CHECKPOINTS, f"a variable {name!r} in {function.__qualname__}")
        features.warn_of_missing()
    return cell and cell.cell_contents


def _frame_behind(hooks: Any) -> Any:
    """None for other hooks, and for those of a recomputation."""
    is_first_run = are_checkpoints(hooks) and backward_pass_id() == -1
    is_first_run = is_first_run and "recomputation" not in hooks[0].__qualname__
    return _captured(hooks[0], "frame") if is_first_run else None


def running_checkpoint() -> Any:
    """What stands for the checkpoint whose forward is running: its frame, or else its node."""
    if (hooks := top_saved_tensor_hooks(False)) and (frame := _frame_behind(hooks)):
        return frame
    return None if is_outside_functions() or not (call := _reentrant_call()) else call["ctx"]


def _reentrant_call() -> dict[str, Any] | None:
    outermost, frame = None, sys._getframe().f_back
    while frame is not None:
        outermost, frame = frame if frame.f_code is _REENTRANT else outermost, frame.f_back
    call = None if outermost is None else outermost.f_locals
    return call if call and call["ctx"].to_save is not None else None  # else it is still setting up


def is_checkpointed() -> bool:
    """In a checkpoint's first run, or in its second."""
    return is_recomputing(False) or running_checkpoint() is not None


@contextmanager
def unobserved() -> Iterator[list[Any]]:
    """Hides work from saved-tensor hooks and dispatch modes: from checkpoints and compilers.

    Gives the checkpoints' frames, innermost first, with None in place of other hooks.
    """
    stack = []
    try:
        while features.is_on(CHECKPOINTS) and (hooks := top_saved_tensor_hooks(False)):
            _pop_hooks()
            stack.append(hooks)
        with without_dispatch_modes():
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
    function, (keywords, saved) = _captured(holder.recompute_fn, "fn"), _saved_inputs(holder)
    if function is None or keywords is None:
        return None
    tensors = {at: each.data for at, each in saved.items() if each.unpack_hook is None}
    return Checkpointed(function, tensors, keywords)


def _saved_inputs(holder: Any) -> tuple[dict[str, Any] | None, dict[int, Any]]:
    if isinstance(holder, Node):
        node: Any = holder
        return {}, dict(zip(node.tensor_indices, saved_slots(node), strict=False))
    if hasattr(holder, "saved_args"):
        keywords, args = _captured(holder.recompute_fn, "kwargs"), holder.saved_args
    elif node := getattr(getattr(holder, "input_saver", None), "grad_fn", None):  # torch 2.11
        keywords, *args = node.get_args(saved_slots(node))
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
    old = holder.recompute_fn  # it restores the random state and autocast around the function
    closure = tuple((_closure(old) | {"fn": types.CellType(function)}).values())
    holder.recompute_fn = types.FunctionType(old.__code__, old.__globals__, closure=closure)
    check, frame = type(holder).check_recomputed_tensors_match, weakref.ref(holder)

    def explained_check(*args: Any) -> None:
        try:
            check(frame(), *args)
        except CheckpointError as error:
            raise explain(error) from error

    holder.check_recomputed_tensors_match = explained_check
