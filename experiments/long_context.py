"""Does Llama 3 8B with LoRA train on one long sequence on one card? Modelled, as in full_size.py.

    python experiments/long_context.py [--length N --memory SIZE --host SIZE] [--output FILE]

actnn's budget is the card's memory, less the weights, the adapters' gradients and Adam's state, and
less a twentieth for the allocator. The rivals' loss has chunks of 2,048 tokens.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import full_size
import loading
import torch
from arguments import parser_for
from measuring import write_results
from torch import nn

from actnn.options import bytes_in

_MODEL, _HARDWARE = "llama3-8b", "h100"
_USABLE_SHARE = 0.95
_TOKENS_IN_A_CHUNK = 2048


def room_beside(model: nn.Module, memory: int) -> int:
    # A trained weight also has a gradient, and two states in float32.
    taken = sum(x.nbytes * (6 if x.requires_grad else 1) for x in model.parameters())
    return int(_USABLE_SHARE * memory) - taken


def table(results: dict[str, Any]) -> Iterator[str]:
    yield "| method | peak, GiB | host, GiB | time | fits |"
    yield "|---" * 5 + "|"
    for row in results["rows"]:
        fits = row["peak"] <= results["room"] and row["host"] <= results["host"]
        cells = (
            row["method"],
            *(f"{row[key] / 2**30:.1f}" for key in ("peak", "host")),
            f"{row['seconds'] / results['rows'][0]['seconds']:.2f}x",
            "yes" if fits else "no",
        )
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--length", type=int, default=500_000)
    parser.add_argument("--memory", default="79.6GiB", help="what an H100 of 80 GB has")
    parser.add_argument("--host", default="48GiB")
    args = parser.parse_args()
    shape = {"length": args.length, "chunks": -(-args.length // _TOKENS_IN_A_CHUNK)}
    with loading.without_memory(_MODEL, "large", **shape) as workload:
        room = room_beside(workload.model, bytes_in(args.memory, "--memory"))
        step = partial(full_size.modelled_step, workload, _HARDWARE)
        rows = [*map(step, (full_size.PLAIN, full_size.CHUNKED, full_size.OFFLOADED))]
        rows.append(step(full_size.PACKED_OFFLOADED, room, args.host))
    results = {"length": args.length, "room": room, "host": bytes_in(args.host), "rows": rows}
    write_results(args.output, torch.device("cpu"), results)
    print(*table(results), sep="\n")


if __name__ == "__main__":
    main()
