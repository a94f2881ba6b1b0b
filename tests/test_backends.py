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
from actnn.codec.native import Cpu, Native
from actnn.cpp_extension import build, loader

pytestmark = pytest.mark.cpu


@pytest.fixture
def first_use(monkeypatch):
    """Packs twice as if for the first time, and returns the one warning."""
    chosen = dict(backends._chosen)
    backends._chosen.clear()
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

    yield use
    backends._chosen.clear()
    backends._chosen.update(chosen)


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
    (tmp_path / build.LIBRARY).write_bytes(b"not a library")
    monkeypatch.setattr(loader, "load", partial(loader.load, folder=tmp_path))
    assert "does not load" in first_use()


def test_a_library_of_another_version_falls_back(monkeypatch, first_use):
    monkeypatch.setattr(loader, "ABI_VERSION", -1)
    assert "another version" in first_use()


def test_the_self_check_passes_under_autocast(device):
    with torch.autocast(device.type, torch.float16):
        assert isinstance(backends.open_native(device), Native)


@pytest.mark.parametrize("kernel", ["apply_mask", "scale_columns", "run"])
def test_kernels_that_disagree_fall_back(kernel, monkeypatch, first_use):
    monkeypatch.setattr(Cpu, kernel, lambda *_, **__: None)
    assert "self-check disagrees" in first_use()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable driver")
def test_without_a_driver_there_are_no_cuda_kernels():
    with pytest.raises(loader.UnavailableError, match=r"driver|do not run"):
        backends.open_native(torch.device("cuda", 0))


def test_a_capture_without_warm_up_is_refused(monkeypatch):
    monkeypatch.setattr(noise, "_replay_counters", {})
    monkeypatch.setattr(noise, "is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="warm-up"):
        actnn.quantize(torch.randn(9), 4)


@pytest.mark.slow
def test_the_diagnostics_name_versions_and_back_ends():
    text = subprocess.run([sys.executable, "-m", "actnn"], capture_output=True, text=True).stdout
    assert torch.__version__ in text
    assert "cpu: native kernels" in text
    assert "cuda" in text


def test_the_diagnostics_have_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert capsys.readouterr().out.startswith("usage: python -m actnn")


@pytest.mark.slow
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
    for header in (*build.SOURCES.glob("*.h"), *build.SOURCES.glob("cuda/*")):  # NVRTC reads them
        assert (target / header.relative_to(request.config.rootpath)).exists()
