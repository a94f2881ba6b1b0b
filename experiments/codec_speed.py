"""Times pack and unpack beside `Tensor.copy_` and PyTorch's own 4-bit row quantizer.

    python experiments/codec_speed.py [--device cuda] [--mib 128] [--output result.json]

Every contender allocates its own output, from an allocator that keeps freed memory.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

import torch
from arguments import parser_for
from loading import DTYPES
from measuring import interleaved_seconds, keep_freed_memory, write_results

import actnn


def measure(
    device: torch.device, dtype: torch.dtype, mib: int, rounds: int
) -> dict[str, dict[str, float]]:
    x = torch.randn(mib * 2**20 // dtype.itemsize // 256, 256, device=device, dtype=dtype)
    contenders: dict[str, Callable[[], object]] = {"copy_": lambda: torch.empty_like(x).copy_(x)}
    for rotate in (False, True):
        for bits in (2, 4, 8):
            pack = partial(actnn.quantize, x, bits, seed=0, rotate=rotate)
            name = f"{bits} bits" + (", rotated" if rotate else "")
            contenders[f"pack, {name}"] = pack
            contenders[f"unpack, {name}"] = pack().dequantize
    if device.type == "cpu" and dtype == torch.float32:
        prepack = partial(torch.ops.quantized.embedding_bag_4bit_prepack, x)
        contenders["embedding_bag_4bit_prepack"] = prepack
        contenders["embedding_bag_4bit_unpack"] = partial(
            torch.ops.quantized.embedding_bag_4bit_unpack, prepack()
        )
    times = interleaved_seconds(contenders, device, rounds)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    return {
        name: {"ms": median * 1e3, "over_copy": median / medians["copy_"]}
        for name, median in medians.items()
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--mib", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    keep_freed_memory()
    results = measure(args.device, DTYPES[args.dtype], args.mib, args.rounds)
    for name, row in results.items():
        print(f"{name:30} {row['ms']:8.2f} ms {row['over_copy']:6.2f} x copy_")
    write_results(args.output, args.device, {"dtype": args.dtype, "mib": args.mib, **results})


if __name__ == "__main__":
    main()
