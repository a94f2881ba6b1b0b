"""Time and memory as seen from outside actnn, for the experiments and the tests."""

from __future__ import annotations

import ctypes
import gc
import json
import platform
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function
from tqdm import trange

import actnn

RESULTS = Path(__file__).parent / "results"
SCRATCH = "scratch"  # names a profiled range whose temporaries are no part of the peak
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Memory(NamedTuple):
    held: int  # tensor bytes that the forward pass leaves allocated
    peak: int  # the most alive at once, over forward and backward


def keep_freed_memory() -> None:
    """Makes glibc behave like a GPU's caching allocator; page faults would swamp the timings."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Older garbage, freed during a measurement, would pass for a saving."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@_without_collecting()
def step_memory(
    forward: Callable[[], Tensor], device: torch.device | str = "cpu", requested: bool = False
) -> Memory:
    """The allocator's count over `forward().backward()`, above what was allocated before.

    With `requested`, a GPU's allocations are counted before it rounds them up.
    """
    if torch.device(device).type == "cuda":
        kind = "requested_bytes" if requested else "allocated_bytes"
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)[f"{kind}.all.current"]
        loss = forward()
        held = torch.cuda.memory_stats(device)[f"{kind}.all.current"] - before
        loss.backward()
        return Memory(held, torch.cuda.memory_stats(device)[f"{kind}.all.peak"] - before)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        loss = forward()
        with record_function("backward starts"):
            loss.backward()
        del loss
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    names = [event.name() for event in events]
    sizes = [event.nbytes() if event.name() == "[memory]" else 0 for event in events]
    total = peak = scratch_end = 0
    for event, name, size in zip(events, names, sizes, strict=True):
        if event.start_ns() > scratch_end:
            peak = max(peak, total, total + size)
        if name == SCRATCH:
            scratch_end = event.start_ns() + event.duration_ns()
        total += size
    return Memory(sum(sizes[: names.index("backward starts")]), peak)


def peak_during(function: Callable[[], object], device: torch.device) -> int:
    """Return the peak of a function that runs its own backward pass."""

    def forward() -> Tensor:
        function()
        return torch.zeros((), requires_grad=True)

    return step_memory(forward, device).peak


@_without_collecting()
def bytes_left_by(function: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """Its result, and the tensor bytes that it leaves allocated, before a GPU rounds them up."""
    if device.type == "cuda":
        before = torch.cuda.memory_stats(device).get("requested_bytes.all.current", 0)
        return function(), torch.cuda.memory_stats(device)["requested_bytes.all.current"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        result = function()
    events = trace.profiler.kineto_results.events()
    return result, sum(event.nbytes() for event in events if event.name() == "[memory]")


def interleaved_seconds(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, list[float]]:
    """Times the contenders in turn, so that drift hits all alike, after one round of warm-up."""
    # A GPU is given a queue of calls, as in training, so that launch latency does not count.
    calls = 4 if device.type == "cuda" else 1
    backend = torch.get_device_module(device)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in trange(rounds + 1, leave=False, disable=None):
        for name, contender in contenders.items():
            backend.synchronize(device)
            start = time.perf_counter()
            for _ in range(calls):
                contender()
            backend.synchronize(device)
            times[name].append((time.perf_counter() - start) / calls)
    return {name: seconds[1:] for name, seconds in times.items()}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"


def _about(device: torch.device) -> dict[str, str]:
    return {"actnn": actnn.__version__, "torch": torch.__version__, "hardware": hardware(device)}


def write_results(path: Path | None, device: torch.device, results: object) -> None:
    if path is not None:
        record = {**_about(device), "python": platform.python_version(), "results": results}
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")  # an interruption must lose nothing
        partial.write_text(json.dumps(record, indent=1) + "\n")
        partial.replace(path)


def read_results(path: Path, device: torch.device) -> list[dict[str, Any]]:
    """The rows that an earlier call has written, to go on from."""
    if not path.exists():
        return []
    record = json.loads(path.read_text())
    for name, value in _about(device).items():
        if record[name] != value:
            raise SystemExit(
                f"{path} was measured with {name} {record[name]!r}, not {value!r}; "
                "choose another --output"
            )
    return record["results"]
