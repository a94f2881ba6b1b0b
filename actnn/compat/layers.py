"""The old layers. Inside a compressed model they are PyTorch's; alone, each opens a scope."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from actnn.compat.settings import current_options, swapping
from actnn.compressor import Compressor
from actnn.scope import thread

__all__ = [
    "QAvgPool2d",
    "QBatchNorm1d",
    "QBatchNorm2d",
    "QBatchNorm3d",
    "QConv1d",
    "QConv2d",
    "QConv3d",
    "QConvTranspose1d",
    "QConvTranspose2d",
    "QConvTranspose3d",
    "QDropout",
    "QLinear",
    "QMaxPool2d",
    "QReLU",
    "QSyncBatchNorm",
]

# One for all layers, so that no two share their noise.
_compressors: dict[tuple[Any, ...], Compressor] = {}


def _compressor_for(options: dict[str, Any]) -> Compressor:
    key = tuple(options.values())
    if key not in _compressors:
        # A layer sees too little of the model to measure noise, or to trade bits with another.
        compressor = Compressor(**options)
        compressor.freeze()
        compressor._advice.silence()
        _compressors[key] = compressor
    return _compressors[key]


class _Layer(nn.Module):
    def __init__(self, *args: Any, group: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        plain: Callable[..., Any] = super().forward
        if torch.compiler.is_compiling() or thread.scope is not None:
            return plain(input, *args, **kwargs)
        with swapping([input]):
            if (options := current_options()) is None:
                return plain(input, *args, **kwargs)
            with _compressor_for(options):
                return plain(input, *args, **kwargs)


class QLinear(_Layer, nn.Linear):
    pass


class QConv1d(_Layer, nn.Conv1d):
    pass


class QConv2d(_Layer, nn.Conv2d):
    pass


class QConv3d(_Layer, nn.Conv3d):
    pass


class QConvTranspose1d(_Layer, nn.ConvTranspose1d):
    pass


class QConvTranspose2d(_Layer, nn.ConvTranspose2d):
    pass


class QConvTranspose3d(_Layer, nn.ConvTranspose3d):
    pass


class QBatchNorm1d(_Layer, nn.BatchNorm1d):
    pass


class QBatchNorm2d(_Layer, nn.BatchNorm2d):
    pass


class QBatchNorm3d(_Layer, nn.BatchNorm3d):
    pass


class QSyncBatchNorm(_Layer, nn.SyncBatchNorm):
    pass


class QReLU(_Layer, nn.ReLU):
    pass


class QDropout(_Layer, nn.Dropout):
    pass


class QMaxPool2d(_Layer, nn.MaxPool2d):
    pass


class QAvgPool2d(_Layer, nn.AvgPool2d):
    pass
