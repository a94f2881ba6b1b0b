"""The mean of many compressed gradients approaches the exact one, and an audit shows if not."""

from types import SimpleNamespace

import pytest
import torch
from checking import as_block
from operator_cases import CASES
from torch import nn

import actnn
from actnn.plan.entry import Size
from actnn.plan.widths import within_noise
from actnn.rules.table import Kind

NOISY = [
    *(
        "gelu",
        "tanh",
        "elu",
        "mul, by itself",
        "div, by a statistic",
        "conv 2d",
        "layer norm",
        "linear",
    ),
    *(
        "einsum, three",
        "cross entropy, mean, smoothed",
        "log_softmax, gathered",
        "logsumexp",
        "softmax",
    ),
    *("attention", "attention, dropout", "attention by hand", "messages"),
    *(f"derived: {name}" for name in ("swiglu", "concatenation", "dropout", "rms norm by hand")),
    *(f"derived: batch norm, {name}" for name in ("relu", "relu6", "upsampled")),
]


class Case(nn.Module):
    """Each activation gets an offset of zeros, whose gradient is its own."""

    def __init__(self, name):
        super().__init__()
        self.function, self.inputs = CASES[name].function, CASES[name].inputs()
        if "eager" not in CASES[name].paths:
            self.function = as_block(self.function)
        self.offsets = nn.ParameterDict()
        for at, x in enumerate(self.inputs):
            if x.requires_grad:
                self.offsets[str(at)] = x if isinstance(x, nn.Parameter) else torch.zeros_like(x)

    def operand(self, at, x):
        is_activation = x.requires_grad and not isinstance(x, nn.Parameter)
        return x + self.offsets[str(at)] if is_activation else x

    def forward(self):
        out = self.function(*(self.operand(*each) for each in enumerate(self.inputs)))
        return (out * torch.randn_like(out)).sum()


def audited(name, draws, **options):
    model = actnn.compress(Case(name), bits=4, adaptive=False, **options)
    return actnn.audit(model, lambda: model(), draws=draws)


@pytest.mark.parametrize("name", NOISY)
@pytest.mark.sampled(2)
def test_the_noise_averages_out(name):
    audit = audited(name, 24)
    assert audit.error > 0.02
    assert audit.bias < audit.error / 7  # so the mean of fifty draws is still mostly noise


def test_an_audit_finds_the_bias_of_rounding_to_nearest():
    audit = audited("linear", 3, rounding="nearest")
    assert audit.bias == pytest.approx(audit.error, rel=1e-3)
    assert audit.rows[1]["bias"] > 0.05
    assert f"bias {audit.bias:.2g}" in str(audit)
    with pytest.raises(ValueError, match="draws"):
        audited("linear", 0)


def test_attention_gets_more_bits_for_the_same_harm_to_one_parameter():
    harm = SimpleNamespace(total=0.1, mean=0.1, worst=20.0)
    estimates = SimpleNamespace(variance=1.0, sensitivity=lambda _: harm)
    sizes = {kind.name: Size(4096, 2, kind) for kind in (Kind.CURVED, Kind.EXPONENTIAL)}
    assert within_noise(estimates, sizes, 0.1, {}) == {"CURVED": 4, "EXPONENTIAL": 5}
