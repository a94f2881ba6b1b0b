"""Checks plain data against a description, so that a damaged state is refused when it is loaded."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# A check is one of these, `bool` or `str`, a dict of checks for a record, or a tuple for a row.
Check = Any


class Number(NamedTuple):
    kind: type
    least: float = 0
    most: float = 2**62


class Items(NamedTuple):
    """A list, or with `is_dict` a dict whose keys are text."""

    each: Check
    is_dict: bool = False


class Maybe(NamedTuple):
    """None, or else this."""

    check: Check


class Where(NamedTuple):
    check: Check
    holds: Callable[[Any], object]


def check(value: Any, expected: Check, path: str) -> None:
    """Raises a ValueError that names the first part that is not as expected."""
    parts: list[tuple[Any, Any, Check]] = []
    if isinstance(expected, Maybe):
        return None if value is None else check(value, expected.check, path)
    if isinstance(expected, Where):
        check(value, expected.check, path)
        fits = bool(expected.holds(value))
    elif isinstance(expected, Number):
        is_number = type(value) in (int, expected.kind) and abs(value) < math.inf
        fits = is_number and expected.least <= value <= expected.most
    elif isinstance(expected, Items) and expected.is_dict:
        if fits := isinstance(value, Mapping) and all(type(key) is str for key in value):
            parts = [(key, x, expected.each) for key, x in value.items()]
    elif isinstance(expected, Items):
        if fits := isinstance(value, (list, tuple)):
            parts = [(at, x, expected.each) for at, x in enumerate(value)]
    elif isinstance(expected, dict):
        if isinstance(value, Mapping) and (odd := value.keys() ^ expected.keys()):
            name = min(odd, key=str)
            raise ValueError(f"{path} {'lacks' if name in expected else 'cannot have'} {name!r}")
        if fits := isinstance(value, Mapping):
            parts = [(key, value[key], each) for key, each in expected.items()]
    elif isinstance(expected, tuple):
        if fits := isinstance(value, (list, tuple)) and len(value) == len(expected):
            parts = [(at, value[at], each) for at, each in enumerate(expected)]
    else:
        fits = type(value) is expected
    if not fits:
        raise ValueError(f"{path} cannot be {value!r:.60}")
    for key, part, each in parts:
        check(part, each, f"{path}[{key!r}]")
