"""The noise bound when the data changes mid-run, and when it cannot be measured."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from small_models import Transformer, gradients, settled
from torch import nn

import actnn
from actnn.noise.schedule import MeasuringSchedule
from actnn.noise.trials import Trials

pytestmark = pytest.mark.filterwarnings("error")
BOUND, SHIFT = 0.1, 40


def gradient(layer, seed, scale):
    numbers = torch.Generator(torch.empty(0).device).manual_seed(seed)
    x, target = torch.randn(2, 4, 32, 32, generator=numbers)
    layer.zero_grad()
    F.mse_loss(layer(x * scale), target).backward()
    return torch.cat([p.grad.flatten() for p in layer.parameters()])


def variance(layer, scale):
    return torch.stack([gradient(layer, -seed, scale) for seed in range(1, 9)]).var(0).sum()


@pytest.fixture
def layers():
    plain = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    ours = actnn.compress(copy.deepcopy(plain))
    for step in range(SHIFT):
        gradient(ours, step, 1)
    return plain, ours


@pytest.mark.parametrize(("period", "scale"), [(1, 10), (2, 10), (3, 10), (2, 2.5)])
def test_larger_inputs_are_back_under_the_bound_within_ten_steps(layers, period, scale):
    (plain, ours), noises = layers, {}
    spread = variance(plain, scale)
    for step in range(24):
        size = 1 if step % period else scale
        found = gradient(ours, SHIFT + step, size)
        if size != 1:
            noises[step] = (found - gradient(plain, SHIFT + step, size)).square().sum() / spread
        if step == 0:
            assert "stale: the data has changed" in " ".join(str(actnn.report(ours)).split())
            assert actnn.report(ours).totals()["noise"] is None
    assert max(noise for step, noise in noises.items() if step >= 10) < 1.5 * BOUND
    report = actnn.report(ours)
    assert not report.noise_doubt
    assert report.bytes_after < report.bytes_before / 2


def test_a_fall_in_the_variance_is_noticed_within_ten_steps(layers):
    plain, ours = layers
    exact = gradient(plain, 0, 1)
    least_variance = 0.01 * exact.square().sum()
    noises = [(gradient(ours, 0, 1) - exact).square().sum() / least_variance for _ in range(16)]
    assert noises[0] > 3 * BOUND
    assert max(noises[10:]) < 1.5 * BOUND


def test_and_so_is_a_slow_one(layers):
    (plain, ours), noises = layers, []
    base = torch.randn(2, 4, 32, 32)

    def of(layer, batch):
        loss = F.mse_loss(layer(batch[0]), batch[1])
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*layer.parameters()])])

    for step in range(70):
        new = 0.96**step
        batches = (1 - new**2) ** 0.5 * base + new * torch.randn(4, *base.shape)
        found = of(ours, batches[0])
        if step >= 30 and step % 5 == 0:
            exact = torch.stack([of(plain, each) for each in batches])
            spread = max(exact.var(0).sum(), 0.01 * exact[0].square().sum())
            noises.append((found - exact[0]).square().sum() / spread)
    assert max(noises) < 1.5 * BOUND


def measured_passes(seed, count, is_usable=True):
    schedule, found = MeasuringSchedule(), []
    for number in range(count):
        if schedule.next_pass(True, True, seed)[1]:
            found.append(number)
            schedule.note_result(is_usable)
    return found


def test_measurements_come_at_irregular_seeded_intervals():
    late = measured_passes(0, 5000)[6:]
    assert 30 < len(late) < 50
    assert all(len({each % period for each in late}) == period for period in (2, 3, 4))
    assert late == measured_passes(0, 5000)[6:] != measured_passes(1, 5000)[6:]


def test_failures_back_off():
    failures = measured_passes(0, 1000, is_usable=False)
    assert len(failures) < 20
    assert min(b - a for a, b in pairwise(failures[-4:])) >= 64


def test_steady_data_costs_few_measurements(layers):
    compressor, latest = actnn.compressor_of(layers[1]), set()
    for step in range(SHIFT, SHIFT + 60):
        gradient(layers[1], step, 1)
        latest.add(compressor.state_dict()["schedule"]["latest"])
    assert len(latest) <= 3


def run_out_of_memory(*_, **__):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("scale", "cause"), [(1.0, "out of memory"), (0.0, "zero"), (1e38, "too extreme")]
)
def test_measuring_that_fails_warns_once_and_recovers(scale, cause, monkeypatch):
    model, latest = actnn.compress(Transformer(depth=1)), set()
    if cause == "out of memory":
        monkeypatch.setattr(Trials, "_measure", run_out_of_memory)

    def train():
        for number in range(60):
            gradients(model, model.batch(number, 2), scale)
            latest.add(actnn.compressor_of(model).state_dict()["schedule"]["latest"])

    with pytest.warns(UserWarning, match=f"cannot measure .*{cause}") as seen:
        train()
    assert len(seen) == 1
    assert len(latest) <= 10
    assert "Noise: not known" in str(actnn.report(model))
    if scale != 1:
        for number in range(10):
            gradients(model, model.batch(number, 2))
        assert actnn.report(model).totals()["noise"] < 1.5 * BOUND


def test_a_frozen_compressor_calls_its_noise_stale():
    model = settled(Transformer(depth=1), 6)
    assert not actnn.report(model).noise_doubt
    actnn.compressor_of(model).freeze()
    assert "frozen" in actnn.report(model).noise_doubt
