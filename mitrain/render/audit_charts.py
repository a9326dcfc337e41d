"""The charts of an audit. Each function returns None where the audit measured nothing for it to show."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from mitrain.catalog import QUANTITIES, is_modelled, is_pooled
from mitrain.designs.design import design_name
from mitrain.document import Curve, Curves, Histogram, Mark, Marks, as_interval, rounded_up, short_text
from mitrain.estimate import Bound, Interval
from mitrain.notices import Notice, joined
from mitrain.render.report_data import ReportData
from mitrain.render.summary import BUILT_IN, shown_bounds

MOST_CURVES = 3
_SUBJECTS = {"expected_gap": "Expected gap", "expected_risk": "Expected risk", "model_risk": "One model's risk"}
BOUNDS, INFORMATION, CHECKPOINTS = "Every bound", "What the model reveals, in nats", "Checkpoints"


def design_title(report: ReportData, name: str) -> str:
    return f"{design_name(name).capitalize()} design{at_own_n(report, name)}"


def at_own_n(report: ReportData, design: str) -> str:
    """Return the words that state a design's n, where the report has more than one."""
    sizes = {record.n for record in report.runs.designs.values()}
    return f", n = {report.runs.n_of(design):,}" if len(sizes) > 1 else ""


def design_order(report: ReportData) -> list[str]:
    """The design that the verdict speaks of comes first."""
    return sorted(report.designs, key=lambda name: name != report.gap_design)


def two_gaps(report: ReportData) -> str:
    """Why the gaps of two designs differ, and which to use."""
    lead, *others = map(design_name, design_order(report))
    if not others:
        return ""
    code = "gaps_of_table" if report.runs.setup.population == "table" else "gaps_by_chance"
    code = "other_sizes" if at_own_n(report, report.gap_design) else code
    return Notice(code, lead=lead, other=others[0], n=report.runs.setup.n)


def answer_chart(report: ReportData) -> Marks:
    """The losses and the gap, with the summary's bounds from the designs that it speaks of, and the user's own."""
    designs = [report.gap_design, report.main_design]
    usable = {key: report.bounds[key] for _, key in shown_bounds(report) if key and report.bounds[key].status == "ok"}
    designs += [bound.design for key, bound in usable.items() if key not in BUILT_IN]
    marks = [Mark("Training", report.risks.train, "Loss", baseline=True)]
    marks.append(Mark("Test", report.risks.test, "Loss", baseline=True))
    marks += _constant(report, "Loss")
    for design in dict.fromkeys(designs):
        marks += _beside(report, design, "expected_gap", [bound for bound in usable.values() if bound.design == design])
    advice = Notice("chart_contradicted") if report.contradicted else ""
    if report.headline:
        advice = Notice("chart_headline", title=report.bounds[report.headline].title)
    legend = Notice("marks_legend", level=100 * report.confidence)
    caption = joined(legend, advice, two_gaps(report) if len(set(designs)) > 1 else "")
    return Marks(title="At a glance", axis="Loss", marks=marks, caption=caption)


def bounds_chart(report: ReportData) -> Marks | None:
    marks, limits = [], report.runs.setup.loss.range
    bounded = any(bound.status != "unavailable" for bound in report.bounds.values())
    for design, on in product(design_order(report), _SUBJECTS):
        bounds = _available(report, design, on).values()
        if bounds or (on == "expected_gap" and not bounded):
            marks += _beside(report, design, on, bounds)
    pooled = any(is_pooled(bound.uses) and bound.status == "ok" for bound in report.bounds.values())
    legend = Notice("chart_of_bounds", level=100 * report.confidence)
    caption = joined(legend, Notice("chart_pooled") if pooled else "", two_gaps(report))
    ceiling = max(limits[1], limits[1] - limits[0]) if limits else math.inf
    chart = Marks(title="The gap beside its bounds", axis="Loss", marks=marks, ceiling=ceiling, caption=caption)
    return replace(chart, topic=BOUNDS) if marks else None


