"""Activation-compressed training for PyTorch."""

from actnn import compat, dataloader, layers
from actnn.auditing import Audit, audit
from actnn.codec.calibration import choose_qparams
from actnn.codec.packed import Packed
from actnn.codec.quantizing import quantize
from actnn.compat import *  # noqa: F403
from actnn.compressor import Compressor, compress, compressor_of, remove, report
from actnn.custom import register_rule, save_for_backward, saved_tensors
from actnn.estimating import estimate
from actnn.reporting import Report
from actnn.reporting.estimate import Estimate
from actnn.resuming import ResumeCallback

__version__ = "0.3.0"
__all__ = [
    "Audit",
    "Compressor",
    "Estimate",
    "Packed",
    "Report",
    "ResumeCallback",
    "audit",
    "choose_qparams",
    "compat",
    "compress",
    "compressor_of",
    "dataloader",
    "estimate",
    "layers",
    "quantize",
    "register_rule",
    "remove",
    "report",
    "save_for_backward",
    "saved_tensors",
]
__all__ += compat.__all__  # where old scripts import them
