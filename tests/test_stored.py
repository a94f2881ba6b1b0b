"""What earlier releases have stored opens, whole, and trains on."""

from pathlib import Path

import pytest
import torch
from checking import decibels

import actnn

DATA = Path(__file__).parent / "data"
NAMES = ["default", "bits", "peak", "activation", "lazy"]
pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:a step took")]


def gradient(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_model_of_version_2(name):
    model, x = torch.load(DATA / "models_a9378b9.pt", weights_only=False)[name], torch.randn(256, 8)
    steps = actnn.compressor_of(model).state_dict()["steps"]
    found = [gradient(model, x) for _ in range(3)][-1]
    report = actnn.report(model)
    assert report.step >= steps > 0
    assert 0 < report.bytes_after <= report.bytes_before
    assert name != "peak" or report.peak_budget
    assert decibels(found, gradient(actnn.remove(model), x)) > 10


@pytest.mark.parametrize("name", NAMES)
def test_a_state_of_version_1(name):
    state = torch.load(DATA / "compressors_a9378b9.pt", weights_only=False)[name]
    model = torch.load(DATA / "models_a9378b9.pt", weights_only=False)[name]
    actnn.compressor_of(model).load_state_dict(state)
    opened = actnn.compressor_of(model).state_dict()
    assert (state["version"], opened["version"]) == (1, 2)
    assert all(
        opened[key] == state[key]
        for key in ("seed", "steps", "schedule", "tensors", "sizes", "spread")
    )
    assert gradient(model, torch.randn(256, 8)).isfinite().all()
