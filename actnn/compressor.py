"""`compress` and `Compressor`: the options of a model, and the scope in which they hold."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from actnn import entry_points, libraries
from actnn._torch import features
from actnn._torch.checkpoints import (
    is_in_checkpoint,
    is_in_reentrant_checkpoint,
    is_recomputing,
    must_stand_down,
)
from actnn._torch.compiler import ON_COMPILE, call_compiled, never_compiled
from actnn._torch.dispatch import is_functionalizing, is_transformed, without_mode
from actnn._torch.modules import running_modules
from actnn.capture.blocks import find_blocks, is_plain_sequential, segments_of
from actnn.codec.layout import GroupSize, Rounding
from actnn.compiled.markers import Marker
from actnn.compiled.running import take_over_compilation
from actnn.eager.mode import EagerMode
from actnn.entry_points import MEMBER
from actnn.logits import HeadFinder, widest_hidden_layer
from actnn.membership import EXCLUDED, Membership, check_exclusions, marks_of, places_in, survey
from actnn.options import Exclusions, Options, checked_options
from actnn.reporting import Report
from actnn.reporting.advice import TRANSFORMED, Advice, warn_if_trainer_has_resumed
from actnn.runtime import state as states
from actnn.runtime.budget import Budget
from actnn.runtime.controller import Controller
from actnn.runtime.step import Settings, Step
from actnn.runtime.tensors import tensors_in
from actnn.scope import Block, HeadHost, Scope, thread

_Module = TypeVar("_Module", bound=nn.Module)
_thread = threading.local()

ON_COMPILE.append(take_over_compilation)


class Compressor:
    """Compresses what backward keeps of the operators that run inside its `with` block.

    Make it once and enter it every step. It takes the options of `compress`; having no model, it
    can exclude modules by type only.
    """

    def __init__(
        self,
        *,
        bits: float | None = None,
        adaptive: bool = True,
        max_noise: float | None = None,
        exclude: Exclusions = None,
        group_size: GroupSize | None = None,
        rounding: Rounding | None = None,
        project: float | None = None,
        offload: bool | int | str | None = None,
        plan_for: str | None = None,
        lazy_logits: bool | None = None,
    ) -> None:
        settings = Settings(group_size, rounding, project, offload, plan_for, lazy_logits)
        options = checked_options(bits, adaptive, max_noise, settings, exclude)
        if names := [each for each in options.exclude if isinstance(each, str)]:
            raise ValueError(
                f"a Compressor has no model in which to find {names[0]!r}; "
                "exclude a type, or use actnn.compress"
            )
        self._set_up(options, Controller(options.goal))

    def _set_up(self, options: Options, controller: Controller) -> None:
        self._options = options
        features.warn_of_missing()
        self._budget = Budget(options.settings, controller)
        self._heads = (
            HeadFinder(controller.widest_hidden) if options.settings.wants_lazy_logits else None
        )
        self._advice = Advice(self._budget.is_on)
        self._is_paused = self._has_taken_over = False
        self._failures: dict[Any, list[str]] = {}  # why blocks could not be traced, by family
        self._root: Callable[[], nn.Module | None] = lambda: None
        self._mark = Marker(self, "")

    @property
    def _controller(self) -> Controller:
        return self._budget.controller

    @never_compiled
    def __enter__(self) -> Compressor:
        if torch.compiler.is_compiling():
            self._mark.enter()
        else:
            is_open = thread.scope is not None and thread.scope.compressor is self
            is_wanted = not is_open and self._may_open(is_whole=True)
            scope = Scope(self, self).opened() if is_wanted else nullcontext()
            scope.__enter__()
            vars(_thread).setdefault("blocks", []).append(scope)
        return self

    @never_compiled
    def __exit__(self, *error: Any) -> None:
        if torch.compiler.is_compiling():
            self._mark.leave()
        else:
            _thread.blocks.pop().__exit__(*error)
            if error[0] is None and torch.is_grad_enabled() and self._controller.usage.openers:
                self._advice.after_forward(self._controller.usage)

    def report(self) -> Report:
        """What the latest step kept for backward."""
        return self._report(None)

    def _report(self, model: nn.Module | None) -> Report:
        return Report(self._controller, self._options.settings, self._budget, model)

    def freeze(self) -> None:
        """Stops measuring, and keeps the widths as they are. Capturing a CUDA graph needs this."""
        self._controller.is_frozen = True

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs in order to go on bit for bit, as plain data."""
        if self._heads is not None:
            self._controller.widest_hidden = self._heads.widest_hidden
        return states.state_of(self._controller, self._budget)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` has returned, in this release or an earlier one."""
        state = states.checked(state)
        after = states.controller_from(state, self._options.goal)
        after.is_frozen |= self._controller.is_frozen
        if self._heads is not None:
            self._heads.widest_hidden = max(self._heads.widest_hidden, after.widest_hidden)
        states.load_budget(self._budget, state, self._options.goal)
        self._budget.controller = after

    def __getstate__(self) -> dict[str, Any]:
        return {
            **self.state_dict(),
            "form": self._options.settings._asdict(),
            "exclude": self._options.exclude,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings, exclude = states.settings_from(state), state["exclude"]
        checked = states.checked(state)
        controller = states.controller_from(checked)
        self._set_up(Options(controller.goal, settings, exclude), controller)
        states.load_budget(self._budget, checked, controller.goal)

    @contextmanager
    def _rehearsal(self, is_exact: bool) -> Iterator[None]:
        """Steps at the present widths, or plain ones, that the controller does not remember."""
        real = self._controller
        try:
            self._budget.controller, self._is_paused = real.rehearsal(), is_exact
            yield
        finally:
            self._budget.controller, self._is_paused = real, False

    def _may_open(self, is_whole: bool) -> bool:
        if self._is_paused or not features.is_on(features.COMPRESSION):
            return False
        if is_functionalizing() or is_recomputing(is_whole) or is_in_checkpoint():
            return False
        if is_transformed():
            if is_whole and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
                self._advice.note_bypass(TRANSFORMED)
            return False
        if self._heads is not None:
            self._heads.begin_pass()
        if not torch.is_grad_enabled():
            return (
                self._heads is not None
                and self._budget.is_on
                and not torch.is_inference_mode_enabled()
            )
        self._advice.note_scope()
        return True

    def _new_step(self, opener: int) -> Step:
        controller, last = self._controller, self._controller.usage
        if not (controller.steps or last.openers or controller.is_rehearsal):
            warn_if_trainer_has_resumed()
        step = Step(controller, opener, self._options.settings)
        if step.usage is not last and last.openers and not controller.is_rehearsal:
            self._advice.after_step(last)
        return step

    def _locate(self) -> tuple[str, str]:
        """Return the name of the innermost running module, and why it stays exact, if it does."""
        unnamed = excluded = ""
        for module in running_modules():
            member = vars(module).get(MEMBER)
            if member is not None and member.compressor is self:
                name = ".".join(filter(None, [member.name, unnamed])) if unnamed else member.name
                return name, excluded or member.excluded
            unnamed = unnamed or type(module).__name__
            excluded = EXCLUDED if self._options.matching(None, module) else excluded
        return unnamed, excluded

    def _follow_changes(self, module: nn.Module, member: _Member) -> None:
        """Before a pass: take in new modules, a trainer's own forward, and its checkpointing."""
        has_changed, checkpointing = survey(module)
        if has_changed:
            self._enrol(module, member.name)
        if (
            (root := self._root()) is not None
            and member.name
            and not entry_points.is_attached(root)
        ):
            entry_points.attach(root, is_root=True)  # TRL replaces it, to add a head of its own
        if self._budget.is_on:
            libraries.expect_head(partial(_head_host, weakref.ref(self)))
        if checkpointing and self._budget.is_on:
            libraries.take_over_checkpoints(checkpointing, self._has_taken_over)
            self._has_taken_over = True

    def _enrol(self, model: nn.Module, prefix: str | None = None) -> None:
        """Mark the model's modules and find its blocks. With its name as `prefix`, do so again."""
        members = {each: vars(each).get(MEMBER) for each in model.modules() if prefix is not None}
        ours = {key: x for key, x in members.items() if x and x.compressor is self}
        known = {key: x.excluded for key, x in ours.items() if x.excluded}
        was_block = model in ours and ours[model].block is not None
        places = places_in(model, self._options, prefix or "", known)
        places = {key: x for key, x in places.items() if key in ours or not members.get(key)}
        for module, place in places.items():
            member = ours.get(module)
            if member is None or member.place != place:
                member = vars(module)[MEMBER] = _Member(self, *place)
            member.block, member.segments, member.mark.module = None, None, weakref.ref(module)
        if not prefix:
            self._root, self._budget.blocks = weakref.ref(model), {}
        blocks = [
            x
            for x in ([model] if was_block else find_blocks(model))
            if x in places and not places[x].excluded
        ]
        inner = {x for block in blocks for x in block.modules()} - set(blocks)
        for module, place in places.items():
            member = vars(module)[MEMBER]
            member.children = marks_of(module._modules.values())
            if module in blocks:
                member.block = self._block(place.name, module)
            elif module not in inner and is_plain_sequential(module) and not place.excluded:
                member.segments = [
                    (
                        x,
                        names,
                        self._block(place.name, x, is_segment=True) if len(names) > 1 else None,
                    )
                    for x, names in segments_of(module)
                ]
            if module in inner:  # Dynamo would have to trace through our own forward
                entry_points.detach(module)
            elif prefix is None or module not in ours:
                entry_points.attach(module, is_root=not place.name)

    def _block(self, name: str, module: nn.Module, is_segment: bool = False) -> Block:
        members = ((path, vars(x).get(MEMBER)) for path, x in module.named_modules())
        excluded = frozenset(path for path, x in members if x and x.excluded)
        label = f"{name}[{next(iter(module._modules))}:]" if is_segment else name
        self._budget.blocks[label] = type(module).__name__
        return Block(label, module, excluded, self._failures)


class _Member:
    """Marks a module of a compressed model."""

    def __init__(
        self, compressor: Compressor, name: str, excluded: str | bool, pattern: str = ""
    ) -> None:
        """See `Membership`. Pickles of version 1 have a flag for `excluded`."""
        excluded = EXCLUDED if excluded is True else excluded or ""
        self.compressor, self.place = compressor, Membership(name, excluded, pattern)
        self.name, self.excluded, self.mark = name, excluded, Marker(compressor, name, pattern)
        # These follow from the model's structure, and are found again after unpickling.
        self.children: list[object] | None = None
        self.block: Block | None = None
        self.segments: list[tuple[Any, list[str], Block | None]] | None = None

    def __reduce__(self) -> Any:
        return _Member, (self.compressor, *self.place)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Open a model that was pickled before members had a pattern."""
        _Member.__init__(self, **state, pattern=state["name"])

    @never_compiled
    def run(
        self, module: nn.Module, forward: Any, args: Any, kwargs: Any, dynamo: object = None
    ) -> Any:
        """Return `forward(module, *args, **kwargs)`, computed inside the compressor's scope.

        `dynamo` is given after a graph break in the user's `torch.compile`, which then goes on.
        """
        scope, owner = thread.scope, self.compressor
        if dynamo and not (self.block or self.segments):
            forward = partial(call_compiled, dynamo, forward)
        if _is_inference(module, args, kwargs):
            with without_mode(EagerMode):
                return forward(module, *args, **kwargs)
        scope = scope if scope is not None and scope.compressor is owner else None
        if scope is not None and not scope.awaits_pass():
            return self._run_inside(scope, module, forward, args, kwargs)
        if scope is None and not owner._may_open(is_whole=not self.name):
            return forward(module, *args, **kwargs)
        owner._follow_changes(module, self)
        member, is_in_with_block = vars(module)[MEMBER], scope is not None
        scope = scope or Scope(owner, module)
        with (
            nullcontext() if is_in_with_block else scope.opened(),
            scope.forward_pass(module, args, kwargs) as outputs,
        ):
            outputs.append(member._run_inside(scope, module, forward, args, kwargs))
        if not (self.name or is_in_with_block) and torch.is_grad_enabled():
            owner._advice.after_forward(owner._controller.usage)
        return outputs[0]

    def _run_inside(
        self, scope: Scope, module: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        if not scope.has_gradients or scope.is_in_block:
            return forward(module, *args, **kwargs)
        if not torch.is_grad_enabled() or must_stand_down():
            if self.block and (is_in_checkpoint() or is_in_reentrant_checkpoint()):
                scope.step.usage.checkpointed_blocks += 1
            return forward(module, *args, **kwargs)
        if self.block and libraries.checkpoints_itself(module):
            scope.step.usage.checkpointed_blocks += 1
            return forward(module, *args, **kwargs)
        if self.block and forward is not getattr(type(module), "training_step", None):
            return scope.run_block(self.block, module, forward, args, kwargs)
        if self.segments and forward is nn.Sequential.forward and len(args) == 1 and not kwargs:
            x, is_replica = args[0], self.mark.module is None or self.mark.module() is not module
            for part, names, block in self.segments:
                if is_replica:  # as DataParallel makes, with children of its own
                    children: OrderedDict[str, Any] = OrderedDict(
                        (name, module._modules[name]) for name in names
                    )
                    part = nn.Sequential(children) if block else children[names[0]]
                x = scope.run_block(block, part, forward, (x,), {}) if block else part(x)
            return x
        if scope.settings.peak_budget is not None and libraries.makes_unasked_cache(
            module, args, kwargs
        ):
            run = partial(forward, module)
            return libraries.run_with_lazy_cache(
                run, partial(self._run_again, module, forward), args, kwargs
            )
        return forward(module, *args, **kwargs)

    def _run_again(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(module, forward, args, kwargs)


def _head_host(reference: weakref.ref[Compressor]) -> HeadHost | None:
    compressor = reference()
    current = compressor._budget.open_round() if compressor else None
    if current is None:  # or a reference model's head may follow within this step
        libraries.release_head()
    return HeadHost(compressor, None, current, "") if compressor else None


def _visits_of(reference: weakref.ref[Compressor]) -> int:
    compressor = reference()
    return compressor._controller.visits if compressor else 0


def _has_fast_path(module: nn.Module) -> bool:
    """As torch's transformer layers have for inference. A mode would bar it."""
    return not module.training and type(module).__module__.startswith("torch.nn.")


def _is_inference(module: nn.Module, args: Any, kwargs: Any) -> bool:
    if not _has_fast_path(module):
        return False
    tensors = chain(tensors_in([args, kwargs]), module.parameters())
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def compress(
    model: _Module,
    *,
    bits: float | None = None,
    adaptive: bool = True,
    max_noise: float | None = None,
    exclude: Exclusions = None,
    group_size: GroupSize | None = None,
    rounding: Rounding | None = None,
    project: float | None = None,
    offload: bool | int | str | None = None,
    plan_for: str | None = None,
    lazy_logits: bool | None = None,
    peak_budget: int | str | None = None,
) -> _Module:
    """Make `model` keep less for backward, in place, and return the same object.

    Args:
        model: any `torch.nn.Module`. Its code, weights and outputs stay as they are.
        peak_budget: the most memory that a step may take, beyond weights, gradients and optimizer
            state. Give bytes, a size such as "20GiB", a share of the device such as "80%", or
            "auto" for what is free. actnn takes the quickest plan that fits.
        max_noise: use the fewest bytes at which compression adds at most this share to the
            gradient's own variance. It is 0.1 unless `bits` is given. At 0, nothing is lossy.
        bits: instead, the average width of the codes, 1 to 8, spread so as to minimise the noise.
        adaptive: if False, every packed tensor has `bits` bits.
        exclude: module names, with globs, or module types. These modules and all inside them
            keep what PyTorch keeps.
        offload: whether what blocks save may wait in pinned host memory. By default a budget does
            so only if nothing else fits. True also does so for speed, or always if there is no
            budget, and False never. A size such as "48GiB" is True with a limit on host memory.
        lazy_logits: compute a wide head's result in slices, when it is read. A budget turns this
            on. The loss may then differ from PyTorch's in its last bits.
        plan_for: plan for this hardware, such as "h100", and not for the one that runs the model.
        group_size: as in `quantize`, for research.
        rounding: as in `quantize`, for research.
        project: keep this share of each Linear input's features, by a random projection.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compress takes a torch.nn.Module, not {type(model).__name__}")
    settings = Settings(group_size, rounding, project, offload, plan_for, lazy_logits, peak_budget)
    options = checked_options(bits, adaptive, max_noise, settings, exclude)
    check_exclusions(model, options)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module runs outside Python, where actnn cannot see it")

    compressor, controller = Compressor(), Controller(options.goal)
    controller.widest_hidden = widest_hidden_layer(model) if settings.wants_lazy_logits else 0
    compressor._set_up(options, controller)
    if (earlier := vars(model).get(MEMBER)) is not None:
        # No two steps may share their noise.
        controller.steps = earlier.compressor._controller.steps
        earlier.compressor._advice.remove_hooks()
    compressor._enrol(model)
    compressor._advice.expect_steps(model, partial(_visits_of, weakref.ref(compressor)))
    return model


def compressor_of(model: nn.Module) -> Compressor:
    """The Compressor of a compressed model, which may be wrapped, as by DistributedDataParallel."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        member: _Member | None = vars(module).get(MEMBER)
        if member is not None:
            return member.compressor
    raise ValueError("this model is not compressed; call actnn.compress(model) first")


def remove(model: _Module) -> _Module:
    """Undoes `compress`. Returns the same object."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"remove takes a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if (member := vars(module).pop(MEMBER, None)) is not None:
            member.compressor._advice.remove_hooks()
            entry_points.detach(module)
            libraries.restore_checkpoints(module)
    libraries.release_head()
    return model


def report(model: nn.Module | Compressor) -> Report:
    """What the latest step of a compressed model kept for backward."""
    return model.report() if isinstance(model, Compressor) else compressor_of(model)._report(model)
