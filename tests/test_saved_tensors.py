"""What is kept, for how long, and the ways in which it could be silently wrong."""

import gc
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from checking import activation, as_block, check, check_exact, decibels, run, weight
from measuring import step_memory
from operator_cases import CASES
from torch import nn

import actnn


@pytest.fixture
def x():
    return activation(256, 256)


@pytest.fixture
def w():
    return weight(64, 256)


def kinds(report):
    return [row["kept"] for row in report.rows]


def test_a_tensor_saved_twice_is_stored_once(x, w):
    def function(x, w):
        return F.linear(x, w) + F.linear(x.view(4, 64, 256), w).view(256, 64) + F.linear(x.T, w)

    assert kinds(check(function, x, w, floor=40, saves=3.5)) == ["packed", "shared", "shared"]


def test_a_saved_slice_does_not_keep_its_base(x):
    check(lambda x: F.gelu(x[:, :64]), x, floor=34, saves=13)


def test_overlapping_slices_are_told_apart(x):
    check(lambda x: F.gelu(x[:, :128]) * F.silu(x[:, 64:192]) + x[::2].T.tanh(), x, floor=32)


def test_a_broadcast_is_never_materialised(x):
    check(lambda x: F.gelu(x.expand(16, 256, 256)), x, floor=34, saves=3.5)


def test_overlapping_windows_are_not_materialised(x):
    check(lambda x: F.gelu(x.unfold(1, 16, 2)), x, floor=34, saves=3.5, traced=True)


@pytest.mark.parametrize("packs_first", [False, True])
def test_an_original_that_is_kept_anyway_serves_all(x, w, packs_first):
    def function(x, w):
        steps = [lambda: x.sin().sum(), lambda: F.linear(x, w)]
        return sum(step() for step in steps[:: -1 if packs_first else 1])

    check_exact(function, x, w, floor=120, bits=1, traced=packs_first)


def test_a_weight_that_is_overwritten_is_an_error(x, w):
    with actnn.Compressor():
        y = F.linear(x.clone(), w)
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda h: h.neg_(),
        lambda h: h[:100].zero_(),
        lambda h: h.detach().sign_(),
        lambda h: h.data.sign_(),
        lambda h: setattr(h, "data", h.data.sign()),
        pytest.param(lambda h: h.detach().numpy().fill(2), marks=pytest.mark.cpu),
    ],
)
def test_a_value_that_changes_is_not_derived_from_what_it_was(x, w, change, traced):
    def function(x, w):
        h = F.gelu(x)
        change(h)
        return F.linear(h, w)

    check(function, x, w, floor=34, traced=traced)


def test_a_reused_address_is_not_mistaken_for_its_last_tenant(x, w):
    check(lambda x, w: sum(F.linear(x.roll(i, 0), w) * i for i in range(8)), x, w, floor=40)


def test_a_derived_value_does_not_read_a_weight_that_has_changed(x, w):
    gradients = []
    for scope in (nullcontext(), actnn.Compressor(bits=8, adaptive=False)):
        shift = nn.Parameter(torch.ones(256))
        with scope:
            y = as_block(lambda x, shift, w: F.linear(F.gelu(x) + shift, w))(x.clone(), shift, w)
        shift.data.fill_(50)
        gradients += torch.autograd.grad(y.square().sum(), w)
    assert decibels(*gradients) > 34


@pytest.mark.parametrize(
    "made",
    [
        lambda w: w,
        lambda w: w.bfloat16().float(),
        lambda w: w / w.norm(dim=0, keepdim=True),
        lambda w: w[:, :8] @ w[:8],
        lambda w: F.batch_norm(w[None], None, None, training=True)[0],
        lambda w: w / torch.full((256,), 2.0),
        lambda w: (torch.ones(256, 256).tril() * w).relu(),
        lambda w: (w - w.mean()) / w.std(),
        lambda w: torch.cat([w[:128], w[128:].tanh()]),
    ],
)
def test_weights_are_never_lossy(x, made, traced):
    w, wrap = weight(256, 256), as_block if traced else lambda function: function
    plain, ours = (
        run(wrap(lambda x, w: x @ made(w)), [x, w], scope)
        for scope in (nullcontext(), actnn.Compressor(bits=1, adaptive=False))
    )
    assert decibels(ours.gradients[0], plain.gradients[0]) > 120
    assert decibels(ours.gradients[1], plain.gradients[1]) < 20  # while the activation is


