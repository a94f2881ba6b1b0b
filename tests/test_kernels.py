"""The codec's suite. Every test runs on every back end, the emulated CUDA kernels included."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from checking import same_bits
from hypothesis import given
from hypothesis import strategies as st

import actnn
from actnn.codec import backends, masks, noise, operators, reference
from actnn.codec.layout import (
    AS_THEY_ARE,
    BY_LENGTHS,
    BY_MOMENTS,
    BY_OWN_LENGTHS,
    DTYPES,
    GROUP,
    Axis,
    Sample,
    code_bytes,
    position_bits,
    sections_of,
)
from actnn.codec.packed import unpack_into

pytestmark = pytest.mark.usefixtures("backend")

SIZES = [0, 1, 2, 7, 63, 255, 256, 257, 511, 1031, 2311]
sizes, widths, dtypes = st.sampled_from(SIZES), st.integers(1, 8), st.sampled_from(DTYPES)
seeds = st.integers(0, 2**63 - 1)
roundings = st.sampled_from(["dither", "stochastic"])


def normal(size, dtype=torch.float32, seed=0):
    values = torch.randn(size, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(torch.empty(0).device, dtype)


def steps_of(x, bits):
    """Each element's step: its group's range over the levels, rounded up as it is stored."""
    steps = [(g.max() - g.min()).expand(len(g)) for g in x.double().split(GROUP) if len(g)]
    return torch.cat([x.double()[:0], *steps]) / (2**bits - 1) * (1 + 2**-8)


def assert_within_a_step(x, bits, rounding, seed=0):
    error = (actnn.quantize(x, bits, seed=seed, rounding=rounding).dequantize().double() - x).abs()
    steps = steps_of(x, bits)
    round_off = x.double().abs() + steps + x.double().abs().amax(0) / 2**7 if len(x) else 0
    limit = (
        steps * (0.5 if rounding == "dither" else 1) * 1.001 + torch.finfo(x.dtype).eps * round_off
    )
    assert (error <= limit + 2e-41).all()


@given(sizes, widths, dtypes, roundings, seeds)
def test_the_error_stays_within_a_step(size, bits, dtype, rounding, seed):
    assert_within_a_step(normal(size, dtype, seed), bits, rounding, seed)


@pytest.mark.parametrize("bits", [1, 4, 8])
@pytest.mark.parametrize("rounding", ["dither", "stochastic"])
@pytest.mark.parametrize(
    ("scale", "dtype"),
    [
        (1e38, torch.float32),
        (3.3e38, torch.float32),
        (1e-38, torch.float32),
        (65504, torch.float16),
    ],
)
def test_the_ends_of_a_type_stay_finite_and_within_a_step(scale, dtype, rounding, bits):
    x = (normal(600).double().clamp(-1, 1) * scale).to(dtype)
    assert_within_a_step(x, bits, rounding)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("rounding", ["dither", "stochastic"])
def test_the_mean_over_draws_converges_to_the_input(rounding, rotate):
    x, draws = normal(GROUP), 128
    # Groups have independent noise, so the rows of one tensor are draws too.
    options = {"rounding": rounding, "rotate": rotate}
    packs = [actnn.quantize(x.repeat(draws // 4, 1), 2, seed=seed, **options) for seed in range(4)]
    errors = torch.cat([each.dequantize() for each in packs]) - x
    standard_error = errors.std() / math.sqrt(draws)
    assert errors.mean(0).square().mean().sqrt() < 1.2 * standard_error
    assert errors.mean().abs() < 4 * standard_error / math.sqrt(GROUP)


def test_values_far_below_a_step_are_not_rounded_away():
    x = torch.full((1024, GROUP), 1 / 1024)
    x[:, 0], x[:, 1] = 0, 1
    mean = actnn.quantize(x, 1, seed=0, rounding="stochastic").dequantize()[:, 2:].mean()
    assert mean.item() == pytest.approx(1 / 1024, rel=0.3)


@pytest.mark.parametrize("bits", [1, 3, 8])
@pytest.mark.parametrize("kind", ["normal", "two-valued"])
def test_dither_has_a_twelfth_of_the_squared_step_whatever_the_data(kind, bits):
    x = normal(128 * GROUP) if kind == "normal" else normal(128 * GROUP).sign()
    errors = (actnn.quantize(x, bits, seed=1).dequantize() - x) / steps_of(x, bits)
    assert errors.var().item() == pytest.approx(1 / 12, rel=0.03)
    for lag in (1, 4, GROUP):
        assert (errors * errors.roll(lag)).mean().abs() * 12 < 0.025


@pytest.mark.parametrize("rotate", [False, True])
def test_the_errors_of_any_two_places_are_unrelated(rotate):
    groups = 512
    x = normal(GROUP).repeat(groups, 1)
    errors = actnn.quantize(x, 3, seed=0, rotate=rotate).dequantize() - x
    # Beside those of the same group, those of the next.
    errors = F.normalize(torch.cat([errors, errors.roll(1, 0)], 1), dim=0)
    deviations = (errors[:, :GROUP].T @ errors).fill_diagonal_(0) * math.sqrt(groups)
    assert deviations.abs().max() < 5.5
    assert deviations.square().mean() < 1.05


@pytest.mark.parametrize("bits", [1, 7, 8])
@pytest.mark.parametrize("rotate", [False, True])
def test_no_code_overflows_at_the_ends_of_a_range(bits, rotate):
    """Half ranges of 9 significant bits are stored exactly, so their ends are the last levels."""
    x = torch.zeros(256, GROUP)
    x[:, :64:8], x[:, 128:192:8] = 1, -1  # rotated, each becomes 16 of one magnitude
    x *= torch.arange(256, 512)[:, None]
    errors = actnn.quantize(x, bits, seed=0, rotate=rotate).dequantize() - x
    assert (errors.abs() <= 1.02 * x.amax(1, keepdim=True) / (2**bits - 1)).all()


def test_a_rotated_lane_has_a_step_of_its_own():
    x = normal(64 * GROUP).view(-1, 4, 8, 8)
    x[:, :, 0] *= 3
    errors = (actnn.quantize(x, 4, seed=0, rotate=True).dequantize() - x).square().mean((0, 1, 3))
    assert errors[1:].max() < errors[0] / 5


def test_neighbouring_seeds_have_unrelated_noise():
    x = normal(64 * GROUP)
    a, b = (actnn.quantize(x, 2, seed=seed).dequantize() - x for seed in (0, 1))
    for shift in (-GROUP, 0, GROUP):
        assert F.cosine_similarity(a, b.roll(shift), 0).abs() < 0.03


@given(sizes, dtypes, widths, roundings, st.sampled_from([0.0, -0.1, 1234.5, 6e4]))
def test_constant_groups_come_back_exactly(size, dtype, bits, rounding, value):
    x = torch.full((size,), value, dtype=dtype)
    assert torch.equal(actnn.quantize(x, bits, rounding=rounding).dequantize(), x)


def test_stochastic_rounding_keeps_the_ends_of_a_range():
    x = normal(1000).mul(3).clamp(-1, 1)
    back = actnn.quantize(x, 2, rounding="stochastic").dequantize()
    torch.testing.assert_close(back[x.abs() == 1], x[x.abs() == 1], rtol=0, atol=2e-7)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rotate", [False, True])
def test_a_non_finite_value_makes_its_group_and_no_other_non_finite(bad, dtype, rotate):
    for at in (256, 293, 511):
        x = normal(700, dtype)
        x[at] = bad
        finite = actnn.quantize(x, 4, rotate=rotate).dequantize().isfinite()
        assert torch.equal(~finite, torch.arange(700) // GROUP == 1)


def check_against_reference(x, bits, dither, rotate, axes, seed, starts=None):
    def outcome(x, tables, starts):
        lists, out = (tables, [axis.inner for axis in axes]), torch.empty_like(x)
        payload = operators.pack(x, bits, rotate, *lists, seed, None, starts)
        operators.unpack(payload, len(x), bits, dither, rotate, *lists, 0, out, starts)
        return payload.cpu(), out.cpu()

    found = outcome(x, [axis.table for axis in axes], starts)
    with mock.patch.dict(backends._chosen, {torch.device("cpu"): reference}):
        expected = outcome(
            x.cpu(), [axis.table.cpu() for axis in axes], starts if starts is None else starts.cpu()
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rotate", [False, True])
def test_groups_of_unequal_widths_have_the_same_codes(dtype, rotate):
    starts = torch.tensor([0, *range(1, 9), 8, 3, 1, 5]).cumsum(0)
    check_against_reference(normal(11 * GROUP + 7, dtype), 5, True, rotate, [], 3, starts)


@pytest.mark.parametrize("bits", range(1, 9))
def test_widths_by_range_keep_the_average_and_lessen_the_error(bits):
    x = torch.randn(40, GROUP) * torch.logspace(-1.5, 1.5, 40)[:, None]
    even, spread = (actnn.quantize(x, bits, per_group=each) for each in (False, True))
    assert spread.nbytes == even.nbytes + 40
    assert bits - 0.25 <= spread.payload[-40:].float().mean() <= bits
    errors = [(each.dequantize() - x).square().sum() for each in (even, spread)]
    assert errors[1] < errors[0] * (0.5 if 1 < bits < 8 else 1.1)


@pytest.mark.parametrize("rotate", [False, True])
def test_non_finite_groups_take_no_bits_from_the_rest(rotate):
    x = normal(8 * GROUP).view(8, GROUP)
    x[::2, 0] = math.nan
    widths = actnn.quantize(x, 3, per_group=True, rotate=rotate).payload[-8:]
    assert widths[::2].max() == 1
    assert widths[1::2].min() >= 3


def test_damaged_widths_stay_inside_the_payload():
    packed = actnn.quantize(normal(5 * GROUP), 2, per_group=True)
    packed.payload[-5:] = torch.tensor([255, 0, 200, 8, 9], dtype=torch.uint8)
    assert packed.dequantize().isfinite().all()


# The channels and inner size of each axis. Each layout needs CUDA kernels of its own.
LAYOUTS = [
    (torch.float32, False, [], 0),
    (torch.bfloat16, True, [], 3),
    pytest.param(torch.float16, False, [(3, 300)], 0, marks=pytest.mark.slow),
    pytest.param(torch.bfloat16, False, [(70, 72), (1, 5)], 0, marks=pytest.mark.slow),
    pytest.param(torch.bfloat16, True, [(3, 512), (512, 1)], 0, marks=pytest.mark.slow),
    pytest.param(torch.bfloat16, True, [(3, 384), (384, 1)], 0, marks=pytest.mark.slow),
    (torch.float32, True, [(8, 49), (24, 1)], 0),
    (torch.float16, True, [(600, 1), (3, 8)], 1),
]


@pytest.mark.parametrize(("dtype", "rotate", "shapes", "skip"), LAYOUTS)
@given(size=sizes, bits=widths, dither=st.booleans(), seed=seeds)
def test_all_back_ends_give_the_same_bytes(dtype, rotate, shapes, skip, size, bits, dither, seed):
    axes = [Axis(normal(2 * count).view(2, count) + 2, inner) for count, inner in shapes]
    for count in (size, 8 * (size // 8), GROUP * (size // GROUP)):
        x = normal(count + skip, dtype, seed)[skip:]  # an unaligned view, unless skip is 0
        check_against_reference(x, bits, dither, rotate, axes, seed)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("scale", [1e38, 1e-38, 1e-43, 0.0, math.inf])
def test_all_back_ends_agree_on_extreme_values(scale, rotate):
    check_against_reference(normal(600).clamp(-3, 3) * scale, 5, True, rotate, [], 7)


def test_all_back_ends_agree_across_threads_and_blocks():
    axes = [Axis(normal(48).view(2, 24) + 2, 1)]
    check_against_reference(normal(300 * GROUP + 5), 3, True, False, axes, 3)


def scaled_columns(x, how, centres=None, sizes=None, step=1):
    """Of every `step`-th row. The moments are those of these rows alone."""
    sample = Sample(len(x[::step]), x.shape[1], step, 1, how, 16)
    buffer, terms = torch.empty(4 + x.shape[1]), torch.empty(2, x.shape[1])
    operators.scale_columns(
        x[::step], centres, sizes, buffer.view(torch.uint8), terms.view(-1), sample
    )
    scales = buffer[4:]
    table = torch.stack([scales.view(torch.bfloat16)[::2].float(), scales])
    assert torch.equal(terms, torch.stack([table[0], 1 / table[1]]))
    return table


def check_columns(rows, width, how, dtype):
    whole = normal(2 * rows * width + 1, dtype)[1:].view(-1, width)
    x = whole[::2]
    x.mul_(torch.logspace(-1, 1, rows)[:, None]).mul_(torch.linspace(0, 4, width)).add_(2)
    sample, given, floor = x.double(), (), width**-0.5 / 3
    if how == BY_MOMENTS:
        given = normal(2 * rows).view(2, rows).exp().unbind()
        sample, floor = (sample - given[0][:, None]) * given[1][:, None], 1 / 3
    elif how == AS_THEY_ARE:
        floor = sample.square().mean().sqrt() / 3
    else:
        given = (None, x.float().norm(dim=1)) if how == BY_LENGTHS else ()
        sample = F.normalize(sample)
    expected = torch.stack([sample.mean(0), sample.std(0, correction=0).clamp_min(floor)])
    torch.testing.assert_close(
        scaled_columns(whole, how, *given, step=2).double(), expected, rtol=2**-7, atol=1e-5
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("how", [AS_THEY_ARE, BY_OWN_LENGTHS, BY_LENGTHS, BY_MOMENTS])
def test_the_scales_of_columns_are_their_moments(how, dtype):
    for rows, width in [(1, 1), (3, 7), (41, 32), (20, 523), (130, 70)]:
        check_columns(rows, width % 31 if how == AS_THEY_ARE else width, how, dtype)


@pytest.mark.parametrize("odd", [0.0, 1e-42, 3e38, math.inf, math.nan])
def test_scales_and_their_reciprocals_are_finite_whatever_the_data(odd):
    x = normal(40 * 9).view(40, 9)
    x[3], x[5, 2] = odd, odd
    for table in (
        scaled_columns(x, BY_OWN_LENGTHS),
        scaled_columns(x, AS_THEY_ARE),
        scaled_columns(x * 0, AS_THEY_ARE),
    ):
        assert torch.cat([table.flatten(), 1 / table[1]]).isfinite().all()


def test_every_half_precision_number_survives_the_conversions():
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.arange(-(2**15), 2**15).short().view(dtype)
        ones = torch.full((len(x) // 8,), 255, dtype=torch.uint8)
        for factor in (1.0, 0.3, 3.0):
            expected = (x.float() * factor).to(dtype)
            found = masks.apply(x, ones, factor, 0.0)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@given(sizes, widths)
def test_byte_counts_are_exact(size, bits):
    groups = math.ceil(size / 256)
    expected = 32 * bits * groups + math.ceil(6 * groups / 8) * 8 + 8 if size else 0
    packed = actnn.quantize(normal(size), bits)
    assert packed.nbytes == packed.payload.untyped_storage().nbytes() == expected


@given(st.sampled_from([0, 256, 1024]), sizes, dtypes, st.booleans())
def test_a_stretch_unpacks_as_it_does_within_the_whole(start, length, dtype, rotate):
    packed = actnn.quantize(
        normal(1045, dtype).view(55, 19), 3, seed=0, rotate=rotate, channel_dim=1
    )
    expected = packed.dequantize().flatten()
    unpack_into(packed, start, out := torch.empty_like(expected[start : start + length]))
    assert torch.equal(out, expected[start : start + length])


def check_writes_stay_inside(size, dtype, skip):
    x, room = normal(size, dtype), torch.full((size + 40,), 77.0, dtype=dtype)
    out, packed = room[skip : skip + size], actnn.quantize(x, 3)
    operators.unpack(packed.payload, size, 3, True, False, [], [], 0, out)
    mask = operators.pack_mask(x, 0.0, math.nan, out)
    operators.apply_mask(x, mask, 0, 1.0, 0.5, out)
    assert (torch.cat([room[:skip], room[skip + size :]]) == 77).all()


@given(sizes, dtypes, st.sampled_from([8, 9]))
def test_nothing_is_written_beside_the_output(size, dtype, skip):
    check_writes_stay_inside(size, dtype, skip)


@pytest.mark.parametrize("keep", [0, 1, 128, -8, -1])
def test_a_truncated_payload_is_an_error(keep):
    packed = actnn.quantize(normal(1000), 4)
    with pytest.raises(ValueError, match="truncated"):
        replace(packed, payload=packed.payload[:keep]).dequantize()


def test_a_short_mask_is_refused(backend):
    x, short = normal(1000), torch.zeros(64, dtype=torch.uint8)
    with pytest.raises(ValueError, match="truncated"):
        masks.apply(x, short, 1.0, 0.0)


def test_a_replayed_graph_gets_fresh_noise(device, monkeypatch):
    x = normal(1000)
    actnn.quantize(x, 2)  # the warm-up
    # A replay repeats the launches with the same arguments, as the same seed does here.
    monkeypatch.setattr(noise, "is_capturing", lambda _: True)
    first, second = (actnn.quantize(x, 2, seed=0).dequantize() for _ in range(2))
    assert F.cosine_similarity(first - x, second - x, 0).abs() < 0.15
    assert ((second - x).abs() <= 0.51 * steps_of(x, 2)).all()


@given(sizes, dtypes, st.booleans(), st.integers(0, 1))
def test_relu_and_its_mask_are_exact(size, dtype, in_place, skip):
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan], dtype=dtype)
    x = torch.cat([normal(skip, dtype), special, normal(size, dtype)])[skip:]
    expected, grad = x.relu(), normal(len(x), dtype, seed=1)
    out = x if in_place else torch.empty_like(x)
    mask = masks.relu(x, out)
    assert same_bits(out, expected)
    assert len(mask) == math.ceil(len(x) / 8)
    assert same_bits(masks.apply(grad, mask, 1.0, 0.0), grad.masked_fill(expected <= 0, 0))


@given(sizes, dtypes, st.integers(0, 20))
def test_a_mask_applies_from_any_bit(size, dtype, first):
    x, grad = normal(first + size, dtype), normal(size, dtype, seed=1)
    inside = ((x > -0.5) & (x < 1))[first:]
    expected = (grad.float() * torch.where(inside, 1.25, -0.1)).to(dtype)
    assert torch.equal(masks.apply(grad, masks.between(x, -0.5, 1.0), 1.25, -0.1, first), expected)


@given(sizes, st.sampled_from([1, 2, 4, 9, 27, 100, 256]), st.sampled_from([1, 3]))
def test_pooling_positions_come_back_exactly(size, window, inner):
    origins, offsets = torch.arange(11) * 1000 - 5, torch.arange(window) * 3
    indices = origins[torch.arange(size) // inner % 11] + offsets[torch.randint(window, (size,))]
    codes = operators.pack_positions(indices, origins, offsets, inner)
    expected = torch.empty(code_bytes(size, position_bits(window)), dtype=torch.uint8)
    reference.pack_positions(indices, origins, offsets, inner, expected)
    assert torch.equal(codes, expected)
    back = torch.empty_like(indices)
    operators.unpack_positions(codes, origins, offsets, inner, back)
    assert torch.equal(back, indices)


def test_random_bytes_unpack_without_a_crash():
    payload = torch.randint(256, (sections_of(1000, 5).end,), dtype=torch.uint8)
    assert replace(actnn.quantize(normal(1000), 5), payload=payload).dequantize().shape == (1000,)
    table, indices = torch.arange(5), torch.empty(256, dtype=torch.int64)
    operators.unpack_positions(payload[:96], table[:1], table, 1, indices)
    assert indices.max() == 4
