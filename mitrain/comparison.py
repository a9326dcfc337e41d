"""The result of comparing learners."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mitrain.catalog.symbols import TERMS
from mitrain.document import Document, Mark, Marks, Table
from mitrain.estimate import Estimate
from mitrain.render.audit_document import settings_of, theorems_of
from mitrain.render.paper import Study
from mitrain.render.summary import short_names
from mitrain.report import Detailed, Report, best_few, criterion, overview, remarks, row_tables_of

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1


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
