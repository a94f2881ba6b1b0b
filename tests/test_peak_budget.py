"""`peak_budget`: the solver, and the peak of real steps by the allocator's count."""

import copy
import itertools
import json
import pickle
import random
import re
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from budgets import BATCH, budgeted, deep, with_checkpoints
from checking import decibels
from measuring import step_memory
from models import resnet50
from small_models import (
    Transformer,
    gradients,
    memory,
    settled,
    true_noise,
    whole_gradient,
)
from test_recomputing import RawScale
from torch import nn

import actnn
from actnn.capture.blocks import find_blocks
from actnn.plan import budget
from actnn.runtime import free_memory


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_agrees_with_an_exhaustive_search(seed):
    draw = random.Random(seed).randrange
    stages = [
        [budget.Option(held := draw(50), held + draw(60), draw(20)) for _ in range(1 + draw(4))]
        for _ in range(5)
    ]

    def outcome(plan):
        return max(budget.peaks_of(stages, plan)), sum(
            x[at].seconds for x, at in zip(stages, plan, strict=True)
        )

    plans = [*map(outcome, itertools.product(*(range(len(x)) for x in stages)))]
    least = min(plans)[0]
    assert budget.least_peak(stages) == least
    assert budget.quickest_plan(stages, least - 1) is None
    for limit in (least, least + 15, least + 60, 1000):
        peak, seconds = outcome(budget.quickest_plan(stages, limit))
        assert peak <= limit
        assert seconds == min(time for most, time in plans if most <= limit)


@pytest.mark.parametrize(
    ("share", "options"),
    [(0.8, {}), (1, {"max_noise": 0}), (1.5, {"bits": 4, "adaptive": False}), (3, {})],
)
@pytest.mark.sampled(2)
def test_every_step_fits_and_is_measured(share, options):
    plain = deep()
    limit = round(share * memory(with_checkpoints(plain), BATCH(0)).peak)
    model = budgeted(plain, limit, **options)
    peaks = [memory(model, BATCH(number)).peak for number in range(6)]
    assert max(peaks) <= limit
    assert peaks[-1] > 0.8 * limit
    assert actnn.report(model).step_peak in [pytest.approx(x, rel=0.02) for x in peaks[1:]]
    assert re.search(
        r"Peak: .* MiB, measured; \d+% of the budget.*\nSet by: the", str(actnn.report(model))
    )


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(16, 16, 3, padding=1), (16, 16, 48, 48)),
        (lambda: nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16)), (16, 16, 48, 48)),
        (lambda: nn.Conv1d(16, 16, 3, stride=2), (16, 16, 4096)),
        (lambda: nn.Conv3d(4, 4, 3, padding=1), (1, 4, 24, 24, 24)),
    ],
)
def test_the_measured_peak_has_the_workspaces_of_convolutions(layer, shape):
    plain = nn.Sequential(nn.PReLU(), layer(), nn.ReLU(), layer())
    model = budgeted(plain, "1GB", max_noise=0)
    peaks = [step_memory(lambda: model(torch.randn(shape)).sum()).peak for _ in range(2)]
    assert actnn.report(model).step_peak == pytest.approx(peaks[-1], rel=0.1)


@pytest.mark.cpu
def test_the_batch_counts():
    blocks = (nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(8))
    model, limit = nn.Sequential(nn.Linear(1024, 64), *blocks), 14 * 2**20
    x = torch.randn(1024, 1024)
    meta = x.to("meta")
    losses = lambda: model(x).sum(), lambda: model(x.clone()).sum(), lambda: model(meta).sum()
    estimates = [actnn.estimate(model, loss).rows[0]["peak"] for loss in losses]
    losses[0]().backward()
    assert estimates == pytest.approx([step_memory(losses[1]).peak] * 3, rel=0.05)
    model = budgeted(model, limit, max_noise=0)
    peaks = [step_memory(losses[1]).peak for _ in range(3)]
    assert 0.8 * limit < max(peaks) <= limit
    assert actnn.report(model).step_peak == pytest.approx(peaks[-1], rel=0.05)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:at bits=4")
