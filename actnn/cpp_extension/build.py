"""Compiles the CPU library. setup.py runs this before torch exists, so it imports none."""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
LIBRARY = "libactnn_cpu.so"
NOTE = "libactnn_cpu.txt"  # stands in for a library that was not built, and says why
# A fused multiply-add rounds differently, and the back ends must give the same codes.
HOST_FLAGS = [
    "-std=c++17",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-math-errno",
]


class BuildError(Exception):
    """A compiler was found and refused the source. The message holds its output."""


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


def build_cpu(compiler: Sequence[str], target: Path, flags: Sequence[str] = ()) -> None:
    base = [*compiler, *HOST_FLAGS, "-pthread", *flags]
    files = [["portable.cpp"], ["interface.cpp"]]
    if platform.machine().lower() in ("x86_64", "amd64"):
        avx = ["avx.cpp", "-mavx2", "-mfma", "-mf16c"]
        files[1].append("-DACTNN_WITH_AVX")
        files += [avx, [*avx, "-mavx512vl", "-mavx512bw", "-mavx512dq"]]
    with tempfile.TemporaryDirectory() as scratch:
        commands = [[*base, *extra, str(SOURCES / "cpu" / name)] for name, *extra in files]
        run([*base, "-shared", *compile_all(commands, Path(scratch)), "-o", target])


def build(folder: Path) -> None:
    """Build into `folder`. A compile error raises; a missing compiler does not."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (LIBRARY, NOTE):
        (folder / name).unlink(missing_ok=True)
    if (compiler := find_compiler()) is not None:
        return build_cpu(compiler, folder / LIBRARY)
    reason = "no working C++17 compiler was found when actnn was installed"
    print(f"actnn: not building the CPU kernels: {reason}", file=sys.stderr)
    (folder / NOTE).write_text(reason)


if __name__ == "__main__":
    build(SOURCES)
