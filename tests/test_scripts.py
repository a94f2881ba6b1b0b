"""The demo, the GPU check and the manual's code run as they are."""

import json
import re
import subprocess
import sys
from pathlib import Path

import gpu_check
import pytest
import torch
from architectures import ARCHITECTURES

import actnn

pytestmark = pytest.mark.cpu
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDE = ROOT / "docs/guide.md"


# These share a process here, which saves importing torch for each.
STAGES = [x for x in gpu_check.STAGES if x not in ("self_check", "tests")]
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
    command = [sys.executable, "-c", IN_TURN, *STAGES]
    printed = subprocess.check_output(command, cwd=ROOT / "experiments", text=True).splitlines()
    found = {key: x for line in printed if line[0] == "{" for key, x in json.loads(line).items()}
    assert found["actnn"]["held_mib"] < found["plain"]["held_mib"]
    assert found["packed"] is found["exact"] is True
    assert found["rows"][0]["peak"] > found["rows"][1]["peak"]


def code_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [x for x in PAGES if code_in(x) and x != GUIDE], ids=lambda x: x.name
)
def test_the_code_in_the_manual_runs(page, capsys):
    exec("\n".join(code_in(page)), {"__name__": "__main__"})
    assert re.search("Held for backward|packed with", capsys.readouterr().out)


def given_to(recipe, folder):
    """What a recipe of the guide takes from its reader."""
    import datasets
    import transformers

    tokens = torch.randint(3, 384, (8, 64))
    names = {"name": folder, "tokens": tokens, "loader": torch.utils.data.DataLoader(tokens, 4)}
    names["dataset"] = datasets.Dataset.from_dict(dict.fromkeys(("input_ids", "labels"), tokens))
    names["model"] = model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    if "lightning" in recipe:

        class Module(pytest.importorskip("lightning").LightningModule):
            def training_step(self, tokens):
                return self.model(tokens, labels=tokens).loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        names["module"] = Module()
        names["module"].model = model
    if "unet" in recipe:
        pytest.importorskip("diffusers")
        unet, (images, timesteps) = ARCHITECTURES["Diffusion U-Net"]()
        names |= {"unet": unet, "noisy_images": images, "noise": images, "timesteps": timesteps}
    return names


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", range(len(code_in(GUIDE))))
def test_the_guides_recipes_run(number, language_model, tmp_path, monkeypatch, request):
    recipe = code_in(GUIDE)[number]
    monkeypatch.chdir(tmp_path)
    if "fully_shard" in recipe:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
        )
        request.addfinalizer(torch.distributed.destroy_process_group)
    exec(recipe, names := given_to(recipe, language_model))
    assert actnn.report(names.get("unet") or names["model"]).bytes_before > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^:)#]*)#?([^:)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
