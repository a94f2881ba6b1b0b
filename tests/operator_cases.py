"""A table of operator calls: what is computed, on what, how well, and in how much less memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from checking import activation as A
from checking import weight as W

EXACT, ROUND_OFF = math.inf, 110
BOTH, EAGER, TRACED = ("eager", "traced"), ("eager",), ("traced",)
# Eight bits over the range of 256 normal values give 44 dB; a nonlinear backward loses some.
LINEAR, SMOOTH, CHAINED = 40, 34, 28


class Case(NamedTuple):
    function: Callable
    inputs: Callable
    floor: float
    saves: float
    kept: str  # what the report must show
    paths: tuple  # on which it saves that much; the traced one alone derives values


CASES = {}
_usual = {}


def section(kept, paths=BOTH):
    """For the cases that follow, unless they say otherwise."""
    _usual.update(kept=kept, paths=paths)


def case(name, function, inputs, floor, saves, **unusual):
    assert name not in CASES
    CASES[name] = Case(function, inputs, floor, saves, **_usual | unusual)


def image(dims=2):
    return A(8, 16, *{1: (401,), 2: (21, 19), 3: (7, 8, 9)}[dims])


def tokens():
    return A(4, 128, 96)


def channels_last():
    return image().detach().contiguous(memory_format=torch.channels_last).requires_grad_()


def alone(name, function, floor, saves, make=image, **unusual):
    case(name, function, lambda: [make()], floor, saves, **unusual)


section("packed")

case("linear", F.linear, lambda: [tokens(), W(40, 96), W(40)], LINEAR, 3.5)
case(
    "linear, keywords",
    lambda x, w: F.linear(input=x, weight=w),
    lambda: [tokens(), W(8, 96)],
    LINEAR,
    3.5,
)
case(
    "linear, transposed input",
    lambda x, w: F.linear(x.mT, w),
    lambda: [tokens(), W(8, 128)],
    LINEAR,
    3.5,
)
case("linear, frozen", F.linear, lambda: [tokens(), W(40, 96, frozen=True)], EXACT, 1, kept="")
case("matmul with a weight", torch.matmul, lambda: [tokens(), W(96, 40)], LINEAR, 3.5)
case("addmm", torch.addmm, lambda: [W(40), A(512, 96), W(96, 40)], LINEAR, 3.5)
case(
    "addmm, scaled",
    lambda b, x, w: b.addmm(x, w, beta=0.5, alpha=2),
    lambda: [W(40), A(512, 96), W(96, 40)],
    LINEAR,
    3.5,
)
case("mm", torch.mm, lambda: [A(512, 96), A(96, 300)], LINEAR, 3.5)
case("bmm", lambda a, b: a.bmm(b.mT), lambda: [tokens(), tokens()], LINEAR, 3.5)
case(
    "baddbmm",
    lambda c, a, b: torch.baddbmm(c, a, b.mT, alpha=0.3, beta=2),
    lambda: [A(128), tokens(), tokens()],
    LINEAR,
    3.5,
)
case(
    "matmul, broadcast",
    lambda a, b: a @ b.mT,
    lambda: [A(3, 1, 200, 64), A(1, 4, 200, 64)],
    LINEAR,
    3.5,
)
case("matmul, vector", torch.matmul, lambda: [tokens(), W(96)], LINEAR, 3.5)
case(
    "einsum",
    lambda a, b: torch.einsum("bid,bjd->bij", a, b),
    lambda: [tokens(), tokens()],
    LINEAR,
    3.5,
)
case(
    "einsum, three",
    lambda *xs: torch.einsum("bid,de,bie->bi", xs),
    lambda: [tokens(), W(96, 96), tokens()],
    SMOOTH,
    3.5,
)

section("packed")

for dims in (1, 2, 3):
    forward, backward = (getattr(F, f"conv{kind}{dims}d") for kind in ("", "_transpose"))
    for label, function, options, shape in [
        ("conv", forward, {}, (8, 16, 3)),
        (
            "conv, strided",
            forward,
            {"stride": 2, "padding": 2, "dilation": 2, "groups": 4},
            (8, 4, 3),
        ),
        ("conv, same", forward, {"padding": "same"}, (8, 16, 2)),
        ("conv, valid", forward, {"padding": "valid"}, (8, 16, 2)),
        ("transposed conv", backward, {}, (16, 8, 3)),
        (
            "transposed conv, strided",
            backward,
            {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2, "dilation": 2},
            (16, 4, 3),
        ),
    ]:
        case(
            f"{label} {dims}d",
            lambda x, w, b, function=function, options=options: function(x, w, b, **options),
            lambda dims=dims, shape=shape: [image(dims), W(*shape[:2], *shape[2:] * dims), W(8)],
            LINEAR,
            3.5,
        )
case("conv, channels last", F.conv2d, lambda: [channels_last(), W(8, 16, 3, 3)], LINEAR, 3.5)
case("conv, small images", F.conv2d, lambda: [A(64, 16, 7, 7), W(8, 16, 3, 3)], LINEAR, 3.5)
case("conv, unbatched", F.conv2d, lambda: [A(16, 40, 40), W(8, 16, 3, 3), W(8)], LINEAR, 3.5)
case(
    "conv, batch of one",
    F.conv3d,
    lambda: [A(1, 8, 16, 16, 16), W(4, 8, 3, 3, 3), W(4)],
    LINEAR,
    3.5,
)
case(
    "transposed conv, batch of one",
    F.conv_transpose2d,
    lambda: [A(1, 8, 64, 64), W(8, 4, 2, 2), W(4)],
    LINEAR,
    3.5,
)
case(
    "conv, frozen",
    F.conv2d,
    lambda: [image(), W(8, 16, 3, 3, frozen=True)],
    ROUND_OFF,
    100,
    kept=None,
)

section("packed")


def batch_norm(training):
    return lambda x, w, b: F.batch_norm(
        x, torch.full((16,), 0.2), torch.full((16,), 1.5), w, b, training
    )


for dims in (1, 2, 3):
    case(
        f"batch norm {dims}d",
        batch_norm(True),
        lambda dims=dims: [image(dims), W(16), W(16)],
        SMOOTH,
        3.5,
    )
    case(
        f"instance norm {dims}d",
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        lambda dims=dims: [image(dims), W(16), W(16)],
        SMOOTH,
        3.5,
    )
case("batch norm, rows", batch_norm(True), lambda: [A(3000, 16), W(16), W(16)], SMOOTH, 3.5)
case(
    "batch norm, channels last",
    batch_norm(True),
    lambda: [channels_last(), W(16), W(16)],
    SMOOTH,
    3.5,
)
case("batch norm, eval", batch_norm(False), lambda: [image(), W(16), W(16)], SMOOTH, 3.5)
case(
    "batch norm, frozen",
    batch_norm(False),
    lambda: [image(), W(16, frozen=True), W(16)],
    ROUND_OFF,
    100,
    kept="nothing",
)
alone("batch norm, no affine", lambda x: F.batch_norm(x, None, None, training=True), LINEAR, 3.5)
alone("instance norm, batch of one", F.instance_norm, LINEAR, 3.5, lambda: A(1, 8, 64, 64))
case(
    "group norm",
    lambda x, w, b: F.group_norm(x, 4, w, b),
    lambda: [image(), W(16), W(16)],
    SMOOTH,
    3.5,
)
alone("group norm, channels last", lambda x: F.group_norm(x, 2), LINEAR, 3.5, channels_last)
case(
    "layer norm",
    lambda x, w, b: F.layer_norm(x, [96], w, b),
    lambda: [tokens(), W(96), W(96)],
    SMOOTH,
    3.3,
)
alone("layer norm, two dimensions", lambda x: F.layer_norm(x, [21, 19]), LINEAR, 3)
case("rms norm", lambda x, w: F.rms_norm(x, [96], w), lambda: [tokens(), W(96)], SMOOTH, 3.3)

section("mask")

for label, function in {
    "relu": F.relu,
    "torch.relu": torch.relu,
    "relu, method": lambda x: x.relu(),
    "relu, in place": lambda x: F.relu(x, inplace=True),
    "relu_": torch.relu_,
    "relu_ on a view": lambda x: (x * 2).flatten(2).relu_(),
    "relu, transposed": lambda x: x.mT.relu(),
    "relu6": lambda x: F.relu6(x * 4),
    "ReLU6 module, in place": lambda x: torch.nn.ReLU6(inplace=True)(x * 4),
    "hardtanh": lambda x: F.hardtanh(x, -0.5, 0.7),
    "leaky relu": lambda x: F.leaky_relu(x, 0.2),
    "leaky relu, in place": lambda x: F.leaky_relu_(x, 0.2),
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout, in place": lambda x: F.dropout(x, 0.3, inplace=True),
    "torch.dropout": lambda x: torch.dropout(x.mT, 0.1, True),
    "clamp": lambda x: x.clamp(-0.5, 1),
    "clamp, on its bounds": lambda x: (x + (x.round() - x).detach()).clamp(-1, 1),
    "clamp_min": lambda x: (x + (x.round() - x).detach()).clamp_min(0),
    "clamp_max_": lambda x: (x * 2).clamp_max_(0.5),
    "masked_fill": lambda x: x.masked_fill(x > 0.3, 2.0),
    "masked_fill_": lambda x: x.masked_fill_(x > 0.3, 0),
    "where": lambda x: torch.where(x > 0.3, x, x * 2),
    "where, number first": lambda x: torch.where(x > 0.3, 0.5, x),
    "where, method": lambda x: x.where(x > 0.3, 0.0),
}.items():
    keeps_bools = any(word in label for word in ("fill", "where", "dropout"))
    alone(
        label,
        function,
        EXACT,
        7.5 if keeps_bools else 30,
        paths=TRACED if "clamp" in label or "view" in label else BOTH,
    )
alone("relu, channels last", F.relu, EXACT, 30, channels_last)
alone("relu of a slice", lambda x: x[:, ::2].relu(), EXACT, 30)
alone("hardsigmoid", F.hardsigmoid, EXACT, 1, kept="")

section("positions")

for dims in (1, 2, 3):
    for label, name, arguments, saves in [
        ("max pool", f"max_pool{dims}d", (2,), 60),
        ("max pool, every option", f"max_pool{dims}d", (3, 2, 1, 2, True), 30),
        ("average pool", f"avg_pool{dims}d", (3, 2, 1, True, False), 1000),
        ("adaptive average pool", f"adaptive_avg_pool{dims}d", (3,), 1000),
    ]:
        function = lambda x, name=name, arguments=arguments: getattr(F, name)(x, *arguments)  # noqa: E731
        unusual = {} if "max" in name else {"kept": "nothing"}
        make = lambda dims=dims: image(dims)  # noqa: E731
        alone(f"{label} {dims}d", function, ROUND_OFF, saves, make, **unusual)
alone(
    "max pool, channels last",
    lambda x: F.max_pool2d(x, (3, 2), (1, 2)),
    ROUND_OFF,
    30,
    channels_last,
)
alone("max pool, unbatched", lambda x: torch.max_pool2d(x[0], 2), EXACT, 30)
alone(
    "max pool, window wider than the input",
    lambda x: F.max_pool2d(x[..., :3], 5, 1, 2),
    ROUND_OFF,
    10,
)
alone(
    "max pool and unpool",
    lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
    EXACT,
    3,
)
section("")
for mode in ("nearest", "bilinear", "bicubic", "area"):
    alone(
        f"interpolate, {mode}",
        lambda x, mode=mode: F.interpolate(x, (30, 11), mode=mode),
        ROUND_OFF,
        1000,
        kept="nothing" if mode == "area" else "",
    )
for mode in ("constant", "reflect", "replicate", "circular"):
    kept = "nothing" if mode in ("reflect", "replicate") else ""
    alone(f"pad, {mode}", lambda x, m=mode: F.pad(x, (1, 2, 3, 0), m), ROUND_OFF, 1000, kept=kept)

section("packed")

for name in ("gelu", "silu", "tanh", "sigmoid", "elu", "celu", "mish", "softplus", "glu"):
    alone(name, getattr(F, name), SMOOTH, 3.5, tokens)
# Their slopes jump at 0, where noise would be a bias.
alone("selu", F.selu, EXACT, 1, tokens, kept="")
alone("elu, steep", lambda x: F.elu(x, 2.0), EXACT, 1, kept="")
alone("gelu, tanh", lambda x: F.gelu(x, approximate="tanh"), SMOOTH, 3.5)
alone("hardswish", F.hardswish, CHAINED, 3.5)
alone("silu, in place", lambda x: F.silu(x, inplace=True), SMOOTH, 3.5)
alone("sigmoid_", lambda x: (x * 1).sigmoid_(), SMOOTH, 3.5, paths=TRACED)
alone("elu_", lambda x: F.elu_(x * 1, 1.0), SMOOTH, 3.5, paths=TRACED)
alone("softplus, options", lambda x: F.softplus(x, 2, 10), SMOOTH, 3.5)
case("prelu", F.prelu, lambda: [image(), W(16)], EXACT, 1, kept="")
alone("square", lambda x: (x**2).mean(-1), LINEAR, 3.5, tokens)
alone("cube", lambda x: torch.pow(x, 3.0), SMOOTH, 3.5)
alone("root", lambda x: x.abs() ** 0.5, EXACT, 1, kept="")

section("packed")
case("mul", torch.mul, lambda: [tokens(), tokens()], LINEAR, 3.5)
case("mul_", torch.Tensor.mul_, lambda: [tokens(), tokens()], LINEAR, 3.5)
case("mul, gate", lambda g, x: g * x, lambda: [A(8, 16, 1, 1), image()], LINEAR, 3.5)
case("mul, weight", lambda x, w: x * w, lambda: [tokens(), W(96)], SMOOTH, 3.5)
alone("mul, by itself", lambda x: (x * x).sum(), LINEAR, 3.5)
case(
    "div, by a statistic",
    lambda x, s: x / (s.abs() + 1),
    lambda: [tokens(), A(4, 128, 1)],
    SMOOTH,
    3,
)
alone("div, by a constant", lambda x: x / torch.arange(1.0, 97), EXACT, 1, tokens, kept="")
case(
    "div, elementwise",
    lambda x, y: x / (y.abs() + 0.1),
    lambda: [tokens(), tokens()],
    EXACT,
    1,
    kept="",
)

section("packed", TRACED)

case("softmax", lambda x, w: F.linear(x.softmax(-1), w), lambda: [tokens(), W(8, 96)], SMOOTH, 3.5)
case(
    "softmax, channels",
    lambda x, w: F.conv2d(F.softmax(x, 1), w),
    lambda: [image(), W(8, 16, 1, 1)],
    SMOOTH,
    3.5,
)
alone("softmax, alone", lambda x: x.softmax(-1), 120, 1, tokens, kept="", paths=BOTH)


def heads(groups=4):
    return [A(2, 4, 128, 32), A(2, groups, 128, 32), A(2, groups, 128, 32)]


def future():
    return torch.ones(128, 128, dtype=torch.bool).triu(1)


def attend(**options):
    return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)


section("packed packed packed")
case("attention", attend(), heads, SMOOTH, 4.4)
case("attention, causal", attend(is_causal=True, scale=0.1), heads, SMOOTH, 4.4)
case("attention, dropout", attend(dropout_p=0.4), heads, SMOOTH, 4.4, paths=TRACED)
case("attention, grouped", attend(enable_gqa=True), lambda: heads(2), SMOOTH, 4.4)
case("attention, mask", attend(), lambda: [*heads(), ~future()], SMOOTH, 4.4, paths=TRACED)
case(
    "attention, learnt bias",
    attend(),
    lambda: [*heads(), W(4, 128, 128)],
    SMOOTH,
    3.5,
    paths=TRACED,
)
section("packed packed packed derived", TRACED)
case(
    "attention by hand",
    lambda q, k, v: F.dropout((q @ k.mT / 6).masked_fill(future(), -math.inf).softmax(-1), 0.2) @ v,
    heads,
    SMOOTH,
    12,
)
case(
    "attention by hand, added mask",
    lambda q, k, v: (q * 0.2 @ k.mT + future() * -1e9).softmax(-1) @ v,
    heads,
    SMOOTH,
    4,
)
case(
    "attention by einsum",
    lambda q, k, v: torch.einsum(
        "bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) / 6).softmax(-1), v
    ),
    heads,
    SMOOTH,
    8,
)


section("packed", EAGER)


def loss(shape=(200,), weighted=False, **options):
    def function(x):
        target = torch.arange(math.prod(shape)).view(shape) * 7 % 300
        target.view(-1)[::5] = options.get("ignore_index", -100)
        return F.cross_entropy(
            x, target, torch.arange(300.0) % 3 + 0.5 if weighted else None, **options
        )

    return function


for reduction in ("mean", "sum", "none"):
    for label, options in {
        "": {},
        ", ignore_index": {"ignore_index": 7},
        ", weights": {"weighted": True},
        ", smoothed": {"label_smoothing": 0.2},
        ", weights and smoothed": {"weighted": True, "label_smoothing": 0.2},
    }.items():
        alone(
            f"cross entropy, {reduction}{label}",
            loss(reduction=reduction, **options),
            LINEAR,
            3.5,
            lambda: A(200, 300, scale=3),
        )
alone("cross entropy, positions", loss((4, 50)), LINEAR, 3.5, lambda: A(4, 300, 50, scale=3))


def logits():
    return A(4, 50, 300, scale=3)


def chosen(x):
    return torch.arange(x.numel() // 300).view(*x.shape[:-1], 1) * 7 % 300


for name, function in {
    "log_softmax": lambda x: x.log_softmax(-1),
    "log_softmax, another dimension": lambda x: F.log_softmax(x.mT, dim=1),
    "log_softmax, gathered": lambda x: torch.log_softmax(x, 2, torch.float32).gather(2, chosen(x)),
    "logsumexp": lambda x: x.logsumexp(-1),
    "logsumexp, kept": lambda x: x.gather(2, chosen(x)) - torch.logsumexp(x, (2,), True),
    "nll_loss": lambda x: F.nll_loss(x.log_softmax(-1).mT, chosen(x)[..., 0], None, None, 7),
}.items():
    alone(name, function, LINEAR, 3.4, logits)

section(None)


def edges(count=3000):
    return torch.arange(count) * 37 % 500


def adjacency(layout):
    matrix = torch.sparse_coo_tensor(
        torch.stack([edges(), edges().flip(0) // 2]),
        torch.ones(3000),
        (500, 500),
        check_invariants=True,
    )
    return matrix.coalesce() if layout == "coo" else matrix.to_sparse_csr()


def nodes():
    return A(500, 64)


alone("gather", lambda x: x.gather(0, edges(8)[:, None].expand(8, 64)), EXACT, 100, nodes)
alone(
    "index_add",
    lambda x: torch.zeros(500, 64).index_add_(0, edges(), x[edges()]),
    ROUND_OFF,
    10,
    nodes,
)
alone("index_copy", lambda x: x.index_copy(0, edges(400), x[:400] * 2), EXACT, 20, nodes)
for label, turn in (("", lambda w: w), (", transposed", lambda w: w.mT)):
    case(
        f"experts{label}",
        lambda x, w, turn=turn: (
            F.grouped_mm(x, turn(w), offs=torch.tensor([96, 96, 512], dtype=torch.int32)) * 2
        ),
        lambda: [A(512, 64), W(3, 64, 64)],
        LINEAR,
        3.4,
        kept="packed",
    )
case(
    "messages",
    lambda x, a: a * x.index_select(0, edges()),
    lambda: [nodes(), A(3000, 1)],
    LINEAR,
    8,
    kept="packed",
    paths=TRACED,
)
for layout in ("coo", "csr"):
    alone(
        f"sparse product, {layout}",
        lambda x, layout=layout: torch.sparse.mm(adjacency(layout), x),
        ROUND_OFF,
        1,
        nodes,
    )
alone(
    "sparse product, mean",
    lambda x: torch.sparse.mm(adjacency("csr"), x, "mean"),
    ROUND_OFF,
    2,
    nodes,
    kept="nothing",
    paths=("eager",),
)
alone("maximum", lambda x: torch.maximum(x, x.flip(0) * 2), ROUND_OFF, 1, kept=None)
alone("largest of each row", lambda x: x * x.amax(-1, keepdim=True), LINEAR, 1, kept=None)

# The Linear or convolution at the end must add nothing to what is held.
section("packed derived", TRACED)


def then_linear(name, function, saves, floor=CHAINED, width=96, **unusual):
    inputs = lambda: [tokens(), tokens(), W(96), W(8, width)]  # noqa: E731
    case(
        name,
        lambda x, y, w, last: F.linear(function(x, y, w), last) + 0 * (x + y + w)[..., :1],
        inputs,
        floor,
        saves,
        **unusual,
    )


def rms_by_hand(x, _, w):
    return w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def layer_norm_by_hand(x, _, w):
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return (x - mean) / torch.sqrt(variance + 1e-6) * w + w


def gelu_by_hand(x, *_):
    return 0.5 * x * (1.0 + torch.tanh(0.79788 * (x + 0.044715 * torch.pow(x, 3.0))))


then_linear("derived: layer norm", lambda x, _, w: F.layer_norm(x, [96], w, w), 6.5)
then_linear("derived: rms norm", lambda x, _, w: F.rms_norm(x, [96], w), 6.5)
then_linear("derived: rms norm by hand", rms_by_hand, 9.5)
then_linear("derived: layer norm by hand", layer_norm_by_hand, 12)
then_linear("derived: squared relu", lambda x, *_: x.relu().square(), 6)
then_linear("derived: gelu", lambda x, *_: F.gelu(x), 7)
then_linear("derived: gelu by hand", gelu_by_hand, 17)
then_linear("derived: quick gelu", lambda x, *_: x * torch.sigmoid(1.702 * x), 10)
then_linear("derived: swiglu", lambda x, y, _: F.silu(x) * y, 7)
then_linear("derived: glu", lambda x, *_: F.glu(x), 5.2, width=48)
then_linear("derived: chunk", lambda x, *_: F.gelu(x).chunk(2, -1)[1], 7, width=48)
then_linear("derived: dropout", lambda x, *_: F.dropout(F.gelu(x), 0.2), 7)
then_linear(
    "derived: concatenation",
    lambda x, y, _: torch.cat([F.gelu(x), y], -1),
    5.2,
    width=192,
    kept="packed packed",
)
then_linear("derived: cast", lambda x, *_: F.gelu(x).bfloat16().float(), 7)
then_linear(
    "derived: copy", lambda x, *_: F.gelu(x).transpose(0, 1).contiguous().transpose(0, 1), 7
)
then_linear("derived: masked_fill", lambda x, y, _: F.gelu(x).masked_fill(y > 0, 0.5), 7)
then_linear("derived: sum", lambda x, y, _: F.gelu(x).add_(F.silu(y), alpha=2), 5.2)
for label, function, saves in [
    ("relu", F.relu_, 6.5),
    ("relu6", lambda x: F.relu6(x * 4, inplace=True), 6.5),
    ("leaky relu", F.leaky_relu, 9),
    ("upsampled", lambda x: F.interpolate(x, scale_factor=2), 17),
    ("padded", lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), 11),
]:
    for kind, norm in [
        ("batch", lambda x, w: F.batch_norm(x, None, None, w, w, True)),
        ("group", lambda x, w: F.group_norm(x, 4, w, w)),
    ]:
        for layout, make in [("", image), (", channels last", channels_last)][
            : 1 + (kind == "batch")
        ]:
            case(
                f"derived: {kind} norm, {label}{layout}",
                lambda x, w, last, function=function, norm=norm: F.conv2d(
                    function(norm(x, w)), last
                ),
                lambda make=make: [make(), W(16), W(4, 16, 3, 3)],
                CHAINED,
                saves,
            )
section("packed packed packed", TRACED)
case(
    "derived: repeated heads",
    lambda q, *pair: attend()(
        q, *(x[:, :, None].expand(2, 2, 2, 128, 32).reshape(q.shape) for x in pair)
    ),
    lambda: heads(2),
    SMOOTH,
    7,
)
case(
    "derived: interleaved heads",
    lambda q, *pair: attend()(q, *(x.repeat_interleave(4, 1) for x in pair)),
    lambda: heads(1),
    SMOOTH,
    8,
)
