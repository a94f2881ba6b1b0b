"""Builds the CUDA library for the host, against the headers in this folder."""

import tempfile
from pathlib import Path

import pytest

from actnn.cpp_extension import build

HEADERS = Path(__file__).parent


def compiler():
    return build.find_compiler() or pytest.skip("needs a C++ compiler")


def build_emulated(folder, sources=build.SOURCES, flags=()):
    # Two blocks at most, so that small tensors already go round the kernels' grid-stride loops.
    base = [*compiler(), *build.HOST_FLAGS, "-O1", "-fno-strict-aliasing", "-DACTNN_MOST_BLOCKS=2"]
    base += [f"-I{HEADERS}", f"-I{sources}", *flags]
    with tempfile.TemporaryDirectory() as scratch:
        commands = [[*base, "-xc++", source] for source in sorted(sources.glob("cuda/*.cu"))]
        objects = build.compile_all(commands, Path(scratch))
        build.run([*base, "-shared", *objects, "-o", folder / build.library_name("cuda")])
    return folder
