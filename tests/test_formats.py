"""The options of `quantize` beyond the fast format, on every back end."""

import io
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checking import same_bits
from hypothesis import given
from hypothesis import strategies as st
from test_kernels import dtypes, normal, seeds

import actnn
from actnn.codec import backends, general, reference

pytestmark = pytest.mark.usefixtures("backend")

shapes = st.sampled_from(
    [(0, 5), (3, 0), (1, 1), (7, 13), (5, 64), (3, 257), (2, 3, 37), (300,), ()]
)
groups = st.sampled_from([1, 3, 8, 100, 256, 5000, "row", "tensor"])
roundings = st.sampled_from(["dither", "stochastic", "nearest"])
widths = st.integers(1, 16)
ACTIVATIONS = {
    "tanh": torch.tanh,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "silu": F.silu,
}


def shaped(shape, dtype=torch.float32):
    return normal(math.prod(shape), dtype).view(shape)


def steps(x, group_size, bits):
    """The step of each element's group."""
    named = {"tensor": x.numel(), "row": x.shape[1:].numel() if x.dim() > 1 else x.numel()}
    parts = x.flatten().float().split(named.get(group_size, group_size))
    return torch.cat([(p.max() - p.min()).expand(len(p)) for p in parts]).view(x.shape) / (
        2**bits - 1
    )


@given(shapes, groups, widths, roundings, dtypes, st.booleans(), st.booleans(), seeds)
def test_the_back_ends_agree(shape, group_size, bits, rounding, dtype, keep_zero, by_row, seed):
    x = shaped(shape, dtype)
    if by_row:
        bits, group_size = (torch.arange(len(x) if x.dim() > 1 else 1) * 5 + bits) % 16 + 1, "row"
    keep_zero &= rounding != "dither"
    options = {"group_size": group_size, "rounding": rounding, "keep_zero": keep_zero, "seed": seed}

    def results():
        packed = actnn.quantize(x, bits, **options)
        return packed.payload, packed.dequantize(), (packed.relu() if keep_zero else packed).payload

    found = results()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends._chosen, x.device, reference)
        assert all(map(same_bits, found, results()))


@given(shapes.filter(math.prod), groups.filter(lambda size: size != 256), widths, roundings)
def test_the_error_is_within_a_step_and_the_bytes_are_exact(shape, group_size, bits, rounding):
    x = shaped(shape)
    packed = actnn.quantize(x, bits, group_size=group_size, rounding=rounding)
    bound = steps(x, group_size, bits) * (1 if rounding == "stochastic" else 0.5)
    assert ((packed.dequantize() - x).abs() <= bound + 1e-6).all()
    grids = {"tensor": 1, "row": len(x) if x.dim() > 1 else 1}.get(group_size)
    grids = grids or math.ceil(x.numel() / group_size)
    assert packed.nbytes == 8 + 8 * grids + bits * math.ceil(x.numel() / 8)


@pytest.mark.parametrize(
    ("options", "is_biased"),
    [
        ({"group_size": "row"}, False),
        ({"group_size": "row", "rounding": "stochastic"}, False),
        ({"group_size": "row", "keep_zero": True}, False),
        ({"group_size": "row", "rounding": "nearest"}, True),
    ],
)
def test_which_roundings_are_biased(options, is_biased):
    x = normal(16)
    draws = actnn.quantize(x.repeat(400, 1), 2, seed=0, **options).dequantize()
    assert ((draws.mean(0) - x).abs().max() > 0.15) == is_biased


def test_dither_has_a_twelfth_of_a_squared_step():
    x = shaped((16, 500))
    error = (actnn.quantize(x, 3, group_size="row").dequantize() - x) / steps(x, "row", 3)
    assert error.square().mean().item() == pytest.approx(1 / 12, rel=0.05)


@given(widths, roundings, dtypes, st.booleans())
def test_a_constant_row_is_exact(bits, rounding, dtype, keep_zero):
    x = torch.tensor([0.0, 0.1, -7.3, 65504.0], dtype=dtype)[:, None].repeat(1, 9)
    options = {"rounding": rounding, "keep_zero": keep_zero and rounding != "dither"}
    assert torch.equal(actnn.quantize(x, bits, group_size="row", **options).dequantize(), x)


def test_each_row_has_its_own_width():
    x, bits = shaped((16, 40)), torch.arange(1, 17)
    packed = actnn.quantize(x, bits)
    in_steps = (packed.dequantize() - x).abs().amax(1) * (2**bits - 1) / (x.amax(1) - x.amin(1))
    assert ((in_steps > 0.3) & (in_steps < 0.52)).all()
    assert packed.nbytes == 8 + 16 * 9 + 5 * bits.sum()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"group_size": "row"}, {"group_size": 5}, {"bits": list(range(1, 12))}, {"project": 0.5}],
)
def test_rows_unpack_alone_and_strides_come_back(options, transposed):
    x = shaped((100, 11)).T if transposed else shaped((11, 100))
    bits = torch.tensor(options["bits"]) if "bits" in options else 3
    packed = actnn.quantize(x, **options | {"bits": bits})
    whole = packed.dequantize()
    assert whole.stride() == x.stride()
    for rows in (slice(3, 8), slice(-1, None), slice(4, 4), slice(1, 99, 3)):
        torch.testing.assert_close(packed.dequantize(rows), whole[rows], rtol=0, atol=1e-5)


