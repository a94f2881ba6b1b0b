"""A quick part of experiments/sweep.py: unchanged models from other libraries."""

import pytest
import sweep
from checking import needs

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore")]

QUICK = {
    "ResNet-18": "torchvision",
    "ConvNeXt": "timm",
    "BERT, eager attention": "transformers",
    "Llama, LoRA with dropout": "peft",
    "Mixtral": "transformers",
    "T5": "transformers",
    "nn.Transformer": "torch",
    "3D U-Net": "torch",
    "GCN, sparse matrix": "torch_geometric",
    "GAT": "torch_geometric",
}
CASES = [(name, "float32") for name in QUICK]
CASES += [
    (name, each) for name in ("Llama, LoRA with dropout", "T5") for each in ("bfloat16", "autocast")
]
ALWAYS = ("ResNet-18", "float32"), ("Llama, LoRA with dropout", "bfloat16"), ("Mixtral", "float32")
CASES = [x if x in ALWAYS else pytest.param(*x, marks=pytest.mark.slow) for x in CASES]


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_same_bits_close_gradient_and_less_memory(name, precision):
    needs(QUICK[name])
    result = sweep.measure(name, precision)
    assert result["same_bits"]
    assert 0.999 <= result["cosine"] < 1
    if precision == "float32":
        assert result["held"] >= 6
