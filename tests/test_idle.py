"""Wherever a model trains, actnn saves memory or says why it does not."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from checking import activation, check, decibels
from measuring import step_memory
from small_models import ConvNet, Transformer, gradients, memory, twins, whole_gradient
from torch import nn

import actnn


def test_a_forward_pass_inside_a_backward_hook(device):
    """As in GradCache."""

    def cached_loss(model):
        batch = model.batch(0, 16, 64)  # the default device does not reach autograd's threads

        def replay(grad):
            with torch.enable_grad():
                (model(batch) * grad).backward()

        loss = torch.zeros((), requires_grad=True)
        loss.register_hook(replay)
        return loss

    plain, ours = twins()
    for model in (plain, ours):
        cached_loss(model).backward()
    found, exact = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (ours, plain))
    assert 34 < decibels(found, exact) < 70
    before, after = (step_memory(lambda m=m: cached_loss(m), device).peak for m in (plain, ours))
    assert after < 0.6 * before


class Tagged(torch.Tensor):
    """Carries its tag from operator to operator, as MONAI's MetaTensor does."""

    tag = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        out = super().__torch_function__(func, types, args, kwargs)
        if isinstance(out, cls) and out is not args[0]:
            out.tag = 1 + max(getattr(x, "tag", 0) for x in args)
        return out


def test_an_input_that_carries_metadata():
    (plain, ours), batch = twins(ConvNet), ConvNet.batch(0).as_subclass(Tagged)
    expected, found = plain(batch), ours(batch)
    assert (type(found), found.tag, found.item()) == (Tagged, expected.tag, expected.item())
    assert 30 < decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) < 70
    assert 3 * memory(ours, batch).held < memory(plain, batch).held


@pytest.mark.parametrize("has_autocast", [False, True])
def test_such_an_input_saves_as_much_as_a_plain_one(has_autocast, device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    model, x, held = actnn.compress(layer, bits=4, adaptive=False), torch.randn(8, 32, 32), []
    for each in (x, x.as_subclass(Tagged)):
        with torch.autocast(device.type, torch.bfloat16, enabled=has_autocast):
            model(each).float().sum().backward()
        held.append(actnn.report(model).bytes_after)
    assert held[1] < 1.1 * held[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.head(self.lstm(x)[0] * 2).sum()


def warnings_of(step, count=12):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(count):
            step()
    return [str(each.message) for each in seen]


@pytest.mark.cpu
def test_a_small_saving_warns_once_with_its_largest_reason():
    model = actnn.compress(Recurrent())
    (text,) = warnings_of(lambda: gradients(model, torch.randn(20, 8, 32)))
    assert "saves only" in text
    assert "in lstm" in text
    assert "indices" not in actnn.report(model).table()


def test_layers_that_are_called_past_the_model_warn_once():
    model = actnn.compress(Recurrent())
    (text,) = warnings_of(lambda: model.head(torch.randn(64, 32)).sum().backward())
    assert "its forward has not run" in text


def test_so_do_layers_that_have_moved_to_another_model():
    model = actnn.compress(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)))
    x = torch.randn(64, 32)
    loss = model(x).sum()
    assert not warnings_of(lambda: loss.backward(retain_graph=True), 20)
    (text,) = warnings_of(lambda: model[:-1](x).sum().backward(), 20)
    assert "call actnn.compress again" in text


def test_and_a_model_of_which_only_a_small_part_is_called():
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))
    head = nn.Sequential(nn.Linear(32, 32), nn.GELU())
    model = actnn.compress(nn.ModuleList([layers, head]))

    def step():
        model.zero_grad()
        head(nn.Sequential(*layers)(torch.randn(64, 32))).sum().backward()

    (text,) = warnings_of(step)
    assert "only a small part" in text


def test_training_under_torch_func_warns_once():
    model = actnn.compress(nn.Sequential(nn.Linear(32, 32), nn.GELU()))
    slope = torch.func.grad(lambda x: model(x).sum())
    (text,) = warnings_of(lambda: slope(torch.randn(64, 32)))
    assert "torch.func" in text


@pytest.mark.filterwarnings("ignore:actnn")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [Transformer, ConvNet])
@pytest.mark.parametrize(
    "options",
    [
        {"group_size": 1},
        {"group_size": 3, "bits": 8},
        {"group_size": 9, "bits": 8},
        {"peak_budget": "1GB"},
        {"max_noise": 1e-12},
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_no_option_holds_more_than_pytorch(options, kind, dtype):
    plain, batch = kind().to(dtype), kind.batch(0, 4)
    batch = batch.to(dtype) if batch.is_floating_point() else batch
    ours = actnn.compress(copy.deepcopy(plain), **options)
    for _ in range(4):
        gradients(ours, batch)
    assert memory(ours, batch).held <= memory(plain, batch).held


LOSSES = {
    "sum": lambda x, _: x.sum(),
    "cross_entropy": F.cross_entropy,
    "kept by an operator with no rule": lambda x, _: x.log_softmax(-1).sin().sum(),
}


@pytest.mark.filterwarnings("ignore:actnn")
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("function", [F.relu, torch.tanh, F.gelu])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nor_does_a_compressor_without_noise(function, loss, dtype, device):
    """Beyond a few numbers for each row of a loss."""
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(40))).to(dtype)
    batch, labels = torch.randn(64, 256, dtype=dtype), torch.randint(256, (64,))

    def step():
        x = batch.clone()
        for layer in layers[:-1]:
            x = function(layer(x))
        return LOSSES[loss](layers[-1](x), labels)

    before = step_memory(step, device, True).held
    exact = torch.autograd.grad(step(), layers[-3].weight)[0]
    with actnn.Compressor(max_noise=0):
        assert step_memory(step, device, True).held <= before + 32 * len(labels)
        found = torch.autograd.grad(step(), layers[-3].weight)[0]
    assert decibels(found, exact) > (40 if dtype is torch.bfloat16 else 100)


@pytest.mark.parametrize("order", [1, 2])
def test_log_softmax_reads_its_result_where_that_is_kept_anyway(order):
    def function(x):
        return x.log_softmax(-1).sin()

    check(function, activation(128, 256), floor=100, kept=None, saves=1, order=order, traced=True)
