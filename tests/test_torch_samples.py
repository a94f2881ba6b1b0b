"""A seeded part of PyTorch's own samples. `experiments/torch_samples.py` runs them all."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu
SCRIPT = Path(__file__).parent.parent / "experiments/torch_samples.py"


@pytest.mark.slow
def test_pytorchs_own_samples_agree_at_8_bits():
    # A process of its own: importing the samples freezes torch's flags and seeds its generators.
    command = [sys.executable, SCRIPT, "--subjects=24", "--samples=1", "--seed=0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for kind, share in (("with a rule", 0.4), ("chained", 0.8)):
        counts = re.search(rf"{kind}: (\d+) run, (\d+) compressed", done.stdout)
        assert int(counts[2]) > share * int(counts[1]), done.stdout
