"""Checks of the arguments of the public functions."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor

from actnn.codec.layout import DTYPES


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def width_in(bits: object, most: int) -> int:
    if not 1 <= (width := whole_number("bits", bits)) <= most:
        raise ValueError(f"bits must be from 1 to {most}, not {bits}")
    return width


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {list(filter(None, choices))}, not {value!r}")


def check_tensor(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be float32, bfloat16 or float16, not {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x must be a dense tensor, not a sparse or nested one")


def check_group_size(value: object) -> None:
    if isinstance(value, str):
        if value not in ("row", "tensor"):
            raise ValueError(f'group_size must be a number, "row" or "tensor", not {value!r}')
    elif value is not None and whole_number("group_size", value) < 1:
        raise ValueError(f"group_size must be at least 1, not {value}")


def check_projection(share: object) -> None:
    if share is not None and not 0 < number("project", share) <= 1:
        raise ValueError(f"project is the share of features to keep, above 0 up to 1, not {share}")
