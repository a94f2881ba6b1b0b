"""torch.utils.checkpoint of every kind, beside actnn and with its inputs packed."""

import copy
import gc
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from checking import activation, decibels, weight
from measuring import step_memory
from small_models import ConvNet, Transformer, memory, settled, true_noise, twins, whole_gradient
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint, create_selective_checkpoint_contexts

import actnn

pytestmark = pytest.mark.filterwarnings("ignore:most of this model's layers")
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


@both_kinds
def test_a_checkpoint_around_the_scope_is_exact(run):
    plain = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    ours, x = actnn.compress(copy.deepcopy(plain)), activation(256, 64)
    for model in (plain, ours):
        run(model, x).square().sum().backward()
    assert torch.equal(ours[0].weight.grad, plain[0].weight.grad)
    alone, both = (step_memory(lambda m=m: run(m, x).sum(), x.device) for m in (plain, ours))
    assert both.held <= alone.held


@both_kinds
def test_what_a_checkpoint_keeps_is_not_also_packed(run):
    x, w = activation(256, 64), weight(64, 64)

    def loss():
        y = F.linear(x, w).relu()
        return F.linear(y, w).sum() + run(torch.sin, y).sum()

    alone = step_memory(loss, x.device, requested=True).held
    with (compressor := actnn.Compressor()):
        assert step_memory(loss, x.device, requested=True).held <= alone + 64
    assert "a checkpoint's input" in str(compressor.report())


@every_kind
def test_packed_inputs(kind):
    plain, ours = checkpointed(kind, depth=6, pack_checkpoints=True)
    _, unpacked = checkpointed(kind, depth=6)
    batch = plain.batch(0)
    for _ in range(3):  # the first two are measured
        assert decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) > 36
        whole_gradient(unpacked, batch)
    assert torch.equal(ours(batch), plain(batch))
    inputs = 6 * batch.numel() * 64 * 4
    assert memory(unpacked, batch).held - memory(ours, batch).held > 0.7 * inputs


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_inputs_are_packed_as_the_forward_pass_goes(kind):
    plain, ours = checkpointed(kind, depth=40, bits=4, pack_checkpoints=True)
    batch = plain.batch(0, 16)
    for model in (plain, ours, ours):
        whole_gradient(model, batch)
    plain.zero_grad(set_to_none=False), ours.zero_grad(set_to_none=False)
    assert memory(ours, batch).peak < 0.6 * memory(plain, batch).peak


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_the_controller_holds_packed_inputs_to_max_noise(kind):
    plain, ours = checkpointed(kind)
    settled(ours, max_noise=1e-3, pack_checkpoints=True)
    noise, report = true_noise(ours, plain)[0], actnn.report(ours)
    rows = [row for row in report.rows if row["operator"] == "checkpoint"]
    assert noise < 1.5e-3
    assert noise / 3 < report.noise < 3 * noise
    assert len(rows) == 3
    assert all(row["kept"] == "packed" and row["noise_share"] for row in rows)


def test_recomputed_relus_get_the_width_that_their_signs_need():
    plain, ours = twins(ConvNet)
    for model in (plain, ours):
        model.body.forward = partial(
            lambda body, x: modern(nn.Sequential(*body[1:]), body[0](x)), list(model.body)
        )
    settled(ours, steps=18, max_noise=0.02, pack_checkpoints=True)
    assert true_noise(ours, plain)[0] < 0.03


def test_a_budget_covers_packed_inputs():
    plain, ours = checkpointed(
        "non-reentrant", 12, activation_budget=250_000, pack_checkpoints=True
    )
    batch = plain.batch(0)
    for _ in range(2):
        whole_gradient(ours, batch)
    # Each checkpoint also keeps the state of the random generator.
    assert memory(ours, batch).held - 12 * torch.get_rng_state().nbytes < 250_000


def test_one_tensor_in_several_places_stays_one():
    attention, x = nn.MultiheadAttention(64, 4), activation(32, 8, 64)

    def gradient():
        y = x * 2
        out = modern(attention, y, y, value=y, need_weights=False)[0]
        return torch.autograd.grad(out.square().sum(), x)[0]

    exact = gradient()
    with actnn.Compressor(bits=8, pack_checkpoints=True):
        assert 35 < decibels(gradient(), exact) < 80


@pytest.mark.parametrize("by_keyword", [False, True])
def test_second_order_through_packed_inputs(by_keyword):
    x, w = activation(256, 64), weight(64, 64)

    def block(y):
        return F.linear(y, w).tanh()

    def gradient():
        out = modern(block, y=x.sin()) if by_keyword else modern(block, x.sin())
        first = torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]
        return torch.autograd.grad(first.square().sum(), x)[0]

    exact = gradient()
    with actnn.Compressor(bits=8, pack_checkpoints=True):
        assert 32 < decibels(gradient(), exact) < 80


@pytest.mark.parametrize(
    ("run", "routing"), [(modern, "shape"), (modern, "branch"), (reentrant, "branch")]
)
def test_routing_that_changes_is_an_error_that_names_the_option(run, routing):
    x, a, b = activation(256, 64), weight(64, 64), weight(64, 64)
    total = (x.detach() * 2).sum()

    def block(y):
        if routing == "branch":
            return F.linear(y, a if y.sum() == total else b)
        return F.linear(y[y[:, 0].abs() < 1], a)

    with actnn.Compressor(bits=1, adaptive=False, pack_checkpoints=True):
        loss = run(block, x * 2).sum()
    with pytest.raises(CheckpointError, match=r"pack_checkpoints=True.*routing"):
        loss.backward()


@both_kinds
@pytest.mark.parametrize("is_made_outside", [False, True])
def test_a_mask_that_one_checkpoint_hands_to_the_next_stays_exact(run, is_made_outside):
    scores, hidden = activation(8, 32, 32), torch.rand(8, 32, 32) < 0.3
    outside = hidden * -1e9

    def gradient():
        biased = run(lambda s: s + (outside if is_made_outside else hidden * -1e9), scores * 1)
        run(lambda s: s.softmax(-1).square().sum(), biased).backward()

    gradient()
    exact, scores.grad = scores.grad, None
    with actnn.Compressor(bits=8, pack_checkpoints=True):
        gradient()
    assert decibels(scores.grad, exact) > 100


@every_kind
def test_packed_inputs_need_no_collector(kind):
    _, ours = checkpointed(kind, pack_checkpoints=True)
    gc.disable()
    try:
        loss = ours(ours.batch(0))
        assert actnn.report(ours).bytes_live
        del loss
        assert actnn.report(ours).bytes_live == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_mostly_checkpointed_model_is_told_once_of_both_ways_on(kind):
    def messages(model):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                whole_gradient(model, model.batch(0))
        return [str(each.message) for each in caught]

    (message,) = messages(checkpointed(kind)[1])
    assert "turn checkpointing off" in message
    assert "pack_checkpoints=True" in message
    assert not messages(checkpointed(kind, pack_checkpoints=True)[1])
    _, one_block = checkpointed(kind)
    one_block.call = lambda block, x: (
        KINDS[kind](block, x) if block is one_block.blocks[1] else block(x)
    )
    assert not messages(one_block)


def test_inputs_that_the_users_hooks_have_taken_are_left_there():
    plain, ours = checkpointed("non-reentrant", pack_checkpoints=True)
    batch = plain.batch(0)
    with torch.autograd.graph.save_on_cpu():
        found = whole_gradient(ours, batch)
    assert decibels(found, whole_gradient(plain, batch)) > 38
    assert all(row["operator"] != "checkpoint" for row in actnn.report(ours).rows)
