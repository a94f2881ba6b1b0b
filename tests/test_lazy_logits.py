"""Losses and other readers of lazy logits, each beside plain PyTorch."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from checking import decibels, same_bits
from measuring import step_memory
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

import actnn
from actnn.plan import hardware, heads

BATCH, LENGTH, DEPTH, CLASSES = 3, 70, 32, 1000
WHOLE = "computed the logits whole"


class Model(nn.Module):
    """Its head is the only layer that keeps anything, so that gradients are exact."""

    def __init__(self, after=None, depth=DEPTH, classes=CLASSES, bias=True):
        super().__init__()
        self.hidden = nn.Parameter(3 * torch.randn(BATCH, LENGTH, depth))
        self.head, self.after = nn.Linear(depth, classes, bias), after
        self.by_class = nn.Parameter(torch.randn(classes))
        self.scale = nn.Parameter(torch.tensor(0.7))

    def forward(self):
        logits = self.head(self.hidden + 1)
        return logits if self.after is None else self.after(logits, self)


def labels(classes=CLASSES):
    found = torch.arange(BATCH * LENGTH).view(BATCH, LENGTH) * 37 % classes
    return found.where(found % 5 > 0, -100)


def tokens():
    return labels().clamp(min=0)[..., None]


def entropy_loss(logits, target=None, **options):
    target = labels(logits.shape[-1]) if target is None else target
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.flatten(), **options)


def outcome(model, loss):
    """The value, and the gradients of a sum with unequal weights."""
    model.zero_grad()
    value = loss(model)
    weights = torch.arange(value.numel()).view(value.shape).cos() + 0.5
    (value * weights).sum().backward()
    return value.detach(), [p.grad for p in model.parameters() if p.grad is not None]


def whole_for(model):
    return [row["operator"] for row in actnn.report(model).rows if row["reason"] == WHOLE]


def compare(model, loss=lambda model: model(), floor=100, **options):
    ours = actnn.compress(copy.deepcopy(model), lazy_logits=True, **options)
    (value, gradients), (exact_value, exact) = outcome(ours, loss), outcome(model, loss)
    assert (value.shape, value.dtype) == (exact_value.shape, exact_value.dtype)
    for found, expected in zip([value, *gradients], [exact_value, *exact], strict=True):
        assert decibels(found, expected) > floor
    assert any(row["shape"][-1] == len(model.head.weight) for row in actnn.report(ours).rows)
    return ours


def class_weights():
    return torch.linspace(0.1, 2, CLASSES)


def by_sequence(z, _):
    picks = [row.log_softmax(-1).gather(-1, at) for row, at in zip(z / 0.7, tokens(), strict=True)]
    return torch.stack(picks)


def scaled_in_place(z, _):
    z /= 3
    z *= 2
    return entropy_loss(z.add_(1).tanh_() * 5)


def entropy_in_chunks(z, _):
    parts = [F.log_softmax(chunk, dim=-1) for chunk in z.reshape(-1, CLASSES).split(50)]
    return torch.cat([-(each.exp() * each).sum(-1) for each in parts])


def unlikely():
    return torch.arange(CLASSES) % 7 == 6


LAZY = {
    "mean": lambda z, _: entropy_loss(z),
    "sum, divided later": lambda z, _: entropy_loss(z, reduction="sum") / 17,
    "none": lambda z, _: entropy_loss(z, reduction="none"),
    "ignore_index": lambda z, _: entropy_loss(z, tokens(), ignore_index=37),
    "class weights": lambda z, _: entropy_loss(z, weight=class_weights()),
    "smoothing": lambda z, _: entropy_loss(z, label_smoothing=0.2, reduction="none"),
    "both": lambda z, _: entropy_loss(z, weight=class_weights(), label_smoothing=0.2),
    "classes second": lambda z, _: F.cross_entropy(z.transpose(1, 2), labels(), reduction="none"),
    "time first": lambda z, _: entropy_loss(z.transpose(0, 1), labels().T, reduction="none"),
    "one row": lambda z, _: F.cross_entropy(z[1, 3], labels()[1, 3]),
    "shift": lambda z, _: entropy_loss(z[..., :-1, :].contiguous().float(), labels()[:, 1:]),
    "padded rows": lambda z, _: entropy_loss(
        F.pad(z[:, 2:], (0, 0, 2, 0), value=1.0), reduction="none"
    ),
    "padded classes": lambda z, _: entropy_loss(F.pad(z, (3, 90), value=-2.0)),
    "fewer classes": lambda z, _: entropy_loss(z[..., 70:900][..., 5:]),
    "mask": lambda z, _: F.cross_entropy(z[labels() > 0], labels()[labels() > 0]),
    "positions": lambda z, _: z[torch.arange(3), torch.tensor([5, 1, 5])].logsumexp(1),
    "index_select": lambda z, _: z.index_select(1, torch.tensor([9, 2])).logsumexp(2),
    "soft cap": lambda z, _: entropy_loss(torch.tanh(z / 3) * 3),
    "in place": scaled_in_place,
    "learnt scale and bias": lambda z, model: entropy_loss(model.scale * z + model.by_class),
    "banned classes": lambda z, _: z.masked_fill(unlikely(), -torch.inf).logsumexp(-1),
    "a banned tile": lambda z, _: z.masked_fill(torch.arange(CLASSES) < 700, -torch.inf).logsumexp(
        -1
    ),
    "nll_loss": lambda z, _: F.nll_loss(z.log_softmax(-1).flatten(0, 1), labels().flatten()),
    "gather": lambda z, _: z.gather(-1, tokens()) - z.logsumexp(-1, keepdim=True),
    "by hand": lambda z, _: (z - z.logsumexp(-1, keepdim=True)).take_along_dim(tokens(), -1),
    "by sequence": by_sequence,
    "z-loss": lambda z, _: entropy_loss(z) + 0.1 * z.logsumexp(-1).square().mean(),
    "squares": lambda z, _: z.pow(2).mean(),
    "entropy": entropy_in_chunks,
    "entropy by softmax": lambda z, _: z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1),
    "detached factor": lambda z, _: (z.detach().softmax(-1) * (z * 2).log_softmax(-1)).sum(-1),
    "by index": lambda z, _: z.flatten(0, 1).log_softmax(-1)[torch.arange(210), tokens().view(-1)],
    "Categorical": lambda z, _: Categorical(logits=z, validate_args=False).log_prob(
        tokens()[..., 0]
    ),
    "NumPy's words": lambda z, _: z.logsumexp(axis=-1, keepdims=True) + z.topk(2, axis=2).values,
    "two clamps": lambda z, _: (
        z.clamp(z / 2, None).logsumexp(2) - z.clamp(None, z / 2).logsumexp(2)
    ),
    "unread rows that are not finite": lambda z, model: (
        z + model.by_class + torch.where(labels() > 0, 0, -torch.inf)[..., None]
    )[labels() > 0].logsumexp(-1),
    "topk": lambda z, _: z.topk(5).values + z.max(-1, keepdim=True).values,
}


@pytest.mark.parametrize("name", LAZY)
def test_losses_run_in_slices(name):
    assert not whole_for(compare(Model(LAZY[name])))
    outside = compare(Model(), lambda model: LAZY[name](model(), model))
    assert not whole_for(outside)
    assert "Logits: in slices, at head" in str(actnn.report(outside))


@pytest.mark.parametrize("name", ["both", "padded rows", "by sequence", "learnt scale and bias"])
def test_tiles_that_cut_rows_and_classes(name, tiny_slices):
    assert heads.tile_shape(BATCH * LENGTH, CLASSES, hardware.PRESETS["cpu"]) == (128, 64)
    assert not whole_for(compare(Model(LAZY[name])))


@pytest.mark.parametrize("name", ["mean", "soft cap", "by sequence", "shift", "in place"])
def test_second_derivatives(name):
    def penalty(model):
        weights = [model.hidden, model.head.weight]
        first = torch.autograd.grad(model().square().sum(), weights, create_graph=True)
        return sum(x.square().sum() for x in first)

    compare(Model(LAZY[name]), penalty, floor=90)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


def hooked(z):
    view = z[:, :-1]
    view.register_hook(lambda grad: grad.clamp_(min=-1e-3))
    return entropy_loss(view * 2, labels()[:, 1:])


def retained(z):
    z.retain_grad()
    (loss := entropy_loss(z / 2)).logits = z
    return loss


def written(write):
    def loss(z):
        view = z.view(-1, CLASSES)
        write(z, view)
        return entropy_loss(Reversed.apply(z[:])) + view.square().mean()

    return loss


EAGER = {
    "cumsum": lambda z: z.cumsum(1),
    "beside a scaled loss": lambda z: entropy_loss(z / 2) + z.std(),
    "retain_grad": retained,
    "transpose_": lambda z: entropy_loss(z.transpose_(0, 1), labels().T) + z[0].sum(),
    "a view's unsqueeze_": lambda z: z[1].unsqueeze_(0).mul_(2).sum(1) + z.mean(),
    "classes by index": lambda z: z[:, :, torch.tensor([1, 5]), ...],
    "a row by a tensor": written(lambda z, _: z[torch.tensor(1)].mul_(2)),
    "beside a loss": lambda z: entropy_loss(z) + (z * 2).sin().mean(),
    "after a softmax": lambda z: z[:, 1:].float().softmax(-1)[..., 3],
    "soft labels": lambda z: F.cross_entropy(z[0], torch.full((LENGTH, CLASSES), 1 / CLASSES)),
    "repeated rows": lambda z: z[torch.tensor([0, 0, 1])].logsumexp(-1),
    "across rows": lambda z: z.log_softmax(1),
    "split classes": lambda z: z.view(BATCH, LENGTH, 10, -1).logsumexp(-1),
    "in a loop": lambda z: torch.cat([row.tanh().std(-1) for row in z]),
    "float64": lambda z: entropy_loss(z.double()),
    "a hook": hooked,
    "a Function": lambda z: entropy_loss(Reversed.apply(z)),
    "setitem": written(lambda z, _: z.__setitem__((..., 3), -5.0)),
    "write to a view": written(lambda _, view: view[10:].tanh_()),
    "write to its base": written(lambda z, _: z.mul_(2)),
    "write to a column": written(lambda _, view: view[:, 3].mul_(9)),
    "write with no history": written(lambda z, _: z.detach()[1].zero_()),
}


@pytest.mark.parametrize("name", EAGER)
def test_any_other_use_works_and_is_reported(name):
    ours = compare(Model(), lambda model: EAGER[name](model()))
    assert f"Logits: computed whole, for {whole_for(ours)[0]}" in str(actnn.report(ours))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_loss(reentrant):
    compare(Model(lambda z, _: checkpoint(entropy_loss, z * 2, labels(), use_reentrant=reentrant)))


def test_a_compiled_loss():
    loss = torch.compile(lambda z: entropy_loss(z * 2), backend="aot_eager")
    compare(Model(), lambda model: loss(model()))


def test_a_write_that_a_function_would_miss_raises():
    logits = actnn.compress(Model(), lazy_logits=True)()
    logits[..., 0].zero_()
    with pytest.raises(RuntimeError, match="overwritten through a view"):
        Reversed.apply(logits)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_whole_logits_have_pytorchs_bits(dtype, device):
    plain = Model(lambda z, _: (z[:, 1:] / 3).float())
    ours = actnn.compress(copy.deepcopy(plain), lazy_logits=True)
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        found, expected = ours(), plain()
    assert (found.shape, found.dtype, found.device) == (expected.shape, torch.float32, device)
    assert found.requires_grad
    assert not whole_for(ours)
    assert same_bits(found.log_softmax(-1), expected.log_softmax(-1))
    assert same_bits(found, expected)
    torch.save(found.detach(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), expected)
    assert found.tolist() == expected.tolist()
    assert "tensor([[[" in repr(found)
    with torch.no_grad():
        assert type(ours()) is torch.Tensor


def test_metrics_run_in_slices():
    plain = Model()
    ours = actnn.compress(copy.deepcopy(plain), lazy_logits=True)
    found, expected = ours(), plain()
    with torch.inference_mode():
        assert torch.equal(found[:, :-1].contiguous().argmax(-1), expected[:, :-1].argmax(-1))
    assert torch.equal(found.detach().topk(3).indices, expected.topk(3).indices)
    assert torch.equal(found.transpose(1, 2).max(1).indices, expected.argmax(-1))
    assert found.new_zeros(2).tolist() == [0, 0]
    assert len(found) == BATCH
    entropy_loss(found).backward()
    assert not whole_for(ours)


@pytest.mark.parametrize("change", [lambda w: w.detach().add_(1), lambda w: w.data.neg_()])
@pytest.mark.parametrize("read", [lambda z: z.argmax(-1), lambda z: z.gather(2, tokens()), str])
def test_a_changed_weight_raises(change, read):
    model = actnn.compress(Model(), lazy_logits=True)
    logits = model()
    entropy_loss(model()).backward()
    read(logits * 2)
    change(model.head.weight[-1])
    with pytest.raises(RuntimeError, match="the weight of head has changed"):
        read(logits)


def test_nothing_reads_a_stand_in_through_a_pointer():
    logits = actnn.compress(Model(), lazy_logits=True)().detach()
    (other := torch.zeros(1)).data = logits
    for read in (other.sum, partial(torch.utils.dlpack.to_dlpack, logits)):
        with pytest.raises(RuntimeError, match="lazy logits have no memory"):
            read()
    assert type(logits.view(-1).view_as(logits)) is torch.Tensor


def test_a_wide_hidden_layer_keeps_its_bits():
    plain = nn.Sequential(nn.Linear(64, 512), nn.Identity(), nn.Linear(512, 10))
    plain[1].forward = lambda h: h * h.pow(2).mean(-1, keepdim=True).rsqrt()
    x = torch.randn(128, 64)
    assert same_bits(actnn.compress(copy.deepcopy(plain), lazy_logits=True)(x), plain(x))


def test_a_later_write_to_the_input_or_the_labels_changes_nothing():
    head, x = nn.Linear(DEPTH, CLASSES).requires_grad_(False), torch.randn(210, DEPTH)
    expected = torch.autograd.grad(entropy_loss(head(x.requires_grad_())), x)[0]
    with actnn.Compressor(lazy_logits=True):
        logits = head(hidden := x.clone())
        hidden.zero_()
        loss = entropy_loss(logits, target := labels())
        target.zero_()
    assert type(logits) is not torch.Tensor
    assert decibels(torch.autograd.grad(loss, x)[0], expected) > 100


def test_a_second_backward():
    model = actnn.compress(Model(LAZY["z-loss"]), lazy_logits=True)
    loss = model()
    first = torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0]
    assert torch.equal(torch.autograd.grad(2 * loss, model.head.weight)[0], 2 * first)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "sum"}])
def test_every_label_ignored(options):
    plain = Model(lambda z, _: entropy_loss(z, torch.full_like(labels(), -100), **options))
    ours = actnn.compress(copy.deepcopy(plain), lazy_logits=True)
    (value, found), (expected, exact) = (outcome(m, lambda m: m()) for m in (ours, plain))
    torch.testing.assert_close((value, found), (expected, exact), equal_nan=True)


@pytest.mark.cpu
def test_a_label_out_of_range_raises():
    logits = actnn.compress(Model(), lazy_logits=True)()[..., :900]
    for label in (900, -1):
        with pytest.raises(IndexError):
            entropy_loss(logits, torch.full_like(labels(), label))


@pytest.mark.parametrize("scale", [2.0**16, 2.0**26])
def test_a_scaled_loss_in_float16(scale, device):
    """Unscaled, most of the logits' gradient would vanish. Too large a scale must show."""

    def loss(model):
        with torch.autocast(device.type, torch.float16):
            return model() * scale

    model = Model(LAZY["mean"])
    if scale < 2**20:
        assert not whole_for(compare(model, loss, floor=60))
    else:
        for each in (model, actnn.compress(copy.deepcopy(model), lazy_logits=True)):
            outcome(each, loss)
            assert not any(x.grad.isfinite().all() for x in (each.hidden, each.head.weight))


