"""Programs on every back end, the emulated CUDA kernels included, against PyTorch's own results."""

import math

import pytest
import torch
import torch.nn.functional as F
from checking import decibels

from actnn.codec.format import NO_VECTORS, Format, Scheme
from actnn.codec.format_terms import EXACT, INVERSE_SCALES, LENGTHS, NO_AXIS, SCALES
from actnn.codec.layout import GROUP
from actnn.codec.programs import terms, tiling
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.terms import Place
from actnn.rules.formulas import FORMULAS

pytestmark = pytest.mark.usefixtures("backend")

FUNCTIONS = [
    ("sigmoid", {}),
    ("tanh", {}),
    ("silu", {}),
    ("gelu", {}),
    ("gelu", {"approximate": "tanh"}),
]


def all_curves(x):
    parts = []
    for name, options in FUNCTIONS:
        y = FORMULAS[name](x, **options)
        saved = y if name in ("sigmoid", "tanh") else x
        parts += [y, FORMULAS[f"{name}_backward"](terms.number(1), saved, **options)]
    return [terms.store(part, torch.float32, -1 - nth) for nth, part in enumerate(parts)]


def test_curves_and_their_slopes_are_pytorchs():
    tails = torch.tensor([1e-20, 1e-4, 30, 80, 200, 1e4])
    x = torch.cat([torch.linspace(-12, 12, 2001), tails, -tails, torch.tensor([math.nan])])
    inputs, outputs = Inputs(), [torch.empty_like(x) for _ in range(2 * len(FUNCTIONS))]
    inputs.run((all_curves, inputs.dense(x)), 0, len(x), *outputs)
    for nth, (name, options) in enumerate(FUNCTIONS):
        value = getattr(F, name)(wide := x.double().requires_grad_(), **options)
        expected = torch.stack([value, *torch.autograd.grad(value.sum(), wide)]).float()
        found = torch.stack(outputs[2 * nth : 2 * nth + 2])
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=3e-6, equal_nan=True, msg=name)
    # A later logarithm may magnify the tail of a sigmoid, and a small tanh must not cancel.
    torch.testing.assert_close(outputs[0], x.sigmoid(), rtol=3e-5, atol=1e-37, equal_nan=True)
    torch.testing.assert_close(outputs[2], x.tanh(), rtol=1e-5, atol=0, equal_nan=True)


def quick_functions(x):
    parts = terms.reciprocal(x), terms.inverse_sqrt(x), terms.low_half(x), terms.clamp(x, 3.0)
    return [terms.store(part, torch.float32, -1 - nth) for nth, part in enumerate(parts)]


def test_the_quick_functions_hold_over_their_whole_range():
    x = torch.cat([torch.logspace(-126, 126, 999, base=2), torch.tensor([math.nan])])
    inputs, outputs = Inputs(), [torch.empty_like(x) for _ in range(4)]
    inputs.run((quick_functions, inputs.dense(x)), 0, len(x), *outputs)
    expected = [1 / x, x.rsqrt(), x.view(torch.bfloat16)[::2].float(), x.clamp_min(3)]
    torch.testing.assert_close(outputs, expected, rtol=4e-7, atol=0, equal_nan=True)


def sums(x, y, width, rows):
    centred = x - terms.row_sum(width, x) * (1 / width)
    return [
        terms.store(centred, torch.float32),
        terms.table(terms.row_sum(width, centred, y), Place(-2), rows, width),
    ]


def check_sums(rows, width, skip=0):
    x, y = (torch.randn(rows * width + skip)[skip:].view(rows, width) for _ in range(2))
    inputs, centred, by_row = Inputs(), torch.empty_like(x), torch.empty(rows)
    assert tiling.can_sum(width, 2)
    formula = sums, inputs.dense(x), inputs.dense(y), width, rows
    inputs.run(formula, 0, x.numel(), centred, by_row)
    expected = x - x.mean(1, keepdim=True)
    found = centred, by_row
    torch.testing.assert_close(found, (expected, (expected * y).sum(1)), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("rows", "width", "skip"),
    [
        (1, 8, 0),
        (301, 40, 0),
        (700, 13, 0),
        (88, 52, 0),
        (93, 768, 0),
        (3, 8192, 0),
        (37, 256, 1),
        (512, 12, 0),
        (512, 11, 0),
        (96, 72, 0),
        (22, 896, 0),
        (67, 128, 0),
    ],
)
def test_sums_over_rows(rows, width, skip):
    check_sums(rows, width, skip)


def overwriting(x, y, width):
    total = terms.row_sum(width, x, y)
    return [terms.store(x * total, torch.float32), terms.store(x + y, torch.float32, -2)]


