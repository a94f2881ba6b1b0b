"""Offloading. Without a GPU, a stand-in runs each copy as early or as late as its events allow."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from budgets import BATCH, budgeted, deep
from checking import decibels
from small_models import ConvNet, Transformer, gradients, memory, twins, whole_gradient
from stand_in import StandIn
from torch import nn

import actnn
from actnn.runtime import bus, offers

GPU = {"plan_for": "h100"}


@pytest.fixture
def stand_in(monkeypatch, device):
    monkeypatch.setattr(offers, "_DEEPEST", 0)  # nothing is derived from codes that have left

    def install(is_late, ignored=""):
        if device.type != "cpu":
            return nullcontext()
        return StandIn(is_late, ignored).installed(monkeypatch)

    return install


def agrees(kind, context, steps=3, **options):
    """Whether offloading leaves every bit of the gradients as it is."""
    plain, staying = twins(kind, offload=False, **GPU, **options)
    leaving = actnn.compress(plain, offload=True, **GPU, **options)
    for batch in map(kind.batch, range(steps)):
        with context:
            found = whole_gradient(leaving, batch)
        if not torch.equal(found, whole_gradient(staying, batch)):
            return False
    report = actnn.report(leaving)
    assert report.bytes_on_host > 0.8 * report.bytes_after
    return True


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("options", [{"max_noise": 0.01}, {"max_noise": 0}], ids=str)
@pytest.mark.parametrize("kind", [Transformer, ConvNet])
def test_the_gradients_are_those_without_it(kind, options, is_late, stand_in):
    assert agrees(kind, stand_in(is_late), **options)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("ignored", "is_late"),
    [("for the source", False), ("before freeing", True), ("before reading", True)],
)
def test_the_stand_in_notices_each_wait_that_is_missing(ignored, is_late, stand_in):
    assert not agrees(Transformer, stand_in(is_late, ignored), steps=1, max_noise=0)


@pytest.mark.cpu
@pytest.mark.parametrize("is_protected", [True, False])
def test_a_write_waits_for_the_copy_of_what_it_overwrites(is_protected, stand_in, monkeypatch):
    class Adding(nn.Sequential):
        def forward(self, x):
            for block in self:
                x += block(x)
            return x.square().mean()

    if not is_protected:
        monkeypatch.setattr("actnn.runtime.storages.before_write", lambda _: None)
    layers = (nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 8), nn.Linear(8, 64)) for _ in range(3))
    plain, x = Adding(*layers), torch.randn(256, 64, requires_grad=True)
    ours = actnn.compress(copy.deepcopy(plain), max_noise=0, offload=True, **GPU)
    with stand_in(is_late=True):
        found = torch.autograd.grad(ours(x * 1), x)[0]
    y = x
    for block in plain:
        y = y + block(y)
    assert (decibels(found, torch.autograd.grad(y.square().mean(), x)[0]) > 100) == is_protected


@pytest.mark.cpu
def test_copies_come_back_ahead_of_their_readers_and_little_memory_is_pinned(stand_in):
    _, model = twins(partial(Transformer, depth=6), offload=True, **GPU)
    actnn.compressor_of(model).freeze()
    with stand_in(is_late=True) as streams:
        gradients(model, BATCH(0))
    assert streams.unawaited_fetches > 0.8 * streams.fetches > 16
    sent = actnn.report(model).bytes_on_host
    assert sent < streams.pinned < 1.02 * sent + bus.CHUNK


@pytest.mark.cpu
def test_a_budget_offloads_by_itself_only_when_nothing_else_fits(stand_in):
    plain = Transformer(depth=24)
    exact = whole_gradient(plain, BATCH(0))
    for limit, offload, does in [("12MB", None, False), ("8MB", None, True), ("12MB", True, True)]:
        model = budgeted(plain, limit, max_noise=0, offload=offload, **GPU)
        with stand_in(is_late=True):
            found = [whole_gradient(model, BATCH(0)) for _ in range(2)]
        assert min(decibels(x, exact) for x in found) > 100
        assert bool(actnn.report(model).bytes_on_host) == does
        assert ("on the host" in str(actnn.report(model))) == does
    with pytest.raises(RuntimeError, match="cannot be kept"):
        gradients(budgeted(plain, "8MB", max_noise=0, offload=False, **GPU), BATCH(0))


@pytest.mark.parametrize("budget", [None, "9MB"])
def test_the_host_holds_no_more_than_it_is_given(budget, stand_in):
    model = budgeted(deep(), budget, max_noise=0, offload="1MB", **GPU)
    for _ in range(3):
        with stand_in(is_late=True):
            gradients(model, BATCH(0))
        assert actnn.report(model).bytes_on_host <= 1e6
    assert budget or actnn.report(model).bytes_on_host > 0


@pytest.mark.cpu
def test_training_goes_on_if_pinning_fails(stand_in, monkeypatch):
    def fail(_):
        raise RuntimeError("out of memory")

    (plain, ours), batch = twins(offload=True, **GPU), Transformer.batch(0)
    with stand_in(is_late=True):
        monkeypatch.setattr(bus, "pinned", fail)
        with pytest.warns(UserWarning, match="cannot pin host memory"):
            found = whole_gradient(ours, batch)
    assert decibels(found, whole_gradient(plain, batch)) > 36


@pytest.mark.parametrize("offload", [False, True])
def test_with_save_on_cpu(offload):
    (plain, ours), batch = twins(offload=offload, **GPU), Transformer.batch(0)
    # Unpinned, it reads them at once. It makes its copies on the default device.
    with torch.autograd.graph.save_on_cpu(pin_memory=batch.is_cuda), torch.device("cpu"):
        found = whole_gradient(ours, batch)
    assert decibels(found, whole_gradient(plain, batch)) > 36


@pytest.mark.usefixtures("counter")
def test_in_compiled_code_and_for_second_derivatives():
    (plain, ours), batch = twins(ConvNet, offload=True, **GPU), ConvNet.batch(0)
    found = []
    for model in (ours, plain):
        first = torch.autograd.grad(model(batch), model.body[3].weight, create_graph=True)[0]
        found += torch.autograd.grad(first.square().sum(), model.body[0].weight)
    assert decibels(*found) > 25
    ours.compile(backend="aot_eager", fullgraph=True)
    for _ in range(3):
        assert decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) > 36
    assert actnn.report(ours).bytes_on_host > 0


def test_the_device_holds_less(device):
    if device.type == "cpu":
        pytest.skip("needs a GPU")
    (plain, staying), batch = twins(bits=8), Transformer.batch(0, 64)
    leaving = actnn.compress(plain, bits=8, offload=True)
    for model in (staying, leaving):
        gradients(model, batch)
    assert memory(leaving, batch).held < memory(staying, batch).held / 4
