"""The host's time for a step: the Python and the launches that a GPU would wait for.

    python experiments/host_time.py [--output FILE]

The models have their usual depth, but are so narrow that their kernels take almost no time. A step
on a GPU lasts about as long as the host's part or the device's, whichever is longer.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import loading
import torch
from arguments import parser_for
from measuring import write_results
from methods import METHODS
from training_step import measure

_NARROW = {
    "llama-lora": {"batch": 1, "length": 64, "width": 64, "depth": 8, "words": 256, "rank": 32},
    "vit": {"batch": 1, "side": 96, "width": 64, "depth": 12},
    "resnet50": {"batch": 2, "side": 96, "width": 8},
}
_METHODS = "plain", "checkpoint", "actnn", "budget", "budget-exact"


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    others = [*runs[0]["methods"]][1:]
    yield f"| model | plain, ms | {' | '.join(METHODS[each].label for each in others)} |"
    yield "|---" * (2 + len(others)) + "|"
    for run in runs:
        plain = 1e3 * statistics.median(run["methods"]["plain"]["seconds"])
        ratios = " | ".join(f"{run['methods'][each]['ratio']:.1f}x" for each in others)
        yield f"| {run['model']} | {plain:.1f} | {ratios} |"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    torch.set_num_threads(1)
    runs = []
    for name, shape in _NARROW.items():
        workload = loading.load(name, "tiny", args.device, torch.float32, **shape)
        found = measure(workload, _METHODS, args.device, args.rounds)
        runs.append({"model": name, "shape": shape, "methods": found})
    write_results(args.output, args.device, runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
