"""Adds the native libraries to the build. All else is in pyproject.toml."""

from __future__ import annotations

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

try:
    from setuptools.command.bdist_wheel import bdist_wheel
except ImportError:  # setuptools before 70.1
    from wheel.bdist_wheel import bdist_wheel

PACKAGE = Path("actnn", "cpp_extension")
# By path: importing the package would need torch.
native = runpy.run_path(str(Path(__file__).resolve().parent / PACKAGE / "build.py"))


class BuildNative(build_ext):
    def run(self) -> None:
        try:
            native["build"](self._folder())
        except native["BuildError"] as error:
            raise CompileError(str(error)) from None

    def _folder(self) -> Path:
        return PACKAGE if self.inplace else Path(self.build_lib, PACKAGE)

    def get_outputs(self) -> list[str]:
        return [str(path) for path in self._folder().glob("libactnn_*")]

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class AnyPythonWheel(bdist_wheel):
    """The libraries include no Python header, so the wheel depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("actnn.cpp_extension.libactnn", sources=[])],
    cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel},
)
