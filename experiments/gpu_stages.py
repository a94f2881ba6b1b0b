"""The stages of gpu_check.py that use torch. Each asserts what it checks and prints its figures."""

from __future__ import annotations

import argparse
import copy
import json
import math
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import bfloat16
import codec_speed
import full_size
import loading
import torch
import torch.nn.functional as F
import training_step
from measuring import hardware, interleaved_seconds, step_memory
from methods import FOUR_BITS, sharing_weights
from models import Workload
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import actnn
from actnn.codec import backends, masks
from actnn.codec.layout import DTYPES, GROUP
from actnn.cpp_extension import build
from actnn.plan.hardware import Hardware

Result = dict[str, Any]
_LIGER = "checkpointing, Liger's loss"
_MOST_TEST_PROCESSES = 12  # each has a CUDA context of its own


def report(**findings: Any) -> None:
    """At once, so that it is kept if the stage is cut off."""
    print(json.dumps(findings), flush=True)


def self_check(device: torch.device, small: bool) -> Result:
    start = time.perf_counter()
    kernels = backends.open_native(device).target  # the first call has compiled them
    seconds = time.perf_counter() - start
    return {
        "actnn": actnn.__version__,
        "torch": torch.__version__,
        "hardware": hardware(device),
        "kernels": kernels,
        "seconds_to_check": seconds,
    }


def rates(device: torch.device, small: bool) -> Result:
    """Measure the five figures of the planner's cost model."""
    side, launches = (64, 10) if small else (8192, 1000)
    x = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    y, one = torch.empty_like(x), x[0, :1]
    on_host = torch.empty_like(x, device="cpu", pin_memory=device.type == "cuda")

    def tiny_kernels() -> None:
        for _ in range(launches):
            one.neg()

    contenders: dict[str, Callable[[], object]] = {
        "copy": partial(y.copy_, x),
        "product": partial(torch.mm, x, x, out=y),
        "host": tiny_kernels,
        "launch": tiny_kernels,
        "bus": partial(on_host.copy_, x, non_blocking=True),
    }
    if device.type == "cuda":  # a graph starts them with no Python in between
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tiny_kernels()
        contenders["launch"] = graph.replay
    seconds = {key: min(times) for key, times in interleaved_seconds(contenders, device, 5).items()}
    return Hardware(
        2 * x.nbytes / seconds["copy"],
        2 * side**3 / seconds["product"],
        seconds["launch"] / launches,
        seconds["host"] / launches,
        x.nbytes / seconds["bus"],
    )._asdict()


def _workload(name: str, device: torch.device, size: str, **shape: int) -> Workload:
    return loading.load(name, size, device, torch.bfloat16, **shape)


def _timed_row(workload: Workload, method: str, budget: int | None = None) -> Result:
    """Measure what full_size.py models."""
    model, device = sharing_weights(workload.model), next(workload.model.parameters()).device
    forward = partial(workload.loss, model)
    full_size.apply(
        model, full_size.CHECKPOINTING if method == _LIGER else method, peak_budget=budget
    )
    if method == _LIGER:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        model.loss = partial(LigerFusedLinearCrossEntropyLoss(), model.head.weight)
    for _ in range(full_size.STEPS_TO_PLAN if budget else 0):
        forward().backward()
    times = interleaved_seconds({method: lambda: forward().backward()}, device, 1)
    peak = step_memory(forward, device).peak
    return {"method": method, "budget": budget, "peak": peak, "seconds": min(times[method])}


def _beside_the_rivals(name: str, device: torch.device, small: bool) -> Result:
    """The rows of the README's table come first."""
    workload, rows = _workload(name, device, "tiny" if small else "large"), list[Result]()

    def add(method: str, budget: int | None = None) -> int:
        try:
            rows.append(_timed_row(workload, method, budget))
        except RuntimeError as error:
            if "cannot be kept" not in str(error):
                raise
            report(**{method: str(error)})
        report(model=name, rows=rows)
        return rows[-1]["peak"]

    add(full_size.PLAIN)
    offloaded = add(full_size.OFFLOADED)
    for method in (full_size.PACKED_OFFLOADED, full_size.EXACT_OFFLOADED):
        add(method, offloaded)
    checkpointed = add(full_size.CHECKPOINTING)
    for method in [*full_size.CURVES][:2]:
        add(method, checkpointed)
    if hasattr(workload.model, "chunks") and device.type == "cuda" and find_spec("liger_kernel"):
        add(_LIGER)
    return {}


