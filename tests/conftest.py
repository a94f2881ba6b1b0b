import gc
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import mock_driver
import pytest
import torch
from emulation import Emulator
from hypothesis import HealthCheck, settings

from actnn.codec import backends, layout, reference
from actnn.codec.native import Cpu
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
    parser.addoption("--libraries", type=Path, help="a folder with another CPU library")


def pytest_configure():
    if mock_driver.is_preloaded():
        mock_driver.install()


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    turns = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if turns[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            turns[item.function] += 1
    for item in items if mock_driver.is_preloaded() else ():
        if any(word in item.name for word in mock_driver.LACKING):
            item.add_marker(pytest.mark.skip("the mock runtime cannot run it"))


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        on_cpu = metafunc.config.getoption("device") == "cpu"
        names = ["reference", "native", *(["portable", "AVX2", "emulated"] if on_cpu else [])]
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
def emulator(tmp_path_factory):
    shared = tmp_path_factory.getbasetemp()
    # The workers of one run share what they compile.
    return Emulator((shared.parent if shared.name.startswith("popen") else shared) / "emulated")


@pytest.fixture
def backend(request, device, monkeypatch):
    """Makes one back end serve the device, behind the real operators."""
    if request.param == "reference":
        chosen = reference
        monkeypatch.setattr(layout, "CPU_CHUNK", 2048)
        monkeypatch.setattr(layout, "ACCELERATOR_CHUNK", 2048)
    elif request.param == "emulated":
        chosen = request.getfixturevalue("emulator").backend(monkeypatch)
    elif device.type == "cpu":
        library = loader.load(request.config.getoption("libraries") or build.SOURCES)
        chosen = Cpu(library) if request.param == "native" else Cpu(library, request.param)
    else:
        chosen = backends.backend_for(device)
        assert chosen is not reference
    monkeypatch.setitem(backends._chosen, device, chosen)
    return chosen


@pytest.fixture(params=[False, True], ids=["eager", "traced"])
def traced(request):
    """Whether a function runs operator by operator, or as a block."""
    return request.param


@pytest.fixture
def counter():
    """A back end for a fresh Dynamo, which counts its compilations and builds no code."""
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.fixture
def inductor():
    """Spares it trying out each instruction set in a process of its own."""
    from torch._inductor import config

    with config.patch({"cpp.vec_isa_ok": True, "compile_threads": 1}):
        yield


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    """The folder of a tiny Llama and its tokenizer."""
    for library in ("trl", "peft", "bitsandbytes"):
        pytest.importorskip(library)
    import transformers

    folder = tmp_path_factory.mktemp("llama")
    transformers.ByT5Tokenizer().save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=384, num_hidden_layers=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tiny_slices(monkeypatch):
    """Makes a loss run in slices even on the small tensors of the tests."""
    monkeypatch.setattr(hardware.Hardware, "slice_bytes", 4096)
