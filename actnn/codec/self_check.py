"""Compares native kernels with the reference, on all their paths and on non-finite values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actnn._torch.dispatch import torch_functions_off, without_dispatch_modes
from actnn.codec import reference
from actnn.codec.autocast import autocast_off
from actnn.codec.layout import (
    AS_THEY_ARE,
    BY_LENGTHS,
    DTYPES,
    GROUP,
    Grids,
    Sample,
    ceil_div,
    code_bytes,
)
from actnn.codec.native import Native
from actnn.codec.programs import terms
from actnn.codec.programs.miniature import agrees, are_equal, miniature_of
from actnn.codec.programs.program import program_for
from actnn.codec.programs.terms import Coding, Place, Term

NOT_WARMED_UP = (
    "a CUDA graph is being captured, which forbids a kernel's self-check. Before the capture, run "
    "forward and backward once with the same shapes"
)
_CPU = torch.device("cpu")


@contextmanager
def _free_to_wait() -> Iterator[None]:
    if mode := torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """A check runs in the middle of the user's step, whose modes must neither see nor change it."""
    with (
        _free_to_wait() if device.type == "cuda" else nullcontext(),
        torch_functions_off(),
        without_dispatch_modes(),
        torch.no_grad(),
        autocast_off(device),
        autocast_off(_CPU),
    ):
        yield


def _results(backend: Any, device: torch.device) -> list[Tensor]:
    """Run every kernel once, on a size with a ragged end. No random stream is used."""
    count = 5 * GROUP + 19
    ramp = torch.arange(count, dtype=torch.float32, device="cpu")
    grid, seed = (
        (ramp[:6].view(2, 3) + 1).to(device),
        torch.ones(1, dtype=torch.int64, device=device),
    )
    values = ramp * 37 % 101 - 50
    values[5:8] = values.new_tensor([math.nan, math.inf, -math.inf])

    def buffer(size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        results.append(torch.zeros(size, dtype=dtype, device=device))
        return results[-1]

    results: list[Tensor] = []
    for dtype, bits in zip(DTYPES, (6, 7, 11), strict=True):
        x, mask = values.to(device, dtype), buffer(ceil_div(count, 8))
        for skip in (1, 0):  # unaligned, and aligned
            backend.pack_mask(x[skip:], 0.0, 30.0, buffer(count - skip, dtype), mask)
            backend.apply_mask(
                x[skip:], mask, 3 * skip, 2.0, 0.5 * skip, buffer(count - skip, dtype)
            )
        grids = Grids(count, 500, count, bits, "dither", bits != 7, grid, None, seed)
        codes = buffer(ceil_div(count, 8) * bits)
        backend.encode(grids, x.nan_to_num(0.0, 0.0, 0.0), 0, codes)
        backend.rectify(grids, codes)
        backend.decode(grids, codes, 0, buffer(count, dtype))
    table, codes = torch.arange(4, device=device), buffer(code_bytes(count, 2))
    backend.pack_positions((ramp.long() % 4 + 3).to(device), table, table, 5, codes)
    backend.unpack_positions(codes, table, table, 5, buffer(count, torch.int64))
    return [result.cpu() for result in results]


def _column_tables(backend: Any, device: torch.device) -> Tensor:
    """Return the columns' tables, which differ slightly because each back end orders its sums."""
    rows, width, found = 70, GROUP + 24, []
    ramp = torch.arange(rows * width, dtype=torch.float32, device="cpu").view(rows, width)
    matrix = (ramp * 37 % 101 - 30) * (1 + ramp[0] % 7) * (1 + ramp[:, :1] % 3) / 64
    matrix[3, 40], matrix[5, 41] = math.nan, math.inf
    centres, sizes = ((ramp[:, column] % 7 + 2).to(device) for column in range(2))
    for how in range(4):
        x = (
            matrix[:, : 19 if how == AS_THEY_ARE else width]
            .contiguous()
            .to(device, DTYPES[how % 3])
        )
        given = centres if how > BY_LENGTHS else None, sizes if how >= BY_LENGTHS else None
        table, wide = (x.new_zeros(n * x.shape[1], dtype=torch.float32) for n in (1, 2))
        sample = Sample(rows, x.shape[1], 1, 1, how, 0)
        backend.scale_columns(x, *given, table.view(torch.uint8), wide, sample)
        found += [table, table.view(torch.bfloat16)[::2].float(), wide]
    return torch.cat(found).cpu()


def fixed_kernels_agree(native: Native) -> bool:
    if not all(map(are_equal, _results(native, native.device), _results(reference, _CPU))):
        return False
    tables = _column_tables(native, native.device)
    return tables.allclose(_column_tables(reference, _CPU), rtol=2**-6, atol=1e-4)


def _coded(dtype: torch.dtype, rotate: bool, inner: int, count: int) -> list[Term]:
    """Return the steps that must give the reference's very bits."""
    coding = Coding(count, 3 + DTYPES.index(dtype), True, rotate, None if rotate else 3, True)
    scale, x = terms.vector(1, 0, dtype, 24, inner), terms.dense(0, 0, dtype)
    y = terms.masked(terms.multiply_add(terms.codes(1, 0, coding), scale, x), 2)
    return [
        terms.pack(terms.standardize(x, scale, 1 / scale), -1, 0, coding),
        terms.table(terms.finite_or_one(terms.clamp(scale, 2.0)), Place(-1, 0, dtype), 24, inner),
        terms.store_finite(
            terms.choose(terms.equal(terms.position(24), scale), terms.rounded(y, dtype) - y, y),
            dtype,
        ),
    ]


def _summed(width: int) -> Term:
    x = terms.dense(0, 0, torch.float32)
    y = terms.sigmoid(x) + terms.tanh(x) * terms.normal_cdf(x)
    length = terms.sqrt(terms.clamp(terms.row_sum(width, x, x), 1.0))
    y = y * terms.inverse_sqrt(length) + terms.low_half(terms.vector(1, 0, torch.float32, 24, 1))
    return terms.store(y * terms.reciprocal(length), torch.float32)


def interpreter_agrees(native: Native) -> bool:
    """Return whether the interpreter matches the reference on every kind of step."""
    count = 11 * 25
    formulas = [
        (_coded, *each, count) for each in zip(DTYPES, (True, False, True), (1, 11, 3), strict=True)
    ]
    for formula in (*formulas, (_summed, 11)):
        small = miniature_of(program_for(formula, 5, 1, 0, count))
        if not agrees(partial(native.run, small, salt=None), small, native.device):
            return False
    return True
