"""Values far outside the usual range give PyTorch's gradient, finite or not."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from checking import activation, as_activation, as_block, check_exact, decibels, weight
from torch import nn

import actnn
from actnn.noise.schedule import MeasuringSchedule
from actnn.rules.hazards import Suspicion
from actnn.runtime.step import Settings, Step

SATURATING = [torch.tanh, torch.sigmoid, F.elu, F.softplus]


@pytest.fixture(params=["read freely", "as on an accelerator"], autouse=True)
def reading(request, monkeypatch):
    if request.param != "read freely":
        monkeypatch.setattr(Settings, "is_accelerated", lambda *_: True)


def both(function, x, *weights, traced=False):
    """Our gradients and PyTorch's."""
    compressor, found = actnn.Compressor(bits=8, adaptive=False), []
    function = as_block(function) if traced else function
    for scope in (compressor, nullcontext()):
        with scope:
            out = function(*map(as_activation, (x, *weights)))
        grad = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out.dtype)
        found.append(torch.autograd.grad(out, (x, *weights), grad))
    assert compressor._controller.usage.entries
    return zip(*found, strict=True)


def assert_agree(found, exact, floor=30):
    finite = exact.isfinite()
    assert torch.equal(found.isfinite(), finite)
    assert decibels(found[finite], exact[finite]) > floor


@pytest.mark.parametrize("value", [math.inf, -math.inf])
@pytest.mark.parametrize("function", SATURATING)
def test_an_infinity_before_a_function_that_saturates(function, value, traced):
    x = activation(64, 64)
    x.data[3, 5] = value
    for found, exact in both(function, x, traced=traced):
        assert_agree(found, exact)


@pytest.mark.parametrize("value", [65504, -65504, -900])
@pytest.mark.parametrize("function", [F.gelu, F.silu, torch.tanh, F.mish])
def test_a_float16_outlier_spares_its_neighbours(function, value, traced):
    x, w = activation(64, 64, dtype=torch.float16), weight(8, 64, dtype=torch.float16)
    x.data[3, 5] = value
    (found, exact), of_weight = both(
        lambda x, w: F.linear(function(x), w) / 64, x, w, traced=traced
    )
    assert_agree(found[3], exact[3], floor=26)
    assert_agree(*of_weight)


@pytest.mark.parametrize("shape", [(256, 64), (8, 8, 6, 64)])
@pytest.mark.parametrize(
    ("function", "value"),
    [(F.gelu, -6e4), (F.silu, -900), (torch.tanh, math.inf), (F.softplus, -math.inf)],
)
def test_the_kernel_handles_an_outlier_in_a_step_that_runs_no_test(
    function, value, shape, traced, monkeypatch
):
    monkeypatch.setattr(Step, "runs_checks", lambda *_: False)
    x, w = activation(*shape), weight(8, 64)
    x.data.view(-1)[5] = value
    for found, exact in both(lambda x, w: F.linear(function(x), w), x, w, traced=traced):
        assert_agree(found, exact)


@pytest.mark.parametrize("first", ["curve", "product"])
def test_another_reader_still_sees_what_lies_beyond_a_curves_bounds(first, traced):
    def function(x, w):
        parts = [lambda: F.gelu(x), lambda: F.linear(x, w)][:: 1 if first == "curve" else -1]
        return parts[0]() + parts[1]()

    _, (found, exact) = both(function, activation(64, 64, scale=50), weight(64, 64), traced=traced)
    assert_agree(found, exact)


@pytest.mark.parametrize("size", [1e17, 1e19, 1e25])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, [64]),
        lambda x: F.rms_norm(x, [64]),
        lambda x: F.group_norm(x, 2),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_a_norm_whose_variance_overflows(norm, size):
    x, w = activation(64, 64, scale=size), weight(8, 64)
    _, (found, exact) = both(lambda x, w: F.linear(norm(x), w), x, w)
    most = 0.03 * exact.nan_to_num().abs().max().item() + 1e-6
    torch.testing.assert_close(found, exact, rtol=0, atol=most, equal_nan=True)