llama, vit, resnet50 = (partial(_beside_the_rivals, x) for x in ("llama3-8b", "vit", "resnet50"))


def compiled(device: torch.device, small: bool) -> Result:
    """Measure the default, once its controller has settled, beside torch.compile."""
    methods = ["plain", "actnn", *["compile", "compile-budget", "compile-actnn"] * (not small)]
    workload = _workload("vit", device, "tiny" if small else "large")
    return training_step.measure(workload, methods, device, 3, freezes=True)


def _gradients(workload: Workload, steps: int = 2, **options: Any) -> Tensor:
    """Return the last step's, of a copy of the model that is compressed if there are options."""
    torch.manual_seed(0)
    model = copy.deepcopy(workload.model)
    if options:
        actnn.compress(model, **options)
    for _ in range(steps):
        model.zero_grad()
        workload.loss(model).backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]).float()


def auto(device: torch.device, small: bool) -> Result:
    """Train on a card that has room for only half of what a plain step takes."""
    workload = _workload("vit", device, "tiny" if small else "large")
    plain, ballast = step_memory(partial(workload.loss, workload.model), device).peak, []
    if device.type == "cuda":
        torch.cuda.empty_cache()
        taken = torch.cuda.mem_get_info(device)[0] - plain // 2
        ballast.append(torch.empty(taken, dtype=torch.uint8, device=device))
    model = actnn.compress(workload.model, peak_budget="auto")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        workload.loss(model).backward()
        optimizer.step()
    found = actnn.report(model)
    assert found.step_peak <= 1.02 * found.peak_budget
    return {"plain": plain, "budget": found.peak_budget, "peak": found.step_peak}


def offloading(device: torch.device, small: bool) -> Result:
    """The gradients must have the same bits, wherever the saved tensors have waited."""
    workload = _workload("llama-lora", device, "tiny" if small else "large")
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels' backward adds in any order
        for name, options in (("packed", FOUR_BITS), ("exact", {"max_noise": 0})):
            here, away = (_gradients(workload, offload=x, **options) for x in (False, True))
            report(**{name: torch.equal(here, away)})
            assert torch.equal(here, away)
    return {}


def float16(device: torch.device, small: bool) -> Result:
    model, loss = loading.load("vit", "tiny" if small else "small", device, torch.float32)
    mixed = torch.autocast(device.type, torch.float16)(loss)
    workload = Workload(model, lambda model: 1024 * mixed(model))  # as a GradScaler does
    exact, found = _gradients(workload), _gradients(workload, bits=8, adaptive=False)
    error = ((found - exact).norm() / exact.norm()).item()
    assert 0 < error < 0.05, error
    return {"error_at_8_bits": error}


def bandwidth(device: torch.device, small: bool) -> Result:
    for dtype in (torch.bfloat16, torch.float32):
        rows = codec_speed.measure(device, dtype, *((1, 1) if small else (1024, 10)))
        slowest = max(row["over_copy"] for name, row in rows.items() if "bits" in name)
        report(**{str(dtype): {"goal_met": slowest <= 1, **rows}})
    return {}


def tests(device: torch.device, small: bool) -> Result:
    """A process for each file, as many at once as there are cores. The kernels' own come first."""
    if not (build.SOURCES / build.LIBRARY).exists():
        build.build(build.SOURCES)
    first = [
        f"test_{name}.py" for name in ("programs", "fusion", "kernels", "devices", "operators")
    ]
    files = dict.fromkeys([*first, *sorted(path.name for path in Path("tests").glob("test_*.py"))])
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", f"--device={device}"]
    command += ["-k", "come_back"] if small else ["-m", "not toolchain and not cpu"]

    def passes(file: str) -> bool:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [*command, f"tests/{file}"], env=environment, capture_output=True, text=True
        )
        has_passed = done.returncode in (0, 5)  # the latter if none of its tests is chosen
        report(
            **{
                file: (done.stdout + done.stderr * (not has_passed)).splitlines()[
                    -1 if has_passed else -40 :
                ]
            }
        )
        return has_passed

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_TEST_PROCESSES)) as pool:
        assert all([*pool.map(passes, ["test_packed.py"] if small else files)])
    return {}


