"""Real data that needs no account: Fashion-MNIST, and Python's own manual and source."""

from __future__ import annotations

import gzip
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

_DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # from the package dataset-fashion-mnist


def fashion_mnist(train: bool) -> tuple[Tensor, Tensor]:
    """Standardised images and their labels (Xiao, Rasul and Vollgraf, 2017; MIT licence)."""
    if _DEBIAN.exists():
        stem = "train" if train else "t10k"
        pixels, labels = (
            torch.frombuffer(
                bytearray(gzip.decompress((_DEBIAN / f"{stem}-{name}-ubyte.gz").read_bytes())),
                dtype=torch.uint8,
                offset=header,
            )
            for name, header in (("images-idx3", 16), ("labels-idx1", 8))
        )
    else:
        from torchvision.datasets import FashionMNIST

        found = FashionMNIST(Path.home() / ".cache" / "actnn", train, download=True)
        pixels, labels = found.data, found.targets
    x = pixels.view(-1, 1, 28, 28).float()
    return (x - x.mean()) / x.std(), labels.long()


def standard_library(length: int) -> Tensor:
    """Passages of `length` bytes from the top-level modules of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = bytearray().join(each.read_bytes() for each in files)
    return torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, length, length)


def manual(tokenizer: str, length: int) -> Tensor:
    """Passages of `length` tokens, in order. A paragraph that the manual repeats comes once."""
    from transformers import AutoTokenizer

    paragraphs = (" ".join(each.split()) for page in topics.values() for each in page.split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs))
    ids = AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False).input_ids
    return torch.tensor(ids).unfold(0, length, length).contiguous()
