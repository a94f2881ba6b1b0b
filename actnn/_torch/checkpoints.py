"""`torch.utils.checkpoint`: whether one is running its function, for the first time or again."""

from __future__ import annotations

import inspect
import types

from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from actnn._torch.autograd import backward_pass_id, top_saved_tensor_hooks
from actnn._torch.dispatch import is_transformed
from actnn._torch.modules import frames

_REENTRANT: types.CodeType = CheckpointFunction.forward.__code__
_FUNCTION_FILE = inspect.getfile(BackwardCFunction)


def is_in_checkpoint() -> bool:
    """Whether a checkpoint that is not reentrant takes whatever is saved now."""
    hooks = top_saved_tensor_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_in_reentrant_checkpoint() -> bool:
    return any(frame.f_code is _REENTRANT for frame in frames())


def must_stand_down() -> bool:
    """Whether operators must be left to PyTorch, node for node."""
    return is_in_checkpoint() or is_transformed() or is_recomputing()


def is_recomputing(is_whole_model: bool = True) -> bool:
    """Whether a backward pass is running a checkpoint again, and not a forward pass of its own.

    A Function's backward that runs only a part of the model is another library's checkpoint.
    """
    if backward_pass_id() == -1:
        return False
    files = {frame.f_code.co_filename for frame in frames()}
    return _REENTRANT.co_filename in files or (not is_whole_model and _FUNCTION_FILE in files)
