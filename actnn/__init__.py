"""Activation-compressed training for PyTorch."""

from actnn.auditing import Audit, audit
from actnn.codec.packed import Packed, quantize
from actnn.compressor import Compressor, compress, compressor_of, remove, report
from actnn.ops.custom import register_rule, save_for_backward, saved_tensors
from actnn.reporting import Report

__version__ = "0.1.0"
__all__ = [
    "Audit",
    "Compressor",
    "Packed",
    "Report",
    "audit",
    "compress",
    "compressor_of",
    "quantize",
    "register_rule",
    "remove",
    "report",
    "save_for_backward",
    "saved_tensors",
]
