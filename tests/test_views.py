"""Every rule on views into larger tensors, between operators that share and derive with it."""

from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from checking import check, skip_if_pytorch_cannot
from operator_cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore")


def inside(x, dim, room, place):
    """The values of `x` at `place` along `dim` of a larger tensor, and that tensor."""
    shape = list(x.shape)
    shape[dim] = room
    whole = torch.randn(shape, dtype=x.dtype)
    index = (*[slice(None)] * (dim % x.dim()), place)
    whole[index] = x
    return whole[index], whole


def reversed_in_memory(x):
    order = list(reversed(range(x.dim())))
    whole = x.permute(order).contiguous()
    return whole.permute(order), whole


def repeated(x):
    whole = (x[:1] if x.dim() > 2 else x).clone()  # a norm over equal rows gives only round-off
    return whole.expand(x.shape), whole


VIEWS = {
    "cropped": lambda x: inside(x, -1, x.shape[-1] + 3, slice(1, -2)),
    "every other": lambda x: inside(x, 1, 2 * x.shape[1], slice(1, None, 2)),
    "later items": lambda x: inside(x, 0, len(x) + 1, slice(1, None)),
    "reversed": reversed_in_memory,
    "repeated": repeated,
}


# Each case on a crop, and on one view of a tensor that another operator has packed.
CHOSEN = [(name, "cropped", False) for name in CASES]
CHOSEN += [(name, view, True) for name, view in zip(CASES, cycle(VIEWS))]


@pytest.mark.parametrize(("name", "view", "is_stored"), CHOSEN)
def test_a_rule_on_a_view(name, view, is_stored):
    function, make_inputs, floor, _ = CASES[name]

    def on_views(*inputs):
        operands, others = [], 0
        for x in inputs:
            if type(x) is torch.Tensor and x.requires_grad and x.dim() > 1:
                x, whole = VIEWS[view](x)
                others = others + (F.gelu(whole).mean() if is_stored else 0)
            operands.append(x)
        out = function(*operands)
        return F.silu(out * 0.1) * out + 0 * others

    inputs = make_inputs()
    skip_if_pytorch_cannot(on_views, inputs)
    check(on_views, *inputs, floor=min(floor, 24))
