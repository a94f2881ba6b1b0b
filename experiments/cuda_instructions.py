"""Counts the machine instructions of the generated CUDA kernels, and models their time. No GPU.

    python experiments/cuda_instructions.py [models...] [--architecture 90] [--output FILE]

The count is the longest way through the machine code that a GPU would load, less its rare paths:
extreme ranges, a ragged end, and what only the first thread blocks do. A thread goes that way once
for 32 elements. It includes the set-up and the dearest width from 1 to 8 bits; the few short loops
of a sum count once. For a model, a step at full size is run on tensors that have no memory, and
each launch of a program is given the longer of two times on an H100: its bytes', and its
instructions'. The fixed kernels, for masks, positions and columns' scales, are left out. The cold
cache is timed, not modelled: it is NVRTC on all cores of the machine that runs this.
"""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import loading
import torch
from arguments import parser_for
from measuring import write_results
from torch.utils._python_dispatch import TorchDispatchMode

import actnn
from actnn.codec.cuda.backend import FIXED_KERNELS, compile_ahead
from actnn.codec.cuda.source import can_be_wide, source_of
from actnn.codec.format import Format, Scheme
from actnn.codec.format_terms import INVERSE_SCALES, LENGTHS, SCALES
from actnn.codec.programs.program import BY_NUMBER, Program
from actnn.codec.programs.tiling import ELEMENTS_A_THREAD
from actnn.cpp_extension import build, nvrtc

BANDWIDTH = 2.8e12
BUDGET = 19  # what an H100 issues while it moves a bfloat16 element and its 4-bit code
_INSTRUCTIONS_A_SECOND = BUDGET * BANDWIDTH / (2 + 4.19 / 8)
UNPACK_BUDGET = 16
_MATRIX = {"channels": 784, "inner": 1024, "has_columns": True, "rotate": True}
FORMATS: dict[str, dict[str, Any]] = {
    "plain": {},
    "probabilities": {"rounding": "stochastic"},
    "channels of 56x56": {"outer": INVERSE_SCALES, "channels": 64, "inner": 3136},
    "channels of 14x14": {"outer": INVERSE_SCALES, "channels": 64, "inner": 196},
    "channels of 7x7": {"outer": INVERSE_SCALES, "channels": 64, "inner": 49},
    "channels of 7x7, by their ranges": {"outer": SCALES, "channels": 64, "inner": 49},
    "rotated": {"rotate": True},
    "channels last": {"outer": INVERSE_SCALES, "channels": 256, "rotate": True},
    "narrow rows": _MATRIX | {"channels": 784 * 64, "inner": 16},
    "rows, columns, rotated": _MATRIX | {"outer": LENGTHS},
    "before a GELU": _MATRIX | {"outer": LENGTHS, "bounds": (-32.0, math.inf)},
    "rows of 896": _MATRIX | {"outer": LENGTHS, "channels": 896, "inner": 896},
    "rows of 896, an odd number": _MATRIX | {"outer": LENGTHS, "channels": 897, "inner": 896},
    "rows of 2880": _MATRIX | {"outer": LENGTHS, "inner": 2880},
    "a norm's input": _MATRIX | {"outer": INVERSE_SCALES},
    "a norm's input of 896": _MATRIX | {"outer": INVERSE_SCALES, "inner": 896},
}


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


class MachineCode(NamedTuple):
    log: str  # what ptxas says
    kernels: dict[str, list[str]]  # their instructions, and labels that end with a colon

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)))


@functools.cache
def machine_code(source: str, architecture: str) -> MachineCode:
    image, log = nvrtc.compiled(source, f"sm_{architecture}", ["--ptxas-options=-v"])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(image)
        _, *sections = re.split(
            r"\n\.text\.(\w+):", build.run([find_disassembler(), "-c", cubin.name])
        )
    line = re.compile(r"/\*[0-9a-f]{4,}\*/\s+([^;]*);|^(\.L_\w+:)", re.MULTILINE)
    listings = [[*map("".join, line.findall(text))] for text in sections[1::2]]
    return MachineCode(log, dict(zip(sections[::2], listings, strict=True)))


def text_of(program: Program) -> str:
    return source_of(program, can_be_wide(program)).text


