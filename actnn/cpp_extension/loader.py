"""Opens a native library and declares the C interface of actnn.h to ctypes."""

from __future__ import annotations

import ctypes
import struct
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from actnn.cpp_extension.build import SOURCES, library_name, note_name

ABI_VERSION = 3


class UnavailableError(Exception):
    """A native library cannot be used. The message says why."""


# The structures of every step. As bytes they are made in a fraction of a ctypes.Structure's time.
LAUNCH = struct.Struct("P3i0P")
FORMAT = struct.Struct("q4i Pqq Pqq P")
TABLE = struct.Struct("PPPq2i")
LAYOUT = struct.Struct("q6i8q")
KEEP_JOB = struct.Struct("PqPPQP4P2i")
REBUILD_JOB = struct.Struct("PqPPqqPq2i")


class Windows(ctypes.Structure):
    _fields_ = (
        ("count", c_int64),
        ("inner", c_int64),
        ("places", c_int64),
        ("origins", c_void_p),
        ("offsets", c_void_p),
        ("size", c_int32),
        ("bits", c_int32),
    )


class Grids(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("count", "group", "row")),
        *((name, c_int32) for name in ("dtype", "bits", "rounding", "zero_point")),
        *((name, c_void_p) for name in ("table", "starts", "seed")),
    )


_BUFFER = (c_void_p, c_int64)
_ELEMENTS = (c_int32, c_int64, c_void_p)
_KERNELS: dict[str, tuple[Any, ...]] = {
    "pack": (c_char_p, c_void_p, c_uint64, c_void_p, *_BUFFER),
    "unpack": (c_char_p, *_BUFFER, c_int64, c_int64, c_int32, *_BUFFER, c_void_p),
    "scale_matrix": (c_int32, c_int64, c_int64, *[c_void_p] * 4),
    "fill_tables": (c_char_p, c_int32),
    "keep": (c_char_p, c_char_p),
    "rebuild": (c_char_p, c_char_p),
    "encode": (POINTER(Grids), *_BUFFER, c_void_p, c_int64, c_int64),
    "decode": (POINTER(Grids), *_BUFFER, c_void_p, c_int64, c_int64),
    "rectify": (POINTER(Grids), *_BUFFER),
    "pack_mask": (*_ELEMENTS, c_float, c_float, c_void_p, c_int32, *_BUFFER),
    "apply_mask": (*_ELEMENTS, *_BUFFER, c_int64, c_float, c_float, c_void_p),
    "pack_positions": (POINTER(Windows), c_void_p, *_BUFFER),
    "unpack_positions": (POINTER(Windows), *_BUFFER, c_void_p),
}


class Library:
    def __init__(self, path: Path) -> None:
        try:
            self._c = ctypes.CDLL(str(path))
            if self._c.actnn_abi_version() != ABI_VERSION:
                raise UnavailableError(f"{path} was built for another version of actnn")
            self.kernels = {name: getattr(self._c, f"actnn_{name}") for name in _KERNELS}
        except (OSError, AttributeError) as error:
            raise UnavailableError(f"the library does not load: {error}") from None
        for name, kernel in self.kernels.items():
            kernel.argtypes = (c_char_p, *_KERNELS[name])
        self._c.actnn_target.restype = self._c.actnn_error_text.restype = c_char_p
        self.target: str = self._c.actnn_target().decode()

    def call(self, kernel: str, launch: bytes, *arguments: object) -> None:
        if status := self.kernels[kernel](launch, *arguments):
            raise self.error(kernel, status)

    def error(self, kernel: str, status: int) -> Exception:
        text = self._c.actnn_error_text(status).decode()
        return (ValueError if status < 0 else RuntimeError)(f"actnn {kernel}: {text}")


def load(kind: str, folder: Path = SOURCES) -> Library:
    """The library for "cpu" or "cuda"."""
    path, note = folder / library_name(kind), folder / note_name(kind)
    if not path.exists():
        raise UnavailableError(note.read_text() if note.exists() else "they were never built")
    return Library(path)
