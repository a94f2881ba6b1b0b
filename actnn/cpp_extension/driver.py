"""Loads and starts kernels through the CUDA driver, on torch's streams. It never waits for one."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

import torch

from actnn._torch.dispatch import cuda_stream
from actnn.cpp_extension import nvrtc
from actnn.cpp_extension.loader import UnavailableError

_OUT_OF_MEMORY = 2


def open_driver() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError as error:
        raise UnavailableError(f"the CUDA driver does not load: {error}") from None


def target_of(index: int | None) -> str:
    """Return what to compile for, to run on this device."""
    major, minor = torch.cuda.get_device_capability(index)
    return nvrtc.target_for(10 * major + minor)


class Gpu:
    """One device, with the context that torch uses on it."""

    def __init__(self, index: int) -> None:
        self._driver, self._index = open_driver(), index
        self.target = target_of(index)
        device, self._context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def load(self, source: str, *names: str) -> list[c_void_p]:
        """Return the kernels of these names, which stay loaded for good."""
        image = nvrtc.image_of(source, self.target)
        with suppress(torch.OutOfMemoryError):
            return self._load(image, names)
        torch.cuda.empty_cache()  # the driver cannot use what torch's allocator has spare
        return self._load(image, names)

    def _load(self, image: bytes, names: Sequence[str]) -> list[c_void_p]:
        module, kernels = c_void_p(), []
        with self._current():
            self._call("cuModuleLoadData", byref(module), image)
            for name in names:
                kernels.append(c_void_p())
                self._call("cuModuleGetFunction", byref(kernels[-1]), module, name.encode())
        return kernels

    def launch(self, kernel: c_void_p, blocks: int, threads: int, shared: int, job: bytes) -> None:
        """`job` is the kernel's one argument."""
        driver, context = self._driver, c_void_p()
        driver.cuCtxGetCurrent(byref(context))
        stream = c_void_p(cuda_stream(self._index))
        arguments = kernel, blocks, 1, 1, threads, 1, 1, shared, stream, byref(c_char_p(job)), None
        # A new thread, such as autograd's, may have no context yet.
        if context.value != self._context.value or torch.cuda.current_device() != self._index:
            with self._current():
                self._call("cuLaunchKernel", *arguments)
        elif status := driver.cuLaunchKernel(*arguments):
            raise self._error("cuLaunchKernel", status)

    @contextmanager
    def _current(self) -> Iterator[None]:
        with torch.cuda.device(self._index):
            self._call("cuCtxGetCurrent", byref(previous := c_void_p()))
            self._call("cuCtxSetCurrent", self._context)
            try:
                yield
            finally:
                self._call("cuCtxSetCurrent", previous)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise self._error(name, status)

    def _error(self, name: str, status: int) -> RuntimeError:
        self._driver.cuGetErrorString(status, byref(text := c_char_p()))
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        return kind(f"actnn, in {name}: {(text.value or b'unknown error').decode()} ({status})")
