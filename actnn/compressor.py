"""`compress` and `Compressor`: the options of a model, and the scope in which they hold."""

from __future__ import annotations

import difflib
import threading
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from actnn import scoped_class, torch_internals
from actnn.control.ledger import Ledger
from actnn.control.step import Step
from actnn.ops import mode
from actnn.ops.watcher import tensors_in
from actnn.options import Exclusion, Options, checked_options
from actnn.reporting import Report
from actnn.scoped_class import MEMBER

STATE_VERSION = 1
_Module = TypeVar("_Module", bound=nn.Module)
_step_numbers = threading.Lock()
_thread = threading.local()


class Compressor:
    """Compresses what backward keeps of the operators that run inside its `with` block.

    Make it once and enter it every step. It takes the options of `compress`; having no model, it
    can exclude modules by type only.
    """

    def __init__(
        self,
        *,
        bits: int = 4,
        adaptive: bool = False,
        exclude: Exclusion | Iterable[Exclusion] | None = None,
    ) -> None:
        self._options = checked_options(bits, adaptive, exclude)
        if names := [each for each in self._options.exclude if isinstance(each, str)]:
            raise ValueError(
                f"a Compressor has no model in which to find {names[0]!r}; "
                "exclude a type, or use actnn.compress"
            )
        self._steps = 0
        self._ledger = Ledger()

    def __enter__(self) -> Compressor:
        scope = self._scope(opener=self)
        scope.__enter__()
        vars(_thread).setdefault("blocks", []).append(scope)
        return self

    def __exit__(self, *error: Any) -> None:
        _thread.blocks.pop().__exit__(*error)

    def report(self) -> Report:
        """What the latest step kept for backward."""
        return Report(self._ledger.rows)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs in order to go on with the same rounding noise."""
        return {"version": STATE_VERSION, "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version = state.get("version") if isinstance(state, Mapping) else None
        if version != STATE_VERSION:
            raise ValueError(
                f"this actnn reads Compressor states of version {STATE_VERSION}, not {version!r}"
            )
        if not isinstance(state.get("steps"), int):
            raise ValueError("this Compressor state is damaged: it has no count of steps")
        self._steps = state["steps"]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.state_dict(), "options": vars(self._options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)
        self._options, self._ledger = Options(**state["options"]), Ledger()

    def _take_step_number(self) -> int:
        with _step_numbers:
            self._steps += 1
            return self._steps

    def _scope(self, opener: object) -> AbstractContextManager[mode.Mode | None]:
        if not torch.is_grad_enabled() or torch_internals.must_stand_down():
            return nullcontext()
        current = mode.current_mode()
        if current is not None and getattr(current.scopes[-1], "compressor", None) is self:
            return nullcontext(current)
        return mode.opened(_Scope(self, id(opener)))


class _Scope:
    def __init__(self, compressor: Compressor, opener: int) -> None:
        self.compressor, self._opener = compressor, opener
        self._step: Step | None = None

    @property
    def step(self) -> Step:
        if self._step is None:
            owner = self.compressor
            # An encoder and a decoder that are called one after the other make one step.
            if owner._ledger.backward_has_run or self._opener in owner._ledger.openers:
                owner._ledger = Ledger()
            owner._ledger.openers.add(self._opener)
            self._step = Step(owner._options.bits, owner._ledger, owner._take_step_number)
        return self._step

    def after_backward(self) -> None:
        self._step = None

    def locate(self) -> tuple[str, bool]:
        unnamed, excluded = "", False
        for module in torch_internals.running_modules():
            member = vars(module).get(MEMBER)
            if member is not None and member.compressor is self.compressor:
                return ".".join(filter(None, [member.name, unnamed])), excluded or member.excluded
            unnamed = unnamed or type(module).__name__
            excluded = excluded or bool(self.compressor._options.matching(None, module))
        return unnamed, excluded


@dataclass(frozen=True)
class _Member:
    """Marks a module of a compressed model."""

    compressor: Compressor
    name: str
    excluded: bool

    def run(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _is_inference(module, args, kwargs):
            with mode.suspended():
                return forward(module, *args, **kwargs)
        with self.compressor._scope(opener=module) as current:
            output = forward(module, *args, **kwargs)
            if current is not None:
                current.account_outside([output])
            return output


def _is_inference(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether torch's transformer layers might take their fast path, which a mode would bar."""
    if module.training or not type(module).__module__.startswith("torch.nn."):
        return False
    return not any(x.requires_grad for x in chain(tensors_in([args, kwargs]), module.parameters()))


def compress(
    model: _Module,
    *,
    bits: int = 4,
    adaptive: bool = False,
    exclude: Exclusion | Iterable[Exclusion] | None = None,
) -> _Module:
    """Makes `model` keep its activations in a few bits for backward. Returns the same object.

    Args:
        bits: the width of the codes, 1 to 8.
        adaptive: must be False: every packed tensor has `bits` bits.
        exclude: module names, with globs, or module types. These modules and all inside them
            keep what PyTorch keeps.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compress takes a torch.nn.Module, not {type(model).__name__}")
    options = checked_options(bits, adaptive, exclude)
    excluded: set[nn.Module] = set()
    unmatched = list(options.exclude)
    for name, module in model.named_modules(remove_duplicate=False):
        if matches := options.matching(name, module):
            excluded.update(module.modules())
            unmatched = [each for each in unmatched if each not in matches]
    if unmatched:
        near = difflib.get_close_matches(str(unmatched[0]), dict(model.named_modules()), 3)
        hint = f"; the closest names are {near}" if near else ""
        raise ValueError(f"exclude={unmatched[0]!r} matches no module of the model{hint}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module runs outside Python, where actnn cannot see it")

    compressor = Compressor()
    compressor._options = options
    if (earlier := vars(model).get(MEMBER)) is not None:
        compressor._steps = earlier.compressor._steps  # no two steps may share their noise
    for name, module in model.named_modules():
        vars(module)[MEMBER] = _Member(compressor, name, module in excluded)
        if module is model or not scoped_class.is_stock_leaf(module):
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
    return (model if isinstance(model, Compressor) else compressor_of(model)).report()
