"""The mean of many compressed gradients approaches the exact one, and an audit shows if not."""

import pytest
import torch
from operator_cases import CASES
from torch import nn

import actnn
from actnn.rules.table import ATTENTION, RULES

# Cases in which noise passes through a rule: by what it reads, or by a value that is derived.
NOISY = [
    (RULES["gelu"], ["gelu", "tanh", "selu", "elu, steep", "derived: swiglu"]),
    (RULES["mul"], ["div, by a statistic", "messages", "derived: dropout"]),
    (RULES["pow"], ["mul, by itself", "derived: rms norm by hand"]),
    (ATTENTION, ["attention, dropout"]),
    (RULES["convolution"], ["conv 2d", "derived: concatenation"]),
    (RULES["mm"], ["linear", "einsum, three"]),
    (RULES["native_layer_norm"], ["layer norm"]),
    (RULES["native_batch_norm"], ["derived: batch norm, relu", "derived: batch norm, upsampled"]),
    (RULES["_softmax"], ["softmax", "attention by hand", "cross entropy, mean, smoothed"]),
    (RULES["_softmax"], ["log_softmax, gathered", "logsumexp"]),
]


class Case(nn.Module):
    """Each activation gets an offset of zeros, whose gradient is its own."""

    def __init__(self, name):
        super().__init__()
        self.function, self.inputs = CASES[name].function, CASES[name].inputs()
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


def test_every_kind_and_style_of_lossy_value_is_tried():
    lossy = {(rule.kind, rule.style) for rule in RULES.values() if rule.reads}
    assert lossy <= {(rule.kind, rule.style) for rule, _ in NOISY}


@pytest.mark.parametrize("name", [name for _, names in NOISY for name in names])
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
