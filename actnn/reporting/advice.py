"""Warns, once, when a model trains and compression does little or nothing for it."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from actnn._torch.modules import frames
from actnn.reporting.report import exact_bytes, rows_of
from actnn.reporting.tables import size
from actnn.runtime.usage import Usage
from actnn.runtime.weights import initialized

_LEAST_SAVING = 0.2
_STEPS_JUDGED_TOGETHER = 3  # so that one short batch sets off nothing
_EARLY_PERIOD, _EARLY_STEPS, _PERIOD = 8, 16, 256  # widths settle in the early steps
_GRADIENTS_BEFORE_A_WARNING = 12  # of two parameters
_CHECKPOINTED = (
    "most of this model's blocks are checkpointed, and actnn leaves those to PyTorch. Give actnn a "
    "peak_budget, which takes over the checkpointing of transformers, diffusers and timm, or turn "
    "it off. TRL and PEFT's k-bit preparation turn it on unasked: pass activation_checkpointing="
    "False (gradient_checkpointing=False before transformers 5.27) or "
    "use_gradient_checkpointing=False."
)
_NEVER_CALLED = (
    "the model gets gradients, but its forward has not run. Put the code that calls its layers "
    "inside `with actnn.compressor_of(model):`. If they are in another model by now, or its "
    "forward has been replaced, call actnn.compress again."
)
TRANSFORMED = "the model runs under torch.func or forward-mode AD, which is left to PyTorch"


class Advice:
    def __init__(self, has_peak_budget: bool) -> None:
        """A peak budget saves no more than it must, and says so itself when it is not met."""
        self._has_peak_budget = has_peak_budget
        self.has_seen_forward, self._has_warned = has_peak_budget, False
        self._steps = self._bypasses = 0
        self._gradients = self._unseen_gradients = self._visits = 0
        self._openers: set[int] = set()  # ids of the parts that were called on their own
        self._before = self._after = 0  # bytes, over the steps that are being judged
        self._hooks: list[RemovableHandle] = []

    def expect_steps(self, model: nn.Module, visits: Callable[[], int]) -> None:
        """Only a parameter can tell that the model trains with none of our code running.

        `visits` counts the backward passes that have come to our nodes.
        """
        made = initialized(model.parameters())
        if trained := [x for x in made if x.requires_grad and x.is_leaf]:
            hook = partial(_after_gradient, weakref.ref(self), weakref.ref(model), visits)
            self._hooks = [
                x.register_post_accumulate_grad_hook(hook) for x in {trained[0], trained[-1]}
            ]

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def silence(self) -> None:
        self.has_seen_forward = self._has_warned = True

    def note_scope(self) -> None:
        self._unseen_gradients = 0

    def after_gradient(self, model: nn.Module | None, visits: int) -> None:
        """`model` is None if its layers have outlived it."""
        self._unseen_gradients = self._unseen_gradients + 1 if visits == self._visits else 0
        self._gradients, self._visits = self._gradients + 1, visits
        if self._unseen_gradients >= _GRADIENTS_BEFORE_A_WARNING:
            self._warn(f"actnn has compressed nothing: {_NEVER_CALLED}")
        elif (
            model is not None
            and not self.has_seen_forward
            and 0 <= self._gradients - _GRADIENTS_BEFORE_A_WARNING < len(self._hooks)
            and _share_inside(model, self._openers) < _LEAST_SAVING
        ):
            self._warn(f"actnn has compressed only a small part: {_NEVER_CALLED}")

    def note_bypass(self, reason: str) -> None:
        """The model has trained without a scope."""
        self._bypasses += 1
        if self._bypasses >= 2 * _STEPS_JUDGED_TOGETHER and not self._steps:
            self._warn(f"actnn has compressed nothing: {reason}.")

    def after_forward(self, usage: Usage) -> None:
        if self.has_seen_forward:
            return
        self.has_seen_forward = True
        if _is_mostly_checkpointed(usage):
            self._warn(_CHECKPOINTED)
        elif not usage.entries and (reason := _why_nothing_is_compressed(usage)):
            self._warn(f"actnn has compressed nothing: {reason}.")

    def after_step(self, usage: Usage) -> None:
        # TRL calls the model's parts, so that no forward pass is seen whole.
        if not self.has_seen_forward and _is_mostly_checkpointed(usage):
            self.after_forward(usage)
        if self._gradients <= _GRADIENTS_BEFORE_A_WARNING:
            self._openers |= usage.openers
        turn = self._steps % (_EARLY_PERIOD if self._steps < _EARLY_STEPS else _PERIOD)
        self._steps += 1
        if self._has_warned or self._has_peak_budget or turn >= _STEPS_JUDGED_TOGETHER:
            return
        before, after = usage.before_and_after()
        self._before = before + (self._before if turn else 0)
        self._after = after + (self._after if turn else 0)
        if turn + 1 == _STEPS_JUDGED_TOGETHER and self._after > (1 - _LEAST_SAVING) * self._before:
            self._warn_of_small_saving(usage)

    def _warn_of_small_saving(self, usage: Usage) -> None:
        exact, (before, after) = exact_bytes(rows_of(usage, {})), usage.before_and_after()
        exact["packed tensors, whose format saves too little"] = after - exact.total()
        (what, count), *_ = exact.most_common(1)
        saving = max(0.0, 1 - self._after / max(1, self._before))
        self._warn(
            f"actnn saves only {saving:.0%} of the {size(before)} that this model holds for "
            f"backward. The largest part, {size(count)}, is in {what}. actnn.report lists the rest."
        )

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(text, stacklevel=3)


def _after_gradient(
    advice: weakref.ref[Advice], model: weakref.ref[nn.Module], visits: Callable[[], int], _: Tensor
) -> None:
    if (live := advice()) is not None:
        live.after_gradient(model(), visits())


def _share_inside(model: nn.Module, openers: set[int]) -> float:
    """Of the parameters that have gradients."""
    inside = {x for part in model.modules() if id(part) in openers for x in part.parameters()}
    trained = [x in inside for x in model.parameters() if x.grad is not None]
    return sum(trained) / len(trained) if inside and trained else 1.0


def _is_mostly_checkpointed(usage: Usage) -> bool:
    return usage.checkpointed_blocks > usage.blocks


def _why_nothing_is_compressed(usage: Usage) -> str:
    """Empty if something is."""
    rows = rows_of(usage, {})
    if any(row["kept"] not in ("exact", "shared") for row in rows):
        return ""
    if not rows:
        return "nothing was kept, as when no tensor requires a gradient or all is checkpointed"
    reasons = ", ".join(what for what, _ in exact_bytes(rows).most_common(3))
    return f"all stayed exact, most of it in {reasons}" if reasons else "nothing was held"


def warn_if_trainer_has_resumed() -> None:
    """For a compressor that takes its first step."""
    callers = (
        each.f_locals.get("self") for each in frames() if each.f_code.co_name == "training_step"
    )
    for trainer in (each for each in callers if hasattr(each, "callback_handler")):
        if step := getattr(getattr(trainer, "state", None), "global_step", 0):
            warnings.warn(
                f"the Trainer is at step {step}, but actnn starts afresh, so this run will differ "
                "from an unbroken one. To save actnn's state in checkpoints, pass "
                "callbacks=[actnn.ResumeCallback()] to the Trainer.",
                stacklevel=2,
            )
            return
