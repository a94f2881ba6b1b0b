"""The kernels as `torch.ops.actnn.*`, declared once for all back ends.

They take flat, contiguous tensors and check everything that a raw pointer cannot show.
`Library.define` is used because a call costs a fraction of a `custom_op`'s.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from actnn._torch.dispatch import is_dispatch_watched
from actnn.codec.axes import Shapes, restored, standardized
from actnn.codec.backends import backend_for
from actnn.codec.layout import (
    AS_THEY_ARE,
    BY_LENGTHS,
    DTYPES,
    GROUP,
    NARROW_ROWS,
    ROUNDINGS,
    Grids,
    Sample,
    are_alike,
    ceil_div,
    code_bytes,
    position_bits,
    sections_of,
)
from actnn.codec.programs import terms
from actnn.codec.programs.program import BY_NUMBER, program_for
from actnn.codec.programs.terms import Coding

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("actnn", "DEF")
_BYTES, _INDICES = (torch.uint8,), (torch.int64,)


def operator(
    schema: str, fake: Callable[..., Any], *tags: torch.Tag
) -> Callable[[_Kernel], _Kernel]:
    def register(kernel: _Kernel) -> _Kernel:
        name = kernel.__name__
        _LIBRARY.define(name + schema, tags=tags)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"actnn::{name}", fake, lib=_LIBRARY)
        registered = getattr(torch.ops.actnn, name).default

        @functools.wraps(kernel)
        def call(*args: Any) -> Any:
            """The dispatcher would only come back to the kernel, at the cost of a small pack."""
            is_watched = torch.compiler.is_compiling() or is_dispatch_watched(args)
            return registered(*args) if is_watched else kernel(*args)

        return cast(_Kernel, call)

    return register


def _check(
    name: str, x: Tensor, dtypes: Sequence[torch.dtype], beside: Tensor, size: int | None = None
) -> None:
    if x.dtype not in dtypes or x.dim() != 1 or not x.is_contiguous() or x.device != beside.device:
        raise ValueError(f"{name} must be flat, contiguous, one of {dtypes} and on {beside.device}")
    if size is not None and x.numel() != size:
        raise ValueError(f"{name} is truncated or damaged: its size is {x.numel()}, not {size}")


def _check_table(
    name: str, x: Tensor | None, dtype: torch.dtype, channels: int, beside: Tensor
) -> None:
    if x is not None:
        if x.shape != (2, channels) or not x.is_contiguous():
            raise ValueError(f"{name} must be contiguous, with two rows of {channels}")
        _check(name, x.view(-1), (dtype,), beside)


def _checked_axes(bits: int, tables: list[Tensor], inners: list[int], beside: Tensor) -> Shapes:
    if not 1 <= bits <= 8:
        raise ValueError(f"bits must be from 1 to 8, not {bits}")
    if len(tables) > 2:
        raise ValueError("a tensor can be standardised along two axes at most")
    for table, inner in zip(tables, inners, strict=True):
        shape = table.shape
        shaped = len(shape) == 2 and shape[0] == 2 and shape[1] > 0 and inner > 0
        placed = table.is_contiguous() and table.device == beside.device
        if not (shaped and placed and table.dtype == torch.float32):
            raise ValueError(f"an axis needs a float32 table of two rows on {beside.device}")
    return Shapes((table.shape[1], inner) for table, inner in zip(tables, inners, strict=True))


def _coding(
    count: int, bits: int, dither: bool, rotate: bool, inputs: list[Tensor], starts: Tensor | None
) -> Coding:
    if starts is not None:
        _check("starts", starts, _INDICES, inputs[0], ceil_div(count, GROUP) + 1)
        inputs.append(starts)
    slot = None if starts is None else len(inputs) - 1
    return Coding(count, bits, dither, rotate, slot, is_stored=True)


def _check_windows(origins: Tensor, offsets: Tensor, inner: int, beside: Tensor) -> None:
    _check("origins", origins, _INDICES, beside)
    _check("offsets", offsets, _INDICES, beside)
    if not (1 <= len(offsets) <= 256 and len(origins) > 0 and inner > 0):
        raise ValueError("a pooling needs at least one window, of 1 to 256 positions")


def _new_payload(values: Tensor, bits: int, *_: object) -> Tensor:
    return values.new_empty(sections_of(values.numel(), bits).end, dtype=torch.uint8)


def _new_mask(values: Tensor, *_: object) -> Tensor:
    return values.new_empty(ceil_div(values.numel(), 8), dtype=torch.uint8)


def _new_codes(indices: Tensor, origins: Tensor, offsets: Tensor, *_: object) -> Tensor:
    size = code_bytes(indices.numel(), position_bits(offsets.shape[0]))
    return indices.new_empty(size, dtype=torch.uint8)


def _nothing(*_: object) -> None:
    return None


@operator(
    "(int number, Tensor[] inputs, Tensor(a!)[] outputs, int seed, Tensor? salt) -> ()", _nothing
)
def run(
    number: int, inputs: list[Tensor], outputs: list[Tensor], seed: int, salt: Tensor | None
) -> None:
    """Run the program of this number. Numbers last no longer than the process."""
    program, tensors = BY_NUMBER[number], [*inputs, *outputs]
    if refusal := program.refusal(tensors):
        raise refusal
    if salt is not None:
        _check("salt", salt, _INDICES, outputs[0], 1)
    backend_for(outputs[0].device).run(program, tensors, seed, salt)


@operator(
    "(Tensor values, int bits, bool rotate, Tensor[] tables, int[] inners, int seed, Tensor? salt,"
    " Tensor? starts=None) -> Tensor",
    _new_payload,
)
def pack(
    values: Tensor,
    bits: int,
    rotate: bool,
    tables: list[Tensor],
    inners: list[int],
    seed: int,
    salt: Tensor | None,
    starts: Tensor | None = None,
) -> Tensor:
    _check("values", values, DTYPES, values)
    shapes, inputs = _checked_axes(bits, tables, inners, values), [values, *tables]
    coding, payload = (
        _coding(len(values), bits, False, rotate, inputs, starts),
        _new_payload(values, bits),
    )
    if starts is not None:
        payload.zero_()  # the widths need not fill it
    if len(values):
        formula = (
            terms.pack,
            (standardized, (terms.dense, 0, 0, values.dtype), shapes),
            -1,
            0,
            coding,
        )
        run(
            program_for(formula, len(inputs) + 1, 1, 0, len(values)).number,
            inputs,
            [payload],
            seed,
            salt,
        )
    return payload


@operator(
    "(Tensor payload, SymInt count, int bits, bool dither, bool rotate, Tensor[] tables,"
    " int[] inners, SymInt first, Tensor(a!) out, Tensor? starts=None) -> ()",
    _nothing,
)
def unpack(
    payload: Tensor,
    count: int,
    bits: int,
    dither: bool,
    rotate: bool,
    tables: list[Tensor],
    inners: list[int],
    first: int,
    out: Tensor,
    starts: Tensor | None = None,
) -> None:
    shapes = _checked_axes(bits, tables, inners, out)
    _check("out", out, DTYPES, out)
    _check("the payload", payload, _BYTES, out, sections_of(count, bits).end)
    if first % GROUP or not 0 <= first <= count - out.numel():
        raise ValueError(f"cannot unpack {out.numel()} of {count} elements from {first}")
    inputs = [payload.clone() if payload.data_ptr() % 8 else payload, *tables]
    values = terms.codes, 0, 0, _coding(count, bits, dither, rotate, inputs, starts)
    if len(out):
        formula = terms.store_finite, (restored, values, shapes), out.dtype
        run(
            program_for(formula, len(inputs) + 1, 1, first, first + len(out)).number,
            inputs,
            [out],
            0,
            None,
        )


@operator(
    "(Tensor values, Tensor? centres, Tensor? sizes, Tensor(a!) buffer, Tensor(b!) terms,"
    " int[] sample) -> ()",
    _nothing,
)
def scale_columns(
    values: Tensor,
    centres: Tensor | None,
    sizes: Tensor | None,
    buffer: Tensor,
    terms: Tensor,
    sample: Sequence[int],
) -> None:
    """Write a table into `buffer`: float32 scales whose low halves are the centres, as bfloat16.

    `values` is a view of the sampled rows alone, which are all that it reads. `terms` gets two
    rows: the same centres, and the inverse scales.
    """
    rows, width, step, moment_step, how, table_at = sample = Sample(*sample)
    if values.shape != (rows, width) or not are_alike(
        values.shape, values.stride(), (step * width, 1)
    ):
        raise ValueError(f"the values are truncated: they are not the rows of {sample}")
    _check("a row", values[0], DTYPES, values)
    _check("the buffer", buffer, _BYTES, values)
    _check("the terms", terms, (torch.float32,), values, 2 * width)
    if (sizes is None) != (how < BY_LENGTHS) or (how == AS_THEY_ARE and width >= NARROW_ROWS):
        raise ValueError(f"rows of {width} elements cannot be brought to one size in this way")
    needs = [(buffer, table_at + 4 * width)]
    if sizes is not None:
        _check("the sizes", sizes, DTYPES, values)
        needs.append((sizes, (rows - 1) * moment_step + 1))
        if centres is not None:
            _check("the centres", centres, (sizes.dtype,), values, len(sizes))
    if min(sample[:4]) < 1 or table_at < 0 or any(len(x) < count for x, count in needs):
        raise ValueError(f"a buffer is truncated: it does not hold {sample}")
    backend_for(values.device).scale_columns(values, centres, sizes, buffer, terms, sample)


_GRIDS = (
    "SymInt elements, SymInt group, SymInt row, int bits, str rounding, bool zero_point,"
    " Tensor table, Tensor? starts, Tensor seed"
)


def _checked_grids(
    described: Sequence[Any], codes: Tensor, first: int = 0, count: int = 0
) -> Grids:
    grids = Grids(*described)
    is_possible = min(grids.group, grids.row, grids.bits) > 0 and grids.elements % grids.row == 0
    if not (is_possible and grids.bits <= 16 and grids.rounding in ROUNDINGS):
        raise ValueError(f"no such format: {grids[:6]}")
    rows, groups = grids.elements // grids.row, ceil_div(grids.elements, grids.group)
    _check_table("the table", grids.table, torch.float32, groups, codes)
    _check("the seed", grids.seed, _INDICES, codes, 1)
    size = rows * ceil_div(grids.row, 8) * grids.bits
    _check("the codes", codes, _BYTES, codes, size if grids.starts is None else None)
    if grids.starts is not None:
        _check("starts", grids.starts, _INDICES, codes, rows + 1)
    if not 0 <= first <= grids.elements - count:
        raise ValueError(f"there are no {count} of {grids.elements} elements from {first}")
    return grids


@operator(f"({_GRIDS}, Tensor values, SymInt first, Tensor(a!) codes) -> ()", _nothing)
def encode(*arguments: Any) -> None:
    *described, values, first, codes = arguments
    _check("values", values, DTYPES, codes)
    grids = _checked_grids(described, codes, first, len(values))
    backend_for(codes.device).encode(grids, values, first, codes)


@operator(f"({_GRIDS}, Tensor codes, SymInt first, Tensor(a!) out) -> ()", _nothing)
def decode(*arguments: Any) -> None:
    *described, codes, first, out = arguments
    _check("out", out, DTYPES, codes)
    grids = _checked_grids(described, codes, first, len(out))
    backend_for(codes.device).decode(grids, codes, first, out)


@operator(f"({_GRIDS}, Tensor(a!) codes) -> ()", _nothing)
def rectify(*arguments: Any) -> None:
    *described, codes = arguments
    backend_for(codes.device).rectify(_checked_grids(described, codes), codes)


@operator("(Tensor values, float low, float high, Tensor(a!)? relu) -> Tensor", _new_mask)
def pack_mask(values: Tensor, low: float, high: float, relu: Tensor | None) -> Tensor:
    _check("values", values, DTYPES, values)
    if relu is not None:
        _check("relu", relu, (values.dtype,), values, values.numel())
    mask = _new_mask(values)
    backend_for(values.device).pack_mask(values, low, high, relu, mask)
    return mask


@operator(
    "(Tensor values, Tensor mask, SymInt first, float on, float off, Tensor(a!) out) -> ()",
    _nothing,
)
def apply_mask(
    values: Tensor, mask: Tensor, first: int, on: float, off: float, out: Tensor
) -> None:
    _check("values", values, DTYPES, values)
    _check("out", out, (values.dtype,), values, values.numel())
    _check("the mask", mask, _BYTES, values)
    if not 0 <= first <= 8 * mask.numel() - values.numel():
        raise ValueError(f"the mask is truncated: it lacks {values.numel()} bits from {first}")
    backend_for(values.device).apply_mask(values, mask, first, on, off, out)


@operator("(Tensor indices, Tensor origins, Tensor offsets, SymInt inner) -> Tensor", _new_codes)
def pack_positions(indices: Tensor, origins: Tensor, offsets: Tensor, inner: int) -> Tensor:
    _check("indices", indices, _INDICES, indices)
    _check_windows(origins, offsets, inner, indices)
    codes = _new_codes(indices, origins, offsets)
    backend_for(indices.device).pack_positions(indices, origins, offsets, inner, codes)
    return codes


@operator(
    "(Tensor codes, Tensor origins, Tensor offsets, SymInt inner, Tensor(a!) indices) -> ()",
    _nothing,
)
def unpack_positions(
    codes: Tensor, origins: Tensor, offsets: Tensor, inner: int, indices: Tensor
) -> None:
    _check("indices", indices, _INDICES, indices)
    _check_windows(origins, offsets, inner, indices)
    size = code_bytes(indices.numel(), position_bits(len(offsets)))
    _check("the positions", codes, _BYTES, indices, size)
    backend_for(indices.device).unpack_positions(codes, origins, offsets, inner, indices)
