"""Building the libraries, and going on without them."""

import shutil
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from checking import decibels

import actnn
from actnn.__main__ import main
from actnn.codec import backends, noise, reference
from actnn.codec.native import Native
from actnn.cpp_extension import build, loader

pytestmark = pytest.mark.cpu


@pytest.fixture
def first_use(monkeypatch):
    """Packs twice as if for the first time, and returns the one warning."""
    monkeypatch.setattr(backends, "_chosen", {})
    monkeypatch.setattr(backends, "_warned", set())

    def use():
        x = torch.randn(1000)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert decibels(actnn.quantize(x, 8).dequantize(), x) > 40
        assert backends.backend_for(x.device) is reference
        (warning,) = caught
        assert "reinstall" in str(warning.message)
        return str(warning.message)

    return use


def test_the_native_kernels_are_live(device):
    assert isinstance(backends.backend_for(device), Native)


def test_without_a_compiler_the_build_succeeds_and_first_use_explains(
    tmp_path, monkeypatch, first_use
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    build.build(tmp_path)
    monkeypatch.setattr(loader, "load", partial(loader.load, folder=tmp_path))
    assert "no working C++17 compiler" in first_use()


def test_a_damaged_library_falls_back(tmp_path, monkeypatch, first_use):
    (tmp_path / build.library_name("cpu")).write_bytes(b"not a library")
    monkeypatch.setattr(loader, "load", partial(loader.load, folder=tmp_path))
    assert "does not load" in first_use()


def test_a_library_of_another_version_falls_back(monkeypatch, first_use):
    monkeypatch.setattr(loader, "ABI_VERSION", -1)
    assert "another version" in first_use()


def test_the_self_check_passes_under_autocast(device):
    with torch.autocast(device.type, torch.float16):
        assert isinstance(backends.open_native(device), Native)


@pytest.mark.parametrize("kernel", ["apply_mask", "scale_matrix", "fill_tables"])
def test_kernels_that_disagree_fall_back(kernel, monkeypatch, first_use):
    monkeypatch.setattr(Native, kernel, lambda *_: None)
    assert "self-check disagrees" in first_use()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable driver")
def test_the_real_cuda_library_without_a_driver_falls_back(monkeypatch, first_use):
    if not (build.SOURCES / build.library_name("cuda")).exists():
        pytest.skip("the CUDA library was not built")
    monkeypatch.setattr(loader, "load", lambda _, load=loader.load: load("cuda"))
    assert "do not run here" in first_use()


def test_a_capture_without_warm_up_is_refused(monkeypatch):
    monkeypatch.setattr(noise, "_replay_counters", {})
    monkeypatch.setattr(noise, "is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="warm-up"):
        actnn.quantize(torch.randn(9), 4)


def test_the_diagnostics_name_versions_and_back_ends():
    text = subprocess.run([sys.executable, "-m", "actnn"], capture_output=True, text=True).stdout
    assert torch.__version__ in text
    assert "cpu: native kernels" in text
    assert "cuda" in text


def test_the_diagnostics_have_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert capsys.readouterr().out.startswith("usage: python -m actnn")


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("", ["sm_75", "sm_80", "sm_90", "compute_80"]),
        ("Pascal;7.0;8.6", ["sm_86", "compute_86"]),
        ("8.6", ["sm_86", "compute_86"]),
        ("8.0+PTX;9.0a", ["sm_80", "sm_90a", "compute_80"]),
        ("7.5 Hopper", ["sm_75", "sm_90", "compute_90"]),
    ],
)
def test_architectures(wanted, expected):
    flags = build.architecture_flags(wanted, ["75", "80", "86", "90"])
    assert [flag.split(",code=")[1] for flag in flags] == expected


def test_a_misspelt_architecture_is_named():
    with pytest.raises(build.BuildError, match="sm_80"):
        build.architecture_flags("sm_80", ["80"])


@pytest.mark.toolchain
@pytest.mark.skipif(build.find_nvcc() is None, reason="needs nvcc")
def test_a_cuda_compile_error_is_shown_and_the_switch_skips_it(tmp_path, monkeypatch):
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda" / "broken.cu").write_text("int x = undeclared_name;")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(build, "build_cpu", lambda *_: None)
    monkeypatch.delenv("ACTNN_SKIP_CUDA", raising=False)
    with pytest.raises(build.BuildError, match=r"(?s)undeclared_name.*ACTNN_SKIP_CUDA"):
        build.build(tmp_path / "out")
    monkeypatch.setenv("ACTNN_SKIP_CUDA", "1")
    build.build(tmp_path / "out")
    with pytest.raises(loader.UnavailableError, match="ACTNN_SKIP_CUDA was set"):
        loader.load("cuda", tmp_path / "out")


@pytest.mark.toolchain
def test_an_offline_install_without_a_compiler_trains(tmp_path, monkeypatch, request):
    source, target = tmp_path / "source", tmp_path / "installed"
    ignored = shutil.ignore_patterns(".*", "libactnn_*", "build", "*.egg-info", "tests")
    shutil.copytree(request.config.rootpath, source, ignore=ignored)
    monkeypatch.setenv("CXX", "no-such-compiler")
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    build.run([sys.executable, "-m", "pip", "install", *offline, "--target", target, source])
    script = (
        "import torch, actnn; print(actnn.__file__); m = actnn.compress(torch.nn.Linear(64, 8));"
        "m(torch.randn(64, 64)).sum().backward(); print(actnn.report(m))"
    )
    monkeypatch.chdir(target)
    output = build.run([sys.executable, "-c", script])
    assert str(target) in output
    assert output.count("slow PyTorch path") == 1
    assert "packed" in output
    assert (target / "actnn" / "py.typed").exists()
