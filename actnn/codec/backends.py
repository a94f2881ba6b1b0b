"""Chooses the kernels for a device: native if they load and pass a self-check, else reference."""

from __future__ import annotations

import threading
import warnings
from types import ModuleType

import torch
from torch import Tensor

from actnn.codec import noise, reference
from actnn.codec.autocast import autocast_off
from actnn.codec.layout import DTYPES, GROUP, Axis, Grids, Table, ceil_div, code_bytes, sections_of
from actnn.codec.native import Native
from actnn.cpp_extension import loader

Backend = Native | ModuleType

_REINSTALL = "reinstall actnn with `pip install --force-reinstall --no-deps --no-cache-dir`"
_FIXES = {
    "cpu": f"Install g++ or clang++, then {_REINSTALL}.",
    "cuda": "Put on PATH an nvcc that is no newer than the driver (see nvidia-smi), let "
    f"TORCH_CUDA_ARCH_LIST name this GPU or unset it, then {_REINSTALL}.",
}

_chosen: dict[torch.device, Backend] = {}
_warned: set[str] = set()
_lock = threading.Lock()


def _sample_results(backend: Backend, device: torch.device) -> list[Tensor]:
    """Every kernel once, on a size with a ragged end. Draws from no random stream."""
    count = 5 * GROUP + 19
    ramp = torch.arange(count, dtype=torch.float32, device="cpu")
    grid = (ramp[:6].view(2, 3) + 1).to(device)
    axes, seed = [Axis(grid, 7)], torch.ones(1, dtype=torch.int64, device=device)

    def buffer(size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        results.append(torch.zeros(size, dtype=dtype, device=device))
        return results[-1]

    results: list[Tensor] = []
    for dtype, bits, rotate in zip(DTYPES, (3, 4, 8), (True, False, True), strict=True):
        x = (ramp * 37 % 101 - 50).to(device, dtype)
        payload, mask = buffer(sections_of(count, bits).end), buffer(ceil_div(count, 8))
        starts = None if rotate else torch.tensor([0, 1, 9, 12, 17, 19, 24], device=device)
        backend.pack(x, bits, rotate, axes, 1, None, payload, starts)
        backend.pack_mask(x, 0.0, 30.0, buffer(count, dtype), mask)
        out = buffer(count, dtype)
        for add in (False, True):
            backend.unpack(
                payload, count, bits, True, rotate, axes, 0, add, None if add else mask, out, starts
            )
        filled = [buffer(2 * size, torch.float32).view(2, -1) for size in (count, 7)]
        how = DTYPES.index(dtype) + 1
        backend.fill_tables([Table(x, x, filled[0], how), Table(None, x[:7], filled[1], 0)])
        backend.apply_mask(x, mask, 0, 2.0, 0.5, buffer(count, dtype))
        grids = Grids(count, 500, count, bits + 3, "dither", rotate, grid, None, seed)
        codes = buffer(ceil_div(count, 8) * grids.bits)
        backend.encode(grids, x, 0, codes)
        backend.rectify(grids, codes)
        backend.decode(grids, codes, 0, buffer(count, dtype))
    table, codes = torch.arange(4, device=device), buffer(code_bytes(count, 2))
    backend.pack_positions((ramp.long() % 4 + 3).to(device), table, table, 5, codes)
    backend.unpack_positions(codes, table, table, 5, buffer(count, torch.int64))
    return [result.cpu() for result in results]


def _sample_tables(backend: Backend, device: torch.device) -> Tensor:
    """Apart from the other results, because each back end sums in an order of its own."""
    rows, width, tables = 300, GROUP + 19, []
    ramp = torch.arange(rows * width, dtype=torch.float32, device="cpu").view(rows, width)
    matrix = (ramp * 37 % 101 - 30) * (1 + ramp[0] % 7) * (1 + ramp[:, :1] % 3)
    moments = (ramp[:, :2].T % 7 + 20).contiguous().to(device)
    for dtype, given in zip(DTYPES, (None, moments, None), strict=True):
        pair = [torch.zeros(2, n, dtype=torch.bfloat16, device=device) for n in (rows, width)]
        by_row = pair[0] if given is None else None
        backend.scale_matrix(matrix.to(device, dtype), given, by_row, pair[1])
        tables += pair
    return torch.cat(tables, 1).cpu().float()


def open_native(device: torch.device) -> Native:
    """The checked native kernels for `device`; raises UnavailableError with the cause."""
    if device.type not in _FIXES or (device.type == "cuda" and torch.version.hip):
        raise loader.UnavailableError("actnn has none for this kind of device")
    with autocast_off(device), autocast_off(torch.device("cpu")):
        return _checked(Native(loader.load(device.type), device), device)


def _checked(native: Native, device: torch.device) -> Native:
    try:
        results, tables = _sample_results(native, device), _sample_tables(native, device)
    except RuntimeError as error:
        if "out of memory" in str(error):  # that may pass, so it must not decide for good
            raise
        raise loader.UnavailableError(f"they do not run here ({error})") from None
    cpu = torch.device("cpu")
    has_same_bytes = all(map(torch.equal, results, _sample_results(reference, cpu)))
    has_same_tables = tables.allclose(_sample_tables(reference, cpu), rtol=2**-6, atol=1e-4)
    if not (has_same_bytes and has_same_tables):
        raise loader.UnavailableError("their self-check disagrees with the reference")
    return native


def explain(device_type: str, error: loader.UnavailableError) -> str:
    fix = "" if torch.version.hip and device_type == "cuda" else _FIXES.get(device_type, "")
    return f"the native kernels are off: {error}. {fix}".strip()


def backend_for(device: torch.device) -> Backend:
    backend = _chosen.get(device)
    if backend is not None:
        return backend
    if noise.is_capturing(device):
        return reference  # the self-check reads results back, which a capture forbids
    with _lock:
        if device not in _chosen:
            try:
                _chosen[device] = open_native(device)
            except loader.UnavailableError as error:
                _chosen[device] = reference
                if device.type not in _warned:
                    _warned.add(device.type)
                    slow = f"actnn is using its slow PyTorch path on {device.type}, because"
                    warnings.warn(f"{slow} {explain(device.type, error)}", stacklevel=2)
        return _chosen[device]
