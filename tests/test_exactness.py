"""With `max_noise=0`, the gradient is PyTorch's whatever a block does, or there is an error."""

import copy
import itertools
import random
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from budgets import force
from checking import activation, check, decibels, random_state, same_bits, weight
from measuring import step_memory
from small_models import ran_traced
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import actnn


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 8

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] ** 2 * 3 / 8


def write_in_place(block, h):
    h = h * 1
    h[:, ::2] *= 2
    return h.relu_()


def moving_average(block, h):
    out = h - block.average
    block.average.data.lerp_(h.detach().mean(0), 0.5)
    return out


def clip_a_weight(block, h):
    block.down.weight.data.clamp_(-0.1, 0.1)
    return h


def counted(block, h):
    block.calls += 1
    return h * (1 + block.calls % 3 / 4)


PARTS = [
    write_in_place,
    moving_average,
    counted,
    lambda block, h: block.norm(h),
    lambda block, h: h + torch.randn(h.shape, generator=block.generator),
    lambda block, h: h * torch.empty_like(h).bernoulli_(0.8, generator=block.generator),
    lambda block, h: F.dropout(h, block.rate),
    lambda block, h: (F.dropout(h, 0.5), h)[1],
    lambda block, h: F.linear(F.linear(h, block.down.weight), block.up.weight).tanh(),
    lambda block, h: Cube.apply(h.tanh()),
    lambda block, h: h.sin() if h.sum() > 0 else h.cos(),
    lambda block, h: h * block.scale,
    lambda block, h: (h + block.codebook[(h[:, 0] > 0).long()]).sigmoid(),
    clip_a_weight,
    lambda block, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)),
]
# Each changes something between two steps.
CHANGES = [
    lambda model: setattr(model[1], "scale", model[1].scale + 0.5),
    lambda model: setattr(model[2], "rate", 0.4),
    lambda model: model[1].up.register_forward_hook(lambda _, __, y: y * 2),
    lambda model: model[2].down.register_full_backward_pre_hook(lambda _, grads: (-grads[0],)),
    lambda model: model[1].up.requires_grad_(False),
    lambda model: model[2].eval(),
    lambda model: model[1].up.weight.data.mul_(1.5),
    lambda model: setattr(model[2].up, "weight", model[1].up.weight),
    lambda model: setattr(model[1], "down", copy.deepcopy(model[2].down)),
    lambda model: model[3].codebook.data.add_(1),
]


class Awkward(nn.Module):
    def __init__(self, parts=()):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Linear(64, 16)
        self.parts, self.scale, self.rate, self.calls = parts, 1.0, 0.2, 0
        self.generator = torch.Generator(torch.empty(0).device).manual_seed(7)
        self.register_buffer("average", torch.zeros(64))
        self.register_buffer("codebook", torch.randn(2, 64))

    def forward(self, x):
        h = self.up(x)
        for part in self.parts:
            h = part(self, h)
        return x + self.down(F.gelu(h))


def build(parts, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), *(Awkward(parts) for _ in range(3)))
    return actnn.compress(model, max_noise=0, **options) if options else model


def outcome(model, number, between=lambda: None):
    torch.manual_seed(number)
    model.zero_grad()
    loss = model(torch.randn(128, 16)).square().mean()
    between()
    loss.backward()
    states = [x.generator.get_state() for x in model[1:]]
    found = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    return found, [loss, *model.buffers(), *states, *random_state()]


def assert_same(found, expected):
    assert decibels(found[0], expected[0]) > 100
    assert all(map(torch.equal, found[1], expected[1]))


