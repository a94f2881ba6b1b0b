"""The modelled peak and time of a bfloat16 step at full size. It needs no GPU and little memory.

    python experiments/full_size.py [models...] [--plan-for h100] [--output FILE]

Each method really runs, on tensors that have no memory, and cost_model.py counts its kernels.
actnn gets the model without checkpoints or chunks, and a range of budgets. With no values there is
no noise to measure, so what it packs has 4 bits.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from typing import Any

import loading
import torch
from arguments import parser_for
from cost_model import CostModel
from measuring import write_results
from methods import FOUR_BITS, checkpoint_blocks
from tqdm import tqdm

import actnn
from actnn.plan.hardware import PRESETS

PLAIN, CHECKPOINTING, CHUNKED = "plain", "checkpointing", "checkpointing, chunked loss"
CURVES = {"actnn, 4 bits": FOUR_BITS, "actnn, exact": {"max_noise": 0}}
_CHUNKS = 8
_STEPS = 3  # a peak budget traces the first two


def modelled_step(
    name: str, size: str, hardware: str, method: str, budget: int | None = None, **shape: int
) -> dict[str, Any]:
    if "chunks" in loading.shape_of(name, size, shape):
        shape["chunks"] = _CHUNKS if method == CHUNKED else 1
    with loading.without_memory(name, size, **shape) as (model, loss):
        if method in (CHECKPOINTING, CHUNKED):
            checkpoint_blocks(model)
        elif method in CURVES:
            actnn.compress(model, peak_budget=budget, plan_for=hardware, **CURVES[method])
            actnn.compressor_of(model).freeze()
        for _ in range(_STEPS - 1 if method in CURVES else 1):
            loss(model).backward()
        gc.collect()
        with CostModel(PRESETS[hardware]) as cost:
            loss(model).backward()
    figures = {"peak": cost.peak, "seconds": cost.seconds, "launches": cost.launches}
    return {"method": method, "budget": budget, **figures}


def measure(name: str, size: str, hardware: str, **shape: int) -> list[dict[str, Any]]:
    """The budgets are the best rival's peak times powers of 2, down to the first that fails."""
    has_chunks = "chunks" in loading.shape_of(name, size, shape)
    rivals = [PLAIN, CHECKPOINTING, *[CHUNKED] * has_chunks]
    rows = [modelled_step(name, size, hardware, each, **shape) for each in rivals]
    budgets = [round(rows[-1]["peak"] * 2**power) for power in (3, 2, 1, 0, -0.5, -1, -2)]
    fitting = [each for each in budgets if each < rows[0]["peak"]]
    for method in CURVES:
        for budget in tqdm(fitting, f"{name}, {method}", leave=False, disable=None):
            try:
                rows.append(modelled_step(name, size, hardware, method, budget, **shape))
            except RuntimeError as error:
                if "cannot be met" not in str(error):
                    raise
                break
    return rows


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Of each curve, the plan for the best rival's peak and that with the least peak."""
    yield "| model | method | modelled peak, GiB | modelled time | launches |"
    yield "|---" * 5 + "|"
    for run in runs:
        plain, *_, best = shown = [row for row in run["rows"] if row["budget"] is None]
        for method in CURVES:
            curve = [row for row in run["rows"] if row["method"] == method]
            shown += [row for row in curve if row["budget"] == best["peak"] or row is curve[-1]]
        for row in shown:
            cells = (
                run["model"] if row is plain else "",
                row["method"],
                f"{row['peak'] / 2**30:.2f}",
                *(f"{row[key] / plain[key]:.2f}x" for key in ("seconds", "launches")),
            )
            yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = parser_for(__doc__)
    loading.add_arguments(parser, ["llama3-8b", "vit", "resnet50"])
    parser.add_argument("--plan-for", choices=PRESETS, default="h100")
    parser.set_defaults(size="large")
    args = parser.parse_args()
    runs, changes = [], dict(args.set)
    for name in args.models:
        run = {"model": name, "shape": loading.shape_of(name, args.size, changes)}
        rows = measure(name, args.size, args.plan_for, **changes)
        runs.append(run | {"modelled_for": args.plan_for, "rows": rows})
        write_results(args.output, torch.device("cpu"), runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
