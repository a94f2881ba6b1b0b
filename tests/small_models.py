"""Small models with their batches, for tests that train."""

import copy

import torch
import torch.nn.functional as F
from measuring import step_memory
from torch import nn

import actnn


def _seeded(number):
    return torch.Generator(torch.empty(0).device).manual_seed(number)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self, width=64, depth=3):
        super().__init__()
        self.embedding, self.head = nn.Embedding(200, width), nn.Linear(width, 200)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.call = lambda block, x: block(x)

    def forward(self, tokens, skip=()):
        x = self.embedding(tokens)
        for index, block in enumerate(self.blocks):
            x = x if index in skip else self.call(block, x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.roll(1, 1).flatten())

    @staticmethod
    def batch(number, size=8, length=32):
        return torch.randint(200, (size, length), generator=_seeded(number))


class ConvNet(nn.Module):
    """Its biases come before a norm, and so have no gradient."""

    def __init__(self):
        super().__init__()
        layers = [
            layer
            for inputs in (3, 16, 16, 16)
            for layer in (nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        ]
        self.body, self.head = nn.Sequential(*layers), nn.Linear(16, 10)

    def forward(self, images):
        labels = (images[:, 0, 0, 0] * 100).long() % 10
        return F.cross_entropy(self.head(self.body(images.clone()).mean((2, 3))), labels)

    @staticmethod
    def batch(number, size=8, length=24):
        coarse = torch.randn(size, 3, 6, 6, generator=_seeded(number))
        return F.interpolate(coarse, length, mode="bilinear")


def gradients(model, batch, scale=1.0, **options):
    model.zero_grad()
    (model(batch, **options) * scale).backward()
    return [p.grad for p in model.parameters() if p.grad is not None]


def whole_gradient(model, batch, **options):
    return torch.cat([x.flatten() for x in gradients(model, batch, **options)])


def twins(kind=Transformer, **options):
    """A plain model, and a compressed copy: at 8 bits unless `options` say how."""
    plain = kind()
    chooses = options.keys() & {"bits", "max_noise"}
    options = options if chooses else {"bits": 8, "adaptive": False} | options
    return plain, actnn.compress(copy.deepcopy(plain), **options)


def memory(model, batch):
    return step_memory(lambda: model(batch), batch.device, requested=True)


def ran_traced(model):
    """Whether a graph of ours has run in the latest step."""
    compressor = model if isinstance(model, actnn.Compressor) else actnn.compressor_of(model)
    return bool({*compressor._controller.usage.strategies.values()} - {"eager", "checkpointed"})


def settled(model, steps=12, size=8, **options):
    actnn.compress(model, **options)
    for number in range(steps):
        gradients(model, model.batch(100 + number, size))
    return model


def widths(model):
    """Of all that the controller decides. Small tensors are listed only in some steps."""
    rows = actnn.report(model).rows
    return [r["bits"] for r in rows if r["kept"] == "packed" or "controller" in r["reason"]]


def true_noise(model, plain, size=8, count=8):
    """The squared error over the exact gradient's variance: in all, and for each parameter."""

    def distances(a, b):
        return torch.stack([(x - y).double().square().sum() for x, y in zip(a, b, strict=True)])

    batches = [model.batch(number, size) for number in range(count)]
    exact, lossy = ([gradients(each, batch) for batch in batches] for each in (plain, model))
    error = sum(map(distances, exact, lossy)) / count
    variance = sum(map(distances, exact, exact[1:])) / (2 * (count - 1))
    moving = variance > 1e-9 * variance.mean()
    return float(error.sum() / variance.sum()), (error / variance)[moving]
