import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.figure import Figure

from mitrain import figures
from mitrain.comparison import Sweep
from mitrain.document import Curve, Curves, Histogram, Mark, Marks, rounded_up
from mitrain.errors import InputError
from mitrain.estimate import Interval
from mitrain.render import drawing
from mitrain.render.audit_charts import ladder_chart


@pytest.fixture
def ax():
    return Figure(figsize=(9, 4)).add_subplot()


def dots(ax):
    """Each row's label, and where its marker is."""
    labels = {tick: label.get_text() for tick, label in zip(ax.get_yticks(), ax.get_yticklabels(), strict=True)}
    return [(labels[line.get_ydata()[0]], line.get_xdata()[0]) for line in ax.lines if len(line.get_xdata()) == 1]


def test_each_bound_follows_the_measured_gap_of_its_own_design(table_report, ax):
    assert figures.bounds(table_report, ax=ax) is ax
    measured = None
    by_title = {bound.title: bound for bound in table_report.bounds.values()}
    for label, x in dots(ax):
        if label.startswith("Measured"):
            measured = x
        elif label in by_title:
            bound = by_title.pop(label)
            risks = table_report.designs[bound.design]
            assert x == pytest.approx(min(bound.value, ax.get_xlim()[1]))
            assert measured == (risks.gap if bound.on == "expected_gap" else risks.test).value
    assert {bound.status for bound in by_title.values()} <= {"unavailable"}


def test_a_certified_bound_is_not_rounded_down(ax):
    drawing.draw(Marks(title="", axis="", marks=[Mark("Risk bound", 0.3971), Mark("Measured", 1 / 3)]), ax)
    assert [text.get_text() for text in ax.texts] == ["0.3971", "0.333"]


def test_the_ladder_divides_totals_by_n(function_report, ax):
    placed = dict(dots(figures.ladder(function_report, ax=ax)))
    assert placed["I(W;S)/n"] == pytest.approx(function_report.information["global"].value / 20)
    assert placed["e-CMI"] == pytest.approx(function_report.information["e_cmi"].value)
    assert math.sqrt(2 * placed["Needed for the gap"]) == pytest.approx(
        function_report.designs["supersample"].gap.value
    )


def test_the_ladder_keeps_a_tables_two_populations_apart(table_report, function_report):
    for report, together in ((table_report, False), (function_report, True)):
        groups = {mark.label: mark.group for mark in ladder_chart(report).marks}
        assert (groups["I(W;S)/n"] == groups["ld-MI"]) == together


def test_the_histogram_counts_every_example(table_report, ax):
    assert sum(bar.get_height() for bar in figures.per_example(table_report, ax=ax).patches) == 3 * 20


def test_checkpoint_curves_hold_each_steps_numbers(table_report, ax):
    lines = {line.get_label(): line for line in figures.checkpoints(table_report, ax=ax).lines}
    gap, bound = lines["Measured gap (supersample)"], lines[table_report.bounds["xu_raginsky"].title]
    assert list(gap.get_xdata()) == [5, 10, 20]
    assert list(gap.get_ydata()) == [report.designs["supersample"].gap.value for report in table_report.checkpoints]
    assert list(bound.get_ydata()) == [report.bounds["xu_raginsky"].value for report in table_report.checkpoints]


def test_a_sweep_is_drawn_in_the_order_of_its_values(table_report, ax):
    reports = table_report.checkpoints
    gap = figures.sweep(Sweep(over="size", values=(3, 1, 2), reports=reports), ax=ax).lines[0]
    assert list(gap.get_ydata()) == [reports[place].designs["supersample"].gap.value for place in (1, 2, 0)]
    assert ax.get_xlabel() == "size"


def test_a_sweeps_headline_chart_and_table_of_gaps_share_a_design(table_report):
    reports = table_report.checkpoints
    # Only the other design has bounds here, which once made the chart show its gap without a word.
    bare = [
        replace(r, bounds={k: b for k, b in r.bounds.items() if b.design == "resample"}, ranking=(), headline=None)
        for r in reports
    ]
    for audits in (reports, bare):
        document = Sweep(over="size", values=(1, 2, 3), reports=tuple(audits))._document()
        gaps = [report.designs["supersample"].gap for report in reports]
        (measured,) = (curve for curve in document.charts[1].curves if curve.baseline)
        assert list(measured.y) == gaps == [row[2] for row in document.tables[1].rows]
        assert "supersample" in measured.label
        assert document.tables[2].notes[0].fields["lead"] == "supersample"


def test_the_first_chart_has_the_measured_losses_and_the_quoted_bound(table_report, function_report, ax):
    for report, why in ((table_report, "gaps_of_table"), (function_report, "gaps_by_chance")):
        ax.clear()
        drawn = " ".join(text.get_text() for text in figures.chart(report, ax=ax).texts)
        quoted = rounded_up(report.bounds[report.headline].high)
        assert f"≤ {quoted})" in drawn
        for measured in vars(report.risks).values():
            assert f"{measured.value:.3g}" in drawn
        for chart in report._document().charts[:2]:
            gaps = [mark for mark in chart.marks if mark.label == "Measured gap"]
            assert (why in [getattr(part, "code", "") for part in chart.caption.fields["text"]]) == (len(gaps) == 2)
        assert len(gaps) == 2


