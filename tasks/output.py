"""How studies and benchmarks show their results: Markdown tables on the terminal, and figures in the docs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mitrain import Bound, Estimate

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
# From Okabe and Ito's palette.
BLACK, BLUE, VERMILION, GREEN, PINK = "#1A1A1A", "#0072B2", "#D55E00", "#009E73", "#CC79A7"

Measured = Estimate | Bound


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str | float | Measured]]) -> None:
    print("", f"| {' | '.join(columns)} |", "|" + "---|" * len(columns), sep="\n")
    for row in rows:
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)


def _cell(cell: str | float | Measured) -> str:
    if isinstance(cell, Estimate | Bound):
        if math.isnan(cell.value):
            return "none"
        return f"{cell.value:.3g}" + f" [{cell.low:.3g}, {cell.high:.3g}]" * (cell.low < cell.high)
    return f"{cell:.3g}" if isinstance(cell, float) else str(cell)


def rounded_up(bound: float) -> str:
    """An upper bound with four decimals, which is still an upper bound."""
    return f"{math.ceil(bound * 1e4) / 1e4:.4f}"


def panels(count: int) -> tuple[Figure, list[Axes]]:
    figure, axes = pyplot.subplots(1, count, figsize=(2 + 3.8 * count, 3.7), layout="constrained", squeeze=False)
    for ax in axes[0]:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(axis="y", color="#E6E6E6")
        ax.set_axisbelow(True)
    return figure, list(axes[0])


def points(
    ax: Axes, x: Sequence[float], numbers: Sequence[Measured], label: str, colour: str, style: str = "o-"
) -> None:
    """Values with their intervals as bars."""
    below, above = [max(y.value - y.low, 0) for y in numbers], [max(y.high - y.value, 0) for y in numbers]
    values = [y.value for y in numbers]
    ax.errorbar(x, values, [below, above], fmt=style, color=colour, label=label, markersize=4.5, linewidth=1.3)


def log_x(ax: Axes, ticks: Sequence[float], label: str) -> None:
    ax.set(xscale="log", xlabel=label)
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.set_xticks([], minor=True)


def save(figure: Figure, name: str) -> None:
    for ax in figure.axes:
        ax.legend(frameon=False, fontsize="small")
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=110)
