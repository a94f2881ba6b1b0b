"""The choice of widths, held against the true noise."""

import copy
import gc
import io
import math
import pickle
import random
import warnings
from itertools import pairwise, product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from measuring import step_memory
from small_models import ConvNet, Transformer, gradients, settled, true_noise, widths
from torch import nn

import actnn
from actnn.noise import trials
from actnn.plan.estimates import Estimates, Measurement

pytestmark = pytest.mark.filterwarnings("error")
GOALS = [{}, {"bits": 2.5}, {"peak_budget": "3MB"}, {"bits": 4, "adaptive": False}]


both_models = pytest.mark.parametrize("plain", [Transformer, ConvNet], indirect=True)


@pytest.fixture
def plain(request):
    return getattr(request, "param", Transformer)()


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("max_noise", [None, 0.002])
@both_models
def test_max_noise_is_met_without_waste(plain, max_noise, size):
    model = settled(copy.deepcopy(plain), size=size, max_noise=max_noise)
    noise, by_parameter = true_noise(model, plain, size)
    limit = max_noise or 0.1
    assert noise < 1.25 * limit
    # Single images with one label look like one task of several, whose own variance then counts.
    if size > 1 or isinstance(plain, Transformer):
        assert noise > limit / 5 or by_parameter.max() > limit / 2  # one of the two bounds is near
    assert by_parameter.quantile(0.95) < 5 * limit


def test_tensors_stay_exact_if_they_must(plain):
    model = settled(copy.deepcopy(plain), max_noise=1e-9)
    assert "the controller's choice" in actnn.report(model).table()
    assert true_noise(model, plain)[0] < 1e-9


@pytest.mark.parametrize("options", [{"bits": 3}, {"bits": 6, "adaptive": False}])
@both_models
def test_the_report_knows_the_noise(plain, options):
    model = settled(copy.deepcopy(plain), **options)
    report = actnn.report(model)
    assert 0.5 < report.noise / true_noise(model, plain)[0] < 2
    assert sum(row["noise_share"] or 0 for row in report.rows) == pytest.approx(1)
    assert f"about {report.noise:.2g}" in str(report)


def test_an_average_is_spread_to_lessen_the_noise():
    plain = Transformer()
    adaptive, fixed = (
        settled(copy.deepcopy(plain), bits=3, adaptive=each) for each in (True, False)
    )
    assert 2.85 < actnn.report(adaptive).average_bits <= 3
    assert true_noise(adaptive, plain)[0] < 0.8 * true_noise(fixed, plain)[0]


def test_one_bit_goes_to_no_tensor_that_a_nonlinear_backward_reads():
    rows = actnn.report(settled(Transformer(), bits=2)).rows
    by_operator = {
        name: {r["bits"] for r in rows if r["operator"] == name and r["kept"] == "packed"}
        for name in ("GELU", "scaled_dot_product_attention")
    }
    assert min(map(min, by_operator.values())) >= 2


def test_an_average_holds_over_steps_of_any_shape():
    model, averages = actnn.compress(Transformer(), bits=2.5), []
    for number in range(30):
        gradients(model, model.batch(number, 1 + number % 7, 16 + number), skip=[number % 4])
        averages.append(actnn.report(model).average_bits)
    assert 2 <= min(averages) <= max(averages) <= 2.6  # a step may skip the narrowest tensors
    assert 2.3 < sum(averages[6:]) / len(averages[6:]) <= 2.5


class Unequal(nn.Module):
    """Two branches, whose gradients are `gain` apart."""

    def __init__(self, gain):
        super().__init__()
        self.large, self.small = nn.Linear(256, 256, bias=False), nn.Linear(256, 4, bias=False)
        self.gain = gain

    def forward(self, x):
        signs = x[:, :1].sign()
        return (self.large(x.tanh()) * signs).sum() + self.gain * self.small(
            x * x[:, :1]
        ).sin().sum()

    @staticmethod
    def batch(number, size):
        torch.manual_seed(number)
        return torch.randn(32 * size, 256)


