"""DDP and FSDP2 under the controller, in two gloo processes on this machine."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from checking import decibels
from measuring import step_memory
from small_models import Transformer, gradients, ran_traced
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import actnn

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(not dist.is_available(), reason="needs gloo")]


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


offloaded = partial(sharded, offload_policy=CPUOffloadPolicy(pin_memory=False))


def whole_gradient(model, batch):
    found = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in gradients(model, batch)]
    return torch.cat([x.flatten() for x in found])


def check_engine(rank, wrap, compress_first):
    torch.manual_seed(0)
    model = Transformer(depth=2)
    plain, options = wrap(copy.deepcopy(model)), {"max_noise": 1e-3}
    ours = (
        wrap(actnn.compress(model, **options))
        if compress_first
        else actnn.compress(wrap(model), **options)
    )
    for number in range(6):  # the ranks' shapes differ, and so may their widths
        batch = Transformer.batch(2 * number + rank, 8, 64 + 16 * rank)
        found = whole_gradient(ours, batch)
    assert 27 < decibels(found, whole_gradient(plain, batch)) < 60
    assert actnn.report(ours).noise < 1e-3
    assert all(row["shape"][0] != 64 for row in actnn.report(ours).rows if row["kept"] == "packed")
    before, after = (step_memory(lambda m=m: m(batch)).held for m in (plain, ours))
    assert 4 * after < before


def check_compiled(rank, wrap):
    torch.manual_seed(0)
    model = Transformer(depth=1)
    plain = wrap(copy.deepcopy(model))
    actnn.compress(model, bits=8, adaptive=False)
    if wrap is sharded:
        model.blocks[0].compile(backend="aot_eager")
    ours = wrap(model) if wrap is sharded else torch.compile(wrap(model), backend="aot_eager")
    batch = Transformer.batch(rank, 16, 64)
    for _ in range(3):
        assert 36 < decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) < 70
    before, after = (step_memory(lambda m=m: m(batch)).held for m in (plain, ours))
    assert 4 * after < before, actnn.report(ours)
    assert ran_traced(ours)


def check_independent_noise():
    torch.manual_seed(0)
    model = actnn.compress(Transformer(depth=1))
    both = [whole_gradient(model, model.batch(0)) for _ in range(2)]
    dist.all_gather(both, both[0].clone())
    assert 10 < decibels(*both) < 40


class LanguageModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.unused = torch.nn.Linear(32, 32), torch.nn.Linear(1, 1)
        self.blocks = torch.nn.Sequential(torch.nn.Linear(32, 4096))

    def forward(self, x):
        return {"logits": self.blocks(self.body(x))}


def check_lazy_logits(rank, wrap):
    """The loss is outside. Under FSDP2 the head's weight is gone by then."""
    torch.manual_seed(0)
    model = LanguageModel()
    plain = wrap(copy.deepcopy(model))
    ours = wrap(actnn.compress(model, lazy_logits=True, exclude="body"))
    torch.manual_seed(rank)
    x, labels = torch.randn(1024, 32), torch.randint(4096, (1024,))

    def loss(model):
        return torch.nn.functional.cross_entropy(model(x)["logits"], labels)

    for _ in range(2):
        before, after = (step_memory(lambda m=m: loss(m)).peak for m in (plain, ours))
        assert 6 * after < before
    for found, exact in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, exact.grad, rtol=1e-4, atol=1e-7)


def check_sharded_head():
    """By tensor parallelism. The head is left alone."""
    found = []
    for line in (lambda model: model, partial(actnn.compress, lazy_logits=True, exclude="body")):
        torch.manual_seed(0)
        model, plan = LanguageModel(), {"blocks.0": ColwiseParallel(output_layouts=Replicate())}
        model = line(parallelize_module(model, init_device_mesh("cpu", (2,)), plan))
        model(torch.randn(256, 32))["logits"].logsumexp(-1).sum().backward()
        found.append(model.body.weight.grad)
    assert torch.equal(*found)
    assert "no head was found" in str(actnn.report(model))


def check_peak_budget(rank, wrap):
    """Recomputing reads weights that FSDP2 has freed in between."""
    torch.manual_seed(0)
    model, batch = Transformer(depth=4), Transformer.batch(rank, 16, 64)
    plain = wrap(copy.deepcopy(model))
    before = step_memory(lambda: plain(batch)).peak
    ours = wrap(actnn.compress(model, peak_budget=before / 2, max_noise=0))
    # No budget counts the gradients that DDP makes in the first step, or its buckets in the second.
    limit = 0.6 if wrap is DistributedDataParallel else 0.51
    for _ in range(2):
        assert step_memory(lambda: ours(batch)).peak < limit * before
    assert any(row["kept"] == "recomputed" for row in actnn.report(ours).rows)
    assert decibels(whole_gradient(ours, batch), whole_gradient(plain, batch)) > 110


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    try:
        check_independent_noise()
        check_lazy_logits(rank, partial(DistributedDataParallel, find_unused_parameters=True))
        check_lazy_logits(rank, sharded)
        check_sharded_head()
        check_peak_budget(rank, offloaded)
        check_lazy_logits(rank, offloaded)
        for wrap in (DistributedDataParallel, sharded):
            check_compiled(rank, wrap)
            check_peak_budget(rank, wrap)
            for compress_first in (True, False):
                check_engine(rank, wrap, compress_first)
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
