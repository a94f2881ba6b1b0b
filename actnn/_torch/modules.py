"""Which modules are running, read from the call stack.

Hooks would have to sit on every layer, and they outlive Ctrl-C.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from actnn._torch.features import COMPRESSION, private

SCOPED_FORWARD = "_scoped_forward"  # the code name of the forward that `compress` swaps in
_MODULE_CALL: types.CodeType = private("nn.Module._call_impl.__code__", COMPRESSION)


def running_modules() -> Iterator[nn.Module]:
    """Those whose forward is running in this thread, innermost first."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL or code.co_name == SCOPED_FORWARD:
            yield frame.f_locals["self"]
        frame = frame.f_back


def innermost_module(skipped: int) -> dict[str, Any]:
    """The attributes of the first of `running_modules`, quickly; empty if there is none.

    So many frames above the caller are known to be no module's.
    """
    frame: types.FrameType | None = sys._getframe(2 + skipped)
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL or code.co_name == SCOPED_FORWARD:
            attributes: dict[str, Any] = frame.f_locals["self"].__dict__
            return attributes
        frame = frame.f_back
    return {}
