"""What a block that is recomputed must repeat, and what it must not."""

import copy
import gc
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from budgets import force
from checking import decibels, random_state
from measuring import step_memory
from torch import nn
from torch.utils.checkpoint import checkpoint

import actnn


class RawScale(torch.autograd.Function):
    """As a fused kernel does, it writes where no dispatcher sees."""

    @staticmethod
    def forward(ctx, x):
        out = torch.zeros_like(x)
        out.numpy()[:] = 3 * x.detach().numpy()
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(32, 128), nn.Linear(128, 32), nn.BatchNorm1d(128)
        self.router, self.function = nn.utils.spectral_norm(nn.Linear(128, 4)), function

    def forward(self, x):
        return x + self.b(F.gelu(self.function(self, self.a(x), x)))


def routed(layer, h, _):
    weights, experts = layer.router(h).softmax(-1).max(-1)
    out = torch.zeros_like(h)
    for number in range(4):
        rows = (experts == number).nonzero()[:, 0]
        out.index_add_(0, rows, (h[rows] * (number + 1)).tanh() * weights[rows, None])
    return out


def overwriting(layer, h, x):
    first = h.tanh()
    h[:, ::2] *= 2
    return h.relu_() * first


def through_a_pointer(_, h, x):
    h = h * 2
    h.detach().numpy()[:, 0] = 1
    return h.sin()


def moving_average(layer, h, _):
    out = h - layer.norm.running_mean
    layer.norm.running_mean.data = 0.5 * layer.norm.running_mean + h.detach().mean(0)
    layer.norm.running_var.data.mul_(0.5).add_(h.detach().var(0))
    return out + layer.norm.running_var


def renormalized(layer, h, _):
    shift = h.detach().mean(0) - layer.norm.running_mean
    return layer.norm(h) + shift + layer.norm.running_var


def swapping(layer, h, x):
    x.data = x.data / 2
    return F.linear(x, layer.a.weight)


def recurrent(kind):
    def function(layer, h, _):
        torch.manual_seed(0)
        cell = vars(layer).setdefault("cell", kind(128, 128))
        return cell(h.float().view(8, -1, 128))[0].flatten(0, 1)

    return function


REPLAYS = {
    "a moving average": moving_average,
    "statistics that others read": renormalized,
    "swapped data": swapping,
    "LSTM": recurrent(nn.LSTM),
    "GRU": recurrent(nn.GRU),
    "dropout": lambda _, h, x: F.dropout(h, 0.5) * torch.randn_like(h),
    "batch norm": lambda layer, h, x: layer.norm(h),
    "routing": routed,
    "in place": overwriting,
    "pooling": lambda _, h, x: F.max_pool2d(h[None], 3, 1, 1)[0],
    "a Function": lambda _, h, x: RawScale.apply(h * 2),
    "a pointer": through_a_pointer,
    "a checkpoint": lambda _, h, x: checkpoint(torch.sin, h, use_reentrant=False),
    "a derivative": lambda _, h, x: torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0],
}


@pytest.fixture
def replaying(monkeypatch):
    """Makes every block be recomputed, from its graph or as a checkpoint."""
    force(monkeypatch, "recomputed", "checkpointed")
    return partial(actnn.compress, peak_budget="1GB", max_noise=0)


def stack(function, depth=3):
    return nn.Sequential(nn.Linear(32, 32), *(Layer(function) for _ in range(depth)))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, None) for name in REPLAYS), ("dropout", torch.bfloat16), ("in place", torch.float16)],
)
def test_a_replay_gives_pytorchs_gradient_and_has_no_side_effect(name, dtype, replaying):
    plain, x, outcomes = stack(REPLAYS[name]), torch.randn(256, 32), []
    for model in (replaying(copy.deepcopy(plain)), plain):
        torch.manual_seed(1)

        def loss(model=model):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                return model(x).square().mean()

        held = step_memory(loss).held
        found = [p.grad for p in model.parameters() if p.grad is not None and p.dim() > 1]
        outcomes.append((held, (found, [*model.buffers(), *random_state()])))
    (ours, found), (theirs, expected) = outcomes
    assert min(map(decibels, found[0], expected[0])) > (100 if dtype is None else 40)
    assert all(itertools.starmap(torch.equal, zip(found[1], expected[1], strict=True)))
    assert ours < 0.75 * theirs


@pytest.mark.parametrize("function", [moving_average, renormalized])
def test_a_second_pass_may_update_the_buffers(function, replaying):
    plain, x, found = stack(function), torch.randn(256, 32), []
    for model in (replaying(copy.deepcopy(plain)), plain):
        loss = model(x).square().mean() + model(2 * x).square().mean()
        found.append(torch.autograd.grad(loss, model[0].weight)[0])
    assert decibels(*found) > 110


def test_replays_serve_second_derivatives_and_are_freed(replaying):
    plain, x = stack(REPLAYS["batch norm"], 6), torch.randn(256, 32)
    ours, found = replaying(copy.deepcopy(plain)), []
    for model in (ours, plain):
        loss, weight = model(x).square().mean(), model[1].a.weight
        first = torch.autograd.grad(loss, weight, create_graph=True)[0]
        found.append(torch.autograd.grad(first.square().sum() + loss, weight)[0])
    assert decibels(*found) > 100

    def twice(model):
        (loss := model(x).square().mean()).backward(retain_graph=True, inputs=[model[1].b.weight])
        return loss

    gc.disable()
    try:
        before, after = (step_memory(partial(twice, m), x.device) for m in (plain, replaying(ours)))
    finally:
        gc.enable()
    assert after.held < before.held / 5
    assert after.peak < before.peak / 2


def test_an_input_that_a_block_overwrites_is_copied_and_a_later_write_raises(replaying):
    plain = stack(lambda _, h, x: h * x.add_(1)[:, :1]).requires_grad_(False)
    x = torch.randn(256, 32, requires_grad=True)
    ours = replaying(copy.deepcopy(plain))
    assert decibels(*(torch.autograd.grad(m(x).sum(), x)[0] for m in (ours, plain))) > 110
    ours = replaying(stack(REPLAYS["dropout"]))
    loss = ours(x).sum()
    with torch.no_grad():
        ours[1].a.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_routing_is_kept_when_the_rest_is_recomputed_from_packed_values(monkeypatch):
    def chosen(layer, h, _):
        return torch.where(layer.router(h).argmax(-1, keepdim=True) == 1, h, -h)

    force(monkeypatch, "packed and recomputed")
    plain, x = stack(chosen), torch.randn(1024, 32)
    for model in plain[1:]:
        nn.utils.remove_spectral_norm(model.router)
    ours = actnn.compress(copy.deepcopy(plain), peak_budget="1GB", bits=6, adaptive=False)
    for model in (ours, plain):
        model(x).square().mean().backward()
    assert "3 blocks packed and recomputed" in str(actnn.report(ours))
    assert 28 < decibels(ours[1].a.weight.grad, plain[1].a.weight.grad) < 60
