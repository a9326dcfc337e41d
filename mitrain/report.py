"""The result of an audit."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mitrain.document import MISSING, Document, Measured, Notation, Table, as_interval
from mitrain.estimate import Estimate
from mitrain.notices import Notice, grouped
from mitrain.render import summary
from mitrain.render.audit_charts import checkpoint_unit
from mitrain.render.audit_document import audit_document
from mitrain.render.exports import spreadsheet
from mitrain.render.paper import Study, write_paper
from mitrain.render.report_data import ReportData
from mitrain.render.result import Result, write_whole
from mitrain.render.terminal import plain_text

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
TEST_LOSS = "test loss"
_MOST_ROWS = 8
COLUMNS = ("quantity", "name", "design", "on", "value", "low", "high", "status", "title", "design_n", "step", "epoch")


class Detailed(Result):
    """A result with bounds to choose from, and more tables than it prints."""

    @abstractmethod
    def _study(self) -> Study: ...

    def details(self) -> str:
        """Every table and note, where printing gives only a summary."""
        return plain_text(replace(self._document(), summary=()))

    def save_paper(self, path: str | os.PathLike[str], bounds: Iterable[str] | None = None) -> Path:
        """Write a LaTeX table for one column of a two-column page, and add its sources to mitrain.bib beside it.

        Args:
            path: A name that ends in .tex. The table's label is `tab:` and that name without its suffix.
            bounds: Keys of the bounds to show, in their order. By default the headline and the few that differ.
        """
        return write_paper(self._study(), path, bounds)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Report(ReportData, Detailed):
    """Print it, display it in a notebook, `save` it, or read its parts.

    Attributes:
        verdict, conclusion: What the audit found, in a few sentences; and the bound to quote.
        runs: The record that it was computed from.
        designs: Each design's `train`, `test` and `gap`.
        scores: The `train` and `test` value of each scorer, by name.
        information: Estimates in nats, by name. `unmeasured` says why any other is absent.
        bounds: Every theorem by name, those that do not apply included.
        headline: The key of the bound that `conclusion` quotes, if any. `ranking` has all on the gap, best first.
        warnings: What may distort the audit. Warnings, notes and reasons are `str`s with a stable `code` and `fields`.
            `contradicted` says whether a bound fell below what it should bound.
        runs_to_halve: The further runs of each design that would halve the noise of rerunning.
            `limited_by_rows` says that this would hardly narrow the losses' intervals, and that more rows would.
        checkpoints: A report for each checkpoint, whose step is `runs.step`.
    """

    checkpoints: tuple[Report, ...] = ()
    _rank_rows: Callable[[], pd.DataFrame]
    _influences: Callable[[int], pd.DataFrame]
    _slice: Callable[[Any], pd.DataFrame]

    def by(self, labels: Any = None) -> pd.DataFrame:
        """Risk, gap and information for each slice of the table, with intervals. Nothing is trained.

        Args:
            labels: Each row's slice, such as `frame["site"]`; with groups, each row's or each group's. By default,
                the class labels.
        """
        return self._slice(labels)

    def metrics(self) -> dict[str, float]:
        """The finite numbers in a flat dict, for experiment trackers. `NAME_low` and `NAME_high` end an interval.

        `train`, `test` and `gap` are those of the verdict, and `bound` is the headline. Information and bounds go by
        their keys, and each design's own n and risks by names such as `resample.gap`.
        """
        flat: dict[str, float] = {}
        for name, found in self._metrics().items():
            ends = [found] if isinstance(found, float) else as_interval(found)
            flat |= dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=False))
        return {name: float(value) for name, value in flat.items() if math.isfinite(value)}

    def to_frame(self) -> pd.DataFrame:
        """One row for each number.

        `quantity` is `measured`, `score`, `information`, `bound` or a section's name, and `name` is the key here.
        `on` says what a bound or measurement is of. `status` is a bound's status or an estimate's kind. Unavailable
        bounds are NaN. `title` names a bound's theorem, and `design_n` is the n of the row's design. Each checkpoint
        has rows of its own, with its `step` or its `epoch`.
        """
        import pandas as pd

        return pd.DataFrame(self._lines(), columns=list(COLUMNS))

    def rows(self) -> pd.DataFrame:
        """The table's rows, ranked by how much a row's loss reveals about its membership of the training set."""
        return self._rank_rows()

    def influence(self, row: int) -> pd.DataFrame:
        """The rows whose presence in training helps most to predict this one, which is given as in `rows()["row"]`."""
        return self._influences(row)

    def save_rows(self, path: str | os.PathLike[str]) -> Path:
        """Write `rows()` as CSV, in which no name or label can act as a spreadsheet formula."""
        return write_whole(Path(path).expanduser(), spreadsheet(self.rows(), os.linesep))

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON. Keys are only ever added; what is infinite or missing is null."""
        return {
            "format": FORMAT,
            "verdict": self.verdict,
            "conclusion": self.conclusion,
            "headline": self.headline,
            "setup": self._setup(),
            **self._results(),
            **{name: section.json for name, section in self.sections.items()},
            "unmeasured": dict(self.unmeasured),
            "runs_to_halve": dict(self.runs_to_halve),
            **self._remarks(),
            "checkpoints": [
                {"step": report.runs.step, **report._results(), "warnings": list(report.warnings)}
                for report in self.checkpoints
            ],
        }

    def _metrics(self) -> dict[str, float | Measured]:
        """Return the metrics by name, omitting lower estimates, and all bounds if the runs contradict one."""
        found: dict[str, float | Measured] = {"n": float(self.runs.setup.n), **vars(self.risks)}
        if self.runs.setup.baseline is not None:
            found["constant_predictor_risk"] = float(self.runs.setup.baseline)
        if self.headline:
            found["bound"] = self.bounds[self.headline]
        found |= self._scores()
        found |= {f"{name}.n": float(record.n) for name, record in self.runs.designs.items()}
        found |= {f"{name}.{part}": x for name, risks in self.designs.items() for part, x in vars(risks).items()}
        found |= {name: estimate for name, estimate in self.information.items() if estimate.feeds_bounds}
        found |= {key: b for key, b in self.bounds.items() if b.status != "unavailable" and not self.contradicted}
        return found | {name: x for section in self.sections.values() for name, x in section.metrics.items()}

    def _scores(self) -> dict[str, Estimate]:
        return {f"{part}_{name}": getattr(x, part) for name, x in self.scores.items() for part in ("train", "test")}

    def _lines(self) -> Iterator[tuple[Any, ...]]:
        for report in self.checkpoints or (self,):
            at = [report.runs.step if unit == checkpoint_unit(self) else None for unit in ("step", "epoch")]
            for quantity, name, design, on, found in report._numbers():
                status, title = getattr(found, "status", getattr(found, "kind", None)), getattr(found, "title", None)
                ends = (math.nan,) * 3 if status == "unavailable" else as_interval(found)
                yield quantity, name, design, on, *ends, status, title, design and self.runs.n_of(design), *at

    def _numbers(self) -> Iterator[tuple[Any, ...]]:
        for design, risks in self.designs.items():
            for name, on in (("train", None), ("test", "expected_risk"), ("gap", "expected_gap")):
                yield "measured", name, design, on, getattr(risks, name)
        yield from (("score", name, self.gap_design, None, x) for name, x in self._scores().items())
        yield from (("information", key, self.quantities[key].design, None, x) for key, x in self.information.items())
        yield from (("bound", name, bound.design, bound.on, bound) for name, bound in self.bounds.items())
        for title, section in self.sections.items():
            yield from ((title, name, None, None, x) for name, x in section.metrics.items())

    def _setup(self) -> dict[str, Any]:
        runs, setup, loss = self.runs, self.runs.setup, self.runs.setup.loss
        return {
            "learner": setup.learner,
            "data": setup.data,
            "population": setup.population,
            "grouped": setup.grouped,
            "n": setup.n,
            "n_by_design": {name: record.n for name, record in runs.designs.items()},
            "loss": {
                "name": loss.name,
                "range": loss.range and list(loss.range),
                "clipped_fraction": runs.clipped_fraction,
                "sub_gaussian": loss.sub_gaussian,
                "psi": loss.psi is not None,
            },
            "constant_predictor_risk": setup.baseline,
            "deterministic": runs.deterministic,
            **dict.fromkeys(("n_supersamples", "n_masks", "n_resamples", "n_leave_outs"), 0),
            "all_masks": False,
            **{name: size for record in runs.designs.values() for name, size in record.sizes().items()},
            "confidence": self.confidence,
            "estimator": self.estimator,
            "intervals": self.intervals,
            "seed": setup.seed,
            "versions": dict(setup.versions),
        }

    def _remarks(self) -> dict[str, Any]:
        codes = [warning.code for warning in self.warnings]
        return {"warnings": list(self.warnings), "warning_codes": codes, "notes": list(self.notes)}

    def _results(self) -> dict[str, Any]:
        return {
            "designs": {name: risks.to_dict() for name, risks in self.designs.items()},
            "scores": {name: found.to_dict() for name, found in self._scores().items()},
            "information": {
                name: estimate.to_dict() | {"scale": "total" if self.quantities[name].total else "per_example"}
                for name, estimate in self.information.items()
            },
            "bounds": {name: bound.to_dict() for name, bound in self.bounds.items()},
        }

    def _study(self) -> Study:
        return Study({"": self})

    def _document(self) -> Document:
        return audit_document(self, self.rows)


