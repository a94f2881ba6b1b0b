"""Small configurations of other people's models, with random weights, for the sweep."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import nn


class Built(NamedTuple):
    model: nn.Module
    inputs: dict[str, Any] | tuple[Any, ...]


def _images(batch: int = 16, side: int = 96) -> torch.Tensor:
    return torch.randn(batch, 3, side, side)


def _torchvision(name: str, batch: int = 16) -> Built:
    model = import_module("torchvision.models").get_model(name, num_classes=10)
    return Built(model, (_images(batch),))


def _timm(name: str, side: int = 96, batch: int = 16, **options: Any) -> Built:
    model = import_module("timm").create_model(name, num_classes=10, **options)
    return Built(model, (_images(batch, side),))


_ENCODER = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 384,
}
_TEXT = {**_ENCODER, "vocab_size": 1000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 32, "use_cache": False}
_BOTH = {
    "vocab_size": 1000,
    "d_model": 128,
    "decoder_start_token_id": 0,
    "pad_token_id": 0,
    "use_cache": False,
}
_BART = _BOTH | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 384}.items()
}


def _transformer(
    kind: str, task: str, config: dict[str, Any], attention: str | None = None
) -> nn.Module:
    library = import_module("transformers")
    automatic = getattr(library, f"AutoModel{task}")
    return automatic.from_config(
        library.AutoConfig.for_model(kind, **config), attn_implementation=attention
    )


def _text(kind: str, task: str, config: dict[str, Any], attention: str | None = None) -> Built:
    tokens, mask = torch.randint(3, 1000, (8, 128)), torch.ones(8, 128, dtype=torch.long)
    mask[0, 100:] = 0
    inputs = {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }
    return Built(_transformer(kind, task, config, attention), inputs)


_causal = partial(_text, task="ForCausalLM")


def _lora() -> Built:
    peft, (model, inputs) = import_module("peft"), _causal("llama", config=_DECODER)
    config = peft.LoraConfig(
        r=8, target_modules="all-linear", lora_dropout=0.05, init_lora_weights=False
    )
    return Built(peft.get_peft_model(model, config), inputs)


def _whisper() -> Built:
    config = _BART | {"max_source_positions": 150, "bos_token_id": 1, "eos_token_id": 2}
    inputs = {"input_features": torch.randn(8, 80, 300), "labels": torch.randint(3, 1000, (8, 64))}
    return Built(_transformer("whisper", "ForSpeechSeq2Seq", config), inputs)


def _wav2vec2() -> Built:
    config = _ENCODER | {"conv_dim": [64] * 7, "mask_time_prob": 0.0, "layerdrop": 0.0}
    return Built(_transformer("wav2vec2", "", config), {"input_values": torch.randn(4, 32000)})


def _diffusion() -> Built:
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    model = import_module("diffusers").UNet2DModel(
        block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=8, **blocks
    )
    return Built(model, (_images(4, 32), torch.arange(4) * 100))


def _unet3d() -> Built:
    return Built(import_module("models").UNet3d((8, 16, 32), 3), (torch.randn(1, 1, 32, 32, 32),))


def _stock_transformer() -> Built:
    model = nn.Transformer(128, 4, 2, 2, 384, batch_first=True)
    return Built(model, (torch.randn(8, 128, 128), torch.randn(8, 96, 128)))


def _graph(name: str, sparse: bool = False, **options: Any) -> Built:
    model = getattr(import_module("torch_geometric.nn.models"), name)(
        64, 256, 4, 10, dropout=0.2, **options
    )
    edges = torch.randint(2000, (2, 8000))
    if sparse:
        edges = import_module("torch_geometric.utils").to_torch_csr_tensor(edges, size=2000)
    return Built(model, (torch.randn(2000, 64), edges))


ARCHITECTURES: dict[str, Callable[[], Built]] = {
    "ResNet-18": partial(_torchvision, "resnet18"),
    "VGG-11": partial(_timm, "vgg11", side=64, mlp_ratio=0.0625),
    "DenseNet-121": partial(_torchvision, "densenet121", batch=4),
    "MobileNetV2": partial(_torchvision, "mobilenet_v2"),
    "MobileNetV3": partial(_torchvision, "mobilenet_v3_small"),
    "EfficientNet-B0": partial(_timm, "efficientnet_b0"),
    "ShuffleNetV2": partial(_torchvision, "shufflenet_v2_x1_0"),
    "SqueezeNet": partial(_torchvision, "squeezenet1_1"),
    "RegNetY": partial(_torchvision, "regnet_y_400mf"),
    "ConvNeXt": partial(_timm, "convnext_atto", ls_init_value=0.5),
    "NF-ResNet": partial(_timm, "test_nfnet", side=128),
    "Swin": partial(
        _timm,
        "swin_tiny_patch4_window7_224",
        side=112,
        img_size=112,
        embed_dim=48,
        depths=(2, 2),
        num_heads=(2, 4),
    ),
    "DeiT": partial(_timm, "deit_tiny_patch16_224", side=128, img_size=128, depth=3),
    "MLP-Mixer": partial(_timm, "mixer_s16_224", side=128, batch=4, img_size=128),
    "BERT": partial(_text, "bert", "ForMaskedLM", _TEXT),
    "BERT, eager attention": partial(_text, "bert", "ForMaskedLM", _TEXT, "eager"),
    "DeBERTa-v2": partial(_text, "deberta-v2", "ForMaskedLM", _TEXT),
    "ModernBERT": partial(_text, "modernbert", "ForMaskedLM", _TEXT),
    "GPT-NeoX": partial(_causal, "gpt_neox", config=_TEXT),
    "BLOOM": partial(
        _causal, "bloom", config={"vocab_size": 1000, "hidden_size": 128, "n_head": 4}
    ),
    "Qwen3": partial(_causal, "qwen3", config=_DECODER),
    "Gemma 2, eager attention": partial(_causal, "gemma2", config=_DECODER, attention="eager"),
    "Phi-3": partial(_causal, "phi3", config=_DECODER),
    "Llama, LoRA with dropout": _lora,
    "Mixtral": partial(_causal, "mixtral", config=_DECODER | {"num_local_experts": 4}),
    "OLMoE": partial(_causal, "olmoe", config=_TEXT | {"num_experts": 4, "num_experts_per_tok": 2}),
    "T5": partial(
        _text,
        "t5",
        "ForSeq2SeqLM",
        _BOTH | {"d_kv": 32, "d_ff": 384, "num_layers": 2, "num_heads": 4},
    ),
    "BART": partial(_text, "bart", "ForSeq2SeqLM", _BART),
    "nn.Transformer": _stock_transformer,
    "Whisper": _whisper,
    "wav2vec 2.0": _wav2vec2,
    "Diffusion U-Net": _diffusion,
    "3D U-Net": _unet3d,
    "GCN": partial(_graph, "GCN"),
    "GCN, sparse matrix": partial(_graph, "GCN", sparse=True),
    "GraphSAGE, sparse matrix": partial(_graph, "GraphSAGE", sparse=True),
    "GAT": partial(_graph, "GAT", heads=4),
    "GAT, sparse matrix": partial(_graph, "GAT", sparse=True, heads=4),
    "GIN": partial(_graph, "GIN"),
}
