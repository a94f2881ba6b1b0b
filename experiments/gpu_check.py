"""Everything that needs a GPU, in one offline run that writes one JSON file.

    make gpu-check                 # or: python experiments/gpu_check.py --device cuda
    python experiments/gpu_check.py --device cpu --small --skip build

Each stage is a process with a time limit, so a crash or a hang costs that stage alone.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# The figures come before the slow checks, in case the time runs out. Limits are in seconds.
STAGES = {
    "build": 150,
    "self_check": 40,
    "bandwidth": 40,
    "resnet50": 60,
    "llama": 60,
    "huge_tensor": 40,
    "no_synchronisation": 40,
    "streams_and_graphs": 40,
    "tests": 200,
    "sanitizer": 90,
}
TOTAL_SECONDS = 470


def command_for(stage: str, device: str, small: bool) -> list[str] | str:
    """The command, or why the stage cannot run."""
    if stage == "build":
        return [sys.executable, "actnn/cpp_extension/build.py"]
    if stage == "tests":
        chosen = (
            ["tests/test_packed.py", "-k", "come_back"]
            if small
            else ["-m", "not toolchain and not cpu"]
        )
        return [sys.executable, "-m", "pytest", "-q", "--tb=line", f"--device={device}", *chosen]
    command = [sys.executable, "experiments/gpu_stages.py", stage, device, *["--small"] * small]
    if stage != "sanitizer" or device == "cpu":
        return command
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if tool is None:
        return "compute-sanitizer is not installed"
    # Without the cache every tensor is an allocation of its own, whose bounds the tool knows.
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", tool, "--error-exitcode=1", *command]


def run_stage(command: list[str], limit: float, environment: dict[str, str]) -> dict[str, Any]:
    start = time.monotonic()
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=limit
        )
    except subprocess.TimeoutExpired as error:
        return {
            "status": "timed out",
            "output": (error.stdout or b"").decode(errors="replace")[-4000:],
        }
    record: dict[str, Any] = {
        "status": "failed" if done.returncode else "passed",
        "seconds": round(time.monotonic() - start, 1),
    }
    results = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if results and not done.returncode:
        return record | {"result": json.loads(results[-1])}
    return record | {"output": done.stdout[-8000:] + done.stderr[-4000:]}


def own_architectures() -> str:
    """Building for this machine's GPUs alone is several times quicker."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return "" if done.returncode else ";".join(sorted(set(done.stdout.split())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script itself")
    parser.add_argument("--skip", nargs="*", choices=STAGES, default=[])
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    args = parser.parse_args()
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"TORCH_CUDA_ARCH_LIST": own_architectures(), **os.environ, "PYTHONPATH": paths}
    deadline, records = time.monotonic() + TOTAL_SECONDS, {}
    for stage, limit in STAGES.items():
        command = command_for(stage, args.device, args.small)
        if stage in args.skip:
            records[stage] = {"status": "skipped"}
        elif isinstance(command, str):
            records[stage] = {"status": "failed", "output": command}
        else:
            records[stage] = run_stage(
                command, min(limit, deadline - time.monotonic()), environment
            )
        print(f"{stage:20} {records[stage]['status']}", flush=True)
        args.output.write_text(
            json.dumps({"device": args.device, "stages": records}, indent=1) + "\n"
        )
    sys.exit(any(record["status"] not in ("passed", "skipped") for record in records.values()))


if __name__ == "__main__":
    main()
