"""`peak_budget`: the solver, the peak of real steps, and what a replay must repeat or must not."""

import copy
import dataclasses
import gc
import itertools
import json
import pickle
import random
import re
from functools import partial
from types import SimpleNamespace
from weakref import ref

import pytest
import torch
import torch.nn.functional as F
from checking import decibels, random_state
from measuring import step_memory
from models import resnet50
from small_models import Transformer, gradients, memory, true_noise, whole_gradient
from torch import nn
from torch.overrides import has_torch_function
from torch.utils.checkpoint import checkpoint

import actnn
from actnn.__main__ import main
from actnn._torch.dispatch import fake_tensors
from actnn.plan import peak
from actnn.plan.footprints import Footprint, Replaying
from actnn.plan.peak import Option, Way
from actnn.run.peak import budget as budgets
from actnn.run.peak.blocks import blocks_in
from actnn.run.peak.first_pass import FirstPassChooser
from actnn.saved.entry import Size


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_agrees_with_an_exhaustive_search(seed):
    draw = random.Random(seed).randrange

    def option(way):
        held = draw(50)
        return Option(way, held, held + draw(60), draw(20), draw(20) * (way is Way.KEEP))

    choices = [[option(way) for way in Way if way is Way.PACK or draw(4)] for _ in range(5)]
    plans = [
        (max(peak.peaks_of(plan)), sum(x.seconds for x in plan))
        for plan in itertools.product(*choices)
    ]
    least = min(plans)[0]
    assert peak.least_peak(choices) == least
    assert peak.quickest(choices, least - 1) is None
    for limit in (least, least + 15, least + 60, 1000):
        found = peak.quickest(choices, limit)
        assert max(peak.peaks_of(found)) <= limit
        assert sum(x.seconds for x in found) == min(time for most, time in plans if most <= limit)


def deep():
    """With its gradients in place, which a peak leaves out."""
    model = Transformer(depth=8)
    gradients(model, model.batch(0))
    return model


def budgeted(plain, limit, **options):
    model = copy.deepcopy(plain)
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    return actnn.compress(model, peak_budget=limit, **options)


def with_checkpoints(plain):
    model = copy.deepcopy(plain)
    model.call = partial(checkpoint, use_reentrant=False)
    gradients(model, model.batch(0))
    return model


BATCH = partial(Transformer.batch, size=16, length=64)


@pytest.mark.parametrize(
    ("share", "options"),
    [(0.8, {}), (1, {"max_noise": 0}), (1.5, {"bits": 4, "adaptive": False}), (3, {})],
)
def test_every_step_fits_and_is_predicted(share, options):
    plain = deep()
    limit = round(share * memory(with_checkpoints(plain), BATCH(0)).peak)
    model = budgeted(plain, limit, **options)
    peaks = [memory(model, BATCH(number)).peak for number in range(6)]
    assert max(peaks) <= limit
    assert peaks[-1] > 0.8 * limit
    assert actnn.report(model).step_peak == pytest.approx(peaks[-1], rel=0.1)
    assert re.search(r"Peak: about .* MiB, at .*blocks\.\d", str(actnn.report(model)))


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
@pytest.mark.filterwarnings("ignore:a step has needed", "ignore:at bits=4")
def test_it_holds_when_attention_becomes_too_peaked_to_pack():
    blocks = [nn.TransformerEncoderLayer(64, 2, 256, 0.0, batch_first=True) for _ in range(12)]
    model = budgeted(nn.Sequential(*blocks), limit := 13 * 2**20, bits=4)
    for factor in (1, 1, 1, 8, 1, 1):
        for block in model:
            block.self_attn.in_proj_weight.data *= factor
        assert step_memory(lambda: model(torch.randn(32, 32, 64)).square().sum()).peak <= limit
    assert "scores are large" in str(actnn.report(model))


