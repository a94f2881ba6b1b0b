"""torch.compile. Most tests use `aot_eager`, which derives the same graphs but builds no code."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from budgets import BATCH, budgeted
from checking import activation, decibels, run, weight
from operator_cases import CASES
from small_models import (
    Block,
    ConvNet,
    Transformer,
    gradients,
    memory,
    ran_traced,
    settled,
    true_noise,
    twins,
    whole_gradient,
)
from test_random_graphs import random_graph
from torch import nn
from torch.utils.checkpoint import checkpoint

import actnn

pytestmark = pytest.mark.usefixtures("counter")
OneBlock = partial(Transformer, depth=1)


def check_training(plain, ours, run=None, steps=3, saves=4.5, unreported=0):
    run = ours if run is None else run
    for number in range(steps):
        batch = plain.batch(number)
        ours.zero_grad()
        run(batch).backward()
        found = torch.cat([p.grad.flatten() for p in ours.parameters()])
        assert 36 < decibels(found, whole_gradient(plain, batch)) < 70
    assert ran_traced(ours)
    held = memory(run, batch).held
    assert saves * held < memory(plain, batch).held
    assert held - unreported == pytest.approx(actnn.report(ours).bytes_after, rel=0.1)


class Mixed(ConvNet):
    """One of each kind that the compiler must fuse around. Each kernel takes a second to build."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*self.body[:4], nn.LayerNorm(24), nn.GELU(), self.body[6])


@pytest.mark.usefixtures("inductor")
@pytest.mark.slow
def test_with_inductor():
    plain, ours = twins(Mixed)
    check_training(plain, ours, torch.compile(ours, fullgraph=True), saves=4)


@pytest.mark.parametrize("order", ["compress first", "compile first", "in a function"])
def test_the_whole_model_has_no_graph_break(order, counter):
    plain = ConvNet()
    ours, options = copy.deepcopy(plain), {"bits": 8, "adaptive": False}
    compile = partial(torch.compile, backend=counter, fullgraph=True)
    if order == "compile first":
        compiled = actnn.compress(compile(ours), **options)
    else:
        actnn.compress(ours, **options)
        compiled = compile(ours if order == "compress first" else lambda x: ours(x) * 1)
    check_training(plain, ours, compiled)
    assert counter.frame_count <= 3  # for its two segments, and its head
    assert actnn.report(ours).rows[0]["module"] == "body.0"


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_bare_compressor_outside_or_inside_the_graph(is_inside, counter):
    if is_inside and torch.__version__ < "2.14":
        pytest.skip("this Dynamo cannot enter a context manager that was made outside the graph")
    plain, compressor = ConvNet(), actnn.Compressor(bits=8, adaptive=False)
    inner = plain if is_inside else torch.compile(plain, backend=counter, fullgraph=True)

    def loss(batch):
        with compressor:
            return inner(batch)

    loss = torch.compile(loss, backend=counter, fullgraph=True) if is_inside else loss
    batch = plain.batch(0)
    for _ in range(3):
        found = torch.autograd.grad(loss(batch), plain.body[3].weight)[0]
    assert 36 < decibels(found, torch.autograd.grad(plain(batch), plain.body[3].weight)[0]) < 70
    assert ran_traced(compressor)
    assert 4.5 * memory(loss, batch).held < memory(plain, batch).held
    assert counter.frame_count == 1


def test_blocks_share_one_graph_and_the_controller_keeps_choosing(counter):
    plain, ours = twins()
    for block in ours.blocks:
        block.compile(backend=counter, fullgraph=True)
    settled(ours, steps=18, max_noise=0.05)
    noise, report = true_noise(ours, plain)[0], actnn.report(ours)
    assert ran_traced(ours)
    assert counter.frame_count == 1
    assert noise < 0.075
    assert noise / 2 < report.noise < 2 * noise
    packed = [row for row in report.rows if row["kept"] == "packed"]
    assert len({row["bits"] for row in packed if "blocks" in row["module"]}) > 1
    assert {f"blocks.{index}.mlp.1" for index in range(3)} <= {row["module"] for row in packed}
    assert 7 * memory(ours, plain.batch(0)).held < memory(plain, plain.batch(0)).held


