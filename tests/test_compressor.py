"""The interface: options, the scope, and what a compressed model survives."""

import copy
import inspect
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from checking import decibels, same_bits
from measuring import step_memory
from torch import nn
from torch.utils.checkpoint import checkpoint

import actnn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.failure = None

    def forward(self, x, scale=1.0):
        y = self.norm(self.conv(x))
        if self.failure:
            raise self.failure
        return F.relu(y + x) * scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(8 * 30 * 30, 10))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


@pytest.fixture
def model():
    return Net()


@pytest.fixture
def batch():
    return torch.randn(8, 3, 32, 32)


def gradient(model, batch, forward=None):
    torch.manual_seed(0)
    model.zero_grad()
    (model if forward is None else forward)(batch).square().mean().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def packed_modules(model):
    return {
        row["module"]
        for row in actnn.report(model).rows
        if row["kept"] not in ("exact", "recomputed")
    }


def is_plain_pytorch():
    y = torch.randn(4096, requires_grad=True).clone().relu()
    return y.grad_fn.name() == "ReluBackward0"


def test_the_model_and_its_forward_pass_are_untouched(model, batch):
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    assert actnn.compress(model, bits=2, adaptive=False) is model
    outputs = []
    for each in (plain, model):
        torch.manual_seed(0)
        outputs.append(each(batch))
    assert same_bits(*outputs)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert (repr(model), type(model.stem)) == (repr(plain), nn.Conv2d)
    assert isinstance(model, Net)
    assert inspect.signature(model.blocks[0].forward) == inspect.signature(plain.blocks[0].forward)


def test_each_bit_halves_the_error(model, batch):
    exact = gradient(model, batch)
    quality = [
        decibels(gradient(actnn.compress(model, bits=b, adaptive=False), batch), exact)
        for b in (4, 6, 8)
    ]
    assert quality[0] > 15
    assert [quality[1] - quality[0], quality[2] - quality[1]] == pytest.approx([12, 12], abs=2)


def test_the_report_agrees_with_the_allocator(model, batch, device):
    def held():
        return step_memory(lambda: model(batch.clone()).sum(), device, requested=True).held

    gradient(model, batch)
    before = held()
    actnn.compress(model, bits=2, adaptive=False)
    gradient(model, batch)
    after, report = held(), actnn.report(model)
    assert before > 10 * after
    assert (report.bytes_before, report.bytes_after) == pytest.approx((before, after), rel=0.01)


def test_the_report_is_a_table_and_plain_data(model, batch):
    assert "Nothing has been kept" in str(
        actnn.report(actnn.compress(model, bits=3, adaptive=False))
    )
    model.head.insert(0, nn.Softsign())
    model(batch)
    report = actnn.report(model)
    first = report.rows[0]
    assert [first[key] for key in ("module", "operator", "shape", "bits")] == [
        "stem",
        "conv2d",
        (8, 3, 32, 32),
        3,
    ]
    assert first["bytes_before"] == batch.nbytes
    left = {(row["module"], row["kept"]) for row in report.rows if row["reason"] == "no rule"}
    assert left == {("head.0", "exact")}
    for word in ("blocks.1.norm", "8x8x30x30", "derived", "mask", "no rule"):
        assert word in report.table()
    model(batch)
    assert actnn.report(model).rows == report.rows  # the latest step, not the sum of all


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    model = nn.Sequential()
    model.add_module("a\x1b[2J\nb", nn.Linear(64, 8))
    actnn.compress(model)(torch.randn(64, 64))
    assert "\x1b" not in str(actnn.report(model)) + actnn.report(model).table()


@pytest.mark.parametrize(
    ("exclude", "gone"),
    [
        ("stem", {"stem"}),
        (["blocks.*.conv"], {"blocks.0.conv", "blocks.1.conv"}),
        (["head"], {"head.1", "head.2"}),
        ([nn.Dropout, "stem"], {"head.1", "stem"}),
    ],
)
def test_exclude(model, batch, exclude, gone):
    actnn.compress(model)(batch)
    everything = packed_modules(model)
    actnn.compress(model, exclude=exclude)(batch)
    assert everything - packed_modules(model) >= gone
    assert gone & {row["module"] for row in actnn.report(model).rows if row["reason"] == "excluded"}
    assert "blocks.0.norm" in packed_modules(model)


def test_excluding_everything_gives_the_exact_gradient(model, batch):
    exact = gradient(model, batch)
    assert torch.equal(
        gradient(actnn.compress(model, bits=1, adaptive=False, exclude=[Net]), batch), exact
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 0}, "bits must be from 1 to 8"),
        ({"bits": 9}, "bits must be from 1 to 8"),
        ({"bits": "four"}, "'four'"),
        ({"bitz": 4}, "bitz"),
        ({"adaptive": "no"}, "adaptive"),
        ({"exclude": ["haed"]}, "'haed' matches no module.*'head'"),
        ({"exclude": [nn.LSTM]}, "LSTM.* matches no module"),
        ({"exclude": [3]}, "names and module types"),
    ],
)
def test_bad_options_are_named_and_change_nothing(model, options, cause):
    before = [(type(each), set(vars(each))) for each in model.modules()]
    with pytest.raises((TypeError, ValueError), match=cause):
        actnn.compress(model, **options)
    assert before == [(type(each), set(vars(each))) for each in model.modules()]


def test_other_mistakes_are_named(model):
    with pytest.raises(TypeError, match="Module, not function"):
        actnn.compress(lambda x: x)
    with pytest.raises(ValueError, match="not compressed"):
        actnn.report(model)
    with pytest.raises(ValueError, match="no model in which to find 'head'"):
        actnn.Compressor(exclude=["head"])