class Graph(nn.Module):
    """Its gradients go through a kernel of actnn's and a foreign one, which a trace cannot read."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(8))

    def forward(self, x):
        for layer in self.layers:
            x = F.relu(layer(x))
        return SimpleNamespace(loss=RawScale.apply(x[:, :4]).sum())


@pytest.mark.cpu
def test_a_model_with_no_blocks_and_an_unusual_result():
    plain, x = Graph(), torch.randn(4096, 128)
    limit = 0.7 * step_memory(lambda: plain(x).loss).peak
    model = budgeted(plain, limit, bits=4, adaptive=False)
    assert max(step_memory(lambda: model(x).loss).peak for _ in range(3)) <= limit


def test_a_few_layers_with_their_norms_are_one_block_and_many_are_a_stage():
    def layers(count):
        pairs = (nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(count))
        return nn.Sequential(*pairs)

    model = resnet50(1, 32, width=2).model
    assert [*blocks_in(model)] == [model[0], *model[3:19]]
    model = nn.Sequential(layers(3), layers(8))
    assert [*blocks_in(model)] == [model[0], *model[1]]


def test_noise_stays_bounded_when_blocks_are_replayed_from_packed_inputs():
    plain = deep()
    model = budgeted(plain, 0.8 * memory(with_checkpoints(plain), BATCH(0)).peak, max_noise=0.01)
    for number in range(10):
        gradients(model, Transformer.batch(100 + number, 32))
    assert any(row["operator"] == "recompute" for row in actnn.report(model).rows)
    assert 1e-4 < true_noise(model, plain, size=32, count=4)[0] < 0.015


class Nudge(nn.Sequential):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


@pytest.mark.cpu
def test_the_noise_is_measured_as_well_as_with_no_budget():
    """What a layer makes of the next norm's error, only a trial with room can tell."""
    blocks = (Nudge(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(30))
    plain, noises = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), *blocks), []
    for options in ({}, {"peak_budget": "25MiB"}):
        model = actnn.compress(copy.deepcopy(plain), bits=4, adaptive=False, **options)
        torch.manual_seed(0)
        for _ in range(5):
            model(30 + torch.randn(16, 3, 32, 32)).square().mean().backward()
        noises.append(actnn.report(model).noise)
    assert 2 / 3 < noises[1] / noises[0] < 3 / 2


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


def test_with_room_to_spare_nothing_is_done():
    plain = deep()
    model = budgeted(plain, "10GiB")
    for number in range(3):
        batch = BATCH(number)
        assert torch.equal(whole_gradient(model, batch), whole_gradient(plain, batch))
    has_mode = []
    for each in (model, plain):
        each.head.register_forward_hook(lambda *_: has_mode.append(has_torch_function([batch])))
        each(batch)
    assert has_mode[0] == has_mode[1]


def test_a_budget_that_cannot_be_met_names_the_least_that_can():
    plain = deep()
    with pytest.raises(RuntimeError, match="cannot be met") as error:
        budgeted(plain, "100kB", bits=4, adaptive=False)(BATCH(0))
    least = int(re.search(r"needs peak_budget=(\d+)", str(error.value))[1])
    model = budgeted(plain, least, bits=4, adaptive=False)
    assert 0.8 * least < max(memory(model, BATCH(number)).peak for number in range(3)) <= least


def test_the_users_own_checkpoints_stay_and_get_one_message():
    plain = with_checkpoints(deep())
    limit = 3 * memory(plain, BATCH(0)).peak
    model = budgeted(plain, limit)
    with pytest.warns(UserWarning, match=r"a step would take about [12]\d% less time") as caught:
        assert max(memory(model, BATCH(number)).peak for number in range(3)) <= limit
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="cannot be met"):
        budgeted(plain, limit / 4)(BATCH(0))
    for block in (plain := deep()).blocks:  # inside the block, where a recording meets it
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    with pytest.warns(UserWarning, match="checkpoints of its own"):
        assert (
            memory(actnn.compress(plain, peak_budget=limit / 2, max_noise=0), BATCH(0)).peak
            < limit / 2
        )


