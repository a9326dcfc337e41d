"""The results of several audits: a `Comparison` of learners, and a `Sweep` along one setting."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from mitrain.catalog.symbols import TERMS
from mitrain.designs.design import design_name
from mitrain.document import Cell, Curve, Curves, Document, Mark, Marks, Table, as_interval, number_text, numbered
from mitrain.estimate import Bound, Estimate, Interval
from mitrain.redaction import shareable
from mitrain.render import audit_charts
from mitrain.render.audit_charts import BOUNDS, INFORMATION, at_own_n
from mitrain.render.audit_document import settings_of, theorems_of
from mitrain.render.paper import Study
from mitrain.render.summary import short_name, short_names
from mitrain.report import COLUMNS, Detailed, Report, best_few, criterion, overview, remarks, row_tables_of

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
SUBJECTS = {"expected_gap": "gap", "expected_risk": "risk"}


@dataclass(frozen=True)
class Difference:
    """The first learner's figures less the second's, with paired intervals.

    Attributes:
        information: Of the information between losses and memberships, where both have it.
        scores: Of each scorer's test value.
        test_beyond_table: `test`, with an interval for the population even under `intervals="rerun"`.
    """

    first: str
    second: str
    test: Estimate
    gap: Estimate
    information: Estimate | None
    test_beyond_table: Estimate
    scores: Mapping[str, Estimate]

    def to_dict(self) -> dict[str, Any]:
        own = {name: part.to_dict() if isinstance(part, Estimate) else part for name, part in vars(self).items()}
        return own | {"scores": {name: found.to_dict() for name, found in self.scores.items()}}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison(Detailed):
    """Print it, `save` it, or read its parts.

    Attributes:
        reports: Each learner's audit, by its name.
        differences: One for each pair of learners.
        conclusion: Which is best on new data, or that the runs cannot tell.
    """

    reports: Mapping[str, Report]
    differences: tuple[Difference, ...]
    conclusion: str

    def metrics(self) -> dict[str, float]:
        """Each report's `metrics()`, under keys such as `forest/gap`."""
        return {f"{name}/{key}": x for name, report in self.reports.items() for key, x in report.metrics().items()}

    def to_frame(self) -> pd.DataFrame:
        """Each report's `to_frame()`, after a first column `learner`."""
        import pandas as pd

        frames = {name: report.to_frame() for name, report in self.reports.items()}
        return pd.concat(frames, names=["learner"]).reset_index(level=0).reset_index(drop=True)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, with each audit's own `to_dict()`."""
        differences = [difference.to_dict() for difference in self.differences]
        reports = {name: report.to_dict() for name, report in self.reports.items()}
        return {"format": FORMAT, "conclusion": self.conclusion, "differences": differences, "reports": reports}

    def _study(self) -> Study:
        return Study(self.reports, "Learner")

    def _document(self) -> Document:
        reports, first = self.reports, next(iter(self.reports.values()))
        quoted = {n: r.bounds[r.headline] for n, r in reports.items() if r.headline and r.main_design == r.gap_design}
        rows = [(name, r.risks.gap, b := quoted.get(name), b and b.title) for name, r in reports.items()]
        gaps = Table("The gap and its bound", ("Learner", "Gap", "Gap ≤", "Theorem"), rows, remarks(reports, "notes"))
        learners = ", ".join(f"{name!r}: {report.runs.setup.learner}" for name, report in reports.items())
        title = f"Comparison on {first.runs.setup.data}, at n={first.runs.setup.n:,}"
        return Document(
            title=title,
            conclusion=self.conclusion,
            summary=[best_few(reports, "Learner", short_names(reports).values(), f"{title} {self.conclusion}")],
            tables=[overview(reports, "Learner"), gaps, self._difference_table(first)],
            warnings=remarks(reports, "warnings"),
            theorems=theorems_of({reports[name].headline or "": bound for name, bound in quoted.items()}),
            terms=TERMS,
            row_tables=lambda: row_tables_of(reports),
            charts=[self._difference_chart()],
            settings=settings_of(first, learners=f"{{{learners}}}", learner=None),
        )

    def _difference_table(self, first: Report) -> Table:
        scores = [name for name in first.scores if all(name in d.scores for d in self.differences)]
        rows = [(_label(d), *map(d.scores.get, scores), d.test, d.gap, d.information) for d in self.differences]
        note = (
            f"Brackets are {100 * first.confidence:g}% intervals, each for its own number. "
            "Information is in nats, between the losses and which examples were trained on."
        )
        return Table("Paired differences", ("Learners", *scores, "Test loss", "Gap", "Information"), rows, [note])

    def _difference_chart(self) -> Marks:
        measure, sign, _ = criterion(self.reports)
        marks = [Mark("No difference", 0.0, baseline=True)]
        marks += [Mark(_label(d), d.scores.get(measure, d.test)) for d in self.differences]
        caption = f"{'Above' if sign > 0 else 'Below'} zero, the first learner is the better."
        return Marks(title=f"Differences in {measure}", axis=f"Difference in {measure}", marks=marks, caption=caption)


