import gc
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from emulation import build_emulated
from hypothesis import HealthCheck, settings

from actnn.codec import backends, layout, reference
from actnn.codec.format import format_for
from actnn.codec.native import Native
from actnn.cpp_extension import build, loader
from actnn.plan import hardware

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests make their tensors")
    parser.addoption("--libraries", type=Path, help="a folder with CPU and emulated libraries")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        on_cpu = metafunc.config.getoption("device") == "cpu"
        names = ["reference", "native", *(["portable", "emulated"] if on_cpu else [])]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Or every full collection would walk through all that the libraries have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def device(request):
    name = "cpu" if request.node.get_closest_marker("cpu") else request.config.getoption("device")
    torch.manual_seed(0)
    # TF32 would round the exact gradients that the tests compare with.
    with (
        nullcontext() if name == "cpu" else torch.device(name),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        yield torch.empty(0).device


@pytest.fixture(scope="session")
def emulated_folder(request, tmp_path_factory):
    prebuilt = request.config.getoption("libraries")
    return prebuilt or build_emulated(tmp_path_factory.mktemp("emulated"))


@pytest.fixture
def backend(request, device, monkeypatch):
    """Makes one back end serve the device, behind the real operators."""
    if request.param == "reference":
        chosen = reference
        monkeypatch.setattr(layout, "CPU_CHUNK", 2048)
        monkeypatch.setattr(layout, "ACCELERATOR_CHUNK", 2048)
    elif request.param == "emulated":
        chosen = Native(loader.load("cuda", request.getfixturevalue("emulated_folder")), device)
    else:
        prebuilt = device.type == "cpu" and request.config.getoption("libraries")
        library = loader.load(device.type, prebuilt or build.SOURCES)
        chosen = Native(library, device, portable=request.param == "portable")
    monkeypatch.setitem(backends._chosen, device, chosen)
    format_for.cache_clear()  # a format remembers its kernels
    yield chosen
    format_for.cache_clear()


@pytest.fixture
def tiny_slices(monkeypatch):
    """Makes backward run in slices even on the small tensors of the tests."""
    monkeypatch.setattr(hardware.Hardware, "slice_bytes", 4096)
