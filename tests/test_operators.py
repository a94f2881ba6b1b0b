"""Every rule against PyTorch, through one helper and one table."""

import math

import pytest
import torch
from checking import check, skip_if_pytorch_cannot
from operator_cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Sparse CSR")
every_case = pytest.mark.parametrize("name", CASES)
# PyTorch's own fused attention has no second derivative.
NO_SECOND_ORDER = ("attention", "heads", "hardsigmoid")


@every_case
def test_forward_gradients_and_memory(name):
    function, inputs, floor, saves = CASES[name]
    check(function, *inputs(), floor=floor, saves=saves)


@every_case
@pytest.mark.usefixtures("tiny_slices")
def test_backward_in_slices(name):
    function, inputs, floor, _ = CASES[name]
    check(function, *inputs(), floor=floor)


@pytest.mark.parametrize(
    "name", [n for n in CASES if "by hand" in n or not any(word in n for word in NO_SECOND_ORDER)]
)
def test_second_order_gradients(name):
    function, make_inputs, floor, _ = CASES[name]
    inputs = make_inputs()
    if name in ("elu", "elu_", "celu"):  # they have no second derivative at 0
        inputs[0].data += 0.05 * inputs[0].data.sign()
    # The sine makes the incoming gradient depend on the inputs, as a later layer's would.
    check(lambda *xs: function(*xs).sin(), *inputs, floor=min(floor - 8, 100), order=2)


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(name, dtype):
    function, make_inputs, floor, _ = CASES[name]
    inputs = make_inputs()
    for x in inputs:
        x.data = x.data.to(dtype) if x.is_floating_point() else x.data
    skip_if_pytorch_cannot(function, inputs)
    check(function, *inputs, floor=floor if floor == math.inf else min(floor - 4, 26))


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(name, dtype, device):
    function, inputs, floor, _ = CASES[name]
    mixed = torch.autocast(device.type, dtype)(function)
    skip_if_pytorch_cannot(mixed, inputs())
    check(mixed, *inputs(), floor=min(floor - 4, 26))
