"""HTML that needs no network: a document as a page or a notebook's fragment, and the explorer of bounds."""

import base64
import platform
import re
from datetime import date
from functools import cache
from importlib import metadata

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from mitrain.catalog import ENTRIES
from mitrain.catalog.bibliography import SOURCES
from mitrain.document import Chart, Curves, Document, Marks, Table, cell_parts, cell_text, is_numeric
from mitrain.render import drawing
from mitrain.render.legend import Legend
from mitrain.version import __version__

# A short interval, or else a word.
_UNBROKEN = re.compile(r"\(\S{1,8} to \S{1,8}\)\S*|\S+")


def whole_page(document: Document) -> str:
    versions = {"mitrain": __version__, "Python": platform.python_version()}
    versions |= {package: metadata.version(package) for package in ("numpy", "scipy", "scikit-learn")}
    return templates().get_template("report.html").render(_layout(document, whole=True), versions=versions)


def fragment(document: Document) -> str:
    return templates().get_template("notebook.html").render(_layout(document, whole=False))


def _layout(document: Document, *, whole: bool) -> dict[str, object]:
    """The terminal's tables and the first chart lead. Other parts go into folds by topic, charts before tables."""
    folds: dict[str, list[Chart | Table]] = {"": []}
    tables = [table for table in document.tables if table.rows and table not in document.summary]
    parts: list[Chart | Table] = [*document.charts[1:], *tables]
    for part in parts:
        folded = document.summary or (isinstance(part, Table) and part.detail)
        folds.setdefault(part.topic or (part.title if folded else ""), []).append(part)
    shown = sorted(folds.pop(""), key=lambda part: not isinstance(part, Table))
    theorems = document.theorems if whole else ()
    anchors = {(theorem.title, theorem.formula): f"theorem-{place}" for place, theorem in enumerate(theorems, 1)}
    sources = {key: work for key, work in SOURCES.items() if any(work.cited in t.reference for t in theorems)}
    layout = {"shown": shown, "folds": folds, "anchors": anchors, "sources": sources, "legend": Legend(document.terms)}
    return layout | {"document": document, "whole": whole, "date": date.today()}


@cache
def templates() -> Environment:
    environment = Environment(loader=PackageLoader("mitrain.render"), autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {"parts": cell_parts, "text": cell_text, "subscripted": _subscripted}
    environment.filters |= {"image": _image, "described": _described, "unbroken": _UNBROKEN.findall}
    environment.tests |= {"numeric": is_numeric, "table": lambda part: isinstance(part, Table)}
    return environment


def _subscripted(formula: str) -> Markup:
    return Markup(re.sub(r"_(?:\{([^{}]*)\}|(max|\w)\b)", r"<sub>\1\2</sub>", str(escape(formula))))


def _described(chart: Chart) -> str:
    """For a reader who cannot see the chart."""
    if isinstance(chart, Marks):
        marks = (filter(None, (m.group and f"{m.group}:", m.label, cell_text(m.number), m.note)) for m in chart.marks)
        return f"{chart.title}. {'; '.join(map(' '.join, marks))}."
    if isinstance(chart, Curves):
        return f"{chart.y_axis} against {chart.x_axis}: {'; '.join(curve.label for curve in chart.curves)}."
    return f"A histogram of {len(chart.values):,} values: {chart.axis}."


def _image(chart: Chart, size: str) -> str:
    """An image element keeps a figure's text inert, and its ids apart from those of other figures."""
    picture = drawing.svg(chart, drawing.NARROW if size == "narrow" else drawing.WIDE)
    return "data:image/svg+xml;base64," + base64.b64encode(picture.encode()).decode()


def explorer_page() -> str:
    theorems = {entry.command: entry for entry in ENTRIES if entry.subject}
    return templates().get_template("explorer.html").render(theorems=theorems)
