"""Chooses the kernels for a device: native if they load and pass a self-check, else reference."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType

import torch

from actnn.codec import noise, reference, self_check
from actnn.codec.cuda.backend import Cuda, compile_ahead
from actnn.codec.native import Cpu, Native
from actnn.codec.programs.program import Program
from actnn.cpp_extension import loader
from actnn.cpp_extension.driver import Gpu, target_of

Backend = Native | ModuleType

_FIXES = {
    "cpu": "Install g++ or clang++, then reinstall actnn with "
    "`pip install --force-reinstall --no-deps --no-cache-dir`.",
    "cuda": "They need only torch's own CUDA packages and its driver; try reinstalling torch.",
}

_warned: set[str] = set()
_lock = threading.Lock()


def open_native(device: torch.device) -> Native:
    """Return the checked native kernels, or raise UnavailableError with the cause."""
    if device.type not in _FIXES or (device.type == "cuda" and torch.version.hip):
        raise loader.UnavailableError("actnn has none for this kind of device")
    try:
        with self_check.undisturbed(device):
            native = Cpu(loader.load()) if device.type == "cpu" else Cuda(device, Gpu(device.index))
            if self_check.fixed_kernels_agree(native) and (
                device.type != "cpu" or self_check.interpreter_agrees(native)
            ):
                return native
    except RuntimeError as error:
        if "out of memory" in str(error):  # that may pass, so it must not decide for good
            raise
        raise loader.UnavailableError(f"they do not run here ({error})") from None
    raise loader.UnavailableError("their self-check disagrees with the reference")


def prepare(device: torch.device, programs: Iterable[Program] = ()) -> None:
    """Start to compile a GPU's kernels in parallel, and return without waiting for them.

    Give the programs in the order in which they will run. Calling this is optional, since a kernel
    is otherwise compiled at its first launch, which is also where any failure is reported.
    """
    if device.type == "cuda" and torch.cuda.is_available() and not torch.version.hip:
        with suppress(loader.UnavailableError):
            compile_ahead(target_of(device.index), programs)


def explain(device_type: str, error: loader.UnavailableError) -> str:
    fix = "" if torch.version.hip and device_type == "cuda" else _FIXES.get(device_type, "")
    return f"the native kernels are off: {error}. {fix}".strip()


class _Chosen(dict[torch.device, Backend]):
    def __missing__(self, device: torch.device) -> Backend:
        if noise.is_capturing(device):
            warnings.warn(
                f"actnn is using its slow PyTorch path: {self_check.NOT_WARMED_UP}", stacklevel=2
            )
            return reference
        with _lock:
            if device not in self:
                try:
                    self[device] = open_native(device)
                except loader.UnavailableError as error:
                    self[device] = reference
                    if device.type not in _warned:
                        _warned.add(device.type)
                        slow = f"actnn is using its slow PyTorch path on {device.type}, because"
                        warnings.warn(f"{slow} {explain(device.type, error)}", stacklevel=2)
            return self[device]


_chosen = _Chosen()
backend_for = _chosen.__getitem__