def test_an_erm_audits_chart_shows_its_tables_numbers(erm_report):
    document = erm_report._document()
    names = {"Test loss": "Measured risk", "Gap": "Measured gap"}
    listed = {names.get(row[0], row[1]): row[2] for row in document.tables[0].rows if row[0] != "Training loss"}
    assert {mark.label: mark.number for mark in document.charts[0].marks if mark.in_view} == listed


def test_any_chart_is_found_by_its_title_and_gets_a_figure(result):
    ax = figures.chart(result, "spread")
    pyplot.close(ax.figure)
    assert ax.get_ylabel() == "Examples"


def test_a_missing_figure_says_what_to_do(table_report, result, refused):
    with refused("figure_needs_checkpoints"):
        figures.checkpoints(table_report.checkpoints[0])
    with refused("no_such_chart"):
        figures.chart(result, "ladder")
    with refused("figure_of_other", maker="mitrain.audit"):
        figures.ladder(result)
    with refused("figure_of_other", maker="mitrain.sweep"):
        figures.sweep(table_report)


NUMBERS = st.sampled_from([0.0, -0.01, 1e-300, 0.3, 7, 1e12, math.inf, -math.inf])


@settings(max_examples=8)
@given(st.lists(st.lists(NUMBERS, min_size=3, max_size=3).map(sorted), min_size=1, max_size=3), st.booleans())
@pytest.mark.filterwarnings("error")
def test_zero_negative_and_infinite_numbers_can_be_drawn(triples, log):
    numbers = [Interval(value, low, high) for low, value, high in triples]
    for chart in (
        Marks(title="", axis="", marks=[Mark("a", number, baseline=True) for number in numbers], log=log, ceiling=1),
        Curves(title="", x_axis="", y_axis="", curves=[Curve("a", range(len(numbers)), numbers)], log_x=log, log_y=log),
        Histogram(title="", axis="", values=[number.value for number in numbers]),
    ):
        ax = Figure().add_subplot()
        drawing.draw(chart, ax)
        ax.figure.draw_without_rendering()
        assert np.isfinite([*ax.get_xlim(), *ax.get_ylim()]).all()


def test_every_figure_shows_the_picked_bounds_and_no_other(table_report, erm_report):
    def drawn(figure, result, key):
        return figure(result, bounds=[key], ax=Figure(figsize=(9, 4)).add_subplot())

    swept = Sweep(over="size", values=(1, 2, 3), reports=table_report.checkpoints)
    for key in ("e_cmi_root", "e_cmi_kl", "xu_raginsky"):
        bound = table_report.bounds[key]
        part = "gap" if bound.on == "expected_gap" else "test"
        for figure, result in ((figures.checkpoints, table_report), (figures.sweep, swept)):
            measured, line, *_ = drawn(figure, result, key).lines
            assert list(line.get_ydata()) == [report.bounds[key].value for report in swept.reports]
            assert list(measured.get_ydata()) == [getattr(r.designs[bound.design], part).value for r in swept.reports]
    title = table_report.bounds["e_cmi_root"].title
    assert [label for label, _ in dots(drawn(figures.bounds, table_report, "e_cmi_root"))] == ["Measured gap", title]
    assert [label for label, _ in dots(drawn(figures.ladder, table_report, "xu_raginsky"))][:-1] == ["I(W;S)/n"]
    assert drawn(figures.per_example, table_report, "f_cmi_root").get_xlabel().startswith("f-CMI")
    labels = {label for label, _ in dots(drawn(figures.chart, erm_report, "e_cmi_root"))}
    assert labels & {bound.title for bound in erm_report.bounds.values()} == {erm_report.bounds["e_cmi_root"].title}
    with pytest.raises(InputError):
        drawn(figures.bounds, table_report, "misspelt")


def test_a_curve_crosses_out_just_its_vacuous_points(table_report, ax):
    bound = table_report.bounds["e_cmi_root"]
    points = [replace(bound, value=y, low=y, high=y).rated(1) for y in (2, 0.5, 1.5)]
    drawing.draw(Curves(title="", x_axis="", y_axis="", curves=[Curve("a", [3, 2, 1], points)]), ax)
    assert ax.lines[-1].get_xydata().tolist() == [[1, 1.5], [3, 2]]


def test_a_new_figure_fits_one_column(table_report):
    for figure in (figures.bounds, figures.checkpoints):
        page = figure(table_report).figure
        page.draw_without_rendering()
        pyplot.close(page)
        assert 0 <= page.get_tightbbox().x0 < page.get_tightbbox().x1 <= page.get_figwidth() <= 3.25


@pytest.mark.parametrize("width", [drawing.NARROW, drawing.WIDE])
def test_long_names_are_whole_and_apart(width):
    names = ["short", *(f"{'HistGradientBoostingClassifier(max_depth=3) − ' * count}last" for count in (1, 4, 4))]
    chart = Marks(title="", axis="", marks=[Mark(name, 0.5) for name in names])
    ax = Figure(figsize=drawing.figure_size(chart, width), layout="constrained").add_subplot()
    drawing.draw(chart, ax)
    ax.figure.draw_without_rendering()
    labels = [text for text in ax.texts if text.get_text() != "0.5"]
    assert ["".join(label.get_text().split()) for label in labels] == [name.replace(" ", "") for name in names]
    boxes = [label.get_window_extent() for label in labels]
    assert all(box.count_overlaps(boxes) == 1 and box.x0 >= 0 for box in boxes)
