"""The stages of gpu_check.py that use torch. Each asserts what it checks and prints its figures."""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import bfloat16
import codec_speed
import loading
import torch
import torch.nn.functional as F
import training_step
from measuring import hardware
from models import Workload

import actnn
from actnn.codec import backends, masks
from actnn.codec.layout import DTYPES, GROUP
from actnn.cpp_extension import build

Result = dict[str, Any]
MOST_STEP_TIME = 1.15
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


def _training(
    name: str, device: torch.device, small: bool, autocast: bool = False, **to: Any
) -> Result:
    size, rounds = ("tiny", 1) if small else ("large", 3)
    dtype = torch.float32 if autocast else torch.bfloat16
    with torch.device(device):  # a billion weights take long to draw on the host
        model, loss = loading.load(name, size, device, dtype)
    if autocast:
        loss = torch.autocast(device.type, torch.bfloat16)(loss)
    workload = Workload(model.to(**to), loss)
    for ours in ("actnn-4", "actnn"):
        rows = training_step.measure(workload, ["plain", "checkpoint", ours], device, rounds, True)
        report(**{ours: {"goal_met": rows[ours]["ratio"] <= MOST_STEP_TIME, **rows}})
    return {}


resnet50, llama = partial(_training, "resnet50"), partial(_training, "llama")
vit_autocast = partial(_training, "vit", autocast=True)
resnet50_channels_last = partial(
    _training, "resnet50", autocast=True, memory_format=torch.channels_last
)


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
