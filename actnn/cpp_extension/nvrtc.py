"""Compiles CUDA source with the NVRTC that torch's CUDA builds ship, and caches it on disk."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from actnn.cpp_extension.build import SOURCES
from actnn.cpp_extension.loader import UnavailableError

_OPTIONS = "--std=c++17", "--device-as-default-execution-space"
# A fused multiply-add rounds differently, so a source must allow it by having this line.
MAY_FUSE = "// Multiplies and adds may be fused.\n"
_DIGEST_BYTES = 32
# Machine code is not compatible between these chips (Jetson, Drive) and their desktop neighbours.
_TEGRA = frozenset({53, 62, 72, 87, 88, 101, 110})
_MOST_THREADS = 8  # the ranks of a job share the cores

_ahead: dict[tuple[str, str], Future[bytes]] = {}  # by source and target


@functools.cache
def _library() -> ctypes.CDLL:
    """Return the NVRTC that torch has loaded, or else the one that was installed with it."""
    major = (torch.version.cuda or "").partition(".")[0]
    name = f"nvrtc64_{major}0_0.dll" if os.name == "nt" else f"libnvrtc.so.{major}"
    home = Path(torch.__file__).parent
    folders = [home / "lib", *sorted(home.parent.glob("nvidia/*/lib"))]
    # It opens these by their names alone, which finds only what is loaded or on the system's path.
    for path in (x for each in folders for x in each.glob(f"libnvrtc-builtins.so.{major}.*")):
        with suppress(OSError):
            ctypes.CDLL(str(path))
    for place in (name, *(each / name for each in folders)):
        with suppress(OSError):
            return ctypes.CDLL(str(place))
    raise UnavailableError(f"{name}, which comes with torch's CUDA builds, was not found")


def version() -> str:
    major, minor = c_int(), c_int()
    _library().nvrtcVersion(byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def _architectures() -> list[int]:
    count = c_int()
    _library().nvrtcGetNumSupportedArchs(byref(count))
    _library().nvrtcGetSupportedArchs(known := (c_int * count.value)())
    return list(known)


def target_for(architecture: int) -> str:
    """Return a target for machine code that runs on this GPU, or else for PTX for its driver."""
    if architecture in (known := _architectures()):
        return f"sm_{architecture}"
    if not (older := [each for each in known if each < architecture and each not in _TEGRA]):
        raise UnavailableError(f"NVRTC {version()} does not compile for sm_{architecture}")
    is_compatible = max(older) // 10 == architecture // 10 and architecture not in _TEGRA
    return f"{'sm' if is_compatible else 'compute'}_{max(older)}"


def _output(program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    _library()[f"nvrtcGet{kind}Size"](program, byref(size))
    _library()[f"nvrtcGet{kind}"](program, buffer := ctypes.create_string_buffer(size.value))
    return buffer.raw


def compiled(source: str, target: str, options: Sequence[str] = ()) -> tuple[bytes, str]:
    """Return what the driver loads, and the compiler's log."""
    library, program = _library(), c_void_p()
    words = [*_OPTIONS, f"--gpu-architecture={target}", f"--include-path={SOURCES}", *options]
    words.append(f"--fmad={str(MAY_FUSE in source).lower()}")
    library.nvrtcCreateProgram(byref(program), source.encode(), b"actnn.cu", 0, None, None)
    try:
        listed = (c_char_p * len(words))(*map(os.fsencode, words))
        status = library.nvrtcCompileProgram(program, len(words), listed)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise UnavailableError(f"NVRTC {version()} failed with status {status}: {log}")
        return _output(program, "CUBIN" if target.startswith("sm") else "PTX"), log
    finally:
        library.nvrtcDestroyProgram(byref(program))


@functools.cache
def _fingerprint() -> bytes:
    """Return a digest of all that a kernel depends on, beside its own source and its target."""
    headers = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("cuda/*")])
    texts = repr((version(), _OPTIONS)).encode(), *map(Path.read_bytes, headers)
    return hashlib.sha256(b"".join(texts)).digest()


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "actnn")
    return Path(os.environ.get("ACTNN_CACHE_DIR") or usual)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "actnn-nvrtc")


def compile_ahead(source: str, target: str) -> None:
    """Start on another thread what `image_of` will be asked for, which reports any failure."""
    if (source, target) not in _ahead:
        _ahead[source, target] = _pool().submit(_cached_image, source, target)


def image_of(source: str, target: str) -> bytes:
    """Return what the driver loads. It never waits behind other kernels that are compiled ahead."""
    started = _ahead.pop((source, target), None)
    if started is None or started.cancel():
        return _cached_image(source, target)
    return started.result()


def _cached_image(source: str, target: str) -> bytes:
    """Read the image from the cache, or compile it. An unwritable cache costs only time."""
    path = cache_folder() / hashlib.sha256(_fingerprint() + (target + source).encode()).hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    image, _ = compiled(source, target)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The ranks of a job compile at once, and none must see another's file half written.
        # Unlike a file from `tempfile`, this one gets the mode that the umask allows.
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(hashlib.sha256(image).digest() + image)
        draft.replace(path)
    return image
