"""Programs that change from step to step. A stale plan would be silently wrong."""

import random
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checking import activation, as_activation, compressed_in, decibels, run, same_bits, weight
from small_models import Block, ConvNet, Transformer, gradients, memory, twins
from test_random_graphs import SIDE, STEPS
from torch import nn

import actnn

pytestmark = pytest.mark.filterwarnings("ignore:actnn has compressed nothing")


def overwritten(x, change):
    x = x * 1
    y = F.gelu(x)
    change(y)
    return y


def unannounced(y):
    y.data.mul_(-1)


# Each keeps the values' size near 1. Two steps of a program differ only in where these stand.
CHANGES = [
    lambda a: a.mT.contiguous().mT,
    lambda a: a.contiguous(memory_format=torch.channels_last),
    lambda a: torch.cat([a, a], -1)[..., 3 : 3 + SIDE],
    lambda a: a[:1].expand(a.shape),
    lambda a: a.detach(),
    lambda a: a.detach().clone().requires_grad_(),
    lambda a: a.bfloat16().float(),
    lambda a: a.double().float(),
    lambda a: overwritten(a, torch.Tensor.neg_),
    lambda a: overwritten(a, lambda y: y[:, :5].zero_()),
    lambda a: overwritten(a, unannounced),
    lambda a: a + 0 * a.sin(),
    lambda a: (a + torch.tensor([-1e9] + [0.0] * (SIDE - 1))).sigmoid(),
]
STEADY = [each for each in STEPS if "tensor" not in each.__code__.co_names]  # any batch will do


def changing_program(seed):
    """Gives a function and its inputs for each step: one graph, each time with a few changes."""
    choose = random.Random(seed)
    graph = [
        (choose.choice(range(made)[-2:]), choose.choice(range(made)), choose.choice(STEADY))
        for made in range(1, 7)
    ]
    while True:
        changes = {choose.randrange(7): choose.choice(CHANGES) for _ in range(choose.randrange(3))}
        aliased, skipped = choose.randrange(14), choose.randrange(14)
        mixed = torch.autocast(torch.empty(0).device.type, torch.bfloat16, choose.random() < 0.15)

        def function(x, w, changes=changes, aliased=aliased, skipped=skipped, mixed=mixed):
            values = [x]
            for index, (a, b, step) in enumerate(graph):
                values[a] = changes.get(index, lambda same: same)(values[a])
                with mixed if index == 3 else nullcontext():
                    made = step(values[a], values[a if index == aliased else b], w).float()
                values.append(values[a] if index == skipped else made)
            return F.linear(values[-1] + values[-2], w) + x

        x = activation(choose.choice([2, 3, 4, 4, 5]), SIDE, SIDE, SIDE)
        yield function, [x, weight(SIDE, SIDE, frozen=choose.random() < 0.25)]


@pytest.mark.parametrize("seed", range(20))
def test_a_program_that_changes_gets_what_it_would_with_no_history(seed):
    options = {"bits": 8, "adaptive": False}
    veteran, saved = actnn.Compressor(**options), 0
    veteran.freeze()
    for _, (function, inputs) in zip(range(8), changing_program(seed), strict=False):
        novice = actnn.Compressor(**options)
        novice.load_state_dict(veteran.state_dict())
        with actnn.Compressor(**options):  # older torches cache a scalar for each shape
            function(*map(as_activation, inputs))
        plain, first, later = (run(function, inputs, s) for s in (nullcontext(), novice, veteran))
        assert same_bits(later.output, plain.output)
        assert all(map(torch.equal, later.gradients, first.gradients))
        assert min(map(decibels, later.gradients, plain.gradients)) > 24
        assert later.held == first.held <= plain.held + 4096
        saved += plain.held - later.held
    assert saved > 0


def test_a_weight_that_stands_where_an_activation_stood_is_not_packed():
    x, w, compressor = activation(64, 64), weight(64, 64), actnn.Compressor(bits=1, adaptive=False)
    for operand, packed in [(x, 2), (w, 1)] * 2:
        with compressor:
            loss = ((x * 1) @ operand.sin()).sum()
        assert compressed_in(compressor.report())["packed"] == packed
        loss.backward()


def least_decibels(ours, plain, batch, **options):
    """Of the weight matrices. A bias before a norm has no gradient but round-off."""
    found, exact = (gradients(model, batch, **options) for model in (ours, plain))
    return min(decibels(a, b) for a, b in zip(found, exact, strict=True) if b.dim() > 1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.cell = nn.Linear(64, 6), nn.Linear(64, 64)
        self.experts = nn.ModuleList(Block(64).mlp for _ in range(6))

    def forward(self, x, rounds=1):
        for _ in range(rounds):
            x = x + self.cell(x).tanh() / 8
        shares, chosen = (self.router(x) + 2 * x.new_tensor(range(6)).sin()).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if len(rows := (chosen == index).nonzero()[:, 0]):
                out.index_add_(0, rows, expert(x[rows]) * shares[rows, None])
        return out.square().mean()


def test_experts_and_loops_of_varying_length_stay_right():
    (plain, ours), choose = twins(Experts), random.Random(0)
    for _ in range(30):
        x, rounds = torch.randn(choose.randrange(100, 600), 64), choose.randrange(1, 30)
        assert 28 < least_decibels(ours, plain, x, rounds=rounds) < 70
        report = actnn.report(ours)
        assert report.bytes_after < report.bytes_before / 2


def test_layers_that_are_unfrozen_later_and_train_and_eval_in_turn():
    plain, ours = twins(ConvNet)
    for number in range(8):
        for model in (plain, ours):
            model.train(number % 3 != 1).body.requires_grad_(False)
            model.body[9 - 3 * (number // 2) :].requires_grad_(True)
        batch = plain.batch(number)
        assert 34 < least_decibels(ours, plain, batch) < 100
        assert 3 * memory(ours, batch).held < memory(plain, batch).held


@pytest.mark.parametrize("kind", [Transformer, ConvNet])
def test_the_first_step_holds_what_a_later_one_does(kind):
    model, batch = twins(kind, bits=4, adaptive=False)[1], kind.batch(0)
    actnn.compressor_of(model).freeze()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    gradients(twins(kind, bits=4)[1], batch)  # the kernels make their own tables on first use
    first, *_, later = (memory(model, batch) for _ in range(4))
    assert first == later


class Shifted(nn.Module):
    def forward(self, x):
        return x.roll(1, 0)


def python_calls(function):
    """Into actnn's own code."""
    folder, count = str(Path(actnn.__file__).parent), 0

    def note(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(folder)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_a_steady_step_runs_no_python_for_an_operator_that_packs_nothing():
    def calls(operators):
        blocks = (
            nn.Sequential(
                nn.Linear(32, 32),
                *[nn.Dropout(0.0), Shifted()] * operators,
                nn.GELU(),
                nn.Linear(32, 32),
            )
            for _ in range(4)
        )
        model = actnn.compress(nn.Sequential(*blocks))
        actnn.compressor_of(model).freeze()
        for _ in range(4):
            model(torch.randn(64, 32)).sum().backward()
        assert actnn.report(model).average_bits
        return python_calls(lambda: model(torch.randn(64, 32)).sum().backward())

    assert calls(20) == calls(1) < 1000
