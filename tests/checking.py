"""Compares a computation under actnn with plain PyTorch."""

import math
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from measuring import bytes_left_by
from torch.autograd.graph import get_gradient_edge

import actnn
from actnn import scope as scopes
from actnn.capture import traces


class _Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def as_block(function):
    """Inside a Compressor's scope, the function is traced as a model's block would be."""
    module = _Calling(function)
    block = scopes.Block("block", module, frozenset(), {})
    traces._family.cache_clear()  # or each call would try the guards of all earlier functions

    def run(*inputs):
        if (scope := scopes.thread.scope) is None:
            return function(*inputs)
        return scope.run_block(block, module, _Calling.forward, inputs, {})

    return run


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
    strides: tuple
    gradients: tuple
    random_state: list
    held: int  # for backward, by the allocator's count


def as_activation(x):
    """A tensor with a history, as in the middle of a model: a leaf would never be packed."""
    return x if isinstance(x, torch.nn.Parameter) or not x.requires_grad else x.clone()


def run(function, inputs, scope, order=1):
    torch.manual_seed(1)
    leaves = [x for x in inputs if x.requires_grad]

    def forward():
        with scope:
            output = function(*map(as_activation, inputs))
        return output.detach().clone(), output.stride(), get_gradient_edge(output)

    (output, strides, edge), held = bytes_left_by(forward, inputs[0].device)
    weights = torch.randn(output.shape).to(output.dtype)
    gradients = torch.autograd.grad(edge, leaves, weights, create_graph=order == 2)
    if order == 2:
        penalty = sum(g.square().sum() for g in gradients)
        gradients = (
            torch.autograd.grad(penalty, leaves, materialize_grads=True)
            if penalty.requires_grad
            else ()
        )
    return Outcome(output, strides, gradients, random_state(), held - output.nbytes)


def check_exact(function, *inputs, **options):
    """For a program in which nothing may be compressed."""
    return check(function, *inputs, **{"kept": "", "saves": 1} | options)


def compressed_in(report):
    return Counter(
        row["kept"] for row in report.rows if row["kept"] not in ("exact", "shared", "recomputed")
    )


def check(
    function,
    *inputs,
    floor=math.inf,
    kept="packed",
    saves=1.5,
    bits=8,
    order=1,
    traced=False,
    **options,
):
    """The same forward bits and random streams, and gradients at least `floor` dB above the noise.

    Plain PyTorch passes that too, so this also checks what became of the tensors. `kept` lists
    what must be among the report's rows, is empty if all must stay exact, and is None in a test
    that looks for itself. `saves` is the least factor by which the allocator's count of held bytes
    must fall. A second run, which measures no noise, must give the same bits.
    """
    compressor = actnn.Compressor(bits=bits, adaptive=False, **options)
    start, function = compressor.state_dict(), as_block(function) if traced else function
    plain, ours = (run(function, inputs, scope, order) for scope in (nullcontext(), compressor))
    assert same_bits(ours.output, plain.output)
    assert ours.strides == plain.strides
    assert all(map(torch.equal, ours.random_state, plain.random_state))
    for at, pair in enumerate(zip(ours.gradients, plain.gradients, strict=True)):
        assert decibels(*pair) >= floor, f"gradient {at}: {decibels(*pair):.1f} dB"
    report, wanted = compressor.report(), Counter((kept or "").split())
    found = compressed_in(report)
    assert not found if kept == "" else found >= wanted, (
        f"{dict(found)}, not {kept!r}\n{report.table()}"
    )
    assert ours.held * saves <= plain.held + 60, f"{plain.held} -> {ours.held}\n{report.table()}"
    compressor.load_state_dict(start)  # the same noise again
    compressor.freeze()
    again = run(function, inputs, compressor, order)
    assert all(map(same_bits, (again.output, *again.gradients), (ours.output, *ours.gradients)))
    assert again.held * saves <= plain.held + 60, f"{plain.held} -> {again.held}"
    return report


def needs(library):
    if library == "torch_geometric" and not hasattr(torch.jit, "script"):
        pytest.skip("it does not import under a torch that has no TorchScript")
    pytest.importorskip(library)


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
