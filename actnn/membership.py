"""Which modules a compressed model has, what they are called, and which of them stay exact."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from actnn._torch.compiler import uncompiled_name
from actnn._torch.modules import weights_of
from actnn.entry_points import MEMBER
from actnn.options import Options
from actnn.run import derivatives

EXCLUDED = "excluded"


class Place(NamedTuple):
    name: str
    excluded: str  # why it stays exact, if it does
    pattern: str  # which modules inside it do


def _named(model: nn.Module, prefix: str) -> Iterator[tuple[set[str], nn.Module]]:
    for name, module in model.named_modules(prefix=prefix, remove_duplicate=False):
        yield {name, uncompiled_name(name)}, module


def check_exclusions(model: nn.Module, options: Options) -> None:
    matched = [
        each
        for spellings, module in _named(model, "")
        for name in spellings
        for each in options.matching(name, module)
    ]
    if unmatched := [each for each in options.exclude if each not in matched]:
        near = difflib.get_close_matches(str(unmatched[0]), dict(model.named_modules()), 3)
        hint = f"; the closest names are {near}" if near else ""
        raise ValueError(f"exclude={unmatched[0]!r} matches no module of the model{hint}")


def places_in(
    model: nn.Module, options: Options, prefix: str, known: dict[nn.Module, str]
) -> dict[nn.Module, Place]:
    """`prefix` names `model`, and `known` has those that were excluded before."""
    excluded = {inner: why for module, why in known.items() for inner in module.modules()}
    for spellings, module in _named(model, prefix):
        if any(options.matching(name, module) for name in spellings):
            excluded |= dict.fromkeys(module.modules(), EXCLUDED)
    for module in model.modules():
        cls: type = type(module)
        # Whoever excludes a part of it has said where the derivative runs.
        if derivatives.takes_derivative(cls) and excluded.keys().isdisjoint(module.modules()):
            excluded |= dict.fromkeys(module.modules(), derivatives.REASON)
    places = {}
    for name, module in model.named_modules(prefix=prefix):
        inside = module.modules() if excluded else ()
        pattern = " ".join(str(index) for index, each in enumerate(inside) if each in excluded)
        places[module] = Place(uncompiled_name(name), excluded.get(module, ""), pattern)
    return places


def survey(model: nn.Module) -> tuple[bool, list[Tensor]]:
    """Whether a module has joined, and the plain tensors that stand in for parameters.

    It runs at every step, and `modules()` would take several times as long.
    """
    pending, seen, has_joined, weights = [model], {id(None)}, False, list[object]()
    while pending:
        if id(module := pending.pop()) not in seen:
            seen.add(id(module))
            has_joined |= MEMBER not in module.__dict__
            weights += weights_of(module)
            pending += module._modules.values()  # type: ignore[arg-type]
    return has_joined, [x for x in weights if type(x) is Tensor]
