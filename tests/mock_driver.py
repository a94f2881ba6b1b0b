"""For a mock CUDA runtime, whose device memory is the host's and which runs no kernel.

The real back end compiles, checks and launches as ever. Then the CPU library does the same work.
"""

import ctypes
import os

from actnn.codec.cuda import backend
from actnn.codec.native import Cpu
from actnn.cpp_extension import loader

# Tests that need what it lacks: cuSPARSE, cuFFT, cuSOLVER, cuDNN's RNN, Triton, or no Python of its
# own for Dynamo to compile.
LACKING = (
    "sparse product",
    "-sparse]",
    "complex64",
    "orthogonal",
    "a_recurrent_layer",
    "called_past_the_model",
    "with_inductor",
    "compiles_nothing_of_ours",
)


def is_preloaded():
    return os.name == "posix" and hasattr(ctypes.CDLL(None), "mock_counts")


def install():
    cpu, start, run, agrees = (
        Cpu(loader.load()),
        backend.Cuda._start,
        backend.Cuda.run,
        backend.agrees,
    )

    def start_both(self, *job):
        start(self, *job)
        cpu._start(*job)

    def run_both(self, *job):
        run(self, *job)
        cpu.run(*job)

    def agrees_by_both(launch, small, device):
        return agrees(lambda *job: (launch(*job), cpu.run(small, *job, None)), small, device)

    backend.Cuda._start, backend.Cuda.run, backend.agrees = start_both, run_both, agrees_by_both
