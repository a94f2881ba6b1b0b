"""Random graphs of supported operators, with views, in-place steps and fan-out, beside PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F
from checking import activation, check, weight

SIDE = 24


def in_place_on_a_part(x):
    x = x * 1
    x[:, : SIDE // 2].mul_(0.5).relu_()
    return x


# Each takes and gives tensors of shape (4, SIDE, SIDE, SIDE), and keeps their size near 1.
STEPS = [
    lambda a, b, w: F.linear(a, w),
    lambda a, b, w: a @ w,
    lambda a, b, w: a @ b / 5,
    lambda a, b, w: F.conv2d(a, w[:, :, None, None]),
    lambda a, b, w: F.batch_norm(a, None, None, w[0] + 1, w[1], True),
    lambda a, b, w: F.group_norm(a, 3, w[2] + 1),
    lambda a, b, w: F.layer_norm(a, [SIDE], w[3] + 1, w[4]),
    lambda a, b, w: a * torch.rsqrt(a.pow(2).mean(1, keepdim=True) + 1),
    lambda a, b, w: F.relu(a),
    lambda a, b, w: F.leaky_relu_(a + 0.1, 0.3),
    lambda a, b, w: F.relu6(a * 3) / 3,
    lambda a, b, w: a.clamp(min=-0.5),
    lambda a, b, w: F.gelu(a),
    lambda a, b, w: F.silu(a.clone(), inplace=True),
    lambda a, b, w: (a / 2).tanh(),
    lambda a, b, w: F.dropout(a, 0.2),
    lambda a, b, w: a.softmax(2) * 8,
    lambda a, b, w: (a @ b.mT / 8).softmax(-1) @ a * 3,
    lambda a, b, w: a + b,
    lambda a, b, w: (a * 0.5).add_(b, alpha=0.5),
    lambda a, b, w: a - 0.5 * b.mT,
    lambda a, b, w: a - a.mean(-1, keepdim=True),
    lambda a, b, w: a * b.sigmoid(),
    lambda a, b, w: w[5] + a * (w[6] + 1),
    lambda a, b, w: a.mT,
    lambda a, b, w: a.permute(0, 3, 1, 2),
    lambda a, b, w: a.transpose(1, 2).contiguous(),
    lambda a, b, w: a.mT.reshape(-1, SIDE).view(a.shape),
    lambda a, b, w: a[:1].expand(a.shape),
    lambda a, b, w: a[:, ::2].repeat_interleave(2, 1),
    lambda a, b, w: torch.cat([a[:, SIDE // 2 :], b[:, ::2]], 1),
    lambda a, b, w: torch.cat([a[:2], b[2:]]),
    lambda a, b, w: F.glu(torch.cat([a, b], -1)),
    lambda a, b, w: F.interpolate(F.max_pool2d(a, 2), scale_factor=2),
    lambda a, b, w: F.avg_pool2d(F.pad(a, (1, 1, 1, 1), "reflect"), 3, 1) * 2,
    lambda a, b, w: a[torch.tensor([3, 0, 0, 1])],
    lambda a, b, w: torch.where(b > 0, a, b.mT),
    lambda a, b, w: a.masked_fill(w > 0.1, 0.0),
    lambda a, b, w: a.sin(),
    lambda a, b, w: in_place_on_a_part(a),
    lambda a, b, w: torch.cat([a, b], -1)[..., 5 : 5 + SIDE],
    lambda a, b, w: torch.cat([a, b], 1)[:, ::2],
    lambda a, b, w: F.batch_norm(a, w[0].detach(), w[1].detach() + 1, w[2] + 1),
    lambda a, b, w: F.rms_norm(a, [SIDE], w[3] + 1),
]


def random_graph(seed, has_dropout=True):
    choose = random.Random(seed)
    steps = [each for each in STEPS if has_dropout or "dropout" not in each.__code__.co_names]
    plan = [
        (choose.choice(range(made)[-2:]), choose.choice(range(made)), choose.choice(steps))
        for made in range(1, 9)
    ]

    def function(x, w):
        values = [x]
        for a, b, step in plan:
            values.append(step(values[a], values[b], w))
        return F.linear(values[-1] + values[-2], w) + x

    return function


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(2)
def test_a_random_graph_matches_pytorch(seed, traced):
    inputs = activation(4, SIDE, SIDE, SIDE), weight(SIDE, SIDE)
    check(
        random_graph(seed),
        *inputs,
        floor=26,
        kept=None if traced else "packed",
        saves=1,
        traced=traced,
    )
