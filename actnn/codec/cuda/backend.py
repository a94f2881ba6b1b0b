"""The kernels on an NVIDIA GPU. Each generated one is checked before its first use."""

from __future__ import annotations

import functools
import operator
import struct
import warnings
from collections.abc import Iterable, Sequence
from ctypes import c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from actnn.codec import noise
from actnn.codec.cuda.source import Source, can_be_wide, shared_bytes, source_of
from actnn.codec.layout import ceil_div
from actnn.codec.native import Native
from actnn.codec.programs import reference, tiling
from actnn.codec.programs.miniature import agrees, miniature_of
from actnn.codec.programs.program import Program
from actnn.codec.self_check import NOT_WARMED_UP, undisturbed
from actnn.cpp_extension import loader, nvrtc
from actnn.cpp_extension.driver import Gpu

_FIXED_KERNEL = """#include "cuda/kernels.cu"
typedef decltype(fixed::job_of(fixed::{0})) Job;
extern "C" __global__ void __launch_bounds__({1}) {0}(const Job job) {{ fixed::{0}(job); }}
"""
_THREADS = dict.fromkeys(loader.KERNELS, 256) | {"scale_columns": 1024}  # as in kernels.cu
FIXED_KERNELS = {
    name: _FIXED_KERNEL.format(name, f"{size}, {512 // size or 1}")
    for name, size in _THREADS.items()
}
MOST_BLOCKS = 65535  # the fixed kernels stride over the rest
_MOST_ARGUMENT_BYTES = 4096


def compile_ahead(target: str, programs: Iterable[Program]) -> None:
    """Start to compile the fixed kernels, then those of the programs for aligned tensors."""
    for text in FIXED_KERNELS.values():
        nvrtc.compile_ahead(text, target)
    for program in programs:
        nvrtc.compile_ahead(source_of(program, can_be_wide(program)).text, target)


class _Launch(NamedTuple):
    kernel: c_void_p
    blocks: int
    threads: int
    shared: int
    places: list[tuple[int, int]]
    call: struct.Struct  # the seed, then where its salt and the places lie
    constants: bytes

    @classmethod
    def of(cls, kernel: c_void_p, source: Source, program: Program) -> _Launch:
        tile = tiling.gpu_tile(program.width)
        blocks = ceil_div(program.stop - program.first, tile)
        return cls(
            kernel,
            blocks,
            tiling.threads_for(tile),
            shared_bytes(program),
            places := source.places(program),
            struct.Struct(f"2Q{len(places)}q"),
            source.constants(program),
        )


class Cuda(Native):
    def __init__(self, device: torch.device, gpu: Gpu) -> None:
        super().__init__(device, f"{gpu.target}, by NVRTC {nvrtc.version()}")
        self._gpu = gpu
        self._fixed: dict[str, c_void_p] = {}
        compile_ahead(gpu.target, ())
        self._no_salt = torch.zeros(1, dtype=torch.int64, device=device)
        self.generated: dict[str, c_void_p | None] = {}  # by source; None if it has failed

    def _start(self, kernel: str, threads: int, job: bytes) -> None:
        if kernel not in self._fixed:
            self._fixed[kernel] = self._gpu.load(FIXED_KERNELS[kernel], kernel)[0]
        if threads:
            blocks = min(ceil_div(threads, _THREADS[kernel]), MOST_BLOCKS)
            self._gpu.launch(self._fixed[kernel], blocks, _THREADS[kernel], 0, job)

    def run(
        self, program: Program, tensors: Sequence[Tensor], seed: int, salt: Tensor | None
    ) -> None:
        addresses = [*map(Tensor.data_ptr, tensors)]
        key = self, functools.reduce(operator.or_, addresses) % 16 == 0
        if (launch := program.prepared.get(key)) is None:
            source = source_of(program, key[1] and can_be_wide(program))
            if (kernel := self._kernel(source, program)) is None:
                return reference.run(program, tensors, seed, salt)
            launch = program.prepared[key] = _Launch.of(kernel, source, program)
        self._launch(launch, addresses, seed, salt)

    def _launch(self, launch: _Launch, tensors: list[int], seed: int, salt: Tensor | None) -> None:
        kernel, blocks, threads, shared, places, call, constants = launch
        pointers = [tensors[slot] + at for slot, at in places]
        salt = self._no_salt if salt is None else salt
        job = call.pack(seed % 2**64, salt.data_ptr(), *pointers) + constants
        self._gpu.launch(kernel, blocks, threads, shared, job)

    def _kernel(self, source: Source, program: Program) -> c_void_p | None:
        if source.text in self.generated:
            return self.generated[source.text]
        if noise.is_capturing(self.device):
            cause = NOT_WARMED_UP
        else:
            try:
                with undisturbed(self.device):
                    kernel = self.generated[source.text] = self._checked(
                        source, miniature_of(program)
                    )
                return kernel
            except (loader.UnavailableError, RuntimeError) as error:
                if "out of memory" in str(error):  # that may pass, so it must not decide for good
                    raise
                self.generated[source.text], cause = None, str(error)
        slow = f"actnn is using its slow PyTorch path for one kernel on {self.device}"
        warnings.warn(f"{slow}: {cause}", stacklevel=2)
        return None

    def _checked(self, source: Source, small: Program) -> c_void_p:
        if 16 + 8 * len(source.places(small)) + len(source.constants(small)) > _MOST_ARGUMENT_BYTES:
            raise loader.UnavailableError("it has too many arguments")
        launch = _Launch.of(self._gpu.load(source.text, "program")[0], source, small)

        def run(tensors: Sequence[Tensor], seed: int) -> None:
            self._launch(launch, [*map(Tensor.data_ptr, tensors)], seed, None)

        if not agrees(run, small, self.device):
            raise loader.UnavailableError("its self-check disagrees with the reference")
        return launch.kernel
