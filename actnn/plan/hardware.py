"""The cost model: five figures for each kind of hardware. They are nominal, not measured."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import torch

# Slices smaller than this lower no peak that matters, and this still fits a CPU's last cache.
LEAST_SLICE_BYTES = 8 << 20
_CALLS_IN_A_SLICE = 2  # a rebuild and its reader
_FLOAT32_SLOWDOWN = 10
_INSTRUCTIONS_A_BYTE = (
    7.5  # that an H100 issues while it moves one; other GPUs have at least as many
)


class Hardware(NamedTuple):
    bandwidth: float  # bytes a second
    product_rate: float  # operations a second, in the usual type for training
    launch_seconds: float  # of the shortest kernel
    host_seconds: float  # of the Python that starts one
    bus_rate: float  # bytes a second to the host, or back

    def rate_for(self, is_float32: bool) -> float:
        """Return the operations a second of a product. A GPU's tensor cores take no float32."""
        is_slower = is_float32 and self.launch_seconds
        return self.product_rate / (_FLOAT32_SLOWDOWN if is_slower else 1)

    def seconds_for(self, instructions: float) -> float:
        """Return the time of so many of a GPU kernel's instructions, summed over its threads."""
        return instructions / _INSTRUCTIONS_A_BYTE / self.bandwidth if self.launch_seconds else 0.0

    @property
    def slice_bytes(self) -> int:
        """The least that keeps the device busy for as long as it takes to start the next slice."""
        seconds = _CALLS_IN_A_SLICE * (self.launch_seconds + self.host_seconds)
        return max(LEAST_SLICE_BYTES, round(seconds * self.bandwidth))


def _gpu(terabytes: float, teraflops: float, pcie: int) -> Hardware:
    """From a data sheet, of which kernels reach about five sixths and products two thirds."""
    bus_rate = 16e9 * 2 ** (pcie - 3)  # sixteen lanes of that generation
    return Hardware(
        terabytes * 1e12 * 5 / 6, teraflops * 1e12 * 2 / 3, 3e-6, 9e-6, bus_rate * 5 / 6
    )


PRESETS = {
    "cpu": Hardware(20e9, 100e9, 0.0, 0.0, 20e9),
    "t4": _gpu(0.32, 65, 3),
    "v100": _gpu(0.9, 125, 3),
    "a10": _gpu(0.6, 125, 4),
    "a100": _gpu(2.0, 312, 4),
    "l4": _gpu(0.3, 121, 4),
    "l40s": _gpu(0.86, 362, 4),
    "h100": _gpu(3.35, 989, 5),
    "h200": _gpu(4.8, 989, 5),
    "b200": _gpu(8.0, 2250, 5),
    "rtx3090": _gpu(0.94, 71, 4),
    "rtx4090": _gpu(1.0, 165, 4),
    "rtx5090": _gpu(1.8, 210, 5),
}
_UNKNOWN_ACCELERATOR = "a100"


def preset_in(name: str) -> str | None:
    """The preset for a name such as "H100" or "NVIDIA GeForce RTX 4090"."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"rtx[\s_-]*", "rtx", name.lower()))
    found = {word.removesuffix("g") for word in words} & PRESETS.keys()  # the A10G is an A10
    return found.pop() if len(found) == 1 else None


def preset_for(device: torch.device) -> str:
    is_named = device.type == "cuda" and torch.cuda.is_available()
    name = torch.cuda.get_device_name(device) if is_named else device.type
    return preset_in(name) or _UNKNOWN_ACCELERATOR


@functools.cache
def hardware_for(device: torch.device, plan_for: str | None = None) -> Hardware:
    """Return the preset's figures, or for a GPU that has none, those of its properties."""
    if not plan_for and device.type == "cuda" and torch.cuda.is_available():
        known = torch.cuda.get_device_properties(device)
        if not preset_in(known.name) and getattr(known, "memory_clock_rate", None):
            return _from_properties(known)
    return PRESETS[plan_for or preset_for(device)]


def _from_properties(gpu: Any) -> Hardware:
    """Clock rates are in kHz. Memory moves two bits a cycle on each line of its bus."""
    terabytes = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8 / 1e12
    each_cycle = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192}.get((gpu.major, gpu.minor), 1024)
    teraflops = gpu.multi_processor_count * gpu.clock_rate * 1e3 * each_cycle / 1e12
    return _gpu(terabytes, teraflops, 3 if gpu.major < 8 else 4 if gpu.major < 9 else 5)