def test_sums_over_many_slices_in_bfloat16(tiny_slices):
    head, x = nn.Linear(16, 1024).bfloat16(), (torch.randn(4096, 16) + 2).bfloat16()
    target = torch.randint(1024, (4096,))

    def gradients(head, x):
        loss = F.cross_entropy(head(x.requires_grad_()).float(), target)
        return torch.autograd.grad(loss, [x, *head.parameters()])

    true, plain = gradients(copy.deepcopy(head).float(), x.float()), gradients(head, x)
    ours = gradients(actnn.compress(head, lazy_logits=True), x)
    assert "in slices" in str(actnn.report(head))
    for found, rounded, expected in zip(ours, plain, true, strict=True):
        assert decibels(found, expected) > decibels(rounded, expected) - 3


class Tied(nn.Module):
    """With an adapter on the head, and a gated layer that its weights do not show to be hidden."""

    def __init__(self, classes=8192, depth=DEPTH):
        super().__init__()
        self.table = nn.Embedding(classes, depth)
        nn.init.normal_(self.table.weight, std=0.2)
        self.up, self.down = nn.Linear(depth, 512), nn.Linear(256, depth)
        self.a, self.b = nn.Linear(depth, 4, False), nn.Linear(4, classes, False)

    def forward(self, ids):
        x = self.table(ids)
        gate, value = self.up(x).chunk(2, -1)
        x = x + self.down(F.silu(gate) * value)
        return entropy_loss((x @ self.table.weight.T + self.b(self.a(x)) * 2).float(), ids)


