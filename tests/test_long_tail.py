"""What has no rule of its own: smooth operators, curves by hand, and values that cost nothing."""

import pytest
import torch
import torch.nn.functional as F
from checking import activation, check, check_exact, weight

import actnn

SMOOTH = {
    "normalize": lambda x, y: F.normalize(x, dim=-1) + y,
    "a norm": lambda x, y: torch.linalg.vector_norm(x, dim=-1) + y.sum(-1),
    "addcmul": lambda x, y: torch.addcmul(x, x, y),
    "logsigmoid": lambda x, y: F.logsigmoid(x) + y,
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_operator_runs_again_from_packed_inputs(name):
    inputs = activation(256, 128), activation(256, 128)
    check(lambda x, y: SMOOTH[name](x, y) + 0 * y.sum(), *inputs, floor=36, saves=3)


@pytest.mark.filterwarnings("ignore:actnn has compressed nothing")
@pytest.mark.parametrize("function", [torch.log, torch.sqrt, torch.exp, torch.reciprocal])
def test_one_that_would_magnify_noise_stays_exact(function):
    check_exact(function, (torch.rand(256, 128) + 1e-4).requires_grad_())


def standardized(w):
    return F.batch_norm(w.view(1, len(w), -1), None, None, training=True).view_as(w) / 16


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("make", [standardized, lambda w: F.dropout(w.tanh(), 0.5)])
def test_a_computed_weight_is_computed_again(make, order):
    x, w = activation(8, 256), weight(256, 256)
    options = {"floor": 30, "kept": "recomputed", "saves": 3, "order": order}
    check(lambda x, w: F.linear(x, make(w)).tanh(), x, w, **options)


def test_a_write_to_what_it_is_computed_from_raises():
    x, w = activation(8, 256), weight(256, 256)
    with actnn.Compressor(bits=8, adaptive=False):
        loss = F.linear(x * 1, (w + 1).tanh()).sum()
    with torch.no_grad():
        w.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_follows_an_outer_product_is_computed_again_exactly():
    inputs = activation(64, 64, 1), activation(64, 1, 32)
    check(lambda a, b: (a * b).exp().sum(1), *inputs, floor=100, kept="recomputed", saves=10)


def by_hand(curve):
    class Curve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return curve(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                return torch.autograd.grad(curve(x), x, grad)

    return lambda x: Curve.apply(x) + 1


@pytest.mark.filterwarnings("ignore:actnn has compressed nothing")
def test_a_function_is_packed_only_if_it_is_a_gentle_curve():
    x = activation(256, 128)
    check(by_hand(lambda x: x * 0.5 * (1 + torch.tanh(0.8 * x))), x, floor=36, saves=3)
    check_exact(by_hand(lambda x: torch.sigmoid(100 * x)), x)
    check_exact(by_hand(lambda x: x.tanh() * (x > 0)), x)
