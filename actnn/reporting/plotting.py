"""The picture of a report: memory by layer, before and after, and the widths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from actnn.reporting.tables import Rows, module_name, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BARS = 48
_LONGEST_LABEL = 44
_BEFORE, _AFTER = "#c4c8cc", "#1f6fb2"


def _by_layer(rows: Rows) -> dict[str, list[dict[str, Any]]]:
    """At the finest level of the model that has few enough parts."""
    deepest = max(row["module"].count(".") for row in rows) + 1
    for depth in range(deepest, 0, -1):
        layers: dict[str, list[dict[str, Any]]] = {}
        for row in rows:
            layers.setdefault(".".join(row["module"].split(".")[:depth]), []).append(row)
        if len(layers) <= _MOST_BARS:
            return layers
    names, step = list(layers), -(-len(layers) // _MOST_BARS)
    runs = (names[start : start + step] for start in range(0, len(names), step))
    return {f"{run[0]} to {run[-1]}": [row for name in run for row in layers[name]] for run in runs}


def _label(name: str) -> str:
    name = module_name(name)
    return name if len(name) <= _LONGEST_LABEL else "..." + name[3 - _LONGEST_LABEL :]


def new_figure(shape: tuple[float, float], is_shown: bool) -> Figure:
    """Only a figure that is to be shown goes through pyplot, which would keep it alive."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("plot() needs matplotlib: pip install matplotlib") from None
    if not is_shown:
        return Figure(figsize=shape, layout="constrained")
    from matplotlib import pyplot

    return pyplot.figure(figsize=shape, layout="constrained")


def _plot_step(axes: Any, timeline: Sequence[tuple[str, int]], budget: int | None) -> None:
    axes.stairs([peak / 2**20 for _, peak in timeline], fill=True, color=_AFTER)
    if budget:
        axes.axhline(budget / 2**20, color="black", linestyle="--", linewidth=1)
    axes.set(xlabel="a measured step, from forward to backward", ylabel="MiB", xticks=[])
    axes.spines[["top", "right"]].set_visible(False)


def plot(
    rows: Rows, timeline: Sequence[tuple[str, int]], budget: int | None, is_shown: bool
) -> Figure:
    layers = _by_layer(rows)
    heights = 1.8 + 0.2 * len(layers), 2.0 * bool(timeline)
    figure = new_figure((10, sum(heights)), is_shown)
    grid = figure.add_gridspec(2, 2, width_ratios=(3, 1), height_ratios=[x + 1e-3 for x in heights])
    memory = figure.add_subplot(grid[0, 0])
    widths = figure.add_subplot(grid[0, 1], sharey=memory)
    widths.tick_params(labelleft=False)
    if timeline:
        _plot_step(figure.add_subplot(grid[1, :]), timeline, budget)
    places = range(len(layers))
    for when, colour, height in (("before", _BEFORE, 0.8), ("after", _AFTER, 0.5)):
        sizes = [sum(row[f"bytes_{when}"] for row in each) for each in layers.values()]
        label = f"{when}: {size(sum(sizes))}"
        memory.barh(places, [each / 2**20 for each in sizes], height, color=colour, label=label)
    memory.set_yticks(places, list(map(_label, layers)), fontsize=8, parse_math=False, usetex=False)
    memory.set(xlabel="held for backward, MiB", ylim=(len(layers) - 0.4, -0.6))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    packed = [
        (row["bits"], place)
        for place, each in enumerate(layers.values())
        for row in each
        if row["kept"] == "packed"
    ]
    widths.scatter([x for x, _ in packed], [y for _, y in packed], 22, _AFTER, alpha=0.6)
    widths.set(xlabel="bits of each packed tensor", xticks=range(1, 9), xlim=(0.5, 8.5))
    for axes in (memory, widths):
        axes.grid(axis="x", alpha=0.3)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure
