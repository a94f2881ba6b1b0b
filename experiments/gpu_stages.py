"""The stages of gpu_check.py that use torch. Each asserts what it checks and prints its figures."""

from __future__ import annotations

import argparse
import json
import math
from itertools import product
from typing import Any

import bfloat16
import codec_speed
import loading
import torch
import torch.nn.functional as F
import training_step
from measuring import hardware

import actnn
from actnn.codec import backends, masks
from actnn.codec.layout import DTYPES, GROUP

Result = dict[str, Any]
MOST_STEP_TIME = 1.15


def self_check(device: torch.device, small: bool) -> Result:
    kernels = backends.open_native(device).target
    return {
        "actnn": actnn.__version__,
        "torch": torch.__version__,
        "hardware": hardware(device),
        "kernels": kernels,
    }


def bandwidth(device: torch.device, small: bool) -> Result:
    results = {}
    for dtype in (torch.float32, torch.bfloat16):
        rows = codec_speed.measure(device, dtype, *((1, 1) if small else (1024, 10)))
        slowest = max(row["over_copy"] for name, row in rows.items() if "bits" in name)
        results[str(dtype)] = {"goal_met": slowest <= 1, **rows}
    return results


def _training(name: str, device: torch.device, small: bool) -> Result:
    size, rounds = ("tiny", 1) if small else ("large", 3)
    workload = loading.load(name, size, device, torch.bfloat16)
    rows = training_step.measure(workload, ["plain", "checkpoint", "actnn-4"], device, rounds)
    return {"goal_met": rows["actnn-4"]["ratio"] <= MOST_STEP_TIME, **rows}


def resnet50(device: torch.device, small: bool) -> Result:
    return _training("resnet50", device, small)


def llama(device: torch.device, small: bool) -> Result:
    return _training("llama", device, small)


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
        actnn.compress(model)
        loss(model).backward()  # the first use has the self-check, which reads back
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
    print(json.dumps(globals()[args.stage](device, args.small)))


if __name__ == "__main__":
    main()