def remarks(reports: Mapping[str, Report], kind: Literal["warnings", "notes"], opening: str = "") -> list[Notice]:
    """Return each warning or note once, with the names of the reports that have it unless all do."""
    shared = grouped((name, text) for name, report in reports.items() for text in dict.fromkeys(getattr(report, kind)))
    return [
        text if len(names) == len(reports) else Notice("of_some", names=opening + ", ".join(names), notice=text)
        for text, names in shared.items()
    ]


def row_tables_of(reports: Mapping[str, Report]) -> list[Table]:
    """The tables that name each report's rows, titled with the report's name."""
    own = {name: report._document().row_tables() for name, report in reports.items()}
    return [replace(table, title=f"{table.title}: {name}") for name in own for table in own[name]]


def criterion(reports: Mapping[str, Report]) -> tuple[str, int, dict[str, Estimate]]:
    """Return the first scorer that all have, or else the test loss: its name, 1 if larger is better, and its values."""
    for name, score in next(iter(reports.values())).scores.items():
        if all(name in report.scores for report in reports.values()):
            return name, 1 if score.larger_is_better else -1, {key: r.scores[name].test for key, r in reports.items()}
    return TEST_LOSS, -1, {key: report.risks.test for key, report in reports.items()}


def ranked(reports: Mapping[str, Report]) -> list[str]:
    _, sign, values = criterion(reports)
    return sorted(reports, key=lambda name: -sign * values[name].value)


