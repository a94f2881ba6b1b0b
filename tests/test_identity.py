"""To other code, a compressed model is the object that it was."""

import copy
import gc
import inspect
import pickle
import weakref
from itertools import product

import pytest
import torch
from checking import same_bits
from small_models import ConvNet
from torch import nn

import actnn


class Annotated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))

    def forward(self, x: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        """Its own words."""
        return self.body(x) * gain


class Decorated(Annotated):
    @torch.enable_grad()
    def forward(self, x, *rest, gain=1.0, **options):
        return self.body(x) * gain


def is_compressing(model):
    before = actnn.report(model).step
    model(torch.randn(64, 64))
    return actnn.report(model).step > before


@pytest.mark.parametrize("kind", [Annotated, Decorated])
def test_types_and_signatures_are_exact(kind):
    def described(module):
        forward = module.forward
        found = inspect.getfullargspec(forward), inspect.signature(forward), forward.__doc__
        return type(module), inspect.ismethod(forward), forward.__name__, *found

    plain = kind()
    ours = actnn.compress(copy.deepcopy(plain))
    assert list(map(described, ours.modules())) == list(map(described, plain.modules()))
    assert is_compressing(ours)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    ("is_fx", "clone"), [(False, copy.copy), *product([False, True], [copy.deepcopy, pickled])]
)
def test_a_copy_compresses_and_runs_its_own_layers(is_fx, clone):
    model, x = Annotated(), torch.randn(64, 64)
    model = actnn.compress(torch.fx.symbolic_trace(model) if is_fx else model)
    twin = clone(model)
    assert is_compressing(twin)
    twin._modules = {"body": nn.Sequential(nn.Identity(), nn.Identity(), nn.Identity())}
    assert same_bits(twin(x), x)
    assert not same_bits(model(x), x)


@pytest.mark.parametrize("compress_first", [True, False])
def test_a_feature_extractor(compress_first):
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model, x = ConvNet().body, ConvNet.batch(0)
    expected = model[:6].eval()(x)
    model = actnn.compress(model) if compress_first else model
    extractor = actnn.compress(extraction.create_feature_extractor(model, {"5": "out"}))
    for each in (extractor, copy.deepcopy(extractor)):
        assert same_bits(each.train().eval()(x)["out"], expected)
        assert actnn.report(each).average_bits


def test_it_is_freed_without_the_collector_and_its_forward_outlives_it():
    model, x = actnn.compress(Annotated()), torch.randn(64, 64)
    expected, forward, weight = model(x).detach(), model.forward, weakref.ref(model.body[0].weight)
    gc.disable()
    try:
        del model
        assert same_bits(forward(x), expected)
        del forward
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("compress_first", [True, False])
def test_a_forward_that_others_set_on_the_instance(compress_first):
    model, x = Annotated(), torch.randn(64, 64)
    expected = model(x) + 1
    inner = (actnn.compress(model) if compress_first else model).forward
    model.forward = theirs = lambda x: inner(x) + 1
    assert same_bits(actnn.compress(model)(x), expected)
    assert is_compressing(model)
    assert actnn.remove(model).forward is theirs
    assert same_bits(model(x), expected)
    assert "Mul" in inner(x).grad_fn.name()


needs_script = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


@needs_script
def test_a_model_can_still_be_scripted():
    model, x = actnn.compress(Annotated()), torch.randn(64, 64)
    assert same_bits(torch.jit.script(model)(x), model(x))


@needs_script
def test_scripting_finds_a_forwards_globals_and_leaves_the_model_compressed():
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    model, x = actnn.compress(nn.Sequential(layer)), torch.randn(4, 16, 32)
    assert same_bits(torch.jit.script(model)(x), model(x))
    assert model[0](x).grad_fn.name() == "TracedBlockBackward"
