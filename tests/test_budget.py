"""`activation_budget` and the ledger, held against the allocator."""

import copy
import random
import re

import pytest
import torch
from checking import decibels
from measuring import step_memory
from small_models import ConvNet, Transformer, gradients, settled, true_noise
from torch import nn

import actnn
from actnn.options import bytes_in

pytestmark = pytest.mark.filterwarnings("error")


both_models = pytest.mark.parametrize("plain", [Transformer, ConvNet], indirect=True)


@pytest.fixture
def plain(request):
    return getattr(request, "param", ConvNet)()


def held(model, *batches):
    return step_memory(lambda: sum(map(model, batches)), batches[0].device, requested=True).held


def flattened(tensors):
    return torch.cat([x.flatten() for x in tensors])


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
    "text", ["", "GB", "1,5G", "1,500 GB", "-1GB", "50%", "0", 0, -5, 0.5, True]
)
def test_what_is_no_size_is_refused(text):
    with pytest.raises((TypeError, ValueError), match="activation_budget"):
        actnn.Compressor(activation_budget=text)


@pytest.mark.parametrize("options", [{"bits": 2}, {"activation_budget": "600kB"}, {}])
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


@both_models
def test_a_budget_holds_from_the_first_step_and_is_used(plain):
    budget, lengths = held(plain, plain.batch(0, 8, 64)) // 6, random.Random(0)
    model = actnn.compress(plain, activation_budget=budget)
    for number in range(40):
        length = 64 if number % 8 == 0 else lengths.randrange(16, 64)
        used = held(model, model.batch(number, 8, length))
        assert actnn.report(model).bytes_peak <= budget
        assert (0.85 if length == 64 else 0) * budget <= used <= budget


