"""Losses and other readers of lazy logits, each beside plain PyTorch."""

import copy
import io
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from measuring import bytes_left_by, step_memory
from torch import nn
from torch.distributions import Categorical
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from actnn.logits import READERS, HeadFinder, LazyLogits, materialize, widest_hidden_layer
from actnn.plan.hardware import hardware_for

BATCH, LENGTH, DEPTH, CLASSES = 3, 70, 32, 1000


class Scope(TorchFunctionMode):
    """The least that a compressor does for lazy logits."""

    def __init__(self, model, room):
        self.finder, self.room = HeadFinder(widest_hidden_layer(model)), room
        self.heads, self.whole = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, is_reader = kwargs or {}, func in READERS and LazyLogits not in types
        out = self.finder.defer(func, args, kwargs, self) if is_reader else None
        return func(*args, **kwargs) if out is None else out

    def hardware(self, device):
        return hardware_for(device)

    def slice_bytes(self):
        return self.room

    def note_head(self, *figures):
        self.heads.append(figures)

    def note_whole(self, operator, nbytes):
        self.whole.append(operator)


def lazy(plain, room=None):
    """Return a copy of the model with lazy logits, and the record of what its host was told."""
    model = copy.deepcopy(plain)
    scope, forward = Scope(model, room), type(model).forward
    reference = weakref.ref(model)

    def scoped(*args, **kwargs):
        scope.finder.begin_pass()
        with scope:
            return forward(reference(), *args, **kwargs)

    model.forward = scoped
    return model, scope


class Model(nn.Module):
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


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        assert (type(a), a.shape, a.dtype) == (torch.Tensor, b.shape, b.dtype)
        assert (a.double() - b.double()).norm() <= tolerance * b.double().norm()


def compare(model, loss=lambda model: model(), tolerance=1e-5, room=None):
    """Check the value and the gradients, and return the operators that made the logits whole."""
    ours, scope = lazy(model, room)
    (value, gradients), (exact_value, exact) = outcome(ours, loss), outcome(model, loss)
    assert scope.heads
    whole = [*scope.whole]
    assert_close([materialize(value), *gradients], [exact_value, *exact], tolerance)
    return whole


def teacher():
    return torch.arange(BATCH * LENGTH * CLASSES).view(BATCH, LENGTH, -1).sin().mul(3)


def jensen_shannon(z, _):
    ours, theirs = z.log_softmax(-1), teacher().log_softmax(-1)
    mixture = torch.logsumexp(torch.stack([ours - 0.7, theirs - 0.7]), 0)
    kl = partial(F.kl_div, mixture, reduction="none", log_target=True)
    return (kl(ours) + kl(theirs))[labels() > 0].sum()