def test_a_small_parameter_is_not_sacrificed_to_the_total():
    plain = Unequal(gain=1e-3)
    assert true_noise(settled(copy.deepcopy(plain), max_noise=0.01), plain)[1].max() < 0.03


def test_it_settles_and_does_not_flap(plain):
    model, history = settled(plain, 20), []
    for number in range(70):
        gradients(model, model.batch(number))
        history.append(widths(model))
    assert sum(a != b for a, b in pairwise(history)) <= 1


def test_it_follows_a_drift():
    plain = Transformer(depth=1)
    model = settled(copy.deepcopy(plain))

    def mostly_the_same(number, size):
        return torch.cat([plain.batch(0, size - 1), plain.batch(number + 1, 1)])

    model.batch = mostly_the_same  # which leaves less variance to hide in
    assert true_noise(model, plain)[0] > 0.15
    for number in range(180):
        gradients(model, model.batch(100 + number, 8))
    assert true_noise(model, plain)[0] < 0.125


def test_full_batch_training_bounds_the_error_by_the_gradient(plain):
    model, batch = actnn.compress(plain), plain.batch(0)
    for _ in range(20):
        gradients(model, batch)
    assert 0.01 < actnn.audit(model, lambda: model(batch)).error < 0.05


def test_from_an_adapter_that_starts_at_zero():
    plain = Transformer().requires_grad_(False)
    for block in plain.blocks:
        block.mlp = nn.Sequential(nn.Linear(64, 16, bias=False), nn.Linear(16, 64, bias=False))
        nn.init.zeros_(block.mlp[1].weight)
    model = actnn.compress(copy.deepcopy(plain))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for number in range(20):
        gradients(model, model.batch(100 + number))
        optimizer.step()
    plain.load_state_dict(model.state_dict())
    noise, by_parameter = true_noise(model, plain)
    assert 0.01 < noise < 0.125
    assert by_parameter.max() < 0.5


def test_loss_scales_and_accumulation_change_no_choice(plain):
    ordinary, scaled = settled(copy.deepcopy(plain)), actnn.compress(plain)
    for number in range(12):  # and no zero_grad
        (scaled(scaled.batch(100 + number)) * 2.0 ** (number % 5 * 4)).backward()
    assert widths(scaled) == widths(ordinary)
    assert actnn.report(scaled).noise == pytest.approx(actnn.report(ordinary).noise, rel=1e-3)


def test_a_batch_whose_gradient_is_short_does_not_inflate_the_noise():
    estimates = Estimates()
    for number, length in enumerate([1.0] * 5 + [0.4]):  # the error itself stays 1
        found = {"x": (1 / length**2,) * 3}
        estimates.absorb(Measurement(number, number, [length], {"x": 1.0}, found), 1.0)
    estimates.update_tensors(5, has_news=True)
    assert 1 < estimates.sensitivity("x").total < 1.35  # the mean of the ratios is 2.05


def test_overflows_and_unused_forward_passes_are_passed_over(plain):
    model = actnn.compress(copy.deepcopy(plain))
    for number in range(30):
        model(model.batch(number))
        gradients(model, model.batch(100 + number), float("inf") if number < 8 else 1.0)
    assert 0.5 < actnn.report(model).noise / true_noise(model, plain)[0] < 2
    assert actnn.report(model).average_bits != 4


def test_a_tensor_keeps_its_width_when_others_come_and_go():
    model = settled(Transformer())

    def of_last_block():
        return [row["bits"] for row in actnn.report(model).rows if "blocks.2" in row["module"]]

    before = of_last_block()
    gradients(model, model.batch(0, 3, 80), skip=[0])
    assert of_last_block() == before
    assert len(set(before)) > 2