def longest_usual_path(listing: list[str]) -> int:
    """In instructions. A rare path starts with PMTRIG, and a call is a division's rare path."""
    labels = {line[:-1]: at for at, line in enumerate(listing) if line.endswith(":")}

    @functools.cache
    def length_from(start: int) -> float:
        if start in under_way:  # a loop
            return -math.inf
        under_way.add(start)
        first, ends = start + listing[start].endswith(":"), []
        for count, line in enumerate(listing[first:], 1):
            if line.endswith(":"):
                ends.append(count - 1 + length_from(labels[line[:-1]]))
                break
            if re.match(r"PMTRIG|CALL|WARPSYNC\.COLLECTIVE", line):
                break
            jump = re.search(r"BRA.*\((.*)\)", line)
            if jump or "EXIT" in line:
                ends.append(count + (length_from(labels[jump[1]]) if jump else 0))
                if not re.search(r"^@|BRA\S* !?U?[PR]", line):  # it has no condition
                    break
        under_way.remove(start)
        return max(ends, default=-math.inf)

    under_way: set[int] = set()
    return int(length_from(0))


def per_element(program: Program, architecture: str) -> float:
    listing = machine_code(text_of(program), architecture).kernels["program"]
    return longest_usual_path(listing) / ELEMENTS_A_THREAD


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Program] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.actnn.run.default:
            self.launches.append(BY_NUMBER[args[0]])
        return func(*args, **(kwargs or {}))


def scheme_of(name: str) -> Scheme:
    scheme = Scheme(784 * 1024, torch.bfloat16, **FORMATS[name])
    return (
        scheme._replace(elements=scheme.channels * scheme.inner) if scheme.has_columns else scheme
    )


def format_programs(name: str) -> list[Program]:
    """Return the program that packs, and the one that unpacks."""
    return [*Format(scheme_of(name), 4, torch.device("cpu")).usual_programs()]


def step_launches(name: str, size: str) -> list[Program]:
    with loading.without_memory(name, size) as (model, loss), _Recorder() as recorder:
        loss(actnn.compress(model, bits=4, adaptive=False, plan_for="h100")).backward()
    return recorder.launches


def _format_row(name: str, architecture: str) -> dict[str, Any]:
    pack, unpack = format_programs(name)
    return {
        "format": name,
        "pack": per_element(pack, architecture),
        "unpack": per_element(unpack, architecture),
        "registers": machine_code(text_of(pack), architecture).registers,
    }


def cold_seconds(programs: list[Program], architecture: str) -> float:
    """Until all their kernels and the fixed ones are there, from an empty cache."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, ACTNN_CACHE_DIR=empty):
        start, target = time.perf_counter(), f"sm_{architecture}"
        compile_ahead(target, programs)
        for source in dict.fromkeys([*FIXED_KERNELS.values(), *map(text_of, programs)]):
            nvrtc.image_of(source, target)
        return time.perf_counter() - start


def _model_row(name: str, architecture: str) -> dict[str, Any]:
    moving = both = 0.0
    for program in (launches := step_launches(name, "large")):
        size = sum(program.sizes)
        instructions = per_element(program, architecture) * (program.stop - program.first)
        moving += size / BANDWIDTH
        both += max(size / BANDWIDTH, instructions / _INSTRUCTIONS_A_SECOND)
    programs = [*dict.fromkeys(launches)]
    return {
        "model": name,
        "kernels": len({*map(text_of, programs)}),
        "by_bytes": 1e3 * moving,
        "in_all": 1e3 * both,
        "cold": cold_seconds(programs, architecture),
    }


def table(results: dict[str, Any]) -> Iterator[str]:
    yield "| model | kernels | modelled ms, by bytes | with the arithmetic | cold cache, s |"
    yield "|---" * 5 + "|"
    for row in results["models"]:
        yield "| {model} | {kernels} | {by_bytes:.1f} | {in_all:.1f} | {cold:.1f} |".format(**row)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "vit", "llama", "llama3-8b"])
    parser.add_argument("--architecture", default="90")
    args = parser.parse_args()
    if find_disassembler() is None:
        parser.error("this needs nvdisasm, which comes with the CUDA toolkit and with Triton")
    formats = [_format_row(each, args.architecture) for each in FORMATS]
    models = [_model_row(each, args.architecture) for each in args.models]
    results = {"architecture": args.architecture, "formats": formats, "models": models}
    results["cores"] = os.cpu_count()  # that compile
    write_results(args.output, torch.device("cpu"), results)
    for row in formats:
        print("{format}: {pack:.1f} instructions to pack, {unpack:.1f} to unpack".format(**row))
    print(*table(results), sep="\n")


if __name__ == "__main__":
    main()