def by_hand(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, by_hand])
def test_large_scores_keep_their_precision(attend, traced):
    inputs = [activation(4, 2, 32, 16, scale=scale) for scale in (8, 8, 1)]
    for found, exact in both(lambda *xs: attend(*xs) * F.gelu(xs[2] + 1), *inputs, traced=traced):
        assert_agree(found, exact)


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, by_hand])
def test_a_few_large_tokens_are_enough(attend):
    sizes = torch.ones(64, 1)
    sizes[1:8] = 30
    inputs = (activation(4, 2, 64, 16) for _ in range(3))
    for found, exact in both(
        lambda q, k, v: attend(q * sizes, k * sizes, v * 2), *inputs, traced=True
    ):
        assert_agree(found, exact, floor=36)


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (lambda x: F.layer_norm(x, [1]), (2048, 1)),
        (lambda x: F.rms_norm(x, [1]), (2048, 1)),
        (lambda x: F.group_norm(x, 32), (32, 64)),
        (lambda x: F.batch_norm(x, None, None, training=True), (2, 1024)),
    ],
)
@pytest.mark.filterwarnings("ignore:actnn has compressed nothing")
def test_a_norm_of_one_or_two_elements(norm, shape, traced):
    check_exact(norm, activation(*shape), kept=None, traced=traced)


def test_batch_norm_with_a_weight_that_has_gaps():
    def function(x, w):
        return F.batch_norm(x.t().contiguous().t(), None, None, w[:, 0], training=True)

    for found, exact in both(function, activation(8, 256), weight(256, 2)):
        assert_agree(found, exact)


def peak_attention(layer):
    layer.self_attn.in_proj_weight.data[:64] *= 12


def add_outlier(layer):
    layer.linear1.bias.data[5] = 3e4
    layer.linear2.weight.data[:, 5] = 0


@pytest.mark.parametrize("change", [peak_attention, add_outlier])
def test_a_step_that_cannot_wait_for_a_test_still_runs_it(change, traced, monkeypatch):
    """No step after the first few is measured here, so the verdict has to arrive by itself."""
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, F.gelu, batch_first=True)
    compressor = actnn.Compressor(bits=4, adaptive=False)
    monkeypatch.setattr(Settings, "is_accelerated", lambda *_: True)
    x, run = activation(4, 32, 32), as_block(layer) if traced else layer
    parameters, verdicts = [*layer.parameters()], []

    def step(scope):
        with scope:
            out = run(as_activation(x))
        return torch.cat([g.flatten() for g in torch.autograd.grad(out[..., 0].sum(), parameters)])

    for _ in range(4):
        step(compressor)
    monkeypatch.setattr(MeasuringSchedule, "is_measurement_next", lambda _: False)
    monkeypatch.setattr(Suspicion, "is_confirmed", property(lambda _: pytest.fail("it waited")))
    change(layer)
    for _ in range(3):
        found = step(compressor)
        verdicts.append("extreme values" in compressor.report().table())
        compressor.load_state_dict(compressor.state_dict())
    assert verdicts == [False, False, True]
    assert decibels(found, step(nullcontext())) > 17


def test_peaked_attention_is_not_biased():
    plain = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    ours = actnn.compress(copy.deepcopy(plain), bits=8, adaptive=False)
    x, target = torch.randn(2, 4, 32, 32)
    for layer, count in ((plain, 1), (ours, 12)):
        for _ in range(count):
            (F.mse_loss(layer(10 * x), target) / count).backward()
    assert decibels(ours.self_attn.in_proj_weight.grad, plain.self_attn.in_proj_weight.grad) > 40
    report = actnn.report(ours)
    assert report.bytes_after < 0.7 * report.bytes_before
    assert "extreme values" in report.table()


@pytest.mark.parametrize(("value", "kept"), [(30, "packed"), (3000, "exact")])
def test_a_gelu_by_hand_is_judged_by_its_input_and_not_by_the_cube(value, kept):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))

    x = activation(64, 64)
    x.data[3, 5] = value
    with actnn.Compressor(bits=8, adaptive=False) as compressor:
        as_block(gelu)(as_activation(x))
    assert {row["kept"] for row in compressor.report().rows} == {kept, "derived"}
