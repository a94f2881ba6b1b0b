"""How much memory a step may take under `peak_budget="auto"`, or under a share such as "80%"."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

AUTO = "auto"
_USABLE = 0.9  # of what is free; the rest allows for fragmentation and for kernels' workspaces
_PINNABLE = 0.6  # of the host's available memory; pinned pages cannot give way to anything else
_CGROUP = Path("/sys/fs/cgroup")


def _host_limits() -> Iterator[tuple[int, int, str]]:
    memory, process = psutil.virtual_memory(), psutil.Process()
    yield memory.available, memory.total, "the machine's available memory"
    used = process.memory_info()
    for name, field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        if hasattr(psutil, name) and (limit := process.rlimit(getattr(psutil, name))[0]) > 0:
            yield limit - getattr(used, field), limit, f"the process's {name}"
    maximum, statistics = _CGROUP / "memory.max", _CGROUP / "memory.stat"
    if maximum.exists() and (text := maximum.read_text().strip()).isdigit():
        # Cached files count towards the group's usage, but give way.
        counts = dict(line.split() for line in statistics.read_text().splitlines())
        yield int(text) - int(counts["anon"]), int(text), "the container's limit"


def _free_and_total(device: torch.device) -> tuple[int, int, str]:
    if device.type == "cpu":
        return min(_host_limits())
    if device.type != "cuda":
        return *torch.accelerator.get_memory_info(device), "the device's free memory"
    (free, total), allocated = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    allowed = round(torch.cuda.get_per_process_memory_fraction(device) * total)
    cached = torch.cuda.memory_reserved(device) - allocated
    return min(
        (free + cached, total, "the device's free memory"),
        (allowed - allocated, total, "set_per_process_memory_fraction"),
    )


@functools.cache
def host_room_for(device: torch.device) -> float:
    """Return the bytes that this process may offload, as its share among the ranks of the node."""
    if device.type == "cpu":  # then an accelerator is only being modelled
        return math.inf
    return _PINNABLE * min(_host_limits())[0] / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def room_on(device: torch.device, budget: str, missing_gradients: int) -> tuple[int, str]:
    """Return the bytes that a step may take now, and what limits them.

    An optimizer's state needs no allowance. It first appears when the activations are gone, and
    from then on it is part of what is in use.
    """
    free, total, cause = _free_and_total(device)
    room = _USABLE * free
    if (
        budget != AUTO
        and (share := float(budget.rstrip("%")) / 100 * total - (total - free)) < room
    ):
        room, cause = share, f"{budget} of the device's memory, less what is in use"
    return max(1, int(room) - missing_gradients), cause
