"""Everything that needs a GPU, in one offline run that writes one JSON file.

    make gpu-check                 # or: python experiments/gpu_check.py --device cuda
    python experiments/gpu_check.py --device cpu --small --only self_check vit

It stops after five minutes. Each stage is a process with a time limit, and the file is written
after each. What a stage had
found when it was cut off is kept. A second call runs the stages that have not passed.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# The most important first, in case the time runs out. Limits are in seconds, and allow for
# compiling a model's kernels.
STAGES = {
    "self_check": 30,
    "rates": 15,
    "bandwidth": 25,
    "llama": 90,
    "vit": 45,
    "resnet50": 60,
    "auto": 25,
    "offloading": 25,
    "float16": 25,
    "streams_and_graphs": 20,
    "sanitizer": 60,
    "no_synchronisation": 60,
    "compiled": 120,
    "huge_tensor": 30,
    "tests": 300,
}
_LEAST_SECONDS = 20  # in which a stage could find anything


def command_for(stage: str, device: str, small: bool) -> list[str] | str:
    """The command, or why the stage cannot run."""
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


def run_stage(command: list[str], limit: float) -> dict[str, Any]:
    """Every line of JSON that it prints adds to its result."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    start, environment = time.monotonic(), os.environ | {"PYTHONPATH": paths}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its children would hold the GPU
            process.wait()
        output.seek(0)
        lines = output.read().splitlines()
    record: dict[str, Any] = {
        "status": status,
        "seconds": round(time.monotonic() - start, 1),
        "result": {},
    }
    for line in (line for line in lines if line.startswith("{")):
        with suppress(ValueError):
            record["result"] |= json.loads(line)
    others = "\n".join(line for line in lines if not line.startswith("{"))
    return record if status == "passed" else record | {"output": others[-8000:]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script itself")
    parser.add_argument("--only", nargs="+", choices=STAGES, help="these, even if they have passed")
    parser.add_argument("--seconds", type=float, default=300, help="for all stages together")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    args = parser.parse_args()
    about, records = {"device": args.device, "small": args.small}, {}
    if args.output.exists():
        earlier = json.loads(args.output.read_text())
        if not about.items() <= earlier.items():
            parser.error(f"{args.output} is of another device or size; choose another --output")
        records = earlier["stages"]
    deadline = time.monotonic() + args.seconds
    wanted = args.only or [x for x in STAGES if records.get(x, {}).get("status") != "passed"]
    for stage in wanted:
        command, left = command_for(stage, args.device, args.small), deadline - time.monotonic()
        if isinstance(command, str):
            records[stage] = {"status": "failed", "output": command}
        elif left < _LEAST_SECONDS:
            records.setdefault(stage, {"status": "not reached"})
        else:
            records[stage] = run_stage(command, min(STAGES[stage], left))
        print(f"{stage:24} {records[stage]['status']}", flush=True)
        partial = args.output.with_name(f"{args.output.name}.partial")
        partial.write_text(json.dumps(about | {"stages": records}, indent=1) + "\n")
        partial.replace(args.output)
    sys.exit(any(records[stage]["status"] != "passed" for stage in wanted))


if __name__ == "__main__":
    main()
