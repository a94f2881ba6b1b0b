"""`compress` and `Compressor`: the options of a model, and the scope in which they hold."""

from __future__ import annotations

import difflib
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from actnn import scoped_class
from actnn._torch import features
from actnn._torch.checkpoints import running_checkpoint
from actnn._torch.compiler import never_compiled, uncompiled_name
from actnn._torch.dispatch import is_functionalizing, is_transformed
from actnn._torch.modules import innermost_module, running_modules
from actnn.codec.layout import GroupSize, Rounding
from actnn.options import Exclusions, Options, checked_options
from actnn.plan.widths import Goal
from actnn.reporting import Report
from actnn.run import scopes
from actnn.run.compiled.graph import take_over_compilation
from actnn.run.compiled.marks import Mark
from actnn.run.controller import Controller
from actnn.run.nodes import tensors_in
from actnn.run.runner import Runner
from actnn.run.state import VERSION, controller_from, state_of
from actnn.run.step import Form, Step
from actnn.run.tapes import Tapes
from actnn.run.tracing import ON_COMPILE
from actnn.scoped_class import MEMBER

_Module = TypeVar("_Module", bound=nn.Module)
_thread = threading.local()
_CHECKPOINTED = (
    "most of this model's layers are checkpointed, and actnn leaves those to PyTorch. For speed, "
    "turn checkpointing off (TRL and PEFT's k-bit preparation turn it on unasked: pass "
    "gradient_checkpointing=False or use_gradient_checkpointing=False). For the least memory, "
    "keep it and pass pack_checkpoints=True to actnn."
)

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
    ) -> None:
        form = Form(group_size, rounding, project, pack_checkpoints, offload, plan_for)
        options = checked_options(bits, adaptive, max_noise, activation_budget, form, exclude)
        if names := [each for each in options.exclude if isinstance(each, str)]:
            raise ValueError(
                f"a Compressor has no model in which to find {names[0]!r}; "
                "exclude a type, or use actnn.compress"
            )
        self._set_up(options, Controller(options.goal))

    def _set_up(self, options: Options, controller: Controller) -> None:
        self._options, self._controller = options, controller
        self._tapes = Tapes(options.form.plan_for, options.form.project is not None)
        features.warn_of_missing()
        self._is_paused = self._has_checked_use = False
        self._mark = Mark(self, "", str(id(self)) if options.exclude else "")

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
        return Report(self._controller, self._options.form.project is not None, model)

    def freeze(self) -> None:
        """Stops measuring, and keeps the widths as they are. Capturing a CUDA graph needs this."""
        self._controller.is_frozen = True

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs in order to go on bit for bit, as plain data."""
        return state_of(self._controller)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        is_frozen = self._controller.is_frozen
        self._controller = controller_from(state, self._options.goal)
        self._controller.is_frozen |= is_frozen

    def __getstate__(self) -> dict[str, Any]:
        return {
            **self.state_dict(),
            "form": self._options.form._asdict(),
            "exclude": self._options.exclude,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        goal = Goal(**state["goal"]) if state.get("version") == VERSION else Goal()
        controller = controller_from(state, goal)
        self._set_up(Options(goal, Form(**state["form"]), state["exclude"]), controller)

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
        if is_off or not torch.is_grad_enabled() or is_transformed() or is_functionalizing():
            return nullcontext()
        current = scopes.thread.runner
        if current is not None and getattr(current.scopes[-1], "compressor", None) is self:
            return nullcontext(current)
        return scopes.opened(_Scope(self, id(opener), is_whole))

    def _locate(self, modules: Iterable[nn.Module]) -> tuple[str, bool]:
        """The name of the first of some modules, each inside the next, and if it is excluded."""
        unnamed, excluded = "", False
        for module in modules:
            member = vars(module).get(MEMBER)
            if member is not None and member.compressor is self:
                name = ".".join(filter(None, [member.name, unnamed])) if unnamed else member.name
                return name, excluded or member.excluded
            unnamed = unnamed or type(module).__name__
            excluded = excluded or bool(self._options.matching(None, module))
        return unnamed, excluded

    def _check_use(self) -> None:
        """Once, after the first whole forward pass."""
        self._has_checked_use = True
        usage = self._controller.usage
        if 2 * usage.checkpointed_layers > usage.layers:
            if not self._options.form.pack_checkpoints:
                warnings.warn(_CHECKPOINTED, stacklevel=2)
        elif not usage.entries and (reason := self.report()._why_nothing_is_compressed()):
            warnings.warn(f"actnn has compressed nothing: {reason}.", stacklevel=2)


class _Scope:
    def __init__(self, compressor: Compressor, opener: int, is_whole: bool) -> None:
        self.compressor, self._opener, self._is_whole = compressor, opener, is_whole
        self.may_exclude, self.tapes = bool(compressor._options.exclude), compressor._tapes
        self.counts_layers = not compressor._has_checked_use

    @cached_property
    def step(self) -> Step:
        owner = self.compressor
        return Step(owner._controller, self._opener, owner._options.form, owner._tapes)

    def end_step(self, has_failed: bool = False) -> None:
        step = vars(self).pop("step", None)
        if step is not None:
            step.close(has_failed)
        if self._is_whole and not (has_failed or self.compressor._has_checked_use):
            self.compressor._check_use()

    def locate(self, skipped: int = 0) -> tuple[str, bool]:
        member = innermost_module(skipped).get(MEMBER)
        if member is not None and member.compressor is self.compressor:
            return member.name, member.excluded
        return self.compressor._locate(running_modules())

    def mark(self) -> Mark:
        """That of the innermost running module."""
        members = (vars(module).get(MEMBER) for module in running_modules())
        ours = (each.mark for each in members if each and each.compressor is self.compressor)
        return next(ours, self.compressor._mark)


class _Member:
    """Marks a module of a compressed model."""

    def __init__(
        self, compressor: Compressor, name: str, excluded: bool, pattern: str = ""
    ) -> None:
        """`pattern` tells which modules inside it are excluded."""
        self.is_block = name[-1:].isdigit()  # one of a series, which starts a tape
        self.compressor, self.name, self.excluded = compressor, name, excluded
        self.pattern, self.mark = pattern, Mark(compressor, name, pattern)

    def __reduce__(self) -> Any:
        return _Member, (self.compressor, self.name, self.excluded, self.pattern)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Of a model that was pickled before members had a pattern."""
        _Member.__init__(self, **state, pattern=state["name"])

    @partial(never_compiled, with_callees=False)
    def run(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        current = self._open_runner(module, args)
        if current is not None:
            output = forward(module, *args, **kwargs)
            current.account_outside([output])
            return output
        with self._scope(module, args, kwargs) as current:
            output = forward(module, *args, **kwargs)
            if current is not None:
                current.account_outside([output])
            return output

    @never_compiled
    def _open_runner(self, module: nn.Module, args: Any) -> Runner | None:
        """The runner, if the module can simply go on in the scope that is open."""
        current = scopes.thread.runner
        if current is None or not torch.is_grad_enabled() or _has_fast_path(module):
            return None
        if getattr(current.scopes[-1], "compressor", None) is not self.compressor:
            return None
        if self.is_block and module._modules:
            current.start_block(args)
        return current

    @never_compiled
    def _scope(self, module: nn.Module, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        will_have_backward = torch.is_grad_enabled() or running_checkpoint()
        if not will_have_backward or _is_inference(module, args, kwargs):
            return scopes.suspended()
        return self.compressor._scope(opener=module, is_whole=not self.name)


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
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compress takes a torch.nn.Module, not {type(model).__name__}")
    form = Form(group_size, rounding, project, pack_checkpoints, offload, plan_for)
    options = checked_options(bits, adaptive, max_noise, activation_budget, form, exclude)
    excluded: set[nn.Module] = set()
    unmatched = list(options.exclude)
    for name, module in model.named_modules(remove_duplicate=False):
        spellings = {name, uncompiled_name(name)}
        if matches := [each for alias in spellings for each in options.matching(alias, module)]:
            excluded.update(module.modules())
            unmatched = [each for each in unmatched if each not in matches]
    if unmatched:
        near = difflib.get_close_matches(str(unmatched[0]), dict(model.named_modules()), 3)
        hint = f"; the closest names are {near}" if near else ""
        raise ValueError(f"exclude={unmatched[0]!r} matches no module of the model{hint}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module runs outside Python, where actnn cannot see it")

    compressor, controller = Compressor(), Controller(options.goal)
    compressor._set_up(options, controller)
    if (earlier := vars(model).get(MEMBER)) is not None:
        # No two steps may share their noise.
        controller.steps = earlier.compressor._controller.steps
    for name, module in model.named_modules():
        name, inside = uncompiled_name(name), module.modules() if excluded else ()
        pattern = " ".join(str(index) for index, each in enumerate(inside) if each in excluded)
        vars(module)[MEMBER] = _Member(compressor, name, module in excluded, pattern)
        if not name or not scoped_class.is_stock_leaf(module):
            scoped_class.swap_in(module)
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
        if vars(module).pop(MEMBER, None) is not None:
            scoped_class.swap_out(module)
    return model


def report(model: nn.Module | Compressor) -> Report:
    """What the latest step of a compressed model kept for backward."""
    return model.report() if isinstance(model, Compressor) else compressor_of(model)._report(model)
