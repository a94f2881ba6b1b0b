"""What dither, centring, rotation, deriving and adaptive bits each contribute.

    python experiments/ablation.py [tasks...] [--device cuda] [--output FILE]

Each is taken away alone from 3 bits on average, at the widths that 12 steps have chosen with it
gone. Noise is the squared gradient error over the exact gradient's variance, on 4 other batches.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from arguments import add_some_of, parser_for
from measuring import keep_freed_memory, write_results
from tasks import TASKS, Baseline, gradient
from tqdm import tqdm

import actnn
from actnn.codec.format import Scheme
from actnn.codec.format_terms import NO_AXIS
from actnn.eager import keeper
from actnn.plan import cut
from actnn.rules import styles
from actnn.runtime import binding, blocks


@contextmanager
def _packed_with(**changes: Any) -> Iterator[None]:
    def changed(*arguments: Any) -> Scheme:
        return styles.with_options(*arguments)._replace(**changes)

    with (
        mock.patch.object(binding, "with_options", changed),
        mock.patch.object(keeper, "with_options", changed),
    ):
        yield


def _without_deriving() -> AbstractContextManager[Any]:
    """Let backward compute a forward value again only where it cannot be stored."""
    usual = cut._Prices._may_repeat

    def may_repeat(prices: Any, mirror: Any, node: Any) -> bool:
        return prices.to_store(mirror) is None and usual(prices, mirror, node)

    return mock.patch.object(cut._Prices, "_may_repeat", may_repeat)


_UNSCALED = {"outer": NO_AXIS, "channels": 0, "has_columns": False}
VARIANTS: dict[str, tuple[dict[str, Any], Callable[[], AbstractContextManager[Any]]]] = {
    "everything": ({}, nullcontext),
    "no dither": ({"rounding": "stochastic"}, nullcontext),
    "no centring or scaling": ({}, partial(_packed_with, **_UNSCALED)),
    "no rotation": ({}, partial(_packed_with, rotate=False)),
    "no deriving": ({}, _without_deriving),
    "no adaptive bits": ({"adaptive": False}, nullcontext),
}


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    tasks = list(dict.fromkeys(run["task"] for run in runs))
    yield "| | " + "".join(f"{task}: held | noise | " for task in tasks).rstrip()
    yield "|---" * (1 + 2 * len(tasks)) + "|"
    for variant in VARIANTS:
        some = (run for run in runs if run["variant"] == variant)
        cells = "".join(f" {run['held']:.1f}x | {run['noise']:.2g} |" for run in some)
        yield f"| {variant} |{cells}"


def main() -> None:
    parser = parser_for(__doc__)
    add_some_of(parser, "tasks", TASKS)
    parser.set_defaults(tasks=["resnet18", "distilbert", "graphsage"])
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "at bits=")
    keep_freed_memory()
    runs, baselines = [], {}
    for name, variant in tqdm(list(itertools.product(args.tasks, VARIANTS)), disable=None):
        if name not in baselines:
            torch.manual_seed(0)
            baselines = {name: Baseline(TASKS[name](args.device), args.device, 4)}
        (options, change), task = VARIANTS[variant], baselines[name].task
        blocks._menus_of.cache_clear()  # or the first variant's cuts and schemes would serve all
        actnn.compress(actnn.remove(task.model), bits=3, **options)
        with change():
            for number in range(100, 100 + args.steps):
                gradient(task, number)
            runs.append({"task": name, "variant": variant} | baselines[name].compare())
        write_results(args.output, args.device, runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
