"""The demo, the GPU check and the manual's code run as they are."""

import json
import re
import subprocess
import sys
from pathlib import Path

import gpu_check
import pytest

pytestmark = pytest.mark.cpu
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


# These share a process here, which saves importing torch for each.
STAGES = "bandwidth llama vit_autocast resnet50_channels_last huge_tensor no_synchronisation"
STAGES += " streams_and_graphs sanitizer"
IN_TURN = """
import sys, gpu_stages, methods
methods.Method.steps_to_settle = 2
for stage in sys.argv[1:]:
    sys.argv[1:] = stage, "cpu", "--small"
    gpu_stages.main()
"""


@pytest.mark.slow
def test_the_gpu_check_runs_small_on_the_cpu_and_goes_on_where_it_was(tmp_path):
    path, passed = tmp_path / "result.json", {"status": "passed"}
    earlier = dict.fromkeys(gpu_check.STAGES.keys() - {"self_check", "tests"}, passed)
    path.write_text(json.dumps({"device": "cpu", "small": True, "stages": earlier}))
    options = ["--device=cpu", "--small", f"--output={path}"]
    done = subprocess.run([sys.executable, ROOT / "experiments/gpu_check.py", *options])
    stages = json.loads(path.read_text())["stages"]
    assert earlier.items() < stages.items()
    assert stages["self_check"]["result"]["kernels"]
    assert " passed" in stages["tests"]["result"]["test_packed.py"][0]
    assert done.returncode == 0


def test_a_stage_that_is_cut_off_keeps_what_it_has_found():
    script = "import time; print('{\"first\": 1}\\nwaiting', flush=True); time.sleep(60)"
    record = gpu_check.run_stage([sys.executable, "-c", script], 1.5)
    assert record.items() >= {"status": "timed out", "output": "waiting"}.items()
    assert record["result"] == {"first": 1}


@pytest.mark.slow
def test_the_gpu_checks_other_stages():
    command = [sys.executable, "-c", IN_TURN, *STAGES.split()]
    printed = subprocess.check_output(command, cwd=ROOT / "experiments", text=True).splitlines()
    found = [json.loads(line) for line in printed if line.startswith('{"actnn')]
    assert len(found) == 6
    for ((name, rows),) in map(dict.items, found):
        assert rows[name]["held_mib"] < rows["plain"]["held_mib"]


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