class PassedOn(torch.autograd.Function):
    """DistributedDataParallel puts this behind a model's outputs."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


def hooked(z, _):
    view = z[:, :-1]
    view.register_hook(lambda grad: grad.clamp_(min=-1e-3))
    return entropy_loss(view * 2, labels()[:, 1:])


def without_grad(write):
    return written(torch.no_grad()(write))


def overwritten_operand(z, _):
    shifted = z + (factor := class_weights())
    factor.zero_()
    return entropy_loss(shifted)


def written(write):
    def loss(z, _):
        view = z.view(-1, CLASSES)
        write(z, view)
        return entropy_loss(Reversed.apply(z[:])) + view.square().mean()

    return loss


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
    "kl_div": lambda z, _: F.kl_div(
        z.log_softmax(-1), teacher().softmax(-1), reduction="batchmean"
    ),
    "a lazy teacher": lambda z, _: F.kl_div(
        z[:, 5:].log_softmax(-1), z.detach()[:, :-5].softmax(-1), reduction="sum"
    ),
    "Jensen-Shannon": jensen_shannon,
    "mse_loss": lambda z, _: F.mse_loss(z, teacher()) + F.smooth_l1_loss(teacher(), z),
    "a dense factor": lambda z, _: (
        z * teacher().transpose(0, 1).contiguous().transpose(0, 1)
    ).mean(),
    "soft labels": lambda z, _: F.cross_entropy(
        z[0], teacher()[0].softmax(-1), class_weights(), label_smoothing=0.1
    ),
    "a factor by class": lambda z, model: entropy_loss(z * model.by_class[None]),
    "a factor by token": lambda z, model: entropy_loss(z * model.hidden[..., :1]),
    "a factor by sequence": lambda z, model: entropy_loss(z + model.by_class.expand(3, 1, -1) * 2),
    "an overwritten operand": overwritten_operand,
    "log-probabilities of a shift": lambda z, _: z.log_softmax(-1)[:, 1:].gather(
        2, tokens()[:, 1:]
    ),
    "many classes, some twice": lambda z, _: z.log_softmax(-1)[:, :, torch.tensor([1, 5, 1])],
    "picked from a softmax": lambda z, _: z.softmax(-1).gather(-1, tokens()),
    "one class": lambda z, _: z[:, 1:].float().softmax(-1)[..., 3] * 2,
    "rows at -1e9": lambda z, _: entropy_loss(z - 1e9 * (labels() % 2)[..., None]),
    "sorted": lambda z, _: z.sort(-1).values[..., 500:].std(-1),
    "in a loop": lambda z, _: torch.cat([row.tanh().std(-1) for row in z]),
    "concatenated": lambda z, _: torch.cat([z[1], teacher()[0], z[0, 9:] * 2]).logsumexp(-1),
    "float64": lambda z, _: entropy_loss(z.double()),
    "a hook": hooked,
    "a Function": lambda z, _: entropy_loss(Reversed.apply(z)),
    "passed on": lambda z, _: entropy_loss(PassedOn.apply(z)),
    "transpose_": lambda z, _: entropy_loss(z.transpose_(0, 1), labels().T) + z[0].sum(),
    "temperature on a slice": lambda z, _: entropy_loss(z[:, :-1].div_(0.7), labels()[:, 1:]),
    "write to a view": written(lambda _, view: view[10:].tanh_()),
    "write to its base": written(lambda z, _: z.mul_(2)),
    "write to some classes": written(lambda z, _: z[..., 900:].fill_(-3)),
    "write to a column": written(lambda z, _: z.__setitem__((..., 3), -5.0)),
    "scale a column": written(lambda _, view: view[:, 3].mul_(9)),
    "write by a mask": written(lambda z, _: z.__setitem__(labels() < 0, 0.5)),
    "write with no history": written(lambda z, _: z.detach()[1].zero_()),
    "write through data": written(lambda z, _: z.data.clamp_(max=1)),
    "new data": lambda z, _: setattr(z, "data", z.data / 2) or entropy_loss(z),
    "write under no_grad": without_grad(lambda z, _: z.masked_fill_(unlikely(), -9)),
    "ban by index": without_grad(lambda z, _: z.index_fill_(-1, torch.tensor([1, 7]), -9)),
    "ban under no_grad": without_grad(lambda z, _: z.__setitem__((..., [1, 7]), -9)),
}


@pytest.mark.parametrize("name", LAZY)
def test_what_treats_tokens_alone_runs_in_slices(name):
    assert compare(Model(LAZY[name])) == []


@pytest.mark.parametrize("name", ["both", "padded rows", "by index", "write to a view"])
def test_after_the_model_has_returned_and_with_the_least_slices(name):
    assert compare(Model(), lambda model: LAZY[name](model(), model), room=0) == []


@pytest.mark.parametrize("name", ["mean", "soft cap", "by sequence", "shift", "in place", "kl_div"])
def test_second_derivatives(name):
    def penalty(model):
        weights = [model.hidden, model.head.weight]
        first = torch.autograd.grad(model().square().sum(), weights, create_graph=True)
        return sum(x.square().sum() for x in first)

    compare(Model(LAZY[name]), penalty, tolerance=1e-4)


def with_dropout(z, _):
    torch.manual_seed(0)
    return entropy_loss(F.dropout(z, 0.5))


def learnt_operand(z, model):
    return entropy_loss(z * (model.scale * teacher()))


WHOLE = {
    "across tokens": lambda z, _: z.cumsum(1).std() + entropy_loss(z / 2),
    "split classes": lambda z, _: z.view(BATCH, LENGTH, 10, -1).logsumexp(-1),
    "repeated rows": lambda z, _: z[torch.tensor([0, 0, 1])].logsumexp(-1),
    "contiguous with classes second": lambda z, _: F.cross_entropy(z.mT.contiguous(), labels()),
    "dropout": with_dropout,
    "a learnt operand": learnt_operand,
    "an ordinary target": lambda z, model: entropy_loss((model.scale * teacher()).mul_(z)),
    "a write to a list": without_grad(lambda z, _: torch._foreach_mul_([z], 2)),
    "a write across tokens": written(lambda z, _: z[:, 1:].cumsum_(1)),
    "a write to every other class": written(lambda z, _: z[..., ::2].mul_(9)),
    "a long chain": lambda z, _: [z := z * 1.001 for _ in range(130)][-1].logsumexp(-1),
}


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_works_and_is_reported(name):
    assert compare(Model(WHOLE[name]))


@pytest.mark.parametrize("length", range(100, 124, 3))
def test_a_loss_at_the_end_of_a_long_chain(length):
    def loss(z, _):
        for _ in range(length):
            z = -z
        return entropy_loss(z[:1, :20], labels()[:1, :20], label_smoothing=0.1)

    compare(Model(loss))


def test_the_operator_is_named():
    assert compare(Model(lambda z, _: z.cumsum(1).sum()))[0] == "cumsum"


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_loss(reentrant):
    compare(Model(lambda z, _: checkpoint(entropy_loss, z * 2, labels(), use_reentrant=reentrant)))


def test_saved_tensor_hooks_that_replace_them():
    def loss(model):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: materialize(x.detach()), lambda x: x
        ):
            return model()

    assert compare(Model(LAZY["z-loss"]), loss)


def test_a_compiled_loss():
    loss = torch.compile(lambda z: entropy_loss(z * 2), backend="aot_eager")
    compare(Model(), lambda model: loss(model()))


def test_gradients_of_the_logits_are_ordinary():
    found = []
    for model in lazy(plain := Model())[0], plain:
        (logits := model()).retain_grad()
        entropy_loss(logits).backward(retain_graph=True)
        found.append([logits.grad.clone(), *torch.autograd.grad(entropy_loss(logits * 2), logits)])
    assert_close(*found)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_whole_logits_have_pytorchs_bits(dtype, device):
    ours, scope = lazy(plain := Model(lambda z, _: (z / 3).float()))
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        found, expected = ours(), plain()
    assert (found.shape, found.stride(), found.dtype) == (
        expected.shape,
        expected.stride(),
        torch.float32,
    )
    assert not scope.whole
    assert torch.equal(found, expected)
    torch.save(found.detach(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), expected)
    assert found.tolist() == expected.tolist()
    assert "tensor([[[" in repr(found)


@pytest.mark.cpu
def test_numpy_shares_their_memory_and_no_pointer_is_null():
    logits = lazy(Model())[0]().detach()
    with pytest.raises(RuntimeError, match="lazy logits have no memory"):
        torch.utils.dlpack.to_dlpack(logits)
    logits[1].numpy()[:] = 7
    assert logits.mean((1, 2))[1] == 7


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_made_inside", [False, True])
def test_metrics_run_in_slices(mode, is_made_inside):
    def metrics(z):
        yield z[:, :-1].contiguous().argmax(-1)
        yield z.detach().topk(3).indices
        yield z.transpose(1, 2).max(1).indices
        yield from (z.isnan().any(), z.isfinite().all(), z.max(), (z > 0).sum(), z.mean((0, 1)))
        yield from (entropy_loss(z), z.log_softmax(-1).gather(-1, tokens()))
        yield Categorical(logits=z).entropy()

    ours, scope = lazy(plain := Model())
    with mode() if is_made_inside else torch.enable_grad():
        found, expected = ours(), plain()
    with mode():
        assert_close([*metrics(found)], [*metrics(expected)])
    assert type(found) is LazyLogits
    assert not scope.whole


def train(model, step):
    """Return the logits of one training step, after its update."""
    entropy_loss(logits := model()).backward()
    step(model)
    model.zero_grad()
    return logits


def by_hand(model):
    model.head.weight.data.sub_(model.head.weight.grad, alpha=50)


def fused(model):
    torch.optim.SGD(model.head.parameters(), 50, fused=True).step()


@pytest.mark.parametrize("step", [by_hand, fused])
def test_they_are_readable_until_the_next_pass(step):
    ours, _ = lazy(plain := Model())
    found, expected = train(ours, step), train(plain, step)
    assert torch.equal(found.argmax(-1), expected.argmax(-1))
    assert not torch.equal(ours().argmax(-1), expected.argmax(-1))
    with pytest.raises(RuntimeError, match="the model has run again"):
        found.argmax(-1)


@pytest.mark.parametrize("depth", [DEPTH, 256])  # the weight is the smaller, or the logits are
@pytest.mark.parametrize("keep", ["detach", "clone", "cpu", "data", "no_grad", "no backward"])
def test_kept_logits_are_readable_for_good(keep, depth):
    found = []
    for model in lazy(plain := Model(depth=depth))[0], plain:
        if keep in ("no_grad", "no backward"):
            with torch.set_grad_enabled(keep != "no_grad"):
                kept = model()
        else:
            logits = train(model, fused)
            kept = (logits.data if keep == "data" else getattr(logits, keep)())[:, 1:]
        for _ in range(2):
            train(model, by_hand if keep == "no_grad" else fused)
        found.append([materialize(kept).detach()])
    assert_close(*found)


def test_two_passes_before_one_backward():
    assert compare(Model(), lambda model: (model().softmax(-1) * model()).sum(-1)) == []


@pytest.mark.cpu
@pytest.mark.parametrize("change", [lambda w: w.detach().add_(1), lambda w: w.data.neg_()])
@pytest.mark.parametrize("read", [lambda z: z.argmax(-1), lambda z: z.gather(2, tokens()), str])
def test_a_change_that_nothing_announced_raises(change, read):
    model, _ = lazy(Model())
    logits = model()
    change(model.head.weight[-1])
    with pytest.raises(RuntimeError, match="the head's weight changed"):
        read(logits)


def test_an_overwritten_large_operand_raises():
    total = lazy(Model())[0]() + (other := teacher())
    other.zero_()
    with pytest.raises(RuntimeError, match="overwritten before"):
        total.sum()


def test_a_view_and_its_base_cannot_change_their_shapes():
    logits = lazy(Model())[0]()
    view = logits[1]
    for x in view, logits:
        with pytest.raises(RuntimeError, match="cannot reshape"):
            x.transpose_(0, 1)
    del view
    assert logits.transpose_(0, 1).shape == (LENGTH, BATCH, CLASSES)


def test_a_later_write_to_the_input_or_the_labels_changes_nothing():
    head, x = nn.Linear(DEPTH, CLASSES).requires_grad_(False), torch.randn(210, DEPTH)
    expected = torch.autograd.grad(entropy_loss(head(x.requires_grad_())), x)
    logits = lazy(head)[0](hidden := x.clone())
    hidden.zero_()
    loss = entropy_loss(logits, target := labels())
    target.zero_()
    assert type(logits) is LazyLogits
    assert_close(torch.autograd.grad(loss, x), expected)


def test_a_second_backward():
    model, _ = lazy(Model(LAZY["z-loss"]))
    loss = model()
    first = torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0]
    model()
    assert torch.equal(torch.autograd.grad(2 * loss, model.head.weight)[0], 2 * first)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "sum"}])
def test_every_label_ignored(options):
    plain = Model(lambda z, _: entropy_loss(z, torch.full_like(labels(), -100), **options))
    found, expected = (outcome(m, lambda m: m()) for m in (lazy(plain)[0], plain))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.cpu
@pytest.mark.parametrize("label", [900, -1])
def test_a_label_out_of_range_raises(label):
    with pytest.raises(IndexError):
        entropy_loss(lazy(Model())[0]()[..., :900], torch.full_like(labels(), label))


@pytest.mark.parametrize("scale", [2.0**16, 2.0**26])
def test_a_scaled_loss_in_float16(scale, device):
    """Unscaled, most of the logits' gradient would vanish. Too large a scale must show."""

    def loss(model):
        with torch.autocast(device.type, torch.float16):
            return model() * scale

    model = Model(LAZY["mean"])
    if scale < 2**20:
        assert compare(model, loss, tolerance=1e-3) == []
    else:
        for each in model, lazy(model)[0]:
            outcome(each, loss)
            assert not any(x.grad.isfinite().all() for x in (each.hidden, each.head.weight))


