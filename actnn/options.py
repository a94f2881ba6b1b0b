"""The options of `compress` and `Compressor`, checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from actnn.codec.packed import whole_number

Exclusion = str | type[nn.Module]


@dataclass(frozen=True)
class Options:
    bits: int
    exclude: tuple[Exclusion, ...]

    def matching(self, name: str | None, module: nn.Module) -> list[Exclusion]:
        """The entries of `exclude` that name this very module."""
        return [
            each
            for each in self.exclude
            if (
                isinstance(module, each)
                if isinstance(each, type)
                else name is not None and (name == each or fnmatchcase(name, each))
            )
        ]


def checked_options(
    bits: object, adaptive: object, exclude: Exclusion | Iterable[Exclusion] | None
) -> Options:
    width = whole_number("bits", bits)
    if not 1 <= width <= 8:
        raise ValueError(f"bits must be from 1 to 8, not {bits}")
    if not isinstance(adaptive, bool):
        raise TypeError(f"adaptive must be True or False, not {adaptive!r}")
    if adaptive:
        raise ValueError("adaptive=True is not available: every packed tensor has `bits` bits")
    if exclude is None:
        exclude = ()
    entries = (
        (exclude,)
        if isinstance(exclude, (str, type, nn.Module)) or not isinstance(exclude, Iterable)
        else tuple(exclude)
    )
    for each in entries:
        if not (isinstance(each, str) or (isinstance(each, type) and issubclass(each, nn.Module))):
            raise TypeError(f"exclude takes module names and module types, not {each!r}")
    return Options(width, entries)
