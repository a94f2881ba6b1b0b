"""The largest batch that really runs under a memory cap, to within 5%.

    python experiments/largest_batch.py [models...] --cap-mib 8192 [--device cuda] [--output FILE]

Each try is a new process that runs three steps, two of which actnn measures. The cap is on what
those add to the weights and their gradients. A GPU's allocator enforces it, or on a CPU, Linux.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import multiprocessing
import re
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import loading
import torch
from arguments import parser_for
from measuring import write_results
from methods import METHODS, applied
from tqdm import tqdm

_OUT_OF_MEMORY = 42
_M_MMAP_THRESHOLD = -3
_SIGNS = "allocate memory", "out of memory", "bad_alloc", "could not create a primitive"


def _cap(device: torch.device, room: int) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory
        share = (torch.cuda.memory_reserved(device) + room) / total
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device.index or 0)
    else:
        used = int(re.findall(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
        resource.setrlimit(resource.RLIMIT_DATA, (1024 * used + room,) * 2)


def _try(args: argparse.Namespace, name: str, method: str, batch: int) -> None:
    if args.device.type == "cpu":  # so that what is freed goes back to the system
        ctypes.CDLL("libc.so.6").mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    load = partial(loading.load, name, args.size, args.device, loading.DTYPES[args.dtype])
    first, workload = (load(**dict(args.set) | {"batch": each}) for each in (2, batch))
    first.loss(applied(method, workload.model)).backward()  # loads code, and makes the gradients
    model = applied(method, workload.model)
    _cap(args.device, args.cap_mib * 2**20)
    try:
        for _ in range(3):
            workload.loss(model).backward()
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS):
            sys.exit(_OUT_OF_MEMORY)
        raise


def _fits(args: argparse.Namespace, name: str, method: str, batch: int) -> bool:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["methods", "loading"])
    process = context.Process(target=_try, args=(args, name, method, batch))
    process.start()
    process.join()
    if process.exitcode == 1:
        raise SystemExit(f"{name} has failed under {method}, and not for want of memory")
    return process.exitcode == 0  # some kernels crash when an allocation fails


def largest(fits: Callable[[int], bool], guess: int) -> int:
    low, high = 0, max(1, guess)
    while fits(high):
        low, high = high, 2 * high
    while high - low > max(1, low // 20):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    methods = list(dict.fromkeys(run["method"] for run in runs))
    yield f"| model | {' | '.join(METHODS[each].label for each in methods)} |"
    yield "|---" * (1 + len(methods)) + "|"
    for name, some in itertools.groupby(runs, lambda run: run["model"]):
        batches = (f"{run['batch']:,}" for run in some)
        yield f"| {name} | {' | '.join(batches)} |"


def main() -> None:
    parser = parser_for(__doc__)
    loading.add_arguments(parser, ["resnet50", "vit", "graphsage"])
    usual = ["plain", "checkpoint", "actnn"]
    known = [name for name, method in METHODS.items() if not method.has_peak_budget]
    parser.add_argument("--methods", nargs="+", choices=known, default=usual)
    parser.add_argument("--dtype", choices=loading.DTYPES, default="float32")
    parser.add_argument("--cap-mib", type=int, default=192)
    args = parser.parse_args()
    changes = dict(args.set)
    shapes = {name: loading.shape_of(name, args.size, changes) for name in args.models}
    if unsuited := [name for name, shape in shapes.items() if "batch" not in shape]:
        parser.error(f"{unsuited[0]} needs an argument `batch` with a default")
    runs = []
    for name, method in tqdm(list(itertools.product(args.models, args.methods)), disable=None):
        shape = shapes[name]
        batch = largest(partial(_fits, args, name, method), shape["batch"])
        described = {"model": name, "shape": shape, "dtype": args.dtype, "cap_mib": args.cap_mib}
        runs.append(described | {"method": method, "batch": batch})
        write_results(args.output, args.device, runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
