"""A private symbol that torch lacks switches off only its own feature, with a warning."""

import json
import os
import sys

import pytest

from actnn.cpp_extension import build

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")]

# One import of torch, then a child for each symbol, which lacks it while it imports actnn.
SCRIPT = """
import functools, json, os, sys, warnings
import torch, torch._dynamo, torch._functorch.aot_autograd
from torch import nn

def trial(path):
    *owner, name = path.split(".")
    owner = functools.reduce(getattr, owner, torch)
    found = getattr(owner, name)
    delattr(owner, name)
    import actnn
    if "aot_" not in name:  # which is looked for at first use
        setattr(owner, name, found)
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(256, 64)
    exact = torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actnn.compress(model, bits=8)
        for _ in range(4):
            model(x.roll(1, 1).mul_(x[0])).square().sum().backward()
        lossy = torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]
    report = actnn.report(model)
    return {
        "error": float((lossy - exact).norm() / exact.norm()),
        "packs": report.average_bits is not None,
        "measures": report.noise is not None,
        "warnings": [str(each.message) for each in caught if "lacks" in str(each.message)],
    }

for path in sys.argv[1:]:
    if not os.fork():
        print("result", json.dumps(trial(path)), flush=True)
        os._exit(0)
    os.wait()
"""
# Whether it still packs, and still measures.
EXPECTED = {
    "_C._autograd._get_sequence_nr": (False, False),
    "_C._autograd._top_saved_tensors_default_hooks": (False, False),
    "_C._current_autograd_node": (True, False),
    "_C._autograd._get_current_graph_task_keep_graph": (True, True),
    "_C._autograd._pop_saved_tensors_default_hooks": (False, False),
    "_C._len_torch_dispatch_stack": (True, True),
    "_C._dynamo.eval_frame._FrameAction": (True, True),
    "_functorch.aot_autograd.aot_export_joint_with_descriptors": (True, True),
}


@pytest.mark.slow
def test_each_is_probed_on_its_own():
    lines = build.run([sys.executable, "-c", SCRIPT, *EXPECTED]).splitlines()
    results = [json.loads(line[7:]) for line in lines if line.startswith("result ")]
    assert len(results) == len(EXPECTED), "\n".join(lines)
    for (path, expected), result in zip(EXPECTED.items(), results, strict=True):
        assert (result["packs"], result["measures"]) == expected, path
        assert result["error"] < 0.02
        assert [f"torch.{path}," in each for each in result["warnings"]] == [True]