@pytest.mark.slow
def test_it_holds_when_attention_becomes_too_peaked_to_pack():
    blocks = [nn.TransformerEncoderLayer(64, 2, 256, 0.0, batch_first=True) for _ in range(12)]
    model = budgeted(nn.Sequential(*blocks), limit := 13 * 2**20, bits=4)
    for factor in (1, 1, 1, 8, 1, 1):
        for block in model:
            block.self_attn.in_proj_weight.data *= factor
        assert step_memory(lambda: model(torch.randn(32, 32, 64)).square().sum()).peak <= limit
    assert "extreme values" in actnn.report(model).table()


class Graph(nn.Module):
    """Its gradients go through a kernel of actnn's and a foreign one, which no graph shows."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(8))

    def forward(self, x):
        for layer in self.layers:
            x = F.relu(layer(x))
        return SimpleNamespace(loss=RawScale.apply(x[:, :4]).sum())


@pytest.mark.cpu
def test_the_default_fits_from_the_first_step_where_one_block_takes_most():
    def stage():
        return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.AvgPool2d((4, 1)))

    def peaks(model):
        return [step_memory(lambda: model(torch.randn(4, 1024, 64)).sum()).peak for _ in range(4)]

    plain = nn.Sequential(nn.Linear(64, 64), *(stage() for _ in range(4)))
    with pytest.raises(RuntimeError, match="cannot be kept") as error:
        peaks(budgeted(plain, "1kB", max_noise=0))
    least = 2**20 * float(re.search(r"step is ([\d.]+) MiB", str(error.value))[1])
    assert max(peaks(budgeted(plain, least))) <= 1.02 * least


@pytest.mark.cpu
def test_a_model_with_no_blocks_and_an_unusual_result():
    plain, x = Graph(), torch.randn(4096, 128)
    limit = 0.7 * step_memory(lambda: plain(x).loss).peak
    model = budgeted(plain, limit, bits=4, adaptive=False)
    assert max(step_memory(lambda: model(x).loss).peak for _ in range(3)) <= limit


def test_noise_stays_bounded_under_a_tight_budget():
    plain = deep()
    model = budgeted(plain, 0.8 * memory(with_checkpoints(plain), BATCH(0)).peak, max_noise=0.01)
    for number in range(10):
        gradients(model, Transformer.batch(100 + number, 32))
    assert "packed" in str(actnn.report(model))
    assert 1e-4 < true_noise(model, plain, size=32, count=4)[0] < 0.015


class Nudge(nn.Sequential):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


@pytest.mark.cpu
@pytest.mark.parametrize("limit", [None, "25MiB"])
@pytest.mark.sampled(2)
def test_noise_that_earlier_layers_magnify_is_measured(limit):
    """What a layer makes of the next norm's error, only a trial with room can tell."""
    blocks = (Nudge(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(30))
    plain = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), *blocks)
    plain.register_forward_hook(lambda _, __, y: y.square().mean())
    plain.batch = lambda number, size: (
        30 + torch.randn(size, 3, 32, 32, generator=torch.Generator().manual_seed(number))
    )
    model = settled(copy.deepcopy(plain), 6, 16, bits=4, adaptive=False, peak_budget=limit)
    errors = [
        (whole_gradient(model, x) - whole_gradient(plain, x), whole_gradient(plain, x))
        for x in map(plain.batch, range(3), [16] * 3)
    ]
    error = sum(float(a.square().sum() / b.square().sum()) for a, b in errors) / 3
    variance = actnn.compressor_of(model)._controller.estimates.variance
    assert 1 / 2 < actnn.report(model).noise * variance / error < 2


