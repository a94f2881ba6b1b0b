"""A language model's head and loss alone: plain, in checkpointed chunks, and with lazy logits.

    python experiments/head.py [--tokens N] [--width D] [--words V] [--frozen] [--output FILE]

The peak is the allocator's count over a forward and a backward pass, with the gradients.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from arguments import parser_for
from measuring import interleaved_seconds, keep_freed_memory, step_memory, write_results
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from actnn.logits import HeadFinder
from actnn.plan.hardware import Hardware, hardware_for

_CHUNKS = 16


class _Host:
    """A host with no budget, so that nothing but the head is measured."""

    def hardware(self, device: torch.device) -> Hardware:
        return hardware_for(device)

    def slice_bytes(self) -> None:
        return None

    def note_head(self, shape: Sequence[int], held: int, least: int, usual: int) -> None:
        """The allocator is asked instead."""

    def note_whole(self, operator: str, nbytes: int) -> None:
        raise RuntimeError(f"{operator} made the logits whole")


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction="sum")


def _distillation(logits: Tensor, teacher: Tensor) -> Tensor:
    return F.kl_div(logits.float().log_softmax(-1), teacher, reduction="sum", log_target=True)


def methods(
    head: nn.Linear, x: Tensor, loss: Callable[[Tensor, Tensor], Tensor], target: Tensor
) -> dict[str, Callable[[], Tensor]]:
    def whole(x: Tensor, target: Tensor) -> Tensor:
        return loss(head(x), target)

    def chunked() -> Tensor:
        pairs = zip(x.chunk(_CHUNKS), target.chunk(_CHUNKS), strict=True)
        return torch.stack([checkpoint(whole, *pair, use_reentrant=False) for pair in pairs]).sum()

    def lazy() -> Tensor:
        logits = HeadFinder(0).defer(F.linear, (x, head.weight), {}, _Host())
        if logits is None:
            raise SystemExit("a layer of this size is not taken for a head")
        return loss(logits, target)

    return {"plain": partial(whole, x, target), "chunked": chunked, "lazy": lazy}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--words", type=int, default=16384)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--frozen", action="store_true", help="as with LoRA")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    dtype, rows = getattr(torch, args.dtype), []
    with args.device:
        head = nn.Linear(args.width, args.words, False, dtype=dtype).requires_grad_(not args.frozen)
        x = torch.randn(args.tokens, args.width, dtype=dtype, requires_grad=True)
        losses = {
            "cross-entropy": (_cross_entropy, torch.randint(args.words, (args.tokens,))),
            "kl_div": (_distillation, torch.randn(args.tokens, args.words).log_softmax(-1)),
        }
    print("| loss | method | peak, MiB | time, ms |\n|---|---|---|---|")
    for name, (loss, target) in losses.items():
        forwards = methods(head, x, loss, target)
        steps = {key: lambda each=each: each().backward() for key, each in forwards.items()}
        for method, seconds in interleaved_seconds(steps, args.device, args.rounds).items():
            peak, time = step_memory(forwards[method], args.device).peak, statistics.median(seconds)
            rows.append({"loss": name, "method": method, "peak": peak, "seconds": time})
            print(f"| {name} | {method} | {peak / 2**20:.1f} | {1e3 * time:.0f} |")
    write_results(args.output, args.device, rows)


if __name__ == "__main__":
    main()
