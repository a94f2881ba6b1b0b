"""Does a compressed model train as well? Paired seeds, on real data.

    python experiments/convergence.py [tasks...] [--device cuda] [--output results/convergence.json]

A seed fixes the first weights, the batches and the dropout, so only compression differs within a
pair. Each finished run is written at once, and a second call goes on from there.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import data
import torch
import torch.nn.functional as F
from arguments import add_some_of, parser_for
from measuring import RESULTS, keep_freed_memory, read_results, write_results
from torch import Tensor, nn
from tqdm import tqdm, trange

import actnn

SETTINGS = {
    "plain": None,
    "default": {},
    "4 bits": {"bits": 4, "adaptive": False},
    "2 bits": {"bits": 2, "adaptive": False},
}
_POINTS_ON_A_CURVE = 20


class Lesson(NamedTuple):
    model: nn.Module
    steps: int
    learning_rate: float
    loss: Callable[[], Tensor]  # of the next batch
    held_out: Callable[[], list[tuple[Tensor, Tensor]]]  # each example's loss, and if it was right


def _graded(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels


def _batches(count: int, size: int) -> Callable[[], Tensor]:
    epochs = (torch.randperm(count)[: count // size * size].split(size) for _ in itertools.count())
    return itertools.chain.from_iterable(epochs).__next__


def resnet(device: torch.device) -> Lesson:
    """A ResNet-10 of width 16 from scratch, for three epochs of Fashion-MNIST."""
    from timm.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, (1, 1, 1, 1), 10, 1, channels=(16, 32, 48, 64), output_stride=32)
    model.conv1, model.bn1 = nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16)
    model.maxpool, model.layer1 = nn.Identity(), BasicBlock(16, 16)
    (x, y), test = ([each.to(device) for each in data.fashion_mnist(n)] for n in (True, False))
    rows = _batches(len(x), 128)

    def loss() -> Tensor:
        batch = rows()
        return F.cross_entropy(model(x[batch]), y[batch])

    def held_out() -> list[tuple[Tensor, Tensor]]:
        return [_graded(model(a), b) for a, b in zip(*(t.split(500) for t in test), strict=True)]

    return Lesson(model.to(device), 3 * (len(x) // 128), 5e-3, loss, held_out)


def graphsage(device: torch.device) -> Lesson:
    """10,000 Fashion-MNIST images as nodes, joined to their five nearest; half are held out."""
    from torch_geometric.nn import GraphSAGE

    images, y = (each.to(device) for each in data.fashion_mnist(train=False))
    x = F.avg_pool2d(images, 2).flatten(1)
    edges, rows = data.nearest_neighbours(x, 5), _batches(5000, 1000)
    model = GraphSAGE(x.shape[1], 128, 3, 10, dropout=0.3, norm="batch_norm").to(device)

    def loss() -> Tensor:
        batch = rows()
        return F.cross_entropy(model(x, edges)[batch], y[batch])

    return Lesson(model, 120, 1e-2, loss, lambda: [_graded(model(x, edges)[5000:], y[5000:])])


def distilgpt2(device: torch.device) -> Lesson:
    """All of pretrained DistilGPT2, on Python's manual. Every tenth passage is held out."""
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    passages = data.manual(name, 64).to(device)
    is_held_out = torch.arange(len(passages)) % 10 == 0
    train, test = passages[~is_held_out], passages[is_held_out]
    rows = _batches(len(train), 4)

    def loss() -> Tensor:
        tokens = train[rows()]
        return model(tokens, labels=tokens, use_cache=False).loss

    def held_out() -> list[tuple[Tensor, Tensor]]:
        return [
            _graded(model(t[:, :-1]).logits.flatten(0, 1), t[:, 1:].flatten())
            for t in test.split(8)
        ]

    return Lesson(model, 80, 2e-4, loss, held_out)


TASKS = {task.__name__: task for task in (resnet, graphsage, distilgpt2)}


def train(lesson: Lesson, options: dict[str, Any] | None, share: float) -> dict[str, Any]:
    model, steps = lesson.model.train(), max(_POINTS_ON_A_CURVE, round(lesson.steps * share))
    if options is not None:
        actnn.compress(model, **options)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, lesson.learning_rate, total_steps=steps, pct_start=0.15, cycle_momentum=False
    )
    losses = []
    for _ in trange(steps, leave=False, disable=None):
        optimizer.zero_grad()
        loss = lesson.loss()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    model.eval()
    with torch.no_grad():
        loss, accuracy = (torch.cat(x).float().mean() for x in zip(*lesson.held_out(), strict=True))
    curve = [each.mean().item() for each in torch.stack(losses).tensor_split(_POINTS_ON_A_CURVE)]
    result = {"steps": steps, "loss": loss.item(), "accuracy": accuracy.item(), "curve": curve}
    if options is not None:
        report = actnn.report(model)
        result |= {"bits": report.average_bits, "held": report.bytes_before / report.bytes_after}
    return result


def table(runs: list[dict[str, Any]]) -> list[str]:
    """Means over the seeds, with half the range between them."""

    def spread(numbers: list[float], digits: int) -> str:
        mean, reach = sum(numbers) / len(numbers), (max(numbers) - min(numbers)) / 2
        return f"{mean:.{digits}f} ± {reach:.{digits}f}"

    lines = ["| task | setting | held | held-out loss | perplexity | accuracy, % |"]
    lines.append("|---" * 6 + "|")
    for key in itertools.product(TASKS, SETTINGS):
        if some := [run for run in runs if (run["task"], run["setting"]) == key]:
            cells = [
                f"{sum(run.get('held', 1) for run in some) / len(some):.1f}x",
                spread([run["loss"] for run in some], 4),
                spread([math.exp(run["loss"]) for run in some], 2)
                if key[0] == "distilgpt2"
                else "",
                spread([100 * run["accuracy"] for run in some], 2),
            ]
            lines.append(f"| {' | '.join([*key, *cells])} |")
    return lines


def main() -> None:
    parser = parser_for(__doc__, RESULTS / "convergence.json")
    add_some_of(parser, "tasks", TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--length", type=float, default=1.0, help="a factor on the steps")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "at bits=")
    keep_freed_memory()
    runs = read_results(args.output, args.device)
    if any(run["length"] != args.length for run in runs):
        parser.error(f"{args.output} has runs of another --length; choose another --output")
    done = {(run["seed"], run["task"], run["setting"]) for run in runs}
    wanted = itertools.product(range(args.seeds), args.tasks, SETTINGS)
    for seed, task, setting in tqdm([key for key in wanted if key not in done], disable=None):
        torch.manual_seed(seed)
        found = train(TASKS[task](args.device), SETTINGS[setting], args.length)
        runs.append({"task": task, "setting": setting, "seed": seed, "length": args.length} | found)
        write_results(args.output, args.device, runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
