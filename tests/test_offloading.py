"""`offload=True`. Without a GPU, a host that scrambles what it holds stands in for the real one."""

import weakref

import pytest
import torch
from checking import check, decibels
from operator_cases import CASES
from small_models import ConvNet, Transformer, gradients, memory, twins, whole_gradient
from torch.utils.checkpoint import checkpoint

import actnn
from actnn.saved import offloading


@pytest.fixture(autouse=True)
def moves(device, monkeypatch):
    """The bytes that have gone to the host."""
    sizes, to_host, to_device = [], offloading.to_host, offloading.to_device

    scrambled = weakref.WeakSet()

    def away(x):
        sizes.append(x.nbytes)
        moved = to_host(x.flip(0) if x.is_cpu else x)
        scrambled.update([moved.untyped_storage()] * x.is_cpu)
        return moved

    def back(x, home):
        moved = to_device(x.flip(0) if x.untyped_storage() in scrambled else x, home)
        return moved

    monkeypatch.setattr(offloading, "is_worthwhile", lambda x: True)
    monkeypatch.setattr(offloading, "to_host", away)
    monkeypatch.setattr(offloading, "to_device", back)
    return sizes


@pytest.mark.parametrize("kind", [Transformer, ConvNet])
@pytest.mark.parametrize("options", [{"max_noise": 1e-7}, {"activation_budget": 400_000}])
@pytest.mark.usefixtures("tiny_slices")
def test_the_gradients_are_those_without_it(kind, options, moves):
    plain, staying = twins(kind, **options)
    leaving = actnn.compress(plain, offload=True, **options)
    for number in range(5):
        batch = kind.batch(number)
        assert torch.equal(whole_gradient(leaving, batch), whole_gradient(staying, batch))
    moves.clear()
    leaving(batch)
    assert sum(moves) > 0.6 * actnn.report(leaving).bytes_after


@pytest.mark.parametrize("name", [n for n in CASES if "by hand" in n or "concat" in n])
def test_what_is_released_late_or_stored_in_parts_comes_back(name):
    case = CASES[name]
    check(case.function, *case.inputs(), floor=case.floor, kept=case.kept, offload=True)


def test_with_packed_checkpoints(moves):
    plain, ours = twins(offload=True, pack_checkpoints=True)
    ours.call = lambda block, x: checkpoint(block, x, use_reentrant=False)
    batch = plain.batch(0)
    assert decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) > 36
    assert len(moves) >= 3


@pytest.mark.parametrize("offload", [False, True])
def test_with_save_on_cpu(offload):
    (plain, ours), batch = twins(offload=offload), Transformer.batch(0)
    # Unpinned, it reads them at once. It makes its copies on the default device.
    with torch.autograd.graph.save_on_cpu(pin_memory=batch.is_cuda), torch.device("cpu"):
        found, (before, after) = (
            whole_gradient(ours, batch),
            (memory(m, batch) for m in (plain, ours)),
        )
    assert decibels(found, whole_gradient(plain, batch)) > 36
    assert after.held <= before.held / 4 or not batch.is_cpu


def test_in_compiled_code(moves):
    (plain, ours), batch = twins(ConvNet, offload=True), ConvNet.batch(0)
    ours.compile(backend="aot_eager", fullgraph=True)
    for _ in range(3):
        moves.clear()
        assert decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) > 36
    assert len(moves) == 5


def test_the_device_holds_less(device):
    if device.type == "cpu":
        pytest.skip("needs a GPU")
    (plain, staying), batch = twins(bits=8), Transformer.batch(0, 64)
    leaving = actnn.compress(plain, bits=8, offload=True)
    for model in (staying, leaving):
        gradients(model, batch)
    assert memory(leaving, batch).held < memory(staying, batch).held / 4