def test_it_holds_when_the_length_jumps_and_over_two_passes():
    plain = deep()
    limit = 2 * memory(with_checkpoints(plain), BATCH(0)).peak
    model = budgeted(plain, limit, bits=4, adaptive=False)
    for length in (8, 8, 64, 64, 8, 60, 80, 80):
        assert memory(model, BATCH(length, length=length)).peak <= limit
    model = budgeted(plain, limit, max_noise=0)
    for number in range(3):
        batch = BATCH(number)
        assert step_memory(lambda x=batch: model(x) - model(x + 0), batch.device).peak <= limit


def test_no_noise_alone_still_saves():
    plain = deep()
    model = actnn.compress(copy.deepcopy(plain), max_noise=0)
    for number in range(3):
        assert decibels(*(whole_gradient(m, BATCH(number)) for m in (model, plain))) > 110
    assert memory(model, BATCH(0)).held < 0.7 * memory(plain, BATCH(0)).held
    assert actnn.report(model).noise == 0


def test_a_resumed_run_goes_on_with_its_plan():
    plain = deep()
    limit = 1.5 * memory(with_checkpoints(plain), BATCH(0)).peak
    first, second = budgeted(plain, limit), budgeted(plain, limit)
    for number in range(3):
        gradients(first, BATCH(number))
    state = json.loads(json.dumps(actnn.compressor_of(first).state_dict()))
    actnn.compressor_of(second).load_state_dict(state)
    assert torch.equal(*(whole_gradient(model, BATCH(3)) for model in (first, second)))
    state["profiles"][0]["slots"][0]["in_forward"] = "much"
    with pytest.raises(ValueError, match=r"damaged.*in_forward"):
        actnn.compressor_of(second).load_state_dict(state)


def test_blocks_are_found_by_structure_however_the_model_is_wrapped():
    model = resnet50(1, 32, width=2).model
    assert find_blocks(model) >= {*model[3:19]}
    inner = Transformer()
    assert find_blocks(nn.Sequential(nn.ModuleList([inner]), nn.Identity())) == {*inner.blocks}


def test_with_room_to_spare_the_gradient_is_pytorchs():
    plain = deep()
    model = budgeted(plain, "10GiB", lazy_logits=False, max_noise=0)
    for number in range(3):
        assert (
            decibels(whole_gradient(model, BATCH(number)), whole_gradient(plain, BATCH(number)))
            > 120
        )
    assert "recomputed" not in str(actnn.report(model))


@pytest.mark.parametrize("options", [{}, {"max_noise": 0}])
@pytest.mark.sampled(2)
def test_a_budget_that_cannot_be_kept_names_the_least_that_can(options):
    plain = deep()
    with pytest.raises(RuntimeError, match="cannot be kept") as error:
        memory(budgeted(plain, "100kB", **options), BATCH(0))
    least = 2**20 * float(
        re.search(r"least peak of this step is ([\d.]+) MiB", str(error.value))[1]
    )
    model = budgeted(plain, least, **options)
    assert (
        0.95 * least < max(memory(model, BATCH(number)).peak for number in range(4)) <= 1.02 * least
    )
    assert least < memory(with_checkpoints(plain), BATCH(0)).peak


