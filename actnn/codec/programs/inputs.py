"""`Inputs`: the tensors that a formula reads, gathered while it is put together."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter, ge

import torch
from torch import Tensor

from actnn._torch.dispatch import dispatch_modes
from actnn.codec import operators  # noqa: F401  (registers `run`)
from actnn.codec.backends import backend_for
from actnn.codec.layout import DTYPES
from actnn.codec.noise import replay_salt
from actnn.codec.programs import terms
from actnn.codec.programs.program import Program, program_for
from actnn.codec.programs.terms import Formula, Varying

_bytes_of = attrgetter("nbytes")


def as_vector(x: Tensor) -> Tensor:
    """Return `x` in a type and a layout that a program can read, copied only if it must be."""
    return x if x.dtype in DTYPES and x.is_contiguous() else x.detach().float().contiguous()


class Inputs(list[Tensor]):
    """All are dense, and on one device."""

    def slot(self, x: Tensor) -> int:
        for nth, each in enumerate(self):
            if each is x:  # so that what is read twice is decoded once
                return nth
        self.append(x)
        return len(self) - 1

    def dense(self, x: Tensor, first: int = 0) -> Formula:
        """`x` holds the elements from `first` on."""
        self.append(x)
        return terms.dense, len(self) - 1, -first * x.element_size(), x.dtype

    def vector(self, x: Tensor, inner: int) -> Formula:
        """`x` may be of any type and layout."""
        self.append(x := as_vector(x))
        return terms.vector, len(self) - 1, 0, x.dtype, Varying(x.numel()), inner

    def run(self, formula: Formula, first: int, stop: int, *outputs: Tensor, seed: int = 0) -> None:
        """Launch the formula once, on the elements `first` to `stop`."""
        count = len(self) + len(outputs)
        self.launch(program_for(formula, count, len(outputs), first, stop), outputs, seed)

    def launch(self, program: Program, outputs: Sequence[Tensor], seed: int = 0) -> None:
        """Run a program that was made for tensors like these.

        An output may be a dense input of its own type that it reads, if no later output reads that.
        """
        tensors = [*self, *outputs]
        device, is_watched, salt = outputs[0].device, dispatch_modes(), None
        if program.packs and (is_watched or outputs[0].is_cuda):
            salt = replay_salt(device)
        fits = all(map(ge, map(_bytes_of, tensors), program.sizes))
        # The operator says what is wrong.
        if is_watched or not fits or len({*map(Tensor.get_device, tensors)}) > 1:
            inputs = [x.detach() for x in self]
            torch.ops.actnn.run.default(program.number, inputs, [*outputs], seed, salt)
        else:
            backend_for(device).run(program, tensors, seed, salt)
