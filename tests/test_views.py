"""Every rule on views into larger tensors, between operators that share and derive with it."""

from functools import partial
from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from checking import activation, check, check_exact, run, skip_if_pytorch_cannot, weight
from operator_cases import CASES

import actnn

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
NAMES = [name for name in CASES if "on its bounds" not in name]  # its gradient would be zero here
CHOSEN = [(name, "cropped", False) for name in NAMES if "eager" in CASES[name].paths]
CHOSEN += [(name, view, True) for name, view in zip(NAMES, cycle(VIEWS))]


@pytest.mark.parametrize(("name", "view", "is_stored"), CHOSEN)
@pytest.mark.sampled(3)
def test_a_rule_on_a_view(name, view, is_stored):
    function, make_inputs, floor, *_, paths = CASES[name]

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
    traced = "eager" not in paths or ((is_stored and len(name) % 4 == 0) or name == "square")
    report = check(on_views, *inputs, floor=min(floor, 24), kept=None, saves=1, traced=traced)
    # A broadcast is smaller as it is, and the eager path packs what a loss's stand-in has kept.
    if view != "repeated" and CASES[name].kept and not (is_stored and "cross entropy" in name):
        assert report.bytes_after < 0.9 * report.bytes_before


@pytest.mark.parametrize("batch", [8, 9])  # at 8 the repeats are exactly as many as the gaps
@pytest.mark.parametrize("step", [32, 4])
@pytest.mark.parametrize("gap", [900.0, torch.nan])
def test_overlapping_windows_with_gaps_between_them(batch, step, gap):
    def function(x, w):
        both = torch.stack([x, torch.full_like(x, gap)], 1)
        return F.linear(both[:, 0].unfold(-1, 64, step), w)

    check(
        function,
        activation(batch, 512),
        weight(8, 64),
        floor=38,
        kept="packed" if step == 32 else None,
        saves=1,
    )


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.layer_norm(x, [8]),
        lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
    ],
)
def test_a_norm_of_overlapping_windows(norm):
    sizes = torch.logspace(-2, 2, 8)[:, None]
    check_exact(lambda x: norm((x * sizes).unfold(2, 8, 2)), activation(4, 8, 64), floor=34)


def test_an_operand_that_its_own_operator_overwrites():
    def function(x, w, change):
        a = F.gelu(x)
        return F.linear(change(a, a[:, -1:]), w)

    inputs = activation(64, 64), weight(8, 64)
    check(partial(function, change=torch.Tensor.sub_), *inputs, floor=34)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(partial(function, change=torch.Tensor.mul_), inputs, actnn.Compressor())


def test_a_write_through_a_tensor_that_was_given_the_same_data():
    def function(x, w):
        y, alias = F.gelu(x), torch.empty(0)
        alias.data = y
        alias.neg_()
        return F.linear(y, w)

    check(function, activation(64, 64), weight(8, 64), floor=34)


@pytest.mark.parametrize(
    "alias_of",
    [
        lambda h: torch.empty(0).set_(h.detach()),
        lambda h: torch.empty(0).set_(h.data),
        lambda h: torch.empty(0).set_(h.untyped_storage()),
        lambda h: torch.empty(0).set_(h.view(-1).detach()[100:]),
    ],
)
def test_a_write_through_an_alias_that_no_mode_sees(alias_of):
    def function(x, w):
        h = F.gelu(x)
        alias_of(h).add_(3)
        return F.linear(h, w)

    check(function, activation(64, 64), weight(8, 64), floor=34)


@pytest.mark.parametrize(
    "write",
    [
        lambda h: torch.from_dlpack(torch.utils.dlpack.to_dlpack(h)).add_(3),
        lambda h: torch._foreach_add_([torch.empty(0).set_(h)], 3),
        lambda h: torch.add(h, 3, out=torch.empty(0).set_(h)),
    ],
)
def test_a_write_to_a_value_that_no_mode_saw_escape(write):
    def function(x, w):
        h = F.gelu(x)
        with torch.no_grad():
            write(h)
        return F.linear(h, w)

    check(function, activation(64, 64), weight(8, 64), floor=34)


def test_a_result_that_is_a_view_may_be_overwritten():
    inputs = activation(4, 32, 64), weight(64, 64), weight(64)
    check(lambda x, w, b: F.linear(x, w, b).relu_(), *inputs, floor=34, kept="packed mask")


def test_a_negated_view_is_not_taken_for_its_opposite():
    def function(a, b, w):
        z = torch.complex(a, b)
        return F.linear(z.imag, w) + 2 * F.linear(z.conj().imag, w)

    check(function, activation(64, 64), activation(64, 64), weight(8, 64), floor=34, saves=0.9)


@pytest.mark.parametrize("beside", [torch.neg, torch.clone, lambda x: x, lambda x: x + 1])
def test_a_concatenation_of_a_value_and_what_follows_from_it(beside):
    def function(x, w):
        return F.linear(torch.cat([x, beside(x)], 1), w)

    check(function, activation(64, 64), weight(8, 128), floor=34)
