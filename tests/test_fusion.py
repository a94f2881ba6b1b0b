"""Backward reads codes in few launches, and its shortcuts hide no gradient that someone wants."""

import copy
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from checking import activation, as_block, check, decibels, weight
from measuring import bytes_left_by
from torch.utils._python_dispatch import TorchDispatchMode

import actnn


class Launches(TorchDispatchMode):
    """Counts the operators that touch a large tensor."""

    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, out = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        is_large = any(isinstance(x, torch.Tensor) and x.numel() >= 2**13 for x in (*args, out))
        if (is_large or name == "run") and not (func.is_view or "empty" in name or "view" in name):
            self.names[name] += 1
        return out


def batch_norm_relu(x, w, see, in_place=False):
    return F.relu(see(F.batch_norm(x, None, None, w, w, True)), in_place)


def gated(x, w, see):
    return see(F.silu(x)) * (x + 1)


def rms_norm(x, w, see):
    wide = x.float()
    square = see(see(wide.pow(2)).mean(-1, keepdim=True))
    return w * see(see(wide * see(torch.rsqrt(see(square + 1e-6)))).to(x.dtype))


def rms_norm_of_t5(x, w, see):
    return w * (x * torch.rsqrt(see(x.float()).pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


ROWS, IMAGES = (4, 64, 64), (4, 64, 7, 7)
BATCH_NORM = {"run": 2, "native_batch_norm_backward": 1}
# The function, the shape of x, and the launches of backward on tensors as large as x.
CASES = {
    "batch norm, relu": (batch_norm_relu, IMAGES, BATCH_NORM),
    "batch norm, relu in place": (lambda *a: batch_norm_relu(*a, True), IMAGES, BATCH_NORM),
    "batch norm over rows": (batch_norm_relu, (256, 64), BATCH_NORM),
    "layer norm": (
        lambda x, w, _: F.layer_norm(x, [64], w, w),
        ROWS,
        {"run": 1, "native_layer_norm_backward": 1},
    ),
    "rms norm": (lambda x, w, _: F.rms_norm(x, [64], w), ROWS, {"run": 1, "sum": 1}),
    "rms norm by hand": (rms_norm, ROWS, {"run": 1, "sum": 1}),
    "rms norm of T5": (rms_norm_of_t5, ROWS, {"run": 1, "sum": 1}),
    "gelu": (lambda x, *_: F.gelu(x), ROWS, {"run": 1}),
    "gated": (gated, ROWS, {"run": 1}),
    "cross entropy": (
        lambda x, *_: F.cross_entropy(x, torch.arange(256) % 64),
        (256, 64),
        {"run": 1},
    ),
}


def frozen():
    compressor = actnn.Compressor(bits=8, adaptive=False)
    compressor.freeze()
    return compressor


def forward(name, scope, see=lambda x: x, dtype=torch.bfloat16, traced=False):
    function, shape, _ = CASES[name]
    function = as_block(function) if traced else function
    torch.manual_seed(0)
    x, w = activation(*shape, dtype=dtype), weight(64, dtype=dtype)
    with scope:
        out = function(x.clone(), w, see)
    return out, torch.randn_like(out), [x, w]


@pytest.mark.parametrize("name", CASES)
def test_backward_reads_the_codes_in_few_launches(name):
    found = []
    for scope in (nullcontext(), frozen()):
        out, grad, leaves = forward(name, scope, traced=name != "cross entropy")
        with Launches() as launches:
            found.append(torch.autograd.grad(out, leaves, grad, materialize_grads=True))
    assert launches.names == CASES[name][2]
    assert min(map(decibels, *found)) > 30


def by_hook(x, got, _):
    x.register_hook(got.append)


def by_node(x, got, _):
    x.grad_fn.register_prehook(lambda gradients: got.append(gradients[0]))


def by_a_hook_after_the_forward_pass(x, got, later):
    later.append(lambda: x.register_hook(got.append))


@pytest.mark.parametrize("watch", [by_hook, by_node, by_a_hook_after_the_forward_pass])
@pytest.mark.parametrize(
    ("name", "nth"),
    [
        ("batch norm, relu", 0),
        ("gated", 0),
        ("rms norm of T5", 0),
        *(("rms norm by hand", n) for n in (0, 3, 5)),
    ],
)
def test_a_gradient_that_is_watched_is_the_true_one(name, nth, watch, traced):
    def watched(scope):
        got, later, count = [], [], iter(range(9))

        def see(x):
            if next(count) == nth:
                watch(x, got, later)
            return x

        out, grad, leaves = forward(name, scope, see, traced=traced)
        while later:
            later.pop()()
        out.backward(grad)
        return got[0], leaves[0].grad

    assert min(map(decibels, watched(frozen()), watched(nullcontext()))) > 30


@pytest.mark.parametrize("name", ["batch norm, relu in place", "gated", "rms norm by hand"])
def test_a_retained_graph_keeps_nothing_of_a_partial_pass(name, traced):
    out, grad, leaves = forward(name, frozen(), traced=traced)
    first = torch.autograd.grad(out, leaves[0], grad, retain_graph=True)

    def partial_pass():
        torch.autograd.grad(out, leaves[1], 3 * grad, retain_graph=True, allow_unused=True)

    assert bytes_left_by(partial_pass, out.device)[1] <= leaves[1].nbytes
    assert torch.equal(torch.autograd.grad(out, leaves[0], grad)[0], first[0])
    with pytest.raises(RuntimeError, match="second time"):
        out.backward(grad)


@pytest.mark.parametrize("is_earlier", [False, True])
@pytest.mark.parametrize("name", ["batch norm, relu", "gated", "rms norm by hand"])
def test_a_hook_on_a_node_can_change_its_gradients(name, is_earlier):
    found = []
    for scope in (nullcontext(), frozen()):
        out, grad, leaves = forward(name, scope)
        node = out.grad_fn
        if is_earlier:
            node = node.next_functions[name.startswith("rms")][0]
            node = node.next_functions[0][0] if name.startswith("rms") else node
            node.register_prehook(lambda given: (given[0].abs(), *given[1:]))
        else:
            node.register_hook(
                lambda results, _: tuple(x if x is None else x.abs() for x in results)
            )
        found += torch.autograd.grad(out, leaves[0], grad)
    assert decibels(*found) > 30


def test_where_no_gradient_arrives_a_weight_gets_none(traced):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: None)

    w = weight(64, 64)
    with frozen():
        out = (as_block(F.linear) if traced else F.linear)(activation(*ROWS).clone(), w)
    Stop.apply(out).sum().backward()
    assert w.grad is None


def shared_through_a_function(x):
    """No mode sees the second reader of `gate`."""

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.new_zeros(x.shape).add_(x, alpha=2))
        backward = staticmethod(lambda _, grad: 2 * grad)

    gate = F.silu(x)
    return Double.apply(gate) + gate * (x + 1)