@pytest.mark.parametrize("seed", range(24))
def test_random_awkward_blocks_that_change_between_steps(seed, monkeypatch):
    force(monkeypatch, "recomputed", "checkpointed")
    choose = random.Random(seed)
    parts = [PARTS[seed % len(PARTS)], *choose.sample(PARTS[:-1], seed // len(PARTS) + 1)]
    plain, ours = build(parts), build(parts, peak_budget="1GB")
    for number, change in enumerate([CHANGES[seed % len(CHANGES)], choose.choice(CHANGES), None]):
        assert_same(outcome(ours, number), outcome(plain, number))
        for model in (plain, ours) if change else ():
            change(model)
    held = [step_memory(lambda m=m: m(torch.randn(128, 16)).sum()).held for m in (ours, plain)]
    assert held[0] < 0.6 * held[1]


@pytest.mark.parametrize("way", ["recomputed", "derived"])
@pytest.mark.parametrize("name", ["1.up.bias", "2.codebook", "2.up.weight", "1.norm.bias"])
@pytest.mark.parametrize(
    "parts", [PARTS[3:4] + PARTS[12:13], PARTS[3:4] + PARTS[10:13]], ids=["traced", "untraced"]
)
def test_a_write_through_data_before_backward_gives_pytorchs_gradient_or_names_the_module(
    parts, name, way, monkeypatch
):
    force(monkeypatch, way, "checkpointed")

    def run(model):
        return outcome(model, 0, lambda: model.state_dict()[name].data.add_(1))

    expected = run(build(parts))
    try:
        found = run(build(parts, peak_budget="1GB"))
    except RuntimeError as error:
        if f"exclude=['{name[0]}']" not in str(error):
            raise
        found = run(build(parts, peak_budget="1GB", exclude=name[0]))
    assert_same(found, expected)


SHARED_NOISE = {}


class Noisy(nn.Module):
    def __init__(self, source, branches):
        super().__init__()
        self.up, self.down, self.source = nn.Linear(16, 64), nn.Linear(64, 16), source
        self.noise, self.branches = torch.randn(128, 64), branches
        self.log, self.settings = [], SimpleNamespace(offset=1.0)
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)

    def forward(self, x, noise, offsets):
        h = self.up(x) + self.source(self, noise, offsets)
        return x + self.down(h.sin() if self.branches and h.sum() > -1e9 else F.gelu(h))


class NoisyStack(nn.ModuleList):
    def forward(self, x, *others):
        for block in self:
            x = block(x, *others)
        return x.square().mean()


SOURCES = {
    "a large argument": lambda _, noise, __: noise,
    "a small argument": lambda _, __, offsets: offsets,
    "an attribute": lambda block, *_: block.noise,
    "a global": lambda *_: SHARED_NOISE["noise"],
    "a global counter": lambda *_: next(SHARED_NOISE["counter"]),
    "its own counter": lambda block, *_: block.log.append(1) or len(block.log),
    "its settings": lambda block, *_: block.settings.offset,
    "Python's stream": lambda *_: random.random(),
    "Python's generator": lambda block, *_: block.python.random(),
    "NumPy's stream": lambda *_: torch.tensor(np.random.rand(64)).float(),
    "NumPy's generator": lambda block, *_: torch.tensor(block.numpy.random(64)).float(),
}


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_noise_from_anywhere_gives_pytorchs_gradient_or_names_the_block(
    name, branches, monkeypatch
):
    def run(line):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = line(NoisyStack(Noisy(SOURCES[name], branches) for _ in range(2)))
        given = torch.randn(128, 64), torch.randn(64)
        SHARED_NOISE.update(noise=torch.randn(128, 64), counter=itertools.count())
        loss = model(torch.randn(128, 16), *given)
        for x in (*given, SHARED_NOISE["noise"], *(block.noise for block in model)):
            x.data.normal_()
        model[0].settings.offset = 2.0
        grads = torch.autograd.grad(loss, model.parameters())
        draws = random.random(), np.random.rand(), model[0].python.random(), model[0].numpy.random()
        return torch.cat([x.flatten() for x in grads]), [
            loss,
            torch.tensor([*draws, *model[0].log]),
        ]

    force(monkeypatch, "recomputed", "checkpointed")
    line, expected = partial(actnn.compress, max_noise=0, peak_budget="1GB"), run(lambda x: x)
    try:
        found = run(line)
    except RuntimeError as error:
        if "exclude=['1']" not in str(error) or not name.startswith(
            "a"
        ):  # the others can be repeated
            raise
        found = run(partial(line, exclude=["0", "1"]))
    assert_same(found, expected)


def test_an_attribute_that_changes_in_every_step_is_not_traced_in_every_step(monkeypatch):
    from actnn._torch import tracing

    traces, capture = [], tracing.capture
    monkeypatch.setattr(tracing, "capture", lambda *args: traces.append(1) or capture(*args))
    plain, ours = build(PARTS[11:12]), build(PARTS[11:12], offload=False)
    for number in range(14):
        plain[1].scale = ours[1].scale = 1 + number / 16
        assert_same(outcome(ours, number), outcome(plain, number))
    assert len(traces) <= 9


def test_alike_blocks_share_a_trace_whatever_their_number_and_their_lengths(monkeypatch):
    transformers = pytest.importorskip("transformers")
    from actnn._torch import tracing

    traces, capture = [], tracing.capture
    monkeypatch.setattr(tracing, "capture", lambda *args: traces.append(1) or capture(*args))
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 2, "vocab_size": 64}
    plain = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=6, **sizes)
    ).train()
    ours = actnn.compress(copy.deepcopy(plain))
    for length in (40, 50, 33, 71):
        tokens = torch.randint(64, (2, length))
        assert same_bits(*(model(tokens, labels=tokens).loss for model in (ours, plain)))
    assert ran_traced(ours)
    assert len(traces) <= 2


def drop_as_timm(x, rate):
    return x * x.new_empty(len(x), 1, 1).bernoulli_(1 - rate).div_(1 - rate)


def drop_as_transformers(x, rate):
    return x.div(1 - rate) * (1 - rate + torch.rand(len(x), 1, 1, dtype=x.dtype)).floor_()