def test_tied_weights_and_an_adapter_take_a_fraction_of_the_peak():
    plain, ids = Tied(), torch.randint(8192, (4, 256))
    ours = actnn.compress(copy.deepcopy(plain), lazy_logits=True, bits=8, adaptive=False)
    exact = outcome(plain, lambda m: m(ids))[1]
    for is_first in (True, False):
        for found, expected in zip(outcome(ours, lambda m: m(ids))[1], exact, strict=True):
            assert decibels(found, expected) > 35
        assert is_first == any(
            "first taken for a head" in x["reason"] for x in actnn.report(ours).rows
        )
        assert not whole_for(ours)
    assert step_memory(partial(ours, ids), ids.device).peak < 0.5 * 4 * ids.numel() * 8192
    resumed = actnn.compress(copy.deepcopy(plain), lazy_logits=True, bits=8, adaptive=False)
    actnn.compressor_of(resumed).load_state_dict(actnn.compressor_of(ours).state_dict())
    assert all(map(torch.equal, *(outcome(m, lambda m: m(ids))[1] for m in (ours, resumed))))


@pytest.mark.parametrize("name", ["mean", "by sequence", "fewer classes", "padded rows"])
def test_probabilities_are_packed_where_the_product_is_slow(name):
    model = Model(LAZY[name], depth=512)
    for plan_for, kept, floor in [("cpu", "packed", 35), ("h100", "sliced", 100)]:
        ours = compare(model, floor=floor, bits=8, adaptive=False, plan_for=plan_for)
        assert actnn.report(ours).rows[0]["kept"] == kept