def test_what_else_flows_into_a_node_is_added():
    found, x = [], activation(*ROWS)
    for scope in (nullcontext(), frozen()):
        with scope:
            out = shared_through_a_function(x.clone())
        found += torch.autograd.grad(out.square().sum(), x)
    assert decibels(*found) > 35


@pytest.mark.parametrize(
    "statistic",
    [
        lambda x, y: torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x, y: torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + y.mean(-1, keepdim=True).exp()),
        lambda x, y: torch.rsqrt(x.pow(2).mean(-2).unsqueeze(-1)),
        lambda x, y: torch.rsqrt(
            x.pow(2).mean(0, keepdim=True).mean(-1, keepdim=True) + torch.ones(4, 1, 1)
        ),
        lambda x, y: torch.rsqrt(
            torch.add(torch.ones(1), x.pow(2).mean(-1, keepdim=True), alpha=3)
        ),
        lambda x, y: torch.rsqrt(x.pow(2).sum(-1, keepdim=True)),
        lambda x, y: torch.rsqrt(x.sigmoid().mean(-1, keepdim=True)),
        lambda x, y: torch.rsqrt((x + 1).pow(2).mean(-1, keepdim=True)),
    ],
)
def test_what_only_looks_like_an_rms_norm(statistic):
    def function(x, y, w):
        return w * (x * statistic(x, y)) + y

    check(
        function,
        activation(*ROWS),
        activation(*ROWS),
        weight(64),
        floor=33,
        kept=None,
        saves=0.5,
        traced=True,
    )


