"""`peak_budget` in loops that do more than call the model once on batches of one size."""

import re
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from budgets import budgeted
from measuring import bytes_left_by, step_memory
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode

import actnn

pytestmark = pytest.mark.cpu
MIB = 2**20


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        return x + super().forward(x)


def tower(limit, **options):
    return budgeted(nn.Sequential(*(Residual() for _ in range(8))), limit, **options)


def rows(count=1024):
    return torch.randn(count, 64)


def test_it_holds_inside_a_with_block():
    def loss():
        with actnn.compressor_of(model):
            return model(rows()).square().mean()

    model = tower(8 * MIB, max_noise=0)
    assert max(step_memory(loss).peak for _ in range(3)) <= 8 * MIB


def test_a_short_batch_does_not_spoil_the_plans_of_long_ones():
    model = tower(12 * MIB)
    for count in (3800, 1024, 3800, 3800):
        assert step_memory(lambda n=count: model(rows(n)).sum()).peak <= 1.02 * 12 * MIB


def test_batches_of_many_sizes_are_soon_no_longer_watched():
    model, watched = tower(10 * MIB, max_noise=0), []

    def loss(count):
        result = model(rows(count)).sum()
        watched.append(bool(_get_current_dispatch_mode_stack()))
        return result

    for count in (1024, 830, 850, 1000, 870, 1010, 990, 1020, 860):
        assert step_memory(partial(loss, count)).peak <= 10 * MIB
    assert [at for at, is_watched in enumerate(watched) if is_watched] == [0, 3]


@pytest.mark.parametrize("options", [{}, {"max_noise": 0}])
def test_a_batch_that_is_a_view_of_the_dataset_counts_as_itself(options):
    model, dataset = tower(8 * MIB, **options), rows(64 * 1024)
    for batch in dataset.split(1024)[:4]:
        peak = step_memory(lambda x=batch: model(x).sum()).peak + batch.nbytes
        assert peak <= 8 * MIB
    assert actnn.report(model).step_peak <= 8 * MIB


def test_a_loss_outside_the_model_counts():
    def contrastive():
        return F.cross_entropy(model(rows()) @ model(rows()).T, torch.arange(1024))

    model = tower(26 * MIB, max_noise=0)
    peaks = [step_memory(contrastive).peak for _ in range(4)]
    assert 20 * MIB < max(peaks) <= 26 * MIB
    assert actnn.report(model).step_peak == pytest.approx(peaks[-1], rel=0.03)


def test_the_watcher_is_gone_after_backward_and_with_the_graph():
    model = tower("1GB", max_noise=0)
    loss = model(rows()).sum()
    assert _get_current_dispatch_mode_stack()
    loss.backward()
    assert not _get_current_dispatch_mode_stack()
    model(rows(2048))
    assert not _get_current_dispatch_mode_stack()
    loss = model(rows(2048)).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
        assert len(_get_current_dispatch_mode_stack()) == 1
    assert counter.get_total_flops() > 0
    assert not _get_current_dispatch_mode_stack()


@dataclass
class Batch:
    x: torch.Tensor


class Unpacking(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch.x).sum()


def test_batches_that_are_objects_are_told_apart():
    model = budgeted(Unpacking(*(Residual() for _ in range(8))), 14 * MIB, max_noise=0)
    for count in (512, 512, 512, 2048, 512, 2048, 2048):
        assert step_memory(partial(model, Batch(rows(count)))).peak <= 14 * MIB


def test_a_surprise_that_comes_now_and_then_passes_the_budget_only_once():
    def loss(passes):
        return sum(model(rows()).sum() for _ in range(passes))

    model = tower(16 * MIB, max_noise=0)
    with pytest.warns(UserWarning, match="passes peak_budget"):
        peaks = [step_memory(partial(loss, passes)).peak for passes in [1, 1, 3] * 4]
    assert max(peaks[3:]) <= 16 * MIB < peaks[2]


def test_a_gradient_penalty_that_comes_now_and_then_is_warned_of_with_its_peak():
    def loss(has_penalty):
        total = model(x := rows().requires_grad_()).sum()
        if has_penalty:
            return total + torch.autograd.grad(total, x, create_graph=True)[0].square().mean()
        return total

    model = tower(40 * MIB, max_noise=0)
    with pytest.warns(UserWarning, match="passes peak_budget") as caught:
        peak = max(step_memory(partial(loss, step % 4 == 3)).peak for step in range(8))
    said = re.search(r"a step took ([\d.]+) MiB", str(caught[-1].message))[1]
    assert 40 < float(said) <= peak / MIB  # it is said after the first of the two backward passes
    assert actnn.report(model).step_peak == pytest.approx(peak, rel=0.03)


def test_a_forward_pass_with_no_backward_leaves_nothing():
    model = tower("1GB", max_noise=0)
    assert bytes_left_by(lambda: model(rows()).sum().item(), torch.device("cpu"))[1] < 1000


def test_a_compiled_loss_is_compiled_once_whether_its_step_is_watched_or_not(counter):
    model = tower("1GB", max_noise=0)
    loss = torch.compile(lambda y: y.sin().sum(), backend=counter, fullgraph=True)
    for _ in range(5):
        loss(model(rows())).backward()
    assert counter.frame_count == 1
