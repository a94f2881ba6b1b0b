"""Programs that magnify noise: they divide by small values, or hold huge ones."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from checking import activation, check, decibels, weight
from operator_cases import layer_norm_by_hand, rms_by_hand

import actnn

ROWS = torch.arange(64, device="cpu")


def some(x):
    return torch.arange(x.numel()).view(x.shape) % 7 == 0


def kinds_of(report, operator):
    return {row["kept"] for row in report.rows if row["operator"].lower() == operator}


def used_twice(x):
    p = x.softmax(-1)
    return p @ x + (p + 1e-8).log()


def used_twice_then_dropped(x):
    def inner():
        p = x.softmax(-1)
        return p @ x, p + 1e-8

    mixed, shifted = inner()
    return mixed + shifted.log()


def used_and(then):
    return lambda x: (p := x.softmax(-1)) @ x + then(p)


def renormalised(x):
    p = x.softmax(-1) * some(x)
    return p / p.sum(-1, keepdim=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.softmax(-1) + 1e-8).log(),
        lambda x: x.softmax(-1).clamp(min=1e-8).log(),
        lambda x: x.softmax(-1).gather(1, ROWS[:, None].to(x.device)).log(),
        lambda x: x.softmax(-1)[ROWS, ROWS].log(),
        lambda x: ((x.softmax(-1) + x.softmax(0)) / 2).log(),
        renormalised,
        used_twice,
        used_twice_then_dropped,
        used_and(lambda p: (p[:, 0] + 1e-9).log()),
        used_and(lambda p: (1 - p).clamp(min=1e-7).log()),
        used_and(lambda p: (p.flip(0) + 1e-9).log()),
    ],
)
def test_a_logarithm_or_a_quotient_of_probabilities(function, traced):
    # A clamp's mask may come on top of the exact probabilities.
    report = check(
        function, activation(64, 64, scale=3), floor=34, kept=None, saves=0.98, traced=traced
    )
    assert function is renormalised or kinds_of(report, "softmax") <= {"exact", "recomputed"}


def test_probabilities_that_leave_the_scope():
    x, gradients = activation(64, 64, scale=5), []
    for scope in (nullcontext(), actnn.Compressor(bits=2, adaptive=False)):
        with scope:
            p = x.clone().softmax(-1)
            _mixed = p @ x
        gradients += torch.autograd.grad((p + 1e-9).log()[:, 0].sum(), x)
    assert decibels(*gradients) > 100


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((x - x.T) ** 2 + 1e-6).sqrt(),
        lambda x: (x * x + 1e-6).log(),
        lambda x: (s := x * x).mean() + (s + 1e-12).sqrt(),
        lambda x: ((s := x * x) + 1e-12).sqrt() + s.mean(),
        lambda x: (x.relu().square() + x.T.relu().square() + 1e-8).sqrt(),
        lambda x: (x.view(-1, 2).relu().pow(2).sum(-1) + 1e-12).sqrt(),
        lambda x: (
            (x * (ROWS[:, None].to(x.device) % 4)).view(-1, 16).pow(2).sum(-1) + 1e-12
        ).sqrt(),
    ],
)
def test_a_root_or_a_logarithm_of_squares(function):
    check(function, activation(64, 64), floor=34, kept=None, saves=1, traced=True)


def over_channels(x, _, w):
    return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6) * w


@pytest.mark.parametrize(
    ("level", "shared"), [(0.0, False), (1e-4, True), (1e4, False), (1e4, True)]
)
@pytest.mark.parametrize(
    ("norm", "odd_one"),
    [
        (lambda x, _, w: F.layer_norm(x, [14], w), (..., 2, slice(None))),
        (lambda x, _, w: F.layer_norm(x.mT, [14], w), (..., 2)),
        (lambda x, _, w: F.rms_norm(x, [14], w), (..., 2, slice(None))),
        (rms_by_hand, (..., 2, slice(None))),
        (layer_norm_by_hand, (..., 2, slice(None))),
        (over_channels, (..., 2, 3)),
        (lambda x, *_: x * (x.pow(2).mean(axis=1, keepdims=True) + 1e-6).rsqrt(), (..., 2, 3)),
        (lambda x, *_: F.batch_norm(x, None, None, training=True), (slice(None), 3)),
        (lambda x, *_: F.instance_norm(x), (1, 3)),
        (lambda x, *_: F.group_norm(x, 4), (1, slice(4))),
    ],
)
def test_a_norm_of_slices_that_are_empty_tiny_or_huge(norm, odd_one, level, shared, traced, device):
    def function(x, w, last):
        first = 0 * F.gelu(x).mean() if shared else 0  # it packs x before the norm can
        return F.conv2d(norm(x, None, w), last) + first + 0 * w

    if device.type != "cpu" and shared and level > 1:
        pytest.skip("there only a measured step looks for extreme values, so two steps differ")
    x = activation(8, 16, 14, 14)
    x.data[odd_one] *= level
    saves = (
        1 if traced or not shared else 0.8
    )  # eagerly, x is packed before the norm keeps it exact
    check(
        function,
        x,
        weight(14),
        weight(4, 16, 1, 1),
        floor=30,
        kept=None,
        saves=saves,
        traced=traced,
    )


@pytest.mark.parametrize(
    ("norm", "empty"),
    [
        (lambda x: F.layer_norm(x, [14]), (..., 2, slice(None))),
        (lambda x: F.layer_norm(x.mT, [14]).mT, (..., 2)),
        (lambda x: F.rms_norm(x, [14], eps=1e-6), (..., 2, slice(None))),
        (lambda x: F.batch_norm(x, None, None, training=True), (slice(None), 3)),
        (lambda x: F.group_norm(x, 4), (1, slice(4))),
    ],
)
def test_a_norm_of_a_norm_of_an_empty_slice(norm, empty, traced):
    x = activation(8, 16, 14, 14)
    x.data[empty] = 0
    check(
        lambda x, last: F.conv2d(norm(norm(x) * 2), last),
        x,
        weight(4, 16, 1, 1),
        floor=30,
        kept=None,
        saves=1,
        traced=traced,
    )


def set_item(x, fill):
    x[some(x)] = fill
    return x


@pytest.mark.parametrize("fill", [-1e9, -math.inf])
@pytest.mark.parametrize(
    "masked",
    [
        lambda x, fill: x.masked_fill(some(x), fill) * 0.5,
        lambda x, fill: x + torch.zeros(64, 64).masked_fill(some(x), fill),
        lambda x, fill: x + torch.tensor([fill] + [0.0] * 63),
        lambda x, fill: x.fill_diagonal_(fill),
        lambda x, fill: torch.where(some(x), x + fill, x),
        lambda x, fill: torch.stack([x.masked_fill(some(x), fill), x])[:, ROWS[:40]],
        lambda x, fill: F.pad(x, (0, 3), value=fill).roll(1, 0),
        set_item,
    ],
)
def test_the_large_values_of_a_mask_do_not_swamp_their_neighbours(masked, fill, traced):
    x = activation(64, 64)
    report = check(
        lambda x: masked(x, fill).sigmoid(), x, floor=34, kept=None, saves=0.96, traced=traced
    )
    assert kinds_of(report, "sigmoid") == {"derived" if traced else "exact"}


@pytest.mark.parametrize("scale", [torch.mul, torch.div])
def test_a_learnt_temperature_after_a_mask(scale, traced):
    x, mask = activation(64, 64), torch.tensor([-1e9] + [0.0] * 63)
    check(
        lambda x, t: scale(x + mask, t.exp()).softmax(-1),
        x,
        weight(1),
        floor=34,
        kept=None,
        saves=1,
        traced=traced,
    )


def test_a_row_that_is_masked_out_does_not_spread_nan():
    def function(x, w):
        p = x.masked_fill(torch.arange(64)[:, None] == 3, -math.inf).softmax(-1)
        return F.linear(p, w).nan_to_num()

    check(
        function,
        activation(64, 100),
        weight(8, 100, frozen=True),
        floor=34,
        kept=None,
        saves=1,
        traced=True,
    )


def test_rms_norm_survives_tokens_that_are_thousands_of_times_larger(traced):
    x = torch.randn(8, 64, 96)
    x[:, 0, 5] = 2e4
    inputs = x.requires_grad_(), torch.zeros(1), weight(96)
    check(rms_by_hand, *inputs, floor=16, bits=4, traced=traced)
    check(lambda x, _, w: F.rms_norm(x, [96], w), *inputs, floor=16, bits=4, traced=traced)


def gated_attention(x, gates):
    decay = F.logsigmoid(gates).cumsum(0)
    return ((x * decay.exp()) @ (x * (-decay).exp()).T).tril() @ x


def scan(x, gates):
    decay = F.logsigmoid(gates).cumsum(0)
    return decay.exp() * ((-decay).exp() * x).cumsum(0)


@pytest.mark.parametrize("function", [gated_attention, scan])
def test_exponentials_that_cancel(function, traced):
    inputs = activation(64, 64), activation(64, 64, scale=1.5)
    check(function, *inputs, floor=30, kept=None, saves=0.7, traced=traced)
