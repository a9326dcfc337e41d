import base64
import itertools
import json
import re
from dataclasses import replace
from datetime import date
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from mitrain.catalog.bibliography import SOURCES
from mitrain.cli.app import app
from mitrain.document import Curve, Curves, Mark, Marks, Table, cell_text
from mitrain.estimate import Interval
from mitrain.render import drawing

A4 = {"width": 718, "height": 1047}


def opening(page):
    """The words above the first chart."""
    return " ".join(page.locator("header, .summary").all_inner_texts()).split()


def test_an_audit_page_opens_with_the_summary_and_holds_everything(table_report, page, tmp_path):
    page.set_viewport_size({"width": 360, "height": 640})
    before = date.today()
    page.goto(table_report.save(tmp_path / "audit.html", rows=True).as_uri())
    assert before <= date.fromisoformat(page.inner_text("time")) <= date.today()
    document = table_report._document()
    cells = [cell for line in (*document.facts, *document.summary[0].rows) for cell in line]
    assert {word for cell in cells for word in cell_text(cell).split()} <= set(opening(page))
    assert page.locator("img:visible").count() == page.locator("table:visible").count() == 1

    page.locator("summary").first.focus()
    page.keyboard.press("Enter")
    assert page.locator("details[open] h2").all_inner_texts() == ["Every bound"]
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    narrow = page.locator("img:visible").first.evaluate("image => image.naturalWidth")

    page.emulate_media(media="print")
    assert page.locator("img:visible").first.evaluate("image => image.naturalWidth") > narrow
    page.set_viewport_size(A4)
    printed = page.inner_text("body")
    for title in ("Over the checkpoints", "Where tightness is lost", "Information by example", "n_masks"):
        assert title in printed
    for bound in table_report.bounds.values():
        assert bound.reason in printed if bound.status == "unavailable" else cell_text(bound) in printed
        assert bound.status == "unavailable" or bound.reference in printed
    assert page.evaluate("document.documentElement.scrollWidth") == A4["width"]
    top_row = page.locator("details", has_text="The rows that reveal most").locator("td").first.inner_text()
    assert top_row == str(table_report.rows()["row"][0])


def test_a_bound_leads_to_its_theorem_and_that_to_its_source(table_report, page, tmp_path):
    page.goto(table_report.save(tmp_path / "audit.html").as_uri())
    links = page.eval_on_selector_all(
        "td a", "links => links.map(a => [a.textContent, document.querySelector(a.hash).textContent])"
    )
    for bound in table_report.bounds.values():
        leads_there = [bound.reference in theorem and name in theorem for name, theorem in links if name == bound.title]
        assert bound.status == "unavailable" or (leads_there and all(leads_there))

    page.locator("summary").first.click()
    link = page.locator("figure + p a:visible").first
    link.click()
    assert page.locator(":target").is_visible() and page.inner_text(":target h3") == link.inner_text()
    cited = page.locator(":target cite a").first
    [work] = [work for work in SOURCES.values() if work.cited == cited.inner_text()]
    cited.click()
    assert page.locator(":target").is_visible() and work.title in page.inner_text(":target")


BROKEN_WORDS = """() => [...document.querySelectorAll('td, th')].flatMap(cell => {
  const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), broken = [];
  while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\S+/g)) {
    const range = new Range();
    range.setStart(walker.currentNode, word.index);
    range.setEnd(walker.currentNode, word.index + word[0].length);
    if (range.getClientRects().length > 1) broken.push(word[0]);
  }
  return broken;
})"""


def test_print_breaks_no_word_and_cuts_no_column(result, page, tmp_path):
    number = Interval(-1.234e-5, -2.345e-5, -1.111e-7)
    tables = [
        Table("Wide", ["Learner", *["neg_log_loss"] * count], [["gradient-boosting a/b 1e-05", *[number] * count]])
        for count in (3, 6, 11)
    ]
    tables.append(Table("Wordy", ["a", "b", "c"], [["Individual-sample", 123456.0, "long words " * 90]]))
    tables.append(Table("Endless", ["a", "b"], [["x" * 300, number]]))
    shown = replace(result, document=replace(result.document, tables=tables, charts=()))
    page.set_viewport_size(A4)
    page.emulate_media(media="print")
    page.goto(shown.save(tmp_path / "a.html").as_uri())
    assert page.evaluate(BROKEN_WORDS) == ["x" * 300]
    assert page.evaluate("document.documentElement.scrollWidth") == A4["width"]


