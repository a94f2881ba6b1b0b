"""`choose_qparams`, and the options of `quantize` that are refused."""

import math

import pytest
import torch
from measuring import step_memory
from torch.ao.quantization.observer import HistogramObserver, MinMaxObserver

import actnn

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
CLIPS = ["minmax", "percentile", "mse", "mse_approx"]


def heavy_tailed():
    return torch.randn(200_000) * torch.randn(200_000).mul(0.5).exp() + 0.3


def squared_error(x, bits, qparams):
    return (actnn.quantize(x, bits, qparams=qparams).dequantize() - x).square().mean().item()


def observed(observer, x):
    observer(x)
    scale, zero = observer.calculate_qparams()
    return scale.item(), zero.item()


@pytest.mark.parametrize(("low", "high", "zero"), [(-77, 178, 77), (0, 255, 0), (-255, 0, 255)])
def test_integers_get_a_scale_of_one(low, high, zero):
    x = torch.arange(low, high + 1)
    assert actnn.choose_qparams(x) == actnn.choose_qparams((low, high)) == (1, zero)
    assert actnn.choose_qparams(x.repeat(9), clip="mse") == (1, zero)
    assert torch.equal(actnn.quantize(x.float(), 8, clip="minmax").dequantize(), x.float())


@pytest.mark.parametrize("shift", [-9, -1, 0, 0.5, 9])
@pytest.mark.parametrize("keep_zero", [False, True])
def test_minmax_is_pytorchs(shift, keep_zero):
    x = torch.randn(1000) + shift
    is_symmetric = keep_zero and x.min() < 0 < x.max()
    scheme = torch.per_tensor_symmetric if is_symmetric else torch.per_tensor_affine
    scale, zero = observed(MinMaxObserver(qscheme=scheme), x)
    found = actnn.choose_qparams(x, keep_zero=keep_zero)
    assert found == actnn.choose_qparams(x.aminmax(), keep_zero=keep_zero)
    assert found == (pytest.approx(scale), zero)


@pytest.mark.parametrize("keep_zero", [False, True])
@pytest.mark.parametrize("change", [torch.clone, torch.abs, torch.neg])
def test_the_percentile_keeps_99_percent(change, keep_zero):
    x = change(heavy_tailed())
    scale, zero = actnn.choose_qparams(x, clip="percentile", keep_zero=keep_zero)
    inside = (x >= -zero * scale) & (x <= (255 - zero) * scale)
    assert inside.float().mean().item() == pytest.approx(0.99, abs=0.001)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_mse_has_the_least_error(bits):
    x = heavy_tailed()
    errors = {
        clip: squared_error(x, bits, actnn.choose_qparams(x, bits, clip=clip)) for clip in CLIPS
    }
    theirs = observed(HistogramObserver(quant_min=0, quant_max=2**bits - 1), x)
    assert errors["mse"] <= 1.005 * min(*errors.values(), squared_error(x, bits, theirs))
    assert errors["mse_approx"] <= 1.05 * errors["mse"] < errors["minmax"]


@pytest.mark.parametrize("clip", CLIPS)
def test_keep_zero_is_symmetric_and_odd_data_is_served(clip):
    assert actnn.choose_qparams(heavy_tailed() + 2, clip=clip, keep_zero=True)[1] == 128
    for values in ([0.0, 0.0], [], [3.0] * 5, [-1e38, 2e38], [1e-40]):
        x = torch.tensor(values)
        torch.testing.assert_close(
            actnn.quantize(x, 8, clip=clip).dequantize(), x, rtol=0.02, atol=1e-37
        )


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{"scale": "pow2"}, {"clip": "mse"}, {"qparams": (1.0, 0)}])
def test_one_grid_needs_finite_values(bad, options):
    with pytest.raises(ValueError, match="infinity or NaN"):
        actnn.quantize(torch.tensor([1.0, bad]), 8, **options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": (0, math.inf)}, "infinity or NaN"),
        ({"x": (2, 1)}, "above the max"),
        ({"x": (1, 2, 3)}, "a pair"),
        ({"x": (0, 1), "clip": "mse"}, "needs the tensor"),
        ({"x": (0, 1), "clip": "l2"}, "clip must be one of"),
    ],
)
def test_bad_ranges_are_named(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        actnn.choose_qparams(**arguments)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": "pow2", "clip": "mse"}, "each of them sets the grid"),
        ({"clip": "mse", "group_size": "row"}, "one grid serves all"),
        ({"qparams": (1.0, 0), "bits": torch.tensor([2, 2, 2])}, "one grid serves all"),
        ({"keep_zero": True, "rounding": "dither"}, "does not keep zeros"),
        ({"keep_zero": True, "project": 0.5}, "zero would no longer"),
        ({"activation": "tanh", "rotate": True}, "whole result"),
        ({"rotate": True, "bits": 16}, "only groups of 256"),
        ({"scale": "pow2", "bits": 1}, "2 to 16 bits"),
        ({"qparams": (0.0, 0)}, "positive"),
        ({"qparams": (1.0, 16)}, "from 0 to 15"),
        ({"qparams": 1.0}, "a pair"),
        ({"bits": torch.tensor([2, 2])}, "3 rows"),
        ({"bits": torch.tensor([2, 2, 17])}, "from 1 to 16"),
        ({"bits": torch.tensor([2, 2, 2]), "group_size": 2}, 'needs group_size="row"'),
        ({"group_size": 0}, "at least 1"),
        ({"group_size": "column"}, "'column'"),
        ({"project": 2}, "share of features"),
        ({"activation": "elu"}, "'elu'"),
    ],
)
def test_what_cannot_be_combined_is_refused_with_the_reason(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        actnn.quantize(torch.ones(3, 4), **{"bits": 4, **options})


def test_relu_is_refused_without_a_zero_point():
    with pytest.raises(ValueError, match="zero-point format"):
        actnn.quantize(torch.ones(3), 4).relu()


@pytest.mark.parametrize("options", [{}, {"clip": "mse_approx"}, {"group_size": "row"}])
def test_a_fused_activation_has_no_full_size_temporary(options):
    x, loss = torch.randn(4, 2**20), torch.zeros((), requires_grad=True)
    peak = step_memory(lambda: actnn.quantize(x, 4, activation="gelu", **options) and loss).peak
    assert peak < x.nbytes / 3
