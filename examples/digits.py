"""Trains a ResNet on scikit-learn's digits under a memory cap: plain, checkpointed, and with actnn.

Linux enforces the cap. Elsewhere, a method whose peak is above it is not run.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import actnn

BATCH, TRAINING_IMAGES, WIDTH, DEPTH = 100, 1400, 16, 8
MIB = 2**20
M_MMAP_THRESHOLD = -3


def convolution(inputs: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, WIDTH, 3, padding=1, bias=False),
        nn.BatchNorm2d(WIDTH, momentum=0.3),
        nn.ReLU(),
    ]


class Block(nn.Module):
    def __init__(self, is_checkpointed: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(*convolution(WIDTH), *convolution(WIDTH))
        self.is_checkpointed = is_checkpointed

    def forward(self, x: Tensor) -> Tensor:
        if self.is_checkpointed:
            return x + checkpoint(self.body, x, use_reentrant=False)
        return x + self.body(x)


def make_model(is_checkpointed: bool) -> nn.Module:
    blocks = [Block(is_checkpointed) for _ in range(DEPTH)]
    head = nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.LayerNorm(16 * WIDTH)
    return nn.Sequential(*convolution(1), *blocks, *head, nn.Linear(16 * WIDTH, 10))


def peak_of_a_step(model: nn.Module, images: Tensor, labels: Tensor) -> int:
    """As PyTorch's profiler counts it, without actnn's help."""
    with torch.profiler.profile(profile_memory=True) as trace:
        F.cross_entropy(model(images[:BATCH]), labels[:BATCH]).backward()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


@contextmanager
def capped(room: int, peak: int) -> Iterator[None]:
    """In here, the process can get only so many more bytes."""
    if sys.platform != "linux":
        if peak > room:
            raise MemoryError
        yield
        return
    import resource

    used = int(re.findall(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (1024 * used + room, usual[1]))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, usual)


def train(name: str, model: nn.Module, data: tuple[Tensor, Tensor], epochs: int, cap: int) -> str:
    """Returns its line of the table."""
    images, labels = (each[:TRAINING_IMAGES] for each in data)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(batches))
    progress = tqdm(batches, desc=name, leave=False)
    peak, start = peak_of_a_step(model, images, labels), time.perf_counter()
    try:
        with capped(cap, peak):
            for rows in progress:
                optimizer.zero_grad()
                F.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimizer.step()
                schedule.step()
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):
            raise
        return f"{name:24}{peak / MIB:6.0f} MiB   out of memory"
    seconds, peak = time.perf_counter() - start, max(peak, peak_of_a_step(model, images, labels))
    with torch.no_grad():
        guesses = model.eval()(data[0][TRAINING_IMAGES:]).argmax(1)
    accuracy = (guesses == data[1][TRAINING_IMAGES:]).float().mean()
    return f"{name:24}{peak / MIB:6.0f} MiB{seconds:8.1f} s{accuracy:10.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--cap-mib", type=int, default=48)
    parser.add_argument("--budget", default="18MiB")
    parser.add_argument("--bits", type=int, help="a fixed width, in place of actnn's choice")
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler's chatter
    if sys.platform == "linux":  # or what one method has freed would be room for the next
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    small = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    data = F.interpolate(small, 16, mode="bilinear")[order], torch.tensor(digits)[order]

    widths = {"bits": args.bits, "adaptive": False} if args.bits else {}
    lines = [f"{f'under a cap of {args.cap_mib} MiB':24}{'peak':>10}{'time':>10}{'accuracy':>10}"]
    for name in ("plain", "checkpointing", f"peak_budget={args.budget}"):
        torch.manual_seed(1)
        model = make_model(is_checkpointed=name == "checkpointing")
        if name.startswith("peak_budget"):
            actnn.compress(model, peak_budget=args.budget, **widths)
        lines.append(train(name, model, data, args.epochs, args.cap_mib * MIB))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
