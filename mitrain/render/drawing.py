"""A document's charts on matplotlib axes. Each adapts to the width of the axes that it is given."""

import io
import itertools
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from rich.cells import cell_len

from mitrain.document import Chart, Curves, Histogram, Mark, Marks, as_interval, number_text, printable, short_text
from mitrain.estimate import Interval

# Okabe and Ito's palette, without the yellow that vanishes on white. Markers repeat the distinction for grey print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "os^DvPX"
INK, GREY, GRID = "#1A1A1A", "#666666", "#E6E6E6"
WIDE, NARROW = 8.0, 3.9
# Longer labels than this would leave the axes no room beside them.
_LONGEST_BESIDE = 50
# A line may end at a space, or between the parts of a name such as RandomForestClassifier(max_depth=3).
_BREAKS = re.compile(r"(\s+)|(?<=\w{4}[(_-])|(?<=[a-z]{4})(?=[A-Z])")


def figure_size(chart: Chart, width: float = WIDE) -> tuple[float, float]:
    if isinstance(chart, Marks):
        return width, 0.75 + sum(_heights(_rows(chart), width <= 5)) * (0.29 if width > 5 else 0.4)
    if isinstance(chart, Curves):
        lines = 1 + sum(_label(curve.label, 40 if width <= 5 else 30).count("\n") + 1 for curve in chart.curves)
        return width, max(3.6, 0.27 * lines) if width > 5 else 2.8 + 0.21 * lines
    return width, 2.7


def draw(chart: Chart, ax: Axes) -> None:
    inches = ax.bbox.width / ax.figure.dpi
    # Labels are wrapped for axes that are at least 22 times as wide as the type is tall.
    narrow, size = inches < 5, min(matplotlib.rcParams["font.size"], max(72 * inches / 22, 7))
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(which="both", color=GREY, labelsize=size)
    ax.set_axisbelow(True)
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_fontsize(size)
    with matplotlib.rc_context({"font.size": size}):
        if isinstance(chart, Marks):
            _draw_marks(chart, ax, narrow, size)
        elif isinstance(chart, Curves):
            _draw_curves(chart, ax, narrow)
        else:
            _draw_histogram(chart, ax, narrow)


def svg(chart: Chart, width: float) -> str:
    """The same text for the same chart, whatever the user's matplotlib style. The browser sets the type."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rc("svg", fonttype="none", hashsalt="mitrain")
        matplotlib.rc("font", size=9.5)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, buffer = Figure(figsize=figure_size(chart, width), layout="constrained"), io.StringIO()
        draw(chart, figure.add_subplot())
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
    return buffer.getvalue().replace("'DejaVu Sans',", "system-ui, 'Helvetica Neue', Arial,")


def _label(text: str, width: int) -> str:
    """Wrapped, with the dollar signs escaped that would start a formula."""
    wrapper = textwrap.TextWrapper(width // 2 if cell_len(text) > len(text) else width, max_lines=40, placeholder="…")
    wrapper.wordsep_re = _BREAKS
    return wrapper.fill(printable(text)).replace("$", r"\$")


def _ticks(axis: Axis, *, most: int, whole: bool = False) -> None:
    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() == "log" and high > 3 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < low * 10 ** (most / 3) else (1,), numticks=most + 2))
    else:
        axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10], integer=whole))
    axis.set_minor_formatter(NullFormatter())
    axis.set_major_formatter(lambda tick, _: f"{tick + 0.0:,.6g}".replace("-", "−"))


def _rows(chart: Marks) -> list[Mark | str]:
    """The marks from the top down, each group under its heading. If any label is long, each stands above its mark."""
    rows: list[Mark | str] = []
    above = any(cell_len(mark.label) > _LONGEST_BESIDE for mark in chart.marks)
    for group in dict.fromkeys(mark.group for mark in chart.marks):
        rows += [group] * bool(group)
        for mark in (mark for mark in chart.marks if mark.group == group):
            rows += [mark.label, replace(mark, label="")] if above else [mark]
    return rows


def _heights(rows: Sequence[Mark | str], narrow: bool) -> list[float]:
    """Each row's height, which is 1 unless its label needs more lines."""
    widths = (19, 40) if narrow else (44, 70)
    texts = (_label(row.label, widths[0]) if isinstance(row, Mark) else _label(row, widths[1]) for row in rows)
    return [max((text.count("\n") + 1.5) / (2.5 if narrow else 1.7), 1) for text in texts]


