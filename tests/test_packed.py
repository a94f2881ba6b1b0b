"""`quantize` and `Packed` as a user meets them."""

import hashlib
import io
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checking import decibels
from measuring import step_memory

import actnn
from actnn.codec import backends, operators, reference
from actnn.codec.layout import BY_LENGTHS
from actnn.codec.programs import terms
from actnn.codec.programs.program import program_for

LAYOUTS = {
    "scalar": lambda x: x[0, 0, 0, 0],
    "empty": lambda x: x[:, :0],
    "transposed": lambda x: x.mT,
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
}


def peak_of(function, device):
    def forward():
        function()
        return torch.zeros((), requires_grad=True)

    return step_memory(forward, device).peak


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_shape_strides_and_dtype_come_back(layout, dtype):
    x = LAYOUTS[layout](torch.randn(3, 5, 7, 11, dtype=dtype))
    back = actnn.quantize(x, 8).dequantize()
    assert (back.shape, back.stride(), back.dtype) == (x.shape, x.stride(), x.dtype)
    assert decibels(back, x) > 40


@pytest.mark.parametrize(
    "view", [lambda x: x[:, ::2], lambda x: x[:1].expand(9, 80), lambda x: x.unfold(1, 8, 2)]
)
def test_gaps_broadcasts_and_overlaps_keep_their_values(view):
    x = view(torch.randn(40, 80))
    assert decibels(actnn.quantize(x, 8).dequantize(), x) > 40


@pytest.mark.parametrize("layout", ["transposed", "channels last"])
def test_a_dense_layout_costs_no_copy(layout, device):
    x = LAYOUTS[layout](torch.randn(8, 32, 32, 32))
    packed = actnn.quantize(x, 2)
    assert peak_of(lambda: actnn.quantize(x, 2), device) < packed.nbytes + 4096
    assert peak_of(packed.dequantize, device) < x.nbytes + 4096


@pytest.mark.cpu
def test_the_reference_works_in_chunks(device, monkeypatch):
    monkeypatch.setitem(backends._chosen, device, reference)
    x = torch.randn(2**23)
    assert peak_of(lambda: actnn.quantize(x, 2, rotate=True), device) < x.nbytes / 4


@pytest.mark.parametrize("dim", [1, -1])
def test_centring_helps_channels_of_unlike_size(dim):
    x = torch.randn(64, 32, 32) * torch.logspace(-2, 1, 32) + 50 * torch.randn(32)
    x = x.transpose(dim, -1).contiguous()
    plain, centred = (
        decibels(actnn.quantize(x, 4, channel_dim=each).dequantize(), x) for each in (None, dim)
    )
    assert centred > plain + 15


def test_rotation_helps_with_outliers():
    x = torch.randn(64, 256)
    x[:, 7] *= 100
    plain, rotated = (
        decibels(actnn.quantize(x, 4, rotate=each).dequantize(), x) for each in (False, True)
    )
    assert rotated > plain + 6


def test_a_seed_fixes_the_noise_and_no_seed_draws_nothing():
    x = torch.randn(1000)
    state = torch.get_rng_state()
    a, b, c, d = (actnn.quantize(x, 2, seed=seed).payload for seed in (5, 5, None, None))
    assert torch.equal(a, b)
    assert not torch.equal(c, d)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.cpu
def test_the_number_of_threads_changes_nothing():
    x, threads, results = torch.randn(2**23 + 3), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(actnn.quantize(x, 3, seed=0).dequantize())
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
    assert decibels(results[0], x) > 12  # this size is written with streaming stores


def test_a_packed_survives_saving_and_pickling():
    packed = actnn.quantize(torch.randn(40, 50).mT, 3, rotate=True, channel_dim=0)
    file = io.BytesIO()
    torch.save(packed, file)
    file.seek(0)
    for loaded in (torch.load(file, weights_only=True), pickle.loads(pickle.dumps(packed))):
        assert torch.equal(loaded.dequantize(), packed.dequantize())


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "count"), [("packed_v1.pt", 3), ("packed_a9378b9.pt", 7)])
def test_a_file_of_format_1_opens(name, count):
    saved = torch.load(Path(__file__).with_name("data") / name, weights_only=True)
    assert len(saved) == count
    for packed, values in saved:
        assert torch.equal(packed.dequantize(), values)
        assert torch.equal(pickle.loads(pickle.dumps(packed)).dequantize(), values)
        with pytest.raises(ValueError, match="truncated"):
            replace(packed, payload=packed.payload[:-8]).dequantize()


