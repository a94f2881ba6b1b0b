"""What a compiled step costs, when it is compiled again, and the options that hold in it."""

import copy
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checking import activation, decibels, weight
from small_models import (
    Transformer,
    gradients,
    memory,
    ran_compiled,
    true_noise,
    twins,
    whole_gradient,
)
from torch import nn

import actnn
from actnn.codec import columns

pytestmark = [
    pytest.mark.filterwarnings("error:.*(actnn|peak_budget)"),
    pytest.mark.usefixtures("counter"),
]
BATCH = partial(Transformer.batch, size=16, length=64)
FIXED = {"bits": 6, "adaptive": False}


@pytest.mark.parametrize("bits", range(1, 9))
def test_columns_have_the_error_of_their_width_and_no_bias(bits, device):
    x, top = torch.randn(301, 40) * torch.logspace(-3, 3, 40), columns.top_code(bits)

    def error(seed, site=3):
        options = columns.noise_table(seed, device), site, bits, 151
        rebuilt = columns.unpack_columns(*columns.pack_columns(x, *options), *options, 301, x, 0)
        return (rebuilt - x)[:151] * top / (x[:151].amax(0) - x[:151].amin(0))

    errors = torch.stack([*map(error, range(64))])
    assert errors.abs().max() < 0.501
    assert errors.var() == pytest.approx(1 / 12, rel=0.02)
    assert errors.mean(0).var() == pytest.approx(1 / 12 / 64, rel=0.1)
    assert (errors[0] * error(0, site=4)).mean().abs() < 0.01


def calls_of_ours(function):
    found, folder = Counter(), str(Path(actnn.__file__).parent)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            found[Path(frame.f_code.co_filename).name] += 1

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return found


class Attending(nn.Module):
    """Its rules recompute from codes alone, which nothing but actnn holds back until it is time."""

    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 96, bias=False) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = F.scaled_dot_product_attention(*layer(x).relu().chunk(3, -1))
        return x.sum()


@pytest.mark.usefixtures("inductor")
def test_inductor_fuses_the_codec_and_unpacks_each_layer_in_its_turn():
    plain, ours = twins(partial(Attending, 8), bits=4, adaptive=False)
    actnn.compressor_of(ours).freeze()
    ours.compile(fullgraph=True)
    batch = torch.randn(8, 2, 64, 32)
    first, second = (whole_gradient(ours, batch) for _ in range(2))
    assert 30 < decibels(first, whole_gradient(plain, batch)) < 70
    assert not torch.equal(first, second)
    calls = calls_of_ours(lambda: ours(batch).backward())
    assert calls.keys().isdisjoint(["function.py", "operators.py", "format.py"])
    assert calls["executor.py"] < len(ours.layers)  # only to open and close the scope
    assert calls["columns.py"] == 1  # for the table of noise
    held, peak = memory(ours, batch)
    assert peak < held + 16 * batch.nbytes  # all layers' queries, keys and values would be 24
    assert 3 * held < memory(plain, batch).held


def test_it_compiles_when_the_plan_settles_and_again_only_if_that_is_unsafe(counter):
    plain = Transformer(depth=1)
    model = actnn.compress(copy.deepcopy(plain))
    model.compile(backend=counter)
    for number in range(40):
        gradients(model, model.batch(number))
    assert counter.frame_count == 1
    assert ran_compiled(model)
    model.batch = lambda n, size: torch.cat([plain.batch(0, size - 1), plain.batch(n + 1, 1)])
    assert true_noise(model, plain, count=3)[0] > 0.125
    for number in range(100):
        gradients(model, model.batch(100 + number, 8))
    assert counter.frame_count == 2
    assert ran_compiled(model)
    assert true_noise(model, plain)[0] < 0.125


@pytest.mark.parametrize(
    ("share", "options", "floor", "is_whole"),
    [(0.3, FIXED, 20, True), (0.45, {"max_noise": 0}, 100, True), (0.25, FIXED, 20, False)],
)
def test_a_peak_budget_holds(share, options, floor, is_whole, counter):
    plain = Transformer(depth=6)
    exact = whole_gradient(plain, BATCH(0))
    limit, model = round(share * memory(plain, BATCH(0)).peak), copy.deepcopy(plain)
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    actnn.compress(model, peak_budget=limit, **options)
    for module in [model] if is_whole else model.blocks:
        module.compile(backend=counter, fullgraph=True)
    peaks = [memory(model, BATCH(number)).peak for number in range(5)]
    assert ran_compiled(model)
    assert max(peaks) <= limit
    held = memory(model, BATCH(0)).held
    assert actnn.report(model).bytes_after == pytest.approx(held, rel=0.15)
    assert decibels(whole_gradient(model, BATCH(0)), exact) > floor


def test_no_noise_without_a_budget(counter):
    plain, ours = twins(partial(Transformer, depth=1), max_noise=0)
    ours.compile(backend=counter, fullgraph=True)
    assert decibels(whole_gradient(ours, BATCH(0)), whole_gradient(plain, BATCH(0))) > 100
    assert ran_compiled(ours)
    assert memory(ours, BATCH(0)).held < 0.75 * memory(plain, BATCH(0)).held


class Wide(Transformer):
    def __init__(self):
        super().__init__(depth=1)
        self.head = nn.Linear(64, 16000)


def test_lazy_logits(counter):
    plain, ours = twins(Wide, lazy_logits=True)
    ours.compile(backend=counter, fullgraph=True)
    for _ in range(3):
        found = whole_gradient(ours, BATCH(0))
    assert 30 < decibels(found, whole_gradient(plain, BATCH(0))) < 70
    assert ran_compiled(ours)
    assert memory(ours, BATCH(0)).peak < 4 * 16000 * BATCH(0).numel()


def test_attention_with_dropout_is_packed_and_draws_the_same_again():
    q, k, compressor = activation(4, 2, 64, 64), weight(64, 64), actnn.Compressor(**FIXED)
    v = torch.eye(64).expand(4, 2, 64, 64).requires_grad_()  # so the result is the probabilities
    attend = torch.compile(
        lambda: F.scaled_dot_product_attention(q * 1, q @ k, v * 1, dropout_p=0.5),
        backend="aot_eager",
    )

    compressor.freeze()
    with compressor:
        grad = torch.randn_like(result := attend())
    found = torch.autograd.grad(result, v, grad)[0]
    assert 0.4 < (result == 0).float().mean() < 0.6
    assert 20 < decibels(found, result.mT @ grad) < 70
    assert ran_compiled(compressor)
    assert compressor.report().bytes_after < q.nbytes


def test_peaked_attention_compiles_with_dynamic_shapes():
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True))
    compiled = torch.compile(actnn.compress(model, **FIXED), backend="aot_eager", dynamic=True)
    for number in range(7):
        compiled(10 * torch.randn(8 + number % 2, 32, 32)).square().mean().backward()
    assert ran_compiled(actnn.compressor_of(model))


def test_a_hazard_that_an_uncompiled_step_has_met_is_compiled_in():
    x, compressor = activation(256, 64), actnn.Compressor(**FIXED)
    spike = torch.ones(256, 64).index_fill_(0, torch.tensor([7]), 1e8)
    function = lambda: F.gelu(x * spike).sum()  # noqa: E731
    exact, compiled = (
        torch.autograd.grad(function(), x)[0],
        torch.compile(function, backend="aot_eager"),
    )
    for _ in range(5):
        with compressor:
            loss = compiled()
        assert decibels((torch.autograd.grad(loss, x)[0] / spike), exact / spike) > 20
    assert ran_compiled(compressor)
