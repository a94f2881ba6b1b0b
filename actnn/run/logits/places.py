"""`Place`: which rows of a matrix a tensor stands for, and how it arranges them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Place(NamedTuple):
    height: int  # of the matrix
    rows: Tensor | None  # none twice; None for all in their order
    lead: tuple[int, ...]  # the tensor's shape, less the dimension of the classes
    axis: int  # that dimension

    def is_like(self, other: Place) -> bool:
        """As far as can be told without reading the rows."""
        return self.rows is other.rows and (self[0], *self[2:]) == (other[0], *other[2:])

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.lead)

    def numbers(self, device: torch.device) -> Tensor:
        return torch.arange(self.height, device=device) if self.rows is None else self.rows

    def flags(self, device: torch.device) -> Tensor | None:
        """A column that marks its rows. None if it has all."""
        if self.rows is None or self.count == self.height:
            return None
        none = torch.zeros(self.height, 1, dtype=torch.bool, device=device)
        return none.index_fill_(0, self.rows, True)

    def arranged(self, by_row: Tensor) -> Tensor:
        """From a line for each row of the matrix, to the tensor's arrangement."""
        chosen = by_row if self.rows is None else by_row.index_select(0, self.rows)
        return chosen.view(*self.lead, by_row.shape[1]).movedim(-1, self.axis)

    def lines(self, x: Tensor) -> Tensor:
        """From the tensor's arrangement, to a line for each of its own rows."""
        x = x.movedim(self.axis, -1)
        return x.expand(*self.lead, -1).reshape(self.count, x.shape[-1])

    def by_row(self, x: Tensor, fill: int = 0) -> Tensor:
        """Undoes `arranged`."""
        lines = self.lines(x)
        if self.rows is None:
            return lines
        return lines.new_full((self.height, lines.shape[1]), fill).index_copy_(0, self.rows, lines)
