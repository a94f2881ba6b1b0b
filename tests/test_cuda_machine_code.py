"""What NVRTC makes of the kernels. Needs no GPU."""

import os
import re

import pytest
import torch
from cuda_instructions import (
    BUDGET,
    find_disassembler,
    format_programs,
    machine_code,
    per_element,
    step_launches,
    text_of,
)

from actnn.codec.cuda.backend import FIXED_KERNELS
from actnn.cpp_extension import loader, nvrtc

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.cpu,
    pytest.mark.skipif(
        not (torch.version.cuda and find_disassembler()), reason="needs a CUDA build of torch"
    ),
]
# It has all that depends on the architecture.
SMALL_KERNEL = """#include "cuda/elements.cuh"
extern "C" __global__ void convert(Float16* x, BFloat16* y) {{
  store_one(x, max_or_nan(load_one(y), {})), store_one(y + 1, min_or_nan(load_one(x + 1), 1));
}}"""


def check_clean(source, architecture="90"):
    log, kernels = machine_code(source, architecture)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}
    assert "warning" not in log
    listings = {name: "\n".join(each) for name, each in kernels.items()}
    assert not re.search(r"^(LDL|STL|ATOM|RED\b)", "\n".join(listings.values()), re.MULTILINE)
    return listings


def test_the_fixed_kernels_have_no_spills_local_memory_or_atomics():
    listings = {name: check_clean(text)[name] for name, text in FIXED_KERNELS.items()}
    assert set(listings) == set(loader.KERNELS)
    for name in ("pack_mask", "apply_mask"):
        assert all(f"{access}.E.128" in listings[name] for access in ("LDG", "STG"))


@pytest.mark.slow
def test_nor_have_those_of_a_step_whose_accesses_are_wide():
    launches = step_launches("vit", "tiny")
    texts = {text_of(program) for program, _ in launches}
    assert 5 < len(texts) < len(launches)
    for text in texts:
        assert re.search(r"(LDG|STG)\.E\.128", check_clean(text)["program"])


def test_the_plain_format_is_within_the_instruction_budget():
    assert all(5 < per_element(program, "90") <= BUDGET for program in format_programs("plain"))


def test_every_gpu_that_torch_supports_gets_code():
    supported = [int(re.search(r"\d+", each)[0]) for each in torch._C._cuda_getArchFlags().split()]
    for architecture in (min(supported), max(supported), 999):
        target = nvrtc.target_for(architecture)
        assert target.startswith("compute" if architecture == 999 else "sm")
        assert nvrtc.compiled(SMALL_KERNEL.format(2), target)[0]
    with pytest.raises(loader.UnavailableError, match="sm_20"):
        nvrtc.target_for(20)


@pytest.mark.parametrize(
    ("architecture", "target"),
    [(103, "sm_100"), (101, "sm_101"), (110, "compute_100"), (121, "sm_120"), (88, "compute_86")],
)
def test_a_tegra_target_must_match_exactly(architecture, target, monkeypatch):
    of_cuda_12_8 = [70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]
    monkeypatch.setattr(nvrtc, "_architectures", lambda: of_cuda_12_8)
    assert nvrtc.target_for(architecture) == target


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_cache_files_have_the_mode_that_the_umask_allows(umask, mode, tmp_path, monkeypatch):
    monkeypatch.setenv("ACTNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvrtc, "compiled", lambda *_: (b"image", ""))
    previous = os.umask(umask)
    try:
        nvrtc.image_of("source", "sm_80")
    finally:
        os.umask(previous)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [mode]


def test_the_cache_serves_whole_files_only(tmp_path, monkeypatch):
    monkeypatch.setenv("ACTNN_CACHE_DIR", str(tmp_path))
    calls, compiled = [], nvrtc.compiled
    monkeypatch.setattr(nvrtc, "compiled", lambda *job: calls.append(job) or compiled(*job))
    image = nvrtc.image_of(SMALL_KERNEL.format(2), "sm_80")
    assert (nvrtc.image_of(SMALL_KERNEL.format(2), "sm_80"), len(calls)) == (image, 1)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert (len(nvrtc.image_of(SMALL_KERNEL.format(2), "sm_80")), len(calls)) == (len(image), 2)
    nvrtc.image_of(SMALL_KERNEL.format(3), "sm_80")
    nvrtc.image_of(SMALL_KERNEL.format(3), "sm_90")
    assert len(calls) == 4
    monkeypatch.setenv("ACTNN_CACHE_DIR", str(path / "not a folder"))
    assert len(nvrtc.image_of(SMALL_KERNEL.format(2), "sm_80")) == len(image)
    with pytest.raises(loader.UnavailableError, match="undeclared_name"):
        nvrtc.image_of(SMALL_KERNEL.format("undeclared_name"), "sm_80")
