"""Trains a small CNN on scikit-learn's digits, plain and compressed, and compares the two."""

from __future__ import annotations

import argparse
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import actnn

BATCH = 100
TRAINING_IMAGES = 1400


def make_model() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, pools in ((1, 32, False), (32, 32, True), (32, 64, False), (64, 64, True)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] * pools
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 6 * 6, 10))


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, name: str) -> float:
    """Returns the seconds that it took."""
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=len(batches))
    start = time.perf_counter()
    for rows in tqdm(batches, desc=name):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return time.perf_counter() - start


def kept_bytes(model: nn.Module, images: Tensor) -> int:
    """What autograd holds for a batch, apart from the weights, counted without actnn's help."""
    sizes = {}

    def count(x: Tensor) -> Tensor:
        sizes[x.untyped_storage()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        model(images[:BATCH].clone())
    weights = {p.untyped_storage() for p in model.parameters()}
    return sum(size for storage, size in sizes.items() if storage not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--bits", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    small = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    images, labels = F.interpolate(small, 24, mode="bilinear")[order], torch.tensor(digits)[order]

    lines = [f"{'':12}{'activations':>14}{'time':>10}{'accuracy':>10}"]
    for name in ("plain", f"{args.bits} bits"):
        torch.manual_seed(1)
        model = make_model()
        if name != "plain":
            actnn.compress(model, bits=args.bits, adaptive=False)
        memory = kept_bytes(model, images) / 2**20
        seconds = train(
            model, images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES], args.epochs, name
        )
        with torch.no_grad():
            guesses = model.eval()(images[TRAINING_IMAGES:]).argmax(1)
        accuracy = (guesses == labels[TRAINING_IMAGES:]).float().mean()
        lines.append(f"{name:12}{memory:10.1f} MiB{seconds:8.1f} s{accuracy:10.1%}")
    print(actnn.report(model), "", *lines, sep="\n")


if __name__ == "__main__":
    main()