@pytest.mark.parametrize(
    ("rotate", "digest"), [(False, "7908d13f8ee91c85"), (True, "415313bc1e42c5c6")]
)
def test_the_bytes_and_the_values_of_format_2_stay_as_they_are(rotate, digest):
    x, found = (torch.arange(700.0) ** 2 % 1009 - 300) / 64, hashlib.sha256()
    for bits, rounding in [(1, "dither"), (3, "stochastic"), (7, "dither"), (8, "dither")]:
        packed = actnn.quantize(x, bits, seed=0, rounding=rounding, rotate=rotate)
        for each in (packed.payload, packed.dequantize()):
            found.update(each.cpu().numpy().tobytes())
    assert found.hexdigest()[:16] == digest


@pytest.mark.parametrize("rotate", [False, True])
def test_the_mean_error_is_far_below_a_level(rotate):
    """A level is a 256th of a step, and being half of one out is the easiest mistake to make."""
    x = torch.randn(256).repeat(2**15, 1)
    errors = actnn.quantize(x, 2, seed=0, rotate=rotate).dequantize() - x
    # The rotation turns a shift of all levels into one of the first element of each sixteen.
    shifted = errors.view(-1, 8)[:, 0].view(-1, 2, 8)[:, 0] if rotate else errors
    assert shifted.mean().abs() < 4 * errors.std() / shifted.numel() ** 0.5


def test_a_later_format_is_refused_by_name():
    state = actnn.quantize(torch.randn(9), 3).__getstate__() | {"version": 3}
    with pytest.raises(ValueError, match="version 3"):
        object.__new__(actnn.Packed).__setstate__(state)


@pytest.mark.parametrize(
    "damage", [{"strides": (0, 1)}, {"bits": 5}, {"bits": 0}, {"shape": torch.Size([90, 50])}]
)
def test_a_damaged_packed_is_an_error(damage):
    with pytest.raises(ValueError, match=r"damaged|bits"):
        replace(actnn.quantize(torch.randn(40, 50), 3), **damage).dequantize()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 0}, "bits"),
        ({"bits": 9}, "bits"),
        ({"bits": "four"}, "bits"),
        ({"bits": 2.5}, "bits"),
        ({"bits": True}, "bits"),
        ({"seed": "x"}, "seed"),
        ({"rounding": "up"}, "rounding"),
        ({"channel_dim": 2}, "channel_dim"),
        ({"rotate": "yes"}, "rotate"),
        ({"x": [1.0]}, "tensor"),
        ({"x": torch.ones(3).double()}, "float64"),
        ({"x": torch.eye(3).to_sparse()}, "sparse"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        actnn.quantize(**{"x": torch.ones(3, 3), "bits": 4, **options})


def test_the_operators_pass_opcheck():
    x, table = torch.randn(300), torch.arange(4)
    payload, mask = (
        operators.pack(x, 3, False, [], [], 1, None),
        operators.pack_mask(x, 0.0, 1.0, None),
    )
    indices = torch.randint(4, (300,))
    codes = operators.pack_positions(indices, table[:1], table, 1)
    columns = torch.empty(24, dtype=torch.uint8), torch.empty(12)
    program = program_for((terms.store, (terms.dense, 0, 0, x.dtype), x.dtype), 2, 1, 0, 300)
    for operator, arguments in [
        (operators.pack, (x, 3, True, [torch.ones(2, 3)], [1], 1, None)),
        (operators.unpack, (payload, 300, 3, True, False, [], [], 0, torch.ones(300))),
        (operators.run, (program.number, [x], [torch.ones(300)], 0, None)),
        (
            operators.scale_columns,
            (x.view(50, 6), None, torch.ones(50), *columns, [50, 6, 1, 1, BY_LENGTHS, 0]),
        ),
        (operators.pack_mask, (x, 0.0, 1.0, torch.empty(300))),
        (operators.apply_mask, (x, mask, 0, 1.0, 0.0, torch.empty(300))),
        (operators.pack_positions, (indices, table[:1], table, 1)),
        (operators.unpack_positions, (codes, table[:1], table, 1, indices + 1)),
    ]:
        registered = getattr(torch.ops.actnn, operator.__name__).default
        assert set(torch.library.opcheck(registered, arguments).values()) == {"SUCCESS"}
