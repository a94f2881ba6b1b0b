"""The emulation can fail, and the native code is clean under the sanitizers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from emulation import HEADERS, build_emulated, compiler
from test_kernels import check_against_reference, check_writes_stay_inside, normal

from actnn.codec import backends
from actnn.codec.native import Native
from actnn.cpp_extension import build, loader

pytestmark = [pytest.mark.toolchain, pytest.mark.cpu]


@pytest.fixture
def plant(tmp_path, device, monkeypatch):
    def use_kernels_with(file, right, wrong):
        sources = Path(
            shutil.copytree(
                build.SOURCES, tmp_path / "sources", ignore=shutil.ignore_patterns("lib*")
            )
        )
        text = (sources / file).read_text()
        assert text.count(right) == 1
        (sources / file).write_text(text.replace(right, wrong))
        library = loader.load("cuda", build_emulated(tmp_path, sources, ["-O0"]))
        monkeypatch.setitem(backends._chosen, device, Native(library, device))

    return use_kernels_with


def test_a_planted_off_by_one_is_caught(plant):
    plant(
        "cuda/elements.cuh", "if (first + i < count) store_one", "if (first + i <= count) store_one"
    )
    check_writes_stay_inside(256, torch.float32, 8)
    with pytest.raises(AssertionError):
        check_writes_stay_inside(257, torch.float32, 8)


def test_a_planted_shuffle_that_part_of_a_warp_misses_is_caught(plant):
    plant("cuda/pack.cu", "const Range range =", "if (!stores) return;\nconst Range range =")
    check_against_reference(normal(1024), 4, True, False, [], 0)  # four groups fill the warp
    with pytest.raises(RuntimeError, match="only part of a warp"):
        check_against_reference(normal(768), 4, True, False, [], 0)


def test_emulated_barriers_order_threads_and_a_missed_one_fails(tmp_path):
    program = tmp_path / "barriers"
    build.run([*compiler(), "-std=c++17", f"-I{HEADERS}", HEADERS / "barriers.cpp", "-o", program])
    assert subprocess.run([program]).returncode == 0


def test_a_failed_launch_is_an_error_with_its_cause(emulated_folder):
    library, x = loader.load("cuda", emulated_folder), torch.zeros(8)
    arguments = 0, 8, x.data_ptr(), 0.0, 1.0, None, 0, x.data_ptr(), 1
    library.call("pack_mask", loader.LAUNCH.pack(0, 1, 0, 0), *arguments)
    with pytest.raises(RuntimeError, match="invalid device"):
        library.call("pack_mask", loader.LAUNCH.pack(0, 5, 0, 0), *arguments)


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizers' runtime")
def test_the_codec_suite_passes_under_the_sanitizers(tmp_path):
    flags = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    build_emulated(tmp_path, flags=flags)
    build.build_cpu(compiler(), tmp_path / build.library_name("cpu"), flags)
    runtimes = [
        build.run([*compiler(), f"-print-file-name={name}"]).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    suite = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_formats.py")]
    chosen = "not reference and not converges and (test_kernels or agree or rows or stretches)"
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-pno:cacheprovider"]
    command += [*suite, "-k", chosen, f"--libraries={tmp_path}"]
    done = subprocess.run(command, env=os.environ | options, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