def test_a_dense_adjacency_stays_exact(x, traced):
    check_exact(
        lambda x, adjacency: adjacency @ x,
        x,
        torch.rand(256, 256),
        floor=120,
        bits=1,
        traced=traced,
    )


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("function", [torch.relu, torch.sigmoid, torch.tanh])
def test_an_output_that_is_kept_anyway_replaces_what_its_operator_packed(x, function, order):
    check_exact(lambda x: function(x).sin(), x, floor=110, bits=1, order=order, traced=True)


@pytest.mark.parametrize(
    "change",
    [lambda x: x.data.sign_(), lambda x: setattr(x, "data", x.data.sign()), torch.Tensor.neg_],
)
def test_a_result_is_not_derived_from_an_operand_that_has_changed(x, w, change, traced):
    def function(x, w):
        half = x * 0.5
        change(x)
        return F.linear(half, w)

    check(function, x, w, floor=40, traced=traced)


def unsafely_overwritten(x, w):
    first, _ = x.unsafe_chunk(2)
    before = F.linear(x, w.detach()).sum()
    with torch.no_grad():
        first.zero_()
    return F.linear(x, w) + before


def statistics_that_move(x, w):
    running, h = (torch.zeros(256), torch.ones(256)), x.detach()
    F.batch_norm(x, *running, w[0])
    F.batch_norm(h + 5, *running, w[0], training=True, momentum=0.5)
    return F.batch_norm(x, *running, w[0])


def list_that_is_reused(x, w):
    padding = [0, 0, 1, 1]
    padded = F.pad(x, padding)
    padding[2:] = 2, 0
    return F.linear(padded, w)


def discarded_metric(x, w):
    y = x.tanh()
    x.norm()
    return F.linear(x.add_(y), w)


def mask_that_is_reused(x, w):
    q, mask = F.linear(x, w).view(1, 2, 256, 32), torch.ones(256, 256, dtype=torch.bool).tril()
    out = F.scaled_dot_product_attention(q, q / 4, q, mask)
    mask.fill_(True)
    return out


def one_channel_last(x, w):
    images = (x.view(4, 128, 128, 1) * torch.arange(1.0, 5).view(4, 1, 1, 1)).permute(0, 3, 1, 2)
    return F.conv2d(F.group_norm(images, 1), w[:4, :9].reshape(4, 1, 3, 3))


@pytest.mark.parametrize(
    "function",
    [
        unsafely_overwritten,
        statistics_that_move,
        list_that_is_reused,
        discarded_metric,
        mask_that_is_reused,
        one_channel_last,
        lambda x, w: F.linear(F.gelu(x).clamp(max=math.inf), w),
        lambda x, w: x.tanh() + x[0, 0].expand(256, 256) * w[0],
        lambda x, w: F.linear((x * torch.einsum("ij,ij->", x, x.T) * 1e-3).softmax(-1), w),
        lambda x, w: (F.linear(x, w) / torch.tensor(1 + 2j)).real,
        lambda x, w: torch.where(x > 0, x * w[0], 1j).real,
    ],
)
def test_unusual_programs(x, w, function, traced):
    check(function, x, w, floor=30, kept=None, saves=1, traced=traced)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_non_finite_activations_give_non_finite_gradients(x, w, bad):
    x.data[3, 3] = bad
    with actnn.Compressor():
        y = F.linear(F.gelu(x.clone()), w)
    y.sum().backward()
    assert not w.grad.isfinite().all()


def test_backward_can_run_twice_and_in_any_order(x, w):
    with actnn.Compressor(bits=2, adaptive=False):
        h = F.gelu(x.clone())
        first, second = F.linear(h, w).sum(), F.linear(h, w).sum()
    results = [
        torch.autograd.grad(loss, w, retain_graph=keep)[0]
        for loss, keep in ((second, True), (first, False), (second, False))
    ]
    assert all(torch.equal(results[0], each) for each in results)
    with pytest.raises(RuntimeError, match="second time"):
        first.backward()


def gathered_and_added(x):
    return (x.expand(4, 2, 64, 64) + x[torch.arange(128) % 64].view(2, 64, 64)).tanh()


LIFETIMES = {name: CASES[name][:2] for name in list(CASES)[::4]}
LIFETIMES["gathered and added"] = gathered_and_added, lambda: [activation(64, 64)]