@pytest.mark.parametrize("kind", ["tuned", "no bias", "confident", "by whole rows"])
def test_sums_over_many_slices_in_bfloat16(kind):
    head = nn.Linear(16, 1024, bias=kind != "no bias").bfloat16()
    x = (torch.randn(2048, 16) + 2).bfloat16()
    target = torch.randint(1024, (2048,))
    if kind == "confident":
        target, head.bias.data[5] = torch.full_like(target, 5), 14

    def gradients(head, x):
        z = head(x.requires_grad_()).float()
        if kind == "by whole rows":
            z = z.softmax(-1).log()
        return torch.autograd.grad(F.cross_entropy(z, target), [x, *head.parameters()])

    true, plain = gradients(copy.deepcopy(head).float(), x.float()), gradients(head, x)
    ours = gradients(lazy(head, room=0)[0], x)
    for found, rounded, expected in zip(ours, plain, true, strict=True):
        assert (found - expected).norm() < 1.6 * (rounded - expected).norm()


class Tied(nn.Module):
    """With an adapter on the head, and a gated layer that its weights do not show to be hidden."""

    def __init__(self, between):
        super().__init__()
        self.table, self.between = nn.Embedding(CLASSES, DEPTH), between
        self.up, self.down = nn.Linear(DEPTH, 512), nn.Linear(256, DEPTH)
        self.a, self.b = nn.Linear(DEPTH, 4, False), nn.Linear(4, CLASSES, False)

    def forward(self):
        x = self.table(tokens()[..., 0])
        gate, value = self.between(self.up(x)).chunk(2, -1)
        x = x + self.down(F.silu(gate) * value)
        return entropy_loss((x @ self.table.weight.T + self.b(self.a(x)) * 2).float())


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x.cumsum(1)])
def test_tied_weights_an_adapter_and_a_wide_hidden_layer(between):
    ours, scope = lazy(plain := Tied(between))
    exact = outcome(plain, lambda m: m())[1]
    for widths in [512, CLASSES, CLASSES], [CLASSES, CLASSES]:
        scope.heads, scope.whole = [], []
        assert_close(outcome(ours, lambda m: m())[1], exact)
        assert [shape[-1] for shape, *_ in scope.heads] == widths
    assert not scope.whole
    assert pickle.loads(pickle.dumps(scope.finder)).widest_hidden == 512