def test_a_later_batch_that_cannot_fit_runs_and_warns_with_its_measured_peak():
    plain = deep()
    model = budgeted(plain, memory(with_checkpoints(plain), BATCH(0)).peak, max_noise=0)
    gradients(model, BATCH(0))
    for size, is_news in ((32, True), (32, False), (64, True), (16, False)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batch = BATCH(1, size=size)
            peak = step_memory(partial(model, batch), batch.device).peak
        said = [
            float(x)
            for each in caught
            for x in re.findall(r"a step took ([\d.]+) MiB", str(each.message))
        ]
        assert said == pytest.approx([peak / 2**20] * is_news, rel=0.05)


def test_a_second_forward_pass_that_was_not_foreseen_is_planned_for_next_time():
    plain, batch = deep(), BATCH(0)
    limit = 2 * memory(with_checkpoints(plain), batch).peak
    model = budgeted(plain, limit, max_noise=0)
    for _ in range(3):
        gradients(model, batch)
    with pytest.warns(UserWarning, match="passes peak_budget"):
        (model(batch) + model(batch)).backward()
    assert step_memory(lambda: model(batch) + model(batch), batch.device).peak <= limit


class WithHiddenStates(nn.Sequential):
    def forward(self, x):
        return [x := block(x) for block in self]


@pytest.mark.cpu
def test_packing_does_not_free_what_the_user_holds():
    def peak(model):
        states = []
        return step_memory(lambda: states.extend(model(x)) or states[-1].sum()).peak

    blocks = (nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(16))
    plain, x = WithHiddenStates(*blocks), torch.randn(2048, 64)
    model = budgeted(plain, limit := 0.2 * peak(plain), bits=4, adaptive=False)
    assert max(peak(model) for _ in range(5)) <= limit


@pytest.mark.cpu
def test_a_new_plan_is_watched_and_so_is_a_step_under_autocast():
    plain = deep()
    model = budgeted(plain, 2 * memory(with_checkpoints(plain), BATCH(0)).peak)
    for is_autocast in (False, False, False, True):
        with torch.autocast("cpu", enabled=is_autocast):
            peak = memory(model, BATCH(0)).peak
        assert actnn.report(model).step_peak == pytest.approx(peak, rel=0.06)


def test_a_backward_pass_that_retains_its_graph(device):
    def twice(model, number):
        loss = model(BATCH(number))
        loss.backward(retain_graph=True)
        return loss

    plain = deep()
    limit = 0.45 * step_memory(partial(twice, plain, 0), device).peak
    model = budgeted(plain, limit)
    peaks = [step_memory(partial(twice, model, number), device).peak for number in range(5)]
    assert max(peaks) <= 1.02 * limit


def test_layers_that_are_dropped_at_random():
    plain, choose = deep(), random.Random(0)
    limit = 1.5 * memory(with_checkpoints(plain), BATCH(0)).peak
    model = budgeted(plain, limit, max_noise=0)
    for count in (5, 5, 4, 0, 2, 0):
        run = partial(model, BATCH(0), skip=choose.sample(range(8), count))
        assert step_memory(run, BATCH(0).device).peak <= 1.02 * limit


def test_logits_are_lazy_under_a_budget():
    model = nn.Sequential(nn.Embedding(4096, 32), nn.Linear(32, 4096))
    tokens, ours = torch.randint(4096, (1024,)), budgeted(model, "8MB")
    for _ in range(2):
        assert step_memory(lambda: F.cross_entropy(ours(tokens), tokens), tokens.device).peak < 8e6
    with pytest.raises(RuntimeError, match="cannot be kept"):
        F.cross_entropy(budgeted(model, "8MB", lazy_logits=False)(tokens), tokens).backward()


def call(block, x):
    return block(x)


@pytest.mark.parametrize(("text", "room"), [(" Auto", 18e6), ("85 %", 17e6)])
def test_a_budget_that_follows_the_free_memory(text, room, monkeypatch):
    free, plain = [20_000_000], deep()
    monkeypatch.setattr(free_memory, "_free_and_total", lambda _: (free[0], 20_000_000, "a test"))
    plain.call = call
    model = pickle.loads(pickle.dumps(budgeted(plain, text, max_noise=0)))
    gradients(model, BATCH(0))
    assert 0.75 * room < [memory(model, BATCH(n)).peak for n in range(3)][-1] < room
    free[0] -= 6_000_000  # as when an optimizer's state appears
    before = memory(model, BATCH(0)).peak
    assert before < room - 5e6

    def run_out(*_):
        raise torch.OutOfMemoryError

    with model.head.register_forward_hook(run_out), pytest.raises(torch.OutOfMemoryError):
        model(BATCH(0))
    assert memory(model, BATCH(0)).peak < 0.9 * before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peak_budget": "lots"}, "peak_budget='lots' is no size"),
        ({"peak_budget": 0}, "peak_budget must be a positive"),
        ({"max_noise": 0, "bits": 4}, "give one of them"),
        ({"offload": "much"}, "offload='much' is no size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        actnn.compress(nn.Linear(2, 2), **options)
