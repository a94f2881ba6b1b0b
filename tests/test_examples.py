"""Each example runs as it is, learns, and holds less."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from actnn.cpp_extension import build

pytestmark = pytest.mark.cpu
EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def check(output, loss_falls_to, saves):
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < loss_falls_to * losses[0]
    assert float(re.search(r"\(([\d.]+)x less\)", output)[1]) > saves


@pytest.mark.slow
def test_the_demo_learns_where_plain_training_does_not_fit():
    pytest.importorskip("sklearn")
    output = build.run([sys.executable, EXAMPLES / "digits.py", "--epochs=2"])  # it sets limits
    assert re.search(r"plain +\d+ MiB +out of memory", output)
    (rival, _), (peak, accuracy) = re.findall(r"(\d+) MiB +[\d.]+ s +([\d.]+)%", output)
    assert float(peak) <= 18 < float(rival)
    assert float(accuracy) > 90


@pytest.mark.parametrize("options", [[], ["--checkpointing"]])
def test_lora(options, run, tmp_path):
    pytest.importorskip("peft")
    import transformers

    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=384, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    check(run("lora.py", f"--model={tmp_path}", "--steps=8", *options), 0.99, 3)


def test_graph(run):
    pytest.importorskip("torch_geometric")
    pytest.importorskip("sklearn")
    output = run("graph.py", "--steps=15")
    check(output, 0.2, 6)
    assert float(re.search(r"other nodes: ([\d.]+)%", output)[1]) > 85


def test_budget(run):
    output = run("budget.py", "--steps=16")
    check(output, 0.8, 8)
    peaks = [float(each) for each in re.findall(r"([\d.]+) MiB in place", output)]
    assert 1.5 < max(peaks) <= 2


def test_custom_operator(run):
    output = run("custom_operator.py", "--steps=40")
    check(output, 0.8, 5)
    assert re.search(r"Sine +2048x128 +packed", output)


@pytest.mark.slow
def test_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    check(build.run([*torchrun, EXAMPLES / "distributed.py", "--steps=6", "--fsdp"]), 0.7, 6)
