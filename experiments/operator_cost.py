"""What actnn's Python adds to each operator, forward and backward together.

    python experiments/operator_cost.py [--device cuda] [--output FILE]

The tensors are so small that their arithmetic takes no time: once too small to pack, once just
large enough. On a GPU this cost shows whenever the kernels are quicker than it.
"""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from arguments import parser_for
from measuring import interleaved_seconds, write_results
from methods import METHODS, applied
from torch import Tensor, nn

_ROWS = {"too small to pack": 4, "packed": 64}


def _step(model: nn.Module, x: Tensor) -> None:
    model(x.normal_()).sum().backward()


def measure(rows: int, device: torch.device, rounds: int) -> dict[str, float]:
    makers = partial(nn.Linear, 32, 32), partial(nn.LayerNorm, 32), nn.GELU
    makers += (makers[0], nn.ReLU)
    model = nn.Sequential(*(make() for _ in range(20) for make in makers)).to(device)
    x = torch.empty(rows, 32, device=device)
    steps = {name: partial(_step, applied(name, model), x) for name in ("plain", "actnn")}
    for _ in range(METHODS["actnn"].steps_to_settle):
        steps["actnn"]()
    times = interleaved_seconds(steps, device, rounds)
    return {name: 1e6 * statistics.median(each) / len(model) for name, each in times.items()}


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    yield "| tensors | plain, µs | added by actnn, µs |"
    yield "|---" * 3 + "|"
    for run in runs:
        yield f"| {run['tensors']} | {run['plain']:.0f} | {run['actnn'] - run['plain']:.0f} |"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "actnn has compressed nothing")
    runs = [{"tensors": name} | measure(n, args.device, args.rounds) for name, n in _ROWS.items()]
    write_results(args.output, args.device, runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