def _label(difference: Difference) -> str:
    return f"{difference.first} − {difference.second}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Sweep(Detailed):
    """Audits along one setting. Print it, `save` it, take `to_frame()`, or draw it with `mitrain.figures.sweep`.

    Attributes:
        over: The setting's name.
        values, reports: Each value, and the audit at it.
        conclusion: Which value does best, whether by more than chance, and which of those as good leaks least.
    """

    over: str
    values: tuple[Any, ...]
    reports: tuple[Report, ...]
    conclusion: str = ""

    def to_frame(self) -> pd.DataFrame:
        """Each report's `to_frame()`, after a first column for the setting."""
        import pandas as pd

        rows = [(x, *row) for x, report in zip(self._positions(), self.reports, strict=True) for row in report._lines()]
        return pd.DataFrame(rows, columns=[f"{self.over}_" if self.over in COLUMNS else self.over, *COLUMNS])

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, with each audit's own `to_dict()`."""
        about = {"format": FORMAT, "over": self.over, "values": self._positions(), "conclusion": self.conclusion}
        return about | {"reports": [report.to_dict() for report in self.reports]}

    def _positions(self) -> list[Any]:
        """The values if all are finite numbers, else their names."""
        if all(isinstance(x, int | float) and not isinstance(x, bool) and math.isfinite(x) for x in self.values):
            return list(self.values)
        names = [
            getattr(x, "__name__", None) or (number_text(x) if isinstance(x, float) else shareable(str(x)))
            for x in self.values
        ]
        return numbered(names)

    def _named(self) -> dict[str, Report]:
        return dict(zip(numbered([f"{self.over} = {x}" for x in self._positions()]), self.reports, strict=True))

    def _available(self) -> dict[str, Bound]:
        return {key: b for report in self.reports for key, b in report.bounds.items() if b.status != "unavailable"}

    def _study(self) -> Study:
        names = numbered([str(x) for x in self._positions()])
        return Study(dict(zip(names, self.reports, strict=True)), self.over)

    def _document(self) -> Document:
        first, named = self.reports[0], self._named()
        designs = list(dict.fromkeys(name for report in self.reports for name in audit_charts.design_order(report)))
        tables = [*map(self._design_table, designs), self._every_bound_table()]
        charts = [self._loss_chart(), self._gap_chart(), self._information_chart()]
        charts += [self._every_bound_chart(design, on) for on in SUBJECTS for design in designs]
        swept = {"over": repr(self.over), "values": f"[{', '.join(map(shareable, map(repr, self.values)))}]"}
        whole, setup = overview(named, "Setting"), first.runs.setup
        title = f"Sweep over {self.over}: {short_name(setup.learner).partition('(')[0]} on {setup.data}"
        title += "" if self.over == "n" else f", at n={setup.n:,}"
        return Document(
            title=title,
            conclusion=self.conclusion,
            summary=[best_few(named, self.over, map(str, self._positions()), f"{title} {self.conclusion}")],
            tables=[replace(whole, notes=[*whole.notes, *remarks(named, "notes", "At ")]), *tables],
            warnings=remarks(named, "warnings", "At "),
            terms=TERMS,
            row_tables=lambda: row_tables_of(named),
            charts=[chart for chart in charts if chart.curves],
            theorems=theorems_of(self._available()),
            settings=settings_of(first, **swept, **({"n": None} if self.over == "n" else {})),
        )

    def _design_table(self, design: str) -> Table:
        own = [(x, r) for x, r in zip(self._positions(), self.reports, strict=True) if design in r.designs]
        rows = [(x, r.designs[design].test, r.designs[design].gap, *_tightest(r, design)) for x, r in own]
        title = f"The gap and its tightest bound, {design_name(design)} design{at_own_n(self.reports[0], design)}"
        table = Table(title, (self.over, "Risk", "Gap", "Bound", "Theorem"), rows)
        if any(report.gap_design == design for report in self.reports):
            return table
        topic = f"The gap in the {design_name(design)} design"
        return replace(table, notes=[audit_charts.two_gaps(own[0][1])], topic=topic)

    def _every_bound_table(self) -> Table:
        rows = [
            (x, b.title, b.design, SUBJECTS.get(b.on, b.on), b, b.status)
            for x, report in zip(self._positions(), self.reports, strict=True)
            for b in report.bounds.values()
            if b.status != "unavailable"
        ]
        columns = self.over, "Theorem", "Design", "On", "Bound", "Status"
        return Table("Every bound", columns, rows, detail=True, topic=BOUNDS)

    def _gap_chart(self) -> Curves:
        curves = audit_charts.bound_curves(self.reports, self._positions(), None)
        caption = audit_charts.curves_caption(self.reports[0].confidence)
        return self._chart("The gap and its tightest bounds", "Expected gap", curves, caption)

    def _loss_chart(self) -> Curves:
        test = Curve("Test loss", self._positions(), [report.risks.test for report in self.reports], baseline=True)
        train = Curve("Training loss", self._positions(), [report.risks.train for report in self.reports])
        # The test loss alone picks the scale, which a training loss near zero would make logarithmic.
        return replace(self._chart("Test and training loss", "Mean loss", [test]), curves=[test, train])

    def _every_bound_chart(self, design: str, on: str) -> Curves:
        own = {key: bound for key, bound in self._available().items() if (bound.design, bound.on) == (design, on)}
        curves, subject = audit_charts.picked_curves(self.reports, self._positions(), own), SUBJECTS[on]
        title = f"Every bound on the {subject}, {design_name(design)} design{at_own_n(self.reports[0], design)}"
        return self._chart(title, f"Expected {subject}", curves, topic=BOUNDS)

    def _information_chart(self) -> Curves:
        curves = []
        for name, quantity in self.reports[0].quantities.items():
            points = [_per_example(report, name) for report in self.reports]
            label = quantity.per_example + at_own_n(self.reports[0], quantity.design)
            curves += [Curve(label, self._positions(), points)] if quantity.rung and any(points) else []
        return self._chart("Information", "Nats per example", curves, topic=INFORMATION)

    def _chart(self, title: str, axis: str, curves: list[Curve], caption: str = "", *, topic: str = "") -> Curves:
        values = [as_interval(y).value for curve in curves for y in curve.y if y is not None]
        # A measured gap may be negative, which a logarithmic axis would hide.
        positive = all(as_interval(y).value > 0 for c in curves if c.baseline for y in c.y if y is not None)
        return Curves(
            topic=topic,
            title=title,
            x_axis=self.over,
            y_axis=axis,
            curves=curves,
            log_x=_spans_decades(self._positions()),
            log_y=positive and _spans_decades([value for value in values if 0 < value < math.inf]),
            caption=caption or f"Bands are {100 * self.reports[0].confidence:g}% intervals.",
        )


def _tightest(report: Report, design: str) -> tuple[Cell, Cell]:
    best = next((report.bounds[key] for key in report.ranking if report.bounds[key].design == design), None)
    return (None, "none applies") if best is None else (best, best.title + " (vacuous)" * (best.status == "vacuous"))


def _per_example(report: Report, name: str) -> Interval | None:
    found, quantity = report.information.get(name), report.quantities[name]
    divisor = report.runs.n_of(quantity.design) if quantity.total else 1
    if found is None or not found.feeds_bounds:
        return None
    # An upper estimate's low end is often 0, and its band would flood the chart.
    low = found.value if found.kind == "upper" else found.low
    return Interval(found.value / divisor, low / divisor, found.high / divisor)


def _spans_decades(numbers: list[Any]) -> bool:
    return bool(numbers) and all(isinstance(x, Real) for x in numbers) and max(numbers) >= 20 * min(numbers) > 0
