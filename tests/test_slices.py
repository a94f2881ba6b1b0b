"""What treats each token alone runs in slices where a budget needs that, and nothing else does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from budgets import budgeted
from checking import activation, as_block, decibels, same_bits, weight
from measuring import step_memory
from torch import nn

import actnn
from actnn.plan.cut import Recompute
from actnn.plan.menu import Choice, Menu
from actnn.plan.schedule import Schedule, Slicing


class Gated(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 512), nn.Linear(256, 32)
        self.inside = inside

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return self.down(self.inside(F.silu(gate)) * value)


class Residual(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.mix, self.mlp = nn.Linear(32, 32), Gated(inside)

    def forward(self, x):
        return x + self.mlp(self.mix(x))


INSIDE = {
    "nothing": lambda h: h,
    "a norm of rows": lambda h: h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1),
    "a mean of rows": lambda h: h - h.mean(1, keepdim=True),
    "rows in another order": lambda h: h.transpose(0, 1).reshape(h.shape),
    "positions": lambda h: h * torch.arange(h.shape[1])[:, None] / 100,
    "detached": lambda h: h * h.detach().sigmoid(),
    "dropout": lambda h: F.dropout(h, 0.5),
    "a sum over all rows": lambda h: h * h.sum((0, 1)).tanh(),
    "halves": lambda h: torch.cat([-h[..., 128:], h[..., :128]], -1),
    "a square of tokens": lambda h: (h.flatten(0, 1)[:256].T @ h.flatten(0, 1)[:256]).mean() * h,
}


@pytest.fixture
def regions(monkeypatch):
    """Makes a block be recomputed in five slices in both directions, and lists its regions."""
    found = []

    def usual(menu):
        cut = menu._schedule(menu._backward(is_lossy=False), Recompute.ANYTHING, 1e-6)
        schedule = Schedule(cut.mirrors, cut.cut, slicing=Slicing(5, 5))
        found.extend(schedule.regions)
        return Choice("in slices", schedule)

    monkeypatch.setattr(Menu, "usual", property(usual))
    return found


def sliced_and_plain(function, *inputs):
    found = []
    for run in (as_block(function), function):
        torch.manual_seed(0)
        with actnn.Compressor(max_noise=0):
            out = run(*inputs)
        found.append([out, *torch.autograd.grad(out.sin().sum(), inputs)])
    return found


@pytest.mark.parametrize("shape", [(3, 343, 32), (1, 256, 32)])  # 256 rows look like features
@pytest.mark.parametrize("name", INSIDE)
def test_slices_give_pytorchs_results(name, shape, regions):
    block = Residual(INSIDE[name])
    found = sliced_and_plain(lambda x, *_: block(x * 1), activation(*shape), *block.parameters())
    assert min(map(decibels, *found)) > 100
    assert regions or name not in ("nothing", "a norm of rows", "halves")


def test_a_weights_gradient_is_summed_in_float32(regions):
    x, up, down = (
        activation(4000, 32, dtype=torch.bfloat16),
        *(weight(*s, dtype=torch.bfloat16) for s in ((256, 32), (32, 256))),
    )
    found = sliced_and_plain(
        lambda x, up, down: F.linear(F.gelu(F.linear(x, up)), down), x, up, down
    )
    assert len(regions) == 2
    assert min(map(decibels, *found)) > 45


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:a step took")  # the second derivative at the end
@pytest.mark.parametrize(("tensors", "is_forward_sliced"), [(5.5, False), (2.5, True)])
def test_a_budget_slices_backward_first_and_forward_only_if_it_must(tensors, is_forward_sliced):
    plain = nn.Sequential(nn.Linear(32, 32), *(Residual(torch.tanh) for _ in range(3)))
    x, limit = torch.randn(4096, 32), tensors * 4096 * 256 * 4  # the forward pass has four at once
    model = budgeted(copy.deepcopy(plain), limit, max_noise=0)
    assert (
        max(step_memory(lambda: model(x.clone()).square().mean()).peak for _ in range(3))
        <= 1.02 * limit
    )
    report = " ".join(str(actnn.report(model)).split())
    assert "in slices" in report
    assert ("in both directions" in report) == is_forward_sliced
    assert is_forward_sliced or same_bits(model(x), plain(x))
    found = []
    for each in (model, plain):
        first = torch.autograd.grad(
            each(x).square().mean(), each[1].mlp.up.weight, create_graph=True
        )[0]
        found += torch.autograd.grad(first.square().sum(), each[1].mlp.up.weight)
    assert decibels(*found) > 100
