"""Lays out an audit's report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from mitrain.catalog.symbols import TERMS, formula_symbols
from mitrain.designs.design import design_name
from mitrain.document import Cell, Chart, Document, Statement, Table
from mitrain.errors import listed
from mitrain.estimate import Bound, Interval
from mitrain.notices import Notice, grouped, joined
from mitrain.render import audit_charts as charts
from mitrain.render.audit_charts import BOUNDS, CHECKPOINTS, INFORMATION, at_own_n, design_order, design_title
from mitrain.render.report_data import ReportData
from mitrain.render.summary import information_table, labelled_lines, short_name

if TYPE_CHECKING:
    import pandas as pd

TOP_ROWS = 10
# A label is in doubt only where runs that never saw it mostly disagree with it.
DOUBTFUL = 0.5


def row_tables(report: ReportData, ranked_rows: Callable[[], pd.DataFrame]) -> Iterator[Table]:
    if (seen := report.runs.memberships()) is None or seen.rows is None:
        return
    ranked, setup = ranked_rows(), report.runs.setup
    unit, counted = "group" if setup.grouped else "row", "lines_of_file" if "line" in ranked else "rows_from_zero"
    headings = {"line" if "line" in ranked else "row": "", "id": "", "index": "", "label": ""}
    if setup.grouped:
        headings = {"index": "Group", "lines" if "lines" in ranked else "rows": "", "ids": "", "label": ""}
    elif "index" in ranked and ranked["index"].tolist() == ranked["row"].tolist():
        del headings["index"]
    names = {name: heading or name.title() for name, heading in headings.items() if name in ranked}

    def table(title: str, chosen: pd.DataFrame, columns: dict[str, str], note: str) -> Table:
        rows: list[list[Cell]] = []
        for row in chosen.head(TOP_ROWS).to_dict("records"):
            row["information"] = Interval(row["information"], row["low"], row["high"])
            row["memorized"] = "yes" if row["memorized"] else "unsure"
            named = (listed([*dict.fromkeys(x)], 4) if isinstance(x, list) else str(x) for x in map(row.get, names))
            rows.append([*named, *(row[name] for name in columns)])
        total = Notice("rows_shown", shown=len(rows), total=len(chosen), unit=unit, counted=Notice(counted))
        header = [*names.values(), *columns.values()]
        return Table(title, header, rows or [["none", *[""] * (len(header) - 1)]], [total, note], topic=title)

    # A 0-1 loss can hide what the confidences give away, so exposure counts where information is nil.
    revealing = ranked[(ranked["information"] > 0) | (ranked["exposure"] > 0)]
    revealing = revealing.sort_values(["information", "exposure"], ascending=False, kind="stable")
    losses = {"loss_in": "Loss in", "loss_out": "Loss out"}
    columns = {"information": "Information", "exposure": "Exposure", **losses, "memorized": "Memorized"}
    counts = {"memorized": int(ranked["memorized"].sum()), "drawn": ranked["information"].count()}
    note = Notice("rows_revealing", unit=unit, rate=100 * (1 - report.confidence), **counts)
    yield table(f"The {unit}s that reveal most", revealing, columns, note)
    # A group whose rows differ in their labels has no label of its own.
    if "label" in names or (setup.grouped and (seen.scores is not None or setup.baseline is not None)):
        doubted = ranked[ranked["label_issue"] > DOUBTFUL].sort_values("label_issue", ascending=False, kind="stable")
        note = Notice("label_issue_of_groups" if setup.grouped else "label_issue", least=DOUBTFUL)
        yield table("Labels worth checking", doubted, {"label_issue": "Label issue", **losses}, note)


def audit_document(report: ReportData, rows: Callable[[], pd.DataFrame]) -> Document:
    scores: list[list[Cell]] = [[name, score.train, score.test] for name, score in report.scores.items()]
    tables = [Table("Scores, to which no bound applies", ["Scorer", "Training", "Test"], scores)] if scores else []
    tables += [*(_design(report, design) for design in design_order(report)), _information(report)]
    makers = charts.bounds_chart, charts.checkpoints_chart, charts.ladder_chart, charts.per_example_chart
    drawn: list[Chart] = [charts.answer_chart(report), *filter(None, (make(report) for make in makers))]
    summary = [table := information_table(report)]
    for name, section in report.sections.items():
        # A section's parts fold under one heading, unless they were asked for.
        topic = "" if section.prominent else next((part.title for part in (*section.tables, *section.charts)), name)
        tables += [replace(part, topic=topic) for part in section.tables]
        drawn += [replace(part, topic=topic) for part in section.charts]
        summary += section.tables if section.prominent else []
    title = f"{short_name(report.runs.setup.learner)} on {report.runs.setup.data}"
    title += ", last checkpoint" if report.checkpoints else ""
    return Document(
        title=title,
        verdict=report.verdict,
        conclusion=joined(report.conclusion, *(part.finding for part in report.sections.values())),
        summary=summary,
        facts=labelled_lines(report, [title, table.title, table.columns, table.rows, table.notes]),
        tables=[*tables, _checkpoints(report)] if report.checkpoints else tables,
        warnings=[*report.warnings, *_doubts(report, feeding=True)],
        notes=[note for note in _notes(report) if note],
        terms=TERMS | {"smoothed": "measured after noise was added to the weights; the bound allows for that noise"},
        charts=drawn,
        theorems=theorems_of({key: b for key, b in report.bounds.items() if b.status != "unavailable"}),
        settings=settings_of(report),
        row_tables=lambda: list(row_tables(report, rows)),
    )


def theorems_of(bounds: Mapping[str, Bound]) -> list[Statement]:
    return [Statement(b.title, b.formula, b.assumes, b.reference, formula_symbols(key)) for key, b in bounds.items()]


def _notes(report: ReportData) -> Iterator[str]:
    runs, setup, loss = report.runs, report.runs.setup, report.runs.setup.loss
    seeds = {True: " (a second seed changed nothing where tried)", False: " (depends on its seed)", None: ""}
    yield f"The learner is {setup.learner}{seeds[runs.deterministic]}."
    known = "unbounded" if loss.range is None else "in [{:.4g}, {:.4g}]".format(*loss.range)
    yield f"The loss is {loss.name}, {known}."
    if setup.versions:
        yield f"The runs were trained with {', '.join(map(' '.join, setup.versions.items()))}."
    scope = Notice("scope_rerun") if setup.population == "table" and report.intervals == "rerun" else ""
    yield from (*report.notes, Notice("reading_brackets", level=100 * report.confidence, scope=scope))
    yield charts.two_gaps(report)
    more = [f"{count:,} more {design_name(design)} runs" for design, count in report.runs_to_halve.items() if count > 0]
    if report.limited_by_rows or more:
        yield Notice("limited_by_rows") if report.limited_by_rows else Notice("more_runs", runs=" and ".join(more))


def _design(report: ReportData, design: str) -> Table:
    risks, title = report.designs[design], f"{design_title(report, design)}: {report.runs.designs[design].summary}"
    bounds = [bound for bound in report.bounds.values() if bound.design == design]
    usable = sorted((bound for bound in bounds if bound.status != "unavailable"), key=lambda bound: bound.value)
    rows: list[list[Cell]] = [["Training loss", "measured", risks.train, risks.train.kind]]
    for label, measured in (("Test loss", risks.test), ("Gap", risks.gap)):
        rows.append([label, "measured", measured, measured.kind])
        for bound in (bound for bound in usable if (bound.on == "expected_gap") == (label == "Gap")):
            kind = "bound" if bound.status == "ok" else bound.status
            rows.append([f"{label} ≤", bound.title, bound, f"{kind}, raised" if bound.raised else kind])
    notes = [Notice("bounds_raised")] if any(bound.raised for bound in bounds) else []
    notes += _grouped(((b.title, b.reason) for b in bounds if b.status == "unavailable" and b.reason), "Unavailable: ")
    return Table(title, ["Quantity", "Source", "Value", "Kind"], rows, notes, topic=BOUNDS)


def _information(report: ReportData) -> Table:
    rows: list[list[Cell]] = []
    for name, found in report.information.items():
        quantity = report.quantities[name]
        # The bounds that use a quantity know which design measured it.
        design = next((b.design for b in report.bounds.values() if b.uses == (name,)), quantity.design)
        rows.append([quantity.symbol, quantity.between + at_own_n(report, design), found, found.kind])
    explained = {bound.reason for bound in report.bounds.values() if bound.design in report.designs}
    absent = [(report.quantities[name].symbol, why) for name, why in report.unmeasured.items() if why not in explained]
    notes = [Notice("kinds_of_number"), *_doubts(report, feeding=False), *_grouped(absent, "Not measured: ")]
    return Table("Information, in nats", ["Quantity", "Between", "Value", "Kind"], rows, notes, topic=INFORMATION)


def _doubts(report: ReportData, *, feeding: bool) -> list[Notice]:
    """Estimates' warnings. Only those about a number that feeds a bound need a place at the top."""
    found = [(name, estimate) for name, estimate in report.information.items() if estimate.feeds_bounds == feeding]
    return _grouped((report.quantities[name].symbol, text) for name, estimate in found for text in estimate.warnings)


