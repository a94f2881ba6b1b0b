"""Opens the CPU library, whose interface is cpu/actnn.h."""

from __future__ import annotations

import ctypes
from pathlib import Path

from actnn.cpp_extension.build import LIBRARY, NOTE, SOURCES

ABI_VERSION = 6
LEVELS = "portable", "AVX2", "AVX-512"
KERNELS = (
    "scale_columns",
    "pack_mask",
    "apply_mask",
    "pack_positions",
    "unpack_positions",
    "encode",
    "decode",
    "rectify",
)


class UnavailableError(Exception):
    """The native kernels cannot be used. The message says why."""


class Library:
    """Its functions take their structures as bytes, which are quicker to make than ctypes' own."""

    def __init__(self, path: Path) -> None:
        try:
            library = ctypes.CDLL(str(path))
            if library.actnn_abi_version() != ABI_VERSION:
                raise UnavailableError(f"{path} was built for another version of actnn")
            self.kernels = {name: library[f"actnn_{name}"] for name in ("run", *KERNELS)}
        except (OSError, AttributeError) as error:
            raise UnavailableError(f"the library does not load: {error}") from None
        self.level: int = library.actnn_level()  # among LEVELS


def load(folder: Path = SOURCES) -> Library:
    path, note = folder / LIBRARY, folder / NOTE
    if not path.exists():
        raise UnavailableError(note.read_text() if note.exists() else "they were never built")
    return Library(path)