def overview(reports: Mapping[str, Report], heading: str) -> Table:
    """Every report's test results beside its leakage."""
    metrics, first = {name: report._metrics() for name, report in reports.items()}, next(iter(reports.values()))
    keys = {f"test_{x}": f"Test {x}" for x in first.scores} | {"test": "Test loss", "auc": "Attack's AUC", "gap": "Gap"}
    keys = {key: title for key, title in keys.items() if any(key in own for own in metrics.values())}
    rows = [[name, *map(own.get, keys)] for name, own in metrics.items()]
    return Table("On new data", [heading, *keys.values()], rows, [Notice("overview", level=100 * first.confidence)])


def best_few(reports: Mapping[str, Report], heading: str, labels: Iterable[str], opening: str) -> Table:
    """The best reports with their ratings: as many as a printed result has words for after its `opening`."""
    (measure, _, values), first = criterion(reports), next(iter(reports.values()))
    (losses, gaps), rows = summary.notations(first), {}
    for label, (name, report) in zip(labels, reports.items(), strict=True):
        auc = report._metrics().get("auc")
        tested = (losses if measure == TEST_LOSS else summary.PLAIN).bracketed(values[name])
        leakage = f"{summary.leakage(report)}: {summary.PLAIN.value(as_interval(auc))}" if auc else MISSING
        overfitting = f"{summary.overfitting(report)}: {Notation(gaps.scale).value(report.risks.gap)}"
        rows[name] = [label, tested, overfitting, leakage]
    tested = f"Test {measure}" if measure != TEST_LOSS else summary.loss_name(first)
    columns = [heading, tested, "Overfitting" + summary.in_unit(gaps), "Leakage (AUC)"]
    notes = summary.footnotes(first, "a tenth of the test loss" if first.runs.setup.baseline is None else "")
    spare = summary.MOST_WORDS - summary.words(opening, "The best few of all", columns, notes) - 1
    best = ranked(reports)[: min(max(spare // max(map(summary.words, rows.values())), 2), _MOST_ROWS)]
    title = "On new data" if len(best) == len(reports) else f"The best {len(best)} of {len(reports)}"
    return Table(title, columns, [row for name, row in rows.items() if name in best], notes)