def _checkpoints(report: ReportData) -> Table:
    rows: list[list[Cell]] = []
    for checkpoint in report.checkpoints:
        best = checkpoint.bounds[checkpoint.headline] if checkpoint.headline else None
        design, step = checkpoint.main_design, f"{checkpoint.runs.step:g}"
        risks = checkpoint.designs[design]
        rows.append([step, risks.test.value, risks.gap.value, best, best and best.title, design_name(design)])
    columns = [charts.checkpoint_unit(report).capitalize(), "Test loss", "Gap", "Gap ≤", "By", "Design"]
    return Table("Checkpoints", columns, rows, topic=CHECKPOINTS)


def settings_of(report: ReportData, **changed: str | None) -> list[tuple[str, Cell]]:
    """Return the arguments that repeat an audit, if known, with `changed` put in or, where None, left out."""
    setup, options = report.runs.setup, ("confidence", "estimator", "intervals")
    passed = setup.arguments | {"learner": setup.learner} | {name: repr(getattr(report, name)) for name in options}
    return [(name, text) for name, text in (changed | passed | changed).items() if text and setup.arguments]


def _grouped(pairs: Iterable[tuple[str, Notice]], opening: str = "") -> list[Notice]:
    """Return one line for all the names that share a notice."""
    shared = grouped(pairs).items()
    return [Notice("shared_by", opening=opening, names="; ".join(names), notice=notice) for notice, names in shared]
