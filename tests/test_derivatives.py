"""A forward pass that takes a derivative gives PyTorch's output, or an error."""

import copy
import re

import pytest
import torch
from checking import decibels, same_bits
from torch import nn

import actnn


def slope(energy, x):
    return torch.autograd.grad(energy.sum(), x, create_graph=True)[0]


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(32, 128), nn.SiLU(), nn.Linear(128, 1))

    def forward(self, x):
        with torch.enable_grad():
            x = x.requires_grad_()
            return -slope(self.energy(x), x)


class Hidden(Forces):
    """Its code does not show what `derive` does."""

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return -self.derive(self.energy(x), x)


def by_backward(energy, x):
    energy.sum().backward(retain_graph=True)
    return x.grad


def model_with(forces, derive=None):
    forces.derive = derive
    return nn.Sequential(nn.Linear(32, 32), forces, nn.GELU(), nn.Linear(32, 32))


@pytest.mark.parametrize("training", [True, False])
def test_forces_are_exact_and_the_rest_is_compressed(training):
    plain, x = model_with(Forces()).train(training), torch.randn(256, 32)
    ours = actnn.compress(copy.deepcopy(plain))
    assert same_bits(ours(x), plain(x))
    rows = actnn.report(ours).rows
    assert {row["module"] for row in rows if row["kept"] == "packed"} == {"0", "2", "3"}
    assert "a derivative in the forward pass" in actnn.report(ours).table()


@pytest.mark.parametrize("derive", [slope, by_backward])
def test_one_that_comes_unannounced_names_the_module_to_exclude(derive):
    plain, x = model_with(Hidden(), derive), torch.randn(256, 32)
    ours = actnn.compress(copy.deepcopy(plain))
    with pytest.raises(RuntimeError, match="takes a derivative") as error:
        ours(x)
    name = re.search(r"exclude=\['(.*)'\]", str(error.value))[1]
    assert same_bits(actnn.compress(ours, exclude=[name])(x), plain(x))
    assert actnn.report(ours).average_bits


def test_a_module_around_the_compressed_one_raises_too():
    model, x = Forces(), torch.randn(256, 32)
    actnn.compress(model.energy)
    with pytest.raises(RuntimeError, match="Forces takes a derivative"):
        model(x)
    assert slope(model.energy(x), x).isfinite().all()  # as for a gradient penalty


def test_inference_that_turns_gradients_on_is_exact():
    plain, x = model_with(Hidden(), slope), torch.randn(256, 32)
    ours = actnn.compress(copy.deepcopy(plain))
    with torch.no_grad():
        assert same_bits(ours(x), plain(x))


def test_a_derivative_through_an_earlier_module_raises():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.features, self.head = Forces().energy, Head()

        def forward(self, x):
            return self.head(self.features(x.requires_grad_()), x)

    class Head(nn.Module):
        def forward(self, energy, x):
            return slope(energy, x)

    with pytest.raises(RuntimeError, match=r"Head \('head'\) takes a derivative through 'features"):
        actnn.compress(Outer())(torch.randn(256, 32))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def by_a_fixed_size(h):
    with torch.no_grad():
        size = h.square().mean(-1, keepdim=True)
    return h / size


def rounded_unseen(h):
    h = h * 4
    h.data.round_()
    return h


@pytest.mark.parametrize(
    ("part", "may_refuse"),
    [
        (lambda h: h + (h.round() - h).detach(), False),
        (lambda h: h * h.data, False),
        (lambda h: (h * 2).clamp(-0.5, 1), False),
        (lambda h: (h * 2).clamp_(min=0.2), False),
        (lambda h: torch.maximum(h, h.flip(0)), False),
        (by_a_fixed_size, False),
        (Square.apply, False),
        (Reversal.apply, True),
        (rounded_unseen, True),
    ],
)
def test_a_gradient_penalty_through_a_traced_block_is_right_or_names_it(part, may_refuse):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.second(part(self.first(x))).tanh()

    def gradient(**options):
        torch.manual_seed(0)
        model, x = nn.Sequential(Block(), Block()), torch.randn(64, 32, requires_grad=True)
        model = actnn.compress(model, max_noise=0, **options) if options else model
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].first.weight)[0]

    try:
        found = gradient(offload=False)
    except RuntimeError as error:
        if not (may_refuse and "exclude=['1']" in str(error)):
            raise
        found = gradient(exclude=["0", "1"])
    assert decibels(found, gradient()) > 100