def test_a_layer_that_joins_later_is_measured_soon():
    model = actnn.compress(Transformer())
    for number in range(40):
        gradients(model, model.batch(number), skip=[1] if number < 20 else [])
    assert all(r["noise_share"] for r in actnn.report(model).rows if r["kept"] == "packed")


@both_models
def test_measuring_leaves_no_trace(plain):
    calls = []
    measured, unmeasured = (actnn.compress(copy.deepcopy(plain)) for _ in range(2))
    actnn.compressor_of(unmeasured).freeze()
    next(measured.parameters()).register_hook(calls.append)
    state = torch.get_rng_state()
    assert all(map(torch.equal, *(gradients(m, m.batch(0)) for m in (measured, unmeasured))))
    assert all(map(torch.equal, measured.buffers(), unmeasured.buffers()))
    assert torch.equal(state, torch.get_rng_state())
    assert len(calls) == 1
    assert actnn.compressor_of(measured).state_dict()["waiting"][0]["sensitivities"]


@both_models
def test_measuring_raises_the_peak_by_a_quarter_at_most(plain, device):
    gradients(plain, plain.batch(0))  # a GPU's libraries take their workspaces
    model, batch = actnn.compress(plain, bits=4, adaptive=False), plain.batch(0, 16, 64)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    measuring, _, ordinary = (step_memory(lambda: model(batch), device).peak for _ in range(3))
    assert measuring <= 1.25 * ordinary


@pytest.mark.parametrize(("options", "stop"), [*zip(GOALS * 2, [1, 5, 17] * 2, strict=False)])
def test_a_resumed_run_continues_bit_for_bit(options, stop):
    def run(model, numbers):
        return [gradients(model, model.batch(n, 8, 16 + 8 * (n % 3))) for n in numbers]

    model, file = actnn.compress(Transformer(depth=2), **options), io.BytesIO()
    run(model, range(stop))
    torch.save([model.state_dict(), actnn.compressor_of(model).state_dict()], file)
    expected = run(model, range(stop, stop + 5))
    torch.manual_seed(5)
    resumed = actnn.compress(Transformer(depth=2), **options)
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    resumed.load_state_dict(weights)
    actnn.compressor_of(resumed).load_state_dict(state)
    for a, b in zip(run(resumed, range(stop, stop + 5)), expected, strict=True):
        assert all(map(torch.equal, a, b))


def test_a_saved_state_of_version_1_opens_under_any_goal():
    state = torch.load(Path(__file__).parent / "data/compressor_v1.pt")
    model = actnn.compress(Transformer(), max_noise=0.1)
    actnn.compressor_of(model).load_state_dict(state)
    opened = actnn.compressor_of(model).state_dict()
    assert all(
        opened[name] == state[name] for name in ("seed", "steps", "tensors", "sizes", "spread")
    )
    actnn.compressor_of(actnn.compress(model, bits=2.5)).load_state_dict(state)
    for number in range(20):  # its tensors have other names now, and are measured anew
        gradients(model, model.batch(number))
    assert 2.3 < actnn.report(model).average_bits <= 2.5


def test_what_a_nonlinear_backward_reads_gets_more_bits_at_any_max_noise():
    rows = actnn.report(settled(Transformer(), 4, max_noise=100)).rows
    least = {row["operator"]: row["bits"] for row in rows if row["kept"] == "packed"}
    assert (least["LayerNorm"], least["GELU"], least["linear"]) == (3, 3, 2)
    assert least["scaled_dot_product_attention"] == 4


@pytest.mark.parametrize("name", ["model_v1.pt", "model_v1_entry_points.pt"])
def test_a_pickled_model_of_version_1_trains_on(name, device):
    model = torch.load(Path(__file__).parent / "data" / name, weights_only=False).to(device)
    assert actnn.compressor_of(model).state_dict()["steps"] == 5
    model(torch.randn(256, 8)).square().mean().backward()
    report = actnn.report(model)
    assert 2.5 < report.average_bits <= 3
    assert {row["reason"] for row in report.rows if row["module"] == "3"} == {"excluded"}