def test_remove_restores_the_plain_model(model, batch):
    exact, before = gradient(model, batch), pickle.dumps(model.head[:2])
    assert actnn.remove(actnn.compress(actnn.compress(model))) is model
    assert (type(model), type(model.blocks[0])) == (Net, Block)
    assert torch.equal(gradient(model, batch), exact)
    assert pickle.dumps(model.head[:2]) == before


def test_the_scope_opens_at_whichever_submodule_is_called(model, batch):
    actnn.compress(model)
    model.head(model.blocks.forward(torch.randn(8, 8, 30, 30)))
    assert {"blocks.1.conv", "blocks.1", "head.2"} <= packed_modules(model)
    assert is_plain_pytorch()


def test_a_bare_layer_can_be_compressed():
    layer = actnn.compress(nn.Linear(64, 8))
    layer(torch.randn(64, 64))
    assert [row["kept"] for row in actnn.report(layer).rows] == ["packed"]


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_the_scope_closes_on_an_exception(model, batch, failure):
    actnn.compress(model).blocks[1].failure = failure
    with pytest.raises(failure), actnn.Compressor():
        model(batch)
    assert is_plain_pytorch()
    model.blocks[1].failure = None
    model(batch)
    assert "head.2" in packed_modules(model)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_nothing_changes_without_gradients(context):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    x = torch.randn(4, 32, 64)
    with context():
        expected = layer(x)  # by the fast path, which any mode would bar
        assert same_bits(actnn.compress(layer)(x), expected)
    assert not actnn.report(layer).rows
    assert actnn.compressor_of(layer).state_dict()["steps"] == 0


def test_a_frozen_transformer_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).requires_grad_(False)
    model, x = nn.Sequential(layer, nn.Linear(64, 8)).eval(), torch.randn(4, 32, 64)
    expected = model(x)
    assert same_bits(actnn.compress(model)(x), expected)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_compressed_and_independent(model, batch, clone):
    gradient(actnn.compress(model, bits=3, adaptive=False, exclude="stem"), batch)
    twin = clone(model)
    assert actnn.compressor_of(twin) is not actnn.compressor_of(model)
    assert torch.equal(gradient(twin, batch), gradient(model, batch))
    assert actnn.report(twin).rows == actnn.report(model).rows
    exact = gradient(actnn.remove(twin), batch)
    assert 10 < decibels(gradient(model, batch), exact) < 40


@pytest.mark.parametrize(
    "options", [{"dtype": torch.bfloat16}, {"memory_format": torch.channels_last}]
)
def test_a_compressed_model_can_be_moved(model, batch, options):
    actnn.compress(model).to(**options)
    assert gradient(model, batch.to(**options)).isfinite().all()
    assert "blocks.1.norm" in packed_modules(model)


def test_steps_have_fresh_noise_and_a_state_resumes_them(model, batch):
    compressor = actnn.compressor_of(actnn.compress(model, bits=2, adaptive=False))
    start = compressor.state_dict()
    first, state, second = gradient(model, batch), compressor.state_dict(), gradient(model, batch)
    assert not torch.equal(first, second)
    compressor.load_state_dict(state)
    assert torch.equal(gradient(model, batch), second)
    compressor.load_state_dict(start)
    assert torch.equal(gradient(model, batch), first)
    with pytest.raises(ValueError, match="versions 1 to 2, not 3"):
        compressor.load_state_dict({"version": 3})


def test_a_block_covers_code_outside_the_model(model, batch):
    with actnn.compressor_of(actnn.compress(model)):
        F.gelu(model(batch).repeat(64, 1))
    assert actnn.report(model).rows[-1]["operator"] == "gelu"
    assert "stem" in packed_modules(model)


def test_a_block_around_a_whole_loop_reports_one_step(model, batch):
    with actnn.Compressor(exclude=[nn.Linear]) as compressor:
        results = [(gradient(model, batch), compressor.report().rows) for _ in range(2)]
    assert not torch.equal(results[0][0], results[1][0])
    first, second = ([row | {"noise_share": 0} for row in rows] for _, rows in results)
    assert first == second
    assert "excluded" in {row["reason"] for row in results[0][1]}


def test_the_inner_of_two_compressors_decides(model, batch):
    with actnn.Compressor(bits=8, adaptive=False) as outer:
        F.gelu(actnn.compress(model, bits=2, adaptive=False)(batch).repeat(64, 1))
    widths = [
        {row["bits"] for row in actnn.report(each).rows if row["kept"] == "packed"}
        for each in (model, outer)
    ]
    assert widths == [{2}, {8}]


@pytest.mark.cpu
def test_a_scope_belongs_to_its_thread():
    seen = []
    with actnn.Compressor():
        thread = threading.Thread(target=lambda: seen.append(is_plain_pytorch()))
        thread.start()
        thread.join()
        seen.append(is_plain_pytorch())
    assert seen == [True, False]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_region_is_left_to_pytorch(model, batch, reentrant):
    def forward(x):
        return model.head(checkpoint(model.blocks, model.stem(x), use_reentrant=reentrant))

    exact = gradient(model, batch, forward)
    with actnn.compressor_of(actnn.compress(model, bits=8, adaptive=False)):
        assert decibels(gradient(model, batch, forward), exact) > 38
    assert "blocks.0.conv" not in packed_modules(model)


def test_function_transforms_are_left_to_pytorch(model, batch):
    model.eval()
    of_input = torch.func.grad(lambda x: model(x).square().mean())
    exact = of_input(batch)
    actnn.compress(model, bits=1, adaptive=False)
    assert torch.equal(of_input(batch), exact)
