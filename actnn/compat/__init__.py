"""The interface of the 2021 ActNN library, as a thin layer over `compress` and the codec."""

from actnn.compat.dataloader import DataLoader
from actnn.compat.layers import (
    QAvgPool2d,
    QBatchNorm1d,
    QBatchNorm2d,
    QBatchNorm3d,
    QConv1d,
    QConv2d,
    QConv3d,
    QConvTranspose1d,
    QConvTranspose2d,
    QConvTranspose3d,
    QDropout,
    QLinear,
    QMaxPool2d,
    QReLU,
    QSyncBatchNorm,
)
from actnn.compat.memory import compute_tensor_bytes, get_memory_usage
from actnn.compat.module import QModule
from actnn.compat.rows import pack_single_precision, unpack_single_precision
from actnn.compat.settings import QScheme, config, set_optimization_level

__all__ = [
    "DataLoader",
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
    "QModule",
    "QReLU",
    "QScheme",
    "QSyncBatchNorm",
    "compute_tensor_bytes",
    "config",
    "get_memory_usage",
    "pack_single_precision",
    "set_optimization_level",
    "unpack_single_precision",
]
