"""Faults planted in the CUDA code are caught without a GPU, and the CPU's code is clean."""

import itertools
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from emulation import Emulator, compiler
from test_kernels import check_against_reference, check_columns, check_writes_stay_inside, normal
from test_programs import SCHEMES, check_format, check_in_place, check_sums, check_vectors

from actnn.codec import backends, noise, self_check
from actnn.codec.cuda import source
from actnn.codec.format import Format, Scheme, format_for
from actnn.codec.format_terms import INVERSE_SCALES, LENGTHS, SCALES
from actnn.codec.layout import BY_OWN_LENGTHS, GROUP
from actnn.codec.programs import terms
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.interpreted import described
from actnn.codec.programs.program import _outline_for, program_for
from actnn.cpp_extension import build, driver, loader

pytestmark = [pytest.mark.toolchain, pytest.mark.cpu]


def check_packing(size=3 * GROUP):
    check_against_reference(normal(size), 4, True, False, [], 0)


def check_a_long_index(first):
    """The last elements of a long broadcast."""
    table, inputs = torch.arange(7.0), Inputs()
    formula = terms.store, inputs.vector(table, 1000), torch.float32
    inputs.run(formula, first, first + 4096, out := torch.empty(4096))
    assert torch.equal(out, table[torch.arange(first, first + 4096) // 1000 % 7])


def check_the_device_is_restored(emulator):
    check_packing()
    assert (emulator.driver.device, emulator.driver.context) == (0, 1)


def check_a_tile_that_is_not_full():
    room = torch.zeros(2 * GROUP)
    Inputs().run((terms.store, 1.0, torch.float32), 0, GROUP, room[:GROUP])
    assert room.view(2, GROUP).sum(1).tolist() == [GROUP, 0]


def check_a_misplaced_table():
    """It lies 4 bytes into an aligned tensor."""
    table, out = torch.randn(25), torch.empty(48)
    formula = terms.store, (terms.vector, 0, 4, torch.float32, 24, 1), torch.float32
    Inputs([table]).run(formula, 0, 48, out)
    assert torch.equal(out, table[1:].repeat(2))


# The file, what is replaced by what, and the check that must then fail.
FAULTS = {
    "a store beyond the end": (
        "cpp_extension/cuda/elements.cuh",
        ("if (first + i < count) store_one", "if (first + i <= count) store_one"),
        lambda _: check_writes_stay_inside(257, torch.float32, 8),
    ),
    "a shuffle that part of a warp misses": (
        "cpp_extension/cuda/coding.cuh",
        ("    high = low = x[0];", "if (!at.is_live) return;\nhigh = low = x[0];"),
        lambda _: check_packing(),
    ),
    "NaN lost in a minimum and a maximum": (
        "cpp_extension/cuda/elements.cuh",
        (" || a != a ? a : b", " || b != b ? a : b"),
        lambda _: check_packing(),
    ),
    "no second barrier in a fixed kernel": (
        "cpp_extension/cuda/kernels.cu",
        ("__syncthreads();  // the next round", "//"),
        lambda _: check_columns(41, 200, BY_OWN_LENGTHS, torch.float32),
    ),
    "no second barrier in a sum over rows": (
        "codec/cuda/source.py",
        ("if self._program.width % tiling.HALF_GROUP:", "if False:"),
        lambda _: check_sums(301, 40),
    ),
    "a misaligned tensor": (
        "codec/cuda/source.py",
        ("= _Writer(program, is_wide)", "= _Writer(program, True)"),
        lambda _: check_vectors(24, 1, skip=1),
    ),
    "a misaligned table": (
        "codec/cuda/source.py",
        ("x.place.at % 16 == 0", "True"),
        lambda _: check_a_misplaced_table(),
    ),
    "a team beyond the end that writes": (
        "cpp_extension/cuda/tiles.cuh",
        ("is_live = own < end", "is_live = own <= end"),
        lambda _: check_a_tile_that_is_not_full(),
    ),
    "a team beyond the end that repeats the first": (
        "cpp_extension/cuda/tiles.cuh",
        ("return is_live && is_inside(b, i);", "return is_inside(b, i);"),
        lambda _: check_in_place(3, 256),
    ),
    "a 32-bit index": (
        "codec/cuda/source.py",
        ("64 if has_long_index(program) else 32", "32"),
        lambda _: check_a_long_index(2**31 + 2**20),
    ),
    "the device not restored": (
        "cpp_extension/driver.py",
        ('self._call("cuCtxSetCurrent", previous)', "pass"),
        check_the_device_is_restored,
    ),
    "the null stream": (
        "cpp_extension/driver.py",
        ("c_void_p(cuda_stream(self._index))", "c_void_p(0)"),
        lambda _: check_packing(),
    ),
}


def forget_programs():
    for cache in (format_for, program_for, _outline_for):
        cache.cache_clear()


def _plant_in_python(module, text, monkeypatch):
    """Swaps the code of its functions, which other modules have imported by name."""
    planted = {"__name__": module.__name__}
    exec(text, planted)
    for name, value in vars(module).items():
        if getattr(value, "__module__", None) == module.__name__:
            pairs = [(value, planted[name])]
            pairs += [
                (x, vars(planted[name])[key])
                for key, x in vars(value).items()
                if isinstance(value, type)
            ]
            for right, wrong in (
                tuple(getattr(x, "__wrapped__", x) for x in pair) for pair in pairs
            ):
                if (
                    isinstance(right, types.FunctionType)
                    and right.__code__.co_filename == module.__file__
                ):
                    monkeypatch.setattr(right, "__code__", wrong.__code__)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, emulator, device, tmp_path, monkeypatch, request):
    file, (right, wrong), check = FAULTS[name]
    path = build.SOURCES.parent / file
    assert right in path.read_text()
    monkeypatch.setitem(backends._chosen, device, emulator.backend(monkeypatch))
    check(emulator)
    sources, text = build.SOURCES, path.read_text().replace(right, wrong)
    if path.suffix == ".py":
        _plant_in_python(source if path.stem == "source" else driver, text, monkeypatch)
    else:
        sources = shutil.copytree(
            sources, tmp_path / "cpp_extension", ignore=shutil.ignore_patterns("lib*")
        )
        (tmp_path / file).write_text(text)
    # Kernels' texts are kept with their programs, and the wrong ones must not outlive the test.
    request.addfinalizer(forget_programs)
    forget_programs()
    faulty = Emulator(emulator.folder, sources)
    monkeypatch.setitem(backends._chosen, device, faulty.backend(monkeypatch))
    # The warning is that of a self-check, which the tests make an error.
    with pytest.raises((AssertionError, RuntimeError, UserWarning)):
        check(faulty)


def test_elements_beyond_32_bits_have_their_channels(emulator, device, monkeypatch):
    monkeypatch.setitem(backends._chosen, device, emulator.backend(monkeypatch))
    check_a_long_index(2**32 + 2**20)


def test_the_emulated_kernels_pass_the_self_check(emulator, monkeypatch):
    assert self_check.fixed_kernels_agree(emulator.backend(monkeypatch))


@pytest.mark.slow
@pytest.mark.skipif(loader.load().level < 1, reason="needs x86's fused multiply-add")
def test_kernels_that_fuse_as_a_gpu_does_pass_their_self_checks(emulator, device, monkeypatch):
    fusing = Emulator(emulator.folder, flags=["-O2", "-mfma", "-ffp-contract=fast"])
    monkeypatch.setitem(backends._chosen, device, chosen := fusing.backend(monkeypatch))
    for name in ("rows and columns", "given scales", "a norm"):
        check_format(SCHEMES[name])
    assert len(chosen.generated) > 10
    assert all(chosen.generated.values())


def test_a_generated_kernel_that_is_wrong_warns_once_and_gives_way(emulator, device, monkeypatch):
    faulty = Emulator(emulator.folder, edit=lambda text: text.replace("F::multiply(", "F::add("))
    monkeypatch.setitem(backends._chosen, device, faulty.backend(monkeypatch))
    x, inputs = torch.randn(1000), Inputs()
    formula = terms.store, (terms.Term.__mul__, inputs.dense(x), 3.0), torch.float32
    with pytest.warns(UserWarning, match="self-check disagrees") as caught:  # noqa: PT031
        for count in (1000, 800):
            inputs.run(formula, 0, count, out := torch.empty(count))
            assert torch.equal(out, 3 * x[:count])
    assert len(caught) == 1


def test_a_kernel_that_is_first_needed_in_a_capture_says_so(emulator, device, monkeypatch):
    monkeypatch.setitem(backends._chosen, device, Emulator(emulator.folder).backend(monkeypatch))
    monkeypatch.setattr(noise, "is_capturing", lambda _: True)
    with pytest.warns(UserWarning, match="Before the capture"):
        check_vectors(3, 512)


def test_a_few_kernels_serve_all_sizes_and_widths():
    def text(rows, width, bits):
        values = terms.codes, 0, 0, terms.Coding(rows * width, bits, True, True)
        scaled = terms.Term.__mul__, values, (terms.vector, 1, 0, torch.float32, rows, width)
        program = program_for((terms.store, scaled, torch.bfloat16), 3, 1, 0, rows * width)
        return source.source_of(program, True).text

    assert text(197, 768, 4) == text(4096, 2048, 3) != text(197, 200, 4)


@pytest.mark.parametrize("outer", [LENGTHS, SCALES, INVERSE_SCALES])
def test_a_new_length_gets_the_program_and_the_kernel_that_it_would_get_afresh(outer, monkeypatch):
    def programs():
        program_for.cache_clear()
        for rows, width in itertools.product([1, 3, 8, 24, 32, 33, 64, 256, 2**26], [24, 64]):
            count = rows * width
            channels = 8 if outer == SCALES and rows % 8 == 0 else rows
            scheme = Scheme(count, torch.bfloat16, outer, channels, width, outer != SCALES, True)
            yield from Format(scheme, 4, torch.device("cpu")).usual_programs()

    shared = [*programs()]
    assert len({x.outline for x in shared}) < len(shared) / 2
    monkeypatch.setattr("actnn.codec.programs.program._with_blanks", lambda formula, _: formula)
    for found, fresh in zip(shared, programs(), strict=True):
        assert (found.lines, found.sizes) == (fresh.lines, fresh.sizes)
        assert described(found) == described(fresh)
        is_wide = source.can_be_wide(fresh)
        ours, expected = source.source_of(found, is_wide), source._Writer(fresh, is_wide).source()
        assert (ours.text, ours.constants(found)) == (expected.text, expected.constants(fresh))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizers' runtime")
def test_the_cpu_kernels_pass_under_the_sanitizers(tmp_path):
    flags = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    build.build_cpu(compiler(), tmp_path / build.LIBRARY, flags)
    runtimes = [
        build.run([*compiler(), f"-print-file-name={name}"]).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    suite = [
        Path(__file__).with_name(f"test_{name}.py") for name in ("kernels", "programs", "formats")
    ]
    chosen = "(native or AVX2) and not converges"
    chosen += " and (not test_formats or agree or rows or stretches)"
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-pno:cacheprovider"]
    command += [*suite, "-k", chosen, f"--libraries={tmp_path}"]
    done = subprocess.run(command, env=os.environ | options, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
