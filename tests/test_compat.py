"""Scripts written for the 2021 ActNN library, and the formats that `compress` takes."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from checking import activation, decibels, run, same_bits
from small_models import ConvNet, Transformer, gradients, settled, true_noise
from torch import nn

import actnn
from actnn import QModule, config
from actnn.compat import pack_single_precision, settings, unpack_single_precision
from actnn.dataloader import DataLoader


@pytest.fixture(autouse=True)
def fresh_config():
    yield
    vars(config).clear()
    config.__init__()
    settings._warned.clear()


def flattened(model, batch):
    return torch.cat([x.flatten() for x in gradients(model, batch)])


@pytest.mark.parametrize(
    ("level", "bits", "norm"),
    [
        ("L1", 4, "exact"),
        ("L2", 4, "packed"),
        *((each, 2, "packed") for each in ("L3", "L3.1", "L4", "L5")),
    ],
)
def test_levels(level, bits, norm):
    actnn.set_optimization_level("L0")
    actnn.set_optimization_level(level)
    plain, batch = ConvNet(), ConvNet.batch(0)
    model = QModule(copy.deepcopy(plain))
    assert decibels(flattened(model, batch), flattened(plain, batch)) > 5 * bits
    report = actnn.report(model)
    assert report.average_bits == bits
    assert next(row["kept"] for row in report.rows if row["module"] == "body.4") == norm
    assert config.swap == (level in ("L4", "L5"))


@pytest.mark.parametrize("level", ["L0", "swap"])
def test_levels_without_compression_are_exact_even_if_set_later(level):
    plain, batch = ConvNet(), ConvNet.batch(0)
    model = QModule(copy.deepcopy(plain))
    actnn.set_optimization_level(level)
    assert torch.equal(flattened(model, batch), flattened(plain, batch))


def test_swapping_moves_activations_and_leaves_weights():
    config.swap = True
    weight = nn.Parameter(torch.ones(3, 3, device="meta"))
    assert settings._to_host(weight.T)[1].is_meta
    with pytest.raises(NotImplementedError, match="meta"), settings.swapping([weight]):
        weight.sin().sin()  # a meta tensor has nothing to copy out


def test_config_fields():
    config.activation_compression_bits, config.perlayer = [6, 8, 8], False
    config.stochastic, config.group_size, config.use_gradient = False, 64, True
    actnn.QScheme.num_samples, actnn.QScheme.batch = 100, [1, 2]
    model, batch = QModule(ConvNet()), ConvNet.batch(0)
    assert torch.equal(flattened(model, batch), flattened(model, batch))  # nearest draws no noise
    assert actnn.report(model).average_bits == 6
    with pytest.warns(UserWarning, match="pergroup has no effect") as seen:
        config.pergroup = config.pergroup = False
    assert len(seen) == 1
    with pytest.raises(ValueError, match="'L9'"):
        actnn.set_optimization_level("L9")


def test_qmodule_stands_in_for_its_model():
    inner, batch = ConvNet(), ConvNet.batch(0)
    weight, keys, model = inner.head.weight, list(inner.state_dict()), QModule(inner)
    assert (model.model, model.head.weight, list(model.state_dict())) == (inner, weight, keys)
    for target, source in ((model, ConvNet()), (nn.Sequential(model), nn.Sequential(ConvNet()))):
        target.load_state_dict(source.state_dict())
        assert all(map(torch.equal, target.state_dict().values(), source.state_dict().values()))
    assert torch.equal(pickle.loads(pickle.dumps(model))(batch), copy.deepcopy(model)(batch))
    with pytest.raises(AttributeError, match="nonsense"):
        _ = model.nonsense


def test_a_new_head_reaches_the_inner_model():
    model = QModule(ConvNet())
    model.head = nn.Linear(16, 20)
    gradients(model, ConvNet.batch(0))
    assert model.model.head.weight.grad.shape == (20, 16)


LAYERS = [
    ("Linear", (64, 8), (64, 64)),
    *(
        (f"Conv{kind}{n}d", (4, 4, 3), (64, 4, *[64 // n**2] * n))
        for kind in ("", "Transpose")
        for n in (1, 2, 3)
    ),
    *((f"BatchNorm{n}d", (32,), (8, 32, *[64 // n**2] * n)) for n in (1, 2, 3)),
    ("SyncBatchNorm", (32,), (8, 32, 64)),
    ("ReLU", (True,), (64, 64)),
    ("Dropout", (0.3,), (64, 64)),
    ("MaxPool2d", (2,), (4, 4, 16, 16)),
    ("AvgPool2d", (2,), (4, 4, 16, 16)),
]


@pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS)
def test_layers_work_on_their_own(name, arguments, shape):
    actnn.set_optimization_level("L2")
    plain, ours = (
        getattr(nn, name)(*arguments),
        getattr(actnn.layers, f"Q{name}")(*arguments, group=0),
    )
    ours.load_state_dict(plain.state_dict())
    assert isinstance(ours, type(plain))
    assert type(ours) is getattr(actnn, f"Q{name}")
    x = activation(*shape)
    expected, found = (
        run(lambda x, *_, m=m: m(x), [x, *m.parameters()], nullcontext()) for m in (plain, ours)
    )
    assert same_bits(found.output, expected.output)
    assert min(map(decibels, found.gradients, expected.gradients)) > 12
    assert 3.5 * found.held < expected.held


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_loader_yields_indices(options):
    dataset = torch.utils.data.TensorDataset(torch.arange(10) * 3)
    loader = DataLoader(dataset, batch_size=4, shuffle=True, **options)
    assert (loader.dataset, len(loader)) == (dataset, 3)
    for _ in range(2):
        batches = list(loader)
        assert sorted(i for indices, _ in batches for i in indices) == list(range(10))
        assert all([3 * i for i in indices] == values.tolist() for indices, (values,) in batches)


def test_memory_helpers(capsys):
    before, x = actnn.get_memory_usage(), torch.ones(2**25)
    assert actnn.get_memory_usage(print_info=True) - before > 0.5 * x.nbytes
    assert "MiB" in capsys.readouterr().out
    assert (
        actnn.compute_tensor_bytes([x, x[:4].half()])
        == actnn.compute_tensor_bytes(x) + 8
        == 2**27 + 8
    )


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_the_row_functions(bits):
    x = torch.randn(9, 37)
    x[3] = 1.5
    low, high = x.aminmax(dim=1)
    scale = (2**bits - 1) / (high - low)

    def round_trip(stochastic):
        packed = pack_single_precision(x, low, high, scale, bits, stochastic)
        assert packed.nbytes == 42 * bits
        return unpack_single_precision(packed, bits, scale, low, 9, 37)

    codes = ((x - low[:, None]) * scale[:, None]).nan_to_num().round()
    torch.testing.assert_close(round_trip(False), codes / scale[:, None] + low[:, None])
    mean = sum(round_trip(True) for _ in range(100)) / 100
    assert ((mean - x).abs() <= 0.25 / scale[:, None]).all()


FORMS = [
    {"group_size": 64},
    {"group_size": "row"},
    {"group_size": "tensor"},
    {"rounding": "stochastic"},
    {"rounding": "nearest"},
]


@pytest.mark.usefixtures("tiny_slices")
@pytest.mark.parametrize("kind", [ConvNet, Transformer])
@pytest.mark.parametrize("form", FORMS)
def test_compress_takes_group_size_and_rounding(kind, form):
    plain, batch = kind(), kind.batch(0)
    exact = flattened(plain, batch)
    usual, chosen = (
        flattened(actnn.compress(copy.deepcopy(plain), bits=8, adaptive=False, **each), batch)
        for each in ({}, form)
    )
    assert not torch.equal(usual, chosen)
    assert decibels(chosen, exact) > 35


def test_the_controller_works_in_the_general_format():
    plain = Transformer(depth=1)
    model = settled(copy.deepcopy(plain), group_size=32, bits=3)
    assert 2.5 < actnn.report(model).average_bits <= 3
    assert 0.5 < actnn.report(model).noise / true_noise(model, plain)[0] < 2


def test_a_projection_serves_linear_layers_alone_and_without_bias():
    layers, x = nn.ModuleList(nn.Linear(128, 8) for _ in range(2)), activation(256, 128)

    def function(x, *_):
        return layers[0](x) + layers[1](x)

    inputs, compressor = [x, *layers.parameters()], actnn.Compressor(bits=4, project=0.25)
    exact, draws = (
        run(function, inputs, nullcontext()),
        [run(function, inputs, compressor) for _ in range(64)],
    )
    torch.testing.assert_close(draws[0].gradients[0], exact.gradients[0])
    assert decibels(sum(each.gradients[1] for each in draws) / 64, exact.gradients[1]) > 10
    assert draws[-1].held < x.nbytes / 22
    with pytest.raises(ValueError, match="project needs bits"):
        actnn.Compressor(project=0.25)
