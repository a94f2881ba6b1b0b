"""Tries the one line on many architectures, in float32, bfloat16 and autocast.

    python experiments/sweep.py [names...] [--output result.json]

For each: whether the forward bits are the same, the cosine between the exact gradient and that at
8 bits, and how many times less the forward pass leaves allocated at 4 bits.
"""

from __future__ import annotations

import argparse
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bfloat16
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES
from arguments import add_some_of
from measuring import step_memory, write_results
from torch import Tensor
from tqdm import tqdm

import actnn

PRECISIONS = ("float32", "bfloat16", "autocast")


class Trial:
    def __init__(self, name: str, precision: str) -> None:
        torch.manual_seed(0)
        self.model, self._inputs = ARCHITECTURES[name]()
        self._dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self._autocast = precision == "autocast"
        self.model.train().to(self._dtype)
        first = None if isinstance(self._inputs, dict) else self._inputs[0]
        if (
            precision != "float32"
            and len(self._inputs) == 1
            and first is not None
            and first.dim() == 4
        ):
            self._inputs = (first[:2],)  # many processors have only slow bfloat16 convolutions

    def _fresh(self, x: Tensor) -> Tensor:
        """A copy, as a data loader makes one: holding on to it counts."""
        return x.to(self._dtype, copy=True) if x.is_floating_point() else x

    def output(self) -> Tensor:
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=self._autocast):
            if isinstance(self._inputs, dict):
                output = self.model(**{key: self._fresh(x) for key, x in self._inputs.items()})
            else:
                output = self.model(*map(self._fresh, self._inputs))
        return output if isinstance(output, Tensor) else output[0]

    def gradient(self) -> tuple[Tensor, Tensor]:
        self.model.zero_grad()
        output = self.output()
        _project(output).backward()
        found = [p.grad.flatten() for p in self.model.parameters() if p.grad is not None]
        return output.detach(), torch.cat(found).double()

    def held(self) -> int:
        return step_memory(lambda: _project(self.output())).held


class _Projection(torch.autograd.Function):
    """A loss with a fixed random gradient that keeps nothing, so that only the model counts."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        ctx.shape = output.shape
        return output.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * torch.randn(ctx.shape, generator=torch.Generator().manual_seed(2))


_project = _Projection.apply


def measure(name: str, precision: str) -> dict[str, Any]:
    trial = Trial(name, precision)
    try:
        expected, exact = trial.gradient()
    except (RuntimeError, NotImplementedError) as error:
        if precision == "float32":
            raise
        return {"plain_pytorch_fails": str(error).splitlines()[0]}
    before = trial.held()
    actnn.compress(trial.model, bits=8, adaptive=False)
    actnn.compressor_of(trial.model).freeze()  # it would only take time
    output, lossy = trial.gradient()
    actnn.compress(trial.model, bits=4, adaptive=False)
    actnn.compressor_of(trial.model).freeze()
    return {
        "same_bits": torch.equal(output, expected),
        "cosine": F.cosine_similarity(exact, lossy, 0, 0).item(),
        "held": before / trial.held(),
    }


def table(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Over all models. In some precisions plain PyTorch fails on a few."""
    yield "| precision | models | same forward bits | held: least | median | most | least cosine |"
    yield "|---" * 7 + "|"
    for precision in PRECISIONS:
        runs = [row[precision] for row in results.values() if "cosine" in row[precision]]
        held = [run["held"] for run in runs]
        cells = (
            *(precision, len(runs), sum(run["same_bits"] for run in runs)),
            *(f"{each(held):.1f}x" for each in (min, statistics.median, max)),
            f"{min(run['cosine'] for run in runs):.4f}",
        )
        yield f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_some_of(parser, "names", ARCHITECTURES)
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    bfloat16.emulate_if_needed(torch.device("cpu"), torch.bfloat16)
    results = {
        name: {precision: measure(name, precision) for precision in PRECISIONS}
        for name in tqdm(args.names, leave=False, disable=None)
    }
    print(*table(results), sep="\n")
    write_results(args.output, torch.device("cpu"), results)


if __name__ == "__main__":
    main()
