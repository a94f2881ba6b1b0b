"""Notices tensors that change between forward and backward with no new version.

Note [Weights that change]
Autograd's version counters miss writes through `.data`. PyTorch's gradient is still right then if
it has saved a result, where we compute that result again from the weight. So a cut copies the
small weights and buffers that it recomputes from, and compares a fingerprint of the large ones.
The same goes for arguments that have no gradient, such as a noise that a loop refills.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from actnn._torch.dispatch import is_fake, is_ordinary
from actnn.codec.noise import is_capturing
from actnn.noise.recording import Transfer

_SAMPLES = 61


def _fingerprint(x: Tensor, is_sampled: bool) -> Tensor:
    x = torch.view_as_real(x) if x.is_complex() else x
    if is_sampled and x.is_contiguous():
        count = min(_SAMPLES, x.numel())
        found = x.as_strided(
            (count,), (max(1, (x.numel() - 1) // count - 1) | 1,) if x.numel() > 4 * count else (1,)
        )
        return found.float() if found.element_size() == 1 else found
    return x.sum(dtype=torch.float32).view(1)


def take(tensors: Sequence[Tensor], is_sampled: Sequence[bool]) -> Tensor:
    """A parameter is sampled, since it changes as a whole. A buffer may change row by row."""
    return torch.cat([*map(_fingerprint, tensors, is_sampled)])


def by_device(tensors: Iterable[Tensor], are_sampled: bool = False) -> list[Tensor]:
    """Return a fingerprint for each device, of those tensors that have memory of their own."""
    groups: dict[torch.device, list[Tensor]] = {}
    for x in tensors:
        if is_ordinary(x) and x.untyped_storage().nbytes():
            groups.setdefault(x.device, []).append(x)
    with torch.no_grad():
        return [
            take(each, [are_sampled or isinstance(x, torch.nn.Parameter) for x in each])
            for each in groups.values()
        ]


class WeightChecks:
    """Compares fingerprints. On an accelerator the verdict is read when it has arrived."""

    def __init__(self) -> None:
        self._verdicts: list[tuple[Tensor, str]] = []
        self._sent: list[tuple[Transfer, list[str]]] = []

    def compare(self, before: Tensor, now: Tensor, block: str) -> None:
        if is_fake(now) or is_capturing(now.device):
            return
        if now.is_cpu:
            if not torch.equal(before.view(torch.uint8), now.view(torch.uint8)):
                raise changed(block)
        else:
            self._verdicts.append(
                ((before.view(torch.uint8) != now.view(torch.uint8)).any(), block)
            )

    def poll(self) -> None:
        """Raise if an earlier backward pass has met a change. This never waits for the device."""
        if self._verdicts:
            flags, blocks = zip(*self._verdicts, strict=True)
            self._sent.append((Transfer(flags), [*blocks]))
            self._verdicts = []
        while self._sent and self._sent[0][0].has_arrived():
            transfer, names = self._sent.pop(0)
            for has_changed, block in zip(transfer.read(), names, strict=True):
                if has_changed:
                    raise changed(block)


def changed(block: str, what: str = "a tensor", how: str = "a write through .data") -> RuntimeError:
    return RuntimeError(
        f"{what} that {block!r} reads has changed between the forward and the backward pass, "
        f"as by {how}, and actnn recomputes activations from it. Pass exclude=[{block!r}] to "
        "actnn.compress, or exclude the module inside it that reads it."
    )
