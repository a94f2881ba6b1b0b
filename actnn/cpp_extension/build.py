"""Compiles the native libraries. setup.py runs this before torch exists, so it imports none."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
# A fused multiply-add rounds differently, and the back ends must give the same codes.
HOST_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
NVCC_FLAGS = ["-std=c++17", "-O3", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
# Machine code for 8.0 also runs on 8.6 and 8.9, and likewise within every major version.
COMMON_ARCHITECTURES = ["70", "75", "80", "90", "100", "120"]
NAMED_ARCHITECTURES = {
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


class BuildError(Exception):
    """A compiler was found and refused the source. The message holds its output."""


def library_name(kind: str) -> str:
    return f"libactnn_{kind}.so"


def note_name(kind: str) -> str:
    """The file that stands in for a library that was not built, and says why."""
    return f"libactnn_{kind}.txt"


def run(command: Sequence[str | Path]) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise BuildError(f"{shlex.join(words)}\n{done.stdout}")
    return done.stdout


def compile_all(commands: Sequence[Sequence[str | Path]], scratch: Path) -> list[Path]:
    objects = [scratch / f"{index}.o" for index in range(len(commands))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda words, out: run([*words, "-c", "-o", out]), commands, objects))
    return objects


def _accepts(compiler: Sequence[str], program: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "probe.cpp")
        source.write_text(program)
        try:
            run([*compiler, *HOST_FLAGS, "-shared", source, "-o", source.with_suffix(".so")])
        except (BuildError, OSError):
            return False
    return True


def find_compiler() -> list[str] | None:
    chosen = os.environ.get("CXX")
    candidates = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    return next((each for each in candidates if _accepts(each, "#include <type_traits>\n")), None)


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [
        *(f"{home}/bin/nvcc" for home in homes if home),
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
    ]
    return next(filter(None, map(shutil.which, candidates)), None)


def build_cpu(compiler: Sequence[str], target: Path, flags: Sequence[str] = ()) -> None:
    # On macOS a second OpenMP runtime beside torch's aborts the process.
    openmp = sys.platform == "linux" and _accepts([*compiler, "-fopenmp"], "#include <omp.h>\n")
    base = [*compiler, *HOST_FLAGS, "-fopenmp" if openmp else "-pthread", *flags]
    files: dict[str, list[str]] = {"portable.cpp": [], "interface.cpp": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        files |= {"avx2.cpp": ["-mavx2", "-mfma", "-mf16c"], "interface.cpp": ["-DACTNN_WITH_AVX2"]}
    with tempfile.TemporaryDirectory() as scratch:
        commands = [[*base, *extra, str(SOURCES / "cpu" / name)] for name, extra in files.items()]
        run([*base, "-shared", *compile_all(commands, Path(scratch)), "-o", target])


def architecture_flags(wanted: str, known: Sequence[str]) -> list[str]:
    """nvcc's flags for a TORCH_CUDA_ARCH_LIST, or for the common architectures if it is empty."""
    for name, numbers in NAMED_ARCHITECTURES.items():
        wanted = wanted.replace(name, numbers)
    machine_code, ptx = [], []
    for entry in re.findall(r"[^;,\s]+", wanted):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)*", entry)
        if not match:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST holds {entry!r}; write it like '8.0;9.0+PTX'")
        if match[1] + match[2] not in known:
            print(f"actnn: this nvcc cannot build for {entry}; leaving it out", file=sys.stderr)
            continue
        machine_code.append(match[1] + match[2] + match[3])
        if match[4]:
            ptx.append(machine_code[-1])
    if not machine_code:
        machine_code = [each for each in COMMON_ARCHITECTURES if each in known]
        ptx = ["80"]  # the driver compiles it for any later GPU; the kernels use nothing newer
    ptx = ptx or [max((each.rstrip("af") for each in machine_code), key=int)]
    targets = [(each, "sm") for each in machine_code] + [(each, "compute") for each in ptx]
    return [f"-gencode=arch=compute_{n},code={kind}_{n}" for n, kind in dict.fromkeys(targets)]


def build_cuda(nvcc: str, compiler: Sequence[str], target: Path) -> None:
    known = re.findall(r"compute_(\d+)", run([nvcc, "--list-gpu-arch"]))
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    host = ["-ccbin", compiler[0]] if os.environ.get("CXX") and len(compiler) == 1 else []
    base = [nvcc, *host, *NVCC_FLAGS, *architecture_flags(wanted, known)]
    with tempfile.TemporaryDirectory() as scratch:
        commands = [[*base, str(source)] for source in sorted(SOURCES.glob("cuda/*.cu"))]
        run([*base, "-shared", *compile_all(commands, Path(scratch)), "-o", target])


def build(folder: Path) -> None:
    """Builds into `folder` what this machine can. A compile error raises; a missing tool not."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind in ("cpu", "cuda"):
        (folder / library_name(kind)).unlink(missing_ok=True)
        (folder / note_name(kind)).unlink(missing_ok=True)

    def skip(kind: str, reason: str) -> None:
        print(f"actnn: not building the {kind} kernels: {reason}", file=sys.stderr)
        (folder / note_name(kind)).write_text(reason)

    compiler = find_compiler()
    if compiler is None:
        for kind in ("cpu", "cuda"):
            skip(kind, "no working C++17 compiler was found when actnn was installed")
        return
    build_cpu(compiler, folder / library_name("cpu"))
    nvcc = find_nvcc()
    if os.environ.get("ACTNN_SKIP_CUDA", "0") not in ("", "0"):
        skip("cuda", "ACTNN_SKIP_CUDA was set when actnn was installed")
    elif nvcc is None:
        skip("cuda", "nvcc was not found when actnn was installed")
    else:
        try:
            build_cuda(nvcc, compiler, folder / library_name("cuda"))
        except BuildError as error:
            hint = "Set ACTNN_SKIP_CUDA=1 to install without the CUDA kernels."
            raise BuildError(f"{error}\n{hint}") from None


if __name__ == "__main__":
    build(SOURCES)