def _beside(report: ReportData, design: str, on: str, bounds: Iterable[Bound]) -> list[Mark]:
    """Return a group of marks: a design's measured gap or risk, and then its bounds."""
    risks, group = report.designs[design], f"{_SUBJECTS[on]}, {design_name(design)} design{at_own_n(report, design)}"
    subject, measured = ("gap", risks.gap) if on == "expected_gap" else ("risk", risks.test)
    marks = [Mark(f"Measured {subject}", measured, group, baseline=True)]
    for bound in sorted(bounds, key=lambda bound: bound.value):
        note = "vacuous" if bound.status == "vacuous" else f"≤ {short_text(rounded_up(bound.high))}"
        note += ", assumes Gaussian weights" if is_modelled(bound.uses) else ""
        marks.append(Mark(bound.title, bound, group, note=note))
    return marks if subject == "gap" else marks + _constant(report, group)


def _constant(report: ReportData, group: str) -> list[Mark]:
    loss = report.runs.setup.baseline
    return [] if loss is None else [Mark("Best constant guess", loss, group, baseline=True, in_view=False)]


def _available(report: ReportData, design: str, on: str) -> dict[str, Bound]:
    return {k: b for k, b in report.bounds.items() if (b.design, b.on) == (design, on) and b.status != "unavailable"}


def ladder_chart(report: ReportData) -> Marks | None:
    """A table's two designs sample it differently, so their information is ordered only within each."""
    rungs = {design: [k for k, q in QUANTITIES.items() if q.rung and q.design == design] for design in report.designs}
    ladders = [(rungs[design], design, design_title(report, design)) for design in reversed(rungs)]
    if report.runs.setup.population == "function" and "supersample" in rungs:
        ladders = [(["global", *rungs["supersample"]], "supersample", "")]
    ladders += [([name], "", "Your own") for name in report.information if name not in QUANTITIES]
    if not (marks := [mark for ladder in ladders for mark in _ladder(report, *ladder)]):
        return None
    caption = joined(Notice("chart_ladder"), Notice("chart_needed") if any(mark.baseline for mark in marks) else "")
    title, axis = "Where tightness is lost", "Nats per example (log scale)"
    return Marks(title=title, axis=axis, marks=marks, log=True, caption=caption, topic=INFORMATION)


def _ladder(report: ReportData, names: Sequence[str], design: str, group: str) -> list[Mark]:
    loss, rungs = report.runs.setup.loss, list[tuple[str, Interval, str]]()
    for name in (name for name in names if name in report.information):
        estimate, quantity = report.information[name], report.quantities[name]
        divisor = report.runs.n_of(quantity.design) if quantity.total else 1
        rungs.append((quantity.per_example, Interval(*(x / divisor for x in as_interval(estimate))), estimate.kind))
    scale = {"resample": loss.sigma, "supersample": loss.range and loss.range[1] - loss.range[0]}.get(design)
    if rungs and scale:
        gap = report.designs[design].gap
        sizes = abs(gap.value), max(gap.low, -gap.high, 0), max(-gap.low, gap.high)
        rungs.append(("Needed for the gap", Interval(*((size / scale) ** 2 / 2 for size in sizes)), "floor"))
    marks = []
    for place, (label, number, kind) in enumerate(rungs):
        note = {"upper": "at most", "lower": "at least"}.get(kind, "")
        for _, below, kind_below in rungs[place + 1 : place + 2]:
            # A ratio to something that may be zero, or that is itself only bounded, would be noise.
            if {kind, kind_below} <= {"exact", "estimate", "floor"} and below.low > 0 and number.value > 0:
                note = f"{number.value / below.value:,.1f}× next"
        marks.append(Mark(label, number, group, baseline=kind == "floor", note=note))
    return marks


def per_example_chart(report: ReportData) -> Histogram | None:
    own = [name for name in report.information if name not in QUANTITIES]
    for name in filter(report.information.__contains__, (*own, "leave_out_cmi", "e_cmi", "f_cmi", "individual")):
        if (terms := report.information[name].per_example) is not None and terms.size > 1:
            axis, values = f"{report.quantities[name].per_example} of one example (nats)", terms.ravel().tolist()
            says = Notice("chart_of_pairs" if name in ("e_cmi", "f_cmi") else "chart_of_examples")
            return Histogram(title="Information by example", axis=axis, values=values, caption=says, topic=INFORMATION)
    return None


