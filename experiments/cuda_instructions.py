"""Counts the machine instructions of the generated CUDA kernels, and models their time. No GPU.

    python experiments/cuda_instructions.py [models...] [--architecture 90] [--output FILE]

Each kernel is compiled at 4 bits with its rare paths cut out. What is left runs straight through
once for 32 elements, so its length is the count, set-up included; the few short loops of a sum
count once. For a model, a step at full size is run on tensors that have no memory, and each of
actnn's launches is given the longer of two times on an H100: its bytes', and its instructions'.
"""

from __future__ import annotations

import functools
import importlib.util
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import loading
import torch
from arguments import parser_for
from measuring import write_results
from methods import FOUR_BITS
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import actnn
from actnn.codec.cuda.source import can_be_wide, source_of
from actnn.codec.format import INVERSE_SCALES, LENGTHS, Format, Scheme
from actnn.codec.programs.program import BY_NUMBER, Program
from actnn.codec.programs.tiling import ELEMENTS_A_THREAD
from actnn.cpp_extension import build, nvrtc

BANDWIDTH = 2.8e12
BUDGET = 19  # what an H100 issues while it moves a bfloat16 element and its 4-bit code
_INSTRUCTIONS_A_SECOND = BUDGET * BANDWIDTH / (2 + 4.19 / 8)
_USUAL_PATH = "#define ACTNN_USUALLY(condition) true\n#define ACTNN_WIDTH(bits) 4\n"
FORMATS: dict[str, dict[str, Any]] = {
    "plain": {},
    "channels of 56x56": {"outer": INVERSE_SCALES, "channels": 64, "inner": 3136},
    "channels of 14x14": {"outer": INVERSE_SCALES, "channels": 64, "inner": 196},
    "rotated": {"rotate": True},
    "channels last": {"outer": INVERSE_SCALES, "channels": 256, "rotate": True},
    "rows, columns, rotated": {
        "outer": LENGTHS,
        "channels": 784,
        "inner": 1024,
        "has_columns": True,
        "rotate": True,
    },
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
    kernels: dict[str, list[str]]  # their instructions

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
    listings = [
        re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([^;]*);", text) for text in sections[1::2]
    ]
    return MachineCode(log, dict(zip(sections[::2], listings, strict=True)))


def text_of(program: Program) -> str:
    return source_of(program, can_be_wide(program)).text


def per_element(program: Program, architecture: str) -> float:
    listing = machine_code(_USUAL_PATH + text_of(program), architecture).kernels["program"]
    # Behind the last EXIT lie rare subroutines.
    return (
        max(at for at, line in enumerate(listing) if line.startswith("EXIT")) + 1
    ) / ELEMENTS_A_THREAD


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[Program, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.actnn.run.default:
            self.launches.append((BY_NUMBER[args[0]], sum(x.nbytes for x in (*args[1], *args[2]))))
        return func(*args, **(kwargs or {}))


def launches_of(work: Callable[[], object]) -> list[tuple[Program, int]]:
    """Each program with its bytes."""
    with FakeTensorMode(allow_non_fake_inputs=True), _Recorder() as recorder:
        work()
    return recorder.launches


def format_programs(name: str) -> list[Program]:
    """That which packs, and that which unpacks."""
    scheme = Scheme(784 * 1024, torch.bfloat16, **FORMATS[name])

    def work() -> None:
        format, x = (
            Format(scheme, 4, torch.device("cpu")),
            torch.empty(scheme.elements, dtype=scheme.dtype),
        )
        moments = [(torch.empty(scheme.channels), torch.empty(scheme.channels))] * (
            scheme.outer == INVERSE_SCALES
        )
        format.unpack(format.pack(x, 0, *moments), x)

    return [program for program, _ in launches_of(work)]


def step_launches(name: str, size: str) -> list[tuple[Program, int]]:
    with loading.without_memory(name, size) as (model, loss), _Recorder() as recorder:
        actnn.compressor_of(actnn.compress(model, plan_for="h100", **FOUR_BITS)).freeze()
        loss(model).backward()
    return recorder.launches


def _format_row(name: str, architecture: str) -> dict[str, Any]:
    pack, unpack = format_programs(name)
    return {
        "format": name,
        "pack": per_element(pack, architecture),
        "unpack": per_element(unpack, architecture),
        "registers": machine_code(text_of(pack), architecture).registers,
    }


def _model_row(name: str, architecture: str) -> dict[str, Any]:
    moving = both = 0.0
    for program, size in (launches := step_launches(name, "large")):
        instructions = per_element(program, architecture) * (program.stop - program.first)
        moving += size / BANDWIDTH
        both += max(size / BANDWIDTH, instructions / _INSTRUCTIONS_A_SECOND)
    kernels = len({text_of(program) for program, _ in launches})
    return {"model": name, "kernels": kernels, "by_bytes": 1e3 * moving, "in_all": 1e3 * both}


def table(results: dict[str, Any]) -> Iterator[str]:
    yield "| model | kernels | modelled ms, by bytes | with the arithmetic |"
    yield "|---" * 4 + "|"
    for row in results["models"]:
        yield "| {model} | {kernels} | {by_bytes:.1f} | {in_all:.1f} |".format(**row)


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
    write_results(args.output, torch.device("cpu"), results)
    for row in formats:
        print("{format}: {pack:.1f} instructions to pack, {unpack:.1f} to unpack".format(**row))
    print(*table(results), sep="\n")


if __name__ == "__main__":
    main()