def test_dynamic_shapes_and_fresh_noise(counter):
    plain, ours = twins(OneBlock)
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    compiled(plain.batch(0, 9, 35))
    compilations = counter.frame_count  # Dynamo starts again once it has seen what floats are for
    for number in range(6):
        batch = plain.batch(number, 8 + number, 36 + 5 * number)
        found = whole_gradient(compiled, batch)
        assert 36 < decibels(found, whole_gradient(plain, batch)) < 70
    assert 33 < decibels(found, whole_gradient(compiled, batch)) < 70
    assert 4 * memory(compiled, batch).held < memory(plain, batch).held
    assert ran_traced(ours)
    assert counter.frame_count == compilations


def test_the_users_graph_breaks(counter):
    class Broken(ConvNet):
        def forward(self, images):
            x = self.body[:6](images.clone())
            torch._dynamo.graph_break()
            return self.head(self.body[6:](x).mean((2, 3))).square().mean()

    plain, ours = twins(Broken)
    check_training(plain, ours, torch.compile(ours, backend=counter))
    assert counter.frame_count == 2


def test_the_compilers_stand_ins_are_not_counted(counter):
    plain, ours = twins(OneBlock)
    ours.blocks[0].mlp.compile(backend=counter, dynamic=True)
    batch = plain.batch(0)
    assert 36 < decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) < 70
    assert [row for row in actnn.report(ours).rows if row["reason"] == "a subclass"] == []


def test_backward_inside_a_compiled_step_compiles_nothing_of_ours(counter):
    plain, ours = twins(ConvNet)
    step = torch.compile(lambda x: ours(x).backward(), backend=counter)
    for _ in range(3):
        ours.zero_grad()
        step(plain.batch(0))
    found = torch.cat([p.grad.flatten() for p in ours.parameters()])
    assert 36 < decibels(found, whole_gradient(plain, plain.batch(0))) < 70
    assert counter.frame_count <= 3  # for its two segments, and its head


def test_an_exclusion_holds_in_a_shared_graph(counter):
    plain, ours = twins(partial(Transformer, depth=2), exclude="blocks.1.mlp.1")
    for block in ours.blocks:
        block.compile(backend=counter, fullgraph=True)
    check_training(plain, ours, saves=2)
    modules = {row["module"] for row in actnn.report(ours).rows if row["kept"] == "packed"}
    assert {"blocks.0.mlp.1", "blocks.1.mlp.1"} & modules == {"blocks.0.mlp.1"}


@pytest.mark.filterwarnings("ignore:most of this model's blocks", "ignore:actnn has compressed")
@pytest.mark.parametrize("where", ["around", "inside"])
def test_with_checkpoints(where, counter):
    plain, ours = twins(OneBlock)
    for model in (plain, ours):
        model.call = partial(checkpoint, use_reentrant=False)
    (ours.blocks[0] if where == "around" else ours).compile(backend=counter, fullgraph=True)
    batch = plain.batch(0)
    for _ in range(3):
        assert decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) > 36
    assert memory(ours, batch).held < memory(plain, batch).held
    assert any("checkpoint" in graph.code for graph in counter.graphs) == (where == "inside")


@pytest.mark.filterwarnings("ignore:most of this model's blocks")
@pytest.mark.parametrize("checkpointed", [0, 1])
def test_alike_blocks_of_which_one_is_checkpointed(checkpointed, counter):
    plain, ours = twins(partial(Transformer, depth=2))
    ours.call = lambda block, x: (
        checkpoint(block, x, use_reentrant=False)
        if block is ours.blocks[checkpointed]
        else block(x)
    )
    for block in ours.blocks:
        block.compile(backend=counter, fullgraph=True)
    check_training(plain, ours, unreported=8 * 32 * 64 * 4)  # the checkpoint's input