def _extent(numbers: Sequence[Interval], chart: Marks) -> tuple[float, float]:
    ends = [min(end, chart.ceiling) for number in numbers for end in number if math.isfinite(end)]
    if chart.log:
        ends = [end for end in ends if end > 0] or [1.0]
        # An interval that nearly reaches zero would otherwise add empty decades.
        least = min((number.value for number in numbers if 0 < number.value < math.inf), default=min(ends))
        return min(max(min(ends), least / 10), least) / 1.6, max(ends) * 1.4
    low, high = min([0.0, *ends]), max([0.0, *ends])
    margin = 0.04 * (high - low or 1)
    return low - margin, high + margin


def _draw_marks(chart: Marks, ax: Axes, narrow: bool, size: float) -> None:
    rows = _rows(chart)
    two_lines = narrow and 72 * ax.bbox.height / ax.figure.dpi > 2 * size * len(rows)
    heights = np.array(_heights(rows, two_lines))
    placed = dict(zip((heights.cumsum() - (heights + 1) / 2).tolist(), rows, strict=True))
    marks = {y: (row, as_interval(row.number)) for y, row in placed.items() if isinstance(row, Mark)}
    left, right = _extent([number for mark, number in marks.values() if mark.in_view], chart)
    ax.set(xscale="log" if chart.log else "linear", xlim=(left, right), ylim=(heights.sum() - 0.4, -0.6))
    shaded = set()
    for y, (mark, number) in marks.items():
        value, low, high = np.clip(number, left, right)
        colour = INK if mark.baseline else GREY if number.high >= chart.ceiling else COLOURS[0]
        marker = ">" if number.value > right else "<" if number.value < left else "D" if mark.baseline else "o"
        ax.plot([left, right], [y, y], color=GRID, linewidth=0.7, zorder=0.5)
        if math.isfinite(number.low) or math.isfinite(number.high):
            ax.plot([low, high], [y, y], color=colour, linewidth=1.8, solid_capstyle="butt")
        ax.plot(value, y, marker, color=colour, markersize=6.5, markeredgecolor="white", mew=0.7, clip_on=False)
        others = any(not other.baseline and mark.group in ("", other.group) for other, _ in marks.values())
        if mark.baseline and others and mark.group not in shaded:
            shaded.add(mark.group)
            members = [place for place, (other, _) in marks.items() if mark.group in ("", other.group)]
            span = [members[0] - 0.45, members[-1] + 0.45]
            ax.plot([value, value], span, color=INK, linewidth=0.7, zorder=1)
            if math.isfinite(number.low) and math.isfinite(number.high):
                ax.fill_betweenx(span, low, high, color=INK, alpha=0.08, linewidth=0)
        # A certificate's bound comes rounded up to four digits, and three could round it down again.
        whole = isinstance(mark.number, float) and float(f"{mark.number:.4g}") == mark.number
        text = number_text(number.value) if whole else short_text(number.value)
        note = ("\n" if two_lines else "  ") + _label(f"({mark.note})", 14 if two_lines else 30) if mark.note else ""
        written = ax.annotate(text.replace("-", "−") + note, (1, y), (8, 0), ax.get_yaxis_transform(), "offset points")
        written.set(va="center_baseline", color=colour, fontsize="small" if narrow else "medium")
    ax.set_yticks(list(marks), [_label(mark.label, 19 if two_lines else 44) for mark, _ in marks.values()])
    ax.tick_params(axis="y", length=0, pad=6, labelsize=size * (0.85 if narrow else 1))
    # Headings start where the labels do.
    coordinates: Any = (lambda renderer: ax.yaxis.get_tightbbox(renderer) or ax.bbox, "data")
    for (y, row), height in zip(placed.items(), heights, strict=True):
        if isinstance(row, str):
            is_group = any(row == mark.group for mark in chart.marks)
            foot = (0, y + height / 2 + (-0.1 if is_group else 0.22))
            heading = ax.annotate(_label(row, 40 if narrow else 70), foot, xycoords=coordinates, va="bottom")
            heading.set(fontweight="bold" if is_group else "normal", annotation_clip=False, in_layout=False)
            heading.set_bbox(None if is_group else {"color": "white", "pad": 0})
    ax.spines["left"].set_visible(False)
    ax.set_xlabel(_label(chart.axis, 34 if narrow else 70))
    _ticks(ax.xaxis, most=4 if narrow else 7)


