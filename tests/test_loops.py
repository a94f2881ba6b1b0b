"""Training loops as people really write them, each beside plain PyTorch."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from checking import activation, check, decibels, weight
from measuring import step_memory
from small_models import ConvNet, Transformer, twins
from torch import nn
from torch.nn.utils import parametrizations

import actnn

LOOPS = []


def loop(function):
    """It gets two models and a batch, and leaves gradients in the models or returns tensors."""
    LOOPS.append(function)
    return function


def mlp():
    layers = nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 256), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(256, 64))


def size(x):
    return x.square().mean()


@loop
def retained_graph(a, b, x):
    loss = size(a(x))
    loss.backward(retain_graph=True)
    loss.backward()


@loop
def two_losses(a, b, x):
    y = a(x)
    size(y).backward(retain_graph=True)
    y.sin().mean().backward()


@loop
def several_forwards_then_one_backward(a, b, x):
    sum(size(a(x * scale)) for scale in (1, 2, 3)).backward()


@loop
def backwards_in_another_order(a, b, x):
    for loss in reversed([size(a(x * scale)) for scale in (1, 2, 3)]):
        loss.backward()


@loop
def forwards_that_are_dropped(a, b, x):
    a(x * 3)
    loss = size(a(x))
    a(x * 2)
    loss.backward()


@loop
def teacher_in_eval(a, b, x):
    size(a(x) - b.eval()(x).detach()).backward()


@loop
def teacher_under_no_grad(a, b, x):
    y = a(x)
    with torch.no_grad():
        target = b(x)
    size(y - target).backward()


@loop
def alternating_gan_steps(a, b, x):
    fake = a(x)
    (F.softplus(b(fake.detach())).mean() + F.softplus(-b(x)).mean()).backward()
    b.requires_grad_(False)
    F.softplus(-b(fake)).mean().backward()
    b.requires_grad_(True)


@loop
def one_model_inside_the_other(a, b, x):
    with a[2].register_forward_hook(lambda _, __, y: y * b(y[:, :64]).repeat(1, 4)):
        size(a(x)).backward()


@loop
def two_threads(a, b, x):
    start = threading.Barrier(2)

    def train(model):
        start.wait()
        with x.device:
            size(model(x)).backward()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, (a, b)))


@loop
def replicas_in_threads(a, b, x):
    """As DataParallel makes and runs them."""

    def replica():
        made = a._replicate_for_data_parallel()
        for name, layer in a.named_children():
            made._modules[name] = layer._replicate_for_data_parallel()
            for key, parameter in layer.named_parameters():
                setattr(made._modules[name], key, parameter.clone())
        return made

    with ThreadPoolExecutor(2) as pool:
        parts = pool.map(lambda model, part: model(part), [replica(), replica()], x.chunk(2))
        size(torch.cat(list(parts))).backward()


def interrupted(failure, is_in_backward):
    def run(a, b, x):
        def fail(*_):
            raise failure

        register = (
            a[3].register_full_backward_hook if is_in_backward else a[3].register_forward_hook
        )
        with register(fail), pytest.raises(failure):
            size(a(x)).backward()
        a.zero_grad()
        size(a(x)).backward()

    run.__name__ = f"{failure.__name__} in {'backward' if is_in_backward else 'forward'}"
    return run


LOOPS += [interrupted(kind, late) for kind in (ValueError, KeyboardInterrupt) for late in (0, 1)]


@loop
def gradient_penalty(a, b, x):
    x = x.clone().requires_grad_()
    slope = torch.autograd.grad(a(x).sum(), x, create_graph=True)[0]
    size(slope.norm(dim=1) - 1).backward()


@loop
def meta_learning(a, b, x):
    named = dict(a.named_parameters())
    inner = torch.autograd.grad(size(a(x)), list(named.values()), create_graph=True)
    adapted = {name: p - 0.5 * g for (name, p), g in zip(named.items(), inner, strict=True)}
    size(torch.func.functional_call(a, adapted, (x.flip(1),))).backward()


@loop
def gradient_of_the_input(a, b, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(size(a(x)), x)


@loop
def anomaly_mode(a, b, x):
    with torch.autograd.set_detect_anomaly(True):
        size(a(x)).backward()


@loop
def hooks_on_tensors_and_modules(a, b, x):
    seen = []

    def watch(module, inputs, y):
        y.register_hook(lambda grad: seen.append(grad) or 2 * grad)
        y.retain_grad()
        outputs.append(y)

    outputs = []
    with (
        a[2].register_forward_hook(watch),
        a[3].register_full_backward_hook(lambda _, below, above: seen.append(below[0])),
        a[0].weight.register_hook(lambda grad: seen.append(grad)),
    ):
        size(a(x)).backward()
    assert len(seen) == 3  # once each, even in a pass that the controller measures
    return [*seen, outputs[0].grad]


@loop
def tied_weights(a, b, x):
    size(F.linear(a[:3](a(x)), a[0].weight.T)).backward()


def results(function, a, b, x):
    a.zero_grad(), b.zero_grad()
    found = function(a, b, x) or ()
    return [*found, *(p.grad for m in (a, b) for p in m.parameters() if p.grad is not None)]


@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
def test_a_loop(function):
    plain, x = [mlp(), mlp()], torch.randn(1024, 64)
    ours = [actnn.compress(copy.deepcopy(model), bits=8) for model in plain]
    expected = results(function, *plain, x)
    for _ in range(4):  # passes that are measured, and one that is not
        found = results(function, *ours, x)
        ratios = [decibels(*pair) for pair in zip(found, expected, strict=True)]
        assert 28 < min(ratios) < 70
    report = actnn.report(ours[0])
    assert report.bytes_after < report.bytes_before / 3
    gc.collect()  # a traceback may be in a cycle
    assert actnn.report(ours[0]).bytes_live == 0


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda y: size(f(y)))(x),
        lambda f, x: torch.func.vmap(torch.func.grad(lambda y: size(f(y))))(x.view(4, -1, 64)),
        lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
        lambda f, x: torch.func.jacrev(lambda y: f(y).mean(0)[:2])(x),
    ],
)
def test_function_transforms_are_exact(transform):
    (plain, ours), x = twins(mlp), torch.randn(256, 64)
    assert torch.equal(transform(ours, x), transform(plain, x))


def test_forward_mode_is_exact():
    (plain, ours), x = twins(mlp), torch.randn(256, 64)
    with forward_ad.dual_level():
        a, b = (forward_ad.unpack_dual(m(forward_ad.make_dual(x, x))) for m in (plain, ours))
    assert torch.equal(a.tangent, b.tangent)


@pytest.mark.parametrize(
    "wrap",
    [parametrizations.weight_norm, parametrizations.spectral_norm, parametrizations.orthogonal],
)
@pytest.mark.parametrize("compress_first", [False, True])
def test_parametrizations(wrap, compress_first):
    models, x = [], torch.randn(512, 64)
    for is_ours in (False, True):
        torch.manual_seed(0)
        model = mlp()
        if is_ours and compress_first:
            actnn.compress(model, bits=8)
        wrap(model[3])
        models.append(actnn.compress(model, bits=8) if is_ours and not compress_first else model)
        size(model(x)).backward()
    for a, b in zip(*(model.parameters() for model in models), strict=True):
        assert decibels(b.grad, a.grad) > 32
    rows = actnn.report(models[1]).rows
    assert {row["shape"][0] for row in rows if row["kept"] == "packed"} == {512}


class Broadcast(torch.autograd.Function):
    """One node for all weights, as DataParallel has."""

    @staticmethod
    def forward(ctx, *weights):
        return tuple(x.clone() for x in weights)

    @staticmethod
    def backward(ctx, *gradients):
        return gradients


@pytest.mark.parametrize("arrival", ["broadcast", "leaves", "functional call"])
def test_a_weight_is_a_weight_however_it_arrived(arrival):
    model = actnn.compress(nn.Sequential(*(nn.Linear(64, 64) for _ in range(40))))
    names, weights = zip(*model.named_parameters(), strict=True)
    if arrival == "broadcast":
        replica, copies = model._replicate_for_data_parallel(), iter(Broadcast.apply(*weights))
        for name, layer in model.named_children():
            made = replica._modules[name] = layer._replicate_for_data_parallel()
            made.weight, made.bias = next(copies), next(copies)
        replica(torch.randn(100, 64))
    else:
        source = (lambda x: x.detach().requires_grad_()) if arrival == "leaves" else (lambda x: x)
        stand_ins = {name: source(x) * 2 for name, x in zip(names, weights, strict=True)}
        torch.func.functional_call(model, stand_ins, torch.randn(100, 64))
    packed = [row["shape"] for row in actnn.report(model).rows if row["kept"] == "packed"]
    assert packed == [(100, 64)] * 40


def test_a_small_sparse_result():
    scale = torch.ones((), requires_grad=True)
    with pytest.warns(UserWarning, match="compressed nothing"), actnn.Compressor():
        total = (torch.eye(20).to_sparse() * scale).to_dense().sum()
    assert torch.autograd.grad(total, scale)[0] == 20


def test_a_square_tensor_beside_its_transpose():
    def function(x, w):
        return F.linear(x, w) * 2 + F.linear(x.T, w)

    check(function, activation(128, 128), weight(128, 128), floor=40, saves=3.5)


@pytest.mark.parametrize("uses_the_store", [False, True])
def test_a_backward_that_writes_into_its_saved_tensor(uses_the_store):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            actnn.save_for_backward(ctx, x, lossy=[x] if uses_the_store else [])
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return actnn.saved_tensors(ctx)[0].mul_(2).mul_(grad)

    x, w = activation(256, 64), weight(64, 64)
    exact = torch.autograd.grad(size(F.linear(x.sin(), w) + x.sin() ** 2), (x, w))
    with actnn.Compressor(bits=8):
        y = x.sin()
        loss = size(F.linear(y, w) + Square.apply(y))
    assert min(map(decibels, torch.autograd.grad(loss, (x, w)), exact)) > 38


@pytest.mark.parametrize("layer", [nn.LayerNorm, nn.BatchNorm1d])
def test_a_leading_dimension_over_65535(layer):
    model = nn.Sequential(nn.Linear(8, 8), layer(8), nn.ReLU(), nn.Linear(8, 8), nn.GELU())
    check(lambda x, _: model(x), activation(70_001, 8), model[3].weight, floor=32, saves=2)


def test_attention_under_a_mask_of_minus_infinity():
    mask = torch.zeros(64, 64).masked_fill(torch.ones(64, 64).triu(1).bool(), -torch.inf)

    def by_hand(q, k, v):
        return (q @ k.mT / 8 + mask).softmax(-1) @ v

    def fused(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask)

    for function in (by_hand, fused):
        check(
            function, *(activation(8, 4, 64, 32) for _ in range(3)), floor=34, saves=3, traced=True
        )


@pytest.mark.cpu
@pytest.mark.parametrize("has_backward", [True, False])
@pytest.mark.slow
def test_memory_is_flat_over_2000_steps_without_a_collector(has_backward):
    model = actnn.compress(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)))
    x = torch.randn(64, 32)

    def train(steps):
        for _ in range(steps):
            loss = size(model(x.roll(1, 0).mul_(-1)))
            if has_backward:
                loss.backward()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        tensors = train(256)
        objects = len(gc.get_objects())
        assert train(2048) <= tensors
        assert len(gc.get_objects()) < objects + 100
    finally:
        gc.enable()
    assert actnn.report(model).bytes_live == 0


# ---- Mixed precision


@pytest.mark.parametrize("kind", [Transformer, ConvNet])
@pytest.mark.parametrize("precision", ["bfloat16 weights", "bfloat16", "float16"])
def test_half_precision_holds_a_fifth_at_4_bits(kind, precision, device):
    plain, ours = twins(kind, bits=4)
    batch, mixed = kind.batch(0), nullcontext()
    if precision == "bfloat16 weights":
        plain.bfloat16(), ours.bfloat16()
        batch = batch.bfloat16() if batch.is_floating_point() else batch
    else:
        mixed = torch.autocast(device.type, getattr(torch, precision))

    def loss(model):
        with mixed:
            return model(batch)

    for model in (plain, ours):
        loss(model).backward()
    found, exact = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (ours, plain))
    assert decibels(found, exact) > 14
    before, after = (step_memory(lambda m=m: loss(m), device, True).held for m in (plain, ours))
    assert (5 if device.type == "cpu" else 4.8) * after <= before  # CUDA's own nodes keep less


def test_a_grad_scaler_skips_what_overflows_and_the_controller_ignores_it(device):
    outcomes = []
    for model in twins(max_noise=0.01):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**28, backoff_factor=2.0**-6)
        for number in range(10):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = model(model.batch(number, size=2))  # float16 is slow on a CPU
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        outcomes.append(
            (scaler.get_scale(), torch.cat([p.grad.flatten() for p in model.parameters()]))
        )
    (scale, exact), (same_scale, found) = outcomes
    assert scale == same_scale < 2.0**28
    assert decibels(found, exact) > 18
    assert 0 < actnn.report(model).noise < 0.01
