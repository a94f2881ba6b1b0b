"""What the controller chooses, how well it knows the noise, and what it costs.

    python experiments/controller.py [tasks...] [--device cuda] [--output result.json]

After 20 steps at the default, each setting starts from what was learnt there. Noise is the squared
gradient error over the exact gradient's variance, on 6 other batches. The cost is the time of 100
more steps over that of a copy, run in turn, which has the same widths and does not measure.
"""

from __future__ import annotations

import itertools
import warnings
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from arguments import add_some_of, parser_for
from measuring import interleaved_seconds, keep_freed_memory, write_results
from tasks import TASKS, Baseline, Task, gradient
from torch import nn

import actnn

SETTINGS = {"default": {}, "bits=3": {"bits": 3}, "3 bits, fixed": {"bits": 3, "adaptive": False}}


def cost(task: Task, device: torch.device, steps: int) -> float:
    models = {"measuring": task.model, "still": deepcopy(task.model)}
    actnn.compressor_of(models["still"]).freeze()

    def step(model: nn.Module, numbers: Any) -> None:
        task.loss(model, next(numbers)).backward()

    contenders = {name: partial(step, each, itertools.count(200)) for name, each in models.items()}
    times = interleaved_seconds(contenders, device, steps)
    return sum(times["measuring"]) / sum(times["still"]) - 1


def measure(task: Task, device: torch.device, steps: int) -> dict[str, Any]:
    baseline, model = Baseline(task, device, 6), actnn.compress(task.model)
    for number in range(100, 120):
        gradient(task, number)
    state = actnn.compressor_of(model).state_dict()
    results: dict[str, Any] = {"cost": cost(task, device, steps)}
    for name, options in SETTINGS.items():
        actnn.compressor_of(actnn.compress(model, **options)).load_state_dict(state)
        results[name] = baseline.compare()
    return results


def main() -> None:
    parser = parser_for(__doc__)
    add_some_of(parser, "tasks", TASKS)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    keep_freed_memory()
    results = {}
    for name in args.tasks:
        torch.manual_seed(0)
        found = results[name] = measure(TASKS[name](args.device), args.device, args.steps)
        for setting in SETTINGS:
            row = "{bits:.2f} | {held:.1f}x | {noise:.3f} | {reported:.3f}".format(**found[setting])
            print(f"| {name} | {setting} | {row} |")
        print(f"{name}: measuring costs {found['cost']:.1%}", flush=True)
    write_results(args.output, args.device, results)


if __name__ == "__main__":
    main()
