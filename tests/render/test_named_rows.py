"""What is made to be shared names no row, group or id unless it is asked to."""

import ast

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from typer.testing import CliRunner

import mitrain
from mitrain.cli.app import app
from mitrain.render import drawing

RNG = np.random.default_rng(0)
IDS = [f"secret{number}" for number in range(40)]
FRAME = pd.DataFrame({"x": RNG.normal(size=40), "y": RNG.choice(["ill", "well"], 40)}, index=pd.Index(IDS, name="who"))
DATA = FRAME[["x"]], FRAME["y"]
FEW = {"n_supersamples": 1, "n_masks": 10, "n_resamples": 0, "n_jobs": 1}
RESULTS = {
    "audit": lambda: mitrain.audit(DecisionTreeClassifier(), DATA, **FEW),
    "groups": lambda: mitrain.audit(DecisionTreeClassifier(), DATA, groups=np.repeat(IDS[:20], 2), **FEW),
    "comparison": lambda: mitrain.compare({d: DecisionTreeClassifier(max_depth=int(d)) for d in "19"}, DATA, **FEW),
    "sweep": lambda: mitrain.sweep(DecisionTreeClassifier(), DATA, over="n", values=[10, 20], **FEW),
}


def names_rows(text):
    return "secret" in text


@pytest.mark.parametrize("make", RESULTS.values(), ids=RESULTS)
def test_only_rows_true_names_rows(make, tmp_path, monkeypatch, refused):
    result = make()
    # Drawing is slow, so the charts are checked as data.
    monkeypatch.setattr(drawing, "svg", lambda *_: "")
    assert not names_rows(repr(result._document().charts))
    shared = [result.save(tmp_path / f"a.{suffix}") for suffix in ("html", "json", "md", "tex", "csv")]
    texts = [path.read_text(encoding="utf-8") for path in (*shared, result.save_paper(tmp_path / "paper.tex"))]
    assert not any(map(names_rows, [*texts, str(result), result._repr_html_()]))
    for suffix in ("html", "md", "tex", "csv"):
        assert names_rows(result.save(tmp_path / f"b.{suffix}", rows=True).read_text(encoding="utf-8"))
    with refused("bad_rows_flag"):
        result.save(tmp_path / "c.html", rows="no")


def test_only_the_flag_names_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("t.csv")
    table = "t.csv --target y --id who --model tree --supersamples 1 --masks 10 --resamples 0 --jobs 1"
    for command in (f"audit {table} --store runs", "report runs", f"compare {table} --model dummy"):
        for flag in ("", "--name-rows"):
            printed = CliRunner().invoke(app, f"{command} --out a.md {flag}".split(), catch_exceptions=False).stdout
            assert not names_rows(printed) and "t.csv" in printed
            assert names_rows((tmp_path / "a.md").read_text(encoding="utf-8")) == bool(flag)


def test_a_group_lists_all_its_rows_lines_and_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(site=[f"s{row % 13}" for row in range(40)]).to_csv("t.csv")
    command = "audit t.csv --target y --id who --groups site --model tree --budget 10 --rows rows.csv"
    CliRunner().invoke(app, command.split(), catch_exceptions=False)
    groups = pd.read_csv("rows.csv", converters=dict.fromkeys(("rows", "lines", "ids"), ast.literal_eval))
    assert len(groups) == 13
    for group in groups.to_dict("records"):
        rows = list(range(int(group["index"][1:]), 40, 13))
        assert (group["rows"], group["lines"]) == (rows, [row + 2 for row in rows])
        assert group["ids"] == [IDS[row] for row in rows]


def test_the_label_check_finds_groups_of_mixed_labels_and_gives_their_total():
    x = np.tile([-1.0, -2.0, 1.0, 2.0], 60) + np.random.default_rng(0).normal(0, 0.01, 240)
    groups = np.arange(240) // 4
    report = mitrain.audit(LogisticRegression(), (x[:, None], (x > 0) ^ (groups < 12)), groups=groups, budget=10)
    _, labels = report._document().row_tables()
    assert (labels.notes[0].fields["shown"], labels.notes[0].fields["total"]) == (10, 12)
    for group, rows, *_ in labels.rows:
        assert int(group) < 12 and rows.startswith(f"{4 * int(group)}, {4 * int(group) + 1}")


def test_an_erm_page_lists_the_rows_of_a_counterexample_only_if_asked(tmp_path):
    x = np.random.default_rng(0).random((40, 1))
    report = mitrain.audit_erm("thresholds", (x, 1 * (x[:, 0] > 0.5)), erm="midpoint", n=4, n_supersamples=2, n_jobs=1)
    feature = f"{report.consistency.counterexample.longer[0][0]:.6g}"
    assert feature not in str(report) + report.save(tmp_path / "a.html").read_text(encoding="utf-8")
    assert feature in report.save(tmp_path / "a.md", rows=True).read_text(encoding="utf-8")
