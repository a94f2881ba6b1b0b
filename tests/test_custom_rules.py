"""Other people's Functions, with and without the store."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from checking import activation, check, check_exact, weight
from torch.nn.modules._functions import SyncBatchNorm

import actnn


class Snake(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, frequency):
        actnn.save_for_backward(ctx, x, None, frequency, lossy=[x])
        return x + torch.sin(x * frequency)

    @staticmethod
    def backward(ctx, grad):
        x, nothing, frequency = actnn.saved_tensors(ctx)
        assert nothing is None
        cosine = grad * torch.cos(x * frequency)
        return grad + cosine * frequency, (cosine * x).sum(0)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        actnn.save_for_backward(ctx, x, lossy=[x])
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * actnn.saved_tensors(ctx)[0].cos()


class Scribbler(torch.autograd.Function):
    """Writes its gradient over what it saved, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.mul_(2 * grad)


@pytest.mark.parametrize("order", [1, 2])
def test_a_function_can_use_the_store(order):
    report = check(Snake.apply, activation(256, 256), weight(256), floor=28, saves=3.5, order=order)
    assert [(row["operator"], row["kept"]) for row in report.rows] == [("Snake", "packed")]


@pytest.mark.filterwarnings("error:actnn never sees")
def test_a_registered_rule_replaces_an_operator():
    x = activation(256, 256)
    actnn.register_rule(torch.sin, Sine.apply)
    try:
        check(torch.sin, x, floor=34, saves=3.5)
    finally:
        actnn.register_rule(torch.sin, None)
    check_exact(torch.sin, x)


@pytest.mark.parametrize("function", [lambda x: x.sin(), Sine.apply])
def test_a_rule_that_would_be_ignored_warns(function):
    with pytest.warns(UserWarning, match="will be ignored"):
        actnn.register_rule(function, Sine.apply)
    actnn.register_rule(function, None)


def test_a_second_order_through_a_result_that_is_packed():
    class Exponential(Sine):
        @staticmethod
        def forward(ctx, x):
            y = x.exp()
            actnn.save_for_backward(ctx, y, lossy=[y])
            return y

        @staticmethod
        def backward(ctx, grad):
            return grad * actnn.saved_tensors(ctx)[0]

    check(Exponential.apply, activation(64, 64, scale=0.3), floor=34, order=2)


def test_what_a_foreign_function_keeps_is_reported():
    def function(x, w):
        return F.linear(x * 2, w).sum() + F.relu(Scribbler.apply(x)).sum()

    report = check(function, activation(256, 256), weight(8, 256), floor=30)
    assert any(row["operator"] == "Scribbler" and row["bytes_after"] for row in report.rows)


@pytest.fixture
def one_process(tmp_path, device, monkeypatch):
    """A process group of one. Torch has SyncBatchNorm's kernels for CUDA alone: stand in."""

    def wide(vector):
        return vector[:, None, None]

    def statistics(x, eps):
        return x.mean((0, 2, 3)), (x.var((0, 2, 3), correction=0) + eps).rsqrt()

    def normalize(x, w, b, mean, inverse, eps):
        return (x - wide(mean)) * wide(inverse * w) + wide(b)

    def reduce(grad, x, mean, inverse, *_):
        total, moment = grad.sum((0, 2, 3)), (grad * (x - wide(mean))).sum((0, 2, 3))
        return total, moment, moment * inverse, total

    def spread(grad, x, mean, inverse, w, total, moment, count):
        along = (x - wide(mean)) * wide(moment * inverse**2)
        return (grad - (wide(total) + along) / count.sum()) * wide(inverse * w)

    for name, function in {
        "stats": statistics,
        "gather_stats_with_counts": lambda x, means, inverses, *_: (means[0], inverses[0]),
        "elemt": normalize,
        "backward_reduce": reduce,
        "backward_elemt": spread,
    }.items():
        monkeypatch.setattr(torch, f"batch_norm_{name}", function)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.cpu
def test_sync_batch_norm_across_processes(one_process):
    """Its backward cannot run twice, so its noise could not be measured, and it stays exact."""

    def function(x, w, b):
        return SyncBatchNorm.apply(x, w, b, None, None, 1e-5, 0.1, one_process, 1).relu_()

    check(function, activation(8, 16, 20, 20), weight(16), weight(16), kept="mask", saves=1.9)


def test_sync_batch_norm_in_one_process():
    check(torch.nn.SyncBatchNorm(16), activation(8, 16, 20, 20), floor=40, saves=3.5)
