"""The figures of the HTML report, on matplotlib axes. Each function draws on `ax`, or on a new figure, and returns it.

They set no title, since a paper has captions. Legends and values sit outside the axes, so give a figure of your own
`layout="constrained"`. A new figure is one column wide. `bounds` names the bounds to show, by their keys; a figure of
information then shows what those bounds use.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from mitrain.comparison import Sweep
from mitrain.document import Chart, Curves, Marks, as_interval
from mitrain.errors import InputError
from mitrain.estimate import Bound
from mitrain.notices import Notice
from mitrain.render import audit_charts
from mitrain.render.result import Result
from mitrain.report import Detailed, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["bounds", "chart", "checkpoints", "ladder", "per_example", "sweep"]

Keys = Iterable[str] | None
_COLUMN = 3.25  # inches


def bounds(report: Report, *, bounds: Keys = None, ax: Axes | None = None) -> Axes:
    """An audit's bounds, each beside the measured gap or risk of its own design."""
    return _draw(audit_charts.bounds_chart(_narrowed(report, bounds)), ax, "The audit ran no design.")


def ladder(report: Report, *, bounds: Keys = None, ax: Axes | None = None) -> Axes:
    """An audit's information per example, from I(W;S)/n down to ld-MI, which shows where tightness is lost."""
    return _draw(audit_charts.ladder_chart(_narrowed(report, bounds)), ax, Notice("figure_needs_information"))


def per_example(report: Report, *, bounds: Keys = None, ax: Axes | None = None) -> Axes:
    """The distribution of an audit's information over examples."""
    return _draw(audit_charts.per_example_chart(_narrowed(report, bounds)), ax, Notice("figure_needs_examples"))


def checkpoints(report: Report, *, bounds: Keys = None, ax: Axes | None = None) -> Axes:
    """An audit's measured gap and tightest bounds against the training step or epoch."""
    picked, found = _picked(report, bounds), audit_charts.checkpoints_chart(report)
    return _draw(found and _along(found, report.checkpoints, picked), ax, Notice("figure_needs_checkpoints"))


def sweep(result: Sweep, *, bounds: Keys = None, ax: Axes | None = None) -> Axes:
    """The measured gap and the bounds against the setting that `mitrain.sweep` varied."""
    picked = _picked(result, bounds, Sweep, "mitrain.sweep")
    return _draw(_along(result._gap_chart(), result.reports, picked), ax, "")


def chart(result: Result, title: str | None = None, *, bounds: Keys = None, ax: Axes | None = None) -> Axes:
    """Any chart of any result, by words from its title in the HTML report. By default, the first."""
    picked = {bound.title for bound in _picked(result, bounds, Result, "a function of mitrain").values()}
    charts = result._document().charts
    found = next((found for found in charts if (title or "").lower() in found.title.lower()), None)
    if picked and isinstance(found, Marks):
        found = replace(found, marks=[m for m in found.marks if m.label in picked or not isinstance(m.number, Bound)])
    if picked and isinstance(found, Curves):
        found = replace(found, curves=[curve for curve in found.curves if curve.label in picked or curve.baseline])
    titles = ", ".join(repr(other.title) for other in charts) or "none"
    return _draw(found, ax, Notice("no_such_chart", title=title, kind=type(result).__name__, titles=titles))


def _picked(result: Result, keys: Keys, kind: type = Report, maker: str = "mitrain.audit") -> dict[str, Bound]:
    """Check the kind of the result, and return its bounds of these keys."""
    if not isinstance(result, kind):
        raise InputError(Notice("figure_of_other", maker=maker, kind=type(result).__name__))
    picked = result._study().picked(keys) if keys is not None and isinstance(result, Detailed) else {}
    if keys is not None and not picked:
        raise InputError(Notice("nothing_picked"))
    return picked


def _narrowed(report: Report, keys: Keys) -> Report:
    """Return the report with only these bounds, and the information that they use."""
    if not (picked := _picked(report, keys)):
        return report
    used = {name for bound in picked.values() for name in bound.uses}
    return replace(report, bounds=picked, information={k: x for k, x in report.information.items() if k in used})


def _along(found: Curves, reports: Sequence[Report], picked: dict[str, Bound]) -> Curves:
    """Return a chart along these audits with the picked bounds, if there are any, in place of its own."""
    curves = audit_charts.picked_curves(reports, found.curves[0].x, picked)
    positive = all(as_interval(y).value > 0 for curve in curves for y in curve.y if y is not None)
    axis = "Expected " + " or ".join(sorted({bound.on.removeprefix("expected_") for bound in picked.values()}))
    return replace(found, curves=curves, y_axis=axis, log_y=found.log_y and positive) if picked else found


def _draw(found: Chart | None, ax: Axes | None, missing: str) -> Axes:
    if found is None:
        raise InputError(missing)
    from mitrain.render import drawing

    if ax is None:
        from matplotlib import pyplot

        height = drawing.figure_size(found, drawing.NARROW)[1] * _COLUMN / drawing.NARROW
        _, ax = pyplot.subplots(figsize=(_COLUMN, height), layout="constrained")
    drawing.draw(found, ax)
    return ax
