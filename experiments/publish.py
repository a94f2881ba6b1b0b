"""Makes the manual's pictures and tables from the files of results.

    python experiments/publish.py [--gpu gpu-check.json] [--results FOLDER --docs FOLDER]

In a page, the table after a comment such as `<!-- noise.json -->` is rewritten from that file.
With `--gpu`, that file's measurements replace the README's modelled table and the GPU's preset.
"""

from __future__ import annotations

import argparse
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ablation
import convergence
import cuda_instructions
import formats
import full_size
import host_time
import kept_budgets
import long_context
import noise
import sweep
import training_step
from measuring import RESULTS

from actnn.plan.hardware import preset_in

_TABLES = {
    "ablation": ablation.table,
    "convergence": convergence.table,
    "cuda_instructions": cuda_instructions.table,
    "formats": formats.table,
    "full_size": full_size.table,
    "host_time": host_time.table,
    "kept_budgets": kept_budgets.table,
    "long_context": long_context.table,
    "noise": noise.table,
    "sweep": sweep.table,
    "training_step": training_step.table,
}
_MARKED_TABLE = re.compile(r"(<!-- (headline|\w+\.json) -->\n\n)(?:\|.*\n)*\n?")
_ROOT, _GPU_FILE = Path(__file__).parent.parent, "gpu_check.json"


def _read(path: Path) -> Any:
    return json.loads(path.read_text())


def _headline(results: Path) -> Iterator[str]:
    if not (results / _GPU_FILE).exists():
        runs = _read(results / "full_size.json")["results"]
        return full_size.headline(runs, f"**modelled** for an {runs[0]['modelled_for'].upper()}")
    stages = _read(results / _GPU_FILE)["stages"]
    runs = [x["result"] for x in stages.values() if len(x.get("result", {}).get("rows", ())) > 3]
    return full_size.headline(runs, f"measured on {stages['self_check']['result']['hardware']}")


def with_tables(page: str, results: Path) -> str:
    def table(marked: re.Match[str]) -> str:
        path = results / marked[2]
        lines = _TABLES[path.stem](_read(path)["results"]) if path.suffix else _headline(results)
        return marked[1] + re.sub(r"(?<=\d)x\b", "\u00d7", "\n".join(lines)) + "\n\n"

    return _MARKED_TABLE.sub(table, page)


def with_preset(source: str, stages: dict[str, Any]) -> str:
    """Return the source of the cost model, with the measured rates as that GPU's preset."""
    name = preset_in(stages["self_check"]["result"]["hardware"])
    if name is None or stages.get("rates", {}).get("status") != "passed":
        return source  # such a GPU is planned for by its properties
    figures = ", ".join(f"{x:.3g}".replace("+", "") for x in stages["rates"]["result"].values())
    return re.sub(f'"{name}": .*', f'"{name}": Hardware({figures}),  # measured', source, count=1)


def main() -> None:
    import plots

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=Path, help="what `make gpu-check` has written")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--docs", type=Path, default=_ROOT / "docs")
    args = parser.parse_args()
    if args.gpu:
        if (record := _read(args.gpu))["small"] or record["device"] == "cpu":
            parser.error(f"{args.gpu} was not measured on a GPU at full size")
        shutil.copyfile(args.gpu, args.results / _GPU_FILE)
        presets = _ROOT / "actnn/plan/hardware.py"
        presets.write_text(with_preset(presets.read_text(), record["stages"]))
    for name in ("full_size", "convergence"):
        if (path := args.results / f"{name}.json").exists():
            plots.draw(path, args.docs / "pictures" / f"{name}.png")
    for page in [*args.docs.rglob("*.md"), *args.docs.parent.glob("README.md")]:
        page.write_text(with_tables(page.read_text("utf-8"), args.results), "utf-8")


if __name__ == "__main__":
    main()
