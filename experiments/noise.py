"""The noise that actnn reports beside the true one, under the default.

    python experiments/noise.py [names...] [--device cuda] [--output FILE]

After 18 steps, the true noise is the squared gradient error over the exact gradient's variance, on
eight other batches. The sweep's architectures have random weights and data; the tasks real data.
"""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tasks
import torch
from architectures import ARCHITECTURES
from arguments import add_some_of, parser_for
from measuring import keep_freed_memory, read_results, write_results
from methods import STEPS_TO_SETTLE
from tqdm import tqdm

import actnn

MODELS = {name: partial(tasks.on_random_data, make) for name, make in ARCHITECTURES.items()}
MODELS |= tasks.TASKS


def measure(task: tasks.Task, device: torch.device) -> dict[str, Any]:
    baseline = tasks.Baseline(task, device, 8)
    actnn.compress(task.model)
    for number in range(100, 100 + STEPS_TO_SETTLE):
        tasks.gradient(task, number)
    return baseline.compare()


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    yield "| data | models | reported over true: least | median | most | largest true noise |"
    yield "|---" * 6 + "|"
    for data in dict.fromkeys(run["data"] for run in runs):
        some = [run for run in runs if run["data"] == data]
        ratios = [run["reported"] / run["noise"] for run in some]
        figures = min(ratios), statistics.median(ratios), max(ratios), max(x["noise"] for x in some)
        yield f"| {data} | {len(some)} | " + " | ".join(f"{x:.2f}" for x in figures) + " |"


def main() -> None:
    parser = parser_for(__doc__)
    add_some_of(parser, "names", MODELS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    keep_freed_memory()
    runs = read_results(args.output, args.device) if args.output else []
    done = {run["model"] for run in runs}
    for name in tqdm([each for each in args.names if each not in done], disable=None):
        torch.manual_seed(0)
        found = measure(MODELS[name](args.device), args.device)
        runs.append({"model": name, "data": "real" if name in tasks.TASKS else "random"} | found)
        write_results(args.output, args.device, runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
