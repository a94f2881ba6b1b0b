"""Runs the real CUDA back end on the host: g++ stands in for NVRTC, and `Driver` for libcuda."""

import ctypes
import hashlib
import os
import re
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from actnn.codec.cuda import backend
from actnn.cpp_extension import build, driver, nvrtc

HERE = Path(__file__).parent
_ERRORS = {
    1: b"invalid argument",
    201: b"invalid device context",
    400: b"launch on another stream than torch's",
    716: b"misaligned address",
    719: b"only part of a warp or block reached a shuffle or barrier, or shared memory was overrun",
}


def compiler():
    return build.find_compiler() or pytest.skip("needs a C++ compiler")


def _give(reference, value):
    reference._obj.value = value
    return 0


class Driver:
    """Two devices. Device n has the context n + 1, and torch's stream there is n + 7."""

    def __init__(self, runtime):
        self._runtime, self._modules, self._kernels = runtime, [None], [None]
        self.device, self.context = 0, 1

    @contextmanager
    def on_device(self, index):
        """As `torch.cuda.device`, which binds no context by itself."""
        previous, self.device = self.device, index
        try:
            yield
        finally:
            self.device = previous

    def cuDeviceGet(self, out, index):
        return _give(out, index)

    def cuDevicePrimaryCtxRetain(self, out, device):
        return _give(out, device.value + 1)

    def cuCtxGetCurrent(self, out):
        return _give(out, self.context)

    def cuCtxSetCurrent(self, context):
        self.context = context.value

    def cuGetErrorString(self, status, out):
        return _give(out, _ERRORS[status])

    def cuModuleLoadData(self, out, path):
        self._modules.append((ctypes.CDLL(os.fsdecode(path)), self.context))
        return _give(out, len(self._modules) - 1)

    def cuModuleGetFunction(self, out, module, name):
        library, context = self._modules[module.value]
        self._kernels.append((library[f"enter_{name.decode()}"], context))
        return _give(out, len(self._kernels) - 1)

    def cuLaunchKernel(self, kernel, blocks, _y, _z, threads, _j, _k, shared, stream, job, _extra):
        entry, context = self._kernels[kernel.value]
        if context != self.context or context != self.device + 1:
            return 201
        if stream.value != context + 6:
            return 400
        return self._runtime.launch(entry, blocks, threads, shared, job._obj)


class Emulator:
    def __init__(self, folder, sources=build.SOURCES, edit=str, flags=()):
        """`edit` may change the text of a kernel, and `flags` are the compiler's."""
        folder.mkdir(exist_ok=True)
        self.folder, self._edit, self._backend = folder, edit, None
        self._command = [
            *compiler(),
            "-std=c++17",
            "-fPIC",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
        ]
        self._command += ["-shared", "-w", f"-I{HERE}"]
        self._flags = [f"-I{sources}", "-fsanitize=alignment", *flags]
        self._runtime = self._compiled(
            f'#include "{HERE / "runtime.cpp"}"', "-O2", f"-I{build.SOURCES}"
        )
        self.driver = Driver(ctypes.CDLL(str(self._runtime)))

    def _compiled(self, text, *flags, libraries=()):
        path = self.folder / f"{hashlib.sha1(repr((text, flags)).encode()).hexdigest()}.so"
        if not path.exists():
            own = path.with_suffix(f".{os.getpid()}.cpp")
            own.write_text(text)
            build.run([*self._command, *flags, "-c", own, "-o", own.with_suffix(".o")])
            build.run([*self._command, own.with_suffix(".o"), *libraries, "-o", own])
            own.rename(path)
        return path

    def _image(self, source, _):
        names = re.findall(r"(\w+)\(const Job job\)", source)
        entries = (
            f'extern "C" void enter_{x}(const void* job) {{ call({x}, job); }}' for x in names
        )
        text = "\n".join(['#include "device.h"', self._edit(source), *entries])
        return os.fsencode(self._compiled(text, *self._flags, libraries=[self._runtime]))

    def backend(self, monkeypatch):
        """For tensors on the CPU, as if they were on cuda:1 while cuda:0 is current."""
        cuda = SimpleNamespace(
            device=self.driver.on_device,
            current_device=lambda: self.driver.device,
            get_device_capability=lambda _: (9, 0),
        )
        monkeypatch.setattr(
            driver, "torch", SimpleNamespace(cuda=cuda, OutOfMemoryError=torch.OutOfMemoryError)
        )
        monkeypatch.setattr(driver, "open_driver", lambda: self.driver)
        monkeypatch.setattr(driver, "cuda_stream", lambda index: index + 7)
        monkeypatch.setattr(nvrtc, "image_of", self._image)
        monkeypatch.setattr(nvrtc, "compile_ahead", lambda *_: None)
        monkeypatch.setattr(nvrtc, "target_for", lambda _: "the host")
        monkeypatch.setattr(nvrtc, "version", lambda: "none")
        # So that small tensors already go round the fixed kernels' loops.
        monkeypatch.setattr(backend, "MOST_BLOCKS", 2)
        self._backend = self._backend or backend.Cuda(torch.device("cpu"), driver.Gpu(1))
        return self._backend