def test_spare_room_goes_to_precision(plain):
    size = held(plain, plain.batch(0))
    models = [settled(copy.deepcopy(plain), activation_budget=size // n) for n in (12, 6)]
    noises = [true_noise(model, plain)[0] for model in models]
    assert 0 < 20 * noises[1] < noises[0]


@pytest.mark.parametrize("slices", [None, "tiny_slices"])
@both_models
def test_when_everything_fits_the_gradient_is_exact(plain, slices, request):
    slices and request.getfixturevalue(slices)
    model = actnn.compress(copy.deepcopy(plain), activation_budget=held(plain, plain.batch(0)))
    for number in range(5):
        found, exact = (flattened(gradients(each, each.batch(number))) for each in (model, plain))
        assert decibels(found, exact) > 100


def test_what_is_repacked_stays_unbiased(plain):
    budget, batch = held(plain, plain.batch(0)) // 6, plain.batch(0)
    exact, model = flattened(gradients(plain, batch)), copy.deepcopy(plain)
    draws = [
        flattened(gradients(actnn.compress(model, activation_budget=budget), batch))
        for _ in range(16)
    ]
    assert decibels(sum(draws) / 16, exact) > decibels(draws[0], exact) + 9


def test_a_relu_gets_its_mask_back_when_its_exact_result_is_narrowed():
    layers = (each for _ in range(6) for each in (nn.Linear(256, 256), nn.ReLU()))
    model, x = nn.Sequential(*layers), torch.randn(256, 256, requires_grad=True)
    exact = torch.autograd.grad(model(x).sum(), x)[0]
    actnn.compress(model, activation_budget=2 * x.nbytes)
    assert decibels(torch.autograd.grad(model(x).sum(), x)[0], exact) > 100  # it reads only masks
    assert actnn.report(model).bytes_after <= 2 * x.nbytes


def test_a_budget_covers_several_forward_passes(plain):
    budget = held(plain, plain.batch(0)) // 2
    model = actnn.compress(plain, activation_budget=budget)
    used = [held(model, *map(model.batch, range(count))) for count in (1, 3, 3, 1, 2, 2)]
    assert max(used) <= budget
    assert min(used[2], used[5]) > 0.85 * budget


def test_passes_that_swap_their_sizes_use_the_budget():
    plain = Transformer()
    short, long = plain.batch(0, 2), plain.batch(1, 16)
    budget = held(plain, long) // 3
    model = actnn.compress(plain, activation_budget=budget)
    for batches in [(short, long)] * 3 + [(long, short), (short, long), (long, short)]:
        assert 0.8 * budget < held(model, *batches) <= budget


def test_with_max_noise_the_smaller_of_the_two_decides(plain):
    free = held(settled(copy.deepcopy(plain), max_noise=0.001), plain.batch(0))
    model = settled(copy.deepcopy(plain), max_noise=0.001, activation_budget=10 * free)
    assert 0.9 * free < held(model, plain.batch(0)) <= 1.1 * free
    with pytest.warns(UserWarning, match="above max_noise=0.001"):
        model = settled(plain, max_noise=0.001, activation_budget=0.8 * free)
    assert 0.65 * free < held(model, plain.batch(0)) <= 0.8 * free


def test_a_long_batch_among_short_ones_uses_the_budget():
    plain = Transformer()
    long = plain.batch(0, 4, 256)
    budget, exact = held(plain, long) // 9, flattened(gradients(plain, long))
    model, found = actnn.compress(plain, activation_budget=budget), []
    for number in range(20):
        if number % 6 == 5 or number >= 18:
            quality = decibels(flattened(gradients(model, long)), exact)
            found.append((actnn.report(model).bytes_after, quality))
        else:
            gradients(model, model.batch(number, 4, 8))
    assert all(0.9 * budget < used <= budget for used, _ in found)
    assert min(quality for _, quality in found[1:]) > found[-1][1] - 2


def test_the_first_step_over_the_noise_bound_warns():
    model = settled(Transformer(), 8, size=2, activation_budget="600kB")
    with pytest.warns(UserWarning, match="compression adds about"):
        model(model.batch(0, 28))


def test_a_budget_out_of_reach_names_the_least_that_would_do(plain):
    with pytest.raises(RuntimeError, match="cannot be met") as error:
        actnn.compress(plain, activation_budget="10kB")(plain.batch(0))
    least = int(re.search(r"needs activation_budget=(\d+)", str(error.value))[1])
    assert held(actnn.compress(plain, activation_budget=least), plain.batch(0)) <= least
    with pytest.raises(RuntimeError, match="cannot be met"):
        actnn.compress(plain, activation_budget=0.99 * least)(plain.batch(0))


def test_later_it_is_one_warning_and_training_goes_on(plain):
    model = settled(plain, 2, activation_budget="500kB")
    with pytest.warns(UserWarning, match="cannot be met") as seen:
        found = [gradients(model, model.batch(number, 128)) for number in range(2)]
    assert len(seen) == 1
    assert actnn.report(model).average_bits == 1
    assert flattened(found[1]).isfinite().all()
    gradients(model, model.batch(0))
    assert actnn.report(model).average_bits > 3


def test_hooks_that_take_the_payloads_away_get_a_warning(plain):
    actnn.compress(plain, activation_budget="1MB")
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with pytest.warns(UserWarning, match="saved-tensor hooks"), hooks:
        gradients(plain, plain.batch(0))


def test_one_warning_does_not_silence_another(plain):
    actnn.compress(plain, activation_budget="1MB")
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with pytest.warns(UserWarning, match="saved-tensor hooks"), hooks:
        gradients(plain, plain.batch(0))
    with pytest.warns(UserWarning, match="cannot be met"):
        plain(plain.batch(0, 200))


def test_steps_that_packed_nothing_count_as_earlier_steps():
    model = actnn.compress(torch.nn.Linear(64, 8), activation_budget=3000)
    with pytest.warns(UserWarning, match="compressed nothing"):
        model(torch.randn(4, 64)).sum().backward()
    with pytest.warns(UserWarning, match="cannot be met"):
        model(torch.randn(2048, 64)).sum().backward()


def test_an_audit_on_a_small_batch_has_the_widths_of_the_large_one():
    model = settled(Transformer(), 4, activation_budget="500kB")
    small, large = (actnn.audit(model, lambda n=n: model(model.batch(0, n))).error for n in (2, 8))
    assert small == pytest.approx(large, rel=0.3)
