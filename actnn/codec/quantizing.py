"""`quantize`: checks its options, and picks the format that has them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec import arguments, calibration, noise
from actnn.codec.calibration import Clip
from actnn.codec.encoding import encode, encode_general, encode_result
from actnn.codec.general import Layout, Values
from actnn.codec.layout import GROUP, ROUNDINGS, GroupSize, Rounding, densified, flat
from actnn.codec.packed import Packed, has_rows_apart
from actnn.codec.projection import Projection
from actnn.codec.standardize import along_dimension

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor] | None] = {
    None: None,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "silu": F.silu,
}
_ONE_GRID = 'scale="pow2"', "clip", "qparams"
_ZERO_POINT = "keep_zero", *_ONE_GRID
_MIXING = "rotate", "channel_dim", "project"
_GENERAL = *_ZERO_POINT, "group_size", 'rounding="nearest"', "over 8 bits", "a width for each row"
# Any option of the first kind with any other of the second is refused.
_CONFLICTS = [
    (_ONE_GRID, _ONE_GRID, "each of them sets the grid"),
    (_ONE_GRID, ("a group_size below the tensor", "a width for each row"), "one grid serves all"),
    (("keep_zero", 'scale="pow2"'), ('rounding="dither"',), "dither does not keep zeros exact"),
    (_ZERO_POINT, _MIXING, "zero would no longer have a code of its own"),
    (("activation",), (*_MIXING, "per_group"), "it would need the whole result at once"),
    (("rotate", "per_group"), _GENERAL, "only groups of 256 at up to 8 bits, unbiased, have it"),
    (("project",), ("channel_dim",), "the projection mixes the channels"),
]


def quantize(
    x: Tensor,
    bits: int | Tensor,
    *,
    seed: int | None = None,
    rounding: Rounding | None = None,
    group_size: GroupSize | None = None,
    channel_dim: int | None = None,
    rotate: bool = False,
    per_group: bool = False,
    keep_zero: bool = False,
    scale: Literal["pow2"] | None = None,
    clip: Clip | None = None,
    qparams: tuple[float, int] | None = None,
    activation: str | None = None,
    project: float | None = None,
) -> Packed:
    """Pack `x` into codes of `bits` bits. docs/more/quantize.md has each format.

    Args:
        x: float32, bfloat16 or float16, of any shape and strides.
        bits: 1 to 8 or 16, or an integer tensor with a width for each row `x[i]`. With
            `group_size`, `scale`, `clip` or `qparams`, any from 1 to 16.
        seed: fixes the rounding noise. By default every call has new noise, which follows from
            `torch.manual_seed` but draws nothing from torch's random streams.
        rounding: "dither", "stochastic" or "nearest", which is biased. The default is "nearest"
            with `scale`, `clip` or `qparams`, else "stochastic" with `keep_zero`, else "dither".
        group_size: how many elements share a grid: a number (256), "row" or "tensor".
        channel_dim: centre and scale each slice along this dimension first.
        rotate: spread each outlier over 16 elements with a Hadamard rotation first.
        per_group: give groups with a wide range more bits and others fewer, `bits` on average.
        keep_zero: use an integer zero point, so that zeros come back exactly.
        scale: "pow2" for signed fixed point with one exponent.
        clip: one grid, as `choose_qparams` chooses it.
        qparams: one grid, `(scale, zero_point)`. Values outside it saturate.
        activation: quantize "relu", "tanh", "sigmoid", "gelu" or "silu" of `x`, never held whole.
        project: keep this share of the last dimension, by a random projection.
    """
    arguments.check_tensor(x)
    _check_options(**locals())
    seed = (
        noise.fresh_seed() if seed is None else noise.scramble(arguments.whole_number("seed", seed))
    )
    has_one_grid = bool(scale or clip or qparams is not None)
    rounding = rounding or ("nearest" if has_one_grid else "stochastic" if keep_zero else "dither")
    original = densified(x.detach())
    projection = None if project is None else Projection.of(x.shape[-1], project, ~seed)
    dense = projection.down(original).contiguous() if projection else original
    widths = bits.to(x.device, torch.int64) if isinstance(bits, Tensor) else int(bits)
    by_row = group_size == "row" or isinstance(bits, Tensor)
    if by_row and not has_rows_apart(dense):
        dense = dense.contiguous()
    axes = [along_dimension(dense, channel_dim)] if channel_dim is not None and x.numel() else []
    function, exponent = _ACTIVATIONS[activation], None
    is_fast = (
        group_size in (None, GROUP) and rounding != "nearest" and not (has_one_grid or keep_zero)
    )
    if is_fast and isinstance(widths, int) and widths <= 8:
        if function is None:
            packed = encode(dense, widths, seed, rounding, rotate, axes, per_group)
        else:
            packed = encode_result(function, dense, widths, seed, rounding)
    else:
        rows = len(dense) if dense.dim() > 1 else 1
        size = "row" if by_row else "tensor" if has_one_grid else group_size or GROUP
        group = (
            dense.numel() // max(1, rows if by_row else 1) if isinstance(size, str) else int(size)
        )
        table = None
        if isinstance(widths, Tensor) and not dense.numel():
            widths = 1
        elif has_one_grid and isinstance(widths, int):
            values = Values(flat(dense), function)
            step, zero, exponent = _one_grid(values, widths, clip, qparams, keep_zero)
            table = dense.new_tensor([[zero], [step]], dtype=torch.float32)[:, : dense.numel()]
        each_row = rows if isinstance(widths, Tensor) else 0
        layout = Layout(max(1, group), keep_zero or has_one_grid, by_row, each_row)
        packed = encode_general(dense, widths, seed, rounding, layout, axes, function, table)
    return replace(
        packed, shape=x.shape, strides=original.stride(), projection=projection, exponent=exponent
    )


def _one_grid(
    values: Values, bits: int, clip: Clip | None, qparams: tuple[float, int] | None, keep_zero: bool
) -> tuple[float, int, int | None]:
    """Return the step, the zero point, and the exponent of a fixed-point format."""
    name = "clip" if clip else 'scale="pow2"' if qparams is None else "qparams"
    low, high = calibration.finite_range(values, name)
    if clip:
        return *calibration.qparams_of(low, high, values, bits, clip, keep_zero), None
    if qparams is not None:
        return float(qparams[0]), int(qparams[1]), None
    exponent = calibration.shared_exponent(low, high, bits)
    return 2.0**-exponent, 2 ** (bits - 1), exponent


def _check_options(x: Tensor, bits: int | Tensor, **given: Any) -> None:
    for name in ("rotate", "per_group", "keep_zero"):
        arguments.check_flag(name, given[name])
    choices = {
        "rounding": ROUNDINGS,
        "scale": ["pow2"],
        "clip": get_args(Clip),
        "activation": _ACTIVATIONS,
    }
    for name, names in choices.items():
        arguments.check_choice(name, given[name], [None, *names])
    group_size, dim = given["group_size"], given["channel_dim"]
    arguments.check_group_size(group_size)
    arguments.check_projection(given["project"])
    if dim is not None and not -x.dim() <= arguments.whole_number("channel_dim", dim) < x.dim():
        raise ValueError(f"channel_dim {dim} is no dimension of shape {tuple(x.shape)}")
    if given["project"] is not None and x.dim() < 2:
        raise ValueError(f"project needs rows of features, not shape {tuple(x.shape)}")
    width = None if isinstance(bits, Tensor) else arguments.width_in(bits, 16)
    used = {name for name, value in given.items() if value is not None and value is not False}
    if width and 8 < width < 16 and not used & {"group_size", "scale", "clip", "qparams"}:
        raise ValueError(f"bits must be from 1 to 8, or 16; {width} needs a group_size or one grid")
    derived = {
        'scale="pow2"': given["scale"],
        f'rounding="{given["rounding"]}"': True,
        "over 8 bits": width and width > 8,
        "a width for each row": width is None,
        "a group_size below the tensor": group_size not in (None, "tensor"),
    }
    used |= {name for name, applies in derived.items() if applies}
    used -= {"group_size"} if group_size == GROUP else set()
    for ones, others, reason in _CONFLICTS:
        for one, other in ((a, b) for a in ones for b in others if a != b and {a, b} <= used):
            raise ValueError(f"{one} cannot be combined with {other}: {reason}")
    if isinstance(bits, Tensor):
        _check_row_widths(x, bits, group_size)
    elif given["scale"] and bits < 2:
        raise ValueError('scale="pow2" needs 2 to 16 bits: one is the sign')
    elif given["qparams"] is not None:
        _check_qparams(given["qparams"], bits)


def _check_row_widths(x: Tensor, bits: Tensor, group_size: object) -> None:
    if group_size not in (None, "row"):
        raise ValueError(f'a width for each row needs group_size="row", not {group_size!r}')
    if bits.is_floating_point() or bits.is_complex() or bits.dtype == torch.bool:
        raise TypeError(f"bits must hold whole numbers, not {bits.dtype}")
    if bits.shape != (rows := x.shape[:1] if x.dim() > 1 else (1,)):
        raise ValueError(f"bits has shape {tuple(bits.shape)}, but x has {rows[0]} rows")
    for extreme in bits.aminmax() if len(bits) else ():
        arguments.width_in(int(extreme), 16)


def _check_qparams(qparams: Any, bits: int) -> None:
    try:
        step, zero = (each.item() if isinstance(each, Tensor) else each for each in qparams)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"qparams must be a pair (scale, zero_point), not {qparams!r}") from None
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= arguments.number("the scale in qparams", step) <= limits.max:
        raise ValueError(f"the scale in qparams must be a positive, finite float32, not {step}")
    if not 0 <= arguments.whole_number("the zero point in qparams", zero) < 2**bits:
        raise ValueError(
            f"at {bits} bits the zero point must be from 0 to {2**bits - 1}, not {zero}"
        )