def test_a_damaged_state_is_refused_and_changes_nothing():
    compressor = actnn.compressor_of(settled(Transformer(), 5))
    state = compressor.state_dict()
    for damage in ({"tensors": None}, {"widths": {"a": 9}}, {"schedule": {"nonsense": 1}}):
        with pytest.raises(ValueError, match="damaged"):
            compressor.load_state_dict(state | damage)
    assert compressor.state_dict() == state


def places_in(value, path=()):
    yield path
    if isinstance(value, (dict, list, tuple)):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        for key in keys if len(keys) < 20 and path[-1:] != ("tensors",) else keys[:1]:
            yield from places_in(value[key], (*path, key))


def damaged(value, path, new):
    if not path:
        return new
    value = dict(value) if isinstance(value, dict) else list(value)
    value[path[0]] = damaged(value[path[0]], path[1:], new)
    return value


@pytest.mark.parametrize("options", [{}, {"peak_budget": "1MB"}])
def test_a_state_that_loads_also_trains(options):
    warnings.simplefilter("ignore")  # a figure may be absurd, and still a figure
    tries = 100
    model = actnn.compress(
        nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)), **options
    )
    compressor, choose, loaded = actnn.compressor_of(model), random.Random(0), 0

    def train(steps):
        for _ in range(steps):
            model(torch.randn(128, 32)).square().mean().backward()

    train(4)
    state = compressor.state_dict()
    values = None, "x", -1, 0, 1e-320, 10**18, 1e99, math.nan, [], {}, True
    for path, new in choose.sample([*product(places_in(state), values)], tries):
        try:
            compressor.load_state_dict(damaged(state, path, new))
        except ValueError:
            continue
        train(4)
        loaded += "Noise" in str(compressor.report())
    assert 0 < loaded < tries / 2


def test_parameters_that_are_emptied_between_uses():
    """As under ZeRO-3."""
    model = actnn.compress(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)))
    values = [p.data for p in model.parameters()]

    def empty(parameter):
        parameter.data, parameter.grad = torch.empty(0), None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(empty)
    for _ in range(6):
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.data = value
        model(torch.randn(64, 64)).square().mean().backward()
    assert 0 < actnn.report(model).noise < 0.125


def test_the_controller_does_not_grow():
    cell, compressor, sizes = nn.Linear(64, 64), actnn.Compressor(), []
    for length in (260, 260, 260, 260, 600, 600):
        x = torch.randn(16, 64)
        with compressor:
            for _ in range(length):
                x = cell(x)
        x.square().sum().backward()
        sizes.append(len(pickle.dumps(compressor)))
    assert sizes[-1] < 1.5 * max(sizes[:4])


def test_it_is_freed_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        model = actnn.compress(Transformer(), peak_budget="8MB")
        counts = []
        for number in range(48):
            gradients(model, model.batch(number))
            if number in (24, 47):
                counts.append(sum("actnn." in repr(type(x)) for x in gc.get_objects()))
        assert counts[1] <= counts[0]
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{"bits": 1}, {"bits": 1, "adaptive": False}])
def test_one_warning_when_the_noise_exceeds_the_gradients_own(options):
    with pytest.warns(UserWarning, match="at bits=1, compression adds about .* Raise bits") as seen:
        settled(Transformer(), **options)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: nn.Linear(4, 4), "small"),
        (lambda: nn.Linear(4, 4).requires_grad_(False), "gradient"),
    ],
)
def test_one_warning_when_nothing_is_compressed(model, cause):
    model = actnn.compress(model())
    with pytest.warns(UserWarning, match=f"compressed nothing.*{cause}"):
        model(torch.randn(2, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(torch.randn(2, 4))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 4, "max_noise": 0.1}, "bits and max_noise"),
        ({"adaptive": False}, "whole number of bits"),
        ({"adaptive": False, "bits": 2.5}, "whole number of bits"),
        ({"adaptive": False, "max_noise": 0.1}, "max_noise needs to choose"),
        ({"max_noise": -1}, "max_noise must be at least 0"),
        ({"max_noise": float("nan")}, "max_noise must be at least 0"),
        ({"max_noise": "low"}, "'low'"),
        ({"bits": True}, "bits must be a number"),
    ],
)
def test_contradictions_are_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        actnn.Compressor(**options)


