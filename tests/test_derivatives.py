"""A forward pass that takes a derivative gives PyTorch's output, or an error."""

import copy
import re

import pytest
import torch
from checking import same_bits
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