def test_the_noise_of_packed_probabilities_is_measured_and_bounded():
    plain = nn.Sequential(nn.Linear(512, 1500))
    plain.forward = lambda x, y: F.cross_entropy(plain[0](x * 3), y)
    compressor = actnn.Compressor(lazy_logits=True, max_noise=1e-4, plan_for="cpu")
    for _ in range(10):
        batch = torch.randn(128, 512), torch.randint(1500, (128,))
        with compressor:
            loss = plain(*batch)
        found = torch.autograd.grad(loss, plain[0].weight)[0]
    report = compressor.report()
    noise = 10 ** (-decibels(found, torch.autograd.grad(plain(*batch), plain[0].weight)[0]) / 10)
    assert report.rows[0]["kept"] == "packed"
    assert noise < 1.5e-4
    assert noise / 2 < report.noise < 2 * noise


def test_all_is_freed_without_the_collector():
    model = actnn.compress(Model(LAZY["by sequence"], depth=512), lazy_logits=True, plan_for="cpu")
    gc.disable()
    try:
        loss = model().sum()
        assert actnn.report(model).bytes_live > 4 * BATCH * LENGTH * 512
        loss.backward()
        assert actnn.report(model).bytes_live == 0
        model.after = None
        (logits := model())[:, 1:].tanh_()
        values = weakref.ref(logits.untyped_storage())
        del logits
        assert values() is None
        assert actnn.report(model).bytes_live == 0
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:actnn has compressed nothing")
def test_other_heads_are_left_alone():
    class Unknown(torch.Tensor):
        pass

    unknown, narrow = Model(), Model(classes=100)
    unknown.head.weight = nn.Parameter(unknown.head.weight.as_subclass(Unknown))
    for model, exclude in [(unknown, None), (narrow, None), (Model(), "head")]:
        assert (
            type(actnn.compress(model, lazy_logits=True, exclude=exclude)()).__name__ != "StandIn"
        )
        assert "no head was found" in str(actnn.report(model))
    with pytest.raises(TypeError, match="lazy_logits"):
        actnn.compress(narrow, lazy_logits="yes")
