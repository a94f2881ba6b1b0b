"""Draws a file of results from full_size.py, training_step.py, convergence.py or noise.py.

python experiments/plots.py results.json picture.png
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
from convergence import SETTINGS
from full_size import CHECKPOINTING, CHUNKED, CURVES, OFFLOADED, PLAIN
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter
from methods import METHODS

Runs = Sequence[dict[str, Any]]

_BLUE, _ORANGE, _GREEN = "#1f6fb2", "#d9731a", "#2a9070"
_MARKS = {
    "plain": ("#444444", "s"),
    "checkpoint": (_ORANGE, "D"),
    "selective": (_ORANGE, "X"),
    "compile": ("#8a6bb1", "h"),
    "compile-budget": ("#8a6bb1", "P"),
    "actnn": (_BLUE, "o"),
    "actnn-4": ("#7db4de", "^"),
    "actnn-2": ("#7db4de", "v"),
    "budget": (_BLUE, "d"),
    "budget-exact": (_GREEN, "d"),
    "compile-actnn": (_BLUE, "*"),
}
_LINES = dict(zip(SETTINGS, ("#444444", _BLUE, _GREEN), strict=True))
_MODELLED = {
    PLAIN: ("#444444", "s"),
    CHECKPOINTING: (_ORANGE, "D"),
    CHUNKED: (_ORANGE, "X"),
    OFFLOADED: ("#b03030", "*"),
    **dict(
        zip(CURVES, ((_BLUE, "o:"), (_GREEN, "o:"), (_BLUE, "s-"), (_GREEN, "s-")), strict=True)
    ),
}


def _memory_against_time(runs: Runs) -> Figure:
    columns = len({run["model"] for run in runs})
    rows = -(-len(runs) // columns)
    figure = Figure((max(8, 3 * columns), 1.1 + 2.6 * rows), layout="constrained")
    for place, run in enumerate(runs, 1):
        axes, found = figure.add_subplot(rows, columns, place), run["methods"]
        for name, row in found.items():
            (colour, mark), point = _MARKS[name], (row["ratio"], row["peak_mib"])
            style = {"color": colour, "markersize": 9, "zorder": 3 + (name == "actnn")}
            axes.errorbar(
                *point, None, row["ratio_error"], mark, label=METHODS[name].label, **style
            )
        axes.set_title(f"{run['model']}, {run['dtype']}", fontsize=11, parse_math=False)
        axes.set_xlabel(f"step time over {METHODS[next(iter(found))].label}")
        axes.set_ylabel("peak, MiB")
        axes.set_ylim(0, 1.1 * max(row["peak_mib"] for row in found.values()))
        axes.margins(x=0.1)
    return figure


def _learning_curves(runs: Runs) -> Figure:
    tasks = list(dict.fromkeys(run["task"] for run in runs))
    figure = Figure((max(8, 4 * len(tasks)), 3.8), layout="constrained")
    for place, task in enumerate(tasks, 1):
        axes = figure.add_subplot(1, len(tasks), place)
        for setting, colour in _LINES.items():
            if some := [run for run in runs if (run["task"], run["setting"]) == (task, setting)]:
                curves = numpy.array([run["curve"] for run in some])
                steps = numpy.linspace(0, some[0]["steps"], curves.shape[1] + 1)[1:]
                width = 3.5 if setting == "plain" else 1.3  # the others would hide it
                axes.plot(steps, curves.mean(0), color=colour, label=setting, linewidth=width)
                axes.fill_between(steps, curves.min(0), curves.max(0), color=colour, alpha=0.12)
        axes.set(title=task, xlabel="step", ylabel="training loss")
    return figure


def _modelled_curves(runs: Runs) -> Figure:
    figure = Figure((max(8, 3.6 * len(runs)), 3.9), layout="constrained")
    for place, run in enumerate(runs, 1):
        axes, plain = figure.add_subplot(1, len(runs), place), run["rows"][0]
        for method, (colour, mark) in _MODELLED.items():
            if rows := [row for row in run["rows"] if row["method"] == method]:
                peaks = [row["peak"] / 2**30 for row in rows]
                times = [row["seconds"] / plain["seconds"] for row in rows]
                size = 5 if method in CURVES else 9
                axes.plot(peaks, times, mark, color=colour, label=method, markersize=size)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.set_title(run["model"], fontsize=11, parse_math=False)
        axes.set(xlabel="modelled peak, GiB", ylabel="modelled time over plain")
    return figure


def _estimate_against_truth(runs: Runs) -> Figure:
    figure = Figure((5.5, 5), layout="constrained")
    axes, figures = figure.add_subplot(), [run[x] for run in runs for x in ("noise", "reported")]
    ends = numpy.array([min(figures) / 1.5, max(figures) * 1.5])
    axes.fill_between(ends, ends / 2, ends * 2, color="#eeeeee", label="within a factor of 2")
    axes.plot(ends, ends, color="#999999", linewidth=1)
    for data, colour, mark in (("random", _BLUE, "o"), ("real", _ORANGE, "D")):
        points = [(run["noise"], run["reported"]) for run in runs if run["data"] == data]
        if points:
            axes.loglog(*zip(*points, strict=True), mark, color=colour, label=f"{data} data")
    axes.set(xlabel="true noise", ylabel="reported noise", xlim=ends, ylim=ends)
    return figure


# Each kind of results is known by a key of its own.
_FIGURES = {
    "curve": _learning_curves,
    "methods": _memory_against_time,
    "modelled_for": _modelled_curves,
    "reported": _estimate_against_truth,
}


def draw(results: Path, picture: Path) -> Figure:
    record = json.loads(results.read_text())
    runs = record["results"]
    figure = next(make for key, make in _FIGURES.items() if key in runs[0])(runs)
    legend = {}
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        legend |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, frameon=False)
    emulated = "; bfloat16 products run in float32" * any(run.get("is_emulated") for run in runs)
    about = f"{record['hardware']}, torch {record['torch']}{emulated}"
    if hardware := runs[0].get("modelled_for"):
        about = f"One bfloat16 step, modelled for an {hardware.upper()}. Not measured on a GPU."
    figure.supxlabel(about, fontsize=9, color="#666666", parse_math=False)
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=110)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    draw(args.results, args.picture)


if __name__ == "__main__":
    main()
