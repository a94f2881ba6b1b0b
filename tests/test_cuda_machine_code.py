"""What NVRTC makes of the kernels. Needs no GPU."""

import functools
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda_instructions import (
    BUDGET,
    FORMATS,
    UNPACK_BUDGET,
    find_disassembler,
    format_programs,
    longest_usual_path,
    machine_code,
    per_element,
    step_launches,
    text_of,
)

from actnn.codec import backends
from actnn.codec.cuda.backend import FIXED_KERNELS
from actnn.codec.cuda.cost import instructions_per_element
from actnn.codec.programs import terms
from actnn.codec.programs.program import program_for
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
    assert not re.search(
        r"^(@\S+ )?(LDL|STL|ATOM|RED\b)", "\n".join(listings.values()), re.MULTILINE
    )
    return listings


@pytest.mark.slow
def test_the_fixed_kernels_have_no_spills_local_memory_or_atomics():
    listings = {name: check_clean(text)[name] for name, text in FIXED_KERNELS.items()}
    assert set(listings) == set(loader.KERNELS)
    for name in ("pack_mask", "apply_mask"):
        assert all(f"{access}.E.128" in listings[name] for access in ("LDG", "STG"))


@pytest.mark.slow
def test_nor_have_those_of_a_step_whose_accesses_are_wide():
    launches = step_launches("vit", "large")
    texts = {text_of(program) for program in launches}
    assert 5 < len(texts) < len(launches)
    for text in texts:
        assert re.search(r"(LDG|STG)\.E\.128", check_clean(text)["program"])


def test_the_count_takes_the_dearer_branch_a_loop_once_and_no_rare_path():
    listing = ["MOV", "@P0 BRA `(.L_rare)", ".L_loop:", "FADD", "@P1 BRA `(.L_loop)"]
    listing += ["@P2 BRA `(.L_long)", "EXIT", ".L_long:", "FMUL", "FMUL", "@P3 EXIT", "STG", "EXIT"]
    listing += [".L_rare:", "PMTRIG 0x1", *["FMUL"] * 20, "BRA `(.L_loop)"]
    assert longest_usual_path(listing) == 10


# The tightest of each kind.
_QUICK_FORMATS = "channels of 7x7", "rows, columns, rotated", "rows of 896"
# A ragged end, or rows that are no multiple of 128, cost more than the budget has room for.
_OVER_BUDGET = {"rows of 896, an odd number": 21, "rows of 2880": 23}
_OVER_BUDGET["before a GELU"] = 20  # the clamp takes one more


@pytest.mark.parametrize(
    "name", [x if x in _QUICK_FORMATS else pytest.param(x, marks=pytest.mark.slow) for x in FORMATS]
)
def test_a_format_is_within_the_instruction_budget_and_spills_nothing(name):
    budgets = _OVER_BUDGET.get(name, BUDGET), UNPACK_BUDGET
    modelled = [*map(instructions_per_element, format_programs(name))]
    for program, budget, model in zip(format_programs(name), budgets, modelled, strict=True):
        check_clean(text_of(program))
        assert 5 < (counted := per_element(program, "90")) <= budget
        assert model == pytest.approx(counted, rel=0.07)


def norm_backward(x, grad, width):
    across = terms.multiply_add(x, terms.row_sum(width, grad, x), grad)
    return terms.store(across, torch.bfloat16)


def gated(x, grad, width):
    y = terms.masked(grad * terms.sigmoid(x) * terms.normal_cdf(x), 2)
    return terms.store(y * terms.vector(2, 0, torch.float32, 64, width), torch.bfloat16)


@pytest.mark.parametrize(("body", "width"), [(norm_backward, 768), (gated, 196)])
def test_the_modelled_count_of_a_fused_program_is_the_disassemblers(body, width):
    count = 196 * 768
    x = terms.codes, 0, 0, terms.Coding(count, 4, True, body is norm_backward)
    program = program_for((body, x, (terms.dense, 1, 0, torch.bfloat16), width), 4, 1, 0, count)
    assert instructions_per_element(program) == pytest.approx(per_element(program, "90"), rel=0.1)


def test_only_what_is_never_stored_is_fused():
    def listing(is_stored):
        values = terms.codes, 0, 0, terms.Coding(256, 4, True, False, is_stored=is_stored)
        program = program_for((terms.store, values, torch.float32), 2, 1, 0, 256)
        return "\n".join(machine_code(text_of(program), "90").kernels["program"])

    # A division on the rare path fuses a few of its own.
    assert listing(True).count("FFMA") + 32 <= listing(False).count("FFMA")


def test_prepared_kernels_compile_side_by_side_and_once(tmp_path, monkeypatch):
    meeting, released, sources = threading.Barrier(3, timeout=30), threading.Event(), []

    def compiled(source, _):
        sources.append(source)
        if len(sources) <= 2:
            meeting.wait()
            assert released.wait(30)
        return source.encode(), ""

    monkeypatch.setenv("ACTNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvrtc, "compiled", compiled)
    monkeypatch.setattr(nvrtc, "_pool", functools.cache(lambda: ThreadPoolExecutor(2)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    programs = format_programs("plain")
    backends.prepare(torch.device("cuda", 0), programs * 2)
    meeting.wait()  # two are under way, and the caller was not held up
    *others, last = texts = [*FIXED_KERNELS.values(), *map(text_of, programs)]
    assert nvrtc.image_of(last, "sm_90") == last.encode()  # it does not wait for its turn
    released.set()
    assert [nvrtc.image_of(text, "sm_90").decode() for text in others] == others
    assert sorted(sources) == sorted(texts)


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
