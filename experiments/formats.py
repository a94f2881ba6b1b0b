"""Bytes, speed and gradient noise of each format of `quantize`, and what a projection costs.

    python experiments/formats.py [--device cuda] [--output result.json]

Speed is on 32 MiB of float32. Noise is the squared error of one Linear layer's weight gradient over
its variance between batches, for real activations: the second hidden layer of an MLP trained on
digits. Bias is the part of that noise which is left in the mean of 256 draws, so 0.4% means none.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import tasks
import torch
import torch.nn.functional as F
from arguments import parser_for
from measuring import interleaved_seconds, keep_freed_memory, step_memory, write_results
from torch import Tensor, nn
from tqdm import tqdm

import actnn

FORMATS: list[dict[str, Any]] = [
    {},
    {"rounding": "stochastic"},
    {"rotate": True},
    {"channel_dim": 1},
    {"per_group": True},
    {"rounding": "nearest"},
    {"group_size": 64},
    {"group_size": "row"},
    {"group_size": "tensor"},
    {"bits": 16},
    {"bits": "3 and 5 by row"},
    {"keep_zero": True},
    {"scale": "pow2"},
    *({"clip": clip} for clip in ("minmax", "percentile", "mse", "mse_approx")),
    {"qparams": (0.25, 0)},
    {"activation": "relu"},
    {"project": 0.25},
]
_MOST_BIAS = 0.05
TRAINING = {
    "plain": None,
    "2 bits": {"bits": 2, "adaptive": False},
    "2 bits, project=0.25": {"bits": 2, "adaptive": False, "project": 0.25},
}


def quantize(x: Tensor, bits: int | str = 4, **options: Any) -> actnn.Packed:
    widths = torch.arange(len(x)) % 2 * 2 + 3 if isinstance(bits, str) else bits
    return actnn.quantize(x, widths, **options)


def layer_batches(device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """A layer's input and the gradient of its output, in the midst of training."""
    x, labels = (each.to(device) for each in tasks.digits())
    body = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()).to(device)
    head, batches = nn.Linear(512, 10).to(device), []
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()])
    for step in range(48):
        rows = torch.randint(len(x), (128,))
        logits = head(hidden := body(x[rows]))
        logits.retain_grad()
        optimizer.zero_grad()
        F.cross_entropy(logits, labels[rows]).backward()
        if step < 40:
            optimizer.step()
        else:
            batches.append((hidden.detach(), logits.grad))
    return batches


def measure_format(
    options: dict[str, Any], batches: list[tuple[Tensor, Tensor]]
) -> dict[str, float]:
    variance = torch.stack([grad.T @ x for x, grad in batches]).var(0).sum()
    x, grad = batches[0]
    errors = torch.stack([grad.T @ (quantize(x, **options).dequantize() - x) for _ in range(256)])
    large = x.repeat(128, 1)
    pack = partial(quantize, large, **options)
    contenders = {"copy": large.clone, "pack": pack, "unpack": pack().dequantize}
    times = {
        k: statistics.median(v) for k, v in interleaved_seconds(contenders, x.device, 5).items()
    }
    return {
        "bits": 8 * pack().nbytes / large.numel(),
        "pack": times["pack"] / times["copy"],
        "unpack": times["unpack"] / times["copy"],
        "noise": float(errors.square().mean(0).sum() / variance),
        "bias": float(errors.mean(0).square().sum() / errors.square().mean(0).sum()),
    }


def train_graph(options: dict[str, Any] | None, seed: int, device: torch.device) -> list[float]:
    """The accuracy on the nodes that were not trained on, and the bytes held."""
    torch.manual_seed(seed)
    model, loss = tasks.graphsage(device)
    if options:
        actnn.compress(model, **options)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for number in range(100):
        optimizer.zero_grad()
        loss(model, 100 * seed + number).backward()
        optimizer.step()
        schedule.step()
    held = step_memory(partial(loss, model, 0), device).held
    x, edges, labels = tasks.digit_graph(device)
    with torch.no_grad():
        is_right = model.eval()(x, edges).argmax(1) == labels
    return [float(is_right[tasks.TRAINING_NODES :].float().mean()), held]


def table(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "| at 4 bits | bits an element | pack | unpack | gradient noise | biased |"
    yield "|---" * 6 + "|"
    for name, row in results["formats"].items():
        cells = "{bits:.2f} | {pack:.1f}x | {unpack:.1f}x | {noise:.2g}".format(**row)
        yield f"| {name} | {cells} | {'**yes**' if row['bias'] > _MOST_BIAS else 'no'} |"


def main() -> None:
    args = parser_for(__doc__).parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    batches, formats = layer_batches(args.device), {}
    for options in tqdm(FORMATS, leave=False, disable=None):
        name = ", ".join(f"`{key}={value!r}`" for key, value in options.items()) or "default"
        formats[name] = measure_format(options, batches)
    training = {
        name: [train_graph(options, seed, args.device) for seed in range(3)]
        for name, options in tqdm(TRAINING.items(), leave=False, disable=None)
    }
    write_results(args.output, args.device, results := {"formats": formats, "training": training})
    print(*table(results), sep="\n")
    for name, runs in training.items():
        accuracies = ", ".join(f"{accuracy:.1%}" for accuracy, _ in runs)
        print(f"{name}: holds {training['plain'][0][1] / runs[0][1]:.1f}x less; {accuracies}")


if __name__ == "__main__":
    main()
