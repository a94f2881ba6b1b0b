"""`python -m actnn`: versions, and which back ends are live or why not; and `estimate`."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Sequence

import torch

import actnn
from actnn.codec import backends
from actnn.cpp_extension import loader
from actnn.named_models import named_model


def _status(device: torch.device) -> str:
    try:
        return f"native kernels ({backends.open_native(device).target}), self-check passed"
    except loader.UnavailableError as error:
        return f"PyTorch reference; {backends.explain(device.type, error)}"


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"it must be at least 1, not {number}")
    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m actnn",
        description="Prints the versions, and for each device whether the native kernels are on.",
        epilog="To train with less memory, call actnn.compress(model) in your own script.",
    )
    estimate = parser.add_subparsers(dest="command").add_parser(
        "estimate", help="the modelled peak and time of each way to train a model in bfloat16"
    )
    estimate.add_argument("model", help="of timm, or a causal language model's name or folder")
    estimate.add_argument("--batch", type=_positive, default=1)
    estimate.add_argument("--length", type=_positive, help="in tokens, or an image's side")
    estimate.add_argument("--lora-rank", type=_positive, help="on all linear layers")
    estimate.add_argument("--plan-for", default="h100", help="the hardware (default: h100)")
    estimate.add_argument("--memory", help="such as 80GiB, to say how large a batch would fit")
    estimate.add_argument("--plot", metavar="FILE", help="also save a picture")
    return parser


def main(arguments: Sequence[str] = ()) -> None:
    options = (parser := _parser()).parse_args(arguments)
    if options.command is None:
        _print_status()
        return
    try:
        model, loss = named_model(options.model, options.batch, options.length, options.lora_rank)
        print(
            found := actnn.estimate(model, loss, plan_for=options.plan_for, memory=options.memory)
        )
        if options.plot:
            found.plot(options.plot)
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))


def _print_status() -> None:
    print(
        f"actnn {actnn.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    )
    print(f"cpu: {_status(torch.device('cpu'))}; {torch.get_num_threads()} threads")
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        print(f"{device} ({torch.cuda.get_device_name(device)}): {_status(device)}")
    if not torch.cuda.device_count():
        print("cuda: torch sees no GPU")
    print("other devices: PyTorch reference")


if __name__ == "__main__":
    main(sys.argv[1:])
