"""Every rule against PyTorch, through one helper and one table; and that the helper can fail."""

import math

import pytest
import torch
import torch.nn.functional as F
from checking import activation, check, check_exact, skip_if_pytorch_cannot
from operator_cases import CASES

from actnn.codec.format import EXACT, Format
from actnn.rules.registry import RULES
from actnn.run import runner
from actnn.run.controller import Controller

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Sparse CSR")
every_case = pytest.mark.parametrize("name", CASES)
HALVES = torch.bfloat16, torch.float16
# PyTorch's own fused attention has no second derivative.
NO_SECOND_ORDER = ("attention", "heads", "hardsigmoid")


def check_case(name, function=None, inputs=None, **changes):
    case = CASES[name]
    expected = {"floor": case.floor, "kept": case.kept, "saves": case.saves} | changes
    if name == "attention by hand" and torch.empty(0).is_cuda:
        expected["saves"] *= 0.8  # there PyTorch's own dropout keeps a byte for each, not four
    return check(function or case.function, *(inputs or case.inputs()), **expected)


def in_half(saves):
    """Eight bits are half of sixteen, and the tables do not shrink."""
    return max(1, min(saves / 2.4, 6))


@every_case
def test_forward_gradients_and_memory(name):
    check_case(name)


@pytest.mark.parametrize("name", [n for n in CASES if "packed" in CASES[n].kept])
@pytest.mark.usefixtures("tiny_slices")
def test_backward_in_slices(name):
    check_case(name)


@pytest.mark.parametrize(
    "name", [n for n in CASES if "by hand" in n or not any(word in n for word in NO_SECOND_ORDER)]
)
def test_second_order_gradients(name):
    function, make_inputs, floor, *_ = CASES[name]
    inputs = make_inputs()
    if name in ("elu", "elu_", "celu", "selu", "elu, steep"):  # they have no second derivative at 0
        inputs[0].data += 0.05 * inputs[0].data.sign()

    def curved(*xs):
        """The incoming gradient depends on the inputs, as a later layer's would."""
        return (function(*xs) * 1).sin()

    check_case(name, curved, inputs, floor=min(floor - 8, 100), saves=1, order=2)


@pytest.mark.parametrize(("index", "name"), enumerate(CASES))
def test_half_precision(index, name):
    function, make_inputs, floor, saves, *_ = CASES[name]
    inputs = make_inputs()
    for x in inputs:
        x.data = x.data.to(HALVES[index % 2]) if x.is_floating_point() else x.data
    skip_if_pytorch_cannot(function, inputs)
    floor = floor if floor == math.inf else min(floor - 4, 26)
    check_case(name, inputs=inputs, floor=floor, saves=in_half(saves))


@pytest.mark.parametrize(("index", "name"), enumerate(CASES))
def test_autocast(index, name, device):
    function, inputs, floor, saves, *_ = CASES[name]
    mixed = torch.autocast(device.type, HALVES[1 - index % 2])(function)
    skip_if_pytorch_cannot(mixed, inputs())
    kept = "nothing" if name == "linear, frozen" else CASES[name].kept  # no copy of the weight
    check_case(name, mixed, floor=min(floor - 4, 26), kept=kept, saves=in_half(saves))


def family_of(registered):
    return registered.function.__module__.rpartition(".")[2]


def passing(names):
    for name in names:
        try:
            check_case(name)
        except AssertionError:
            continue
        yield name


def needs_a_rule(case):
    """In the others PyTorch itself keeps nothing, or all must stay exact."""
    return case.kept or 1 < case.saves < 1000


@pytest.mark.parametrize("family", sorted(set(map(family_of, RULES.values()))))
def test_without_a_family_of_rules_each_of_its_cases_fails(family, monkeypatch):
    monkeypatch.setattr(runner, "is_torch_operator", lambda _: False)  # the rule for all others
    for function, registered in list(RULES.items()):
        if family_of(registered) == family:
            monkeypatch.delitem(RULES, function)
    names = [name for name, case in CASES.items() if case.family == family and needs_a_rule(case)]
    assert names
    assert list(passing(names)) == []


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
    assert list(passing([name for name in CASES if "packed" in CASES[name].kept][::3])) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x, scale=torch.tensor(0.2)),
        lambda x: torch.baddbmm(x, x, x, alpha=torch.tensor(0.2)),
        lambda x: F.layer_norm(x, [torch.tensor(32)]),
        lambda x: F.group_norm(x, 4, eps=torch.tensor(1e-5)),
    ],
)
def test_a_tensor_in_place_of_a_number_leaves_the_call_to_pytorch(function):
    check_exact(function, activation(4, 32, 32))


def test_an_out_of_none():
    def function(x):
        return torch.tanh(x, out=None) @ x

    check(function, activation(64, 64), floor=34, kept="packed derived")
