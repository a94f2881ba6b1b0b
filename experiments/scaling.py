"""Does actnn's cost grow faster than the model's, at ten times the batch, depth or length?

python experiments/scaling.py [--device cuda --size large] [--output FILE]
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import loading
import torch
from arguments import parser_for
from measuring import keep_freed_memory, write_results
from methods import METHODS
from models import SIZES
from tqdm import tqdm
from training_step import measure

_BASES = {
    "tiny": {"batch": 1, "length": 8, "width": 256, "depth": 1, "words": 64},
    "small": {"batch": 2, "length": 128, "width": 256, "depth": 4, "words": 1024},
    "large": {"batch": 2, "length": 1024, "width": 1024, "depth": 4, "words": 8192},
}


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Each figure over that of the first run: plain PyTorch's, then actnn's."""
    yield "| ten times the | held | peak | step time | time to settle |"
    yield "|---" * 5 + "|"
    base, *grown = (list(run["methods"].values()) for run in runs)
    for run, rows in zip(runs[1:], grown, strict=True):
        pairs = list(zip(rows, base, strict=True))
        cells = [
            [new["held_mib"] / old["held_mib"] for new, old in pairs],
            [new["peak_mib"] / old["peak_mib"] for new, old in pairs],
            [statistics.median(a["seconds"]) / statistics.median(b["seconds"]) for a, b in pairs],
            [rows[1]["seconds_to_settle"] / base[1]["seconds_to_settle"]],
        ]
        texts = (" / ".join(f"{each:.1f}x" for each in cell) for cell in cells)
        yield f"| {run['grown']} | {' | '.join(texts)} |"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    ours = [name for name in METHODS if name.startswith("actnn")]
    parser.add_argument("--method", choices=ours, default="actnn")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    keep_freed_memory()
    base, runs = _BASES[args.size], []
    for grown in tqdm([None, "batch", "depth", "length"], disable=None):
        shape = base | ({grown: 10 * base[grown]} if grown else {})
        workload = loading.load("llama", args.size, args.device, torch.float32, **shape)
        if not runs:  # loading the kernels is no part of settling
            measure(workload, ["plain", "actnn-4"], args.device, 1)
        found = measure(workload, ["plain", args.method], args.device, args.rounds)
        runs.append({"grown": grown, "shape": shape, "methods": found})
    write_results(args.output, args.device, runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