TOKENS, WORDS = 1024, 4096


def wide_head(room=None, dtype=torch.float32):
    model, scope = lazy(nn.Linear(DEPTH, WORDS, dtype=dtype), room)
    x = torch.randn(TOKENS, DEPTH, dtype=dtype, requires_grad=True)
    return model, scope, x, torch.randint(WORDS, (TOKENS,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("room", [None, 0])
def test_the_host_is_told_what_the_allocator_counts(dtype, room, device):
    model, scope, x, target = wide_head(room, dtype)
    peak = step_memory(lambda: F.cross_entropy(model(x).float(), target), device).peak
    _, held, least, usual = scope.heads[0]
    told = held + (usual if room is None else least)
    assert 0.6 * told < peak < 1.1 * told


@pytest.mark.parametrize(
    "name", ["kl_div", "soft labels", "in place", "by class", "by sequence", "parts"]
)
def test_other_losses_keep_to_the_room(name, device):
    model, _, x, target = wide_head(room := TOKENS * WORDS)  # a quarter of the logits' bytes
    soft, factor = torch.randn(TOKENS, WORDS).softmax(-1), torch.ones(1, WORDS).requires_grad_()
    loss = {
        "kl_div": lambda z: F.kl_div(z.log_softmax(-1), soft, reduction="sum", log_target=True),
        "soft labels": lambda z: F.cross_entropy(z, soft),
        "in place": lambda z: F.cross_entropy(z[1:].div_(0.7), target[1:]),
        "parts": lambda z: (y := z.softmax(-1))[:, 3].log().sum() + y[:9].cumsum(0).sum(),
        "by class": lambda z: F.cross_entropy(z * factor, target),
        "by sequence": lambda z: sum(y.logsumexp(-1).sum() for y in z.view(4, -1, WORDS)),
    }[name]
    assert step_memory(lambda: loss(model(x)), device).peak < room + 2 * x.nbytes


def test_a_teacher_with_lazy_logits_of_its_own(device):
    models = [nn.Linear(DEPTH, WORDS) for _ in range(2)]
    x = torch.randn(TOKENS, DEPTH)

    def loss(student, teacher):
        with torch.no_grad():
            soft = (teacher(x) / 2).softmax(-1)
        return F.kl_div((student(x) / 2).log_softmax(-1), soft, reduction="batchmean")

    ours = [lazy(model, room=TOKENS * WORDS)[0] for model in models]
    assert step_memory(partial(loss, *ours), device).peak < 1.3 * TOKENS * WORDS
    loss(*models).backward()
    assert_close([ours[0].weight.grad], [models[0].weight.grad])


def test_held_outputs_are_freed_by_the_next_pass_and_without_the_collector(device):
    model, _, x, target = wide_head()
    kept = []

    def step(holds):
        F.cross_entropy(logits := model(x), target).backward()
        model.zero_grad()
        x.grad = None
        kept.extend([logits] * holds)

    assert bytes_left_by(lambda: step(False), device)[1] == 0
    one = x.nbytes + model.weight.nbytes
    assert one <= bytes_left_by(lambda: [step(True) for _ in range(3)], device)[1] < 1.2 * one


@pytest.mark.parametrize("name", ["mean", "log_softmax"])
def test_the_tuned_path_repeats_one_product_and_never_waits(name):
    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if LazyLogits in types:
                return NotImplemented
            names.add(name := func.overloadpacket.__name__)
            if name in ("mm", "addmm", "addmm_"):
                products.append(args[-2].numel() * args[-1].shape[1])
            return func(*args, **(kwargs or {}))

    (model, _, x, target), names, products = wide_head(), set(), []
    with Kernels():
        z = model(x)
        loss = (
            F.cross_entropy(z, target) if name == "mean" else F.nll_loss(z.log_softmax(1), target)
        )
        loss.backward()
    assert sum(products) == 4 * TOKENS * DEPTH * WORDS
    assert not names & {"_local_scalar_dense", "nonzero", "_log_softmax_backward_data"}


@pytest.mark.cpu
def test_fake_tensors():
    model, scope, x, target = wide_head()
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        x, target = mode.from_tensor(x), mode.from_tensor(target)
        F.cross_entropy(model(x)[1:].float() / 2, target[1:]).backward()
    assert x.grad.shape == x.shape
    assert scope.heads
    assert not scope.whole


def test_generation_and_other_heads_get_ordinary_tensors():
    class Unknown(torch.Tensor):
        pass

    class Checkpointed(Model):
        def forward(self):
            return checkpoint(super().forward, use_reentrant=False)

    unknown = lazy(Model())[0]
    unknown.head.weight = nn.Parameter(unknown.head.weight.as_subclass(Unknown))
    for model in (
        unknown,
        *(lazy(x)[0] for x in (Model(classes=100), Model().double(), Checkpointed())),
    ):
        assert not isinstance(model(), LazyLogits)
    head, *_ = wide_head()
    with torch.no_grad():
        assert type(head(torch.randn(256, 1, DEPTH))) is torch.Tensor
        assert type(head(torch.randn(1, 20, DEPTH))) is torch.Tensor
        assert type(head(torch.randn(2, 128, DEPTH))) is LazyLogits
