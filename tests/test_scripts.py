"""The demo, the GPU check and the manual's code run as they are."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_gpu_check_runs_small_on_the_cpu(tmp_path):
    path = tmp_path / "result.json"
    # The build would replace the libraries that this process has loaded.
    # ResNet-50's stage is the Llama's with another model.
    options = ["--device=cpu", "--small", f"--output={path}", "--skip", "build", "resnet50"]
    done = subprocess.run([sys.executable, ROOT / "experiments/gpu_check.py", *options])
    stages = json.loads(path.read_text())["stages"]
    assert {name: each for name, each in stages.items() if each["status"] != "passed"} == {
        "build": {"status": "skipped"},
        "resnet50": {"status": "skipped"},
    }
    assert done.returncode == 0
    assert (
        stages["llama"]["result"]["actnn-4"]["held_mib"]
        < stages["llama"]["result"]["plain"]["held_mib"]
    )


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch, capsys):
    if ".plot(" in code_in(page):
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    exec(code_in(page), {"__name__": "__main__"})
    assert "packed" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^:)#]*)#?([^:)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