def huge_tensor(device: torch.device, small: bool) -> Result:
    count = (2**16 if small else 2**31) + 5 * GROUP + 3
    x = torch.empty(count, dtype=torch.bfloat16, device=device).uniform_(-1, 1)
    back = actnn.quantize(x, 8, seed=0).dequantize()
    error = max(
        (a - b).abs().max().item() for a, b in zip(back.split(2**28), x.split(2**28), strict=True)
    )
    assert error <= 1 / 255 + 2**-7, error  # half a step, and bfloat16's own rounding
    mask = masks.relu(x, back)
    assert torch.equal(back, x.relu())
    assert torch.equal(masks.apply(x, mask, 1.0, 0.0), back)
    return {"elements": count, "largest_error": error}


def no_synchronisation(device: torch.device, small: bool) -> Result:
    names = ["resnet50", "vit", "llama", "graphsage", "unet3d"]
    for name in names:
        model, loss = loading.load(name, "tiny" if small else "small", device, torch.bfloat16)
        actnn.compressor_of(actnn.compress(model)).freeze()  # a measured step reads back
        loss(model).backward()  # and so does the self-check of a kernel's first use
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        loss(model).backward()
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    return {"models": names, "watched": device.type == "cuda"}


def streams_and_graphs(device: torch.device, small: bool) -> Result:
    backend = torch.get_device_module(device)
    x = torch.randn(2**12 if small else 2**26, device=device)
    expected = actnn.quantize(x + 1, 4, seed=0).dequantize()
    backend.synchronize(device)
    with backend.stream(backend.Stream()):  # on any other stream the kernel would read too early
        late = x.clone()
        for _ in range(50):
            late.neg_()
        found = actnn.quantize(late.add_(1), 4, seed=0).dequantize()
    backend.synchronize(device)
    assert torch.equal(found, expected)
    if device.type != "cuda":
        return {"graph": "needs CUDA"}
    graph, errors = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        error = actnn.quantize(x, 4, seed=0).dequantize() - x
    for _ in range(2):
        graph.replay()
        errors.append(error.clone())
    correlation = F.cosine_similarity(*errors, 0).item()
    assert abs(correlation) < 0.1, correlation
    assert errors[1].abs().max() < 0.5
    return {"correlation_of_two_replays": correlation}


def sanitizer(device: torch.device, small: bool) -> Result:
    """Every kernel on ragged sizes and unaligned views, for compute-sanitizer to watch."""
    cases = list(product((1, 255, 257, 1031), DTYPES, (1, 3, 8), (0, 1)))
    for size, dtype, bits, skip in cases:
        x = torch.randn(size + skip, dtype=dtype, device=device)[skip:]
        packed = actnn.quantize(x, bits, rotate=bits == 3, channel_dim=0 if bits == 8 else None)
        assert math.isfinite(packed.dequantize().sum())
        assert actnn.quantize(x, bits, per_group=True).dequantize().isfinite().all()
        general = actnn.quantize(x, bits + 5, group_size=100, keep_zero=True)
        assert general.relu().dequantize().min() >= 0
        masks.apply(x, masks.relu(x, x), 1.0, 0.5, in_place=True)
    for name in ("resnet50", "llama"):
        workload = loading.load(name, "tiny", device, torch.float32)
        workload.loss(actnn.compress(workload.model)).backward()
    return {"cases": len(cases)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage")
    parser.add_argument("device")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    device = torch.empty(0, device=args.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backends.open_native(device)  # the reference must not pass in the kernels' place
    bfloat16.emulate_if_needed(device, torch.bfloat16)
    warnings.filterwarnings("error", "actnn is using its slow PyTorch path for one kernel")
    report(**globals()[args.stage](device, args.small))


if __name__ == "__main__":
    main()