def test_an_audit_gives_the_true_error_and_leaves_no_trace(plain):
    model, batch = settled(copy.deepcopy(plain), 5), plain.batch(0)
    model.register_forward_pre_hook(lambda *_: torch.rand(()).ndim or None)
    model.register_buffer("repeated", torch.arange(8).expand(4, 8))
    compressor = actnn.compressor_of(model)

    def everything():
        grads = [p.grad for p in model.parameters()]
        tensors = [*model.state_dict().values(), *grads, torch.get_rng_state()]
        return [x.tolist() for x in tensors], compressor.state_dict(), compressor.report().rows

    before, audit = everything(), actnn.audit(model, lambda model: model(batch), draws=1)
    assert everything() == before
    compressor._budget.controller = compressor._controller.rehearsal()
    exact, lossy = gradients(plain, batch), gradients(model, batch)
    assert [row["parameter"] for row in audit.rows] == [n for n, _ in model.named_parameters()]
    assert audit.rows[0]["error"] == pytest.approx(
        float((exact[0] - lossy[0]).norm() / exact[0].norm()), rel=1e-3
    )
    assert f"error {audit.error:.3g}" in str(audit)


@pytest.mark.parametrize(("options", "verdict"), [({}, "fine"), ({"bits": 2}, "too noisy")])
def test_an_audit_opens_with_a_verdict_and_lists_the_worst_first(plain, options, verdict):
    model = settled(copy.deepcopy(plain), 6, **options)
    audit = actnn.audit(model, lambda: model(model.batch(0)))
    lines, worst = str(audit).splitlines(), max(audit.rows, key=lambda row: row["error"])
    assert lines[0].startswith(f"Verdict: {verdict}")
    assert f"{audit.noise:.2g}" in lines[0]
    assert lines[lines.index("") + 2].startswith(worst["parameter"])
    assert 0.5 < audit.noise / true_noise(model, plain)[0] < 2


def test_an_audit_refuses_a_batch_that_changes():
    model, numbers = actnn.compress(Transformer()), iter(range(2))
    with pytest.raises(ValueError, match="same batch"):
        actnn.audit(model, lambda: model(model.batch(next(numbers))))


def test_tensors_that_share_a_trial_are_measured_as_if_alone(monkeypatch):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = (nn.ModuleList(nn.Linear(32, 32) for _ in "abc") for _ in "ab")

        def forward(self, x):
            return F.gelu(sum(up(down(x)) for up, down in zip(self.up, self.down, strict=True)))

    def measured():
        torch.manual_seed(0)
        model, runs[:] = actnn.compress(nn.Sequential(Adapted(), Adapted())), []
        for _ in range(3):
            model(torch.randn(64, 32)).square().sum().backward()
        return actnn.compressor_of(model).state_dict()["tensors"], len(runs)

    runs, run_backward, in_groups = [], trials.run_backward, trials._in_groups
    monkeypatch.setattr(trials, "run_backward", lambda *x: runs.append(1) or run_backward(*x))
    together, few = measured()
    monkeypatch.setattr(trials, "_in_groups", lambda x, y: in_groups(dict.fromkeys(x), y))
    alone, many = measured()
    assert few < 0.7 * many
    assert len(together) >= 8
    assert together == {key: pytest.approx(x, rel=1e-4) for key, x in alone.items()}
