"""The command-line arguments that the experiments share."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from pathlib import Path

import torch


def parser_for(description: str, output: Path | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--output", type=Path, default=output)
    return parser


def add_some_of(parser: argparse.ArgumentParser, name: str, known: Collection[str]) -> None:
    """Any of them, or by default all. Before Python 3.12, `choices` would refuse that default."""

    def checked(text: str) -> str:
        if text not in known:
            raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(known)}")
        return text

    parser.add_argument(name, nargs="*", type=checked, default=list(known))
