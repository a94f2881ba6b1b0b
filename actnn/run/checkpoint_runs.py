"""Watches a checkpointed function run twice: on its exact inputs, then on the packed ones."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn._torch.checkpoints import unobserved
from actnn._torch.dispatch import is_ordinary
from actnn.codec.autocast import autocast_off
from actnn.codec.layout import DTYPES
from actnn.noise.probe import is_readable
from actnn.noise.recording import Drift
from actnn.noise.sketch import sketch
from actnn.rules.registry import spellings
from actnn.run.nodes import tensors_in
from actnn.saved.entry import Entry
from actnn.tape import LEAST_ELEMENTS, Kind

_CONVOLUTIONS = (f"conv{kind}{count}d" for kind in ("", "_transpose") for count in (1, 2, 3))
LAYERS = set(spellings("linear", "addmm", *_CONVOLUTIONS))
_PRODUCTS = LAYERS | set(spellings("matmul", "__matmul__", "mm", "bmm", "einsum"))
_SIGNS = set(spellings("relu", "relu_", "relu6", "leaky_relu", "leaky_relu_"))
_DECISIONS = {Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.item, Tensor.tolist}


class Sample(NamedTuple):
    shape: torch.Size
    is_sign: bool
    sketch: Tensor


class CheckpointRun:
    """What one run of a checkpointed function has read and computed."""

    def __init__(
        self, inputs: Iterable[Tensor], takes_samples: bool, entries: Sequence[Entry] = ()
    ) -> None:
        self.entries = entries  # what the inputs are rebuilt from
        self.samples: list[Sample] = []
        # What Python has read of the inputs. The graph of the first run is built on it.
        self.decisions: list[object] = []
        self.takes_samples = takes_samples
        self.has_seen_graphs = False  # compiled ones, which ran without their back end for it
        self._active = weakref.WeakSet(x.untyped_storage() for x in inputs)

    def is_active(self, x: Tensor) -> bool:
        """Whether it follows from the inputs. A reentrant checkpoint has no graph to tell."""
        return is_ordinary(x) and x.untyped_storage() in self._active

    def see(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if function in _DECISIONS:
            is_discrete = function is Tensor.__bool__ or not args[0].is_floating_point()
            if is_discrete and self.is_active(args[0]):
                self.decisions.append(list(result) if isinstance(result, list) else result)
            return
        result = args[0] if function is Tensor.__setitem__ else result
        if not isinstance(result, (Tensor, tuple, list)) or isinstance(result, torch.Size):
            return
        if active := list(filter(self.is_active, tensors_in([*args, *kwargs.values()]))):
            self._active.update(x.untyped_storage() for x in tensors_in([result]) if is_ordinary(x))
            if function in _SIGNS and isinstance(result, Tensor):
                for entry in self.entries:
                    entry.note_reader(Kind.RECTIFIED)
                self._sample(result, is_sign=True)
            elif function in _PRODUCTS:
                self._sample(active[0], is_sign=False)

    def drift_in(self, second_run: CheckpointRun, note: Callable[[Tensor], int]) -> Drift:
        drift = Drift({each: each.variance for each in self.entries if each.variance}, [], [])
        for exact, lossy in zip(self.samples, second_run.samples, strict=False):
            error = exact.sketch - lossy.sketch if exact.shape == lossy.shape else exact.sketch
            (drift.signs if exact.is_sign else drift.operands).append(
                (note(error), note(exact.sketch))
            )
        return drift

    def _sample(self, x: Tensor, is_sign: bool) -> None:
        """A product's backward reads its operands, and a ReLU's only their signs."""
        if (
            self.takes_samples
            and is_readable(x)
            and x.dtype in DTYPES
            and x.numel() >= LEAST_ELEMENTS
        ):
            with unobserved(), autocast_off(x.device):
                read = (x > 0).to(x.dtype) if is_sign else x.detach()
                self.samples.append(Sample(x.shape, is_sign, sketch(read)))