def check_in_place(rows, width):
    x, y = torch.randn(2, rows, width)
    expected, inputs = (x * (x * y).sum(1, keepdim=True), x + y), Inputs()
    formula = overwriting, inputs.dense(x), inputs.dense(y), width
    inputs.run(formula, 0, x.numel(), first := torch.empty_like(x), x)
    torch.testing.assert_close((first, x), expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(("rows", "width"), [(19, 256), (700, 13)])
def test_a_result_can_overwrite_an_operand_that_no_later_result_reads(rows, width):
    check_in_place(rows, width)


def check_vectors(channels, inner, skip=0):
    count, table = 8 * 701, torch.randn(channels + skip, dtype=torch.bfloat16)[skip:]
    inputs, out = Inputs(), torch.empty(count - GROUP)
    formula = terms.store, inputs.vector(table, inner), torch.float32
    inputs.run(formula, GROUP, count, out)
    assert torch.equal(out, table[torch.arange(GROUP, count) // inner % channels].float())


@pytest.mark.parametrize(
    ("channels", "inner"),
    [
        (3, 512),
        (3, 384),
        (384, 1),
        (5, 72),
        (7, 49),
        (3, 196),
        (1, 9),
        (512, 1),
        (24, 1),
        (19, 1),
        (6, 5),
        (1, 1),
    ],
)
def test_a_vector_follows_its_channels(channels, inner):
    check_vectors(channels, inner)
    check_vectors(channels, inner, skip=1)


def test_positions_in_rows_that_octets_straddle():
    for width in (17, 24, 256):
        Inputs().run(
            (terms.store, (terms.position, width), torch.float32),
            0,
            8 * width,
            out := torch.empty(8, width),
        )
        assert torch.equal(out, torch.arange(float(width)).expand(8, -1))


SCHEMES = {
    "bare": {},
    "rows": {"outer": LENGTHS, "channels": 40, "inner": 48},
    "rows and columns": {"outer": LENGTHS, "channels": 37, "inner": 45, "has_columns": True},
    "rows too odd for a tile": {"outer": LENGTHS, "channels": 33, "inner": 67, "has_columns": True},
    "wide rows": {"outer": LENGTHS, "channels": 33, "inner": 2304, "has_columns": True},
    "narrow rows": {"outer": NO_AXIS, "channels": 120, "inner": 16, "has_columns": True},
    "rows in whole groups": {"outer": LENGTHS, "channels": 128, "inner": 44, "has_columns": True},
    "rows of half groups": {"outer": LENGTHS, "channels": 34, "inner": 384, "has_columns": True},
    "given scales": {"outer": SCALES, "channels": 40, "inner": 48},
    "a norm": {"outer": INVERSE_SCALES, "channels": 40, "inner": 48, "has_columns": True},
    "a norm in small groups": {"outer": INVERSE_SCALES, "channels": 40, "inner": 48, "group": 32},
    "uneven widths": {"per_group": True},
}


def check_format(fields):
    rows, width = fields.get("channels", 40), fields.get("inner", 48)
    scheme = Scheme(rows * width, torch.bfloat16, rotate="group" not in fields, **fields)
    # Without their scales, the quiet rows would drown.
    sizes = torch.logspace(-2, 2, rows) if scheme.outer else torch.ones(rows)
    x = (torch.randn(rows, width) * sizes[:, None]).bfloat16()
    given = {SCALES: (None, sizes), INVERSE_SCALES: (sizes / 2, 1 / sizes)}
    axis = given.get(scheme.outer, NO_VECTORS)
    format = Format(scheme, EXACT, x.device)
    buffer = format.pack(x, 7, axis)
    assert torch.equal(format.exact_values(buffer), x.flatten())
    direct = Format(scheme, 7, x.device)
    for each, packed in (
        (direct, direct.pack(x, 7, axis)),
        narrower := format.repack(buffer, 7, 1),
    ):
        each.unpack(packed, back := torch.empty_like(x))
        assert decibels(back / sizes[:, None], x / sizes[:, None]) > 36
        each.unpack(packed, rest := torch.empty_like(x.flatten()[GROUP:]), GROUP)
        assert torch.equal(rest, back.flatten()[GROUP:])
    narrowest, packed = narrower[0].repack(narrower[1], 5, 2)
    assert len(packed) < len(narrower[1]) < len(buffer)
    narrowest.unpack(packed, back)
    assert 22 < decibels(back / sizes[:, None], x / sizes[:, None]) < 34


@pytest.mark.parametrize("name", SCHEMES)
def test_a_format_gives_its_value_back_at_any_width(name):
    check_format(SCHEMES[name])


@pytest.mark.parametrize("odd", [0.0, 1e-30, 1e-25, 1e-21, 1e15])
def test_one_row_of_another_size_does_not_harm_the_rest(odd):
    x = torch.randn(40, 50)
    x[0] *= odd
    format = Format(Scheme(x.numel(), x.dtype, LENGTHS, 40, 50, True, True), 8, x.device)
    format.unpack(format.pack(x, 0), back := torch.empty_like(x))
    assert decibels(back[1:], x[1:]) > 40


@pytest.mark.parametrize("short", range(3))
def test_a_format_refuses_short_values_or_statistics(short):
    given = [torch.ones(40 * 48), torch.ones(40), torch.ones(40)]
    given[short] = given[short][:30]
    scheme = Scheme(40 * 48, torch.float32, rotate=True, **SCHEMES["a norm"])
    with pytest.raises(ValueError, match="truncated"):
        Format(scheme, 4, given[0].device).pack(given[0], 0, given[1:])


def test_a_program_refuses_a_short_tensor():
    inputs = Inputs()
    with pytest.raises(ValueError, match="truncated"):
        inputs.run(
            (terms.store, inputs.dense(torch.ones(99)), torch.float32), 0, 100, torch.ones(100)
        )