@pytest.mark.parametrize("name", LIFETIMES)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_the_graph_owns_all_and_needs_no_collector(name, backward, device):
    function, inputs = LIFETIMES[name][0], LIFETIMES[name][1]()
    compressor, alive = actnn.Compressor(), []
    leaves = [x for x in inputs if x.requires_grad]

    def forward():
        with compressor:
            loss = function(*(x.clone() for x in inputs)).sum()
        if backward:
            torch.autograd.grad(loss, leaves)
            alive.append(loss)
            # A device's thread may hold the results until it has something else to do.
            (torch.zeros((), requires_grad=True) * 2).backward()
        return torch.zeros((), requires_grad=True)

    forward()
    gc.disable()
    try:
        assert step_memory(forward, device, requested=True).held <= 16
    finally:
        gc.enable()


def test_the_users_own_hooks_see_the_payloads(x, w):
    sizes = []

    def function(x, w):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes) or t.detach().clone(), lambda t: t
        ):
            return F.linear(F.gelu(x).relu(), w) + x.sin()[:, :64]

    check(function, x, w, floor=32)
    assert x.nbytes // 32 in sizes


def test_batched_gradients(x, w):
    found = []
    for scope in (nullcontext(), actnn.Compressor(bits=8, adaptive=False)):
        with scope:
            y = F.linear(F.layer_norm(x.clone(), [256]).relu(), w)[0, :3]
        found += torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)
    assert decibels(*found) > 34


class Subclass(torch.Tensor):
    """It may give operators another meaning."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return super().__torch_dispatch__(func, types, args, kwargs or {})


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.gelu(x.double()), "float64"),
        (lambda x: torch.fft.fft(x).sin().real, "not floating point"),
        (lambda x: F.gelu(x.as_subclass(Subclass)).as_subclass(torch.Tensor), "subclass"),
        (lambda x: torch.sparse.mm(x.to_sparse(), x), "sparse"),
        (
            lambda x: F.gelu(
                torch.nested.as_nested_tensor([x, x[:9]], layout=torch.jagged)
            ).values(),
            "nested",
        ),
        (lambda x: x.cumprod(0), "no rule"),
    ],
)
def test_other_kinds_stay_exact_and_are_reported(x, function, reason):
    report = check_exact(function, x, bits=1)
    assert any(reason in row["reason"] and row["bytes_after"] >= x.nbytes for row in report.rows)


def test_a_recurrent_layer_stays_exact_and_is_reported():
    layer = nn.LSTM(32, 32)
    report = check_exact(lambda x: layer(x)[0], activation(20, 8, 32), bits=1)
    assert report.bytes_after == report.bytes_before > 20 * 8 * 32 * 4


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention(need_weights):
    layer = nn.MultiheadAttention(64, 4, dropout=0.1, batch_first=True)
    padding = torch.arange(128) >= torch.tensor([[128], [100], [60], [128]])

    def function(x, *_):
        return layer(x, x, x, key_padding_mask=padding, need_weights=need_weights)[0]

    inputs = activation(4, 128, 64), layer.in_proj_weight, layer.out_proj.weight
    check(function, *inputs, floor=32, saves=3.5)


def test_cross_entropy_lowers_the_peak(device, tiny_slices):
    x, w, target = activation(512, 32), weight(4000, 32), torch.arange(512)

    def peak(scope):
        def forward():
            with scope:
                return F.cross_entropy(F.linear(x, w), target)

        return step_memory(forward, device).peak

    assert peak(actnn.Compressor()) < 1.4 * 512 * 4000 * 4 < peak(nullcontext()) / 2


def test_cross_entropy_with_every_target_ignored():
    check(lambda x: F.cross_entropy(x, torch.full((200,), -100)), activation(200, 300))


@pytest.mark.parametrize("batch", [0, 1])
def test_tiny_batches(batch):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    (check if batch else check_exact)(model, activation(batch, 4, 32, 32), floor=34)


def test_pytorchs_own_errors_come_through(x):
    with actnn.Compressor():
        with pytest.raises(RuntimeError, match="leaf Variable"):
            x.relu_()
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            F.linear(x.clone(), weight(3, 5))
        with pytest.raises(RuntimeError, match="view"):
            x.clone().chunk(2)[0].relu_()
