"""Backward by running the operator again on what was kept.

All that its backward then reads comes from the same values, so whatever must cancel still does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn.codec.autocast import has_autocast
from actnn.codec.geometry import Geometry
from actnn.rules.rule import Gradients, Operand, Rule
from actnn.saved.reading import Reading


class Blank(NamedTuple):
    """Stands in for a tensor whose values backward does not read."""

    geometry: Geometry
    dtype: torch.dtype

    @classmethod
    def like(cls, x: Operand) -> Blank:
        return cls(x.geometry, x.dtype)

    def zeros(self, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        shape, strides, _ = self.geometry.compacted
        zero = torch.zeros((), dtype=dtype or self.dtype, device=device)
        if self.geometry.is_contiguous:
            return zero.expand(shape)
        return zero.new_empty_strided(shape, strides).zero_()  # kernels follow its memory format


def autocast_type(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if has_autocast(device) else None


def default_generator(device: torch.device) -> torch.Generator:
    """Of a CPU or a CUDA device."""
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


@contextmanager
def drawing_again(generator: torch.Generator, state: Tensor) -> Iterator[None]:
    present = generator.get_state()
    try:
        generator.set_state(state)
        yield
    finally:
        generator.set_state(present)


def under_autocast(
    dtype: torch.dtype | None, function: Callable[..., Tensor], *xs: Tensor
) -> Tensor:
    if dtype is None:
        return function(*xs)
    with torch.autocast(xs[0].device.type, dtype, cache_enabled=False):
        return function(*xs)


def _from_one_node(
    output: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool], grad: Tensor
) -> Gradients | None:
    """If one node leads to all the inputs, calling it spares a start of the engine."""
    node: Any = output.grad_fn
    leaves = [getattr(each, "variable", each) for each, _ in node.next_functions]
    wanted = [x if need else None for x, need in zip(inputs, needs, strict=True)]
    padding = [None] * (len(wanted) - len(leaves))
    if [*map(id, leaves + padding)] != [*map(id, wanted)] or grad.dtype is not output.dtype:
        return None
    found = node(grad)
    found = [*found, *padding] if isinstance(found, tuple) else [found, *padding]
    # Under `autograd.grad`, a node that the running pass does not know computes nothing.
    is_whole = all(x is not None for x, need in zip(found, needs, strict=True) if need)
    return found if is_whole else None


def gradients_of(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], needs: Sequence[bool], grad: Tensor
) -> Gradients:
    builds_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that an input which also lies in another's history is not counted twice.
        aliases = [
            x.view_as(x) if builds_graph and x.requires_grad else x.detach().requires_grad_(need)
            for x, need in zip(inputs, needs, strict=True)
        ]
        output = function(*aliases)
    if not builds_graph and (direct := _from_one_node(output, aliases, needs, grad)):
        return direct
    wanted = [x for x, need in zip(aliases, needs, strict=True) if need]
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=builds_graph))
    return [next(found) if need else None for need in needs]


def _forward(run: Callable[[], Tensor], _: object) -> tuple[Tensor, Sequence[Any]]:
    out = run()
    return out, (autocast_type(out.device),)


def _backward(
    function: Callable[..., Tensor], reads: Sequence[int | Blank], grad: Tensor, saved: Reading
) -> Gradients:
    inputs = [x.zeros(grad.device) if isinstance(x, Blank) else saved.load(x) for x in reads]
    again = partial(under_autocast, saved.holdings.extras[0], function)
    return gradients_of(again, inputs, saved.needs, grad)


def replace_by_rerun(
    rule: Rule,
    function: Callable[..., Tensor],
    *pairs: tuple[Operand, int | Blank],
    needs_one_of: Sequence[int] = (),
) -> None:
    """`function` takes the tensors of `pairs`."""
    inputs, reads = zip(*pairs, strict=True)
    backward = partial(_backward, function, reads)
    rule.replace(backward, *inputs, forward=_forward, needs_one_of=needs_one_of)


def _call_with(function: Callable[..., Tensor], args: Any, kwargs: Any, x: Tensor) -> Tensor:
    return function(x, *args, **kwargs)


def bind_options(
    function: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Callable[..., Tensor]:
    """`function` of its first argument alone."""
    return partial(_call_with, function, args, kwargs) if args or kwargs else function
