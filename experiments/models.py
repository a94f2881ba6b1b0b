"""Models with random weights, in plain PyTorch, so that benchmarks need nothing else installed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    loss: Callable[[], Tensor]
    blocks: list[nn.Module]  # where one would put checkpoints


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _conv_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            _conv_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _conv_norm(width, 4 * width, 1),
        )
        self.skip = (
            nn.Identity() if inputs == 4 * width else _conv_norm(inputs, 4 * width, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.skip(x)).relu_()


def resnet50(batch: int, side: int, dtype: torch.dtype) -> Workload:
    blocks, inputs = [], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            blocks.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    stem = _conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)
    model = nn.Sequential(*stem, *blocks, *head).to(dtype)
    x, y = torch.randn(batch, 3, side, side, dtype=dtype), torch.randint(1000, (batch,))
    return Workload(model, lambda: F.cross_entropy(model(x.clone()), y), blocks)


class DecoderLayer(nn.Module):
    """Llama's: RMSNorm, rotary attention with grouped heads, SwiGLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(width, width // n, bias=False) for n in (1, 4, 4))
        self.out = nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, width * 7 // 2, bias=False) for _ in range(2))
        self.down = nn.Linear(width * 7 // 2, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.norms[0](x)
        q, k, v = (each(h).unflatten(-1, (-1, 64)).transpose(1, 2) for each in self.qkv)
        q, k = (t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin for t in (q, k))
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self, width: int, depth: int, words: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.layers = nn.ModuleList(DecoderLayer(width) for _ in range(depth))
        self.norm = nn.RMSNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        rates = torch.logspace(0, -4, 32, device=x.device).repeat(2)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), tokens[:, 1:].flatten())


def llama(batch: int, length: int, width: int, depth: int, dtype: torch.dtype) -> Workload:
    model = Decoder(width, depth, 16 * width).to(dtype)
    tokens = torch.randint(16 * width, (batch, length + 1))
    return Workload(model, lambda: model(tokens), list(model.layers))


def _double_conv(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        conv = nn.Conv3d(channels, outputs, 3, padding=1, bias=False)
        layers += [conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double_conv(*pair) for pair in pairwise((1, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, 2) for a, b in pairwise(widths[::-1]))
        self.merge = nn.ModuleList(_double_conv(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool3d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def unet3d(side: int, width: int, dtype: torch.dtype) -> Workload:
    """At batch 1, with a Dice loss outside the model."""
    model = UNet3d(tuple(width * 2**level for level in range(4)), 3).to(dtype)
    x = torch.randn(1, 1, side, side, side, dtype=dtype)
    truth = F.one_hot(torch.randint(3, (1, side, side, side))).movedim(-1, 1).to(dtype)

    def loss() -> Tensor:
        p, voxels = model(x.clone()).softmax(1), (2, 3, 4)
        return 1 - (2 * (p * truth).sum(voxels) / (p + truth).sum(voxels)).mean()

    return Workload(model, loss, [*model.down, *model.merge])


# By name, then by size: for a smoke test, for a CPU, for a large GPU.
WORKLOADS = {
    "resnet50": (resnet50, {"tiny": (2, 32), "small": (16, 224), "large": (256, 224)}),
    "llama": (
        llama,
        {"tiny": (1, 32, 256, 1), "small": (4, 256, 512, 8), "large": (4, 2048, 2048, 16)},
    ),
    "unet3d": (unet3d, {"tiny": (16, 4), "small": (64, 16), "large": (128, 32)}),
}


def load(name: str, size: str, device: torch.device, dtype: torch.dtype) -> Workload:
    make, sizes = WORKLOADS[name]
    torch.manual_seed(0)
    with device:
        return make(*sizes[size], dtype)
