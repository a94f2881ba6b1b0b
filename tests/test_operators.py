"""Every rule against PyTorch, through one helper and one table; and that the helper can fail."""

import math

import pytest
import torch
import torch.nn.functional as F
from checking import activation, check, skip_if_pytorch_cannot
from operator_cases import CASES

from actnn.codec.format import Format
from actnn.codec.format_terms import EXACT
from actnn.runtime.controller import Controller

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Sparse CSR")
ON_EACH_PATH = [(name, path) for name, case in CASES.items() for path in case.paths]
# Tracing takes a fifth of a second, so the variants of a case take the eager path, some traced.
VARIANTS = [
    (name, case.paths[-(at % 8 == 0)])
    for at, (name, case) in enumerate(CASES.items())
    if "eager" in case.paths or at % 2
]
HALVES = torch.bfloat16, torch.float16
# In PyTorch itself, these have no second derivative.
NO_SECOND_ORDER = ("attention", "heads", "hardsigmoid", "sparse product, mean")


def check_case(name, path, function=None, inputs=None, **changes):
    case = CASES[name]
    expected = {"floor": case.floor, "kept": case.kept, "saves": case.saves} | changes
    if name == "attention by hand" and torch.empty(0).is_cuda:
        expected["saves"] *= 0.8  # there PyTorch's own dropout keeps a byte for each, not four
    return check(
        function or case.function, *(inputs or case.inputs()), traced=path == "traced", **expected
    )


def in_half(saves):
    """Eight bits are half of sixteen, and the tables do not shrink."""
    return max(1, min(saves / 2.4, 6))


@pytest.mark.parametrize(("name", "path"), ON_EACH_PATH)
@pytest.mark.sampled(2)
def test_forward_gradients_and_memory(name, path):
    check_case(name, path)


@pytest.mark.parametrize(
    ("name", "path"),
    [x for x in ON_EACH_PATH if "by hand" in x[0] or not any(y in x[0] for y in NO_SECOND_ORDER)],
)
@pytest.mark.sampled(7)
def test_second_order_gradients(name, path):
    function, make_inputs, floor, *_ = CASES[name]
    inputs = make_inputs()
    if name in ("elu", "elu_", "celu", "selu", "elu, steep"):  # they have no second derivative at 0
        inputs[0].data += 0.05 * inputs[0].data.sign()

    def curved(*xs):
        """The incoming gradient depends on the inputs, as a later layer's would."""
        return (function(*xs) * 1).sin()

    check_case(name, path, curved, inputs, floor=min(floor - 8, 100), kept=None, saves=1, order=2)


@pytest.mark.parametrize(("name", "path"), VARIANTS)
@pytest.mark.sampled(3)
def test_half_precision(name, path):
    function, make_inputs, floor, saves, *_ = CASES[name]
    inputs = make_inputs()
    for x in inputs:
        x.data = x.data.to(HALVES[len(name) % 2]) if x.is_floating_point() else x.data
    skip_if_pytorch_cannot(function, inputs)
    floor = floor if floor == math.inf else min(floor - 4, 26)
    check_case(name, path, inputs=inputs, floor=floor, saves=in_half(saves))


@pytest.mark.parametrize(("name", "path"), VARIANTS)
@pytest.mark.sampled(3)
def test_autocast(name, path, device):
    function, inputs, floor, saves, *_ = CASES[name]
    mixed = torch.autocast(device.type, HALVES[1 - len(name) % 2])(function)
    skip_if_pytorch_cannot(mixed, inputs())
    check_case(name, path, mixed, floor=min(floor - 4, 26), saves=in_half(saves))


def passing(cases):
    for case in cases:
        try:
            check_case(*case)
        except AssertionError:
            continue
        yield case


@pytest.mark.parametrize("fault", ["stays exact", "also keeps the original"])
def test_when_packing_saves_nothing_each_case_that_packs_fails(fault, monkeypatch):
    def pack_and_keep(format, dense, *rest, pack=Format.pack):
        buffer = pack(format, dense, *rest)
        buffer.original = dense.detach()
        return buffer

    def pack_and_keep_inputs(format, inputs, *rest, pack=Format.pack_formula):
        buffer = pack(format, inputs, *rest)
        buffer.original = inputs
        return buffer

    if fault == "stays exact":
        monkeypatch.setattr(Controller, "width_for", lambda *_: EXACT)
    else:  # which the report cannot know
        monkeypatch.setattr(Format, "pack", pack_and_keep)
        monkeypatch.setattr(Format, "pack_formula", pack_and_keep_inputs)
    assert list(passing([x for x in VARIANTS if "packed" in (CASES[x[0]].kept or "")][::5])) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x, scale=torch.tensor(0.2)),
        lambda x: torch.baddbmm(x, x, x, alpha=torch.tensor(0.2)),
        lambda x: F.layer_norm(x, [torch.tensor(32)]),
        lambda x: F.group_norm(x, 4, eps=torch.tensor(1e-5)),
    ],
)
def test_a_tensor_in_place_of_a_number_is_taken_for_one(function):
    check(function, activation(4, 32, 32), floor=30, kept=None, saves=1)


def test_an_out_of_none():
    def function(x):
        return torch.tanh(x, out=None) @ x

    check(function, activation(64, 64), floor=34, kept="packed")
