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
from methods import FOUR_BITS, checkpoint_blocks, offload_checkpoints, sharing_weights
from models import Workload
from torch import nn
from tqdm import tqdm

import actnn
from actnn.plan.hardware import PRESETS

Rows = Sequence[dict[str, Any]]

PLAIN, CHECKPOINTING, CHUNKED = "plain", "checkpointing", "checkpointing, chunked loss"
OFFLOADED = "offloaded checkpoints"  # with a chunked loss too, where there is one
PACKED_OFFLOADED, EXACT_OFFLOADED = "actnn, 4 bits, offloaded", "actnn, exact, offloaded"
CURVES: dict[str, dict[str, Any]] = {
    "actnn, 4 bits": {**FOUR_BITS, "offload": False},
    "actnn, exact": {"max_noise": 0, "offload": False},
    PACKED_OFFLOADED: {**FOUR_BITS, "offload": True},
    EXACT_OFFLOADED: {"max_noise": 0, "offload": True},
}

_TITLES = {"llama3-8b": "Llama 3 8B, LoRA, 4,096 tokens", "vit": "ViT-B", "resnet50": "ResNet-50"}
STEPS_TO_PLAN = 2  # the first step takes the safest plan
_ROOM_ON_THE_HOST = "1TiB"  # so that the machine that runs the model does not limit it


def apply(model: nn.Module, method: str, **options: Any) -> None:
    """Make the model train by this method. The options are actnn's."""
    if hasattr(model, "chunks") and method not in (CHUNKED, OFFLOADED):
        model.chunks = 1
    if method in (CHECKPOINTING, CHUNKED):
        checkpoint_blocks(model)
    elif method == OFFLOADED:
        offload_checkpoints(model)
    elif method in CURVES:
        actnn.compressor_of(actnn.compress(model, **CURVES[method] | options)).freeze()


def modelled_step(
    workload: Workload,
    hardware: str,
    method: str,
    budget: int | None = None,
    host: str = _ROOM_ON_THE_HOST,
) -> dict[str, Any]:
    """Return a row for a copy of a model that `loading.without_memory` has made."""
    model, offload = sharing_weights(workload.model), CURVES.get(method, {}).get("offload") and host
    apply(model, method, peak_budget=budget, plan_for=hardware, offload=offload)
    for _ in range(STEPS_TO_PLAN if method in CURVES else 1):
        workload.loss(model).backward()
    gc.collect()
    with CostModel(PRESETS[hardware]) as cost:
        workload.loss(model).backward()
    figures = {"peak": cost.peak, "seconds": cost.seconds, "launches": cost.launches}
    return {"method": method, "budget": budget, **figures, "host": cost.bytes_sent}


def measure(workload: Workload, hardware: str) -> list[dict[str, Any]]:
    """Each curve has budgets around its rival's peak, down to the first that is refused."""
    has_chunks = hasattr(workload.model, "chunks")
    rivals = [PLAIN, CHECKPOINTING, *[CHUNKED] * has_chunks, OFFLOADED]
    rows = [modelled_step(workload, hardware, each) for each in rivals]
    *_, on_the_device, offloaded = (row["peak"] for row in rows)
    for method, options in CURVES.items():
        rival, factors = (
            (offloaded, (1.5, 1, 0.7)) if options["offload"] else (on_the_device, (3, 1, 0.7))
        )
        budgets = [round(rival * x) for x in factors if rival * x < rows[0]["peak"]]
        for budget in tqdm(budgets, method, leave=False, disable=None):
            try:
                rows.append(modelled_step(workload, hardware, method, budget))
            except RuntimeError as error:
                if "cannot be kept" not in str(error):
                    raise
                break
    return rows


def at_the_peak_of(rival: dict[str, Any], method: str, rows: Rows) -> dict[str, Any] | None:
    """Return the method's row for the rival's peak, or if that was refused, for the next budget."""
    fitting = [x for x in rows if x["method"] == method and x["budget"] >= rival["peak"]]
    return min(fitting, key=lambda row: row["budget"], default=None)


def table(runs: Rows) -> Iterator[str]:
    """Show each rival, and beside the two strongest, actnn's plans for their peaks."""
    yield "| model | method | peak, GiB | time | host, GiB |"
    yield "|---" * 5 + "|"
    for run in runs:
        *shown, offloaded = [row for row in run["rows"] if row["budget"] is None]
        plain, on_the_device, names = shown[0], shown[-1], [*CURVES]
        shown += [at_the_peak_of(on_the_device, each, run["rows"]) for each in names[:2]]
        shown += [offloaded, *(at_the_peak_of(offloaded, x, run["rows"]) for x in names[2:])]
        for row in filter(None, shown):
            cells = (
                run["model"] if row is plain else "",
                row["method"],
                f"{row['peak'] / 2**30:.2f}",
                f"{row['seconds'] / plain['seconds']:.2f}x",
                f"{row['host'] / 2**30:.1f}" if row["host"] else "",
            )
            yield f"| {' | '.join(cells)} |"


def headline(runs: Rows, source: str) -> Iterator[str]:
    """Make the README's table. `source` says whether it is modelled or measured, and for what."""
    yield f"| bfloat16, {source} | plain | {OFFLOADED} | actnn at 4 bits | actnn, exact |"
    yield "|---" * 5 + "|"
    for run in runs:
        rivals = {row["method"]: row for row in run["rows"] if row["budget"] is None}
        plain, rival = rivals[PLAIN], rivals[OFFLOADED]
        ours = [at_the_peak_of(rival, x, run["rows"]) for x in (PACKED_OFFLOADED, EXACT_OFFLOADED)]
        cells = [
            f"{x['peak'] / 2**30:.1f} GiB, {x['seconds'] / plain['seconds']:.2f}x"
            if x
            else "refused"
            for x in (plain, rival, *ours)
        ]
        yield f"| {_TITLES.get(run['model'], run['model'])} | {' | '.join(cells)} |"


def main() -> None:
    parser = parser_for(__doc__)
    loading.add_arguments(parser, ["llama3-8b", "vit", "resnet50"])
    parser.add_argument("--plan-for", choices=PRESETS, default="h100")
    parser.set_defaults(size="large")
    args = parser.parse_args()
    runs, changes = [], dict(args.set)
    for name in args.models:
        run = {"model": name, "shape": loading.shape_of(name, args.size, changes)}
        with loading.without_memory(name, args.size, **changes) as workload:
            rows = measure(workload, args.plan_for)
        runs.append(run | {"modelled_for": args.plan_for, "rows": rows})
        write_results(args.output, torch.device("cpu"), runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
