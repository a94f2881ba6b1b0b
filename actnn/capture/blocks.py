"""Finds a model's blocks by its structure: the repeated units that checkpointing would wrap."""

from __future__ import annotations

import functools
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from actnn._torch.compiler import is_compiled_wrapper

_CONTAINERS = nn.ModuleList, nn.ModuleDict
_LEAST_LAYERS_IN_A_SEGMENT = 2


def _matrices(module: nn.Module) -> int:
    return sum(nn.parameter.is_lazy(x) or x.dim() >= 2 for x in module.parameters())


def is_plain_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _is_composite(module: nn.Module) -> bool:
    is_callable = type(module).forward is not nn.Module.forward and not is_compiled_wrapper(module)
    return (
        is_callable
        and bool(module._modules)
        and not (is_parametrized(module) or isinstance(module, ParametrizationList))
    )


def _has_norm(module: nn.Module) -> bool:
    return any("norm" in type(each).__name__.lower() for each in module.modules())


def _repeated(parent: nn.Module) -> list[nn.Module]:
    """Return the children that are composite and numbered, or share their class with a sibling."""
    children = [x for x in parent.children() if _is_composite(x) and _matrices(x)]
    if isinstance(parent, (nn.Sequential, *_CONTAINERS)):
        return children
    # Sibling projections with adapters share a class too, but have neither norm nor activation.
    kinds = Counter(type(x) for x in children)
    return [x for x in children if kinds[type(x)] > 1 and _has_norm(x)]


def _is_stack(parent: nn.Module) -> bool:
    """Whether it holds several whole layers, and not the experts or the halves of one layer."""
    layers = [x for x in _repeated(parent) if _matrices(x) >= 2]
    layers = [x for x in layers if isinstance(parent, nn.Sequential) or _has_norm(x)]
    return any(count > 1 for count in Counter(map(type, layers)).values())


def find_blocks(model: nn.Module) -> set[nn.Module]:
    """Return the repeated modules that contain no stack of layers themselves."""

    @functools.cache
    def has_stack(module: nn.Module) -> bool:
        # A wrapper around a whole model, which may have a single layer, is no block either.
        is_model = any(isinstance(x, nn.Embedding) for x in module.children()) and any(
            isinstance(x, nn.ModuleList) for x in module.modules()
        )
        return _is_stack(module) or is_model or any(map(has_stack, module.children()))

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        found = [x for x in _repeated(parent) if not has_stack(x)]
        yield from found
        for child in (x for x in parent.children() if x not in found):
            yield from search(child)

    return set(search(model))


def segments_of(sequential: nn.Module) -> list[tuple[nn.Module, list[str]]]:
    """Return a Sequential's children and their names, with runs of plain layers as segments.

    A run of n layers with weights makes about sqrt(n) segments, as is best for recomputing. A new
    segment is a Sequential that is no module of the model. A last Linear may be a head, and is
    left out.
    """
    named = [(name, x) for name, x in sequential._modules.items() if x is not None]
    layers = sum(bool(_matrices(x)) for _, x in named if not _is_composite(x))
    each = max(_LEAST_LAYERS_IN_A_SEGMENT, round(math.sqrt(layers) / 2))
    parts: list[tuple[nn.Module, list[str]]] = []
    run: OrderedDict[str, nn.Module] = OrderedDict()

    def close() -> None:
        is_worthwhile = len(run) > 1 and any(map(_matrices, run.values()))
        parts.extend(
            [(nn.Sequential(run.copy()), [*run])]
            if is_worthwhile
            else [(x, [name]) for name, x in run.items()]
        )
        run.clear()

    for at, (name, child) in enumerate(named):
        is_head = at == len(named) - 1 and isinstance(child, nn.Linear)
        if child._modules or is_head or child._forward_hooks or child._forward_pre_hooks:
            close()
            parts.append((child, [name]))
            continue
        if _matrices(child) and sum(bool(_matrices(x)) for x in run.values()) >= each:
            close()
        run[name] = child
    close()
    return parts