def _draw_curves(chart: Curves, ax: Axes, narrow: bool) -> None:
    styles = zip(*map(itertools.cycle, (COLOURS, MARKERS, "-" * len(COLOURS) + ":" * len(COLOURS))), strict=False)
    dashes = itertools.cycle(["-", "--", ":", "-."])
    names = list(dict.fromkeys(x for curve in chart.curves for x in curve.x if isinstance(x, str)))
    lines, crosses = [], []
    for curve in chart.curves:
        x = np.array([names.index(x) if isinstance(x, str) else x for x in curve.x], dtype=float)
        points = np.array([(math.nan,) * 3 if y is None else as_interval(y) for y in curve.y], dtype=float)
        order = np.argsort(x, kind="stable")
        x, (value, low, high) = x[order], np.where(np.isfinite(points), points, math.nan).reshape(-1, 3)[order].T
        colour, marker, dash = (INK, "D", next(dashes)) if curve.baseline else next(styles)
        # Hollow markers of different shapes stay visible where two curves coincide.
        size, fill = (4.5, "full") if curve.baseline else (6.5, "none")
        shown = np.where(value > 0, value, math.nan) if chart.log_y else value
        lines += ax.plot(x, shown, ls=dash, color=colour, marker=marker, ms=size if len(x) <= 25 else 0, fillstyle=fill)
        lines[-1].set_label(_label(curve.label, 40 if narrow else 30))
        ax.fill_between(x, np.fmin(low, value), np.fmax(high, value), color=colour, alpha=0.13, linewidth=0)
        if (vacuous := np.array([getattr(y, "status", "") == "vacuous" for y in curve.y], dtype=bool)[order]).any():
            crosses = ax.plot(x[vacuous], value[vacuous], "x", color=GREY, markersize=9, label="Vacuous")
    lines += crosses
    if chart.log_x and not names and 0 < ax.dataLim.x0 < math.inf:
        ax.set_xscale("log")
    drawn = np.concatenate([[], *(np.asarray(line.get_ydata(), dtype=float) for line in lines)])
    if chart.log_y and np.isfinite(drawn).any():
        ax.set_yscale("log")
        ax.set_ylim(bottom=max(ax.get_ylim()[0], np.nanmin(drawn) / 3))
    elif ax.dataLim.y0 >= 0:
        ax.set_ylim(bottom=0)
    ax.set(xlabel=_label(chart.x_axis, 40 if narrow else 70), ylabel=_label(chart.y_axis, 34))
    _ticks(ax.yaxis, most=7)
    if names:
        _name_ticks(ax, names, 36 if narrow else 72)
    else:
        whole = all(float(x).is_integer() for curve in chart.curves for x in curve.x)
        _ticks(ax.xaxis, most=4 if narrow else 8, whole=whole)
    ax.grid(axis="y", color=GRID, linewidth=0.7)
    place = {"bbox_to_anchor": (0, 1.02) if narrow else (1.02, 1), "labelspacing": 0.3 if narrow else 0.7}
    labels = [str(line.get_label()) for line in lines]
    ax.legend(lines, labels, loc="lower left" if narrow else "upper left", frameon=False, borderaxespad=0, **place)


def _name_ticks(ax: Axes, names: Sequence[str], letters: int) -> None:
    labels = [_label(name, max(letters // len(names), 6)) for name in names]
    if any(label.count("\n") > 3 for label in labels):
        labels = [str(place + 1) for place in range(len(names))]
        ax.set_xlabel(ax.get_xlabel() + "\n(numbered in the order given)")
    ax.set_xticks(range(len(names)), labels)


def _draw_histogram(chart: Histogram, ax: Axes, narrow: bool) -> None:
    values = np.asarray(chart.values, dtype=float)
    values = values[np.isfinite(values)]
    centre = float(values.mean()) if values.size else 0.0
    varied = not np.allclose(values, centre, rtol=1e-9, atol=0)
    limits = None if varied else (centre - (abs(centre) or 0.1), centre + (abs(centre) or 0.1))
    bins = int(np.clip(1.5 * math.sqrt(values.size), 9, 25 if narrow else 41))
    counts, _, _ = ax.hist(values, bins=bins, range=limits, color=COLOURS[0], edgecolor="white", lw=0.5)
    # The few examples in the tail are the interesting ones, and a tall first bar would hide them.
    if log := bool(varied and np.max(counts) > max(50, 0.3 * values.size)):
        ax.set(yscale="log", ylim=(0.7, None))
    _ticks(ax.yaxis, most=5, whole=True)
    _ticks(ax.xaxis, most=4 if narrow else 7)
    ax.grid(axis="y", color=GRID, linewidth=0.7)
    ax.set(xlabel=_label(chart.axis, 40 if narrow else 80), ylabel="Examples (log scale)" if log else "Examples")
