"""`Fusion`: one launch that reads stored values and tensors, element for element."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn._torch.dispatch import is_plain_gradient
from actnn.codec.geometry import Geometry, shared_geometry
from actnn.codec.layout import DTYPES, GROUP, with_strides
from actnn.codec.programs import terms
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.terms import Formula


class Spread(NamedTuple):
    """Element i of a layout takes number `i // inner % channels` of a broadcast tensor."""

    channels: int
    inner: int


@functools.lru_cache(maxsize=4096)
def spread_of(geometry: Geometry, layout: Geometry) -> Spread | None:
    """None if the numbers do not lie in that order, or the tensor has another shape."""
    lead = len(layout.shape) - len(geometry.shape)
    dims = [dim + lead for dim in geometry.moving_dims]
    if lead < 0 or not dims:
        return None if lead < 0 else Spread(1, GROUP)
    inner = layout.strides[dims[-1]]
    fits = all(
        geometry.shape[dim - lead] == layout.shape[dim]
        and geometry.strides[dim - lead] * inner == layout.strides[dim]
        for dim in dims
    )
    once = geometry.without_repeats
    return Spread(once.numel, inner) if fits and once.is_dense and not geometry.overlaps else None


class Fusion(Inputs):
    """Its methods give None for what cannot be read in the memory order of the dense `layout`."""

    def __init__(self, context: Any, layout: Geometry) -> None:
        """`context` is the `Context` of sources.py."""
        self.context, self.layout = context, layout

    def is_aligned(self, own: Geometry, view: Geometry) -> bool:
        """Whether element i of a value with its `own` layout is element i here, in this view."""
        layout = self.layout
        return own.numel == layout.numel and (
            view is layout or spread_of(view, layout) == (layout.numel, 1)
        )

    def tensor(self, x: Tensor, geometry: Geometry | None = None) -> Formula | None:
        """`geometry` is a view of `x`, which is then dense."""
        if x.dtype not in DTYPES or (self and x.get_device() != self[0].get_device()):
            return None
        view = geometry or shared_geometry(x.shape, x.stride())
        if (spread := spread_of(view, self.layout)) is None or not is_plain_gradient(x):
            return None
        if geometry is None and not view.is_dense:
            x = x.detach().as_strided((spread.channels,), (1,))
        place = self.slot(x), view.offset * x.element_size(), x.dtype
        return (
            (terms.dense, *place)
            if spread.channels == self.layout.numel
            else (terms.vector, *place, *spread)
        )

    def gradient(self, grad: Tensor) -> Formula | None:
        """Of the layout's shape. It is copied if need be, so ask for it last."""
        if grad.stride() == self.layout.strides and grad.dtype in DTYPES:
            return self.dense(grad)
        return self.tensor(grad) or self.tensor(with_strides(grad, self.layout.strides))

    def new(self, dtype: torch.dtype) -> Tensor:
        return self[0].new_empty_strided(self.layout.shape, self.layout.strides, dtype=dtype)

    def result(self, formula: Formula, dtype: torch.dtype) -> Tensor:
        """The formula's values, in the layout."""
        out = self.new(dtype)
        self.run((terms.store, formula, dtype), 0, self.layout.numel, out)
        return out