def test_logits_are_lazy_where_that_helps():
    model = nn.Sequential(nn.Embedding(4096, 32), nn.Linear(32, 4096))
    tokens = torch.randint(4096, (1024,))
    for limit, is_lazy in [("8MB", True), ("1GB", False)]:
        ours = budgeted(model, limit)
        for _ in range(2):
            logits = ours(tokens)
            assert (type(logits) is not torch.Tensor) == is_lazy
            F.cross_entropy(logits, tokens).backward()
    with pytest.raises(RuntimeError, match="cannot be met"):
        budgeted(model, "8MB", lazy_logits=False)(tokens)


def test_options(monkeypatch):
    plain = deep()
    weights = sum(p.nbytes for p in plain.parameters())
    monkeypatch.setattr(budgets, "free_bytes", lambda _: 2 * weights + 20_000_000)
    plain.call = call
    model = pickle.loads(pickle.dumps(budgeted(plain, " Auto")))
    assert 12_000_000 < [memory(model, BATCH(n)).peak for n in range(3)][-1] < 18_000_000
    for options, message in [
        ({"peak_budget": "lots"}, "peak_budget='lots' is no size"),
        ({"peak_budget": 0}, "peak_budget must be a positive"),
        ({"peak_budget": "1GB", "activation_budget": "1GB"}, "give one of them"),
        ({"max_noise": 0, "activation_budget": "1GB"}, "use peak_budget"),
        ({"max_noise": 0, "bits": 4}, "give one of them"),
    ]:
        with pytest.raises(ValueError, match=message):
            actnn.compress(plain, **options)


def test_offloading_is_chosen_where_memory_is_short_and_the_bus_hides_it():
    replays, sizes = [Replaying(0, 0.0)], {"x": Size(2**20, 2)}
    blank = dict.fromkeys((each.name for each in dataclasses.fields(Footprint)), 0)
    block = Footprint(**blank | {"packed": sizes, "replays": replays, "keep_held": 2**21})
    block = dataclasses.replace(block, keep_peak=2**21, plain_seconds=3e-3, bus_seconds=1e-9)

    def plan(block, limit):
        found = peak.quickest([block.options(lambda _: 4)] * 8, limit)
        return sum(x.offloads for x in found), round(1e3 * sum(x.seconds for x in found), 1)

    assert plan(block, 2**25) == (0, 0)
    assert plan(block, 2**21) == (5, 0)  # the last three fit
    assert plan(dataclasses.replace(block, plain_seconds=0), 2**21) == (5, 5.5)


def call(block, x):
    return block(x)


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
    state["peak"]["profiles"][0]["footprints"][0]["keep_held"] = "much"
    with pytest.raises(ValueError, match=r"damaged.*keep_held"):
        actnn.compressor_of(second).load_state_dict(state)


def test_an_unforeseen_pass_warns_and_the_next_step_allows_for_it():
    plain, batch = deep(), BATCH(0)
    limit = 2 * memory(with_checkpoints(plain), batch).peak
    model = budgeted(plain, limit, max_noise=0)
    gradients(model, batch)
    with pytest.warns(UserWarning, match="more or larger forward passes"):
        (model(batch) + model(batch)).backward()
    assert step_memory(lambda: model(batch) + model(batch), batch.device).peak <= limit


@pytest.mark.cpu
def test_an_estimate_needs_no_memory_and_leaves_no_trace(tmp_path):
    plain, batch = deep(), BATCH(0, size=32)
    with torch.device("meta"):
        hollow, tokens = Transformer(depth=8), torch.zeros(32, 64, dtype=torch.int64)
    attributes = [{*vars(module)} for module in hollow.modules()]
    found = actnn.estimate(hollow, lambda: hollow(tokens), plan_for="cpu")
    assert attributes == [{*vars(module)} for module in hollow.modules()]
    assert found.bytes_optimizer == 2 * sum(p.nbytes for p in plain.parameters())
    rivals = [memory(model, batch).peak for model in (plain, with_checkpoints(plain))]
    assert [row["peak"] for row in found.rows[:2]] == pytest.approx(rivals, rel=0.05)
    row = next(x for x in found.rows if x["method"] == "actnn, 4 bits" and x["peak"] < rivals[1])
    assert row["seconds"] < found.rows[1]["seconds"]
    model = budgeted(plain, row["peak_budget"], bits=4, adaptive=False)
    peaks = [memory(model, batch).peak for _ in range(2)]
    assert peaks[1] == pytest.approx(row["peak"], rel=0.05)
    assert actnn.estimate(model, lambda m: m(batch)).rows[:2] == found.rows[:2]
    assert memory(model, batch).peak == pytest.approx(peaks[1], rel=0.02)
    found.plot(tmp_path / "estimate.png")
    assert (tmp_path / "estimate.png").stat().st_size > 10_000
    with pytest.raises(ValueError, match="depend on values"):
        actnn.estimate(experts := stack(routed), lambda: experts(torch.randn(64, 32)).sum())


