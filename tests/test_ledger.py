"""The report's bytes, held against the allocator; and sizes as people type them."""

import pytest
import torch
from measuring import step_memory
from small_models import ConvNet, Transformer, settled

import actnn
from actnn.options import bytes_in

pytestmark = pytest.mark.filterwarnings("error")


both_models = pytest.mark.parametrize("plain", [Transformer, ConvNet], indirect=True)


@pytest.fixture
def plain(request):
    return getattr(request, "param", ConvNet)()


def held(model, *batches):
    return step_memory(lambda: sum(map(model, batches)), batches[0].device, requested=True).held


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("6GiB", 6 * 2**30),
        ("6 GB", 6 * 10**9),
        ("512mb", 512 * 10**6),
        ("1.5G", 15 * 10**8),
        (" .5 Mi\n", 2**19),
        ("2\xa0kB", 2000),
        ("1,000,000 bytes", 10**6),
        ("1_000", 1000),
        ("2e9", 2 * 10**9),
        (6e9, 6 * 10**9),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert bytes_in(text) == size


@pytest.mark.parametrize(
    "text", ["", "GB", "1,5G", "1,500 GB", "-1GB", "150%", "0", 0, -5, 0.5, True]
)
def test_what_is_no_size_is_refused(text):
    with pytest.raises((TypeError, ValueError), match="peak_budget"):
        actnn.compress(torch.nn.Linear(2, 2), peak_budget=text)


@pytest.mark.parametrize("options", [{"bits": 2}, {"max_noise": 0}, {}])
@both_models
def test_the_ledger_agrees_with_the_allocator(plain, options):
    model = settled(plain, 4, **options)
    loss = model(model.batch(0))
    report = actnn.report(model)
    loss.backward()
    after = actnn.report(model)
    model.load_state_dict(model.state_dict())
    assert report.bytes_live == report.bytes_after <= report.bytes_peak
    assert sum(layer["bytes_live"] for layer in report.layers.values()) == report.bytes_live
    assert (after.bytes_live, after.bytes_peak) == (0, report.bytes_peak)
    assert held(model, model.batch(0)) == pytest.approx(actnn.report(model).bytes_peak, rel=0.03)


def test_a_dropped_graph_leaves_the_ledger(plain):
    actnn.compress(plain)(plain.batch(0))
    assert actnn.report(plain).bytes_live == 0
