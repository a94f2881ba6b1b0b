"""`offload=True`. Without a GPU, a host that scrambles what it holds stands in for the real one."""

import weakref
from collections import Counter, defaultdict

import pytest
import torch
from checking import check, decibels
from operator_cases import CASES
from small_models import ConvNet, Transformer, gradients, memory, twins, whole_gradient
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import actnn
from actnn.run.nodes import tensors_in
from actnn.run.replay.calls import written_by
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


class Clocks(TorchDispatchMode):
    """Vector clocks of the streams. It finds races, even where all work is done at once."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.clocks, self.races, self.moved = defaultdict(Counter), [], Counter()
        self.touched = []  # addresses, stream, its time, and whether it was a write
        self.ahead = 0  # copies that were started before the one before them was read
        self._unread = set()
        record, wait = torch.cuda.Event.record, torch.cuda.Event.wait

        def recording(event, stream):
            event.clock = self.clocks[stream.cuda_stream].copy()
            record(event, stream)

        def waiting(event, stream):
            self.clocks[stream.cuda_stream] |= getattr(event, "clock", Counter())
            wait(event, stream)

        monkeypatch.setattr(torch.cuda.Event, "record", recording)
        monkeypatch.setattr(torch.cuda.Event, "wait", waiting)

    def touch(self, x, stream, writes):
        low, clock = x.data_ptr(), self.clocks[stream]
        for start, stop, other, time, wrote in self.touched:
            if start < low + x.nbytes and low < stop and (writes or wrote) and clock[other] < time:
                self.races.append((x.shape, writes))
        self.touched.append((low, low + x.nbytes, stream, clock[stream], writes))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out, stream = func(*args, **kwargs or {}), torch.cuda.current_stream().cuda_stream
        if func.is_view or "empty" in func.__name__:
            return out
        self.clocks[stream][stream] += 1
        written = written_by(func, args, kwargs or {})
        for x in tensors_in([args, out]):
            if x.is_cuda and x.is_contiguous():
                self.touch(x, stream, any(x is y for y in (*written, out)))
                self._unread.discard(x.data_ptr())
        if func is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            self.moved[args[0].device.type, stream != 0] += args[0].nbytes
            if args[0].is_cuda:
                self.ahead += bool(self._unread)
                self._unread.add(args[0].data_ptr())
        return out


@pytest.mark.parametrize("is_partial", [False, True])
def test_copies_run_beside_the_computation_once_and_in_order(is_partial, device, monkeypatch):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    (_, model), batch = twins(offload=True), Transformer.batch(0)
    actnn.compressor_of(model).freeze()
    gradients(model, batch)
    with Clocks(monkeypatch) as clocks:
        for _ in range(2):  # the second reuses the memory of the first
            model(batch).backward(inputs=[model.blocks[1].out.weight] if is_partial else None)
    assert clocks.races == []
    assert clocks.moved.keys() == {("cpu", True), ("cuda", True)}
    assert (clocks.moved["cuda", True] == clocks.moved["cpu", True]) != is_partial
    assert clocks.ahead > 10
