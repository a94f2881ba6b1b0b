"""What a dispatch mode can tell of one of torch's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from actnn._torch.checkpoints import is_outside_functions
from actnn._torch.dispatch import kernel_name, written_arguments
from actnn.run.nodes import tensors_in


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if func.namespace == "c10d":  # collectives work in place, and do not say so
        return tensors_in([args, kwargs])
    places = written_arguments(func)
    return tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in places)


def is_opaque(func: Any) -> bool:
    """It may have side effects, or a Function's own kernels may write to its result unseen."""
    has_own_dropout = kernel_name(func) in ("cudnn_rnn", "miopen_rnn")
    return func.namespace != "aten" or has_own_dropout or not is_outside_functions()
