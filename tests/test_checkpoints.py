"""torch.utils.checkpoint of every kind, beside actnn."""

import copy
import warnings
from functools import partial

import pytest
import torch
from checking import activation, decibels
from measuring import step_memory
from small_models import Block, Transformer, memory, twins, whole_gradient
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import actnn

pytestmark = pytest.mark.filterwarnings("ignore:most of this model's blocks")
modern = partial(checkpoint, use_reentrant=False)
reentrant = partial(checkpoint, use_reentrant=True)
keeps_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
KINDS = {
    "reentrant": reentrant,
    "non-reentrant": modern,
    "selective": partial(modern, context_fn=keeps_products),
    "by keyword": lambda block, x: modern(block, x=x),
    "bound by partial": lambda block, x: modern(partial(block, x=x)),
    "nested": lambda block, x: modern(lambda y: modern(block, y) * 1.5, x),
    "reentrant around another": lambda block, x: reentrant(lambda y: modern(block, y), x),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
both_kinds = pytest.mark.parametrize("run", [reentrant, modern])


def checkpointed(kind, depth=3, **options):
    pair = twins(partial(Transformer, depth=depth), **options)
    for model in pair:
        model.call = KINDS[kind]
    return pair


@every_kind
def test_checkpoints_inside_the_scope_cost_no_memory(kind):
    plain, ours = checkpointed(kind)
    batch = plain.batch(0)
    assert decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) > 38
    for _ in range(16):  # until then the controller sketches each gradient, in 1 KB
        whole_gradient(ours, batch)
    alone, both = memory(plain, batch), memory(ours, batch)
    assert both.held < alone.held
    assert both.peak <= alone.peak


def test_a_checkpoint_inside_a_block_is_honoured():
    class Saving(Block):
        def forward(self, x):
            return modern(super().forward, x)

    plain = Transformer(depth=0)
    plain.blocks.extend(Saving(64) for _ in range(6))
    ours, batch = actnn.compress(copy.deepcopy(plain), bits=8, adaptive=False), plain.batch(0)
    assert decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) > 38
    assert memory(ours, batch).held < memory(plain, batch).held


@both_kinds
def test_hooks_that_bear_one_call_only_are_called_once_in_a_measured_step(run):
    (plain, ours), away = twins(), {}

    def send(x):
        away[key := object()] = x.detach()
        return key

    ours.call = lambda block, x: run(block, x) if block is ours.blocks[1] else block(x)
    with torch.autograd.graph.saved_tensors_hooks(send, away.pop):
        loss = ours(batch := plain.batch(0))
    loss.backward()
    found = torch.cat([p.grad.flatten() for p in ours.parameters()])
    assert 36 < decibels(found, whole_gradient(plain, batch)) < 70


@both_kinds
def test_a_checkpoint_around_the_scope_is_exact(run):
    plain = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    ours, x = actnn.compress(copy.deepcopy(plain)), activation(256, 64)
    for model in (plain, ours):
        run(model, x).square().sum().backward()
    assert torch.equal(ours[0].weight.grad, plain[0].weight.grad)
    alone, both = (step_memory(lambda m=m: run(m, x).sum(), x.device) for m in (plain, ours))
    assert both.held <= alone.held


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_mostly_checkpointed_model_is_told_once_of_both_ways_on(kind):
    def messages(model):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                whole_gradient(model, model.batch(0))
        return [str(each.message) for each in caught]

    (message,) = messages(checkpointed(kind)[1])
    assert "peak_budget" in message
    assert "activation_checkpointing=False" in message
    _, one_block = checkpointed(kind)
    one_block.call = lambda block, x: (
        KINDS[kind](block, x) if block is one_block.blocks[1] else block(x)
    )
    assert not messages(one_block)