@pytest.mark.parametrize("width", [drawing.WIDE, drawing.NARROW])
def test_long_names_are_whole_and_apart_in_a_chart(width, page):
    names = [
        "RandomForestClassifier(max_depth=12, min_samples_leaf=5, class_weight='balanced_subsample')" * 3,
        "gradient_boosting_with_early_stopping_and_monotone_constraints",
        "MAXIMUM-MARGIN MODEL WITH WARM RESTARTS",
        "knn",
    ]
    marks = [Mark(f"{a} − {b}", Interval(0.01, -0.02, 0.04)) for a, b in itertools.combinations(names, 2)]
    charts = [
        Marks(title="Pairs", axis="Difference", marks=[Mark("No difference", 0.0, baseline=True), *marks]),
        Curves(title="Sweep", x_axis="model", y_axis="Loss", curves=[Curve("Test", names, [0.1, 0.2, 0.3, 0.2])]),
    ]
    for chart in reversed(charts):
        page.set_content(drawing.svg(chart, width))
        frame, *boxes = page.eval_on_selector_all(
            "svg, text", "all => all.map(e => e.getBoundingClientRect().toJSON())"
        )
        assert all(frame["left"] <= box["left"] and box["right"] <= frame["right"] for box in boxes)
        for one, other in itertools.combinations(boxes, 2):
            across = min(one["right"], other["right"]) - max(one["left"], other["left"])
            down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
            # The boxes of adjacent lines share their margins.
            assert across <= 0 or down <= 0.25 * one["height"]
    written = "".join(page.locator("text").all_text_contents()).replace(" ", "")
    assert all(mark.label.replace(" ", "") in written for mark in marks)


def test_the_page_and_the_json_hold_each_gate(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drawing, "svg", lambda *_: "")
    rng = np.random.default_rng(0)
    pd.DataFrame({"x": rng.normal(size=100), "y": rng.choice(["a", "b"], 100)}).to_csv("noise.csv", index=False)
    command = "audit noise.csv --target y --model tree --budget 10 --scoring accuracy --out a.html --out a.json"
    limits = "--fail-above gap=0.05 --fail-above test=1 --fail-above xu_raginsky=9 --fail-below test_accuracy=0.1"
    assert CliRunner().invoke(app, f"{command} {limits}".split(), catch_exceptions=False).exit_code == 3
    found = json.loads((tmp_path / "a.json").read_text(encoding="utf-8"))
    risks = found["designs"]["leave_out"]
    assert [(gate["metric"], gate["worst"], gate["passed"], gate["reason_code"]) for gate in found["gates"]] == [
        ("gap", risks["gap"]["high"], False, "gate_failed"),
        ("test", risks["test"]["high"], True, "gate_passed"),
        ("xu_raginsky", None, False, "gate_unavailable"),
        ("test_accuracy", found["scores"]["test_accuracy"]["low"], True, "gate_passed"),
    ]
    page.goto((tmp_path / "a.html").as_uri())
    assert page.locator(".summary").first.locator("td").all_inner_texts() == [gate["reason"] for gate in found["gates"]]
    assert page.inner_text("time") == found["date"]


def test_a_page_is_accessible_in_both_themes(erm_report, page, inaccessible, tmp_path):
    page.goto(erm_report.save(tmp_path / "erm.html").as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    assert inaccessible() == []
    explained = set(page.locator(".terms dt").all_inner_texts())
    assert explained >= {"CMI", "e-CMI", "I(W;S)", "KL", "R̂", "ERM", "n", "d", "δ", "η", "β", "Lh", "K", "V", "nats"}


def test_users_text_stays_text(result, text, page, tmp_path):
    page.goto(result.save(tmp_path / "a.html").as_uri())
    assert page.title() == text
    assert page.locator("b").count() == 0
    for selector in ("h1", ".answer", "dt", "dd", "th", "td", ".warnings li", ".notes li", "figcaption", "cite"):
        assert page.locator(selector).first.text_content() == text


def test_a_notebook_gets_scoped_styles_and_literal_chart_labels(result, text):
    fragment = result._repr_html_()
    assert "<html" not in fragment
    assert "<b id" not in fragment
    style = re.sub(r"/\*.*?\*/", "", re.search(r"<style>(.*)</style>", fragment, re.DOTALL)[1])
    rules = [selector for selector in re.findall(r"([^{}]+)\{", style) if "@media" not in selector]
    assert all(".mitrain" in selector for selector in rules)
    picture = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]+)', fragment)[1]))
    assert text in [element.text for element in picture.iter()]


def test_the_page_ignores_and_keeps_the_users_matplotlib_style(result):
    plain = result._repr_html_()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert result._repr_html_() == plain
        assert matplotlib.rcParams["axes.facecolor"] == "black"