def test_a_write_through_data():
    def straight_through(x, w):
        h = F.layer_norm(x, [64])
        h.data.sign_()
        return F.linear(h, w)

    check_compiled(straight_through, [activation(128, 64), weight(64, 64)], floor=36)


def test_a_graph_that_was_compiled_without_a_mask_and_then_gets_one():
    hidden, compressor = torch.rand(8, 32, 32) < 0.3, actnn.Compressor(bits=8, adaptive=False)
    x, temperature = activation(8, 32, 32), weight(8, 1, 1)

    def sharpness(scores):
        return (scores * temperature.exp()).softmax(-1).square().sum()

    def gradient(function):
        loss = function(x * 1) + function(x.masked_fill(hidden, -1e9))
        return torch.autograd.grad(loss, temperature)[0]

    exact, compiled = gradient(sharpness), torch.compile(sharpness, backend="aot_eager")
    for _ in range(4):
        with compressor:
            assert decibels(gradient(compiled), exact) > 30


def check_compiled(function, inputs, floor):
    compressor = actnn.Compressor(bits=8, adaptive=False)
    compiled = torch.compile(
        lambda *xs: function(
            *(x * 1 if type(x) is torch.Tensor and x.requires_grad else x for x in xs)
        ),
        backend="aot_eager",
        fullgraph=True,
    )
    for _ in range(3):
        ours = run(compiled, inputs, compressor)
    plain = run(function, inputs, nullcontext())
    assert decibels(ours.output, plain.output) > 100
    assert min(map(decibels, ours.gradients, plain.gradients)) >= min(floor, 100)
    assert floor > 100 or ran_traced(compressor)


# Dynamo cannot trace the first two; compiled dropout draws other numbers.
TRACEABLE = [
    n
    for n in CASES
    if "traced" in CASES[n].paths and not any(w in n for w in ("sparse", "experts", "dropout"))
]


@pytest.mark.parametrize("name", TRACEABLE[::19])
def test_an_operator(name):
    function, inputs, floor, *_ = CASES[name]
    check_compiled(function, inputs(), floor)


@pytest.mark.parametrize("seed", range(2))
def test_a_random_graph(seed):
    inputs = activation(4, 24, 24, 24), weight(24, 24)
    check_compiled(random_graph(seed, has_dropout=False), inputs, floor=26)


def test_dropout_keeps_the_mask_of_its_own_forward_pass():
    x, w, compressor = activation(256, 64), weight(64, 64), actnn.Compressor(bits=8, adaptive=False)
    compiled = torch.compile(
        lambda x: ((y := F.dropout(x * 2)), F.linear(y, w)), backend="aot_eager"
    )
    for _ in range(3):
        with compressor:
            dropped, out = compiled(x)
        grad_x, grad_w = torch.autograd.grad(out.sum(), (x, w))
    assert ran_traced(compressor)
    assert torch.equal(grad_x != 0, dropped != 0)
    assert decibels(grad_w[0], dropped.sum(0)) > 35


def test_inputs_that_overlap_only_while_compiling():
    w, compressor = weight(64, 64), actnn.Compressor(bits=8, adaptive=False)
    compiled = torch.compile(
        lambda a, b: F.linear(a, w) * F.linear(b, w).detach() + F.linear(b, w), backend="aot_eager"
    )
    x = activation(128, 64) * 1
    for a, b in [(x, x[:])] * 3 + [(x, activation(128, 64) * 1)]:
        with compressor:
            found = torch.autograd.grad(compiled(a, b).sum(), w)[0]
    exact = torch.autograd.grad(
        (F.linear(a, w) * F.linear(b, w).detach() + F.linear(b, w)).sum(), w
    )
    assert ran_traced(compressor)
    assert 35 < decibels(found, exact[0]) < 70


