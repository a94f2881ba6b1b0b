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


# These share a process here, which saves importing torch for each.
STAGES = "bandwidth resnet50 llama huge_tensor no_synchronisation streams_and_graphs sanitizer"
IN_TURN = """
import sys, gpu_stages
for stage in sys.argv[1:]:
    sys.argv[1:] = stage, "cpu", "--small"
    gpu_stages.main()
"""


def test_the_gpu_check_runs_small_on_the_cpu(tmp_path):
    path = tmp_path / "result.json"
    # The build would replace the libraries that this process has loaded.
    options = ["--device=cpu", "--small", f"--output={path}", "--skip", "build", *STAGES.split()]
    done = subprocess.run([sys.executable, ROOT / "experiments/gpu_check.py", *options])
    stages = json.loads(path.read_text())["stages"]
    ran = {name: each["status"] for name, each in stages.items() if each["status"] != "skipped"}
    assert ran == {"self_check": "passed", "tests": "passed"}
    assert done.returncode == 0


def test_the_gpu_checks_other_stages():
    command = [sys.executable, "-c", IN_TURN, *STAGES.split()]
    printed = subprocess.check_output(command, cwd=ROOT / "experiments", text=True).splitlines()
    lines = [line for line in printed if line.startswith("{")]
    results = dict(zip(STAGES.split(), map(json.loads, lines), strict=True))
    for model in ("resnet50", "llama"):
        assert results[model]["actnn-4"]["held_mib"] < results[model]["plain"]["held_mib"]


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