def checkpoints_chart(report: ReportData) -> Curves | None:
    if len(report.checkpoints) < 2:
        return None
    steps = [checkpoint.runs.step or 0 for checkpoint in report.checkpoints]
    bounded = {name for each in report.checkpoints for name in each.designs if _available(each, name, "expected_gap")}
    designs = [name for name in design_order(report) if name in (report.gap_design, *bounded)]
    return Curves(
        title="Over the checkpoints",
        x_axis=checkpoint_unit(report).capitalize(),
        y_axis="Expected gap",
        curves=[curve for design in designs for curve in bound_curves(report.checkpoints, steps, design)],
        log_x=min(steps) > 0 and sorted(steps)[(len(steps) - 1) // 2] <= max(steps) / 4,
        caption=joined(curves_caption(report.confidence), two_gaps(report) if len(designs) > 1 else ""),
        topic=CHECKPOINTS,
    )


def checkpoint_unit(report: ReportData) -> str:
    return "epoch" if report.runs.setup.facts.get("by_epochs") else "step"


def bound_curves(
    reports: Sequence[ReportData], x: Sequence[Any], design: str | None, on: str = "expected_gap", *keys: str
) -> list[Curve]:
    """The measured gap or risk of a row of audits, and the bounds of these keys, or else the few that say most.

    With no design named, each audit is shown in the one that its verdict speaks of.
    """
    part, subject = ("gap", "gap") if on == "expected_gap" else ("test", "risk")
    pairs = [(report, design or report.gap_design) for report in reports]
    label = f"Measured {subject} ({' or '.join(dict.fromkeys(design_name(name) for _, name in pairs))})"
    curves = [Curve(label, x, [getattr(report.designs.get(name), part, None) for report, name in pairs], baseline=True)]
    found = [_available(report, name, on) for report, name in pairs]
    for points in ([bounds.get(key) for bounds in found] for key in keys or distinct(found)):
        # The lower ends of bounds built on an `upper` estimate are far down, and their bands would hide the rest.
        curves.append(Curve(title_along(points), x, [bound and replace(bound, low=bound.value) for bound in points]))
    return curves


def picked_curves(reports: Sequence[ReportData], x: Sequence[Any], picked: Mapping[str, Bound]) -> list[Curve]:
    """The picked bounds along a row of audits, each after the measured gap or risk of its own design."""
    groups: dict[tuple[str, str], list[str]] = {}
    for key, bound in picked.items():
        groups.setdefault((bound.design, bound.on), []).append(key)
    return [curve for (design, on), keys in groups.items() for curve in bound_curves(reports, x, design, on, *keys)]


def title_along(bounds: Iterable[Bound | None]) -> str:
    """Return the titles of the bounds, joined by "or", since one key's title can vary by audit."""
    return " or ".join(dict.fromkeys(bound.title for bound in bounds if bound))


def curves_caption(confidence: float) -> str:
    return Notice("chart_of_curves", level=100 * confidence)


def distinct(found: Sequence[dict[str, Bound]]) -> list[str]:
    """Return the keys of the few tightest bounds that differ. Pooled-loss bounds count only if there is no other."""
    examples = {key: bound for bounds in found for key, bound in bounds.items()}
    candidates = [key for key, bound in examples.items() if not is_pooled(bound.uses)] or list(examples)
    highs = {key: [bounds[key].high if key in bounds else math.inf for bounds in found] for key in examples}
    chosen: list[str] = []
    for key in sorted(candidates, key=lambda key: round(sum(highs[key]), 9)):
        alike = (np.allclose(highs[key], highs[other], rtol=0.02) for other in chosen)
        if not any(alike) and all(examples[key].uses != examples[other].uses for other in chosen):
            chosen.append(key)
    return chosen[:MOST_CURVES]
