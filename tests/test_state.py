"""Blocks whose Python has state or side effects, and outputs that the loss does not use."""

import gc
import weakref
from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from budgets import force
from checking import decibels, random_state
from small_models import ran_traced
from torch import nn

import actnn

LOSSES, SETTINGS, STRENGTH = [], {}, 1.0


class Block(nn.Module):
    def __init__(self, part, branches):
        super().__init__()
        self.up, self.down, self.probe = nn.Linear(16, 64), nn.Linear(64, 16), nn.Linear(16, 1)
        self.table = nn.Embedding(128, 64, max_norm=1.0)
        self.part, self.branches, self.factor = part, branches, 1.0
        self._private, self.recent = [0.0], deque([0.0], 1)

    def forward(self, x, context):
        if self.branches and x.isnan().any():
            raise ValueError("NaN")
        return x + self.down(F.gelu(self.part(self, self.up(x), context)))


class Stack(nn.ModuleList):
    def forward(self, x):
        context = SimpleNamespace(previous=0.0)
        for block in self:
            x = block(x, context)
        return x.square().mean()


def usual(model, x):
    (loss := model(x)).backward()
    return loss


def compare(part, step=usual, branches=True, floor=100, **options):
    def train(line):
        torch.manual_seed(0)
        model, found = line(Stack(Block(part, branches) for _ in range(2))), []
        LOSSES.clear()
        for _ in range(2):
            model.zero_grad()
            loss = step(model, torch.randn(128, 16))
            grads = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
            weights = [x.detach().clone() for x in model.parameters()]
            found.append((torch.cat(grads), [loss, *weights, *random_state()]))
        return model, found

    expected = train(lambda x: x)[1]
    model, found = train(
        partial(actnn.compress, **options or {"max_noise": 0, "peak_budget": "1GB"})
    )
    for ours, plain in zip(found, expected, strict=True):
        assert decibels(ours[0], plain[0]) > floor
        assert all(map(torch.equal, ours[1], plain[1]))
    return model


def nothing(block, h, context):
    return h


def with_other_weights(model, x):
    weights = {name: 1.5 * each for name, each in model.named_parameters()}
    return usual(partial(torch.func.functional_call, model, weights), x)


def with_a_hook_for_a_while(model, x):
    shift = torch.randn(64)
    with model[1].up.register_forward_hook(lambda _, __, y: y + shift):
        loss = model(x)
    loss.backward()
    return loss


def with_a_hook_that_collects(model, x):
    seen = []
    with model[1].up.register_forward_hook(lambda _, __, y: seen.append(y.detach().sum())):
        return usual(model, x) + sum(seen)


def through_an_argument(block, h, context):
    context.previous = h = h + context.previous
    return h


def in_a_new_attribute(block, h, context):
    out, block.memory = h + getattr(block, "memory", 0), h.detach()
    return out


def in_containers(block, h, context):
    out, block._private[0] = h + block._private[0] - block.recent[0] / 2, h.detach()
    block.recent.append(h.detach())
    return out


def register_a_loss(block, h, context):
    LOSSES.append(h.square().mean())
    return h


def with_registered_losses(model, x):
    loss = model(x) + sum(LOSSES)
    LOSSES.clear()
    loss.backward()
    return loss


def by_settings(block, h, context):
    return (torch.sin if SETTINGS["is_on"] else torch.cos)(h + SETTINGS["shift"])


def with_two_settings(model, x):
    loss = 0
    for is_on in (True, False):
        SETTINGS.update(is_on=is_on, shift=torch.randn(64))
        loss = loss + model(x)
    loss.backward()
    return loss


def normalize_the_weight(block, h, context):
    with torch.no_grad():
        block.down.weight.copy_(F.normalize(block.down.weight))
    return h + block.table(torch.arange(128))


@pytest.mark.parametrize(
    ("part", "step"),
    [
        (nothing, with_other_weights),
        (nothing, with_a_hook_for_a_while),
        (nothing, with_a_hook_that_collects),
        (through_an_argument, usual),
        (in_a_new_attribute, usual),
        (in_containers, usual),
        (register_a_loss, with_registered_losses),
        (by_settings, with_two_settings),
        (normalize_the_weight, usual),
    ],
)
def test_a_checkpointed_block_sees_what_its_first_run_saw(part, step, monkeypatch):
    force(monkeypatch, "checkpointed")
    assert "recomputed" in actnn.report(compare(part, step)).table()