def drop_with_a_root(x, rate):
    return x * x.new_empty(len(x), 1, 1).bernoulli_(1 - rate) * (1 - rate) ** -0.5


@pytest.mark.parametrize(
    ("drop", "dtype", "is_shared"),
    [
        (drop_as_timm, torch.float32, True),
        (drop_as_timm, torch.bfloat16, True),
        (drop_as_transformers, torch.bfloat16, True),
        (drop_with_a_root, torch.float32, False),
    ],
)
def test_blocks_that_differ_in_a_drop_rate_share_a_trace(drop, dtype, is_shared, monkeypatch):
    class Dropped(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.inner, self.rate = nn.Linear(32, 32), rate

        def forward(self, x):
            h = F.gelu(self.inner(x))
            return x + (drop(h, self.rate) if 0 < self.rate < 0.65 else h)

    force(monkeypatch, "recomputed")
    plain = nn.Sequential(*(Dropped(number / 10) for number in range(8))).to(dtype)
    ours = actnn.compress(copy.deepcopy(plain), max_noise=0, peak_budget="1GB")
    x, found = torch.randn(16, 8, 32, dtype=dtype), []
    for model in (ours, plain):
        torch.manual_seed(0)
        model[3].rate = 0.45
        out = model(x)
        grads = torch.autograd.grad(out.sum(), model.parameters())
        found.append([out, *random_state(), torch.cat([x.flatten() for x in grads])])
    assert all(map(same_bits, found[0][:-1], found[1][:-1]))
    assert decibels(found[0][-1], found[1][-1]) > (110 if dtype is torch.float32 else 50)
    assert ran_traced(ours)
    graphs = {vars(block)["_actnn_member"].block.tracer._latest for block in ours}
    assert len(graphs) == (3 if is_shared else 8)  # the first, the last, and all between


def test_a_dropout_of_a_transposed_tensor_is_traced_and_draws_as_in_pytorch(monkeypatch):
    force(monkeypatch, "recomputed")
    layers = (nn.TransformerEncoderLayer(32, 2, 64, 0.3, batch_first=True) for _ in range(2))
    plain, x, found = nn.Sequential(*layers), torch.randn(8, 16, 32), []
    ours = actnn.compress(copy.deepcopy(plain), max_noise=0, peak_budget="1GB")
    for model in (ours, plain):
        torch.manual_seed(0)
        out = model(x)
        grad = torch.autograd.grad(out[..., 0].sum(), model[0].linear1.weight)[0]
        found.append((grad, [out, *random_state()]))
    assert_same(*found)
    assert ran_traced(ours)


def test_backward_keeps_the_forward_passs_choice_of_attention(monkeypatch):
    def attend(_, h):
        return F.scaled_dot_product_attention(*[h.view(1, 2, 128, 32)] * 3).reshape(h.shape)

    force(monkeypatch, "recomputed")
    plain, ours = build([attend]), build([attend], peak_budget="1GB")
    for context, is_fused in ((nullcontext(), True), (sdpa_kernel(SDPBackend.MATH), False)):
        with context:
            losses = [model(torch.ones(128, 16).cumsum(0) / 99).sum() for model in (ours, plain)]
        with torch.profiler.profile() as trace:
            losses[0].backward()
        assert same_bits(*losses)
        assert any("_attention" in event.name for event in trace.events()) == is_fused


@pytest.mark.cpu
def test_losses_that_take_turns_have_the_variance_of_their_own_kind():
    layers = nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1)
    plain, errors, exact = nn.Sequential(*layers), [], []
    ours = actnn.compress(copy.deepcopy(plain))
    for _ in range(40):
        x, found = torch.randn(64, 32) + 0.5, []
        for model in (ours, plain):
            model.zero_grad()
            F.softplus(model(x)).mean().backward()
            found.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        errors.append((found[0] - found[1]).square().sum())
        exact.append(found[1])
        F.softplus(-ours(torch.randn(64, 32))).mean().backward()
    noise = torch.stack(errors[20:]).mean() / torch.stack(exact[20:]).var(0).sum()
    assert noise < 0.125
    assert noise / 3 < actnn.report(ours).noise < 3 * noise


@torch.library.custom_op("someones::relu", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


namesake.register_fake(torch.empty_like)
namesake.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_someones_operator_does_not_get_the_rule_of_atens_namesake():
    inputs = activation(64, 64), weight(64, 64)
    check(lambda x, w: namesake(x @ w) @ w, *inputs, floor=30, kept=None, saves=0.5, traced=True)


def test_blocks_are_traced_under_a_default_device(device):
    with torch.device(device):
        blocks = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(2)]
        model = actnn.compress(nn.Sequential(*blocks))
        model(torch.randn(64, 64)).sum().backward()
    assert "2 blocks packed" in str(actnn.report(model))
