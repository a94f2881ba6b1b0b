"""The tensors that go into a module or come out of it, and the signature of its call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from actnn._torch.dispatch import is_any_autocast_on, is_ordinary
from actnn.run.nodes import tensors_in
from actnn.run.peak.forecasts import Signature

_SEARCHED = Tensor, Mapping, nn.Module, type
_FLAGS = bool, type(None)


def tensors_of(things: Iterable[object]) -> list[Tensor]:
    """With those in attributes, as of a dataclass or a graph's batch."""
    spread = [x if isinstance(x, _SEARCHED) else getattr(x, "__dict__", x) for x in things]
    return [*{id(x): x for x in tensors_in(spread)}.values()]


def inputs_in(args: Any, kwargs: Any) -> list[Tensor]:
    return [*filter(is_ordinary, tensors_of([*args, *kwargs.values()]))]


def largest_bytes(tensors: Sequence[Tensor]) -> int:
    return max((x.nbytes for x in tensors), default=0)


def signature_of(name: str, model: nn.Module, args: Any, kwargs: Any) -> Signature:
    tensors = inputs_in(args, kwargs)
    flags = [x if isinstance(x, _FLAGS) else "" for x in (*args, *kwargs.values())]
    trained = sum(x.requires_grad for x in model.parameters())
    facts = [(x.dim(), x.dtype, x.requires_grad) for x in tensors]
    kind = repr((name, [*kwargs], flags, facts, model.training, trained, is_any_autocast_on()))
    return Signature(kind, tuple(size for x in tensors for size in x.shape))