def test_one_rebuild_serves_queries_keys_and_values():
    x, weights = activation(*ROWS), [weight(64, 64) for _ in range(3)]

    def function(x, *weights):
        normalized = F.layer_norm(x, [64])
        return sum(F.linear(normalized, w) for w in weights)

    with frozen():
        out = as_block(function)(x.clone(), *weights)
    grad = torch.randn_like(out)
    with Launches() as launches:
        out.backward(grad)
    assert launches.names["run"] == 2  # and the norm's own
    check(function, x, *weights, floor=38, kept="packed derived", traced=True)


def test_autocast_holds_no_copy_of_a_weight():
    x, w = activation(64, 256), weight(256, 256)
    with torch.autocast(x.device.type, torch.bfloat16), frozen():
        F.linear(x.clone(), weight(256, 256))  # whatever the first use allocates
        out, held = bytes_left_by(lambda: F.linear(x.clone(), w), x.device)
        assert torch.is_autocast_cache_enabled()
    assert held - out.nbytes < w.numel()


def test_a_residual_block_derives_its_input_from_the_block_before_it():
    class Residual(torch.nn.Module):
        def __init__(self):
            super().__init__()
            convolutions = (torch.nn.Conv2d(16, 16, 1, bias=False) for _ in range(2))
            self.body = torch.nn.Sequential(*convolutions, torch.nn.BatchNorm2d(16))

        def forward(self, x):
            return (self.body(x) + x).relu()

    plain, x = torch.nn.Sequential(*(Residual() for _ in range(6))), torch.randn(8, 16, 16, 16)
    ours, found = actnn.compress(copy.deepcopy(plain), bits=6, adaptive=False), []
    for model in (ours, plain):
        loss = model(x).square().mean()
        model[1].body[2].bias.data.add_(5)
        found.append(torch.autograd.grad(loss, [block.body[0].weight for block in model]))
    assert min(map(decibels, *found)) > 25
    first = [row["kept"] for row in actnn.report(ours).rows if row["module"].endswith("body.0")]
    assert first == ["packed", *["derived"] * 3, "packed", "derived"]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 1, 1)])
def test_the_gradients_of_an_unpacked_tensor_are_stacked(order):
    def function(x):
        a, b, c = (x[:, at] for at in order)
        return a * b + c.sin()

    x, compressor = activation(64, 3, 64), actnn.Compressor(max_noise=0)
    with compressor:
        out = as_block(function)(x * 1).sum()
    with torch.profiler.profile() as trace:
        (found,) = torch.autograd.grad(out, x)
    torch.testing.assert_close(found, *torch.autograd.grad(function(x).sum(), x))
    names = {each.name for each in trace.events()}
    assert ("aten::select_backward" in names) == (len(set(order)) < 3)


def test_a_block_makes_no_view_twice_and_none_that_it_undoes():
    def function(x, a, b):
        return F.linear(F.linear(x, a), b) + F.linear(x, b)

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            views.append(func.is_view or "view" in str(func))
            return func(*args, **(kwargs or {}))

    counts, found = [], []
    inputs, block = (activation(4, 16, 32), weight(32, 32), weight(32, 32)), as_block(function)
    for scope in (actnn.Compressor(max_noise=0), nullcontext()):
        with scope:
            out, views = block(*inputs), []
        with Counting():
            found.append(torch.autograd.grad(out, inputs, torch.ones_like(out)))
        counts.append(sum(views))
    assert counts[0] < 0.6 * counts[1]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_layer_derives_its_input_from_a_batch_norm_on_the_eager_path(layout, in_place, traced):
    def function(x, scale, shift, w):
        h = F.relu(F.batch_norm(x, None, None, scale, shift, training=True), in_place)
        return layer(F.dropout(h, 0.25), w)

    layer = as_block(F.conv2d) if traced else F.conv2d
    x = activation(8, 16, 16, 16).detach().contiguous(memory_format=layout).requires_grad_()
    report = check(function, x, weight(16), weight(16), weight(8, 16, 1, 1), floor=38, kept=None)
    kinds = [row["kept"] for row in report.rows if row["shape"] == tuple(x.shape)]
    assert kinds == ["packed", "mask", "mask", "derived"]
