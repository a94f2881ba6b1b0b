"""Programs in plain PyTorch: the definition of every term, and the back end of last resort."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from actnn.codec import code_reference
from actnn.codec.layout import GROUP, ceil_div, chunks, flat
from actnn.codec.programs.program import Program
from actnn.codec.programs.terms import Instruction

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda x: x,
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "multiply_add": lambda a, b, c: a * b + c,
    "standardize": lambda x, centre, factor: (x - centre) * factor,
    "clamp": torch.clamp,
    "at_least": torch.clamp_min,
    "choose": lambda flag, a, b: torch.where(flag != 0, a, b),
    "equal": lambda a, b: (a == b).float(),
    "finite_or_one": lambda x: x.nan_to_num(1.0, 1.0, 1.0),
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "normal_cdf": lambda x, _: torch.special.ndtr(x),
    "to_bfloat16": lambda x: x.bfloat16().float(),
    "to_float16": lambda x: x.half().float(),
    "reciprocal": torch.reciprocal,
    "inverse_sqrt": torch.rsqrt,
    "low_half": lambda x: (x.view(torch.int32) << 16).view(torch.float32),
}


def region(program: Program, step: Instruction, tensors: Sequence[Tensor]) -> Tensor:
    """Return what a step reads or writes, flat. A dense tensor begins at the first element."""
    assert step.place is not None
    slot, at, dtype = step.place
    skipped = program.first * dtype.itemsize if step.op == "dense" else 0
    memory = flat(tensors[slot].detach()).view(torch.uint8)
    return memory[at + skipped : at + program.extent(step)].view(dtype)


def run(program: Program, tensors: Sequence[Tensor], seed: int, salt: Tensor | None) -> None:
    steps, device = [line.step for line in program.lines], tensors[-1].device
    regions: list[Any] = [step.place and region(program, step, tensors) for step in steps]
    last_uses = {each: at for at, line in enumerate(program.lines) for each in line.operands}
    for step, memory in zip(steps, regions, strict=True):
        if step.op == "pack" and step.coding:
            code_reference.begin(memory, step.coding, seed, salt)
    for start, stop in chunks(program.first, program.stop, device, math.lcm(program.width, GROUP)):
        chunk = _Chunk(start, stop, program.first, tensors)
        values: dict[int, Tensor] = {}
        for at, (step, operands, _) in enumerate(program.lines):
            given = [values[each] for each in operands]
            if step.op in _FUNCTIONS:
                values[at] = _FUNCTIONS[step.op](*given).expand(stop - start)
            else:
                values[at] = getattr(chunk, step.op)(step, regions[at], *given)
            for each in {each for each in operands if last_uses[each] == at}:
                del values[each]


class _Chunk:
    """The steps that are not functions, on the elements `start` to `stop`."""

    def __init__(self, start: int, stop: int, first: int, tensors: Sequence[Tensor]) -> None:
        self._start, self._stop, self._tensors = start, stop, tensors
        self._stretch, self._device = slice(start - first, stop - first), tensors[-1].device

    def _channels(self, step: Instruction) -> Tensor:
        return (
            torch.arange(self._start, self._stop, device=self._device) // step.inner % step.channels
        )

    def _coded(self, step: Instruction) -> tuple[Any, Tensor | None, int, int]:
        assert step.coding is not None
        starts = None if step.coding.starts is None else self._tensors[step.coding.starts]
        return step.coding, starts, self._start, self._stop

    def number(self, step: Instruction, _: None) -> Tensor:
        # A tensor, because torch divides by a number through its reciprocal, which rounds twice.
        return torch.full((1,), step.number, dtype=torch.float32, device=self._device)

    def dense(self, _: Instruction, memory: Tensor) -> Tensor:
        return memory[self._stretch].float()

    def vector(self, step: Instruction, memory: Tensor) -> Tensor:
        return memory[self._channels(step)].float()

    def position(self, step: Instruction, _: None) -> Tensor:
        return self._channels(step).float()

    def codes(self, step: Instruction, memory: Tensor) -> Tensor:
        return code_reference.unpack(memory, *self._coded(step))

    def masked(self, _: Instruction, memory: Tensor, x: Tensor) -> Tensor:
        return x.where(code_reference.mask_bits(memory, self._start, self._stop), 0.0)

    def row_sum(self, step: Instruction, _: None, a: Tensor, b: Tensor | float = 1.0) -> Tensor:
        return (a * b).view(-1, step.inner).sum(1, keepdim=True).expand(-1, step.inner).flatten()

    def store(self, step: Instruction, memory: Tensor, x: Tensor) -> None:
        memory[self._stretch] = x.clamp(-step.number, step.number)

    def table(self, step: Instruction, memory: Tensor, x: Tensor) -> None:
        entries = memory[ceil_div(self._start, step.inner) : ceil_div(self._stop, step.inner)]
        entries.copy_(x[-self._start % step.inner :: step.inner][: len(entries)])

    def pack(self, step: Instruction, memory: Tensor, x: Tensor) -> None:
        code_reference.pack(x, memory, *self._coded(step))
