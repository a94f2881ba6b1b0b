"""Finds the model that an experiment names: one of ours, or the user's own."""

from __future__ import annotations

import argparse
import inspect
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from models import SIZES, WORKLOADS, Workload, classifying
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_NAMES = (
    f"{', '.join(WORKLOADS)}, torchvision:NAME, timm:NAME, hf:NAME, or file.py:function, which "
    "returns a model and a function that gives its loss on a new batch"
)


def _torchvision(name: str, batch: int = 8, side: int = 224) -> Workload:
    from torchvision.models import get_model

    return classifying(get_model(name), batch, 3, side, side)


def _timm(name: str, batch: int = 8, side: int = 0) -> Workload:
    from timm import create_model

    model = create_model(name)
    channels, *sides = model.pretrained_cfg["input_size"]
    return classifying(model, batch, channels, *([side, side] if side else sides))


def _hugging_face(name: str, batch: int = 4, length: int = 256, side: int = 0) -> Workload:
    """An image classifier or a language model, from the hub or a folder. Only its shape is read."""
    import transformers as hf

    config = hf.AutoConfig.from_pretrained(name)
    if type(config) in hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        model = hf.AutoModelForImageClassification.from_config(config)
        side = side or getattr(config, "image_size", 224)
        return classifying(model, batch, getattr(config, "num_channels", 3), side, side)
    config.use_cache = False
    kind = hf.AutoModelForCausalLM
    if config.is_encoder_decoder:
        kind = hf.AutoModelForSeq2SeqLM
    elif type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING:
        kind = hf.AutoModelForMaskedLM

    def loss(model: nn.Module) -> Tensor:
        words, device = config.get_text_config().vocab_size, next(model.parameters()).device
        tokens = torch.randint(words, (batch, length), device=device)
        return model(input_ids=tokens, labels=tokens).loss

    return Workload(kind.from_config(config), loss)


_LIBRARIES = {"torchvision": _torchvision, "timm": _timm, "hf": _hugging_face}


def _maker(name: str, size: str) -> Callable[..., Any]:
    if name in WORKLOADS:
        make, *sizes = WORKLOADS[name]
        names = inspect.signature(make).parameters
        return partial(make, **dict(zip(names, sizes[SIZES.index(size)], strict=False)))
    library, _, rest = name.partition(":")
    if library in _LIBRARIES:
        return partial(_LIBRARIES[library], rest)
    file, _, function = name.rpartition(":")
    if not Path(file).is_file():
        raise SystemExit(f"{name!r} is none of {_NAMES}")
    # Its neighbours come first, and may have the names of ours.
    sys.path.insert(0, str(Path(file).resolve().parent))
    for neighbour in Path(file).parent.glob("*.py"):
        if Path(__file__).with_name(neighbour.name).exists():
            sys.modules.pop(neighbour.stem, None)
    if not callable(make := runpy.run_path(file).get(function)):
        raise SystemExit(f"{file} has no function {function!r}")
    return make


def shape_of(name: str, size: str, changes: dict[str, int]) -> dict[str, int]:
    """The numbers that the model is made with."""
    known = inspect.signature(_maker(name, size)).parameters
    if unknown := changes.keys() - known.keys():
        raise SystemExit(f"{name} takes {list(known)}, not {sorted(unknown)}")
    return {key: x.default for key, x in known.items() if type(x.default) is int} | changes


def load(
    name: str, size: str, device: torch.device, dtype: torch.dtype, **changes: int
) -> Workload:
    make, shape = _maker(name, size), shape_of(name, size, changes)
    torch.manual_seed(0)
    with device:
        made = make(**shape)
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise SystemExit(f"{name} must return a model and a function that gives its loss")
    return Workload(made[0].to(device, dtype).train(), made[1])


@contextmanager
def without_memory(name: str, size: str, **changes: int) -> Iterator[Workload]:
    """In bfloat16. In here, tensors have shapes but no values."""
    usual = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.bfloat16)  # a fake weight cannot be converted
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield Workload(*_maker(name, size)(**shape_of(name, size, changes)))
    finally:
        torch.set_default_dtype(usual)


def _number(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"write a whole number like batch=32, not {text!r}")
    return name, int(value)


def add_arguments(parser: argparse.ArgumentParser, models: list[str]) -> None:
    parser.add_argument("models", nargs="*", default=models, help=_NAMES)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--set", type=_number, nargs="+", default=[], metavar="NAME=NUMBER")
