"""Memory and time of one training step, under each way of saving memory.

    python experiments/training_step.py [models...] [--device cuda --size large] [--output FILE]
    python experiments/training_step.py hf:distilbert/distilgpt2 --set batch=2 length=512

Held is what the forward pass leaves allocated; peak is the most during the step, above the weights
and their gradients. Times are those of interleaved steps, once the controller has settled, over the
first method's. A second call with the same output goes on from there.
"""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import bfloat16
import loading
import torch
from arguments import parser_for
from measuring import (
    interleaved_seconds,
    keep_freed_memory,
    read_results,
    step_memory,
    write_results,
)
from methods import METHODS, applied, checkpointed_peak
from models import Workload
from torch import nn
from tqdm import tqdm

import actnn

_MODELS = ["resnet50", "vit", "llama-lora", "graphsage"]
_USUAL = ["plain", "checkpoint", "selective", "actnn", "budget", "budget-exact"]


def measure(
    workload: Workload,
    methods: Sequence[str],
    device: torch.device,
    rounds: int,
    freezes: bool = False,
) -> dict[str, dict[str, Any]]:
    """With `freezes`, no step is measured once the controller has settled, however many follow."""

    def step(model: nn.Module) -> None:
        workload.loss(model).backward()

    needs_budget = any(METHODS[name].has_peak_budget for name in methods)
    budget = checkpointed_peak(*workload) if needs_budget else None
    models, settling = {name: applied(name, workload.model, budget) for name in methods}, {}
    for name, model in tqdm(models.items(), "settling", leave=False, disable=None):
        start = time.perf_counter()
        for _ in range(METHODS[name].steps_to_settle):
            step(model)
        torch.get_device_module(device).synchronize(device)
        settling[name] = time.perf_counter() - start
        if freezes and METHODS[name].compress is not None:
            actnn.compressor_of(model).freeze()
    steps = {name: partial(step, model) for name, model in models.items()}
    times, results = interleaved_seconds(steps, device, rounds), {}
    for name, model in models.items():
        memory = step_memory(partial(workload.loss, model), device)
        ratios = [ours / first for ours, first in zip(times[name], times[methods[0]], strict=True)]
        results[name] = {
            "held_mib": memory.held / 2**20,
            "peak_mib": memory.peak / 2**20,
            "seconds": times[name],
            "ratio": statistics.median(ratios),
            "ratio_error": statistics.pstdev(ratios) / max(1, rounds - 1) ** 0.5,
        }
        if METHODS[name].compress is not None:
            report = actnn.report(model)
            results[name] |= {
                "bits": report.average_bits,
                "reported_noise": report.noise,
                "seconds_to_settle": settling[name],
            }
    return results


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    yield "| model | method | bits | held, MiB | peak, MiB | time |"
    yield "|---" * 6 + "|"
    for run in runs:
        for index, (name, row) in enumerate(run["methods"].items()):
            cells = [
                "" if index else f"{run['model']}, {run['dtype']}",
                METHODS[name].label,
                f"{row['bits']:.1f}" if row.get("bits") else "",
                f"{row['held_mib']:.1f}",
                f"{row['peak_mib']:.1f}",
                f"{row['ratio']:.2f} ± {row['ratio_error']:.2f}" if index else "1",
            ]
            yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = parser_for(__doc__)
    loading.add_arguments(parser, _MODELS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=_USUAL)
    parser.add_argument("--dtypes", nargs="+", choices=loading.DTYPES, default=["bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    shapes = {name: loading.shape_of(name, args.size, dict(args.set)) for name in args.models}
    keep_freed_memory()
    runs, shown = read_results(args.output, args.device) if args.output else [], []
    dtypes = [name for name in loading.DTYPES if name in args.dtypes]
    for dtype, name in tqdm(list(itertools.product(dtypes, args.models)), disable=None):
        run = {"model": name, "dtype": dtype, "shape": shapes[name]}
        same = (r for r in runs if run.items() <= r.items() and list(r["methods"]) == args.methods)
        if earlier := next(same, None):
            shown.append(earlier)
            continue
        run["is_emulated"] = bfloat16.emulate_if_needed(args.device, loading.DTYPES[dtype])
        workload = loading.load(name, args.size, args.device, loading.DTYPES[dtype], **shapes[name])
        run["methods"] = measure(workload, args.methods, args.device, args.rounds)
        del workload
        torch.compiler.reset()
        runs.append(run)
        shown.append(run)
        write_results(args.output, args.device, runs)
    print(*table(shown), sep="\n")


if __name__ == "__main__":
    main()
