"""What lazy logits ask of the compressor that made them, and what they tell it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from actnn.plan.hardware import Hardware


class Host(Protocol):
    """Lazy logits call it for as long as they live, also after the pass and during backward."""

    def hardware(self, device: torch.device) -> Hardware:
        """Return the cost model for which slices are sized."""

    def slice_bytes(self) -> int | None:
        """Return the working memory that slices may take now, or None if there is no budget.

        In a head's backward this includes the gradients that it returns, as in `note_head`.
        """

    def note_head(
        self, shape: Sequence[int], held: int, least_working: int, usual_working: int
    ) -> None:
        """Record deferred logits of this shape, which hold `held` bytes until backward.

        The backward of a cross-entropy takes `least_working` more bytes with the smallest slices,
        and `usual_working` with those that it would choose.
        """

    def note_whole(self, operator: str, nbytes: int) -> None:
        """Record that `operator` cannot run in slices, and is about to allocate `nbytes`."""