def test_a_flag_that_cannot_be_put_back_names_the_block(monkeypatch):
    force(monkeypatch, "checkpointed")
    flags = iter([True, True])

    def part(_, h, __):
        return h.sin() if next(flags, False) else h.cos()

    model = actnn.compress(Stack(Block(part, True) for _ in range(2)), peak_budget="1GB")
    with pytest.raises(RuntimeError, match=r"a number or a flag that '1' reads has changed"):
        usual(model, torch.randn(128, 16))


def test_what_a_checkpointed_block_stores_does_not_keep_earlier_steps_alive(monkeypatch):
    def part(block, h, context):
        block.statistics = {"size": [h.square().mean()]}
        return h

    force(monkeypatch, "checkpointed")
    model = actnn.compress(Stack(Block(part, True) for _ in range(2)), peak_budget="1GB")
    batches = []
    for _ in range(4):
        usual(model, x := torch.randn(128, 16))
        batches.append(weakref.ref(x.untyped_storage()))
    gc.collect()
    assert [each() is None for each in batches[:2]] == [True, True]


def test_a_lazy_module_is_not_built_twice():
    found = []
    for line in (lambda x: x, partial(actnn.compress, max_noise=0, peak_budget="1GB")):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.LazyLinear(64), nn.Dropout(), nn.GELU()) for _ in range(3)]
        line(model := nn.Sequential(*blocks))(torch.randn(128, 64)).sum().backward()
        found.append(model[0][0].weight.grad)
    assert decibels(*found) > 100


def log_an_entropy(block, h, context):
    p = h.masked_fill(torch.ones(128, 64).triu(1).bool(), -torch.inf).softmax(-1)
    block.logged = -(p * p.log()).nansum(-1).mean()
    return p * h


def log_a_length(block, h, context):
    h = h * (torch.arange(128) < 100)[:, None]
    block.logged = h.square().mean(-1).sqrt()
    return h


@pytest.mark.parametrize(
    ("floor", "options"), [(100, {}), (100, {"max_noise": 0}), (15, {"bits": 4})]
)
@pytest.mark.parametrize("part", [log_an_entropy, log_a_length])
def test_an_output_that_is_only_logged_adds_no_nan(part, floor, options):
    assert ran_traced(compare(part, branches=False, floor=floor, **options))


def test_the_same_block_serves_steps_that_do_use_that_output():
    def part(block, h, context):
        block.extra = h.square().mean(-1).sqrt()
        return h

    def step(model, x):
        usual(model, x)
        model(x)
        sum(block.extra.mean() for block in model).backward()
        return usual(lambda x: model(x) + model[0].extra.mean(), x)

    assert ran_traced(compare(part, step, branches=False))


def test_a_probe_inside_a_block_may_have_a_backward_pass_of_its_own():
    def part(block, h, context):
        block.guess = block.probe(h.detach()[:, :16])
        return h

    def step(model, x):
        loss = usual(model, x)
        sum(block.guess.square().mean() for block in model).backward()
        return loss

    compare(part, step, branches=False)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -STRENGTH * grad


class Jittered(Reversed):
    @staticmethod
    def backward(ctx, grad):
        return grad + 1e-3 * torch.randn_like(grad)


def hooked(block, h, context):
    h.register_hook(lambda grad: grad * block.factor)
    return h


@pytest.mark.parametrize("part", [hooked, lambda _, h, __: Reversed.apply(h)])
def test_backward_reads_a_factor_that_is_set_after_the_forward_pass(part, monkeypatch):
    def step(model, x):
        def set_to(factor):
            monkeypatch.setitem(globals(), "STRENGTH", factor)
            model[0].factor = factor

        set_to(1.0)
        loss = model(x)
        set_to(0.1)
        loss.backward()
        return loss

    compare(part, step, branches=False)


def test_measuring_the_noise_does_not_repeat_a_draw_in_backward():
    def part(_, h, __):
        return Jittered.apply(h)

    assert ran_traced(compare(part, branches=False, floor=15, bits=4))
