"""`ResumeCallback`: keeps the compressor's state in the checkpoints of transformers' `Trainer`."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from actnn.compressor import compressor_of

_KEY = "ResumeCallback"  # Trainer looks for a callback's state under the name of its class


class ResumeCallback:
    """With `Trainer(..., callbacks=[actnn.ResumeCallback()])`, a resumed run goes on bit for bit.

    Each process's state goes into the checkpoint's trainer_state.json.
    """

    def on_train_begin(
        self, args: Any, state: Any, _: Any, *, model: nn.Module, **rest: Any
    ) -> None:
        compressor, saved = compressor_of(model), state.stateful_callbacks.get(_KEY)
        if saved is None:
            return
        states = saved["states"]
        if (saved["global_step"], len(states)) != (state.global_step, args.world_size):
            warnings.warn(
                f"this checkpoint has actnn's state of step {saved['global_step']} and "
                f"{len(states)} processes, not of step {state.global_step} and {args.world_size}, "
                "so the run will differ from an unbroken one.",
                stacklevel=2,
            )
        compressor.load_state_dict(json.loads(states[args.process_index % len(states)]))

    def on_step_end(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
        if control.should_save:
            self.on_evaluate(args, state, control, **rest)

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, _: Any, *, model: nn.Module, **rest: Any) -> None:
        """A checkpoint may follow, if this evaluation is the best so far."""
        states = [json.dumps(compressor_of(model).state_dict())] * args.world_size
        if args.world_size > 1:
            dist.all_gather_object(states, states[0])
        state.stateful_callbacks[_KEY] = {"global_step": state.global_step, "states": states}

    def __getattr__(self, name: str) -> Callable[..., None]:
        """The other events. Inheriting them would mean importing transformers."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None
