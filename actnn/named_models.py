"""A model of transformers or timm by its name, on the meta device, with the loss of a batch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Loaded = tuple[nn.Module, Callable[[], Tensor]]
_TOKENS = 2048


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"this needs {name}: pip install {name}") from None


def _language_model(name: str, batch: int, length: int | None) -> Loaded:
    transformers = _library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        raise ValueError(f"{name!r} is no model of timm, nor of transformers: {error}") from None
    model = transformers.AutoModelForCausalLM.from_config(config)
    most = getattr(config, "max_position_embeddings", None) or _TOKENS
    tokens = torch.zeros(batch, length or min(most, _TOKENS), dtype=torch.int64)
    return model, lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss


def _classifier(name: str, batch: int, side: int | None) -> Loaded:
    model = _library("timm").create_model(name)
    channels, *sides = model.pretrained_cfg["input_size"]
    images = torch.empty(batch, channels, *([side] * 2 if side else sides), dtype=torch.bfloat16)
    labels = torch.zeros(batch, dtype=torch.int64)
    return model, lambda: F.cross_entropy(model(images), labels)


def _is_of_timm(name: str) -> bool:
    try:
        return bool(_library("timm").is_model(name))
    except ValueError:
        return False


def named_model(name: str, batch: int, length: int | None, lora_rank: int | None) -> Loaded:
    """In bfloat16. `length` is in tokens, or an image's side."""
    own = name.strip().removeprefix("timm/")
    make, name = (_classifier, own) if _is_of_timm(own) else (_language_model, name.strip())
    peft = _library("peft") if lora_rank else None
    with torch.device("meta"):
        model, loss = make(name, batch, length)
        if peft is not None:  # it changes the model in place
            peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))
    return model.bfloat16().train(), loss
