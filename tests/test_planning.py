"""The cost model, and planning for other hardware."""

import copy

import pytest
import torch
from checking import activation, check, compressed_in
from small_models import Transformer, gradients, settled, widths
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import actnn
from actnn.plan.hardware import preset_in


@pytest.mark.parametrize(("hardware", "kept"), [("cpu", "packed"), ("h100", "derived")])
def test_wide_scores_are_rebuilt_only_where_products_are_cheap(hardware, kept):
    def attention(q, k, v):
        return (q @ k.mT / 32).softmax(-1) @ v

    inputs = (activation(2, 512, width) for width in (1024, 1024, 32))
    report = check(attention, *inputs, floor=30, plan_for=hardware, traced=True)
    assert [row["kept"] for row in report.rows if row["operator"] == "softmax"] == [kept]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_the_kernels_and_changes_no_bit():
    found = []
    for is_watched in (False, True):
        torch.manual_seed(0)
        model = actnn.compress(Transformer(depth=1).train())
        model.blocks[0].mlp[1] = torch.nn.ReLU()
        seen = Operators()
        with seen if is_watched else torch.enable_grad():
            found.append(gradients(model, model.batch(0)))
    assert all(map(torch.equal, *found))
    kernels = "scale_columns", "run", "pack_mask"
    assert {f"actnn::{name}" for name in kernels} <= set(seen.names)


@pytest.mark.cpu
def test_fake_tensors_get_the_plan_of_real_ones():
    def rows():
        model = actnn.compress(Transformer(depth=2), bits=4, adaptive=False)
        model(torch.zeros(8, 32, dtype=torch.int64)).backward()
        assert compressed_in(actnn.report(model))["packed"] >= 10
        return [(row["kept"], row["bytes_after"]) for row in actnn.report(model).rows]

    with FakeTensorMode():
        fake = rows()
    assert fake == rows()


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        (" H100\n", "h100"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A10G", "a10"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("Tesla T4", "t4"),
        ("NVIDIA L40S", "l40s"),
        ("CPU", "cpu"),
        ("NVIDIA RTX A6000", None),
    ],
)
def test_hardware_as_people_and_drivers_name_it(name, preset):
    assert preset_in(name) == preset


@pytest.mark.parametrize("name", ["h10", "", "a100 or h100", 100])
def test_unknown_hardware_is_refused(name):
    with pytest.raises((TypeError, ValueError), match=r"plan_for.*h100"):
        actnn.Compressor(plan_for=name)


@pytest.mark.parametrize("options", [{}, {"bits": 3}])
def test_a_frozen_compressor_measures_no_more_and_keeps_its_widths(options):
    model = settled(Transformer(depth=1), 5, **options)
    actnn.compressor_of(model).freeze()
    before, state = widths(model), actnn.compressor_of(model).state_dict()
    assert len(set(before)) > 1
    for each in (model, copy.deepcopy(model)):
        for _ in range(20):
            gradients(each, model.batch(0))  # which, with no variance, would call for more bits
        assert widths(each) == before
        assert actnn.compressor_of(each).state_dict()["schedule"] == state["schedule"]
