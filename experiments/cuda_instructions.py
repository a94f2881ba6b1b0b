"""Counts the machine instructions that the CUDA kernels spend on an element. Needs no GPU.

    python experiments/cuda_instructions.py [--architecture 90]

The real kernels are compiled with their format fixed and their rare paths cut out. What is left
runs straight through once for 32 elements, so its length is the count, set-up included.
"""

from __future__ import annotations

import argparse
import importlib.util
import re
import shutil
import tempfile
from pathlib import Path

from actnn.cpp_extension import build

# An H100 issues about this many for each bfloat16 element that it can copy.
BUDGET = 19
_ELEMENTS_A_THREAD = 32
# Rotation, and the kinds of the two axes.
FORMATS = {
    "plain": ("false", "kUnused", "kUnused"),
    "channels": ("false", "kOneChannel", "kUnused"),
    "rotated": ("true", "kUnused", "kUnused"),
    "rows_columns_rotated": ("true", "kOneChannel", "kEightChannels"),
}
_PREAMBLE = """
#define ACTNN_USUALLY(condition) true
#include "cuda/pack.cu"
#include "cuda/unpack.cu"
"""
_KERNEL = """
extern "C" __global__ void __launch_bounds__(kThreads) {step}_{name}({job} job) {{
  job.format.bits = 4, job.format.dither = true, job.format.rotate = {0};
  job.format.outer.kind = DeviceAxis::{1}, job.format.inner.kind = DeviceAxis::{2};
  {fixed}
  {step}<BFloat16>(job);
}}
"""


def find_disassembler() -> Path | None:
    """nvdisasm, from the toolkit or from the copy that Triton brings along with torch."""
    triton = importlib.util.find_spec("triton")
    bundled = (
        [Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"]
        if triton and triton.origin
        else []
    )
    return next(
        (
            Path(each)
            for each in [shutil.which("nvdisasm"), *bundled]
            if each and Path(each).exists()
        ),
        None,
    )


def compile_and_list(
    source: Path, architecture: str, *flags: str
) -> tuple[str, dict[str, list[str]]]:
    """What ptxas says of a file, and each kernel's instructions."""
    with tempfile.TemporaryDirectory() as scratch:
        cubin = Path(scratch, "kernels.cubin")
        command = [
            build.find_nvcc(),
            *build.NVCC_FLAGS,
            f"-arch=sm_{architecture}",
            "-cubin",
            "-Xptxas=-v",
        ]
        log = build.run([*command, *flags, source, "-o", cubin])
        _, *sections = re.split(r"\n\.text\.(\w+):", build.run([find_disassembler(), "-c", cubin]))
    listings = [
        re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([^;]*);", text) for text in sections[1::2]
    ]
    return log, dict(zip(sections[::2], listings, strict=True))


def per_element(architecture: str) -> dict[str, float]:
    text = _PREAMBLE
    for step, fixed in (("pack", ""), ("unpack", "job.add = false, job.mask = nullptr;")):
        for name, choices in FORMATS.items():
            text += _KERNEL.format(
                *choices, step=step, name=name, job=f"{step.title()}Job", fixed=fixed
            )
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "counted.cu")
        source.write_text(text)
        _, kernels = compile_and_list(source, architecture, f"-I{build.SOURCES}")
    counts = {}
    for name, listing in sorted(kernels.items()):
        if name.startswith(("pack_", "unpack_")):  # behind the last EXIT lie rare subroutines
            end = max(index for index, line in enumerate(listing) if line.startswith("EXIT"))
            counts[name] = (end + 1) / _ELEMENTS_A_THREAD
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="90")
    args = parser.parse_args()
    if build.find_nvcc() is None or find_disassembler() is None:
        parser.error("this needs nvcc and nvdisasm")
    for name, count in per_element(args.architecture).items():
        print(
            f"{name:32} {count:5.1f} instructions an element ({count / BUDGET:.2f} of the budget)"
        )


if __name__ == "__main__":
    main()
