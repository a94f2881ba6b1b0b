"""What only shows on CUDA: waits for the device, other devices and other streams."""

import pytest
import torch
from checking import decibels
from small_models import ConvNet, Transformer, gradients, settled, whole_gradient

import actnn
from actnn.codec import backends
from actnn.codec.programs.program import program_for


@pytest.fixture(autouse=True)
def on_cuda(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")


@pytest.mark.parametrize("kind", [Transformer, ConvNet])
def test_a_step_that_is_not_measured_never_waits(kind):
    model = settled(kind(), 18)
    batches = [model.batch(number) for number in range(3)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            gradients(model, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert actnn.report(model).average_bits < 8


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", [Transformer, ConvNet])
def test_the_second_device_works_while_the_first_is_current(kind):
    with torch.device("cuda:1"):
        model = kind()
        batch = model.batch(0)
        exact = whole_gradient(model, batch)
        actnn.compressor_of(actnn.compress(model, bits=8, adaptive=False)).freeze()
        found = whole_gradient(model, batch)
    assert (torch.cuda.current_device(), found.device.index) == (0, 1)
    assert 25 < decibels(found, exact) < 90


def test_a_kernel_can_be_checked_in_sync_debug_mode(device):
    backends.backend_for(device).generated.clear()
    program_for.cache_clear()
    x = torch.randn(4096)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actnn.quantize(x, 4)
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(kernels := backends.backend_for(device).generated.values())
    assert kernels


def test_no_shortcut_leads_to_another_stream():
    x, side = torch.randn(64, 64, requires_grad=True), torch.cuda.Stream()
    with actnn.Compressor(bits=8, adaptive=False) as compressor:
        compressor.freeze()
        gate, up = torch.nn.functional.silu(x * 1), x + 1
        node, seen = gate.grad_fn, []
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            out = gate * up
        torch.cuda.current_stream().wait_stream(side)
        del gate
    node.register_prehook(seen.extend)
    out.sum().backward()
    assert seen[0] is not None
