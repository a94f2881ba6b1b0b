"""The experiments run at their smallest, and the manual shows what they have measured."""

import json
import sys
from functools import partial
from pathlib import Path

import full_size
import largest_batch
import loading
import methods
import publish
import pytest
import torch
import training_step
from cost_model import CostModel
from measuring import RESULTS, SCRATCH, step_memory

from actnn.plan import hardware
from actnn.plan.hardware import Hardware
from actnn.runtime import bus

pytestmark = pytest.mark.cpu
ROOT, CPU = Path(__file__).parent.parent, torch.device("cpu")
OWN = """
import torch
from torch import nn

def make(batch=256):
    blocks = [nn.TransformerEncoderLayer(32, 2, 128, 0.0, batch_first=True) for _ in range(3)]
    return nn.Sequential(*blocks), lambda model: model(torch.randn(batch, 16, 32)).sum()
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(OWN)
    return f"{tmp_path / 'own.py'}:make"


def test_the_users_model_is_measured_resumed_and_drawn(own, tmp_path, monkeypatch):
    path, names = tmp_path / "results.json", ["plain", "selective", "checkpoint", "actnn-2"]
    options = [
        "--set",
        "batch=32",
        "--methods",
        *names,
        "--rounds=2",
        "--dtypes=float32",
        f"--output={path}",
    ]
    monkeypatch.setattr(sys, "argv", ["training_step.py", own, *options])
    monkeypatch.setattr(training_step, "keep_freed_memory", lambda: None)
    training_step.main()
    record = json.loads(first := path.read_text())
    (found,) = record["results"]
    held = [found["methods"][name]["held_mib"] for name in names]
    assert held[0] > held[1] > held[2]
    assert held[0] > 8 * held[3]
    assert (found["shape"], record["torch"]) == ({"batch": 32}, torch.__version__)
    training_step.main()
    assert path.read_text() == first
    (axes,) = pytest.importorskip("plots").draw(path, tmp_path / "picture.png").axes
    points = [tuple(bar[0].get_xydata()[0]) for bar in axes.containers]
    assert points == [(row["ratio"], row["peak_mib"]) for row in found["methods"].values()]


@pytest.mark.parametrize(
    ("name", "library", "changes", "blocks"),
    [
        ("torchvision:resnet18", "torchvision", {"side": 32}, 8),
        ("timm:test_vit", "timm", {"batch": 1}, 6),
        ("llama-deep", "torch", {}, 4),
        ("llama3-8b", "torch", {}, 1),
    ],
)
def test_models_by_name(name, library, changes, blocks):
    pytest.importorskip(library)
    model, loss = loading.load(name, "tiny", CPU, torch.float32, **changes)
    assert len(list(methods.blocks_of(model))) == blocks
    assert loss(model).isfinite()


@pytest.mark.parametrize("kind", ["gpt2", "bert", "vit"])
def test_a_hugging_face_folder(kind, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    pytest.importorskip("transformers").AutoConfig.for_model(kind, **sizes).save_pretrained(
        tmp_path
    )
    model, loss = loading.load(f"hf:{tmp_path}", "tiny", CPU, torch.float32, batch=1, length=8)
    assert len(list(methods.blocks_of(model))) == 2
    assert loss(model).isfinite()


def test_a_wrong_name_says_what_is_known(own):
    for name, changes, words in [
        ("resnet", {}, "none of resnet50, vit"),
        (own + "r", {}, "no function 'maker'"),
        (own, {"depth": 2}, r"takes \['batch'\]"),
    ]:
        with pytest.raises(SystemExit, match=words):
            loading.load(name, "tiny", CPU, torch.float32, **changes)


def test_the_peak_counts_all_but_scratch():
    weight = torch.ones(1, requires_grad=True)

    def forward():
        with torch.profiler.record_function(SCRATCH):
            result = torch.empty(10**6)[:1000].clone()
        torch.empty(2000)
        del result
        return weight.sum()

    assert step_memory(forward).peak == 12_000


@pytest.mark.parametrize("most", [0, 1, 7, 1000])
def test_the_search_for_the_largest_batch(most):
    assert 0.95 * most <= largest_batch.largest(lambda batch: batch <= most, 8) <= most


def test_the_cost_model_counts_products_bytes_and_the_peak():
    a, b = torch.ones(100, 200), torch.ones(200, 300)
    with CostModel(Hardware(1e6, 1e6, 0, 0, 0)) as cost:
        (a @ b).T.relu().sum()
    assert (cost.peak, cost.launches) == (2 * 120_000, 3)
    assert cost.seconds == pytest.approx(12 + 0.24 + 0.120004)


@pytest.mark.slow
def test_a_modelled_budget_is_kept_and_costs_less_than_offloaded_checkpoints():
    with loading.without_memory("llama3-8b", "large", depth=6) as workload:
        step = partial(full_size.modelled_step, workload, "h100")
        rival = step(full_size.OFFLOADED)
        ours = step(full_size.PACKED_OFFLOADED, rival["peak"])
        assert ours["peak"] <= rival["peak"] < step(full_size.CHUNKED)["peak"]
    assert ours["seconds"] < rival["seconds"]


def test_the_cost_model_waits_for_the_bus():
    x = torch.ones(1000)
    with CostModel(Hardware(1e9, 1e9, 0, 0, 1e3)) as cost:
        bus.to_device(bus.to_host(x), CPU).neg()
    assert (cost.seconds, cost.bytes_sent) == (pytest.approx(8, 1e-3), 4000)


def test_the_manuals_tables_are_those_of_the_results():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    page = "".join(each.read_text("utf-8") for each in pages)
    assert page.count(".json -->") == len({*RESULTS.glob("*.json")} - {RESULTS / "gpu_check.json"})
    assert publish.with_tables(page, RESULTS) == page


def test_a_gpu_check_feeds_the_headline_and_the_preset(tmp_path):
    run = json.loads((RESULTS / "full_size.json").read_text())["results"][0]
    rates = Hardware(2e12, 5e14, 2e-6, 7e-6, 4e10)
    results = {"self_check": {"hardware": "NVIDIA A10"}, "rates": rates._asdict(), "llama": run}
    stages = {name: {"status": "passed", "result": x} for name, x in results.items()}
    (tmp_path / "gpu_check.json").write_text(json.dumps({"stages": stages}))
    page = publish.with_tables("<!-- headline -->\n\n", tmp_path)
    assert "measured on NVIDIA A10" in page
    assert "| Llama 3 8B" in page
    source, module = Path(hardware.__file__).read_text(), {}
    exec(publish.with_preset(source, stages), module)
    assert module["PRESETS"] == hardware.PRESETS | {"a10": rates}