@pytest.mark.cpu
def test_an_estimate_knows_what_whole_and_lazy_logits_cost():
    plain, batch = Transformer(depth=1), BATCH(0)
    plain.head = nn.Linear(64, 16000)
    kept, *_, least = actnn.estimate(plain, lambda: plain(batch)).rows
    whole_gradient(plain, batch)
    assert kept["peak"] == pytest.approx(memory(plain, batch).peak, rel=0.05)
    model = budgeted(plain, least["peak_budget"], max_noise=0)
    assert (
        max(memory(model, batch).peak for _ in range(2)) < least["peak_budget"] < kept["peak"] / 3
    )


@pytest.mark.cpu
def test_an_estimate_from_the_shell(tmp_path, capsys):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    transformers.LlamaConfig(num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    main(["estimate", str(tmp_path), "--batch", "4", "--length", "512", "--lora-rank", "8"])
    assert re.search(
        r"(?s)checkpointing .*exact .* 736.0 KiB of gradients", capsys.readouterr().out
    )
    with pytest.raises(SystemExit):
        main(["estimate", str(tmp_path), "--batch", "0"])
    assert "at least 1" in capsys.readouterr().err


# ---- Replays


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
    """Makes every block of a first step be recomputed."""
    monkeypatch.setattr(FirstPassChooser, "of_block", lambda *_: Way.RECOMPUTE)
    return partial(actnn.compress, peak_budget="1GB", max_noise=0)


def stack(function, depth=3):
    return nn.Sequential(nn.Linear(32, 32), *(Layer(function) for _ in range(depth)))


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:this model has checkpoints")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, None) for name in REPLAYS), ("dropout", torch.bfloat16), ("in place", torch.float16)],
)
def test_a_replay_gives_pytorchs_bits_and_has_no_side_effect(name, dtype, replaying):
    plain, x, outcomes = stack(REPLAYS[name]), torch.randn(256, 32), []
    for model in (replaying(copy.deepcopy(plain)), plain):
        calls = []
        model[1].a.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(1)

        def loss(model=model):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                return model(x).square().mean()

        held = step_memory(loss).held
        found = [p.grad for p in model.parameters() if p.grad is not None]
        outcomes.append((held, calls, [*found, *model.buffers(), *random_state()]))
    (ours, calls, found), (theirs, _, expected) = outcomes
    assert all(itertools.starmap(torch.equal, zip(found, expected, strict=True)))
    assert calls == [1]
    assert ours < 0.75 * theirs


@pytest.mark.parametrize("function", [moving_average, renormalized])
def test_a_second_pass_may_update_the_buffers(function, replaying):
    plain, x, found = stack(function), torch.randn(256, 32), []
    for model in (replaying(copy.deepcopy(plain)), plain):
        loss = model(x).square().mean() + model(2 * x).square().mean()
        found.append(torch.autograd.grad(loss, model[0].weight)[0])
    assert torch.equal(*found)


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
    assert torch.equal(*(torch.autograd.grad(m(x).sum(), x)[0] for m in (ours, plain)))
    ours = replaying(stack(REPLAYS["dropout"]))
    loss = ours(x).sum()
    with torch.no_grad():
        ours[1].a.bias.add_(1)
    with pytest.raises(RuntimeError, match="actnn recomputes 1 from a tensor of shape"):
        loss.backward()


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


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, grad: -grad)


