"""Does a compressed model train as well? Paired seeds, on tasks that chose none of our bounds.

    python experiments/convergence.py [tasks...] [--device cuda] [--output FILE]

A seed fixes the first weights and the batches, so only compression differs within a pair. The tight
budget is 0.7 of the peak with a checkpoint on every block. Each finished run is written at once,
and a second call goes on from there.
"""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import bfloat16
import torch
from arguments import add_some_of, parser_for
from lessons import LESSONS, Lesson
from measuring import RESULTS, read_results, step_memory, write_results
from methods import checkpointed_peak
from tqdm import tqdm, trange

import actnn

SETTINGS = "plain", "default", "tight peak_budget"
_POINTS_ON_A_CURVE = 20


@functools.cache
def _tight_budget(task: str, device: torch.device) -> int:
    lesson = LESSONS[task](device)
    return int(0.7 * checkpointed_peak(lesson.model.train(), lesson.loss))


def train(lesson: Lesson, options: dict[str, Any] | None, share: float) -> dict[str, Any]:
    model, steps = lesson.model.train(), max(_POINTS_ON_A_CURVE, round(lesson.steps * share))
    if options is not None:
        actnn.compress(model, **options)
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, lesson.learning_rate, total_steps=steps, pct_start=0.15, cycle_momentum=False
    )
    losses = []
    for _ in trange(steps, leave=False, disable=None):
        optimizer.zero_grad()
        loss = lesson.loss(model)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    curve = [each.mean().item() for each in torch.stack(losses).tensor_split(_POINTS_ON_A_CURVE)]
    result = {"steps": steps, "curve": curve}
    if options is not None:
        report = actnn.report(model)
        result |= {"bits": report.average_bits, "reported_noise": report.noise}
    result["peak_mib"] = step_memory(lambda: lesson.loss(model), loss.device).peak / 2**20
    model.eval()
    with torch.no_grad():
        loss, accuracy = lesson.held_out()
    return result | {"loss": loss.item(), "accuracy": accuracy.item()}


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Means over the seeds, with the least and the most."""

    def spread(numbers: list[float], digits: int) -> str:
        figures = statistics.mean(numbers), min(numbers), max(numbers)
        mean, least, most = (f"{each:.{digits}f}" for each in figures)
        return f"{mean} ({least} to {most})" if len(numbers) > 1 else mean

    yield "| task | setting | peak, MiB | held-out loss | right, % |"
    yield "|---" * 5 + "|"
    for task, setting in itertools.product(LESSONS, SETTINGS):
        if some := [run for run in runs if (run["task"], run["setting"]) == (task, setting)]:
            cells = (
                task,
                setting,
                f"{max(run['peak_mib'] for run in some):.1f}",
                spread([run["loss"] for run in some], 4),
                spread([100 * run["accuracy"] for run in some], 1),
            )
            yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = parser_for(__doc__, RESULTS / "convergence.json")
    add_some_of(parser, "tasks", LESSONS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--length", type=float, default=1.0, help="a factor on the steps")
    args = parser.parse_args()
    is_emulated = bfloat16.emulate_if_needed(args.device, torch.bfloat16)
    runs = read_results(args.output, args.device)
    if any(run["length"] != args.length for run in runs):
        parser.error(f"{args.output} has runs of another --length; choose another --output")
    done = {(run["seed"], run["task"], run["setting"]) for run in runs}
    wanted = itertools.product(range(args.seeds), args.tasks, SETTINGS)
    for seed, task, setting in tqdm([key for key in wanted if key not in done], disable=None):
        options = None if setting == "plain" else {}
        if setting == "tight peak_budget":
            options = {"peak_budget": _tight_budget(task, args.device)}
        torch.manual_seed(seed)
        run = {"task": task, "setting": setting, "options": options, "seed": seed}
        run |= {"length": args.length, "is_emulated": is_emulated}
        runs.append(run | train(LESSONS[task](args.device), options, args.length))
        write_results(args.output, args.device, runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
