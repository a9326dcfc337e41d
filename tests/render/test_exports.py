import csv
import io
import json
import math
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mitrain.document import Document, Table, cell_text, printable
from mitrain.estimate import Interval
from mitrain.render import exports
from mitrain.render.terminal import plain_text


def one_table(*rows):
    return Document(title="t", conclusion="c", tables=[Table("T", ["a"], rows)])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (np.int64(12345), "12,345"),
        (np.float32(0.25), "0.25"),
        (-0.0, "0"),
        (math.nan, "–"),
        (True, "True"),
        (Interval(0.123456, 0, math.inf), "0.12 (0.00 to ∞)"),
        (Interval(1.0, -math.inf, math.inf), "1"),
        ("a\x1b[31m\nb", r"a\x1b[31m b"),
    ],
)
def test_cell_text(cell, expected):
    assert cell_text(cell) == expected


def test_terminal_shows_text_as_typed_and_leaves_details_out(result, text, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert str(result).count(text) == 10
    assert "σ²" not in str(result)
    monkeypatch.setenv("COLUMNS", "40")
    assert max(map(len, str(result).splitlines())) <= 80


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_narrow_terminal_never_splits_an_interval(count, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    row = ["a long name for a bound " * 3, *[Interval(0.001234, 0.0001234, 0.002345)] * count]
    text = plain_text(Document(title="t", conclusion="c", tables=[Table("T", ["name", *"xyz"[:count]], [row])]))
    assert text.count("(0.0001 to 0.0024)") == text.count("0.0012 ") + text.count("0.0012\n") == count


def test_csv_keeps_every_digit_and_runs_no_formula(result, text, tmp_path):
    with result.save(tmp_path / "a.csv").open(newline="", encoding="utf-8-sig") as file:
        first, second, third = csv.DictReader(file)
    assert first["table"] == first["'" + text] == "'" + text
    assert [float(first[name]) for name in ("value", "value low", "value high")] == [1 / 3, 1e-7, math.inf]
    assert (second["value"], second["count"], third["value"]) == ("", "-0.25", "2.5")


@given(st.sampled_from(["=", "+", "-", "@", " =", "\t", "\r"]), st.text('A1(),"\n', max_size=5))
def test_no_csv_cell_starts_a_formula(start, rest):
    _, (cell,) = csv.reader(io.StringIO(exports.csv_text(one_table([start + "A" + rest])), newline=""))
    assert cell == "'" + start + "A" + rest


@given(st.text("a1 .\\`*_[]()<>|~$&#!-+:;\n", min_size=1).filter(str.strip))
def test_markdown_shows_text_as_typed(text):
    document = Document(title=text, conclusion=text, tables=[Table("T", ["a"], [[text]])], notes=[text])
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(exports.markdown(document))
    shown = [[(child.type, child.content) for child in token.children] for token in tokens if token.type == "inline"]
    typed = printable(text).strip()
    assert shown == [[("text", content)] for content in (typed, typed, "T", "a", typed, "Notes", typed)]


def test_latex_escapes_text_and_sets_numbers(result):
    source = exports.latex(result.document)
    assert r"a\_b \& 5\% \$\textbackslash{}x\{\$" in source
    assert source.isascii()
    assert r"$0.33$ $(0.00$ to $\infty)$" in source
    assert "$12{,}345$" in source
    assert r"\raggedright [first] \tabularnewline" in exports.latex(one_table(["[first]"]))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_compiles(result, tmp_path):
    result.save(tmp_path / "tables.tex")
    # Plain rules stand in for booktabs, which a minimal TeX lacks.
    rules = "".join(rf"\let\{rule}rule\hline" for rule in ("top", "mid", "bottom"))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}{rules}\begin{{document}}\input{{tables}}\end{{document}}"
    )
    run = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert "Overfull" not in run.stdout


def test_json_is_the_dictionary(result, tmp_path):
    assert json.loads(result.save(str(tmp_path / "a.JSON")).read_text()) == result.to_dict()


@pytest.mark.parametrize(
    ("name", "code"), [("a.pdf", "unknown_suffix"), ("no/a.md", "no_such_folder"), ("a", "unknown_suffix")]
)
def test_a_bad_destination_is_refused(result, tmp_path, name, code, refused):
    with refused(code):
        result.save(tmp_path / name)
    assert not list(tmp_path.iterdir())
