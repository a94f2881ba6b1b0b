"""Each example runs as it is, learns, and holds less."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from checking import needs

from actnn.cpp_extension import build
from actnn.options import bytes_in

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
    losses = [float(each) for each in re.findall(r"loss(?:': '?| )([\d.]+)", output)]
    assert losses[-1] < loss_falls_to * losses[0]
    sizes = re.search(r"Held for backward: (.*), where PyTorch holds (\S+ \w+)", output).groups()
    assert bytes_in(sizes[1]) > saves * bytes_in(sizes[0])


@pytest.mark.slow
def test_the_demo_learns_where_plain_training_does_not_fit():
    pytest.importorskip("sklearn")
    output = build.run([sys.executable, EXAMPLES / "digits.py", "--epochs=2"])  # it sets limits
    assert re.search(r"plain +\d+ MiB +out of memory", output)
    (rival, _), (peak, accuracy) = re.findall(r"(\d+) MiB +[\d.]+ s +([\d.]+)%", output)
    assert float(peak) <= 18 < float(rival)
    assert float(accuracy) > 90


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", ["lora.py", "with_trainer.py", "with_trl.py"])
def test_a_language_model_under_a_budget(script, run, language_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run(script, f"--model={language_model}", "--steps=20", "--budget=6MiB")
    check(output, 0.99, 1.2)
    assert int(re.search(r"(\d+)% of the budget", output)[1]) <= 102


@pytest.mark.slow
def test_graph(run):
    needs("torch_geometric")
    pytest.importorskip("sklearn")
    output = run("graph.py", "--steps=15")
    check(output, 0.2, 6)
    assert float(re.search(r"other nodes: ([\d.]+)%", output)[1]) > 85


def test_custom_operator(run):
    output = run("custom_operator.py", "--steps=40")
    check(output, 0.8, 5)
    assert "fine" in output


@pytest.mark.slow
def test_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    check(build.run([*torchrun, EXAMPLES / "distributed.py", "--steps=6", "--fsdp"]), 0.7, 6)
