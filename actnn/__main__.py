"""`python -m actnn`: versions, and which back ends are live or why not."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Sequence

import torch

import actnn
from actnn.codec import backends
from actnn.cpp_extension import loader


def _status(device: torch.device) -> str:
    try:
        return f"native kernels ({backends.open_native(device).target}), self-check passed"
    except loader.UnavailableError as error:
        return f"PyTorch reference; {backends.explain(device.type, error)}"


def main(arguments: Sequence[str] = ()) -> None:
    argparse.ArgumentParser(
        "python -m actnn",
        description="Prints the versions, and for each device whether the native kernels are on.",
        epilog="To train with less memory, call actnn.compress(model) in your own script.",
    ).parse_args(arguments)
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
