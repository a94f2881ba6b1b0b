"""Models with random weights, in plain PyTorch, so that benchmarks need nothing else installed."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module], Tensor]  # of the model or a copy, on a new batch


def classifying(model: nn.Module, *shape: int) -> Workload:
    """Random inputs of that shape, and random labels."""

    def loss(model: nn.Module) -> Tensor:
        weight = next(model.parameters())
        output = model(weight.new_empty(shape).normal_())
        logits = getattr(output, "logits", output)
        labels = torch.randint(logits.shape[1], shape[:1], device=logits.device)
        return F.cross_entropy(logits, labels)

    return Workload(model, loss)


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


def resnet50(batch: int, side: int, width: int = 64) -> Workload:
    blocks, inputs = [], width
    for stage, count in enumerate((3, 4, 6, 3)):
        for index in range(count):
            blocks.append(Bottleneck(inputs, width << stage, 2 if stage and not index else 1))
            inputs = 4 * width << stage
    stem = _conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
    return classifying(nn.Sequential(*stem, *blocks, *head), batch, 3, side, side)


class EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class VisionTransformer(nn.Module):
    def __init__(self, side: int, width: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.places = nn.Parameter(0.02 * torch.randn((side // 16) ** 2, width))
        self.layers = nn.Sequential(*(EncoderLayer(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).mT.contiguous() + self.places
        return self.head(self.norm(self.layers(x)).mean(1))


def vit(batch: int, side: int, width: int, depth: int) -> Workload:
    return classifying(VisionTransformer(side, width, depth), batch, 3, side, side)


class Projection(nn.Linear):
    """With a rank, it has a LoRA adapter."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        pairs = pairwise((inputs, rank, outputs)) if rank else ()
        self.adapter = nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in pairs))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.adapter(x) if self.adapter else super().forward(x)


class DecoderLayer(nn.Module):
    """Llama's: RMSNorm, rotary attention with grouped heads, SwiGLU."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.qkv = nn.ModuleList(Projection(width, width // n, rank) for n in (1, 4, 4))
        self.out = Projection(width, width, rank)
        self.gate, self.up = (Projection(width, width * 7 // 2, rank) for _ in range(2))
        self.down = Projection(width * 7 // 2, width, rank)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h, head = self.norms[0](x), cos.shape[-1]
        q, k, v = (each(h).unflatten(-1, (-1, head)).transpose(1, 2) for each in self.qkv)
        q, k = (t * cos + t.roll(head // 2, -1) * sin for t in (q, k))
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self, width: int, depth: int, words: int, rank: int, chunks: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.layers = nn.ModuleList(DecoderLayer(width, rank) for _ in range(depth))
        self.norm, self.chunks = nn.RMSNorm(width), chunks
        self.head_width = min(max(64, width // 32), width // 4)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        rates = torch.logspace(0, -4, self.head_width // 2, device=x.device)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * torch.cat([-rates, rates])
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        rows = self.norm(x).flatten(0, 1), tokens[:, 1:].flatten()
        if self.chunks == 1:
            return self.loss(*rows)
        chunks = zip(*(each.chunk(self.chunks) for each in rows), strict=True)
        return torch.stack([checkpoint(self.loss, *x, use_reentrant=False) for x in chunks]).mean()

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(x), targets)


def llama(
    batch: int, length: int, width: int, depth: int, words: int = 0, rank: int = 0, chunks: int = 1
) -> Workload:
    """With a rank, only LoRA adapters train. With chunks, the logits are never whole."""
    model = Decoder(width, depth, words := words or 16 * width, rank, chunks)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not rank or "adapter" in name)
    device = model.head.weight.device
    return Workload(
        model, lambda model: model(torch.randint(words, (batch, length + 1), device=device))
    )


class SageLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.own, self.others = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.after = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2))

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        mean = sum(x.index_select(0, each) for each in neighbours) / len(neighbours)
        return self.after(self.own(x) + self.others(mean))


class GraphSage(nn.Module):
    """Each node reads four others, drawn anew as by a sampler."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(SageLayer(width) for _ in range(depth))
        self.head = nn.Linear(width, 40)

    def forward(self, x: Tensor) -> Tensor:
        neighbours = torch.randint(len(x), (4, len(x)), device=x.device)
        for layer in self.layers:
            x = layer(x, neighbours)
        return self.head(x)


def graphsage(batch: int, width: int, depth: int) -> Workload:
    return classifying(GraphSage(width, depth), batch, width)


class DoubleConv(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        for channels in (inputs, outputs):
            conv = nn.Conv3d(channels, outputs, 3, padding=1, bias=False)
            self.extend([conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)])


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(DoubleConv(*pair) for pair in pairwise((1, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, 2) for a, b in pairwise(widths[::-1]))
        self.merge = nn.ModuleList(DoubleConv(2 * width, width) for width in widths[-2::-1])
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


def unet3d(batch: int, side: int, width: int) -> Workload:
    """With a Dice loss outside the model."""

    def loss(model: nn.Module) -> Tensor:
        x = next(model.parameters()).new_empty(batch, 1, side, side, side).normal_()
        p, truth = model(x).softmax(1), torch.cat([x < -1, x.abs() <= 1, x > 1], 1)
        return 1 - (2 * (p * truth).sum((2, 3, 4)) / (p + truth).sum((2, 3, 4))).mean()

    return Workload(UNet3d(tuple(width * 2**level for level in range(4)), 3), loss)


# Each maker's leading arguments: for a smoke test, for a CPU, for a large GPU.
SIZES = "tiny", "small", "large"
WORKLOADS: dict[str, tuple[Any, ...]] = {
    "resnet50": (resnet50, (2, 32), (8, 160), (256, 224)),
    "vit": (vit, (2, 64, 64, 2), (12, 224, 192, 12), (256, 224, 768, 12)),
    "llama": (llama, (1, 32, 256, 1), (4, 256, 512, 8), (4, 2048, 2048, 16)),
    "llama-lora": (
        llama,
        (1, 32, 256, 2, 0, 16),
        (4, 256, 512, 6, 0, 16),
        (4, 2048, 2048, 16, 0, 16),
    ),
    "llama-deep": (
        llama,
        (1, 32, 256, 4, 0, 0, 2),
        (2, 256, 512, 32, 4096, 0, 8),
        (4, 2048, 2048, 32, 0, 0, 16),
    ),
    "llama3-8b": (
        llama,
        (1, 32, 256, 1, 0, 16, 2),
        (1, 256, 4096, 3, 4096, 16, 8),
        (1, 4096, 4096, 32, 128256, 16, 16),
    ),
    "graphsage": (graphsage, (512, 64, 2), (20_000, 256, 4), (2_000_000, 256, 4)),
    "unet3d": (unet3d, (1, 16, 4), (1, 64, 16), (1, 128, 32)),
}
