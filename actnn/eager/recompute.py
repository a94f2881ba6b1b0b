"""Checkpoints a block that cannot be traced, so that its second run is the same as its first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from actnn._torch.dispatch import is_ordinary
from actnn._torch.subclasses import tree_map_only
from actnn.eager.replay import Input, Replay
from actnn.runtime.step import Step
from actnn.runtime.tensors import tensors_in


def checkpointed(
    step: Step, name: str, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Return `forward(block, *args, **kwargs)`, which backward will run again."""
    given, first = tensors_in([args, kwargs]), [(args, kwargs)]
    inputs = {id(x): Input(x) for x in given if is_ordinary(x)}
    kept = tree_map_only(Tensor, lambda x: inputs.get(id(x), x), (args, kwargs))
    replay = Replay(block, name, inputs, (*args, *kwargs.values()), step.controller.weight_checks)

    def run(_: Tensor) -> Any:
        context = replay.first_run() if first else replay.second_run()
        args, kwargs = first.pop() if first else tree_map_only(Input, Input.again, kept)
        with context:
            return forward(block, *args, **kwargs)

    # The empty tensor tells it whose random stream and whose autocast to put back.
    devices = [x.device for x in given if not x.is_cpu]
    return checkpoint(
        run, torch.empty(0, device=devices[0] if devices else "cpu"), use_reentrant=False
    )