def test_a_mask_that_crosses_a_graphs_edge_stays_exact():
    hidden, compressor = torch.rand(8, 32, 32) < 0.3, actnn.Compressor(bits=8, adaptive=False)
    x, w, temperature = activation(8, 32, 32), weight(32, 32), weight(8, 1, 1)
    steps = (
        lambda x: F.linear(x * 1, w).masked_fill(hidden, -1e9),
        lambda scores: (scores * temperature.exp()).softmax(-1).square().sum(),
    )
    first, second = (torch.compile(each, backend="aot_eager") for each in steps)
    exact = torch.autograd.grad(steps[1](steps[0](x)), temperature)[0]
    for _ in range(3):
        with compressor:
            found = torch.autograd.grad(second(first(x)), temperature)[0]
        assert decibels(found, exact) > 30


def test_a_copy_of_a_compiled_model_has_its_own_controller(counter):
    plain, ours = twins(ConvNet)
    check_training(plain, ours, torch.compile(ours, backend=counter))
    other = pickle.loads(pickle.dumps(ours))
    steps = actnn.compressor_of(ours).state_dict()["steps"]
    check_training(plain, other, torch.compile(other, backend=counter))
    assert actnn.compressor_of(ours).state_dict()["steps"] == steps


@pytest.mark.parametrize("strict", [False, True])
def test_export_sees_the_plain_model(strict):
    models, batch = twins(ConvNet), ConvNet.batch(0)
    with actnn.compressor_of(models[1]) if not strict else nullcontext():
        graphs = [torch.export.export(m, (batch,), strict=strict).graph for m in models]
    plain, ours = ([node.target for node in g.nodes if node.op != "placeholder"] for g in graphs)
    assert ours == plain


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_sees_the_plain_model(dynamo, tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    operators = []
    for model in twins(
        lambda: nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)).eval()
    ):
        torch.onnx.export(model, (torch.randn(64, 64),), tmp_path / "model.onnx", dynamo=dynamo)
        operators.append([node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node])
    assert operators[0] == operators[1]


@pytest.mark.parametrize(
    ("share", "options", "floor", "is_whole"),
    [(0.3, {"bits": 6, "adaptive": False}, 20, True), (0.35, {"max_noise": 0}, 100, False)],
)
def test_a_peak_budget_holds(share, options, floor, is_whole, counter):
    plain = Transformer(depth=6)
    exact = whole_gradient(plain, BATCH(0))
    model = budgeted(plain, limit := round(share * memory(plain, BATCH(0)).peak), **options)
    for module in [model] if is_whole else model.blocks:
        module.compile(backend=counter, fullgraph=True)
    assert max(memory(model, BATCH(number)).peak for number in range(5)) <= limit
    assert ran_traced(model)
    assert decibels(whole_gradient(model, BATCH(0)), exact) > floor


def test_lazy_logits(counter):
    plain = OneBlock()
    plain.head = nn.Linear(64, 16000)
    ours = actnn.compress(copy.deepcopy(plain), bits=8, adaptive=False, lazy_logits=True)
    ours.compile(backend=counter, fullgraph=True)
    assert 30 < decibels(whole_gradient(ours, BATCH(0)), whole_gradient(plain, BATCH(0))) < 70
    assert ran_traced(ours)
    assert memory(ours, BATCH(0)).peak < 4 * 16000 * BATCH(0).numel()


def test_tracing_blocks_leaves_dynamos_settings_and_caches_alone(counter):
    from torch._dynamo import config, eval_frame

    settings = config.get_config_copy()
    _, ours = twins(partial(Transformer, width=48, depth=2))
    gradients(ours, ours.batch(0))
    assert ran_traced(ours)
    assert config.get_config_copy() == settings
    assert not eval_frame._debug_get_cache_entry_list(Block.forward.__code__)
