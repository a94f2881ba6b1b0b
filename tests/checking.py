"""Compares a computation under actnn with plain PyTorch."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from measuring import step_memory

import actnn


def same_bits(a, b):
    """Equal down to the sign of zero. NaNs may differ in their payload."""
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not torch.equal(a.isnan(), b.isnan()):
        return False
    return bool((((a == b) & (a.signbit() == b.signbit())) | a.isnan()).all())


def decibels(found, expected):
    """Signal over noise."""
    noise = (found.double() - expected.double()).square().sum().item()
    signal = expected.double().square().sum().item()
    return math.inf if noise == 0 else 10 * math.log10(max(signal, 1e-300) / noise)


def random_state():
    state = [torch.get_rng_state()]
    return [*state, torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else state


class Outcome(NamedTuple):
    output: torch.Tensor
    gradients: tuple
    random_state: list


def as_activation(x):
    """A tensor with a history, as in the middle of a model: a leaf would never be packed."""
    return x if isinstance(x, torch.nn.Parameter) or not x.requires_grad else x.clone()


def run(function, inputs, scope, order=1):
    torch.manual_seed(1)
    leaves = [x for x in inputs if x.requires_grad]
    with scope:
        output = function(*map(as_activation, inputs))
    weights = torch.randn(output.shape).to(output.dtype)
    gradients = torch.autograd.grad(output, leaves, weights, create_graph=order == 2)
    if order == 2:
        penalty = sum(g.square().sum() for g in gradients)
        gradients = (
            torch.autograd.grad(penalty, leaves, materialize_grads=True)
            if penalty.requires_grad
            else ()
        )
    return Outcome(output.detach(), gradients, random_state())


def held_bytes(function, inputs, scope):
    def forward():
        with scope:
            return function(*map(as_activation, inputs)).sum()

    device = inputs[0].device
    # A GPU's allocator rounds every small tensor up, so count the bytes that were asked for.
    return step_memory(forward, device, requested=True).held - 4  # less the loss


def check(function, *inputs, floor=math.inf, saves=None, bits=8, order=1, **options):
    """The same forward bits and random streams, and gradients at least `floor` dB above the noise.

    `saves` is the least factor by which the allocator's count of held bytes must fall.
    """
    compressor = actnn.Compressor(bits=bits, adaptive=False, **options)
    plain, ours = (run(function, inputs, scope, order) for scope in (nullcontext(), compressor))
    assert same_bits(ours.output, plain.output)
    assert ours.output.stride() == plain.output.stride()
    assert all(map(torch.equal, ours.random_state, plain.random_state))
    for index, (found, expected) in enumerate(zip(ours.gradients, plain.gradients, strict=True)):
        assert decibels(found, expected) >= floor, (
            f"gradient {index}: {decibels(found, expected):.1f} dB"
        )
    if saves is not None:
        before, after = (held_bytes(function, inputs, each) for each in (nullcontext(), compressor))
        assert after * saves <= before + 60, f"{before} -> {after}\n{compressor.report()}"
    return compressor.report()


def skip_if_pytorch_cannot(function, inputs):
    try:
        function(*(x.clone() for x in inputs)).float().sum().backward()
    except (RuntimeError, NotImplementedError) as error:
        pytest.skip(f"PyTorch itself cannot: {str(error)[:60]}")


def activation(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype).requires_grad_()


def weight(*shape, dtype=torch.float32, frozen=False):
    values = torch.randn(shape) / math.sqrt(math.prod(shape[1:]))
    return torch.nn.Parameter(values.to(dtype), requires_grad=not frozen)
