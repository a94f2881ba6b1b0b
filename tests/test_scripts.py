"""The demo, the GPU check and the manual's code run as they are."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from actnn.cpp_extension import build

pytestmark = pytest.mark.cpu
ROOT = Path(__file__).parent.parent
PAGES = "guide", "controller", "quantize", "custom-rules", "migrating"


def test_the_demo_learns_in_less_memory():
    pytest.importorskip("sklearn")
    output = build.run([sys.executable, ROOT / "examples/digits.py", "--epochs=3"])
    (plain, _), (compressed, accuracy) = re.findall(r"([\d.]+) MiB +[\d.]+ s +([\d.]+)%", output)
    assert float(plain) > 10 * float(compressed)
    assert float(accuracy) > 90


def test_the_gpu_check_runs_small_on_the_cpu(tmp_path):
    path = tmp_path / "result.json"
    # The build would replace the libraries that this process has loaded.
    options = ["--device=cpu", "--small", f"--output={path}", "--skip=build"]
    done = subprocess.run([sys.executable, ROOT / "experiments/gpu_check.py", *options])
    stages = json.loads(path.read_text())["stages"]
    assert {name: each for name, each in stages.items() if each["status"] != "passed"} == {
        "build": {"status": "skipped"}
    }
    assert done.returncode == 0
    assert (
        stages["llama"]["result"]["4 bits"]["held_mib"]
        < stages["llama"]["result"]["plain"]["held_mib"]
    )


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    assert "packed" in build.run([sys.executable, "-c", "\n".join(blocks)])