def hooked(h):
    h.register_hook(torch.neg)
    return h


INSIDE = {
    "nothing": (lambda h: h, True),
    "a norm of rows": (lambda h: h / (h.square().mean(-1, keepdim=True) + 1).detach(), True),
    "a mean of rows": (lambda h: h - h.mean(1, keepdim=True), False),
    "rows in another order": (lambda h: h.transpose(0, 1).reshape(h.shape), False),
    "positions": (lambda h: h * torch.arange(h.shape[1])[:, None], False),
    "dropout": (lambda h: F.dropout(h, 0.5), False),
    "a Function": (Reversed.apply, False),
    "a hook": (hooked, False),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", INSIDE)
def test_only_what_is_row_wise_runs_its_backward_in_slices(name, replaying):
    inside, is_row_wise = INSIDE[name]
    plain = nn.Sequential(nn.Linear(32, 32), *(Residual(inside) for _ in range(3)))
    ours, x, found = replaying(copy.deepcopy(plain)), torch.randn(3, 343, 32), []
    for model in (ours, plain):
        rows = []
        model[2].mlp.up.weight.register_hook(lambda grad, rows=rows: rows.append(1))
        model[2].mlp.register_forward_hook(lambda *call, rows=rows: rows.append(call[2].grad_fn))
        torch.manual_seed(0)
        model(x).square().mean().backward()
        assert ("Sliced" in rows[0].name(), rows[1:]) == (is_row_wise and model is ours, [1])
        found.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert decibels(*found) > 110


@pytest.mark.cpu
def test_slices_lower_the_least_peak_and_serve_autocast_and_second_derivatives(replaying):
    plain = nn.Sequential(nn.Linear(32, 32), *(Residual(torch.tanh) for _ in range(3)))
    x, found = torch.randn(4096, 32), []
    wide = 4096 * 256 * 4  # the forward has four at once, and the whole backward more than seven
    model = budgeted(plain, 5.5 * wide, max_noise=0)
    peaks = [step_memory(lambda: model(x.clone()).square().mean()).peak for _ in range(3)]
    assert max(peaks) <= 5.5 * wide
    assert actnn.report(model).step_peak == pytest.approx(peaks[-1], rel=0.05)
    inputs = []
    model[2].register_forward_pre_hook(lambda _, xs: inputs.append(ref(xs[0].untyped_storage())))
    (loss := model(x).square().mean()).backward()
    assert inputs[0]() is None  # though the loss is still there
    for model in (replaying(copy.deepcopy(plain)), plain):
        weight = model[1].mlp.up.weight
        first = torch.autograd.grad(model(x).square().mean(), weight, create_graph=True)[0]
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).square().mean()
        found.append([torch.autograd.grad(y, weight)[0] for y in (first.square().sum(), loss)])
    assert decibels(found[0][0], found[1][0]) > 100
    assert decibels(found[0][1], found[1][1]) > 45


@pytest.mark.cpu
def test_inputs_are_packed_on_tensors_with_no_memory_too(monkeypatch):
    monkeypatch.setattr(FirstPassChooser, "of_block", lambda *_: Way.RECOMPUTE_PACKED)
    with fake_tensors():
        model = actnn.compress(Transformer(depth=2), peak_budget="1GB", bits=4, adaptive=False)
        model(BATCH(0))
    assert sum(row["operator"] == "recompute" for row in actnn.report(model).rows) == 2


def test_routing_is_kept_when_the_input_is_packed(monkeypatch):
    monkeypatch.setattr(FirstPassChooser, "of_block", lambda *_: Way.RECOMPUTE_PACKED)
    plain, x = stack(routed), torch.randn(1024, 32)
    ours = actnn.compress(copy.deepcopy(plain), peak_budget="1GB", bits=3, adaptive=False)
    for model in (ours, plain):
        model(x).square().mean().backward()
    assert sum(row["operator"] == "recompute" for row in actnn.report(ours).rows) == 3
    assert 8 < decibels(ours[1].a.weight.grad, plain[1].a.weight.grad) < 40
