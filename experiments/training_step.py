"""Memory and time of one training step: plain, checkpointed on every block, and compressed.

    python experiments/training_step.py resnet50 --bits 2 4 [--device cuda --size large]

Held is what the forward pass leaves allocated; peak is the most during the step, above the weights
and their gradients. Times are medians of interleaved steps.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import models
import torch
from measuring import DTYPES, interleaved_seconds, keep_freed_memory, step_memory, write_results
from torch.utils.checkpoint import checkpoint

import actnn


def _step(workload: models.Workload) -> None:
    workload.loss().backward()


def measure(
    name: str,
    size: str,
    device: torch.device,
    dtype: torch.dtype,
    widths: Sequence[int],
    rounds: int,
) -> dict[str, dict[str, float]]:
    methods = ["plain", "checkpoint", *(f"{bits} bits" for bits in widths)]
    workloads = {method: models.load(name, size, device, dtype) for method in methods}
    for block in workloads["checkpoint"].blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    for bits in widths:
        actnn.compress(workloads[f"{bits} bits"].model, bits=bits, adaptive=False)
    for workload in workloads.values():  # with the round of warm-up, the two that are measured
        _step(workload)
    times = interleaved_seconds(
        {key: partial(_step, each) for key, each in workloads.items()}, device, rounds
    )
    results = {}
    for method, workload in workloads.items():
        memory = step_memory(workload.loss, device)
        ratios = [ours / plain for ours, plain in zip(times[method], times["plain"], strict=True)]
        results[method] = {
            "held_mib": memory.held / 2**20,
            "peak_mib": memory.peak / 2**20,
            "seconds": statistics.median(times[method]),
            "over_plain": statistics.median(ratios),
            "over_plain_error": statistics.pstdev(ratios) / rounds**0.5,
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models.WORKLOADS)
    parser.add_argument("--bits", type=int, nargs="+", default=[4])
    parser.add_argument("--size", choices=("tiny", "small", "large"), default="small")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    keep_freed_memory()
    results = measure(
        args.model, args.size, args.device, DTYPES[args.dtype], args.bits, args.rounds
    )
    for method, row in results.items():
        print(
            f"{method:12} held {row['held_mib']:8.1f} MiB  peak {row['peak_mib']:8.1f} MiB  "
            f"time {row['over_plain']:.2f} ± {row['over_plain_error']:.2f} x plain"
        )
    write_results(args.output, args.device, {"size": args.size, "dtype": args.dtype, **results})


if __name__ == "__main__":
    main()
