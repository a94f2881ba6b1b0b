"""A random projection of the last dimension that comes back without bias. It keeps only a seed."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from actnn.codec.autocast import autocast_off
from actnn.codec.noise import group_keys


class Projection(NamedTuple):
    features: int
    kept: int
    seed: int

    @classmethod
    def of(cls, features: int, share: float, seed: int) -> Projection:
        return cls(features, max(1, math.ceil(features * share - 1e-9)), seed)

    def down(self, x: Tensor) -> Tensor:
        with autocast_off(x.device):
            return x @ self._matrix(x)

    def up(self, projected: Tensor) -> Tensor:
        with autocast_off(projected.device):
            # The whole factor comes here, in the values, so that it is not rounded twice.
            return (projected @ self._matrix(projected).T).mul_(1 / (self.kept * self._entry**2))

    @property
    def _entry(self) -> float:
        """Return a power of two, which every type holds exactly, that keeps sums in range."""
        return 2.0 ** -(self.kept.bit_length() // 2)

    def _matrix(self, like: Tensor) -> Tensor:
        seed = torch.full((1,), self.seed, dtype=torch.int64, device=like.device)
        bits = group_keys(seed, 0, self.features * self.kept).view(self.features, self.kept) & 1
        return bits.to(like.dtype).mul_(2).sub_(1).mul_(self._entry)
