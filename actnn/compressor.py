"""`compress` and `Compressor`: the options of a model, and the scope in which they hold."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from actnn import entry_points
from actnn._torch import features
from actnn._torch.checkpoints import is_recomputing, running_checkpoint
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import is_functionalizing, is_transformed
from actnn._torch.modules import innermost_module, running_modules
from actnn.codec.layout import GroupSize, Rounding
from actnn.entry_points import MEMBER
from actnn.membership import EXCLUDED, Place, check_exclusions, places_in, survey
from actnn.options import Exclusions, Options, checked_options
from actnn.reporting import Report
from actnn.reporting.advice import TRANSFORMED, Advice, warn_if_trainer_has_resumed
from actnn.run import derivatives, scopes
from actnn.run.compiled.compilations import Compilations
from actnn.run.compiled.graph import take_over_compilation
from actnn.run.compiled.markers import ModuleMarker
from actnn.run.controller import Controller
from actnn.run.logits.finding import HeadFinder, widest_hidden_layer
from actnn.run.nodes import tensors_in
from actnn.run.peak import passes
from actnn.run.peak.budget import PeakBudget
from actnn.run.peak.forecasts import Forecasts
from actnn.run.peak.state import forecasts_from, plain_forecasts
from actnn.run.runner import Runner, thread
from actnn.run.state import controller_from, state_of
from actnn.run.step import Form, Step
from actnn.run.tapes import Tapes
from actnn.run.tracing import ON_COMPILE
from actnn.run.usage import Usage
from actnn.saved.entry import Entry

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
        activation_budget: int | str | None = None,
        exclude: Exclusions = None,
        group_size: GroupSize | None = None,
        rounding: Rounding | None = None,
        project: float | None = None,
        pack_checkpoints: bool = False,
        offload: bool = False,
        plan_for: str | None = None,
        lazy_logits: bool | None = None,
    ) -> None:
        form = Form(group_size, rounding, project, pack_checkpoints, offload, plan_for, lazy_logits)
        options = checked_options(bits, adaptive, max_noise, activation_budget, form, exclude)
        if names := [each for each in options.exclude if isinstance(each, str)]:
            raise ValueError(
                f"a Compressor has no model in which to find {names[0]!r}; "
                "exclude a type, or use actnn.compress"
            )
        self._set_up(options, Controller(options.goal))

    def _set_up(self, options: Options, controller: Controller) -> None:
        self._options, self._controller = options, controller
        self._tapes = Tapes(
            options.form.plan_for, options.form.project is not None, options.form.group_size
        )
        features.warn_of_missing()
        self._is_paused, self._may_exclude = False, bool(options.exclude)
        limit = options.form.peak_budget if features.is_on(features.PEAK_BUDGET) else None
        self._peak = None if limit is None else PeakBudget(limit, not options.form.lazy_logits)
        self._advice = Advice(options.form.pack_checkpoints, limit is not None)
        self._compilations = Compilations()
        self._mark = ModuleMarker(self, "", str(id(self)) if options.exclude else "")

    @never_compiled
    def __enter__(self) -> Compressor:
        if torch.compiler.is_compiling():
            self._mark.enter()
        else:
            scope = self._scope(opener=self, is_whole=True)
            scope.__enter__()
            vars(_thread).setdefault("blocks", []).append(scope)
        return self

    @never_compiled
    def __exit__(self, *error: Any) -> None:
        if torch.compiler.is_compiling():
            self._mark.leave()
        else:
            _thread.blocks.pop().__exit__(*error)

    def report(self) -> Report:
        """What the latest step kept for backward."""
        return self._report(None)

    def _report(self, model: nn.Module | None) -> Report:
        return Report(self._controller, self._options.form, model)

    def freeze(self) -> None:
        """Stops measuring, and keeps the widths as they are. Capturing a CUDA graph needs this."""
        self._controller.is_frozen = True

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs in order to go on bit for bit, as plain data."""
        peak = {"peak": plain_forecasts(self._peak.forecasts)} if self._peak else {}
        return state_of(self._controller) | peak

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        before, after = self._controller, controller_from(state, self._options.goal)
        if self._peak is not None:
            forecasts = forecasts_from(state)
            # What is packed under another goal has other sizes.
            is_alike = state["goal"] == self._options.goal._asdict()
            self._peak.forecasts = forecasts if is_alike else Forecasts()
        after.is_frozen |= before.is_frozen
        after.widest_hidden = max(after.widest_hidden, before.widest_hidden)
        self._controller = after

    def __getstate__(self) -> dict[str, Any]:
        return {
            **self.state_dict(),
            "form": self._options.form._asdict(),
            "exclude": self._options.exclude,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        controller = controller_from(state)
        self._set_up(Options(controller.goal, Form(**state["form"]), state["exclude"]), controller)
        if self._peak is not None:
            self._peak.forecasts = forecasts_from(state)

    @contextmanager
    def _rehearsal(self, is_exact: bool) -> Iterator[None]:
        """Steps at the present widths, or plain ones, that the controller does not remember."""
        real = self._controller
        try:
            self._controller, self._is_paused = real.rehearsal(), is_exact
            yield
        finally:
            self._controller, self._is_paused = real, False

    def _scope(self, opener: object, is_whole: bool) -> AbstractContextManager[Runner | None]:
        is_off = self._is_paused or not features.is_on(features.COMPRESSION)
        if (
            is_off
            or not torch.is_grad_enabled()
            or is_functionalizing()
            or is_recomputing(is_whole)
        ):
            return nullcontext()
        if is_transformed():
            if is_whole and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
                self._advice.note_bypass(TRANSFORMED)
            return nullcontext()
        self._advice.note_scope()
        current = thread.runner
        if current is not None and getattr(current.scopes[-1], "compressor", None) is self:
            return nullcontext(current)
        return scopes.opened(_Scope(self, id(opener), is_whole))

    def _locate(self, modules: Iterable[nn.Module]) -> tuple[str, str]:
        """The name of the first of some modules, each inside the next, and why it stays exact."""
        unnamed = excluded = ""
        for module in modules:
            member = vars(module).get(MEMBER)
            if member is not None and member.compressor is self:
                name = ".".join(filter(None, [member.name, unnamed])) if unnamed else member.name
                return name, excluded or member.excluded
            unnamed = unnamed or type(module).__name__
            excluded = EXCLUDED if self._options.matching(None, module) else excluded
        return unnamed, excluded

    def _find_modules(self) -> None:
        """Tells the marks their modules, which a member does not hold: a copy has another."""
        for module in list(entry_points.ATTACHED.values()):
            if (member := vars(module).get(MEMBER)) is not None and member.compressor is self:
                member.mark.found = weakref.ref(module), weakref.ref(member)

    def _enrol(self, model: nn.Module, prefix: str | None = None) -> None:
        """Marks its modules. With its name as `prefix`, again, since some have joined it."""
        members = {each: vars(each).get(MEMBER) for each in model.modules() if prefix is not None}
        known = {
            k: x.excluded for k, x in members.items() if x and x.compressor is self and x.excluded
        }
        for module, place in places_in(model, self._options, prefix or "", known).items():
            member = members.get(module)
            if member is None or (member.compressor is self and member.place != place):
                vars(module)[MEMBER] = _Member(self, *place)
            if prefix is None:
                entry_points.attach(module, is_root=not place.name)


class _Scope:
    def __init__(self, compressor: Compressor, opener: int, is_whole: bool) -> None:
        self.compressor, self._opener, self._is_whole = compressor, opener, is_whole
        self.may_exclude, self.tapes = compressor._may_exclude, compressor._tapes
        self.counts_layers = not compressor._advice.has_seen_forward
        is_lazy = compressor._options.form.wants_lazy_logits and features.is_on(
            features.LAZY_LOGITS
        )
        self.heads = HeadFinder(compressor._controller) if is_lazy else None
        self._before: Usage | None = None  # up to a backward pass inside a module's forward

    @cached_property
    def step(self) -> Step:
        owner, controller = self.compressor, self.compressor._controller
        if not (controller.steps or controller.usage.openers or controller.is_rehearsal):
            warn_if_trainer_has_resumed()
        last = controller.reported
        step = Step(controller, self._opener, owner._options.form, owner._tapes, self._before)
        if step.usage is not last and last.openers and not (self._before or step.is_rehearsal):
            owner._advice.after_step(last)
        return step

    def end_step(self, has_failed: bool = False) -> None:
        step, owner = vars(self).pop("step", None), self.compressor
        if step is not None:
            step.close(has_failed)
            self._before = None if self._opener == id(owner) else step.usage
        if self._is_whole and not (has_failed or owner._advice.has_seen_forward):
            owner._advice.after_first_forward(owner._controller.reported)

    def locate(self, skipped: int = 0) -> tuple[str, str]:
        member = innermost_module(skipped).get(MEMBER)
        if member is not None and member.compressor is self.compressor:
            return member.name, member.excluded
        return self.compressor._locate(running_modules())

    def entries(self) -> list[Entry]:
        return self.compressor._controller.meter.entries()

    def refusal(self, entry: Entry, taker: nn.Module) -> Exception:
        member = vars(taker).get(MEMBER)
        return derivatives.refusal(member and member.name, type(taker), entry)

    def mark(self) -> ModuleMarker:
        """That of the innermost running module."""
        members = (vars(module).get(MEMBER) for module in running_modules())
        ours = (each.mark for each in members if each and each.compressor is self.compressor)
        return next(ours, self.compressor._mark)


class _Member:
    """Marks a module of a compressed model."""

    def __init__(
        self, compressor: Compressor, name: str, excluded: str | bool, pattern: str = ""
    ) -> None:
        """See `Place`. Pickles of version 1 have a flag for `excluded`."""
        excluded = EXCLUDED if excluded is True else excluded or ""
        self.compressor, self.place = compressor, Place(name, excluded, pattern)
        self.name, self.excluded, self.mark = (
            name,
            excluded,
            ModuleMarker(compressor, name, pattern),
        )
        self.is_block = name[-1:].isdigit()  # one of a series, which starts a tape
        compressor._may_exclude |= bool(excluded)

    def __reduce__(self) -> Any:
        return _Member, (self.compressor, *self.place)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Of a model that was pickled before members had a pattern."""
        _Member.__init__(self, **state, pattern=state["name"])

    @partial(never_compiled, with_callees=False)
    def run(
        self, module: nn.Module, forward: Any, args: Any, kwargs: Any, is_inside: bool = False
    ) -> Any:
        if self.compressor._peak is not None and not is_inside:
            return self._run_within(self.compressor._peak, module, forward, args, kwargs)
        current = self._open_runner(module, args)
        if current is not None:
            output = forward(*args, **kwargs)
            current.account_outside([output])
            return output
        scope, weights = self._scope(module, args, kwargs)
        with scope as current:
            if current is not None and weights:
                current.note_weights(weights)
            output = forward(*args, **kwargs)
            if current is not None:
                current.account_outside([output])
            return output

    @partial(never_compiled, with_callees=False)
    def _run_within(
        self, budget: PeakBudget, module: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        """The outermost call is a pass, and a block in it runs in the way that it chooses."""
        current = passes.thread.current
        if current is not None and current.budget is budget:

            def call() -> Any:
                if current.is_plain:
                    return forward(*args, **kwargs)
                return self.run(module, forward, args, kwargs, is_inside=True)

            if not current.is_block(module):
                return current.run_inside(call, args, kwargs)
            return current.run_block(self.place, module, call, args, kwargs)
        begun: list[passes.Pass] = []

        def in_scope(*args: Any, **kwargs: Any) -> Any:
            if (runner := thread.runner) is None or running_checkpoint() is not None:
                return forward(*args, **kwargs)
            begun.append(passes.Pass(budget, self.compressor._controller, runner))
            return begun[0].run(self.name, module, partial(forward, *args, **kwargs), args, kwargs)

        output = self.run(module, in_scope, args, kwargs, is_inside=True)
        for each in begun:
            each.finish(output)
        return output

    @never_compiled
    def _open_runner(self, module: nn.Module, args: Any) -> Runner | None:
        """The runner, if the module can simply go on in the scope that is open."""
        current = thread.runner
        if current is None or not torch.is_grad_enabled() or _has_fast_path(module):
            return None
        if getattr(current.scopes[-1], "compressor", None) is not self.compressor:
            return None
        if self.is_block and module._modules:
            current.start_block(args)
        return current

    @never_compiled
    def _scope(
        self, module: nn.Module, args: Any, kwargs: Any
    ) -> tuple[AbstractContextManager[Any], Sequence[torch.Tensor]]:
        """With the plain tensors that stand in for parameters."""
        if not (torch.is_grad_enabled() or running_checkpoint()):
            return scopes.suspended(is_inferring=True), ()
        if _is_inference(module, args, kwargs) or (thread.is_inferring and not thread.runner):
            return scopes.suspended(), ()
        owner, weights = self.compressor, list[torch.Tensor]()
        if not self.name or not (thread.runner or is_recomputing(False)):
            has_joined, weights = survey(module)
            if has_joined:
                owner._enrol(module, self.name)
        return owner._scope(opener=module, is_whole=not self.name), weights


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
    activation_budget: int | str | None = None,
    exclude: Exclusions = None,
    group_size: GroupSize | None = None,
    rounding: Rounding | None = None,
    project: float | None = None,
    pack_checkpoints: bool = False,
    offload: bool = False,
    plan_for: str | None = None,
    lazy_logits: bool | None = None,
    peak_budget: int | str | None = None,
) -> _Module:
    """Makes `model` keep its activations in a few bits for backward. Returns the same object.

    Args:
        max_noise: use the fewest bytes at which compression adds at most this share to the
            gradient's own variance. It is 0.1 if neither `bits` nor a budget is given.
        bits: the average width of the codes, 1 to 8, spread so as to minimise the noise.
        adaptive: if False, every packed tensor has `bits` bits.
        activation_budget: a cap on what is held for backward, in bytes or such as "6GiB".
        exclude: module names, with globs, or module types. These modules and all inside them
            keep what PyTorch keeps.
        group_size, rounding: as in `quantize`.
        project: keep this share of each Linear input's features, by a random projection.
        pack_checkpoints: also pack the inputs that `torch.utils.checkpoint` keeps. Backward then
            recomputes from lossy values, which can change data-dependent routing.
        offload: keep the packed tensors in pinned host memory.
        plan_for: plan for this hardware, such as "h100", and not for the one that runs the model.
        lazy_logits: never compute a wide head's result whole if only losses and metrics read it.
            The loss may then differ from PyTorch's in its last bits.
        peak_budget: take the quickest plan whose peak, beyond weights, gradients and optimizer
            state, is at most this: bytes, a size such as "20GiB", or "auto" for what is free.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compress takes a torch.nn.Module, not {type(model).__name__}")
    form = Form(
        group_size, rounding, project, pack_checkpoints, offload, plan_for, lazy_logits, peak_budget
    )
    options = checked_options(bits, adaptive, max_noise, activation_budget, form, exclude)
    check_exclusions(model, options)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module runs outside Python, where actnn cannot see it")

    compressor, controller = Compressor(), Controller(options.goal)
    compressor._set_up(options, controller)
    controller.widest_hidden = widest_hidden_layer(model) if form.wants_lazy_logits else 0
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
    return model


def report(model: nn.Module | Compressor) -> Report:
    """What the latest step of a compressed model kept for backward."""
    return model.report() if isinstance(model, Compressor) else compressor_of(model)._report(model)
