"""Which modules a compressed model has, what they are called, and which of them stay exact."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

from actnn._torch.compiler import uncompiled_name
from actnn.entry_points import MEMBER
from actnn.libraries import CHECKPOINT_SWITCHES
from actnn.options import Options
from actnn.runtime import derivatives

EXCLUDED = "excluded"


class Membership(NamedTuple):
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
) -> dict[nn.Module, Membership]:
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
        places[module] = Membership(uncompiled_name(name), excluded.get(module, ""), pattern)
    return places


def marks_of(modules: Iterable[nn.Module | None]) -> list[object]:
    """Return the modules' members, which DataParallel's replicas share with their originals."""
    return [x if x is None else id(x.__dict__.get(MEMBER, x)) for x in modules]


def survey(model: nn.Module) -> tuple[bool, list[nn.Module]]:
    """Return whether the modules outside the blocks have changed, and those that checkpoint.

    It runs at every step. Dynamo's guards notice what changes inside a block.
    """
    pending, seen, has_changed, checkpointing = [model], {id(None)}, False, []
    while pending:
        if id(module := pending.pop()) not in seen:
            seen.add(id(module))
            attributes, children = module.__dict__, [*module._modules.values()]
            member = attributes.get(MEMBER)
            has_changed |= member is None or member.children != marks_of(children)
            if any(attributes.get(name) is True for name in CHECKPOINT_SWITCHES):
                checkpointing.append(module)
            if member is None or member.block is None:
                pending += children  # type: ignore[arg-type]
    return has_changed, checkpointing
