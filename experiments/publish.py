"""Makes the manual's pictures and tables from the files of results.

    python experiments/publish.py [--results FOLDER --docs FOLDER]

In a page, the table after a comment such as `<!-- noise.json -->` is rewritten from that file.
"""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

import ablation
import convergence
import cuda_instructions
import formats
import full_size
import host_time
import noise
import sweep
import training_step
from measuring import RESULTS

_TABLES = {
    "ablation": ablation.table,
    "compiled": training_step.table,
    "convergence": convergence.table,
    "cuda_instructions": cuda_instructions.table,
    "formats": formats.table,
    "full_size": full_size.table,
    "host_time": host_time.table,
    "noise": noise.table,
    "sweep": sweep.table,
    "training_step": training_step.table,
}
_MARKED_TABLE = re.compile(r"(<!-- (\w+)\.json -->\n\n)(?:\|.*\n)*\n?")


def with_tables(page: str, results: Path) -> str:
    def table(marked: re.Match[str]) -> str:
        runs = json.loads((results / f"{marked[2]}.json").read_text())["results"]
        lines = (re.sub(r"(?<=\d)x\b", "\u00d7", line) for line in _TABLES[marked[2]](runs))
        return marked[1] + "".join(f"{line}\n" for line in lines) + "\n"

    return _MARKED_TABLE.sub(table, page)


def main() -> None:
    import plots

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parent.parent / "docs")
    args = parser.parse_args()
    for name in ("full_size", "noise", "convergence"):
        if (path := args.results / f"{name}.json").exists():
            plots.draw(path, args.docs / "pictures" / f"{name}.png")
    for page in args.docs.glob("*.md"):
        page.write_text(with_tables(page.read_text("utf-8"), args.results), "utf-8")


if __name__ == "__main__":
    main()