@pytest.mark.parametrize("keep_zero", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_value_spoils_its_row_alone(bad, keep_zero):
    x = shaped((3, 20))
    x[1, 7] = bad
    finite = actnn.quantize(x, 4, group_size="row", keep_zero=keep_zero).dequantize().isfinite()
    assert finite.sum(1).tolist() == [20, 0, 20]


@given(groups, widths, st.sampled_from(["stochastic", "nearest"]), dtypes, st.floats(-2, 2))
def test_zeros_are_kept_and_relu_works_on_the_codes(group_size, bits, rounding, dtype, shift):
    x = shaped((7, 45), dtype) + shift
    x[:, ::3] = 0
    packed = actnn.quantize(x, bits, group_size=group_size, keep_zero=True, rounding=rounding)
    values = packed.dequantize()
    assert not values[:, ::3].any()
    assert torch.equal(packed.relu().dequantize(), values.relu())
    assert torch.equal(packed.dequantize(), values)
    if bits > 1 and dtype == torch.float32:
        assert (values - x).abs().max() <= (x.max() - x.min()) / (2**bits - 2) * 1.5


@given(
    st.integers(2, 16),
    st.floats(-30, 30),
    st.sampled_from(["stochastic", "nearest"]),
    st.floats(-3, 3),
)
def test_fixed_point_takes_the_largest_exponent_that_fits(bits, magnitude, rounding, shift):
    x = (normal(50) + shift) * 10**magnitude
    packed = actnn.quantize(x, bits, scale="pow2", rounding=rounding)
    half, scaled = 2 ** (bits - 1), x.double() * 2.0**packed.exponent

    def fits(y):
        return -half - 0.5 <= y.min() and y.max() <= half - 0.5

    assert fits(scaled)
    assert not fits(2 * scaled)
    codes = packed.codes()
    assert -half <= codes.min() <= codes.max() < half
    assert (codes - scaled).abs().max() <= (1 if rounding == "stochastic" else 0.5)
    assert torch.equal(packed.dequantize(), codes * 2.0**-packed.exponent)


@pytest.mark.parametrize(
    ("values", "exponent"),
    [([0.0, 0.0], 0), ([127.5], 0), ([127.51], -1), ([-128.5], 0), ([0.25], 8), ([], 0)],
)
def test_exponents_at_the_edges(values, exponent):
    assert actnn.quantize(torch.tensor(values), 8, scale="pow2").exponent == exponent


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@given(st.floats(1e-3, 1), st.integers(0, 255))
def test_given_qparams_give_pytorchs_codes_and_saturate(scale, zero):
    x = normal(500) * 20
    packed, theirs = (
        actnn.quantize(x, 8, qparams=(scale, zero)),
        torch.quantize_per_tensor(x, scale, zero, torch.quint8),
    )
    assert torch.equal(packed.codes(), theirs.int_repr().int())
    assert packed.qparams() == (pytest.approx(scale), zero)
    torch.testing.assert_close(packed.dequantize(), theirs.dequantize())


@given(
    st.sampled_from(list(ACTIVATIONS)),
    st.floats(-4, 2),
    st.integers(0, 255),
    st.sampled_from([1, 9, 1000, 100_000]),
)
def test_a_fused_activation_gives_the_codes_of_two_steps(name, magnitude, zero, size):
    x, qparams = normal(size) * 3, (10**magnitude, zero)
    fused = actnn.quantize(x, 8, qparams=qparams, activation=name, seed=0)
    apart = actnn.quantize(ACTIVATIONS[name](x), 8, qparams=qparams, seed=0)
    assert torch.equal(fused.payload, apart.payload)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group_size": 3},
        {"group_size": "row"},
        {"bits": [1, 16, 5]},
        {"clip": "minmax"},
        {"scale": "pow2"},
    ],
)
def test_so_it_does_across_stretches(options, monkeypatch):
    x, bits = shaped((3, 701)), torch.tensor(options["bits"]) if "bits" in options else 3
    options = options | {"bits": bits, "seed": 1}
    apart = actnn.quantize(x.relu(), **options)
    monkeypatch.setattr(general, "STRETCH", 512)
    assert torch.equal(actnn.quantize(x, activation="relu", **options).payload, apart.payload)


def test_a_projection_is_unbiased_and_keeps_no_matrix():
    x = shaped((4, 64))
    draws = [actnn.quantize(x, 4, project=0.25, seed=seed) for seed in range(100)]
    errors = [
        (sum(each.dequantize() for each in draws[:n]) / n - x).square().mean() for n in (1, 100)
    ]
    assert errors[1] < errors[0] / 50
    assert draws[0].nbytes == actnn.quantize(x[:, :16], 4).nbytes


@pytest.mark.parametrize("options", [{"scale": "pow2"}, {"project": 0.3, "group_size": "row"}])
def test_saved_and_damaged(options):
    packed, file = actnn.quantize(shaped((5, 40)), 6, **options), io.BytesIO()
    torch.save(packed, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(loaded.dequantize(), packed.dequantize())
    assert loaded.exponent == packed.exponent
    for size in (3, -1):
        vars(loaded)["payload"] = packed.payload[:size]
        with pytest.raises(ValueError, match="truncated"):
            loaded.dequantize()


@pytest.mark.cpu
def test_files_of_version_1_open():
    for packed, values in torch.load(Path(__file__).parent / "data/formats_v1.pt"):
        torch.testing.assert_close(packed.dequantize(), values)
