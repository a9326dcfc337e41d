"""What a result shows, as plain data. The terminal, the HTML page and the table exports all read this one form.

Every string is plain text: each renderer escapes it for its own medium.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from numbers import Integral, Real

from mitrain.estimate import Bound, Estimate, Interval
from mitrain.notices import Notice

MISSING = "–"
# A number with an interval.
Measured = Estimate | Bound | Interval
Cell = str | int | float | Measured | None


@dataclass(frozen=True, kw_only=True)
class Part:
    """A table or a chart. A page folds away those with a `topic`, under that heading."""

    topic: str = ""


@dataclass(frozen=True)
class Table(Part):
    """Numbers stay numbers in `rows`, so that CSV keeps every digit. A `detail` table is left out of the terminal."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    detail: bool = False


@dataclass(frozen=True)
class Statement:
    title: str
    formula: str
    assumes: Sequence[str]
    reference: str
    symbols: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Mark:
    """One row of `Marks`. Rows of one `group` stand together; a `baseline` is what the others are held against."""

    label: str
    number: float | Measured
    group: str = ""
    baseline: bool = False
    note: str = ""
    in_view: bool = True
    """False keeps a distant number from stretching the axis: it becomes an arrow at the edge."""


@dataclass(frozen=True, kw_only=True)
class Marks(Part):
    """A chart of labelled numbers along one axis, such as bounds beside a measured gap.

    The axis stops at `ceiling`, the trivial bound, so that one vacuous bound does not squash the rest.
    """

    title: str
    axis: str
    marks: Sequence[Mark]
    log: bool = False
    ceiling: float = math.inf
    caption: str = ""


@dataclass(frozen=True)
class Curve:
    """One line of `Curves`; None leaves a hole. A `baseline` is drawn in black."""

    label: str
    x: Sequence[float] | Sequence[str]
    y: Sequence[float | Measured | None]
    baseline: bool = False


@dataclass(frozen=True, kw_only=True)
class Curves(Part):
    """A chart of lines, with bands where the points have intervals."""

    title: str
    x_axis: str
    y_axis: str
    curves: Sequence[Curve]
    log_x: bool = False
    log_y: bool = False
    caption: str = ""


@dataclass(frozen=True, kw_only=True)
class Histogram(Part):
    """A chart of one value per example."""

    title: str
    axis: str
    values: Sequence[float]
    caption: str = ""


Chart = Marks | Curves | Histogram


@dataclass(frozen=True, kw_only=True)
class Document:
    """A whole report. The fields from `charts` on appear in HTML only.

    It opens with `facts` and the tables of `summary`. Where there are such tables, the terminal shows no others and no
    notes. The `verdict` repeats the facts as sentences, and with it the `conclusion` is left to the details.
    `terms` gives the meaning of each symbol that it may use; those that it does use are explained.
    `settings` is what reproduces the result. `row_tables` gives the tables that name single rows or groups, which
    no output holds unless it was asked to. `more` tells a terminal's reader how to get past the summary.
    """

    title: str
    conclusion: str
    verdict: str = ""
    facts: Sequence[tuple[str, Cell]] = ()
    summary: Sequence[Table] = ()
    tables: Sequence[Table] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    terms: Mapping[str, str] = field(default_factory=dict)
    charts: Sequence[Chart] = ()
    theorems: Sequence[Statement] = ()
    settings: Sequence[tuple[str, Cell]] = ()
    row_tables: Callable[[], Sequence[Table]] = tuple
    more: str = field(default_factory=lambda: Notice("more_details"))


def is_numeric(cell: object) -> bool:
    return isinstance(cell, Measured | Real) and not isinstance(cell, bool)


def as_interval(number: float | Measured) -> Interval:
    if isinstance(number, Measured):
        return Interval(number.value, number.low, number.high)
    return Interval(float(number), float(number), float(number))


def number_text(number: float) -> str:
    """Whole numbers in full, others to four significant digits."""
    if isinstance(number, Integral):
        return f"{number:,}"
    if not math.isfinite(number):
        return MISSING if math.isnan(number) else "∞" if number > 0 else "-∞"
    return f"{number:,.0f}" if 1e4 <= abs(number) < 1e9 else f"{number + 0.0:.4g}"


def rounded_up(number: float, digits: int = 3) -> float:
    """Return a limit to this many significant digits, rounded up so that the quoted figure is still a limit."""
    return float(Context(prec=digits, rounding=ROUND_CEILING).create_decimal(str(number)))


@dataclass(frozen=True)
class Notation:
    """Writes numbers times `scale`, with the digits that their intervals support, and limits rounded outwards."""

    scale: float = 1
    unit: str = ""

    def number(self, number: float, digits: int = 3) -> str:
        return _in_full(Decimal(f"{self.scale * number + 0.0:.{digits}g}")) + self.unit

    def limit(self, number: float, digits: int = 2) -> str:
        return _in_full(Decimal(f"{self.scale * rounded_up(number, digits):.{digits - 1}e}")) + self.unit

    def value(self, found: Measured) -> str:
        return self.parts(found)[0]

    def bracketed(self, found: Measured) -> str:
        return " ".join(self.parts(found)).strip()

    def parts(self, found: Measured) -> tuple[str, str]:
        """Return the value and the interval, down to the second digit of the interval's width."""
        value, low, high = (Decimal(f"{self.scale * x + 0.0:.12g}") for x in (found.value, found.low, found.high))
        if not (math.isfinite(found.low) or math.isfinite(found.high)) or not float(low) < float(high):
            return self.number(found.value, 4), ""
        sizes = [size for size in (high - low, value, low, high) if size.is_finite() and size]
        step = Decimal(1).scaleb(sizes[0].adjusted() - 1 if sizes else -2)
        ends = zip((value, low, high), (ROUND_HALF_EVEN, ROUND_FLOOR, ROUND_CEILING), strict=True)
        texts = [_in_full((x / step).to_integral_value(how).fma(step, 0 * step)) for x, how in ends]
        return texts[0] + self.unit, f"({texts[1]} to {texts[2]})"


def _in_full(number: Decimal) -> str:
    """Use an exponent only where a row of zeros would be too long to count."""
    if not number.is_finite():
        return number_text(float(number))
    return f"{number:,f}" if -9 < number.adjusted() < 15 else f"{float(number):.12g}"


# To three significant digits, as sentences and charts give a number.
short_text = Notation().number


def cell_parts(cell: Cell) -> tuple[str, str]:
    """A cell's text and, where it has one, its interval's."""
    if isinstance(cell, Measured):
        return Notation().parts(cell)
    if cell is None or isinstance(cell, str) or not is_numeric(cell):
        return MISSING if cell is None else printable(str(cell)), ""
    return number_text(cell), ""


def cell_text(cell: Cell) -> str:
    return " ".join(filter(None, cell_parts(cell)))


def printable(text: str) -> str:
    """Text on one line, without the control characters that would steer a terminal or break a table."""
    return "".join(c if c.isprintable() else " " if c.isspace() else repr(c)[1:-1] for c in text)


def numbered(names: Sequence[str]) -> list[str]:
    """Return the names, with its place added to any that is not unique."""
    return [f"{name} ({place + 1})" if names.count(name) > 1 else name for place, name in enumerate(names)]
